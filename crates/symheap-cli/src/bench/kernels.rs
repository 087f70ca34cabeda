//! The benchmark's kernels. Each repeats one call `iters` times.

use symheap::device::{Atomic, Cmp, Op, Pe, Signal, Slot, View, kernel, thread};

/// Latency depends on which part of the cache holds a word, so `fetch_add` goes round many.
pub const COUNTERS: usize = 256;
pub const COUNTER_STRIDE: usize = 520;

#[kernel]
pub fn ping_pong(pe: Pe, flag: Slot<Atomic<u64>>, first: u64, iters: u32) {
    let me = pe.my_pe();
    if me > 1 {
        return;
    }
    for i in first..first + u64::from(iters) {
        if me == 0 {
            pe.atomic_set(flag, i, 1);
        }
        pe.wait_until(flag, Cmp::Ge, i);
        if me == 1 {
            pe.atomic_set(flag, i, 0);
        }
    }
}

#[kernel]
pub fn signal_ping_pong(
    pe: Pe,
    dst: View<f32>,
    src: View<f32>,
    flag: Slot<Atomic<u64>>,
    first: u64,
    iters: u32,
) {
    let me = pe.my_pe();
    if me > 1 {
        return;
    }
    for i in first..first + u64::from(iters) {
        if me == 0 {
            pe.block().put_signal_nbi(dst, src, flag, Signal::Set(i), 1);
        }
        if thread::rank() == 0 {
            pe.signal_wait_until(flag, Cmp::Ge, i);
        }
        thread::sync_block();
        if me == 1 {
            pe.block().put_signal_nbi(dst, src, flag, Signal::Set(i), 0);
        }
    }
}

#[kernel]
pub fn fetch_add(pe: Pe, counters: View<Atomic<u64>>, iters: u32) {
    if pe.my_pe() != 0 {
        return;
    }
    let mut last = 0;
    // The operand depends on the last result, so the calls cannot overlap.
    for i in 0..iters as usize {
        last = pe.atomic_fetch_add(counters.at(i % COUNTERS * COUNTER_STRIDE), 1 + (last >> 63), 1);
    }
}

#[kernel]
pub fn barrier_thread(pe: Pe, iters: u32) {
    for _ in 0..iters {
        pe.thread().barrier_all();
    }
}

#[kernel]
pub fn barrier_block(pe: Pe, iters: u32) {
    for _ in 0..iters {
        pe.block().barrier_all();
    }
}

macro_rules! collectives {
    ($($call:ident($($last:expr)?)),*) => {$(
        #[kernel(max_threads = 512, min_blocks = 1)]
        pub fn $call(pe: Pe, dst: View<f32>, src: View<f32>, iters: u32) {
            for _ in 0..iters {
                pe.block().$call(pe.world(), dst, src $(, $last)?);
            }
        }
    )*};
}

collectives!(reduce(Op::Sum), reducescatter(Op::Sum), broadcast(0), fcollect(), alltoall());

#[kernel(max_threads = 512)]
pub fn ring_put(pe: Pe, dst: View<f32>, src: View<f32>, iters: u32) {
    let (share, block) = (src.len() / thread::blocks(), thread::block_rank());
    let next = (pe.my_pe() + 1) % pe.n_pes();
    for _ in 0..iters {
        pe.block().put_nbi(dst.row(block, share), src.row(block, share), next);
    }
    pe.block().quiet();
}
