//! Puts and gets.

use symheap::{Cmp, Context, ErrorKind, Host, ProgramResult, Session, Signal, Space};

use crate::checks::assert_error;

pub fn run<S: Space>(ctx: &Context) -> ProgramResult<()> {
    lengths::<S>(ctx)?;
    strided::<S>(ctx)?;
    started::<S>(ctx)?;
    signalled::<S>(ctx)?;
    contexts::<S>(ctx)
}

fn neighbours(ctx: &Context) -> (usize, usize) {
    ((ctx.my_pe() + 1) % ctx.n_pes(), (ctx.my_pe() + ctx.n_pes() - 1) % ctx.n_pes())
}

/// Tests lengths on both sides of each threshold of the copy routines, at several alignments, with
/// guard bytes around the destination.
fn lengths<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (next, previous) = neighbours(ctx);
    let long = if ctx.n_pes() <= 2 { (16 << 20) + 77 } else { 100_000 };
    for len in [0, 1, 2, 3, 4, 8, 9, 8191, 8192, 8193, 8192 + 191, long] {
        let (buffer, staged) = (ctx.alloc_in::<u8, S>(len + 70)?, ctx.alloc_in::<u8, Host>(len)?);
        for skip in [0, 1, 64].into_iter().take(if len == long { 2 } else { 3 }) {
            let message =
                |pe: usize| (0..len).map(|i| (i % 251 + pe + skip) as u8).collect::<Vec<_>>();
            let middle = buffer.slice(skip..skip + len);
            buffer.copy_from(&vec![9; len + 70])?;
            ctx.barrier_all()?;
            ctx.put(middle, &message(ctx.my_pe()), next)?;
            ctx.barrier_all()?;
            assert!(
                buffer.to_vec()? == [vec![9; skip], message(previous), vec![9; 70 - skip]].concat(),
                "{len} at {skip}"
            );
            ctx.get(&staged, middle, next)?;
            assert!(staged.to_vec()? == message(ctx.my_pe()), "{len} at {skip}");
            ctx.barrier_all()?;
        }
    }
    Ok(())
}

fn strided<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (next, previous) = neighbours(ctx);
    let (buffer, source) = (ctx.alloc_in::<u32, S>(40)?, |pe: usize| {
        (1..=40).map(|i| 100 * pe as u32 + i).collect::<Vec<_>>()
    });
    for (to, from, block, count) in
        [(1, 1, 1, 40), (3, 1, 1, 13), (2, 5, 2, 8), (7, 4, 4, 5), (5, 5, 0, 3), (9, 9, 3, 0)]
    {
        let places =
            || (0..count).flat_map(|i| (0..block).map(move |k| (i * to + k, i * from + k)));
        let (mut expected, mut back, mut fetched) = ([0; 40], [0; 40], [0; 40]);
        for (dst, src) in places() {
            (expected[dst], back[src]) = (source(previous)[src], source(ctx.my_pe())[src]);
        }
        buffer.copy_from(&[0; 40])?;
        ctx.barrier_all()?;
        match block {
            1 => ctx.iput(&buffer, &source(ctx.my_pe()), to, from, count, next)?,
            _ => ctx.ibput(&buffer, &source(ctx.my_pe()), to, from, block, count, next)?,
        }
        ctx.barrier_all()?;
        match block {
            1 => ctx.iget(&mut fetched, &buffer, from, to, count, next)?,
            _ => ctx.ibget(&mut fetched, &buffer, from, to, block, count, next)?,
        }
        assert_eq!((buffer.to_vec()?, fetched), (expected.to_vec(), back));
        ctx.barrier_all()?;
    }
    let refused = |[to, from, block, count]: [usize; 4], words: &[&str]| {
        let put = ctx.ibput(&buffer, &[0; 40], to, from, block, count, 0);
        assert_error(put, ErrorKind::Invalid, words)
    };
    refused([2, 1, 1, 21], &["reaches 41, past its limit of 40"]);
    refused([usize::MAX, 1, 1, 3], &["past its limit"]);
    refused([2, 3, 3, 2], &["a stride of 2 is less than a block of 3"]);
    Ok(())
}

/// A scope completes all its gets, even if it ends in an error.
fn started<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let ((next, _), len) = (neighbours(ctx), 5000);
    let values = |pe: usize| Vec::from_iter(pe * len..(pe + 1) * len);
    let buffer = ctx.world().alloc_from::<_, S>(&values(ctx.my_pe()))?;
    let (mut short, mut long) = ([0; 2], vec![0; len]);
    let ended = ctx.scope(|scope| {
        scope.get(&mut short, buffer.slice(3..5), next)?;
        scope.get(&mut long, &buffer, next)?;
        scope.put(&buffer, &[0], next)
    });
    assert_error(ended, ErrorKind::Invalid, &["the source has 1 elements"]);
    assert!(short == values(next)[3..5] && long == values(next));
    Ok(ctx.barrier_all()?)
}

/// The data changes each round, and is read as soon as its signal is seen.
fn signalled<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (next, previous) = neighbours(ctx);
    let (inbox, words) = (ctx.alloc_in::<u64, S>(300)?, ctx.alloc_in::<_, S>(2)?);
    for round in 1..=20 {
        let (message, mut seen) = ([round * 1000 + ctx.my_pe() as u64; 300], [0; 300]);
        match round % 3 {
            0 => ctx.put_signal(&inbox, &message, words.at(0), Signal::Set(round), next)?,
            1 => ctx.scope(|scope| {
                scope.put_signal(&inbox, &message, words.at(0), Signal::Add(1), next)
            })?,
            _ => ctx.scope(|scope| {
                scope.put(&inbox, &message, next)?;
                ctx.fence()?;
                ctx.signal_op(words.at(0), Signal::Add(1), next)
            })?,
        }
        assert_eq!(ctx.signal_wait_until(words.at(0), Cmp::Ge, round)?, round);
        ctx.get(&mut seen, &inbox, ctx.my_pe())?;
        assert_eq!(
            (seen, ctx.signal_fetch(words.at(0))?),
            ([round * 1000 + previous as u64; 300], round)
        );
        ctx.signal_op(words.at(1), Signal::Set(round), previous)?;
        ctx.wait_until(words.at(1), Cmp::Eq, round)?;
    }
    Ok(())
}

fn contexts<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, buffer) = (ctx.my_pe(), ctx.n_pes(), ctx.alloc_in::<usize, S>(1)?);
    let backwards =
        ctx.world().split_strided(pes - 1, -1, pes)?.expect("all are in it").create_ctx();
    assert_eq!(backwards.team().my_pe(), pes - 1 - me);
    let mut hints = Session::default();
    (hints.batch, hints.total_ops) = (true, Some(1));
    backwards.session(hints, |backwards| backwards.p(buffer.at(0), me + 1, me))?;
    backwards.pe_quiet(&[me])?;
    ctx.world().sync()?;
    assert_eq!((buffer.to_vec()?[0], backwards.g(buffer.at(0), 0)?), (pes - me, 1));
    assert_eq!(
        (backwards.ptr(&buffer, pes - 1 - me), ctx.ptr(&buffer, pes)),
        (Some(buffer.as_ptr()), None)
    );
    assert_error(
        backwards.pe_quiet(&[0, pes]),
        ErrorKind::Invalid,
        &["out of range for a context"],
    );
    Ok(ctx.barrier_all()?)
}
