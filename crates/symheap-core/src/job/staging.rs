//! The staging window: host memory through which the GPUs of a node exchange data without peer access.
//!
//! Each PE's segment begins with a second copy of its control block's layout, which holds the channels
//! and the staging buffers of its stream collectives. The buffer of its puts and gets follows.

use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{self, MprotectFlags, ProtFlags};
use symheap_device::abi::{CONTROL_BYTES, MAX_PES, SEGMENT_ALIGN};

use super::{DEVICE_WINDOW, Job, Mapping, WINDOW_BYTES};
use crate::{Error, Result};

/// Memory is opened and pinned in pieces of this size.
pub const PIECE: usize = 4 << 20;
/// The offset of the piece through which the PE's puts and gets pass.
pub const TRANSFERS: usize = CONTROL_BYTES.next_multiple_of(PIECE);
/// The window's offset in the job's file, and that of its end.
pub(super) const IN_FILE: Range<usize> = {
    let start = DEVICE_WINDOW + WINDOW_BYTES;
    start..start + MAX_PES * SEGMENT_ALIGN
};

const _: () = assert!(TRANSFERS + PIECE <= SEGMENT_ALIGN);

/// A mapping of the staging window. Like the other windows, it is inaccessible except where opened.
pub struct StagingWindow(Mapping, Arc<Job>);

impl StagingWindow {
    /// A segment has `1 << SHIFT` bytes.
    pub const SHIFT: u32 = SEGMENT_ALIGN.ilog2();

    pub fn map(job: &Arc<Job>) -> Result<Self> {
        let bytes = job.local_pes().len() << Self::SHIFT;
        Mapping::of_file(job.file(), IN_FILE.start, bytes, SEGMENT_ALIGN, ProtFlags::empty())
            .map(|mapping| Self(mapping, Arc::clone(job)))
    }

    /// The address of the segment of `pe`, which is on this node.
    pub fn segment(&self, pe: usize) -> usize {
        self.0.start() + (self.1.local_rank(pe) << Self::SHIFT)
    }

    /// Makes the piece at `offset` in the segment of `pe` accessible, and returns its addresses.
    pub fn open(&self, pe: usize, offset: usize) -> Result<Range<usize>> {
        let start = self.segment(pe) + offset;
        // SAFETY: the piece is in our mapping, and only gains access.
        unsafe { mm::mprotect(start as _, PIECE, MprotectFlags::READ | MprotectFlags::WRITE) }
            .map_err(Error::system("map staging memory (see vm.max_map_count)"))?;
        Ok(start..start + PIECE)
    }
}
