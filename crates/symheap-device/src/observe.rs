//! What kernels do besides their work in a job that is checked or traced.

use crate::abi::{self, Fault, Handle};
use crate::arch::{self, Relaxed, own};
use crate::fault::require;

/// In a checked job, ends it if `bytes` at `at` begin in a slot of this PE and are not all in one
/// live block.
#[inline(always)]
#[track_caller]
pub fn audit(handle: Handle, at: usize, bytes: usize) {
    if !handle.checks() || bytes == 0 || !handle.is_own(at) {
        return;
    }
    let mut row = handle.control() + abi::ALLOCATION_TABLE;
    loop {
        // SAFETY: the ledger is in the control block, and its last row ends it.
        let [start, end] = unsafe { arch::read::<Relaxed, [usize; 2], arch::Bits>(row) };
        require(start != 0, Fault::NotAllocated, at, bytes);
        if start <= at && at < end && bytes <= end - at {
            return;
        }
        row += size_of::<[usize; 2]>();
    }
}

/// What a call moves between this PE and another.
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

    /// The share of the thread of `rank` in a group: the first counts for all.
    #[inline(always)]
    pub fn by(self, rank: u32) -> Self {
        Self { is_counted: rank == 0, ..self }
    }

    /// Whether the call touches none of the peer's memory.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.bytes == 0
    }

    /// In a traced job, notes it for the PE in `slot`.
    #[inline(always)]
    pub fn count(self, handle: Handle, slot: usize) {
        if handle.counts() && self.is_counted && !self.is_empty() {
            let counter = usize::from(self.is_fetched) * abi::MAX_PES + slot % abi::MAX_PES;
            // SAFETY: the control block has two counters for each PE.
            unsafe { own::count(handle.control() + abi::TRAFFIC + 8 * counter, self.bytes as u64) }
        }
    }
}
