//! Tests that need a multi-node job.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs};

use symheap::{
    Atomic, Builder, Cmp, Context, ErrorKind, Host, Op, Predefined, ProgramResult, Signal, Space,
    Start, Tcp, UniqueId, bf16,
};

use crate::checks::assert_error;

/// The node of `pe`, from `SUITE_LAYOUT`, which has one digit for each PE.
pub fn node_of(pe: usize) -> u8 {
    env::var("SUITE_LAYOUT").map_or(0, |layout| layout.as_bytes()[pe])
}

/// Checks the predefined teams, and which PEs are directly accessible.
pub fn layout(ctx: &Context) -> ProgramResult<()> {
    let (me, all, word) = (ctx.my_pe(), 0..ctx.n_pes(), ctx.alloc_in::<u64, Host>(1)?);
    let place = |pe: usize| (0..pe).filter(|&before| node_of(before) == node_of(pe)).count();
    let here: Vec<_> = all.clone().filter(|&pe| node_of(pe) == node_of(me)).collect();
    let alike: Vec<_> = all.clone().filter(|&pe| place(pe) == place(me)).collect();
    assert_eq!(Vec::from_iter(all.filter(|&pe| ctx.ptr(&word, pe).is_some())), here);
    for (which, pes) in
        [(Predefined::Node, &here), (Predefined::Shared, &here), (Predefined::SameMypeNode, &alike)]
    {
        let team = ctx.predefined(which).expect("every PE has one");
        let members = (0..team.n_pes()).filter_map(|rank| team.translate_pe(rank, ctx.world()));
        assert_eq!(&members.collect::<Vec<_>>(), pes);
        word.copy_from(&[1 << me])?;
        team.reduce(&word, &word, Op::Sum)?;
        assert_eq!(word.to_vec()?, [pes.iter().map(|pe| 1 << pe).sum::<u64>()]);
    }
    Ok(())
}

/// Transfers data that spans several pipeline chunks and several registered regions.
pub fn large<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, world) = (ctx.my_pe(), ctx.n_pes(), ctx.world());
    let (next, len) = ((me + 1) % pes, (4 << 20) + 4099);
    let pattern = |pe: usize, len: usize| (0..len as u64).map(move |i| i * 31 + pe as u64);
    let (data, mut back, flag) =
        (ctx.alloc_in::<u64, S>(len)?, vec![0; len], ctx.alloc_in::<Atomic<u64>, S>(1)?);
    // With fences, a small put, a large one and another small one to the same place arrive in order.
    ctx.p(data.at(7), 1, next)?;
    ctx.fence()?;
    let mut values: Vec<_> = pattern(me, len).collect();
    values[9] = 0;
    ctx.scope(|scope| scope.put(&data, &values[..], next))?;
    ctx.put_signal(data.slice(9..10), &[9 * 31 + me as u64], flag.at(0), Signal::Add(1), next)?;
    ctx.wait_until(flag.at(0), Cmp::Eq, 1)?;
    assert!(data.to_vec()?.into_iter().eq(pattern((me + pes - 1) % pes, len)));
    ctx.get(&mut back[..], &data, next)?;
    assert!(back.into_iter().eq(pattern(me, len)));
    ctx.barrier_all()?;

    let part = 300_007;
    data.slice(..part).copy_from(&Vec::from_iter(pattern(me, part)))?;
    world.fcollect(data.slice(..pes * part), data.slice(..part))?;
    assert!(
        data.slice(..pes * part)
            .to_vec()?
            .into_iter()
            .eq((0..pes).flat_map(|pe| pattern(pe, part)))
    );
    world.reducescatter(data.slice(..part), data.slice(..pes * part), Op::Sum)?;
    assert!(
        data.slice(..part)
            .to_vec()?
            .into_iter()
            .eq(pattern(me, part).map(|value| value * pes as u64))
    );

    // A sum that was rounded on each node would lose the ones.
    let term = |pe: usize, i: usize| if (pe + i).is_multiple_of(pes) { 256.0 } else { 1.0 };
    let halves = ctx.alloc_in::<bf16, S>(1_200_001)?;
    halves.copy_from(&Vec::from_iter((0..halves.len()).map(|i| bf16::from_f32(term(me, i)))))?;
    world.reduce(&halves, &halves, Op::Sum)?;
    assert!(halves.to_vec()?.into_iter().all(|sum| sum == bf16::from_f32(255.0 + pes as f32)));

    // Where the order of the terms matters, all PEs get identical bits, in every run.
    let term = |pe: usize, i: usize| 1.0 / (3 * pe + i % 1000 + 1) as f32;
    let (terms, sums) = (ctx.alloc_in::<f32, S>(600_001)?, ctx.alloc_in::<f32, S>(600_001)?);
    terms.copy_from(&Vec::from_iter((0..terms.len()).map(|i| term(me, i))))?;
    world.reduce(&sums, &terms, Op::Sum)?;
    world.reduce(&terms, &terms, Op::Sum)?;
    ctx.barrier_all()?;
    let (own, mut theirs) = (sums.to_vec()?, vec![0.0; sums.len()]);
    ctx.get(&mut theirs[..], &terms, next)?;
    let is_close = |(i, sum): (usize, &f32)| {
        (sum / (0..pes).map(|pe| term(pe, i)).sum::<f32>() - 1.0).abs() < 1e-6
    };
    assert!(own == theirs && own.iter().enumerate().all(is_close));
    Ok(ctx.barrier_all()?)
}

/// Transfers make progress without calls: the last PE makes none while the first accesses its
/// memory, and the first makes none after starting a put.
pub fn unattended(ctx: &Context) -> ProgramResult<()> {
    let (last, words, bulk) =
        (ctx.n_pes() - 1, ctx.alloc_in::<u64, Host>(1)?, ctx.alloc_in::<u8, Host>(1 << 20)?);
    let counter = ctx.alloc_in::<Atomic<u64>, Host>(1)?;
    // SAFETY: the word is aligned, is in this PE's live buffer, and is only ever written whole.
    let word = unsafe { AtomicU64::from_ptr(words.as_ptr()) };
    let compute_until = |value| while word.load(Ordering::Acquire) != value {};
    if ctx.my_pe() == 0 {
        ctx.put(&bulk, &vec![5; bulk.len()][..], last)?;
        ctx.quiet()?;
        assert_eq!((ctx.g(bulk.at(77), last)?, ctx.atomic_fetch_inc(counter.at(0), last)?), (5, 0));
        ctx.scope(|scope| scope.put(&words, &[1], last).map(|()| compute_until(2)))?;
    } else if ctx.my_pe() == last {
        compute_until(1);
        ctx.p(words.at(0), 2, 0)?;
    }
    Ok(ctx.barrier_all()?)
}

/// Runs `pes` threads, with the bootstrap method that `way` names. For a unique id, `SUITE_ID`
/// holds a file, a rank and a size. For TCP it may hold a server, a node id (of two), and that
/// node's PE count.
pub fn start(way: &str, pes: usize) -> symheap::Result<()> {
    let start =
        match (way, &Vec::from_iter(env::var("SUITE_ID").unwrap_or_default().split(' '))[..]) {
            ("mpi", _) => Start::mpi(),
            ("id", &[file, rank, size]) => {
                if rank == "0" {
                    fs::write(file, UniqueId::new()?.as_bytes()).expect("the file can be written");
                }
                let read = || UniqueId::from_bytes(&fs::read(file).ok()?).ok();
                let id = std::iter::repeat_with(read).flatten().next().expect("it never ends");
                Start::unique_id(id, rank.parse().expect("a rank"), size.parse().expect("a size"))
            }
            ("tcp", &[server, node, pes]) => Start::tcp(
                Tcp::new()
                    .nodes(2)
                    .node_id(node.parse().expect("a node"))
                    .pes_per_node(pes.parse().expect("a count"))
                    .server(server)
                    .secret(b"given in the program"),
            ),
            _ => Start::tcp(Tcp::new()),
        };
    let program = |ctx: &Context| {
        layout(ctx)?;
        crate::together::one_word::<symheap::Device>(ctx, ctx.world())?;
        crate::together::contexts(ctx)?;
        println!("PE {} of {} is done", ctx.my_pe(), ctx.n_pes());
        Ok(())
    };
    Builder::new().start(start).run(pes, program)?;
    if way == "mpi" {
        let again = Builder::new().start(Start::mpi()).run(pes, program);
        assert_error(again, ErrorKind::Invalid, &["MPI has been finalised"]);
    }
    Ok(())
}
