//! Hosts, streams and kernels on the same memory at once.

use symheap::{
    Cmp, Context, Device, Foreign, Host, Launch, Op, Predefined, ProgramResult, Signal, Space, Team,
};

use crate::kernels;

pub fn run(ctx: &Context) -> ProgramResult<()> {
    one_word::<Host>(ctx, ctx.world())?;
    one_word::<Device>(ctx, ctx.world())?;
    relayed::<Host, Device>(ctx)?;
    relayed::<Device, Host>(ctx)?;
    in_stream_order::<Host>(ctx)?;
    in_stream_order::<Device>(ctx)?;
    foreign(ctx)?;
    side_by_side(ctx)?;
    contexts(ctx)
}

pub fn has_no_driver(ctx: &Context) -> ProgramResult<()> {
    assert!(ctx.predefined(Predefined::Gpu).is_some());
    assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("libcuda"));
    Ok(())
}

/// The hosts of `team` add to a word for as long as the kernels do. PE 0 must have a GPU.
pub fn one_word<S: Space>(ctx: &Context, team: &Team) -> ProgramResult<()> {
    let (count, sum, swaps) =
        (team.alloc_in::<_, S>(1)?, team.alloc_in::<_, S>(1)?, team.alloc_in::<_, S>(1)?);
    let (mut added, mut blocks, mut rounds) = ([0u64; 3], 0, 0);
    let has_gpu = ctx.predefined(Predefined::Gpu).is_some();
    // Each remote atomic on device memory is a kernel launch on PE 0, so a multi-node job makes fewer.
    // So does one whose atomics go through the proxies.
    let is_alone = ctx.predefined(Predefined::Node).is_some_and(|all| all.n_pes() == ctx.n_pes())
        && std::env::var("SYMHEAP_REACH").ok().is_none_or(|reach| reach == "atomic");
    if has_gpu {
        let (kernel, emulated) = (ctx.load(kernels::add)?, ctx.gpu()?.is_emulated());
        // The host's atomics on device memory must run even when a collective launch fills the GPU.
        let filling = !emulated && is_alone && std::any::type_name::<S>().ends_with("Device");
        (blocks, rounds) = (
            if filling { kernel.max_collective_blocks(Launch::new(1, 64))? } else { 3 },
            if emulated { 2 } else { 10 },
        );
        kernel.launch_collective(
            Launch::new(blocks, 64),
            (count.at(0), sum.at(0), swaps.at(0), rounds),
        )?;
    }
    // A remote kernel's compare-and-swap keeps failing while the hosts add, so they must stop.
    let most = if is_alone { 200_000 } else { 1000 };
    while added[2] < 20 || has_gpu && added[2] < most && !ctx.stream()?.is_idle()? {
        ctx.atomic_add(count.at(0), 1, 0)?;
        ctx.atomic_add(sum.at(0), 0.5, 0)?;
        ctx.atomic_inc(swaps.at(0), 0)?;
        added = added.map(|n| n + 1);
    }
    let threads = (blocks * 64) as u64 * u64::from(rounds);
    let totals = team.alloc_from::<_, Host>(&[
        added[0] + 3 * threads,
        added[1] + threads,
        added[2] + blocks as u64,
    ])?;
    team.reduce(&totals, &totals, Op::Sum)?;
    let found = [
        ctx.atomic_fetch(count.at(0), 0)?,
        (2.0 * ctx.atomic_fetch(sum.at(0), 0)?) as u64,
        ctx.atomic_fetch(swaps.at(0), 0)?.into(),
    ];
    assert_eq!(totals.to_vec()?, found);
    Ok(())
}

/// A host sends a put and a signal in space `A` to a running kernel, which forwards them in space
/// `B` to the next host.
fn relayed<A: Space, B: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, pes) = (ctx.my_pe(), ctx.n_pes());
    let (inbox, outbox, fetched) =
        (ctx.alloc_in::<u32, A>(999)?, ctx.alloc_in::<u32, B>(999)?, ctx.alloc_in::<u32, A>(999)?);
    let words = ctx.alloc_in::<_, B>(2)?;
    ctx.load(kernels::relay)?
        .launch_collective(Launch::new(1, 64), (&inbox, &outbox, &fetched, &words))?;
    let message = |pe: usize| (0..999).map(|i| i + 1000 * (pe % pes) as u32).collect::<Vec<_>>();
    ctx.put_signal(&inbox, &message(me), words.at(0), Signal::Set(1), (me + 1) % pes)?;
    ctx.wait_until(words.at(1), Cmp::Eq, 5)?;
    let mut seen = vec![0; 999];
    ctx.get(&mut seen, &outbox, me)?;
    assert_eq!((seen, fetched.to_vec()?), (message(me + 2 * pes - 2), message(me + pes - 1)));
    Ok(ctx.barrier_all()?)
}

/// Everything is enqueued before the host releases PE 0's stream.
fn in_stream_order<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, stream) = (ctx.my_pe(), ctx.n_pes(), ctx.stream()?);
    let (token, copy, words) =
        (ctx.alloc_in::<usize, S>(2)?, ctx.alloc::<usize>(1)?, ctx.alloc_in::<_, S>(2)?);
    stream.wait_until(words.at(0), Cmp::Ge, 1)?;
    if me + 1 < pes {
        stream.put_signal(
            token.slice(..1),
            token.slice(..1),
            words.at(0),
            Signal::Add(1),
            me + 1,
        )?;
    }
    stream.quiet()?;
    ctx.world().on(stream).barrier()?;
    stream.get(&copy, token.slice(..1), pes - 1)?;
    stream.signal_op(words.at(1), Signal::Set(9), me)?;
    ctx.world().sync()?;
    assert!(!stream.is_idle()? && ctx.signal_fetch(words.at(1))? == 0);
    ctx.world().sync()?;
    if me == 0 {
        ctx.put_signal(token.slice(..1), &[42], words.at(0), Signal::Set(1), 0)?;
    }
    ctx.wait_until(words.at(1), Cmp::Eq, 9)?;
    assert_eq!(copy.to_vec()?, [42]);
    Ok(ctx.barrier_all()?)
}

/// Uses device memory that is known only by its address as the local side of host and stream calls.
fn foreign(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, stream) = (ctx.my_pe(), ctx.n_pes(), ctx.stream()?);
    let (next, previous) = ((me + 1) % pes, (me + pes - 1) % pes);
    let (own, inbox) = (ctx.alloc_from(&[me, me + 10, 0, 0])?, ctx.alloc::<usize>(2)?);
    // SAFETY: the element is in a live device buffer of this PE, which outlives the calls.
    let element = |i| unsafe { Foreign::new(own.at(i).view().as_ptr(), 1) };
    ctx.put(inbox.slice(..1), element(0), next)?;
    stream.put(inbox.slice(1..), element(1), next)?;
    ctx.barrier_all()?;
    ctx.get(element(2), inbox.slice(1..), next)?;
    stream.get(element(3), inbox.slice(..1), next)?;
    assert_eq!(inbox.to_vec()?, [previous, previous + 10]);
    assert_eq!(own.to_vec()?, [me, me + 10, me + 10, me]);
    Ok(ctx.barrier_all()?)
}

/// Host collectives complete while the kernels are inside a collective of the same team.
fn side_by_side(ctx: &Context) -> ProgramResult<()> {
    let (by_kernels, by_hosts, go) =
        (ctx.alloc_from(&[1u32; 9])?, ctx.alloc_from(&[2u32; 900])?, ctx.alloc(1)?);
    ctx.load(kernels::sum_later)?
        .launch_collective(Launch::new(1, 32), (ctx.world(), &by_kernels, go.at(0)))?;
    ctx.world().reduce(&by_hosts, &by_hosts, Op::Sum)?;
    ctx.world().sync()?;
    ctx.signal_op(go.at(0), Signal::Set(1), ctx.my_pe())?;
    let pes = ctx.n_pes() as u32;
    assert_eq!((by_kernels.to_vec()?, by_hosts.to_vec()?), (vec![pes; 9], vec![2 * pes; 900]));
    Ok(())
}

/// Tests contexts in kernels. It is collective over the PEs that have a GPU.
pub fn contexts(ctx: &Context) -> ProgramResult<()> {
    let shared = ctx.predefined(Predefined::GpuShared).expect("this PE has a GPU");
    let (rank, size) = (shared.my_pe(), shared.n_pes());
    let backwards = shared.split_strided(size - 1, -1, size)?.expect("all are in it");
    let data = ctx.alloc(2)?;
    ctx.load(kernels::pass_on)?.launch(
        Launch::new(1, 1),
        (&backwards.create_ctx(), &shared.create_ctx(), &data, [0; 2]),
    )?;
    ctx.synchronize()?;
    shared.sync()?;
    let name = |rank: usize| shared.translate_pe(rank % size, ctx.world()).expect("a member");
    assert_eq!(data.to_vec()?, [name(rank + 1), name(rank + size - 1)]);
    Ok(())
}
