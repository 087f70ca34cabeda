//! A PE's state on its GPU. Opening the GPU involves no other PE.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use symheap_device::abi;
use symheap_device::abi::Handle;

use super::builtin::Kernels;
use super::page::Page;
use super::registry::Registry;
use super::staging::Staging;
use super::streams::Streams;
use super::timeline::Timeline;
use crate::base::Reach;
use crate::base::system::thread_id;
use crate::gpu::{Attached, Backend, Module, Pinned, Platform, Queue, Uuid};
use crate::hang::GpuProbe;
use crate::heap::{GRANULE, Heap};
use crate::job::{ReachTable, segment};
use crate::pe::{Pe, Process};
use crate::team::Topology;
use crate::{Error, Result, lock};

/// What the layers above do when a PE opens its GPU. `init` installs it as the PE joins.
pub struct DeviceObserver {
    /// Starts the proxy thread, which runs until the returned value is dropped.
    pub(crate) start_proxy: fn(&Pe) -> Result<Box<dyn Any + Send>>,
    /// Does the same for the thread that serves the requests of this node's other PEs.
    pub(crate) start_peer_service: fn(&Pe) -> Result<Box<dyn Any + Send>>,
    /// A front end's hook, called before the GPU is opened.
    pub before_open: OnceLock<fn()>,
    /// A front end's hook, called after the GPU is opened, and again when more is known about the
    /// other PEs' GPUs.
    pub after_open: OnceLock<fn() -> Result<()>>,
}

/// The watchdog's view of a real GPU and its main queue.
struct Probe(Arc<dyn Backend>, Weak<dyn Queue>);

impl GpuProbe for Probe {
    fn finish_all(&self) -> Result<()> {
        self.0.finish_all()
    }

    fn run_empty_work(&self) -> Result<()> {
        let Some(queue) = self.1.upgrade() else { return Ok(()) };
        if !queue.is_capturing()? && queue.is_idle()? {
            let event = queue.record_event()?;
            while event.since(&*event)?.is_none() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
        Ok(())
    }
}

/// A PE's open GPU. Fields are dropped in this order: first the work, then what it used.
pub struct DeviceState {
    /// The PE's queues.
    pub streams: Streams,
    pub(super) proxy: Mutex<Option<Box<dyn Any + Send>>>,
    pub(super) peer_service: Mutex<Option<Box<dyn Any + Send>>>,
    pub(super) timeline: Option<Timeline>,
    /// Loaded kernels, by the address of their image. Unloading one would wait for the whole GPU.
    pub modules: Mutex<HashMap<usize, Arc<dyn Module>>>,
    pub(super) builtin: Kernels,
    _kernel_pages: Pinned,
    _bounce_buffers: Option<Pinned>,
    /// By team number.
    pub(super) team_buffers: Mutex<HashMap<usize, Pinned>>,
    pub(super) page: Mutex<Page>,
    pub(super) registry: Mutex<Registry>,
    /// The default device space.
    pub heap: Arc<Heap>,
    /// The GPU.
    pub backend: Arc<dyn Backend>,
    /// The watchdog follows the GPU for as long as this lives.
    _probe: Arc<dyn GpuProbe>,
    /// The word that identifies the PE to its kernels.
    pub handle: Handle,
    /// The GPU of each PE that this one is linked with.
    pub(super) uuids: Mutex<Vec<Option<Uuid>>>,
    /// How many linked PEs use this GPU, counting this one and those of other simulated nodes.
    pub(super) sharers: AtomicUsize,
    /// The reach between the PEs that this one is linked with.
    pub reach: Arc<ReachTable>,
    /// Set if two of those lack peer access.
    pub(crate) staging: OnceLock<Staging>,
    /// For each PE of the node, held while this PE has a request with it.
    pub(crate) requesting: Box<[Mutex<()>]>,
    /// Whether its kernels' table of team blocks has rows.
    pub(super) has_team_blocks: AtomicBool,
    /// Whether a team has been linked.
    pub(super) has_linked: Mutex<bool>,
    /// Set once all PEs with a GPU have linked together.
    pub(super) all_linked: OnceLock<Topology>,
    /// How many non-blocking transfers have been started. The next field counts the completed ones.
    pub(crate) started: AtomicU64,
    pub(crate) completed: AtomicU64,
    /// Held while a host atomic uses the word in which the built-in kernel returns its result.
    pub(crate) answering: Mutex<()>,
}

impl Pe {
    /// This PE's GPU, if it has been opened.
    #[inline]
    pub fn gpu_if_open(&self) -> Option<&DeviceState> {
        self.gpu.get()
    }

    /// This PE's GPU, which is opened when it is first needed.
    pub fn gpu(&self) -> Result<&DeviceState> {
        // The thread that is opening the GPU may use it before it is ready for other threads.
        let opener = || self.opener.load(Ordering::Acquire);
        if let Some(gpu) = self.gpu.get().filter(|_| opener() == 0 || opener() == thread_id()) {
            return Ok(gpu);
        }
        let _opening = lock(&self.opening);
        if self.gpu.get().is_none() {
            self.opener.store(thread_id(), Ordering::Relaxed);
            let opened = self.open_gpu();
            self.opener.store(0, Ordering::Release);
            opened?;
        }
        Ok(self.gpu.wait())
    }

    fn open_gpu(&self) -> Result<()> {
        self.device_observer.before_open.get().into_iter().for_each(|hook| hook());
        self.process.host_window.open_controls(self.job.local_pes())?;
        self.globals.map(self.job.local_pes())?;
        let gpu = DeviceState::open(self)?;
        self.debug(format_args!("opened its GPU: {}", gpu.backend.info().name));
        let gpu = self.gpu.get_or_init(|| gpu);
        self.explain_containers(gpu);
        self.host.blocks().iter().try_for_each(|block| self.expose(block))?;
        self.expose_range(self.teams.world.members().set(), self.globals.alias.clone())?;
        if self.job.is_multi_node() {
            // Create the transfer queue now. Peers need it once kernels are waiting, and creating
            // it could then block.
            gpu.streams.transfers(&*gpu.backend)?;
            // A third queue must leave each PE one for the program.
            if gpu.backend.max_queues() >= 4 * self.process.membership.pes.len() {
                let _ = gpu.streams.additions.set(gpu.backend.create_queue()?);
            }
            self.start_proxy(gpu)?;
        }
        self.publish_allocation_table()?;
        self.device_observer.after_open.get().map_or(Ok(()), |hook| hook())
    }

    /// Says once on each node which GPU it has taken, if containers divide its host into several nodes.
    fn explain_containers(&self, gpu: &DeviceState) {
        let is_first =
            self.job.local_rank(self.me) == 0 && self.process.settings.simulated_nodes == 1;
        if let Some(ordinal) =
            gpu.backend.info().ordinal.filter(|_| is_first && self.job.shares_host())
        {
            crate::say(&format!(
                "PE {} uses GPU {ordinal} of those that it sees. Other PEs of its host are in other \
                 network namespaces, so it reaches them over the network. For peer access, start \
                 the containers with `--network=host` and with all of the job's GPUs.",
                self.me
            ));
        }
    }

    pub(super) fn platform(&self) -> Result<&Platform> {
        let Process { platform, plan, membership, .. } = &*self.process;
        let is_for_rdma = self.net.as_ref().is_some_and(|net| net.reaches_gpus);
        let opened = platform.get_or_init(|| Platform::open(plan, membership, is_for_rdma));
        opened.as_ref().map_err(|error| Error::new(error.kind(), error.message()))
    }

    /// Starts the proxy thread, unless it is running.
    pub fn start_proxy(&self, gpu: &DeviceState) -> Result<()> {
        let mut proxy = lock(&gpu.proxy);
        if proxy.is_none() {
            *proxy = Some((self.device_observer.start_proxy)(self)?);
        }
        Ok(())
    }
}

impl DeviceState {
    fn open(pe: &Pe) -> Result<Self> {
        let (job, me) = (&pe.job, pe.me);
        if !pe.layout.has_gpu(me) {
            return Err(pe.process.plan.lack(me));
        }
        job.check_room_for_gpu()?;
        let Attached { backend, backing, segment } = pe.platform()?.attach(me);
        backend.become_default()?;
        let offsets = abi::CONTROL_BYTES.next_multiple_of(GRANULE)..1 << job.segment_shift();
        let reach = Arc::new(ReachTable::new(job, me));
        let heap =
            Heap::new(true, segment, offsets, backing, &pe.allocation_table, &pe.team_blocks)
                .within(&reach);
        let teams = pe.teams.numbers_in_use();
        heap.acquire(&(0..abi::teams_end(teams)), false)?;
        heap.reserve(pe.process.settings.device_bytes)?;
        let handle = Handle::new(
            segment,
            job.local_rank(me),
            job.local_pes().len(),
            job.segment_shift(),
            pe.layout.is_mixed(),
        )
        .proxied(job.is_multi_node())
        .observed(pe.allocation_table.is_some(), pe.tracer.is_some());
        let streams = Streams::new(&*backend)?;
        let membership = &pe.process.membership;
        let probe: Arc<dyn GpuProbe> =
            Arc::new(Probe(Arc::clone(&backend), Arc::downgrade(&streams.main)));
        if let Some(watchdog) =
            pe.process.services.watchdog.get().filter(|_| !backend.info().is_emulated())
        {
            watchdog.add_gpu(me, &probe);
            // In a job of threads, `run` returns the failure to the program.
            let is_returned = membership.link.is_none() && !pe.process.plan.follows_caller();
            if !membership.has_launcher() && !is_returned {
                job.announce_before_traps();
            }
        }
        let gpu = Self {
            builtin: Kernels::load(&*backend, handle, streams.main())?,
            _kernel_pages: backend
                .pin(pe.own_segment()..pe.own_segment() + segment::KERNEL_BYTES)?,
            _bounce_buffers: job
                .is_multi_node()
                .then(|| backend.pin(pe.pinned_bounce_buffers()?))
                .transpose()?,
            heap: Arc::new(heap),
            timeline: pe
                .tracer
                .as_ref()
                .map(|tracer| Timeline::new(tracer, streams.main()))
                .transpose()?,
            uuids: Mutex::new(vec![None; job.pes()]),
            reach,
            staging: OnceLock::new(),
            requesting: job.local_pes().iter().map(|_| Mutex::default()).collect(),
            peer_service: Mutex::default(),
            has_team_blocks: false.into(),
            has_linked: false.into(),
            all_linked: OnceLock::new(),
            streams,
            proxy: Mutex::default(),
            team_buffers: Mutex::default(),
            page: Mutex::default(),
            registry: Mutex::default(),
            sharers: 1.into(),
            modules: Mutex::default(),
            backend,
            _probe: probe,
            handle,
            started: 0.into(),
            completed: 0.into(),
            answering: Mutex::default(),
        };
        gpu.init_control_block(pe, teams).map(|()| gpu)
    }

    /// Stops the proxy thread, which holds a reference to the PE, and frees the fixed page for the
    /// next job. No kernel is running.
    pub(crate) fn retire(&self) {
        let proxy = lock(&self.proxy).take();
        drop(proxy);
        // A launch for additions that a waiting kernel has applied may still be queued.
        let _ = self.streams.additions().map(Queue::finish);
        lock(&self.page).take();
    }

    /// Whether other PEs of the node may need this one to access its GPU memory.
    pub fn serves_peers(&self) -> bool {
        self.reach.own_lowest() < Reach::Atomic
    }

    /// Stops the thread that does that, which holds a reference to the PE.
    pub(crate) fn stop_serving_peers(&self) {
        let service = lock(&self.peer_service).take();
        drop(service);
    }

    /// The queue of the PE's default stream.
    #[inline]
    pub fn main_queue(&self) -> &dyn Queue {
        self.streams.main()
    }

    /// How many PEs are known to use this GPU, including this one.
    pub fn sharers(&self) -> usize {
        self.sharers.load(Ordering::Relaxed)
    }

    /// This PE's share of the `blocks` that the whole GPU can run at once.
    pub fn own_share(&self, blocks: usize) -> usize {
        blocks * 100 / (self.sharers() * self.backend.compute_percent()).max(100)
    }

    /// Like [`own_share`](Self::own_share), less one block in which the built-in kernel can run the
    /// host's atomics and signals.
    pub fn own_share_with_room(&self, blocks: usize) -> usize {
        let share = self.own_share(blocks);
        share - usize::from(share > 1)
    }

    /// The handle for a launch on the stream numbered `stream`, which may be a `collective` launch.
    #[inline]
    pub fn handle_for(&self, stream: usize, collective: bool) -> Handle {
        self.handle
            .with_team_blocks(self.has_team_blocks.load(Ordering::Relaxed))
            .proxied(self.reach.lowest() == Reach::Staged)
            .for_launch(stream, collective, self.reach.own_lowest() == Reach::Atomic)
    }
}
