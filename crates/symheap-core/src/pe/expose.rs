//! Letting a PE's kernels reach the host heap.

use std::ops::Range;

use crate::base::members::PeSet;
use crate::heap::{Block, GRANULE};
use crate::pe::Pe;
use crate::{Error, Result};

impl Pe {
    /// Pins a block of the host heap on all its local members, so that this PE's kernels can access
    /// it. It does nothing if the GPU is not open.
    pub(crate) fn expose(&self, block: &Block) -> Result<()> {
        let start = block.addresses.start / GRANULE * GRANULE;
        self.expose_range(&block.members, start..block.addresses.end.next_multiple_of(GRANULE))
    }

    /// Pins this PE's `range` on all local `members`. The peers already count on the memory, so a
    /// failure ends the job.
    pub(super) fn expose_range(&self, members: &PeSet, range: Range<usize>) -> Result<()> {
        let Some(gpu) = self.gpu_if_open().filter(|_| !range.is_empty()) else { return Ok(()) };
        let expose = || {
            let pins = &self.platform()?.pins;
            for &pe in self.job.local_pes().iter().filter(|&&pe| members.contains(pe)) {
                pins.cover(&*gpu.backend, self.on(pe, range.start)..self.on(pe, range.end))?;
            }
            self.start_proxy(gpu)
        };
        expose().map_err(|error: Error| self.job.abort_for(&error.on(self.me)))
    }

    /// Undoes [`expose`](Self::expose) for this PE's `range` on `pes`, where no block is in use.
    pub(crate) fn unexpose(&self, pes: impl IntoIterator<Item = usize>, range: &Range<usize>) {
        if let Some(Ok(platform)) = self.process.platform.get() {
            pes.into_iter().filter(|&pe| !self.job.is_remote(pe)).for_each(|pe| {
                platform.pins.uncover(self.on(pe, range.start)..self.on(pe, range.end))
            });
        }
    }
}
