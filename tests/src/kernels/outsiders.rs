//! Kernels that use a team's buffer.

use symheap::device::{Atomic, Pe, SharedCtx, View, kernel};

/// Adds `amount` to the first word on PE `peer`.
#[kernel]
pub fn add(pe: Pe, words: View<Atomic<u64>>, amount: u64, peer: usize) {
    pe.atomic_add(words.at(0), amount, peer);
}

/// Records, for each PE, whether it has `data`.
#[kernel]
pub fn who_has(pe: Pe, data: View<u32>, found: View<u32>) {
    for peer in 0..pe.n_pes() {
        found.set(peer, pe.ptr(data, peer).is_some().into());
    }
}

#[kernel]
pub fn put(pe: Pe, data: View<u32>, peer: usize) {
    pe.block().put(data, data, peer); // put
}

#[kernel]
pub fn store_unchecked(pe: Pe, ctx: SharedCtx, data: View<u32>, peer: usize) {
    pe.with(ctx).p(data.at(0), 1, peer);
}
