//! A mapping of the job's file, with a segment for each PE of the node.
//!
//! It spans terabytes, and `mlockall` or a core dump would fill every page that it can reach. So the
//! window is inaccessible, except for the ranges that were opened because something is in them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use rangemap::RangeSet;
use rustix::fs::FallocateFlags;
use rustix::mm::{self, Advice, MprotectFlags, ProtFlags};

use super::{DEVICE_WINDOW, HOST_WINDOW, Job, Mapping, core_file, fork};
use crate::{Error, Result, lock};

/// All windows of this process.
pub(super) static WINDOWS: Mutex<Vec<Weak<Window>>> = Mutex::new(Vec::new());

/// A mapping of the host window or of the emulator's device window.
pub struct Window {
    mapping: Mapping,
    /// The window's offset in the job's memory file.
    offset: usize,
    /// The first bytes of each segment, which hold none of the program's
    /// data.
    control_bytes: usize,
    open: Mutex<RangeSet<usize>>,
    /// The heap memory of this process's own PEs.
    pub(super) own: Mutex<RangeSet<usize>>,
    pub(crate) job: Arc<Job>,
}

impl Window {
    /// Maps window 0 or 1, whose segments begin with a control area of `control_bytes`.
    pub(crate) fn map(job: &Arc<Job>, index: usize, control_bytes: usize) -> Result<Arc<Self>> {
        job.size_segments()?;
        let (offset, segment) = ([HOST_WINDOW, DEVICE_WINDOW][index], 1 << job.segment_shift());
        let (bytes, align) = (job.local_pes().len() * segment, Job::alignment_of(segment));
        let mapping = Mapping::of_file(job.file(), offset, bytes, align, ProtFlags::empty())?;
        let (open, own) = Default::default();
        let window = Self { mapping, offset, control_bytes, open, own, job: Arc::clone(job) };
        let window = Arc::new(window);
        let mut windows = lock(&WINDOWS);
        windows.retain(|window| window.strong_count() > 0);
        windows.push(Arc::downgrade(&window));
        drop(windows);
        fork::prepare();
        core_file::prepare();
        Ok(window)
    }

    #[inline]
    pub fn start(&self) -> usize {
        self.mapping.start()
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = usize> {
        self.job.local_pes().iter().map(|&pe| self.job.segment_in(self, pe))
    }

    /// The part of each segment that can hold the program's data.
    pub(super) fn data(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments()
            .map(|start| start + self.control_bytes..start + (1 << self.job.segment_shift()))
    }

    /// The offset in the job's file of the address `at`.
    pub(super) fn offset_of(&self, at: usize) -> usize {
        self.offset + (at - self.start())
    }

    /// Makes the pages of `range` accessible.
    pub(crate) fn open(&self, range: Range<usize>) -> Result<()> {
        let mut open = lock(&self.open);
        if open.gaps(&range).next().is_some() {
            let access = MprotectFlags::READ | MprotectFlags::WRITE;
            // SAFETY: the range is in our mapping, and only gains access.
            unsafe { mm::mprotect(range.start as _, range.len(), access) }
                .map_err(Error::system("map symmetric memory (see vm.max_map_count)"))?;
            open.insert(range);
        }
        Ok(())
    }

    /// Opens the control areas of those of `pes` that are on this node.
    pub(crate) fn open_controls(&self, pes: &[usize]) -> Result<()> {
        let local = pes.iter().filter(|&&pe| !self.job.is_remote(pe));
        let mut starts = local.map(|&pe| self.job.segment_in(self, pe));
        starts.try_for_each(|start| self.open(start..start + self.control_bytes))
    }

    /// Like [`open`](Self::open), for heap memory of a PE of this process. Core files and forked
    /// children get that memory.
    pub(crate) fn open_own(&self, range: Range<usize>) -> Result<()> {
        self.open(range.clone())?;
        // SAFETY: the advice changes only what a core file holds.
        let _ = unsafe { mm::madvise(range.start as _, range.len(), Advice::LinuxDoDump) };
        lock(&self.own).insert(range);
        Ok(())
    }

    /// The longest accessible range that contains the address `at`.
    pub(crate) fn open_around(&self, at: usize) -> Option<Range<usize>> {
        lock(&self.open).get(&at).cloned()
    }

    /// Makes the pages of `range` inaccessible.
    ///
    /// # Safety
    /// No thread of this process uses them until they are opened again.
    pub(crate) unsafe fn close(&self, range: Range<usize>) {
        let mut open = lock(&self.open);
        // SAFETY: the range is in our mapping and unused, as this function requires. If a call fails,
        // the pages stay accessible, which is harmless.
        unsafe {
            invalidate(&range);
            let _ = mm::madvise(range.start as _, range.len(), Advice::LinuxDontDump);
            let _ = mm::mprotect(range.start as _, range.len(), MprotectFlags::empty());
        }
        open.remove(range.clone());
        lock(&self.own).remove(range);
    }

    /// Gives the pages of `range` back to the system. They then read as zeros.
    ///
    /// # Safety
    /// No PE uses them.
    pub(crate) unsafe fn discard(&self, range: Range<usize>) {
        // `madvise` would refuse pages that the program has locked.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let offset = self.offset_of(range.start) as u64;
        let _ = rustix::fs::fallocate(self.job.file(), hole, offset, range.len() as u64);
        invalidate(&range);
    }
}

/// Tells registration caches that the pages of `range`, in a window, are being replaced. Those of
/// libfabric and MPI hook the C library's `madvise`, and see neither a raw system call nor a hole in the
/// file. A NIC would otherwise go on using the old pages.
fn invalidate(range: &Range<usize>) {
    // SAFETY: on a shared mapping this advice drops only page table entries, and loses no data.
    unsafe { libc::madvise(range.start as _, range.len(), libc::MADV_DONTNEED) };
}

impl Job {
    /// Adds `bytes` to the host memory that the node's heaps have acquired. Returns how much of the
    /// total is still untouched, and so not counted as used by the system.
    pub(crate) fn promise(&self, bytes: usize) -> usize {
        let promised = self.header().promised.fetch_add(bytes, Relaxed) + bytes;
        let touched =
            rustix::fs::fstat(self.file()).map_or(0, |stat| stat.st_blocks as usize * 512);
        promised.saturating_sub(touched).max(bytes)
    }

    pub(crate) fn withdraw_promise(&self, bytes: usize) {
        self.header().promised.fetch_sub(bytes, Relaxed);
    }
}
