//! Kernels that work beside the host's calls.

pub mod language;

use symheap::device::{
    Atomic, Cmp, Ctx, Op, Pe, SharedCtx, Signal, Slot, Team, View, kernel, thread,
};

/// Each thread adds to three words of PE 0 with different atomics: 3, 0.5 and 1 in each round.
#[kernel]
pub fn add(
    pe: Pe,
    count: Slot<Atomic<u64>>,
    sum: Slot<Atomic<f32>>,
    swaps: Slot<Atomic<u32>>,
    rounds: u32,
) {
    for _ in 0..rounds {
        pe.atomic_fetch_add(count, 1, 0);
        pe.signal_op(count, Signal::Add(2), 0);
        pe.atomic_add(sum, 0.5, 0);
    }
    let mut seen = 0;
    while thread::rank() == 0 {
        match pe.atomic_compare_swap(swaps, seen, seen + 1, 0) {
            old if old == seen => break,
            old => seen = old,
        }
    }
}

/// Waits for the host's signal, passes `inbox` on to the next PE, and gets `outbox` from it.
#[kernel]
pub fn relay(
    pe: Pe,
    inbox: View<u32>,
    outbox: View<u32>,
    fetched: View<u32>,
    words: View<Atomic<u64>>,
) {
    let next = (pe.my_pe() + 1) % pe.n_pes();
    pe.signal_wait_until(words.at(0), Cmp::Eq, 1);
    pe.block().put_signal(outbox, inbox, words.at(1), Signal::Add(5), next);
    pe.block().get(fetched, outbox, next);
}

/// Waits for `go`, and then sums over the team.
#[kernel]
pub fn sum_later(pe: Pe, team: Team, data: View<u32>, go: Slot<Atomic<u64>>) {
    if team.my_pe() == 0 {
        pe.signal_wait_until(go, Cmp::Eq, 1);
    }
    pe.block().reduce(team, data, data, Op::Sum);
}

/// All-gathers the members' world PE numbers, and logs the translations of this PE's number.
#[kernel]
pub fn roll_call(pe: Pe, team: Team, names: View<u32>, log: View<usize>) {
    let own = names.slice(team.my_pe()..=team.my_pe());
    own.set(0, pe.my_pe() as u32);
    pe.thread().fcollect(team, names, own);
    log.set(0, team.translate_pe(team.my_pe(), pe.world()).unwrap_or(usize::MAX));
    log.set(1, pe.world().translate_pe(pe.my_pe(), team).unwrap_or(usize::MAX));
}

/// Writes this PE's world number to the PE that is `ahead` ranks further in each context's team.
#[kernel]
pub fn pass_on(pe: Pe, ctx: Ctx, shared: SharedCtx, data: View<usize>, ahead: [usize; 2]) {
    let (checked, direct) = (pe.with(ctx), pe.with(shared));
    checked.thread().put(
        data.slice(..1),
        &[pe.my_pe()],
        (checked.my_pe() + 1) % checked.n_pes() + ahead[0],
    );
    direct.p(data.at(1), pe.my_pe(), (direct.my_pe() + 1) % direct.n_pes() + ahead[1]);
}

/// Writes to `data` on PE `target`. If that is `usize::MAX`, it calls a world barrier instead.
#[kernel]
pub fn reach(pe: Pe, data: View<u32>, target: usize) {
    if target == usize::MAX { pe.thread().barrier_all() } else { pe.p(data.at(0), 77, target) }
}
