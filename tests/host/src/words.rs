//! Atomics, waits and locks.

use std::fmt::Debug;

use symheap::device::{AtomicInteger, AtomicNumber};
use symheap::{
    Atomic, Cmp, Condition, Context, ErrorKind, Op, ProgramResult, Space, Sym, Team, bf16, f16,
};

use crate::checks::assert_error;

pub fn run<S: Space>(ctx: &Context) -> ProgramResult<()> {
    integers::<u32, S>(ctx, |n| n as u32)?;
    integers::<i32, S>(ctx, |n| n as i32)?;
    integers::<u64, S>(ctx, |n| (n << 32) as u64 | n as u32 as u64)?;
    integers::<i64, S>(ctx, |n| n)?;
    other_forms::<S>(ctx)?;
    floats::<f16, S>(ctx, f16::from_f64)?;
    floats::<bf16, S>(ctx, bf16::from_f64)?;
    floats::<f32, S>(ctx, |x| x as f32)?;
    floats::<f64, S>(ctx, |x| x)?;
    waits::<S>(ctx)?;
    lock::<S>(ctx)?;
    in_threads::<S>(ctx)
}

/// Each PE operates on its neighbour's middle word. `of` converts a small number to `T`, and
/// commutes with the bitwise operations.
fn integers<T: AtomicInteger + Debug, S: Space>(
    ctx: &Context,
    of: fn(i64) -> T,
) -> ProgramResult<()> {
    let (words, pe) = (ctx.alloc_in::<Atomic<T>, S>(3)?, (ctx.my_pe() + 1) % ctx.n_pes());
    let word = words.at(1);
    ctx.atomic_set(word, of(12), pe)?;
    assert_eq!(ctx.atomic_fetch_and(word, of(10), pe)?, of(12));
    assert_eq!(ctx.atomic_fetch_or(word, of(3), pe)?, of(8));
    assert_eq!(ctx.atomic_fetch_xor(word, of(6), pe)?, of(11));
    assert_eq!(ctx.atomic_fetch_add(word, of(7), pe)?, of(13));
    assert_eq!(ctx.atomic_compare_swap(word, of(1), of(2), pe)?, of(20));
    assert_eq!(ctx.atomic_compare_swap(word, of(20), of(5), pe)?, of(20));
    // -1 is below 5 in a signed type, and above it in an unsigned one.
    assert_eq!(ctx.atomic_fetch_min(word, of(-1), pe)?, of(5));
    assert_eq!(ctx.atomic_fetch_max(word, of(3), pe)?, of(5).min(of(-1)));
    let (mut swapped, mut counted) = (of(0), of(9));
    ctx.scope(|scope| scope.atomic_swap(&mut swapped, word, of(0), pe))?;
    ctx.scope(|scope| scope.atomic_fetch_inc(&mut counted, word, pe))?;
    ctx.atomic_inc(word, pe)?;
    assert_eq!((swapped, counted), (of(5).min(of(-1)).max(of(3)), of(0)));
    ctx.barrier_all()?;
    assert_eq!(words.to_vec()?.into_iter().map(T::to_word).collect::<Vec<_>>(), [0, 2, 0]);
    Ok(())
}

/// Tests the non-fetching and non-blocking atomics, each on its own word, which starts at 12.
fn other_forms<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (words, pe) = (ctx.alloc_in::<Atomic<i64>, S>(14)?, (ctx.my_pe() + 1) % ctx.n_pes());
    words.copy_from(&[12; 14])?;
    ctx.barrier_all()?;
    ctx.atomic_add(words.at(0), 10, pe)?;
    ctx.atomic_and(words.at(1), 10, pe)?;
    ctx.atomic_or(words.at(2), 10, pe)?;
    ctx.atomic_xor(words.at(3), 10, pe)?;
    ctx.atomic_min(words.at(4), 10, pe)?;
    ctx.atomic_max(words.at(5), 17, pe)?;
    let mut fetched = [0; 8];
    let [add, and, or, xor, min, max, swapped, read] = &mut fetched;
    ctx.scope(|scope| {
        scope.atomic_fetch_add(add, words.at(6), 10, pe)?;
        scope.atomic_fetch_and(and, words.at(7), 10, pe)?;
        scope.atomic_fetch_or(or, words.at(8), 10, pe)?;
        scope.atomic_fetch_xor(xor, words.at(9), 10, pe)?;
        scope.atomic_fetch_min(min, words.at(10), 10, pe)?;
        scope.atomic_fetch_max(max, words.at(11), 17, pe)?;
        scope.atomic_compare_swap(swapped, words.at(12), 12, 3, pe)?;
        scope.atomic_fetch(read, words.at(13), pe)
    })?;
    ctx.barrier_all()?;
    let changed = [22, 8, 14, 6, 10, 17];
    assert_eq!((fetched, words.to_vec()?), ([12; 8], [&changed[..], &changed, &[3, 12]].concat()));
    Ok(())
}

fn floats<T: AtomicNumber + Debug + PartialEq, S: Space>(
    ctx: &Context,
    of: fn(f64) -> T,
) -> ProgramResult<()> {
    let (words, me) = (ctx.alloc_in::<Atomic<T>, S>(3)?, ctx.my_pe());
    (0..4).try_for_each(|_| ctx.atomic_add(words.at(1), of(0.25), 0))?;
    ctx.atomic_set(words.at(2), of(-1.5), me)?;
    assert_eq!(ctx.atomic_swap(words.at(2), of(3.0), me)?, of(-1.5));
    ctx.barrier_all()?;
    assert_eq!(ctx.atomic_fetch(words.at(1), 0)?, of(ctx.n_pes() as f64));
    assert_eq!([words.to_vec()?[0], words.to_vec()?[2]], [of(0.0), of(3.0)]);
    Ok(ctx.barrier_all()?)
}

fn waits<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (values, words) = ([-2, 0, 5, 5], ctx.alloc_in::<Atomic<i32>, S>(4)?);
    words.copy_from(&values)?;
    type Rule = fn(&i32, &i32) -> bool;
    let rules: [(Cmp, Rule); 6] = [
        (Cmp::Eq, i32::eq),
        (Cmp::Ne, i32::ne),
        (Cmp::Gt, i32::gt),
        (Cmp::Le, i32::le),
        (Cmp::Lt, i32::lt),
        (Cmp::Ge, i32::ge),
    ];
    for (cmp, rule) in rules {
        assert_eq!(ctx.test(words.at(0), cmp, 0)?, rule(&-2, &0));
        for (status, limits) in [([0; 4], [0; 4]), ([0, 1, 0, 7], [-2, 9, 6, 4]), ([1; 4], [0; 4])]
        {
            let condition = if limits == [0; 4] {
                Condition::new(&words, cmp, 0)
            } else {
                Condition::vector(&words, cmp, &limits)
            }
            .except(&status);
            let taking_part = || (0..4).filter(|&i| status[i] == 0);
            let holding: Vec<_> = taking_part().filter(|&i| rule(&values[i], &limits[i])).collect();
            assert_eq!(ctx.test_some(condition)?, holding);
            assert_eq!(ctx.test_all(condition)?, holding.len() == taking_part().count());
            assert!(ctx.test_any(condition)?.map_or(holding.is_empty(), |i| holding.contains(&i)));
            if !holding.is_empty() || status == [1; 4] {
                assert_eq!(ctx.wait_until_some(condition)?, holding);
                assert_eq!(ctx.wait_until_any(condition)?.is_some(), !holding.is_empty());
            }
        }
    }
    assert_error(
        ctx.test_all(Condition::vector(&words, Cmp::Eq, &[1])),
        ErrorKind::Invalid,
        &["has 1 elements"],
    );

    let flags = ctx.alloc_in::<Atomic<u64>, S>(ctx.n_pes())?;
    std::thread::sleep(std::time::Duration::from_millis(ctx.my_pe() as u64));
    (0..ctx.n_pes()).try_for_each(|pe| ctx.atomic_set(flags.at(ctx.my_pe()), 1, pe))?;
    ctx.wait_until_all(Condition::new(&flags, Cmp::Eq, 1))?;
    assert_eq!(flags.to_vec()?, vec![1; ctx.n_pes()]);
    Ok(())
}

fn lock<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (word, count) = (ctx.alloc_in::<_, S>(1)?, ctx.alloc_in::<usize, S>(1)?);
    for _ in 0..15 {
        let _held = ctx.lock(word.at(0))?;
        ctx.p(count.at(0), ctx.g(count.at(0), 0)? + 1, 0)?;
    }
    ctx.barrier_all()?;
    assert_eq!(ctx.g(count.at(0), 0)?, 15 * ctx.n_pes());
    let held = (ctx.my_pe() == 0).then(|| ctx.try_lock(word.at(0))).transpose()?;
    ctx.barrier_all()?;
    assert!(held.as_ref().map_or(ctx.try_lock(word.at(0))?.is_none(), Option::is_some));
    Ok(ctx.barrier_all()?)
}

/// Two threads of each PE share its context, and each has a team for its collectives.
fn in_threads<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (pes, count) = (ctx.n_pes(), ctx.alloc_in::<Atomic<u64>, S>(1)?);
    let prepare = |value: usize| {
        let team = ctx.world().split_strided(0, 1, pes)?.expect("all are in it");
        team.alloc_from::<_, S>(&[value]).map(|data| (team, data))
    };
    let parts = [prepare(1)?, prepare(5)?];
    let work = |(team, data): &(Team, Sym<usize, S>)| {
        (0..10).try_for_each(|_| ctx.atomic_inc(count.at(0), 0))?;
        team.reduce(data, data, Op::Sum)
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(&parts[1]));
        work(&parts[0]).and(other.join().expect("no panic"))
    })?;
    ctx.barrier_all()?;
    assert_eq!([parts[0].1.to_vec()?, parts[1].1.to_vec()?], [[pes], [5 * pes]]);
    assert_eq!(ctx.atomic_fetch(count.at(0), 0)?, 20 * pes as u64);
    Ok(ctx.barrier_all()?)
}
