//! A PE's state on its GPU. Opening the GPU involves no other PE.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use symheap_device::abi::{self, Handle, MAX_TEAMS, Rows};

use super::builtin;
use super::page::Page;
use super::registry::Registry;
use super::streams::Streams;
use super::timeline::Timeline;
use crate::base::members::Members;
use crate::base::system::thread_id;
use crate::gpu::{Attached, Backend, Module, Pinned, Platform, Queue, Uuid};
use crate::hang::GpuProbe;
use crate::heap::{GRANULE, Heap};
use crate::job::segment;
use crate::pe::{Pe, Process};
use crate::team::TeamState;
use crate::{Error, Result, device, lock};

/// What the layers above do when a PE opens its GPU. `init` installs it as the PE joins.
pub struct DeviceObserver {
    /// Starts the proxy thread, which runs until the returned value is dropped.
    pub(crate) start_proxy: fn(&Pe) -> Result<Box<dyn Any + Send>>,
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
    pub(super) timeline: Option<Timeline>,
    /// Loaded kernels, by the address of their image. Unloading one would wait for the whole GPU.
    pub modules: Mutex<HashMap<usize, Arc<dyn Module>>>,
    /// The built-in kernel. It is loaded when the GPU is opened, since loading waits for the whole
    /// GPU.
    pub(crate) builtin: Arc<dyn Module>,
    _kernel_pages: Pinned,
    _bounce_buffers: Option<Pinned>,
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
    pub(super) peer_atomics: AtomicBool,
    /// Whether its kernels' table of team blocks has rows.
    has_team_blocks: AtomicBool,
    /// Whether all PEs with a GPU have linked together.
    pub(super) all_linked: AtomicBool,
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
        let gpu = DeviceState::open(self)?;
        self.debug(format_args!("opened its GPU: {}", gpu.backend.info().name));
        let gpu = self.gpu.get_or_init(|| gpu);
        self.host.blocks().iter().try_for_each(|block| self.expose(block))?;
        self.expose_range(self.teams.world.members().set(), self.globals.clone())?;
        if self.job.is_multi_node() {
            // Create the transfer queue now. Peers need it once kernels are waiting, and creating
            // it could then block.
            gpu.streams.transfers(&*gpu.backend)?;
            self.start_proxy(gpu)?;
        }
        self.publish_allocation_table()?;
        self.device_observer.after_open.get().map_or(Ok(()), |hook| hook())
    }

    /// Updates the kernels' table of team blocks and, in a checked job, their table of live blocks.
    pub fn publish_allocation_table(&self) -> Result<()> {
        let Some(gpu) = self.gpu_if_open() else { return Ok(()) };
        self.team_blocks.publish(self.job.pes(), |table| {
            let write = |word: usize, words: &[u64]| {
                gpu.write(
                    gpu.streams.main(),
                    abi::TEAM_BLOCKS + 8 * word,
                    bytemuck::cast_slice(words),
                )
            };
            // The program's own streams may be running kernels, so the table is emptied while it is
            // rewritten.
            write(0, &[0])?;
            if table.len() > 1 {
                write(1, &table[1..])?;
                write(0, &table[..1])?;
            }
            gpu.has_team_blocks.store(table.len() > 1, Ordering::Relaxed);
            self.write_page(gpu, 0, &gpu.handle_for(0, false))
        })?;
        let Some(allocation_table) = &self.allocation_table else { return Ok(()) };
        // No kernel on our streams is reading it, because allocating and freeing wait for them.
        allocation_table.publish(|rows| {
            gpu.write(gpu.streams.main(), abi::ALLOCATION_TABLE, bytemuck::cast_slice(rows))
        })
    }

    pub(super) fn platform(&self) -> Result<&Platform> {
        let Process { platform, plan, membership, .. } = &*self.process;
        let is_for_rdma = self.net.as_ref().is_some_and(|net| net.reaches_gpus);
        let opened = platform.get_or_init(|| Platform::open(plan, membership, is_for_rdma));
        opened.as_ref().map_err(|error| Error::new(error.kind(), error.message()))
    }

    pub(super) fn start_proxy(&self, gpu: &DeviceState) -> Result<()> {
        let mut proxy = lock(&gpu.proxy);
        if proxy.is_none() {
            *proxy = Some((self.device_observer.start_proxy)(self)?);
        }
        Ok(())
    }

    /// The first PE and the stride of `members`, if kernels can compute every member's segment from
    /// those.
    pub(crate) fn spacing(&self, members: &Members) -> Option<(usize, isize)> {
        let (job, pes) = (&self.job, members.pes());
        let is_alike = |&pe: &usize| {
            job.local_rank(pe).wrapping_sub(job.local_rank(pes[0])) == pe.wrapping_sub(pes[0])
        };
        members
            .spacing()
            .filter(|_| pes.iter().all(is_alike) || pes.iter().any(|&pe| job.is_remote(pe)))
    }

    /// The handle by which kernels use `team`. It selects the state for stream-ordered calls if
    /// `stream`, and otherwise that for kernels.
    pub fn team_on_device(&self, team: &TeamState, stream: bool) -> Result<device::Team> {
        let (members, gpu) = (team.members(), self.gpu()?);
        let (spacing, is_multi_node) = (self.spacing(members), team.channel.inter_node.is_some());
        if spacing.is_none() && team.listed.get().is_none() {
            let segments_to = |&pe: &usize| {
                self.job.local_rank(pe).wrapping_sub(self.job.local_rank(self.me)) as u32
            };
            let mut lists: Vec<_> = team.channel.local().pes().iter().map(segments_to).collect();
            lists.resize((abi::TEAM_MEMBERS - abi::TEAM_SEGMENTS) / 4, 0);
            lists.extend(members.pes().iter().map(|&pe| pe as u32));
            let queue = gpu.streams.transfers(&*gpu.backend)?;
            for state in [team.index, MAX_TEAMS + team.index].map(abi::team_state) {
                gpu.write(&*queue, state + abi::TEAM_SEGMENTS, bytemuck::cast_slice(&lists))?;
            }
            let _ = team.listed.set(());
        }
        let index = team.index + if stream { MAX_TEAMS } else { 0 };
        let mixed =
            self.layout.is_mixed() && members.pes().iter().any(|&pe| !self.layout.has_gpu(pe));
        // SAFETY: the members reset the state when they opened their GPU, or made the team.
        Ok(unsafe {
            device::Team::new(
                spacing.unwrap_or((0, 0)),
                members.size(),
                team.channel.rank,
                index,
                [mixed, is_multi_node],
            )
        })
    }
}

impl DeviceState {
    fn open(pe: &Pe) -> Result<Self> {
        let (job, me) = (&pe.job, pe.me);
        if !pe.layout.has_gpu(me) {
            return Err(pe.process.plan.lack(me));
        }
        let Attached { backend, backing, segment } = pe.platform()?.attach(me);
        backend.become_default()?;
        let offsets = abi::CONTROL_BYTES.next_multiple_of(GRANULE)..1 << job.segment_shift();
        let heap =
            Heap::new(true, segment, offsets, backing, &pe.allocation_table, &pe.team_blocks);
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
        .multi_node(job.is_multi_node())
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
            builtin: backend.load(builtin::image(), handle, streams.main())?,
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
            peer_atomics: true.into(),
            has_team_blocks: false.into(),
            all_linked: false.into(),
            streams,
            proxy: Mutex::default(),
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

        let (mut start, [abort, report]) =
            (vec![0; abi::ALLOCATION_TABLE], job.kernel_pointers(me));
        for (field, address) in [
            (abi::ABORT_ADDRESS, abort),
            (abi::REPORT_ADDRESS, report),
            (abi::REQUESTS_ADDRESS, pe.own_segment()),
            (abi::KERNEL_WAITS_ADDRESS, job.kernel_waits(me) as usize),
        ] {
            start[field..][..size_of::<usize>()].copy_from_slice(&address.to_ne_bytes());
        }
        let above =
            [me - job.local_rank(me), job.pes() - job.local_pes().len()].map(|count| count as u32);
        start[abi::ABOVE_SEGMENTS..][..size_of_val(&above)]
            .copy_from_slice(bytemuck::bytes_of(&above));
        gpu.write(gpu.streams.main(), 0, &start)?;
        let entry = |peer| {
            let place =
                if !job.is_remote(peer) { job.local_rank(peer) as u16 } else { abi::IS_REMOTE };
            place | if pe.layout.has_gpu(peer) { abi::HAS_GPU } else { 0 }
        };
        gpu.write(
            gpu.streams.main(),
            abi::PEERS,
            bytemuck::cast_slice(&Vec::from_iter((0..job.pes()).map(entry))),
        )?;
        if pe.allocation_table.is_some() {
            gpu.write(
                gpu.streams.main(),
                abi::ALLOCATION_TABLE,
                &vec![0; abi::PEERS - abi::ALLOCATION_TABLE],
            )?;
        }
        gpu.reset_teams(0..teams).map(|()| gpu)
    }

    /// Stops the proxy thread, which holds a reference to the PE, and frees the fixed page for the
    /// next job. No kernel is running.
    pub(crate) fn retire(&self) {
        let proxy = lock(&self.proxy).take();
        drop(proxy);
        lock(&self.page).take();
    }

    /// The queue of the PE's default stream.
    #[inline]
    pub fn main_queue(&self) -> &dyn Queue {
        self.streams.main()
    }

    /// Writes a part of the control block that no kernel is using.
    fn write(&self, queue: &dyn Queue, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the control block is mapped, and the copy is waited for.
        unsafe { queue.copy(self.heap.segment + offset, bytes.as_ptr() as usize, bytes.len()) }?;
        queue.finish()
    }

    /// Resets the states of the teams with these numbers, which no kernel is using.
    fn reset_teams(&self, teams: Range<usize>) -> Result<()> {
        const WORDS: usize = abi::TEAM_CLAIM / size_of::<u32>() + 1;
        let (first, count) = (teams.start, 2 * teams.len());
        let (epochs, queue) = (vec![[abi::FIRST_EPOCH; WORDS]; count], self.streams.main());
        let (dst, src, bytes) =
            (self.heap.segment + abi::team_state(first), epochs.as_ptr() as usize, 4 * WORDS);
        // SAFETY: the control block is mapped, no kernel uses these states, and the copy is waited for.
        unsafe {
            queue.zero(dst, count * abi::TEAM_BYTES)?;
            let (dst_step, src_step) = (abi::TEAM_BYTES as isize, bytes as isize);
            queue.copy_rows(Rows { dst, dst_step, src, src_step, bytes, count })?;
        }
        queue.finish()
    }

    /// Acquires memory for the states of the new team `index`, and resets them.
    pub(crate) fn add_team(&self, index: usize) -> Result<()> {
        self.heap.acquire(&(0..abi::teams_end(index + 1)), false)?;
        self.reset_teams(index..index + 1)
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
        self.handle.with_team_blocks(self.has_team_blocks.load(Ordering::Relaxed)).for_launch(
            stream,
            collective,
            self.peer_atomics.load(Ordering::Relaxed),
        )
    }
}
