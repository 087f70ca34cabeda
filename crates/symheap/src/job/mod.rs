//! What all PEs of a machine share from the start: one sparse memory file.
//!
//! It begins with the abort word, a record for each PE and the board. Behind them lie the trace, the
//! host window and the emulator's device window. It has no name, so nothing outlives the job.

mod failure;
mod fault;
mod mapping;
mod text;
pub mod turns;
mod wait;

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

pub use failure::{Failure, Reporter};
pub use fault::{is_a_streams, name_call, name_origin};
pub use mapping::Mapping;
use rustix::fs::MemfdFlags;
use symheap_device::abi::{MAX_PES, NOTES, Note, Report, SLOT_ALIGN};
pub use text::SharedText;
pub use wait::{INTERRUPT, check_interrupt};

use crate::error::ensure;
use crate::settings::Settings;
use crate::watch::Board;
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

/// Of a PE that is in no wait.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "not initialised yet",
            Self::Joined => "running, or blocked outside symheap",
            Self::Left => "left the job",
            Self::Gone => "left the job and exited",
        })
    }
}

#[repr(C, align(128))]
struct Header {
    abort: AtomicU32,
    pes: AtomicU32,
    /// [`Header::MARK`], for those who find the file by themselves.
    mark: AtomicU64,
    /// Whether there are more PEs than cores, as the job's creator saw it before any was bound.
    crowded: AtomicBool,
    /// Whether a PE has started to use a GPU, real or emulated.
    uses_gpu: AtomicBool,
    /// Whether the job's failure has been printed.
    announced: AtomicBool,
    /// Whether a PE has `SYMHEAP_CHECK` set.
    checked: AtomicBool,
    /// Whether the launcher wants a trace.
    traced: AtomicBool,
    records: [Record; MAX_PES],
    /// Kernels reach all before this.
    causes: [failure::Cause; MAX_PES],
    board: Board,
    turns: turns::Table,
}

impl Header {
    /// It changes with almost any change to the layout.
    const MARK: u64 = u64::from_be_bytes(*b"symh\0\0\0\0") | size_of::<Self>() as u64;
}

#[repr(C, align(128))]
struct Record {
    state: AtomicU32,
    report: UnsafeCell<Report>,
    notes: UnsafeCell<[Note; NOTES]>,
}

/// This process's view of the job.
pub struct Job {
    file: OwnedFd,
    header: Mapping,
    pes: usize,
    shift: u32,
    crowded: bool,
    failure: OnceLock<Failure>,
    /// Set in a PE's process if the job has others. Each would print a report that was in its error.
    pub(crate) reporter: OnceLock<Reporter>,
}

impl Job {
    /// What `/proc` calls the memory file.
    pub const FILE_NAME: &str = "symheap";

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
        let file = rustix::fs::memfd_create(Self::FILE_NAME, MemfdFlags::CLOEXEC)
            .map_err(Error::system("create the job's memory"))?;
        rustix::fs::ftruncate(&file, (SLOT_ALIGN + 2 * WINDOW_BYTES) as u64)
            .map_err(Error::system("size the job's sparse memory file (see `ulimit -f`)"))?;
        let mut job = Self::open(file)?;
        job.header().pes.store(pes as u32, Ordering::Relaxed);
        job.header().crowded.store(cores < pes, Ordering::Relaxed);
        job.header().mark.store(Header::MARK, Ordering::Release);
        job.read_header();
        Ok(job)
    }

    /// The job of a memory file that another process has, unless it is not one of this version.
    pub fn visit(file: OwnedFd) -> Option<Self> {
        let size = rustix::fs::fstat(&file).ok()?.st_size;
        let mut job = (size as usize > SLOT_ALIGN).then(|| Self::open(file))?.ok()?;
        let is_ours = job.header().mark.load(Ordering::Acquire) == Header::MARK;
        job.read_header();
        is_ours.then_some(job)
    }

    /// The job whose memory file this is.
    pub(crate) fn open(file: OwnedFd) -> Result<Self> {
        let header =
            Mapping::shared(file.as_fd(), 0, size_of::<Header>(), rustix::param::page_size())?;
        let (failure, reporter) = Default::default();
        let mut job = Self { file, header, pes: 0, shift: 0, crowded: false, failure, reporter };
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

    /// Turns on for all PEs what `settings` of one ask for. It has yet to join.
    pub(crate) fn adopt(&self, settings: &Settings) {
        self.header().checked.fetch_or(settings.check, Ordering::Relaxed);
        settings.seed.into_iter().for_each(|seed| self.header().turns.set_seed(seed));
    }

    /// Whether addresses are held against their blocks. It is settled once all PEs have joined.
    pub(crate) fn is_checked(&self) -> bool {
        self.header().checked.load(Ordering::Relaxed)
    }

    /// Has the PEs, which have yet to start, keep a trace.
    pub fn start_trace(&self) {
        self.header().traced.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.header().traced.load(Ordering::Relaxed)
    }

    /// What the PEs are waiting for.
    pub fn board(&self) -> &Board {
        &self.header().board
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

    /// The pages that kernels reach: the abort word, the reports and the notes.
    pub(crate) fn kernel_pages(&self) -> Range<usize> {
        let end = self.header().records[..self.pes].as_ptr_range().end as usize;
        self.header.start()..end.next_multiple_of(rustix::param::page_size())
    }

    /// The addresses of the abort word and of `pe`'s report.
    pub(crate) fn kernel_pointers(&self, pe: usize) -> [usize; 2] {
        [self.header().abort.as_ptr() as usize, self.header().records[pe].report.get() as usize]
    }

    pub(crate) fn notes(&self, pe: usize) -> *const [Note; NOTES] {
        self.header().records[pe].notes.get()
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
