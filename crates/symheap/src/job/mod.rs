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
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

pub use failure::Failure;
pub use mapping::Mapping;
use rustix::fs::MemfdFlags;
use symheap_device::abi::{MAX_PES, Report, SLOT_ALIGN};
pub use wait::{INTERRUPT, check_interrupt};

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
    /// It has finalised, and may join again.
    Left,
    /// Its process has ended.
    Gone,
}

#[repr(C, align(128))]
struct Header {
    abort: AtomicU32,
    pes: AtomicU32,
    /// Whether there are more PEs than cores, as the job's creator saw it before any was bound.
    crowded: AtomicBool,
    /// Whether a PE has started to use a GPU, real or emulated.
    uses_gpu: AtomicBool,
    /// Whether the job's failure has been printed.
    announced: AtomicBool,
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
    shift: u32,
    crowded: bool,
}

impl Job {
    /// A new job of `pes` PEs.
    pub(crate) fn create(pes: usize) -> Result<Self> {
        Self::on_cores(pes, std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// The same for PEs that have this many `cores` between them.
    pub(crate) fn on_cores(pes: usize, cores: usize) -> Result<Self> {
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
        let mut job = Self::open(file)?;
        job.header().pes.store(pes as u32, Ordering::Relaxed);
        job.header().crowded.store(cores < pes, Ordering::Relaxed);
        job.read_header();
        Ok(job)
    }

    /// The job whose memory file this is.
    pub(crate) fn open(file: OwnedFd) -> Result<Self> {
        let header =
            Mapping::shared(file.as_fd(), 0, size_of::<Header>(), rustix::param::page_size())?;
        let mut job = Self { file, header, pes: 0, shift: 0, crowded: false };
        job.read_header();
        Ok(job)
    }

    fn read_header(&mut self) {
        self.pes = self.header().pes.load(Ordering::Relaxed) as usize;
        self.crowded = self.header().crowded.load(Ordering::Relaxed);
        self.shift = (WINDOW_BYTES / self.pes.max(1)).min(MAX_SLOT_BYTES).ilog2();
    }

    /// Notes that a PE starts to use a GPU, and says whether it is the first.
    pub(crate) fn note_gpu(&self) -> bool {
        !self.header().uses_gpu.swap(true, Ordering::Relaxed)
    }

    /// Whether a PE has started to use a GPU.
    pub fn uses_gpu(&self) -> bool {
        self.header().uses_gpu.load(Ordering::Relaxed)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping holds a header, zeros are a valid one, and all of it is in cells.
        unsafe { &*(self.header.start() as *const Header) }
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// PEs in the job.
    #[inline]
    pub fn pes(&self) -> usize {
        self.pes
    }

    /// A slot of a window has `1 << shift` bytes.
    #[inline]
    pub fn slot_shift(&self) -> u32 {
        self.shift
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
        [State::Absent, State::Joined, State::Left, State::Gone]
            [self.header().records[pe].state.load(Ordering::Acquire) as usize]
    }

    /// Moves `pe` on, and says whether it was in state `from`.
    pub fn advance(&self, pe: usize, from: State, to: State) -> bool {
        let state = &self.header().records[pe].state;
        state.compare_exchange(from as u32, to as u32, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
