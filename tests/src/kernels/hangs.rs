//! Kernels that wait for a long time, and kernels whose schedule or traffic the tests inspect.

use symheap::device::{Atomic, Cmp, Pe, Signal, Slot, View, kernel, thread};

/// All PEs except `absent` call a barrier. That PE waits for `word` if `waits` is set, or else returns.
#[kernel]
pub fn meet_without(pe: Pe, absent: usize, waits: u32, word: Slot<Atomic<i64>>) {
    if pe.my_pe() != absent {
        pe.grid().barrier_all(); // kernel barrier
    } else if waits != 0 && thread::grid_rank() == 37 {
        pe.wait_until(word, Cmp::Lt, -4); // kernel wait
    }
}

/// Spins for a while, and then adds one to `word` on PE `to`.
#[kernel]
pub fn signal_late(pe: Pe, microseconds: u64, word: Slot<Atomic<u64>>, to: usize) {
    super::lag(microseconds);
    pe.signal_op(word, Signal::Add(1), to);
}

/// Each thread draws tickets from PE 0, so the log shows the order in which all threads ran.
#[kernel]
pub fn draw(pe: Pe, counter: Slot<Atomic<u64>>, log: View<u64>) {
    for i in (thread::grid_rank()..log.len()).step_by(thread::grid_size()) {
        log.set(i, pe.atomic_fetch_inc(counter, 0));
    }
}

/// Puts `data[1]` into the next PE's `data[0]` and signals it, with a fence between if `fences` is
/// set. It copies what it received to `data[2]`, and writes the next PE's `data[3]` with no later
/// fence.
#[kernel]
pub fn pass_on(pe: Pe, fences: u32, data: View<u64>, word: Slot<Atomic<u64>>) {
    let next = (pe.my_pe() + 1) % pe.n_pes();
    pe.p(data.at(0), data.get(1), next);
    if fences != 0 {
        pe.thread().fence();
    }
    pe.signal_op(word, Signal::Set(1), next);
    pe.signal_wait_until(word, Cmp::Eq, 1);
    data.set(2, pe.g(data.at(0), pe.my_pe()));
    pe.p(data.at(3), 1, next);
    while pe.g(data.at(3), pe.my_pe()) == 0 {}
}

/// Sends the first half of `data` to the next PE, fetches a quarter from it, and broadcasts one element.
#[kernel]
pub fn make_traffic(pe: Pe, data: View<u64>) {
    let (next, quarter) = ((pe.my_pe() + 1) % pe.n_pes(), data.len() / 4);
    pe.block().put(data.row(0, 2 * quarter), data.row(1, 2 * quarter), next);
    pe.block().barrier_all();
    pe.block().get(data.row(0, quarter), data.row(3, quarter), next);
    pe.block().broadcast(pe.world(), data.row(0, 1), data.row(0, 1), 0);
}

/// Starts to copy the first quarter of `data` to PE 1's second and third, and PE 1's first to the last.
#[kernel]
pub fn start_transfers(pe: Pe, data: View<u64>, word: Slot<Atomic<u64>>) {
    let (block, row) = (pe.block(), |k| data.row(k, data.len() / 4));
    block.put_nbi(row(1), row(0), 1);
    block.fence();
    block.put_signal_nbi(row(2), row(0), word, Signal::Add(1), 1);
    block.get_nbi(row(3), row(0), 1);
}
