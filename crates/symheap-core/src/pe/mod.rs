//! The state of one PE: its heaps, teams, GPU and streams, and the process that it is in.

pub(crate) mod bounce;
mod builtin;
mod control_block;
mod device;
mod expose;
mod globals;
mod heap_owner;
mod link;
mod page;
mod predefined;
mod process;
mod reach;
mod registry;
mod ring;
mod staging;
mod streams;
mod team_buffers;
mod timeline;
mod wait;

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

pub(crate) use builtin::Argument;
pub use builtin::images as library_images;
pub use device::{DeviceObserver, DeviceState};
pub use globals::GlobalsMap;
pub(crate) use process::JobServices;
pub use process::Process;
pub(crate) use ring::Posted;
pub(crate) use staging::Staging;
pub use streams::Streams;
pub(crate) use team_buffers::TeamBuffers;

use crate::base::{Reach, Signature};
use crate::gpu::Layout;
use crate::heap::{AllocationTable, Heap, TeamBlocks};
use crate::job::trace::{Flow, Span, Tracer};
use crate::job::{Caller, Job, caller};
use crate::team::Teams;
use crate::transport::{Net, RemoteAddr};
use crate::{Result, ensure};

/// One PE. Its context, buffers, teams, streams and kernels all keep it alive.
///
/// Fields are dropped in this order: first the work, then what it used.
pub struct Pe {
    pub(crate) gpu: OnceLock<DeviceState>,
    /// What the layers above do when the GPU is opened.
    pub device_observer: DeviceObserver,
    /// Held while the GPU is being opened.
    pub(crate) opening: Mutex<()>,
    /// The id of the thread that holds `opening`, or 0.
    pub(crate) opener: AtomicU32,
    /// The default host space.
    pub host: Arc<Heap>,
    /// A C program's global variables.
    pub globals: GlobalsMap,
    /// The live blocks, if addresses are checked.
    pub allocation_table: Option<Arc<AllocationTable>>,
    /// The blocks that only some PEs have.
    pub team_blocks: Arc<TeamBlocks>,
    pub(crate) tracer: Option<Arc<Tracer>>,
    /// Whether each call is traced or goes through the deterministic scheduler.
    pub is_observed: bool,
    /// Its teams.
    pub teams: Teams,
    /// Which PEs of the job have which GPUs.
    pub layout: Layout,
    pub(crate) left: AtomicBool,
    /// Which of its bounce buffers are in use.
    pub(crate) bounce_buffers: Mutex<Vec<bool>>,
    /// The network, in a multi-node job.
    pub(crate) net: Option<Arc<Net>>,
    /// Whether the job has several nodes, or GPUs without peer access.
    pub(crate) has_unmapped_peers: AtomicBool,
    pub(crate) this: Weak<Self>,
    /// Its number in the world.
    pub me: usize,
    /// Its job.
    pub job: Arc<Job>,
    /// What it shares with the other PEs of its process.
    pub process: Arc<Process>,
}

impl Pe {
    /// Prints a message if `SHMEM_DEBUG` is set. Otherwise it goes to the `log` crate, at debug level.
    pub fn debug(&self, message: fmt::Arguments) {
        if self.process.settings.debug {
            crate::say(&format!("PE {}: {message}", self.me));
        } else {
            log::debug!(target: "symheap", "PE {}: {message}", self.me);
        }
    }

    /// The address of this PE's segment of the host window.
    #[inline]
    pub fn own_segment(&self) -> usize {
        self.host.segment
    }

    /// Translates this PE's symmetric address `at`, in either space, to the address on PE `pe`. If
    /// this PE does not map that memory, the result is a [`RemoteAddr`].
    #[inline]
    pub fn on(&self, pe: usize, at: usize) -> usize {
        if self.has_unmapped_peers.load(Ordering::Relaxed) {
            return self.on_any_node(pe, at);
        }
        at.wrapping_add(pe.wrapping_sub(self.me) << self.job.segment_shift())
    }

    #[inline(never)]
    fn on_any_node(&self, pe: usize, at: usize) -> usize {
        if self.job.is_remote(pe) || self.is_device(at) && self.reach(pe) == Reach::Staged {
            let offset = self.symmetric_offset(at) as usize % (1 << self.job.segment_shift());
            return RemoteAddr::new(pe, self.is_device(at), offset).0;
        }
        at.wrapping_add(
            self.job.local_rank(pe).wrapping_sub(self.job.local_rank(self.me))
                << self.job.segment_shift(),
        )
    }

    /// The network and the remote address, if `at` is on another node.
    #[inline]
    pub(crate) fn over_network(&self, at: usize) -> Option<(&Net, RemoteAddr)> {
        self.net.as_deref().zip(RemoteAddr::of(at)).filter(|(_, at)| self.job.is_remote(at.pe()))
    }

    /// The messages and RMA operations that this process has sent to other nodes, and their bytes.
    pub fn network_traffic(&self) -> [u64; 2] {
        self.net.as_ref().map_or([0; 2], |net| net.traffic())
    }

    pub(crate) fn forget_regions(&self, addresses: Range<RemoteAddr>) {
        self.net.iter().for_each(|net| net.forget_regions(addresses.clone()));
    }

    /// A number for this PE's symmetric address `at` that is the same on all PEs.
    #[inline]
    pub fn symmetric_offset(&self, at: usize) -> u64 {
        match self.gpu_if_open().filter(|_| self.is_device(at)) {
            Some(gpu) => at.wrapping_sub(gpu.heap.segment) as u64 | Signature::ON_DEVICE,
            None => at.wrapping_sub(self.own_segment()) as u64,
        }
    }

    /// Whether this PE's symmetric address `at` is in the device space.
    #[inline]
    pub fn is_device(&self, at: usize) -> bool {
        at.wrapping_sub(self.own_segment()) >> self.job.segment_shift() != 0
    }

    /// Translates this PE's symmetric address `at` to the one that the program knows, which differs
    /// for global variables.
    pub(crate) fn program_address(&self, at: usize) -> usize {
        let GlobalsMap { alias, start, .. } = &self.globals;
        if alias.contains(&at) { start + (at - alias.start) } else { at }
    }

    /// Runs `work` as the API call `caller`, which hang reports and traces then name.
    #[inline(always)]
    pub fn within<T>(&self, caller: &(dyn Caller + 'static), work: impl FnOnce() -> T) -> T {
        let _span = if self.is_observed { self.observe(caller) } else { None };
        caller::within(caller, work)
    }

    #[cold]
    fn observe(&self, caller: &dyn Caller) -> Option<Span<'_>> {
        self.job.pass_turn();
        self.tracer.as_ref()?.begin(caller.name())
    }

    /// In a traced job, counts `bytes` that the current call moves to or from PE `pe`.
    #[inline(always)]
    pub fn count(&self, flow: Flow, pe: usize, bytes: usize) {
        if let Some(tracer) = &self.tracer {
            tracer.count(flow, pe, bytes as u64);
        }
    }

    /// Runs a call of the Rust API. It fails if the job has failed or the PE has left, and names
    /// this PE in errors.
    #[inline]
    #[track_caller]
    pub fn call<T>(&self, name: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let checked = || {
            self.job.check()?;
            ensure!(!self.left.load(Ordering::Relaxed), Invalid, "the context has been finalised");
            call()
        };
        self.within(&caller::Rust(name, Location::caller()), checked).map_err(|error| {
            self.follow_global_exit();
            self.job.cause_of(error).on(self.me)
        })
    }

    /// Ends the process if a PE called `global_exit`.
    pub fn follow_global_exit(&self) {
        if let Some(failure) = self.job.failure().filter(|failure| failure.on_purpose) {
            self.drain();
            std::process::exit(failure.status);
        }
    }

    /// In a multi-node job, names the process's provider and NIC, and says whether it uses GPUDirect RDMA.
    pub fn network(&self) -> Option<&str> {
        self.net.as_ref().map(|net| &*net.name)
    }

    /// Whether `symheap run` or `oshrun` started this process.
    pub fn has_launcher(&self) -> bool {
        self.process.membership.has_launcher()
    }

    /// Whether a launcher or a monitor thread ends this process if it keeps running after the job
    /// has failed.
    pub fn is_watched(&self) -> bool {
        self.process.membership.link.is_some()
    }

    /// Whether any PE of the job has a GPU.
    pub fn job_has_gpu(&self) -> bool {
        self.layout.foreseen.iter().any(Option::is_some)
    }
}
