//! The fast path's table, which maps a host address to a peer's without following a pointer.
//!
//! The inline functions of `shmem.h` read the same table, so the shortest calls never enter the
//! library.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use symheap_abi::{CTX_DEFAULT, Ctx};
use symheap_core::pe::Pe;

/// A range of the program's addresses, and where it starts in the node's first segment.
#[repr(C)]
struct Region {
    start: AtomicUsize,
    len: AtomicUsize,
    in_first_segment: AtomicUsize,
}

/// `struct symheap_direct` of `shmem.h`, whose layout is compiled into programs. Outside a job its
/// PE counts are 0, so every call takes the slow path.
#[repr(C)]
pub struct DirectTable {
    /// The heap up to its first team allocation, and the program's global variables.
    regions: [Region; 2],
    segment_bytes: AtomicUsize,
    /// The number of PEs that inline calls on one element may reach. It is 0 if a profiler has
    /// replaced any function.
    inline_pes: AtomicUsize,
    /// The number of PEs that other inline calls may reach. It is 0 with a GPU or a network.
    plain_pes: AtomicUsize,
    /// The number of PEs that the library's own fast paths may reach.
    pes: AtomicUsize,
}

unsafe extern "C" {
    /// The table is defined in C, since a program may have the loader move it (a copy relocation).
    #[link_name = "symheap_direct_1"]
    pub safe static DIRECT: DirectTable;
    safe fn symheap_is_profiled() -> bool;
}

impl DirectTable {
    pub fn set(&self, pe: &Pe) {
        let heap = pe.host.addresses();
        for (region, (start, own)) in
            self.regions.iter().zip([(heap.start, &heap), (pe.globals.start, &pe.globals.alias)])
        {
            region.start.store(start, Relaxed);
            region.in_first_segment.store(pe.on(pe.job.local_pes()[0], own.start), Relaxed);
        }
        self.regions[0].len.store(heap.len(), Relaxed);
        self.update_globals(pe);
        self.segment_bytes.store(1 << pe.job.segment_shift(), Relaxed);
        // Checked and traced jobs take the slow path, and so do PEs whose segment index is not
        // their number.
        let local_pes = pe.job.local_pes();
        let in_place = local_pes.iter().zip(0..).take_while(|&(&pe, rank)| pe == rank).count();
        let pes = if pe.is_observed || pe.allocation_table.is_some() { 0 } else { in_place };
        self.pes.store(pes, Relaxed);
        let inline_pes = if symheap_is_profiled() { 0 } else { pes };
        self.inline_pes.store(inline_pes, Relaxed);
        self.plain_pes.store(if pe.job.is_multi_node() { 0 } else { inline_pes }, Relaxed);
        let _ = pe.device_observer.before_open.set(|| DIRECT.plain_pes.store(0, Relaxed));
    }

    /// Lets the fast path reach the global variables once those of all PEs are mapped.
    pub fn update_globals(&self, pe: &Pe) {
        let [_, globals] = &self.regions;
        let len = if pe.globals.is_complete() { pe.globals.alias.len() } else { 0 };
        if globals.len.load(Relaxed) != len {
            globals.len.store(len, Relaxed);
        }
    }

    /// Sends addresses from `at` on to the slow path, which checks that the peer has the block.
    pub fn stop_at(&self, at: usize) {
        let [heap, _] = &self.regions;
        heap.len.fetch_min(at - heap.start.load(Relaxed), Relaxed);
    }

    pub fn clear(&self) {
        [&self.pes, &self.inline_pes, &self.plain_pes]
            .into_iter()
            .for_each(|pes| pes.store(0, Relaxed));
    }

    /// Returns the address of the program's `bytes` at `at` in the given segment, if a region holds
    /// them.
    #[inline(always)]
    pub fn on(&self, local_rank: usize, at: usize, bytes: usize) -> Option<usize> {
        for region in &self.regions {
            let (offset, len) =
                (at.wrapping_sub(region.start.load(Relaxed)), region.len.load(Relaxed));
            if offset < len && bytes <= len - offset {
                let segment = local_rank * self.segment_bytes.load(Relaxed);
                return Some(region.in_first_segment.load(Relaxed) + offset + segment);
            }
        }
        None
    }
}

/// Returns the peer's address of the `bytes` at `at`, if the fast path reaches them.
#[inline(always)]
pub fn range(ctx: Ctx, at: usize, bytes: usize, pe: c_int) -> Option<usize> {
    if ctx != CTX_DEFAULT || pe as usize >= DIRECT.pes.load(Relaxed) {
        std::hint::cold_path();
        return None;
    }
    DIRECT.on(pe as usize, at, bytes)
}

/// Like [`range`], for one element. If it is aligned, it is symmetric whenever its first byte is.
#[inline(always)]
pub fn element(ctx: Ctx, at: usize, bytes: usize, pe: c_int) -> Option<usize> {
    if at & (bytes - 1) != 0 {
        std::hint::cold_path();
        return None;
    }
    range(ctx, at, 0, pe)
}
