//! The fast path: from an address in the host space to a peer's, with no pointer to follow.
//!
//! The headers read the same table, so that the shortest calls need no call.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::context::{Ctx, DEFAULT};
use symheap_core::pe::Pe;

/// Some of the program's addresses, and where the first of them is in the first slot.
#[repr(C)]
struct Region {
    start: AtomicUsize,
    len: AtomicUsize,
    on_first: AtomicUsize,
}

/// `struct symheap_direct` of `shmem.h`, whose layout is compiled into programs. Outside a job it
/// has no PE.
#[repr(C)]
pub struct Host {
    /// The heap below its team blocks, and the program's variables.
    regions: [Region; 2],
    segment_bytes: AtomicUsize,
    /// The PEs, for inline calls on one element: 0 if a profiler has replaced any.
    inline_pes: AtomicUsize,
    /// The same for calls that would have to consider the GPU or the network: 0 if there is either.
    plain_pes: AtomicUsize,
    pes: AtomicUsize,
}

unsafe extern "C" {
    /// It is defined in C, since a program may have the loader move it.
    #[link_name = "symheap_direct_1"]
    pub safe static HOST: Host;
    safe fn symheap_is_profiled() -> bool;
}

impl Host {
    pub fn set(&self, pe: &Pe) {
        let heap = pe.host.addresses();
        for (region, (start, own)) in
            self.regions.iter().zip([(heap.start, &heap), (pe.variables, &pe.globals)])
        {
            region.start.store(start, Relaxed);
            region.len.store(own.len(), Relaxed);
            region.on_first.store(pe.on(pe.job.local_pes()[0], own.start), Relaxed);
        }
        self.segment_bytes.store(1 << pe.job.segment_shift(), Relaxed);
        // Calls that are checked or traced take the long way, as do those on a PE that is not its slot.
        let in_place =
            pe.job.local_pes().iter().enumerate().take_while(|&(slot, &pe)| slot == pe).count();
        let pes = if pe.is_observed || pe.allocation_table.is_some() { 0 } else { in_place };
        self.pes.store(pes, Relaxed);
        self.inline_pes.store(if symheap_is_profiled() { 0 } else { pes }, Relaxed);
        self.plain_pes
            .store(if pe.job.is_multi_node() { 0 } else { self.inline_pes.load(Relaxed) }, Relaxed);
        let _ = pe.device_observer.before_open.set(|| HOST.plain_pes.store(0, Relaxed));
    }

    /// Leaves the heap from `at` on to the calls that check a peer against a block's team.
    pub fn stop_at(&self, at: usize) {
        let [heap, _] = &self.regions;
        heap.len.fetch_min(at - heap.start.load(Relaxed), Relaxed);
    }

    pub fn clear(&self) {
        [&self.pes, &self.inline_pes, &self.plain_pes]
            .into_iter()
            .for_each(|pes| pes.store(0, Relaxed));
    }

    /// The address in `slot` of the program's `bytes` at `at`, if they are in a region.
    #[inline(always)]
    pub fn on(&self, slot: usize, at: usize, bytes: usize) -> Option<usize> {
        self.regions.iter().find_map(|region| {
            let (offset, len) =
                (at.wrapping_sub(region.start.load(Relaxed)), region.len.load(Relaxed));
            let there =
                || region.on_first.load(Relaxed) + offset + slot * self.segment_bytes.load(Relaxed);
            (offset < len && bytes <= len - offset).then(there)
        })
    }
}

/// The peer's address of `bytes` at `at`, if loads and stores on the default context reach it.
#[inline(always)]
pub fn range(ctx: Ctx, at: usize, bytes: usize, pe: c_int) -> Option<usize> {
    if ctx != DEFAULT || pe as usize >= HOST.pes.load(Relaxed) {
        std::hint::cold_path();
        return None;
    }
    HOST.on(pe as usize, at, bytes)
}

/// The same for an aligned element, which lies in symmetric memory if its first byte does.
#[inline(always)]
pub fn element(ctx: Ctx, at: usize, bytes: usize, pe: c_int) -> Option<usize> {
    if at & (bytes - 1) != 0 {
        std::hint::cold_path();
        return None;
    }
    range(ctx, at, 0, pe)
}
