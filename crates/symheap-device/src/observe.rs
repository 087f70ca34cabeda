//! Instrumentation: the bounds checks of a checked job, and the traffic counters of a traced one.

use crate::abi::{self, Fault, Handle};
use crate::arch::{self, Relaxed, own};
use crate::fault::require;

/// In a checked job, ends the job if the `bytes` at `at` begin in one of this PE's segments and are
/// not all in one live allocation.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub fn check_allocated(handle: Handle, at: usize, bytes: usize) {
    if !handle.checks() || bytes == 0 || !handle.is_own(at) {
        return;
    }
    let mut row = handle.control() + abi::ALLOCATION_TABLE;
    loop {
        // SAFETY: the allocation table is in the control block, and the loop stops at its
        // terminating row.
        let [start, end] = unsafe { arch::read::<Relaxed, [usize; 2], arch::Bits>(row) };
        require(start != 0, Fault::NotAllocated, at, bytes);
        if start <= at && at < end && bytes <= end - at {
            return;
        }
        row += size_of::<[usize; 2]>();
    }
}

/// The bytes that a call moves between this PE and another.
#[derive(Clone, Copy)]
pub struct Traffic {
    bytes: usize,
    is_fetched: bool,
    /// Whether this thread adds it to a trace.
    is_counted: bool,
}

impl Traffic {
    pub const NONE: Self = Self::sent(0);

    #[inline(always)]
    pub const fn sent(bytes: usize) -> Self {
        Self { bytes, is_fetched: false, is_counted: true }
    }

    #[inline(always)]
    pub const fn fetched(bytes: usize) -> Self {
        Self { bytes, is_fetched: true, is_counted: true }
    }

    /// The traffic as thread `rank` of a group sees it. The first thread counts it for the whole
    /// group.
    #[inline(always)]
    pub fn by(self, rank: u32) -> Self {
        Self { is_counted: rank == 0, ..self }
    }

    /// Whether the call touches none of the peer's memory.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.bytes == 0
    }

    /// In a traced job, adds it to the counter of the PE that has `segment`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn count(self, handle: Handle, segment: usize) {
        if handle.counts() && self.is_counted && !self.is_empty() {
            let counter = usize::from(self.is_fetched) * abi::MAX_PES + segment % abi::MAX_PES;
            // SAFETY: the control block has two 8-byte counters for each segment, and `counter`
            // indexes them.
            unsafe { own::count(handle.control() + abi::TRAFFIC + 8 * counter, self.bytes as u64) }
        }
    }
}
