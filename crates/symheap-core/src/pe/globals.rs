//! The global variables of a C program's PEs, as mapped in their segments of the host window.
//!
//! Mapping those of all PEs in all PEs takes time that grows with the square of their number. So on a
//! node with many PEs, a peer's are mapped when they are first accessed.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::job::Window;
use crate::{Error, Result, error, lock};

/// After this many accesses the variables of all PEs are mapped, since only then can calls be inlined.
const LAZY_ACCESSES: usize = 1000;

/// One PE's view of the global variables.
pub struct GlobalsMap {
    /// Where this PE's are mapped a second time, in its segment. It is empty if they are not symmetric.
    pub alias: Range<usize>,
    /// The address at which the program itself has them.
    pub start: usize,
    window: Arc<Window>,
    /// Which local ranks have their variables mapped, and the number of accesses so far.
    mapped: Mutex<(Vec<bool>, usize)>,
    is_complete: AtomicBool,
}

impl GlobalsMap {
    /// For PE `me`, which has `bytes` of variables at `start`. It maps nothing yet.
    pub(crate) fn new(window: &Arc<Window>, me: usize, start: usize, bytes: usize) -> Self {
        let job = &window.job;
        let alias = job.segment_in(window, me) + job.globals_offset();
        Self {
            alias: alias..alias + bytes,
            start,
            window: Arc::clone(window),
            mapped: Mutex::new((vec![false; job.local_pes().len()], 0)),
            is_complete: (bytes == 0).into(),
        }
    }

    /// Whether the variables of all PEs of this node are mapped.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.is_complete.load(Acquire)
    }

    /// Maps those of `pes` if this PE's symmetric address `at` is a variable.
    #[inline]
    pub fn map_for(&self, at: usize, pes: &[usize]) -> Result<()> {
        if self.is_complete() || !self.alias.contains(&at) { Ok(()) } else { self.map(pes) }
    }

    /// Maps the variables of those of `pes` that are on this node.
    #[cold]
    pub(crate) fn map(&self, pes: &[usize]) -> Result<()> {
        let (job, (mapped, accesses)) = (&self.window.job, &mut *lock(&self.mapped));
        *accesses += 1;
        let pes = if *accesses > LAZY_ACCESSES { job.local_pes() } else { pes };
        for &pe in pes.iter().filter(|&&pe| !job.is_remote(pe)) {
            if !self.is_complete() && !mapped[job.local_rank(pe)] {
                let file = job.open_globals(pe).map_err(|cause| {
                    error!(System, "cannot open the global variables of PE {pe}: {cause}")
                })?;
                self.place(mapped, pe, file.as_fd())?;
            }
        }
        Ok(())
    }

    /// Maps the variables of `pe` from its `file`.
    pub(crate) fn add(&self, pe: usize, file: BorrowedFd) -> Result<()> {
        self.place(&mut lock(&self.mapped).0, pe, file)
    }

    fn place(&self, mapped: &mut [bool], pe: usize, file: BorrowedFd) -> Result<()> {
        let (job, bytes) = (&self.window.job, self.alias.len());
        let at = job.segment_in(&self.window, pe) + job.globals_offset();
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: replaces a part of our window that is kept for this, and that nothing uses yet.
        unsafe {
            mm::mmap(at as _, bytes, access, flags, file, 0)
                .map_err(Error::system("map a PE's global variables"))?;
            let _ = mm::madvise(at as _, bytes, mm::Advice::LinuxDontDump);
        }
        self.window.open(at..at + bytes)?;
        mapped[job.local_rank(pe)] = true;
        self.is_complete.store(!mapped.contains(&false), Release);
        Ok(())
    }
}
