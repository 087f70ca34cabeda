//! What all PEs of a machine share from the start: one sparse memory file.
//!
//! It begins with the abort word and a record for each PE. Behind them lie the host window and
//! the emulator's device window. It has no name, so nothing outlives the job.

mod failure;
mod mapping;
mod wait;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

pub use failure::Failure;
pub(crate) use mapping::Mapping;
use rustix::fs::MemfdFlags;
use symheap_device::abi::{MAX_PES, Report, SLOT_ALIGN};

use crate::error::ensure;
use crate::{Error, Result};

/// Both windows together must fit in a 47-bit address space beside the program.
const WINDOW_BYTES: usize = 36 << 40;
/// Room for the largest GPUs.
const MAX_SLOT_BYTES: usize = 512 << 30;

/// How far a PE has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has not made a context.
    Absent,
    /// It has a context.
    Joined,
    /// It has finalised, or has ended without ever joining.
    Left,
}

#[repr(C, align(128))]
struct Header {
    abort: AtomicU32,
    pes: AtomicU32,
    records: [Record; MAX_PES],
}

#[repr(C, align(128))]
struct Record {
    state: AtomicU32,
    note: failure::Note,
    report: UnsafeCell<Report>,
}

/// This process's view of the job.
pub struct Job {
    file: OwnedFd,
    header: Mapping,
    pes: usize,
    crowded: bool,
}

impl Job {
    /// A new job of `pes` PEs.
    pub(crate) fn create(pes: usize) -> Result<Self> {
        ensure!(pes > 0, Invalid, "a job needs at least one PE");
        ensure!(
            pes <= MAX_PES,
            Limit,
            "too many PEs: {pes} were asked for, and one machine takes {MAX_PES}"
        );
        let file = rustix::fs::memfd_create("symheap", MemfdFlags::CLOEXEC)
            .map_err(Error::system("create the job's memory"))?;
        rustix::fs::ftruncate(&file, (SLOT_ALIGN + 2 * WINDOW_BYTES) as u64)
            .map_err(Error::system("size the job's sparse memory file (see `ulimit -f`)"))?;
        rustix::io::pwrite(
            &file,
            &(pes as u32).to_ne_bytes(),
            std::mem::offset_of!(Header, pes) as u64,
        )
        .map_err(Error::system("write the job's memory"))?;
        Self::open(file)
    }

    /// The job whose memory file this is.
    pub(crate) fn open(file: OwnedFd) -> Result<Self> {
        let header =
            Mapping::shared(file.as_fd(), 0, size_of::<Header>(), rustix::param::page_size())?;
        let mut job = Self { file, header, pes: 0, crowded: false };
        job.pes = job.header().pes.load(Ordering::Relaxed) as usize;
        job.crowded =
            std::thread::available_parallelism().map_or(true, |cores| cores.get() < job.pes);
        Ok(job)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping holds a header, zeros are a valid one, and all of it is in cells.
        unsafe { &*(self.header.start() as *const Header) }
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// PEs in the job.
    pub fn pes(&self) -> usize {
        self.pes
    }

    /// A slot of a window has `1 << shift` bytes.
    pub(crate) fn slot_shift(&self) -> u32 {
        (WINDOW_BYTES / self.pes).min(MAX_SLOT_BYTES).ilog2()
    }

    /// Maps window 0 or 1: a slot for each PE.
    pub(crate) fn map_window(&self, index: usize) -> Result<Mapping> {
        Mapping::shared(
            self.file(),
            SLOT_ALIGN + index * WINDOW_BYTES,
            self.pes << self.slot_shift(),
            SLOT_ALIGN,
        )
    }

    /// The pages that kernels reach: the abort word and the reports.
    pub(crate) fn kernel_pages(&self) -> Range<usize> {
        let end = self.header().records[..self.pes].as_ptr_range().end as usize;
        self.header.start()..end.next_multiple_of(rustix::param::page_size())
    }

    /// The addresses of the abort word and of `pe`'s report.
    pub(crate) fn kernel_pointers(&self, pe: usize) -> [usize; 2] {
        [self.header().abort.as_ptr() as usize, self.header().records[pe].report.get() as usize]
    }

    /// How far `pe` has got.
    pub fn state(&self, pe: usize) -> State {
        [State::Absent, State::Joined, State::Left]
            [self.header().records[pe].state.load(Ordering::Acquire) as usize]
    }

    /// Moves `pe` on, and says whether it was in state `from`.
    pub fn advance(&self, pe: usize, from: State, to: State) -> bool {
        let state = &self.header().records[pe].state;
        state.compare_exchange(from as u32, to as u32, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
