//! Bounce buffers: host memory that data passes through between nodes.
//!
//! In a multi-node job they lie at the top of each segment, so that the other PEs of the node can
//! access them. Untouched pages cost no memory.

use std::ops::Range;

use crate::job::Job;
use crate::pe::Pe;
use crate::{Result, ensure, lock};

/// The size of one bounce buffer.
pub const BYTES: usize = 4 << 20;
/// More buffers than a PE has threads that could be using one.
const MOST_BUFFERS: usize = 512;
/// This many buffers are pinned for the GPU. The lowest free buffer is always taken first.
const PINNED: usize = 4;

/// The size of all of a PE's bounce buffers, and of its teams' buffers above them. A segment that is too
/// small for those has no GPU, and so needs none.
pub fn all_bytes(job: &Job) -> usize {
    (MOST_BUFFERS * BYTES + super::TeamBuffers::ALL_BYTES).min((1 << job.segment_shift()) / 8 * 3)
}

/// The offset in a segment at which the heap ends, and any bounce buffers begin.
pub fn start(job: &Job) -> usize {
    (1 << job.segment_shift()) - if job.is_multi_node() { all_bytes(job) } else { 0 }
}

/// A bounce buffer that is in use. Dropping it frees it.
pub struct BounceBuffer<'a> {
    pe: &'a Pe,
    pub at: usize,
}

impl Pe {
    fn first_bounce_buffer(&self) -> usize {
        self.own_segment() + start(&self.job)
    }

    pub(crate) fn pinned_bounce_buffers(&self) -> Result<Range<usize>> {
        let bounce_buffers =
            self.first_bounce_buffer()..self.first_bounce_buffer() + PINNED * BYTES;
        self.process.host_window.open(bounce_buffers.clone()).map(|()| bounce_buffers)
    }

    pub(crate) fn take_bounce_buffer(&self) -> Result<BounceBuffer<'_>> {
        let mut taken = lock(&self.bounce_buffers);
        let index = taken.iter().position(|&is_taken| !is_taken).unwrap_or(taken.len());
        let most = MOST_BUFFERS.min(all_bytes(&self.job) / BYTES);
        ensure!(index < most, Limit, "more than {most} threads are moving data between nodes");
        let len = taken.len().max(index + 1);
        taken.resize(len, false);
        let at = self.bounce_buffer_of(
            self.me,
            self.first_bounce_buffer() + index * BYTES - self.own_segment(),
        )?;
        taken[index] = true;
        Ok(BounceBuffer { pe: self, at })
    }

    /// Maps the bounce buffer at `offset` in the segment of `pe`, which is on this node, and
    /// returns its address.
    pub(crate) fn bounce_buffer_of(&self, pe: usize, offset: usize) -> Result<usize> {
        let at = self.on(pe, self.own_segment() + offset);
        self.process.host_window.open(at..at + BYTES).map(|()| at)
    }
}

impl Drop for BounceBuffer<'_> {
    fn drop(&mut self) {
        lock(&self.pe.bounce_buffers)[(self.at - self.pe.first_bounce_buffer()) / BYTES] = false;
    }
}
