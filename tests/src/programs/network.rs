//! What crosses the network: the bytes and messages of collectives, batches of small calls, and
//! non-blocking calls to a PE that does not answer.

use std::sync::atomic::{AtomicU64, Ordering};

use symheap::{Atomic, Cmp, Context, Host, Launch, Op, Predefined, ProgramResult, Signal, Space};

use crate::kernels::hangs::start_transfers;

const ROOT: usize = 1;
/// A record's header, a step's arguments or an acknowledgement takes at most this many bytes.
const HEADER: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Reduce,
    ReduceScatter,
    Broadcast,
    Fcollect,
    Alltoall,
}
use Call::*;

/// The messages and the bytes that this PE's node sends during `work` and a barrier on each side.
/// The PEs of a node are threads, so they have one endpoint.
fn sent(ctx: &Context, work: impl FnOnce() -> symheap::Result<()>) -> symheap::Result<[usize; 2]> {
    let before = ctx.as_core().network_traffic();
    ctx.barrier_all()?;
    work()?;
    ctx.barrier_all()?;
    let after = ctx.as_core().network_traffic();
    ctx.barrier_all()?;
    Ok([0, 1].map(|i| (after[i] - before[i]) as usize))
}

/// Makes `call` with `part` elements for each member, checks its result, and returns what was [`sent`].
fn measure<S: Space>(
    ctx: &Context,
    call: Call,
    part: usize,
    on_stream: bool,
) -> symheap::Result<[usize; 2]> {
    let (me, pes) = (ctx.my_pe(), ctx.n_pes());
    let (len, value) = (part * pes, |pe: usize, i: usize| ((pe + 1) * (i + part)) as u32);
    let data = ctx.alloc_in::<u32, S>(2 * len)?;
    let dst = data.slice(..if call == ReduceScatter { part } else { len });
    let src = data.slice(len..len + if call == Fcollect { part } else { len });
    src.copy_from(&Vec::from_iter((0..src.len()).map(|i| value(me, i))))?;
    let (team, stream) = (ctx.world(), ctx.stream()?);
    let traffic = sent(ctx, || {
        let world = team.on(stream);
        macro_rules! make {
            ($team:ident) => {
                match call {
                    Reduce => $team.reduce(dst, src, Op::Sum),
                    ReduceScatter => $team.reducescatter(dst, src, Op::Sum),
                    Broadcast => $team.broadcast(dst, src, ROOT),
                    Fcollect => $team.fcollect(dst, src),
                    Alltoall => $team.alltoall(dst, src),
                }
            };
        }
        if on_stream { make!(world).and_then(|()| stream.synchronize()) } else { make!(team) }
    })?;
    let sum = |i| (0..pes).map(|pe| value(pe, i)).fold(0, u32::wrapping_add);
    let expected = |i| match call {
        Reduce => sum(i),
        ReduceScatter => sum(me * part + i),
        Broadcast => value(ROOT, i),
        Fcollect => value(i / part, i % part),
        Alltoall => value(i / part, me * part + i % part),
    };
    let wrong = dst.to_vec()?.into_iter().enumerate().find(|&(i, got)| got != expected(i));
    assert_eq!(wrong, None, "{call:?} of {part} elements each, on a stream: {on_stream}");
    Ok(traffic)
}

/// Holds each node to the textbook's bounds: a number of messages that is logarithmic in the nodes for
/// a small call, and the fewest bytes for a large one.
pub fn collectives(ctx: &Context) -> ProgramResult<()> {
    let (pes, each) = (ctx.n_pes(), ctx.predefined(Predefined::Node).map_or(1, |it| it.n_pes()));
    // The members' sources of a medium reduction are just few enough to be combined in rank order.
    let (nodes, medium, large) = (pes / each, (64 << 10) / pes / pes - 1, ((160 << 10) / pes) | 1);
    let rounds = nodes.next_power_of_two().ilog2() as usize;
    for call in [Reduce, ReduceScatter, Broadcast, Fcollect, Alltoall] {
        for (on_stream, part) in
            [2, medium, large].into_iter().flat_map(|part| [(true, part), (false, part)])
        {
            let [messages, bytes] = match on_stream {
                true => measure::<symheap::Device>(ctx, call, part, true),
                false => measure::<Host>(ctx, call, part, false),
            }?;
            let whole = 4 * part * pes;
            let outside = whole - whole / nodes;
            let data = match call {
                Reduce | ReduceScatter | Alltoall if part < large => (pes - each) * whole,
                Broadcast if part < large => whole * (nodes - 1),
                Reduce => 2 * outside,
                ReduceScatter | Fcollect => outside,
                Alltoall => each * outside,
                Broadcast if on_stream => whole * (nodes - 1).min(2),
                Broadcast => whole * rounds,
            };
            // The barriers account for some of the steps.
            let most = match part {
                2 => 8 * rounds,
                _ => 16 * rounds + 40 * each * (nodes - 1) + data / (16 << 10),
            };
            assert!(
                messages <= most && bytes <= data + HEADER * most,
                "{call:?} of {whole} bytes, on a stream: {on_stream}: {messages} messages of at most \
                 {most}, and {bytes} bytes for {data} of data"
            );
        }
    }
    Ok(())
}

/// Small calls without a result share messages, and the last of them leaves with no further call.
pub fn batches(ctx: &Context) -> ProgramResult<()> {
    const CALLS: usize = 4096;
    let (data, words) = (ctx.alloc_in::<u64, Host>(CALLS)?, ctx.alloc_in::<Atomic<u64>, Host>(3)?);
    let peer = 1 - ctx.my_pe();
    type Numbered<'a> = &'a dyn Fn(usize) -> symheap::Result<()>;
    let calls: [(&str, Numbered); 3] = [
        ("p", &|i| ctx.p(data.at(i), 1, peer)),
        ("atomic_add", &|_| ctx.atomic_add(words.at(0), 1, peer)),
        ("put_signal", &|i| {
            ctx.put_signal(data.slice(i..=i), &[2], words.at(1), Signal::Add(1), peer)
        }),
    ];
    for (name, call) in calls {
        let [messages, _] = sent(ctx, || (0..CALLS).try_for_each(call))?;
        assert!(messages <= CALLS / 4, "{CALLS} calls of {name} took {messages} messages");
    }
    assert_eq!((data.to_vec()?, words.to_vec()?), (vec![2; CALLS], vec![4096, 4096, 0]));
    ctx.barrier_all()?;
    (0..8).try_for_each(|_| ctx.atomic_add(words.at(2), 1, peer))?;
    // SAFETY: the word is in this PE's host heap, and is only accessed atomically.
    let word = unsafe { AtomicU64::from_ptr(words.as_ptr().add(2)) };
    while word.load(Ordering::Acquire) < 8 {
        std::thread::yield_now();
    }
    Ok(ctx.barrier_all()?)
}

/// A kernel starts transfers with a stopped process, and ends. They complete after that has resumed.
pub fn stopped_target(ctx: &Context) -> ProgramResult<()> {
    const ROW: usize = 20_000;
    let own = Vec::from_iter((0..4 * ROW).map(|i| (10 * i + ctx.my_pe()) as u64));
    let (data, word) = (ctx.alloc_from(&own)?, ctx.alloc::<Atomic<u64>>(1)?);
    let (id, kernel) = (ctx.alloc_from(&[std::process::id()])?, ctx.load(start_transfers)?);
    ctx.barrier_all()?;
    if ctx.my_pe() == 0 {
        let target = ctx.g(id.at(0), 1)?;
        // SAFETY: `kill` has no preconditions, and the process is this job's other PE.
        let signal = |number| unsafe { libc::kill(target as i32, number) };
        signal(libc::SIGSTOP);
        while !std::fs::read_to_string(format!("/proc/{target}/stat"))?.contains(") T ") {
            std::thread::yield_now();
        }
        kernel.launch(Launch::new(1, 32), (&data, word.at(0)))?;
        while !ctx.stream()?.is_idle()? {
            std::thread::yield_now();
        }
        signal(libc::SIGCONT);
        ctx.stream()?.quiet()?;
        ctx.stream()?.synchronize()?;
        let fetched = data.slice(3 * ROW..).to_vec()?;
        assert!(fetched.into_iter().eq((0..ROW).map(|i| 10 * i as u64 + 1)));
    } else {
        ctx.signal_wait_until(word.at(0), Cmp::Eq, 1)?;
        let received = data.slice(ROW..3 * ROW).to_vec()?;
        assert!(received.into_iter().eq((0..2 * ROW).map(|i| 10 * (i % ROW) as u64)));
    }
    Ok(ctx.barrier_all()?)
}

/// Transfers that are long enough for RMA, between heaps that grow by several chunks and shrink again.
pub fn large_transfers(ctx: &Context) -> ProgramResult<()> {
    let (peer, kernel) = (1 - ctx.my_pe(), ctx.load(start_transfers)?);
    for (round, len) in [20_000, 300_001, 300_001].into_iter().enumerate() {
        let of = |pe: usize| Vec::from_iter((0..len).map(|i| (100 * i + 10 * round + pe) as u64));
        // Freeing this leaves a chunk that is too short for the data, which so spans two.
        drop(ctx.alloc::<u8>(1 << 20)?);
        let (data, word) = (ctx.alloc::<u64>(4 * len)?, ctx.alloc::<Atomic<u64>>(1)?);
        let row = |k: usize| data.slice(k * len..(k + 1) * len);
        row(0).copy_from(&of(ctx.my_pe()))?;
        ctx.barrier_all()?;
        if ctx.my_pe() == 0 {
            kernel.launch(Launch::new(1, 32), (&data, word.at(0)))?;
            ctx.synchronize()?;
        } else {
            ctx.put(row(1), row(0), peer)?;
            ctx.fence()?;
            ctx.stream()?.put_signal(row(2), row(0), word.at(0), Signal::Add(1), peer)?;
            ctx.get(row(3), row(0), peer)?;
        }
        ctx.signal_wait_until(word.at(0), Cmp::Eq, 1)?;
        assert!(data.slice(len..).to_vec()? == of(peer).repeat(3), "round {round}");
        ctx.barrier_all()?;
        drop((data, word));
        ctx.trim()?;
    }
    Ok(())
}
