//! Joining a job and leaving it. This top layer builds a [`Pe`], and connects it to the services.

mod globals;
mod process;
pub mod threads;

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use symheap_device::abi::Call;

use crate::base::{Bytes, settings};
use crate::bootstrap::launchers;
use crate::bootstrap::rendezvous::Rendezvous;
use crate::gpu::{Choice, Layout};
use crate::heap::{AllocationTable, FileBacking, GRANULE, Heap};
use crate::job::trace::Tracer;
use crate::job::{State, segment};
use crate::pe::{DeviceObserver, DeviceState, Pe, Process, bounce};
use crate::service::network::HostHeaps;
use crate::service::peer::PeerService;
use crate::service::proxy::Proxy;
use crate::team::{Exchange, Teams};
use crate::transport::RemoteAddr;
use crate::{Result, bail, ensure};
pub use globals::Globals;

/// Collective. Returns each PE's claim of a GPU, and checks that all have the same size of segment.
fn gather_claims(process: &Process, world: &mut Exchange) -> Result<Vec<Vec<u64>>> {
    let own = 1u64 << process.membership.job.segment_shift();
    let words = [process.plan.claim(world.channel.rank), vec![own]].concat();
    let mut all = world.all_gather(Call::Init, &words)?;
    let sizes = Vec::from_iter(all.iter_mut().filter_map(Vec::pop));
    let Some(pe) = sizes.iter().position(|&theirs| theirs != own) else { return Ok(all) };
    let [ours, theirs] = [own, sizes[pe]].map(|bytes| Bytes(bytes.into()));
    bail!(
        Limit,
        "its heap can have {ours} and that of PE {pe} {theirs}: give all nodes the same `ulimit -v` and `ulimit -f`"
    );
}

impl Pe {
    /// Collective. Joins as the only PE of this process. A C program passes its `globals` to make
    /// them symmetric.
    pub fn start(
        choice: Choice,
        globals: Option<&Globals>,
        rendezvous: Option<&Rendezvous>,
    ) -> Result<Arc<Self>> {
        let process = Process::start(choice, 1, rendezvous)?.remove(0);
        let Range { start: me, end } = process.membership.pes;
        ensure!(
            end == me + 1,
            Invalid,
            "this process has several PEs of its job, so each needs a thread"
        );
        Self::join(process, me, globals)
    }

    /// Collective. Joins as PE `me` of `process`. A failure ends the job.
    pub fn join(process: Arc<Process>, me: usize, globals: Option<&Globals>) -> Result<Arc<Self>> {
        let job = Arc::clone(&process.membership.job);
        let again = job.advance(me, State::Left, State::Joined);
        let joined = again || job.advance(me, State::Absent, State::Joined);
        ensure!(joined, Invalid, "PE {me} has a context already");
        job.pe_waits(me).open();
        let joined = Self::set_up(process, me, globals, again).map_err(|error| error.on(me));
        joined.inspect_err(|error| _ = job.abort_for(error))
    }

    fn set_up(
        process: Arc<Process>,
        me: usize,
        globals: Option<&Globals>,
        again: bool,
    ) -> Result<Arc<Self>> {
        let (job, window) = (Arc::clone(&process.membership.job), &process.host_window);
        let segment_bytes = 1 << job.segment_shift();
        let net = process.services.net.get().cloned();
        if let Some(net) = &net {
            // No peer can send a request until all PEs have taken the first step below.
            let heaps = HostHeaps { job: Arc::clone(&job), window: Arc::clone(window) };
            net.set_host_handler(Box::new(heaps));
        }
        window.open_controls(if job.has_many_local_pes() {
            std::slice::from_ref(&me)
        } else {
            job.local_pes()
        })?;
        globals.into_iter().for_each(|globals| globals.offer(&process, me));
        let (teams, own) = (Teams::new(&job, net.clone(), window, me), job.segment_in(window, me));
        let mut world = teams.world.channel.enter();
        let claims = gather_claims(&process, &mut world)?;
        if again {
            // SAFETY: all PEs have joined again, so none still uses the teams or the heap of the
            // earlier context.
            unsafe { window.discard(own + segment::TEAMS..own + segment_bytes) };
        }
        let globals = globals::share(&process, &mut world, globals)?;

        let offsets = (globals.alias.end - own).next_multiple_of(GRANULE)..bounce::start(&job);
        let (allocation_table, team_blocks) =
            (job.is_checked().then(Arc::<AllocationTable>::default), Arc::default());
        let backing = Box::new(FileBacking::new(Arc::clone(window), me, true));
        let host = Heap::new(false, own, offsets, backing, &allocation_table, &team_blocks);
        world.agree(Call::Init, host.reserve(process.settings.host_bytes))?;
        job.leave_shared_cpu(me);
        drop(world);
        if me == 0 && !again {
            settings::introduce();
        }
        allocation_table.iter().for_each(|table| table.add(globals.alias.clone()));
        let tracer = job.is_traced().then(|| Tracer::open(&job, me).map(Arc::new)).transpose()?;
        let pe = Arc::new_cyclic(|this| Self {
            gpu: OnceLock::new(),
            device_observer: DeviceObserver {
                start_proxy: |pe| Ok(Box::new(Proxy::start(pe)?)),
                start_peer_service: |pe| Ok(Box::new(PeerService::start(pe)?)),
                before_open: OnceLock::new(),
                after_open: OnceLock::new(),
            },
            opening: Mutex::default(),
            opener: 0.into(),
            host: Arc::new(host),
            globals,
            allocation_table,
            team_blocks,
            tracer,
            is_observed: job.is_traced() || job.turns().is_some(),
            teams,
            layout: Layout::new(&job, &claims),
            left: false.into(),
            bounce_buffers: Mutex::default(),
            has_unmapped_peers: net.is_some().into(),
            net,
            this: this.clone(),
            me,
            job,
            process,
        });
        pe.debug(format_args!("joined a job of {} PEs", pe.job.pes()));
        if let Some(net) = &pe.net {
            net.set_device_handler(me, Arc::<Self>::downgrade(&pe));
            let node = pe.job.node_of(me);
            pe.debug(format_args!("is on node {node}, and reaches the others by {}", net.name));
        }
        Ok(pe)
    }

    /// Collective. Waits for all PEs to have finished their work, and leaves the job.
    pub fn finalize(&self) -> Result<()> {
        let mut world = self.teams.world.channel.enter();
        let completed = self.complete_all().and_then(|()| self.finish_comparisons());
        self.job.pe_waits(self.me).is_finalizing.store(completed.is_ok(), Ordering::Release);
        let settled = world.agree(Call::Finalize, completed);
        drop(world);
        settled.and(self.leave())
    }

    /// Like [`finalize`](Self::finalize), for a process that is exiting and whose GPU driver may
    /// have shut down.
    pub fn finalize_at_exit(&self) -> Result<()> {
        self.check_mpi()?;
        let _ = self.quiet();
        self.teams.world.channel.enter().barrier(Call::Finalize)?;
        self.finish_comparisons()?;
        self.stop_observing();
        self.depart()
    }

    fn finish_comparisons(&self) -> Result<()> {
        self.net.iter().try_for_each(|net| self.teams.comparisons.finish(&self.job, net, self.me))
    }

    /// Marks this PE as having left. Remote PEs access its memory through its process, and so do
    /// those of a lower reach. If there are any, this waits until all have left.
    fn depart(&self) -> Result<()> {
        let (job, mut backoff, gpu) = (&self.job, self.job.backoff(), self.gpu_if_open());
        job.advance(self.me, State::Joined, State::Left);
        scopeguard::defer!(gpu.into_iter().for_each(DeviceState::stop_serving_peers));
        let released = || match job.is_multi_node() {
            true => Some(job.cluster().released()),
            false => gpu.filter(|gpu| gpu.serves_peers()).map(|_| job.join_counts().left),
        };
        while released().is_some_and(|released| released < job.join_counts_of(self.me).left) {
            job.check()?;
            if backoff.pause() {
                crate::job::check_interrupt()?;
            }
        }
        self.forget_regions(RemoteAddr::ALL);
        Ok(())
    }

    /// Leaves the job without a barrier, so that a PE that returns early with an error can report
    /// it. It still waits for the PEs that need it to access its memory.
    pub fn leave(&self) -> Result<()> {
        if self.left.load(Ordering::Relaxed) {
            return Ok(());
        }
        let finished = self
            .check_mpi()
            .and_then(|()| self.job.check())
            .and_then(|()| self.quiet())
            .and_then(|()| self.synchronize())
            .and_then(|()| self.finish_comparisons());
        if finished.is_err() {
            self.drain();
        }
        self.stop_observing();
        self.debug(format_args!("left the job"));
        self.left.store(true, Ordering::Relaxed);
        self.gpu_if_open().into_iter().for_each(DeviceState::retire);
        let departed = self.depart();
        finished.and(departed)
    }

    /// Repeats the check for a mismatched MPI launcher, since the program may have started MPI
    /// after it joined.
    fn check_mpi(&self) -> Result<()> {
        let membership = &self.process.membership;
        match membership.has_launcher() {
            true => launchers::check_mpi(membership).map_err(|error| membership.blame(error)),
            false => Ok(()),
        }
    }

    fn stop_observing(&self) {
        if let Some(gpu) = self.gpu_if_open() {
            // A trace that cannot be completed must not fail the job.
            let _ = gpu.finish_trace(self.job.local_pes());
        }
        self.job.turns().into_iter().for_each(|turns| turns.end(self.me));
    }

    /// Gives back the host heap's memory.
    ///
    /// # Safety
    /// All PEs have finalised, and nothing uses the heap again.
    pub unsafe fn discard_heap(&self) {
        // SAFETY: all PEs have finalised and nothing uses the heap again, as this function
        // requires.
        unsafe { self.process.host_window.discard(self.host.addresses()) };
    }
}
