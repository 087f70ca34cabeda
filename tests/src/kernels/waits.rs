//! Waits, tests and ordering.

use symheap::device::{Atomic, AtomicInteger, Cmp, Condition, Pe, Signal, Slot, View, kernel};

use super::calls::SCOPES;
use super::lag;

pub const CMPS: [Cmp; 6] = [Cmp::Eq, Cmp::Ne, Cmp::Gt, Cmp::Le, Cmp::Lt, Cmp::Ge];
pub const WORDS: usize = 5;
/// What a round logs: `test` of word 0, `test_all`, `test_any`, `test_some`, then the indices found.
pub const LOGGED: usize = 4 + WORDS;
pub const NONE: usize = usize::MAX;

/// The comparison of round `round`, and whether it uses a separate value for each word.
pub fn comparison(round: usize) -> (Cmp, bool) {
    (CMPS[round % 6], round / 6 % 2 == 1)
}

/// The kind of wait in round `round`: on word 0, or for all, any or some of the words.
pub fn wait_kind(round: usize) -> usize {
    round / 12 % 4
}

/// In each round the words start as `before`, and are tested. After a delay, the previous PE sets
/// them to `after` while this PE waits. The test and the wait each log a row.
#[inline(always)]
fn run<T: AtomicInteger>(
    pe: Pe,
    words: View<Atomic<T>>,
    [before, after, values]: [View<T>; 3],
    status: View<i32>,
    log: View<usize>,
) {
    let (me, next) = (pe.my_pe(), (pe.my_pe() + 1) % pe.n_pes());
    let waits = pe.block().rank() == 0;
    for round in 0..status.len() / WORDS {
        let (values, (cmp, vector)) = (values.row(round, WORDS), comparison(round));
        let condition = if vector {
            Condition::vector(words, cmp, values)
        } else {
            Condition::new(words, cmp, values.get(0))
        };
        let condition = condition.except(status.row(round, WORDS));
        let (tested, waited) = (log.row(2 * round, LOGGED), log.row(2 * round + 1, LOGGED));
        if waits {
            (0..WORDS).for_each(|i| pe.atomic_set(words.at(i), before.get(round * WORDS + i), me));
            tested.set(0, pe.test(words.at(0), cmp, values.get(0)).into());
            tested.set(1, pe.test_all(condition).into());
            tested.set(2, pe.test_any(condition).unwrap_or(NONE));
            tested.set(3, pe.test_some(condition, tested.slice(4..)));
        }
        pe.block().barrier_all();
        if waits {
            match wait_kind(round) {
                0 => waited.set(
                    0,
                    (pe.wait_until(words.at(0), cmp, values.get(0)) == after.get(round * WORDS))
                        .into(),
                ),
                1 => pe.wait_until_all(condition),
                2 => waited.set(2, pe.wait_until_any(condition).unwrap_or(NONE)),
                _ => waited.set(3, pe.wait_until_some(condition, waited.slice(4..))),
            }
            // Log which words satisfy the condition now. Once one does, it continues to.
            let holds =
                |i| usize::from(pe.test(words.at(i), cmp, values.get(if vector { i } else { 0 })));
            waited.set(1, (0..WORDS).map(|i| holds(i) << i).sum());
        } else if pe.block().rank() == 32 {
            for i in 0..WORDS {
                lag(3);
                // A fetching atomic lets the emulator run the waiting thread in between.
                pe.atomic_fetch(words.at(i), me);
                pe.atomic_set(words.at(i), after.get(round * WORDS + i), next);
            }
        }
        pe.block().barrier_all();
    }
}

macro_rules! kernels {
    ($($name:ident: $ty:ty,)*) => {$(
        #[kernel]
        pub fn $name(
            pe: Pe,
            words: View<Atomic<$ty>>,
            before: View<$ty>,
            after: View<$ty>,
            values: View<$ty>,
            status: View<i32>,
            log: View<usize>,
        ) {
            run(pe, words, [before, after, values], status, log);
        }
    )*};
}

kernels! {
    waits_u32: u32,
    waits_i32: i32,
    waits_u64: u64,
    waits_i64: i64,
}

/// Counts how often `wait_until_any` picks each of `words`, all of which satisfy the condition.
#[kernel]
pub fn pick_any(pe: Pe, words: View<Atomic<u32>>, picks: View<u32>) {
    for _ in 0..2000 {
        let i = pe.wait_until_any(Condition::new(words, Cmp::Eq, 0)).unwrap_or(NONE);
        picks.set(i, picks.get(i) + 1);
    }
}

/// Passes new data around the ring in each round, ordered only by a fence or a quiet and a signal,
/// and counts the stale elements. Reading the elements keeps their old values in the cache.
#[kernel]
pub fn pass_messages(
    pe: Pe,
    scope: usize,
    inbox: View<u64>,
    signals: View<Atomic<u64>>,
    stale: Slot<Atomic<u64>>,
    rounds: u64,
) {
    let (group, me, pes) = (pe.group(SCOPES[scope]), pe.my_pe(), pe.n_pes());
    let (next, previous, arrived, read) =
        ((me + 1) % pes, (me + pes - 1) % pes, signals.at(0), signals.at(1));
    for round in 1..=rounds {
        for i in (group.rank()..inbox.len()).step_by(group.size()) {
            pe.p(inbox.at(i), round << 32 | i as u64, next);
        }
        if round % 2 == 0 {
            group.fence();
        } else {
            group.quiet();
        }
        if group.rank() == group.size() - 1 {
            pe.signal_op(
                arrived,
                if round % 3 == 0 { Signal::Set(round) } else { Signal::Add(1) },
                next,
            );
            if round % 5 == 0 {
                while pe.signal_fetch(arrived) < round {}
            } else {
                pe.signal_wait_until(arrived, Cmp::Ge, round);
            }
        }
        group.join();
        let ours = (group.rank()..inbox.len()).step_by(group.size());
        pe.atomic_add(
            stale,
            ours.filter(|&i| inbox.get(i) != round << 32 | i as u64).count() as u64,
            me,
        );
        group.fence();
        if group.rank() == 0 {
            pe.signal_op(read, Signal::Set(round), previous);
            pe.signal_wait_until(read, Cmp::Ge, round);
        }
        group.join();
    }
}
