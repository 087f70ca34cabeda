//! What all PEs of a machine share from the start: one sparse memory file.
//!
//! It begins with the abort word, a record for each of their slots and the board. Behind them lie the trace, the
//! host window and the emulator's device window. It has no name, so nothing outlives the job.

pub mod caller;
mod cluster;
mod core_file;
mod failure;
mod fault;
mod fork;
mod mapping;
pub(crate) mod progress;
mod roster;
pub mod segment;
mod sparse;
mod state;
mod text;
pub mod trace;
pub mod turns;
mod wait;
mod wait_guard;
pub mod wait_table;
mod window;

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, Weak};

pub use caller::Caller;
pub use cluster::{Cluster, NAME_BYTES, NicAddress, Progress};
pub use core_file::note_variables;
pub use failure::{Failure, Reporter};
pub use fault::{CONCURRENT, name_origin};
pub use mapping::Mapping;
pub use roster::Roster;
use rustix::fs::MemfdFlags;
use rustix::process::{Resource, getrlimit};
pub use sparse::copy_data;
pub use state::State;
use symheap_device::abi::{KERNEL_WAITS, KernelWait, MAX_PES, Report, SEGMENT_ALIGN, TRAP_ORDER};
pub use text::SharedText;
pub use wait::{INTERRUPT, check_interrupt};
pub(crate) use wait_guard::{ADDRESS, Wait, WaitGuard, describe_word};
pub use wait_table::{Needs, PeWaits, WaitTable};
pub use window::Window;

use crate::base::Bytes;
use crate::base::members::Members;
use crate::base::settings::Settings;
use crate::{Error, Result, ensure};

/// Goes up with any change to what a job's processes share: this file with its slots, and their
/// messages to the hub and on the fabric.
pub const VERSION: u32 = 2;
/// Both windows together must fit in a 47-bit address space beside the program.
const WINDOW_BYTES: usize = 36 << 40;
/// Room for the largest GPUs.
const MAX_SEGMENT_BYTES: usize = 512 << 30;

/// The slot of a PE on another machine.
const FAR: u16 = u16::MAX;

#[repr(C, align(128))]
struct Header {
    abort: AtomicU32,
    /// Whether a host has read the job's failure, so that kernels may trap.
    trap_order: AtomicU32,
    /// [`Header::MARK`]. It is in this place in every version.
    mark: AtomicU64,
    pes: AtomicU32,
    /// Whether there are more PEs than cores, as the job's creator saw it before any was bound.
    crowded: AtomicBool,
    /// Whether a PE has started to use a GPU, real or emulated.
    uses_gpu: AtomicBool,
    /// Whether the job's failure has been printed.
    announced: AtomicBool,
    /// Whether it is to be printed before kernels trap.
    announces_early: AtomicBool,
    /// Whether a PE has `SYMHEAP_CHECK` set.
    checked: AtomicBool,
    /// Whether the launcher wants a trace.
    traced: AtomicBool,
    /// The bytes that the heaps in this file may come to touch.
    promised: AtomicUsize,
    records: [Record; MAX_PES],
    /// Kernels reach all before this.
    causes: [failure::Cause; MAX_PES],
    wait_table: WaitTable,
    turns: turns::Table,
    cluster: Cluster,
}

const _: () = assert!(std::mem::offset_of!(Header, trap_order) == TRAP_ORDER);

impl Header {
    /// The size finds most changes for which [`VERSION`] was forgotten.
    const MARK: u64 = (VERSION as u64) << 32 | size_of::<Self>() as u64;
}

#[repr(C, align(128))]
struct Record {
    state: AtomicU32,
    /// How many times it has joined, and how many it has left.
    joins: AtomicU32,
    leaves: AtomicU32,
    report: UnsafeCell<Report>,
    notes: UnsafeCell<[KernelWait; KERNEL_WAITS]>,
}

/// This process's view of the job.
pub struct Job {
    file: OwnedFd,
    header: Mapping,
    /// By PE: its slot, or [`FAR`].
    slots: Box<[u16]>,
    /// By slot: its PE.
    here: Box<[usize]>,
    is_multi_node: bool,
    /// This process's way to the other machines.
    net: OnceLock<Weak<dyn progress::Progress>>,
    shift: u32,
    crowded: bool,
    failure: OnceLock<Failure>,
    /// The members of the teams of this process's PEs, by PE and team number.
    pub(crate) teams: Mutex<HashMap<(usize, usize), Members>>,
    /// Set in a PE's process if the job has others. Each would print a report that was in its error.
    pub(crate) reporter: OnceLock<Reporter>,
}

impl Job {
    /// What `/proc` calls the memory file.
    pub const FILE_NAME: &str = "symheap";

    /// A new job of `pes` PEs.
    pub(crate) fn create(pes: usize) -> Result<Self> {
        Self::of(&Roster::alone(pes)?, std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// One machine's side of a job, for PEs that have this many `cores` between them.
    pub(crate) fn of(roster: &Roster, cores: usize) -> Result<Self> {
        const BYTES: u64 = (SEGMENT_ALIGN + 2 * WINDOW_BYTES) as u64;
        // The kernel would answer with a signal.
        ensure!(
            getrlimit(Resource::Fsize).current.is_none_or(|most| most >= BYTES),
            Limit,
            "the job's memory is a sparse file of {}, which `ulimit -f` does not allow",
            Bytes(BYTES.into())
        );
        let file = rustix::fs::memfd_create(Self::FILE_NAME, MemfdFlags::CLOEXEC)
            .map_err(Error::system("create the job's memory"))?;
        rustix::fs::ftruncate(&file, BYTES).map_err(Error::system("size the job's memory"))?;
        let mut job = Self::map(file)?;
        let Cluster { machine, node_of, .. } = job.cluster();
        machine.store(roster.machine as u32, Ordering::Relaxed);
        node_of.iter().zip(&roster.node_of).for_each(|(to, &of)| to.store(of, Ordering::Relaxed));
        job.header().pes.store(roster.node_of.len() as u32, Ordering::Relaxed);
        job.header().crowded.store(cores < roster.neighbours, Ordering::Relaxed);
        job.header().mark.store(Header::MARK, Ordering::Release);
        job.read_header();
        Ok(job)
    }

    /// The job of a memory file that another process has made.
    pub fn open(file: OwnedFd) -> Result<Self> {
        // Reading past a file's end would be answered with a signal.
        let is_long =
            rustix::fs::fstat(&file).is_ok_and(|stat| stat.st_size as usize > SEGMENT_ALIGN);
        let mut job = Self::map(file)?;
        ensure!(
            is_long && job.header().mark.load(Ordering::Acquire) == Header::MARK,
            Unavailable,
            "the job was started by another version of symheap than this one, {}",
            env!("CARGO_PKG_VERSION")
        );
        job.read_header();
        Ok(job)
    }

    fn map(file: OwnedFd) -> Result<Self> {
        let header =
            Mapping::shared(file.as_fd(), 0, size_of::<Header>(), rustix::param::page_size())?;
        let (slots, here, is_multi_node, net, shift, crowded, failure, reporter) =
            Default::default();
        let teams = Mutex::default();
        Ok(Self {
            file,
            header,
            slots,
            here,
            is_multi_node,
            net,
            shift,
            crowded,
            failure,
            teams,
            reporter,
        })
    }

    fn read_header(&mut self) {
        let pes = self.header().pes.load(Ordering::Relaxed) as usize;
        let (own, mut counts) =
            (self.cluster().machine.load(Ordering::Relaxed) as usize, vec![0; pes]);
        let slot = |machine: usize| {
            counts[machine] += 1;
            if machine == own { counts[machine] - 1 } else { FAR }
        };
        self.slots = (0..pes).map(|pe| self.node_of(pe)).map(slot).collect();
        self.here = (0..pes).filter(|&pe| !self.is_remote(pe)).collect();
        self.is_multi_node = self.here.len() < pes;
        self.crowded = self.header().crowded.load(Ordering::Relaxed);
        // Heaps have the same limit on all machines.
        let most = usize::from(counts.into_iter().max().unwrap_or(1));
        self.shift = (WINDOW_BYTES / most).min(MAX_SEGMENT_BYTES).ilog2();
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
        self.check_if(settings.check);
        // The network has an order of its own.
        settings
            .seed
            .filter(|_| !self.is_multi_node)
            .into_iter()
            .for_each(|seed| self.header().turns.set_seed(seed));
    }

    pub(crate) fn check_if(&self, is_wanted: bool) {
        self.header().checked.fetch_or(is_wanted, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn cluster(&self) -> &Cluster {
        &self.header().cluster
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
    pub fn wait_table(&self) -> &WaitTable {
        &self.header().wait_table
    }

    /// That of a PE of this machine.
    pub fn pe_waits(&self, pe: usize) -> &PeWaits {
        &self.wait_table().desks[self.local_rank(pe)]
    }

    fn record(&self, pe: usize) -> &Record {
        &self.header().records[self.local_rank(pe)]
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
        self.slots.len()
    }

    /// Those on this machine, by slot.
    #[inline]
    pub fn local_pes(&self) -> &[usize] {
        &self.here
    }

    /// Whether `pe` is not on this node, so that only the network reaches it. This is the host's one
    /// test of locality. It is also true of a number that is out of range.
    #[inline]
    pub fn is_remote(&self, pe: usize) -> bool {
        self.slots.get(pe).is_none_or(|&slot| slot == FAR)
    }

    /// The slot of one of them.
    #[inline]
    pub fn local_rank(&self, pe: usize) -> usize {
        self.slots[pe].into()
    }

    /// Whether there are other machines.
    #[inline]
    pub fn is_multi_node(&self) -> bool {
        self.is_multi_node
    }

    pub(crate) fn node_of(&self, pe: usize) -> usize {
        self.cluster().node_of[pe].load(Ordering::Relaxed).into()
    }

    /// A slot of a window has `1 << shift` bytes.
    #[inline]
    pub fn segment_shift(&self) -> u32 {
        self.shift
    }

    /// The address in `window` of the slot of a PE of this machine.
    #[inline]
    pub(crate) fn segment_in(&self, window: &Window, pe: usize) -> usize {
        window.start() + (self.local_rank(pe) << self.segment_shift())
    }

    /// The pages that kernels reach: the abort word, the reports and the notes.
    pub(crate) fn kernel_pages(&self) -> Range<usize> {
        let end = self.header().records[..self.here.len()].as_ptr_range().end as usize;
        self.header.start()..end.next_multiple_of(rustix::param::page_size())
    }

    /// The addresses of the abort word and of `pe`'s report.
    pub(crate) fn kernel_pointers(&self, pe: usize) -> [usize; 2] {
        [self.header().abort.as_ptr() as usize, self.record(pe).report.get() as usize]
    }

    pub(crate) fn kernel_waits(&self, pe: usize) -> *const [KernelWait; KERNEL_WAITS] {
        self.record(pe).notes.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_another_version_is_refused() {
        let job = Job::create(3).unwrap();
        let open = || Job::open(job.file.try_clone().unwrap()).map(|job| job.pes());
        assert_eq!(open().unwrap(), 3);
        job.header().mark.fetch_add(1 << 32, Ordering::Relaxed);
        assert!(open().is_err_and(|error| error.message().contains("another version")));
        rustix::fs::ftruncate(&job.file, 0).unwrap();
        assert!(open().is_err_and(|error| error.message().contains("another version")));
    }
}
