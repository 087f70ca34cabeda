//! The state that all PEs of a node share: one sparse memory file.
//!
//! The file begins with a header that holds the abort word, a record for each local PE, and the
//! wait table. After it come the host window, the link model, the trace, the emulator's device
//! window, the staging window and the race detector. Under `ulimit -f` the file ends early. It has no
//! name, so nothing outlives the job.

pub mod caller;
mod cluster;
mod core_file;
mod failure;
mod fault;
mod fork;
mod globals;
mod host_order;
pub(crate) mod inbox;
pub mod links;
mod mapping;
mod node_map;
mod placement;
pub(crate) mod progress;
mod reach;
pub(crate) mod replay;
pub(crate) mod segment;
mod segment_size;
mod sparse;
pub(crate) mod staging;
mod state;
mod text;
pub mod trace;
mod wait;
mod wait_guard;
pub(crate) mod wait_table;
mod window;

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, Weak};

pub use caller::Caller;
pub(crate) use cluster::{Cluster, JoinCounts, NAME_BYTES, NicAddress};
pub(crate) use core_file::note_variables;
pub use failure::Failure;
pub(crate) use failure::Reporter;
pub(crate) use fault::{CONCURRENT, name_origin};
pub(crate) use mapping::Mapping;
pub(crate) use node_map::NodeMap;
pub use reach::ReachTable;
use rustix::fs::MemfdFlags;
use rustix::process::{Resource, getrlimit};
pub use sparse::copy_data;
pub use state::State;
use symheap_device::abi::{KERNEL_WAITS, KernelWait, MAX_PES, Report, SEGMENT_ALIGN, TRAP_ORDER};
pub(crate) use text::SharedText;
pub use wait::INTERRUPT;
pub(crate) use wait::check_interrupt;
pub(crate) use wait_guard::{ADDRESS, Wait, WaitGuard, describe_word};
pub(crate) use wait_table::Needs;
pub use wait_table::{PeWaits, WaitTable};
pub(crate) use window::Window;

use crate::base::Bytes;
use crate::base::members::Members;
use crate::base::settings::Settings;
use crate::base::system::available_cores;
use crate::{Error, Result, ensure};

/// Increase this with any change to what a job's processes share: the layout of the memory file and
/// of its segments, the bootstrap messages, or the network protocol.
pub const VERSION: u32 = 6;
/// Both windows together must fit in a 47-bit address space beside the program.
const WINDOW_BYTES: usize = 36 << 40;
/// The offsets in the file of the host window, of the link model and the trace, and of the device window.
const HOST_WINDOW: usize = 64 << 20;
const TOOLS: usize = HOST_WINDOW + WINDOW_BYTES;
const DEVICE_WINDOW: usize = TOOLS + SEGMENT_ALIGN;
/// Where the tables of the race detector lie in the file. They have up to [`SEGMENT_ALIGN`] bytes.
pub(crate) const RACES_OFFSET: usize = staging::IN_FILE.end;

/// The local rank of a PE that is on another node.
const REMOTE: u16 = u16::MAX;

#[repr(C, align(128))]
struct Header {
    abort: AtomicU32,
    /// Whether a host has read the job's failure, so that kernels may trap.
    trap_order: AtomicU32,
    /// [`Header::MAGIC`]. It has this offset in every version.
    magic: AtomicU64,
    pes: AtomicU32,
    /// The [`Job::segment_shift`], or 0 until the first PE has chosen it.
    shift: AtomicU32,
    /// The fields of the [`NodeMap`] that describe this node's host.
    pes_sharing_cores: AtomicU32,
    first_host_rank: AtomicU32,
    /// Whether there are more PEs than cores. The job's creator decides that before any PE is bound
    /// to a core.
    is_oversubscribed: AtomicBool,
    /// Whether a PE has started to use a GPU, real or emulated.
    uses_gpu: AtomicBool,
    /// Whether the job's failure has been printed.
    announced: AtomicBool,
    /// Whether the failure must be printed before kernels trap.
    announces_early: AtomicBool,
    /// Whether a PE has `SYMHEAP_CHECK` set.
    checked: AtomicBool,
    /// Whether a PE has `SYMHEAP_LOCKSTEP` set.
    lockstep: AtomicBool,
    /// Whether the launcher wants a trace.
    traced: AtomicBool,
    /// The bytes that the heaps in this file have acquired, whether or not they have been touched.
    promised: AtomicUsize,
    records: [PeRecord; MAX_PES],
    /// Kernels can access all fields before this one.
    causes: [failure::FailureRecord; MAX_PES],
    wait_table: WaitTable,
    turns: replay::Table,
    host_order: host_order::HostOrder,
    placement: placement::Placement,
    /// On a node with many PEs they are side by side, so that joining touches no other PE's segment. They
    /// keep their contents when a PE joins again.
    world_mailboxes: [segment::MailboxBytes; MAX_PES],
    cluster: Cluster,
}

const _: () = assert!(std::mem::offset_of!(Header, trap_order) == TRAP_ORDER);
const _: () = assert!(size_of::<Header>() <= HOST_WINDOW);

impl Header {
    /// It includes the header's size, which catches most changes that forgot to increase
    /// [`VERSION`].
    const MAGIC: u64 = (VERSION as u64) << 32 | size_of::<Self>() as u64;
}

#[repr(C, align(128))]
struct PeRecord {
    state: AtomicU32,
    /// How many times the PE has joined the job. The next field counts how often it has left.
    joins: AtomicU32,
    leaves: AtomicU32,
    globals: globals::GlobalsFile,
    report: UnsafeCell<Report>,
    kernel_waits: UnsafeCell<[KernelWait; KERNEL_WAITS]>,
}

/// This process's view of the job.
pub struct Job {
    file: OwnedFd,
    header: Mapping,
    /// The local rank of each PE, or [`REMOTE`].
    local_ranks: Box<[u16]>,
    /// The PE of each local rank.
    local_pes: Box<[usize]>,
    is_multi_node: bool,
    /// What this process's waits call to make network progress.
    net: OnceLock<Weak<dyn progress::Progress>>,
    shift: AtomicU32,
    is_oversubscribed: bool,
    failure: OnceLock<Failure>,
    /// The members of the teams of this process's PEs, by PE and team number.
    pub(crate) teams: Mutex<HashMap<(usize, usize), Members>>,
    /// Set in a PE's process if the job has other processes. If errors carried the whole report,
    /// each process would print it.
    pub(crate) reporter: OnceLock<Reporter>,
    /// The tables of the link model, once it has been used.
    links: OnceLock<Mapping>,
}

impl Job {
    /// The name under which `/proc` shows the memory file.
    pub const FILE_NAME: &str = "symheap";

    /// Creates a single-node job of `pes` PEs.
    pub(crate) fn create(pes: usize) -> Result<Self> {
        NodeMap::check_count(pes)?;
        let node_map =
            NodeMap { node_of: vec![0; pes], node: 0, pes_sharing_cores: pes, first_host_rank: 0 };
        Self::of(&node_map, available_cores())
    }

    /// Creates one node's part of a job. The node's PEs have `cores` cores between them.
    pub(crate) fn of(node_map: &NodeMap, cores: usize) -> Result<Self> {
        const BYTES: u64 = (RACES_OFFSET + SEGMENT_ALIGN) as u64;
        // A longer file would get the process killed with `SIGXFSZ`.
        let bytes = getrlimit(Resource::Fsize).current.map_or(BYTES, |most| most.min(BYTES));
        let least = Bytes(HOST_WINDOW as u128);
        ensure!(
            bytes >= HOST_WINDOW as u64,
            Limit,
            "a job needs a sparse file of over {least}, which `ulimit -f` does not allow"
        );
        let file = rustix::fs::memfd_create(Self::FILE_NAME, MemfdFlags::CLOEXEC)
            .map_err(Error::system("create the job's memory"))?;
        rustix::fs::ftruncate(&file, bytes).map_err(Error::system("size the job's memory"))?;
        let mut job = Self::map(file)?;
        let Cluster { node, node_of, .. } = job.cluster();
        node.store(node_map.node as u32, Ordering::Relaxed);
        node_of.iter().zip(&node_map.node_of).for_each(|(to, &of)| to.store(of, Ordering::Relaxed));
        job.header().pes.store(node_map.node_of.len() as u32, Ordering::Relaxed);
        job.header().pes_sharing_cores.store(node_map.pes_sharing_cores as u32, Ordering::Relaxed);
        job.header().first_host_rank.store(node_map.first_host_rank as u32, Ordering::Relaxed);
        job.header().is_oversubscribed.store(cores < node_map.pes_sharing_cores, Ordering::Relaxed);
        job.header().magic.store(Header::MAGIC, Ordering::Release);
        job.read_header();
        Ok(job)
    }

    /// Maps the job whose memory file another process has created.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let mut job = Self::map(file)?;
        ensure!(
            job.header().magic.load(Ordering::Acquire) == Header::MAGIC,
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
        Ok(Self {
            file,
            header,
            local_ranks: Box::default(),
            local_pes: Box::default(),
            is_multi_node: false,
            net: OnceLock::new(),
            shift: 0.into(),
            is_oversubscribed: false,
            failure: OnceLock::new(),
            teams: Mutex::default(),
            reporter: OnceLock::new(),
            links: OnceLock::new(),
        })
    }

    fn read_header(&mut self) {
        let pes = self.header().pes.load(Ordering::Relaxed) as usize;
        let (own, mut counts) =
            (self.cluster().node.load(Ordering::Relaxed) as usize, vec![0; pes]);
        let rank = |node: usize| {
            counts[node] += 1;
            if node == own { counts[node] - 1 } else { REMOTE }
        };
        self.local_ranks = (0..pes).map(|pe| self.node_of(pe)).map(rank).collect();
        self.local_pes = (0..pes).filter(|&pe| !self.is_remote(pe)).collect();
        self.is_multi_node = self.local_pes.len() < pes;
        self.is_oversubscribed = self.header().is_oversubscribed.load(Ordering::Relaxed);
    }

    /// Records that a PE starts to use a GPU. Returns whether it is the first on this node.
    pub(crate) fn note_gpu(&self) -> bool {
        !self.header().uses_gpu.swap(true, Ordering::Relaxed)
    }

    /// Whether a PE has started to use a GPU.
    pub fn uses_gpu(&self) -> bool {
        self.header().uses_gpu.load(Ordering::Relaxed)
    }

    /// Turns on, for all PEs, the checks and the seed that one PE's `settings` ask for. Call it
    /// before that PE joins.
    pub(crate) fn adopt(&self, settings: &Settings) {
        self.check_if(settings.check);
        self.header().lockstep.fetch_or(settings.lockstep, Ordering::Relaxed);
        // A multi-node job cannot be replayed, because the network has its own order.
        if let Some(seed) = settings.seed.filter(|_| !self.is_multi_node) {
            self.header().turns.set_seed(seed);
        }
    }

    pub(crate) fn check_if(&self, is_wanted: bool) {
        self.header().checked.fetch_or(is_wanted, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn cluster(&self) -> &Cluster {
        &self.header().cluster
    }

    /// Whether addresses are checked against their blocks (`SYMHEAP_CHECK`). It is final once all
    /// PEs have joined.
    pub(crate) fn is_checked(&self) -> bool {
        self.header().checked.load(Ordering::Relaxed)
    }

    /// Whether the emulator runs the lanes of a warp together (`SYMHEAP_LOCKSTEP`).
    pub(crate) fn runs_lockstep(&self) -> bool {
        self.header().lockstep.load(Ordering::Relaxed)
    }

    /// Turns tracing on. Call it before the PEs start.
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

    /// The wait records of a PE on this node.
    pub fn pe_waits(&self, pe: usize) -> &PeWaits {
        &self.wait_table().pes[self.local_rank(pe)]
    }

    /// The address of the world team's mailbox of a PE on this node, if that has many PEs.
    pub(crate) fn world_mailbox(&self, pe: usize) -> usize {
        &raw const self.header().world_mailboxes[self.local_rank(pe)] as usize
    }

    fn record(&self, pe: usize) -> &PeRecord {
        &self.header().records[self.local_rank(pe)]
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping has a header's size, zeros are a valid header, and every field is an
        // atomic or a cell.
        unsafe { &*(self.header.start() as *const Header) }
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The number of PEs in the job.
    #[inline]
    pub fn pes(&self) -> usize {
        self.local_ranks.len()
    }

    /// The PEs on this node, in order of local rank.
    #[inline]
    pub fn local_pes(&self) -> &[usize] {
        &self.local_pes
    }

    /// Whether `pe` is not on this node, so that only the network reaches it. This is the host's one
    /// test of locality. It is also true of a number that is out of range.
    #[inline]
    pub fn is_remote(&self, pe: usize) -> bool {
        self.local_ranks.get(pe).is_none_or(|&rank| rank == REMOTE)
    }

    /// The rank of `pe` among the PEs of this node, which is also the index of its segment. `pe` is
    /// not remote.
    #[inline]
    pub fn local_rank(&self, pe: usize) -> usize {
        self.local_ranks[pe].into()
    }

    /// The rank of `pe`, which is on this node, among all PEs of its host. It differs from the local
    /// rank if the host has several nodes: containers, or simulated nodes.
    pub(crate) fn host_rank(&self, pe: usize) -> usize {
        self.header().first_host_rank.load(Ordering::Relaxed) as usize + self.local_rank(pe)
    }

    /// Whether this node's host has other nodes of the job.
    pub(crate) fn shares_host(&self) -> bool {
        self.header().pes_sharing_cores.load(Ordering::Relaxed) as usize > self.local_pes.len()
    }

    /// Whether the job has other nodes.
    #[inline]
    pub fn is_multi_node(&self) -> bool {
        self.is_multi_node
    }

    pub(crate) fn node_of(&self, pe: usize) -> usize {
        self.cluster().node_of[pe].load(Ordering::Relaxed).into()
    }

    /// Each PE's segment of a window has `1 << segment_shift()` bytes.
    #[inline]
    pub fn segment_shift(&self) -> u32 {
        self.shift.load(Ordering::Relaxed)
    }

    /// The address in `window` of the segment of `pe`, which is on this node.
    #[inline]
    pub(crate) fn segment_in(&self, window: &Window, pe: usize) -> usize {
        window.start() + (self.local_rank(pe) << self.segment_shift())
    }

    /// The pages of the header that kernels access: the abort word, the fault reports and the
    /// kernel wait records.
    pub(crate) fn kernel_pages(&self) -> Range<usize> {
        let end = self.header().records[..self.local_pes.len()].as_ptr_range().end as usize;
        self.header.start()..end.next_multiple_of(rustix::param::page_size())
    }

    /// The addresses of the abort word and of `pe`'s report.
    pub(crate) fn kernel_pointers(&self, pe: usize) -> [usize; 2] {
        [self.header().abort.as_ptr() as usize, self.record(pe).report.get() as usize]
    }

    pub(crate) fn kernel_waits(&self, pe: usize) -> *const [KernelWait; KERNEL_WAITS] {
        self.record(pe).kernel_waits.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locality_follows_the_node_map() {
        let node_map = NodeMap {
            node_of: vec![0, 1, 0, 1, 1],
            node: 1,
            pes_sharing_cores: 4,
            first_host_rank: 1,
        };
        let job = Job::of(&node_map, 1).unwrap();
        assert!(job.is_multi_node() && job.shares_host());
        assert_eq!([1, 3, 4].map(|pe| job.host_rank(pe)), [1, 2, 3]);
        assert_eq!(job.local_pes(), [1, 3, 4]);
        assert_eq!([1, 3, 4].map(|pe| job.local_rank(pe)), [0, 1, 2]);
        assert_eq!(Vec::from_iter((0..6).filter(|&pe| job.is_remote(pe))), [0, 2, 5]);
    }

    #[test]
    fn a_job_of_another_version_is_refused() {
        let job = Job::create(3).unwrap();
        let open = || Job::open(job.file.try_clone().unwrap()).map(|job| job.pes());
        assert_eq!(open().unwrap(), 3);
        job.header().magic.fetch_add(1 << 32, Ordering::Relaxed);
        assert!(open().is_err_and(|error| error.message().contains("another version")));
        rustix::fs::ftruncate(&job.file, 0).unwrap();
        assert!(open().is_err_and(|error| error.message().contains("sparse file")));
    }
}
