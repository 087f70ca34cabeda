//! The state of one PE, which its context, buffers, teams, streams and kernels all keep alive.

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use symheap_device::abi::Call;

use crate::bootstrap::rendezvous::Rendezvous;
use crate::channel::Exchange;
use crate::error::ensure;
use crate::globals::{self, Globals};
use crate::gpu::{Choice, GpuSide, Layout};
use crate::heap::{FileBacking, GRANULE, Heap, Ledger, discard, reserve};
use crate::job::{Job, State};
use crate::net::{Net, Place};
use crate::process::Process;
use crate::teams::Teams;
use crate::trace::{Flow, Span, Tracer};
use crate::watch::{Caller, caller};
use crate::{Error, Result, settings, slot, stage};

/// Fields are dropped in this order: work first, then what it used.
pub struct Pe {
    pub(crate) gpu: OnceLock<GpuSide>,
    /// Called before the GPU is opened.
    pub before_gpu: OnceLock<fn()>,
    /// Called after that, and again when more is known of the other PEs' GPUs.
    pub after_gpu: OnceLock<fn() -> Result<()>>,
    /// Held while the GPU is being opened.
    pub(crate) opening: Mutex<()>,
    /// The thread that holds it, or 0.
    pub(crate) opener: AtomicU32,
    /// The default host space.
    pub host: Arc<Heap>,
    /// The addresses in this PE's slot where its global variables are too.
    pub globals: Range<usize>,
    /// The program's own address of them.
    pub variables: usize,
    /// If addresses are checked.
    pub ledger: Option<Arc<Ledger>>,
    pub(crate) tracer: Option<Arc<Tracer>>,
    /// Whether each call is traced, or passes the turn on.
    pub is_observed: bool,
    pub teams: Teams,
    pub(crate) layout: Layout,
    left: AtomicBool,
    /// Which of its stages are taken.
    pub(crate) stages: Mutex<Vec<bool>>,
    /// If the job is on several machines.
    pub(crate) net: Option<Arc<Net>>,
    pub(crate) this: Weak<Self>,
    pub me: usize,
    pub job: Arc<Job>,
    pub(crate) process: Arc<Process>,
}

impl Pe {
    /// Collective. Joins as the one PE of this process, with a C program's variables.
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

    /// Collective. A failure ends the job.
    pub(crate) fn join(
        process: Arc<Process>,
        me: usize,
        globals: Option<&Globals>,
    ) -> Result<Arc<Self>> {
        let job = Arc::clone(&process.membership.job);
        let again = job.advance(me, State::Left, State::Joined);
        let joined = again || job.advance(me, State::Absent, State::Joined);
        ensure!(joined, Invalid, "PE {me} has a context already");
        job.desk(me).open();
        let blame = |error: Error| {
            let error = error.on(me);
            job.abort_for(&error);
            error
        };
        Self::set_up(process, me, globals, again).map_err(blame)
    }

    fn set_up(
        process: Arc<Process>,
        me: usize,
        globals: Option<&Globals>,
        again: bool,
    ) -> Result<Arc<Self>> {
        let (job, window) = (Arc::clone(&process.membership.job), &process.host_window);
        let slot_bytes = 1 << job.slot_shift();
        let (teams, own) = (Teams::new(&job, window, me), job.slot_in(window, me));
        let mut world = teams.world.channel.enter();
        let claims = world.all_gather(Call::Init, &process.plan.claim(me))?;
        if again {
            // SAFETY: all PEs have left what was there.
            unsafe { discard(own + slot::TEAMS..own + slot_bytes) };
        }
        let globals_end = slot::GLOBALS + globals::share(&process, &mut world, globals)?;

        let offsets = globals_end.next_multiple_of(GRANULE)
            ..slot_bytes - if job.is_spread() { stage::ALL_BYTES } else { 0 };
        let backing = FileBacking::new(Arc::clone(window), own, offsets.start, true);
        let reserved =
            reserve(&backing, &offsets, process.settings.host_bytes, job.here().len(), "host");
        world.agree(Call::Init, reserved)?;
        drop(world);
        if me == 0 && !again {
            settings::introduce();
        }
        let ledger = job.is_checked().then(Arc::<Ledger>::default);
        ledger.iter().for_each(|ledger| ledger.add(own + slot::GLOBALS..own + globals_end));
        let tracer = job.is_traced().then(|| Tracer::open(&job, me).map(Arc::new)).transpose()?;
        let pe = Arc::new_cyclic(|this| Self {
            gpu: OnceLock::new(),
            before_gpu: OnceLock::new(),
            after_gpu: OnceLock::new(),
            opening: Mutex::default(),
            opener: 0.into(),
            host: Arc::new(
                Heap::new("host", false, own, offsets, Box::new(backing)).checked_by(&ledger),
            ),
            globals: own + slot::GLOBALS..own + globals_end,
            variables: globals.map_or(0, |globals| globals.start),
            ledger,
            tracer,
            is_observed: job.is_traced() || job.turns().is_some(),
            teams,
            layout: Layout::new(&job, &claims),
            left: false.into(),
            stages: Mutex::default(),
            net: process.membership.net.get().cloned(),
            this: this.clone(),
            me,
            job,
            process,
        });
        pe.debug(format_args!("joined a job of {} PEs", pe.job.pes()));
        if let Some(net) = &pe.net {
            net.serve_for(&pe);
            pe.debug(format_args!(
                "is on machine {}, and reaches the others by {}",
                pe.job.machine_of(me),
                net.name
            ));
        }
        Ok(pe)
    }

    /// Prints a message if `SHMEM_DEBUG` is set.
    pub fn debug(&self, message: fmt::Arguments) {
        if self.process.settings.debug {
            crate::say(&format!("PE {}: {message}", self.me));
        }
    }

    /// The address of this PE's slot of the host window.
    #[inline]
    pub fn own_slot(&self) -> usize {
        self.host.slot
    }

    /// The address on PE `pe` of this PE's symmetric address `at`, in either space. On another
    /// machine it is a [`Place`].
    #[inline]
    pub fn on(&self, pe: usize, at: usize) -> usize {
        if self.net.is_some() {
            return self.on_any_machine(pe, at);
        }
        at.wrapping_add(pe.wrapping_sub(self.me) << self.job.slot_shift())
    }

    #[inline(never)]
    fn on_any_machine(&self, pe: usize, at: usize) -> usize {
        if !self.job.is_here(pe) {
            let offset = self.place_of(at) as usize % (1 << self.job.slot_shift());
            return Place::new(pe, self.is_device(at), offset).0;
        }
        at.wrapping_add(
            self.job.slot(pe).wrapping_sub(self.job.slot(self.me)) << self.job.slot_shift(),
        )
    }

    /// Whether this PE's symmetric address `at` is in the device space.
    #[inline]
    pub fn is_device(&self, at: usize) -> bool {
        at.wrapping_sub(self.own_slot()) >> self.job.slot_shift() != 0
    }

    /// This PE's symmetric address `at` as the program knows it.
    pub(crate) fn as_the_program_has(&self, at: usize) -> usize {
        if self.globals.contains(&at) { self.variables + (at - self.globals.start) } else { at }
    }

    /// Does `work` as the program's call, which reports and traces then name.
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

    /// Runs a call of the Rust interface: only in a live job, and with this PE named in its errors.
    #[inline]
    #[track_caller]
    pub(crate) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let checked = || {
            self.job.check()?;
            ensure!(!self.has_left(), Invalid, "the context has been finalised");
            call()
        };
        self.within(&caller::Rust(name, Location::caller()), checked).map_err(|error| {
            self.follow_global_exit();
            error.on(self.me)
        })
    }

    /// Ends the process if a PE called `global_exit`.
    pub(crate) fn follow_global_exit(&self) {
        if let Some(failure) = self.job.failure().filter(|failure| failure.on_purpose) {
            self.drain();
            std::process::exit(failure.status);
        }
    }

    /// Completes this PE's transfers and streams, and then waits for the other members.
    pub(crate) fn settle(&self, exchange: &mut Exchange, call: Call) -> Result<()> {
        exchange.agree(call, self.complete_all())
    }

    /// Completes this PE's transfers and streams, ahead of a step that tells the others so.
    #[inline]
    pub(crate) fn complete_all(&self) -> Result<()> {
        self.complete()?;
        self.gpu_if_open().map_or(Ok(()), |_| self.synchronize())
    }

    /// Collective. Waits for all PEs to have finished their work, and leaves the job.
    pub fn finalize(&self) -> Result<()> {
        let mut world = self.teams.world.channel.enter();
        let completed = self.complete_all();
        self.job.desk(self.me).is_finalizing.store(completed.is_ok(), Ordering::Release);
        let settled = world.agree(Call::Finalize, completed);
        drop(world);
        settled.and(self.leave())
    }

    /// The same for a process that is exiting, whose GPU's driver may have shut down.
    pub fn finalize_at_exit(&self) -> Result<()> {
        let _ = self.quiet();
        self.teams.world.channel.enter().barrier(Call::Finalize)?;
        self.stop_observing();
        self.depart()
    }

    /// PEs on other machines reach this one's memory through its process, so that waits for them all.
    fn depart(&self) -> Result<()> {
        let (job, mut backoff) = (&self.job, self.job.backoff());
        job.advance(self.me, State::Joined, State::Left);
        while job.is_spread() && job.cluster().released() < job.progress_of(self.me).left {
            job.check()?;
            if backoff.pause() {
                crate::job::check_interrupt()?;
            }
        }
        self.forget_regions();
        Ok(())
    }

    pub fn has_launcher(&self) -> bool {
        self.process.membership.has_launcher()
    }

    /// Whether something ends this process if it stays on after the job has failed.
    pub fn is_watched(&self) -> bool {
        self.process.membership.link.is_some()
    }

    pub fn job_has_gpu(&self) -> bool {
        self.layout.foreseen.iter().any(Option::is_some)
    }

    fn has_left(&self) -> bool {
        self.left.load(Ordering::Relaxed)
    }

    /// Not collective: a PE that returns early with an error must get to report it. See also
    /// [`depart`](Self::depart).
    pub(crate) fn leave(&self) -> Result<()> {
        if self.has_left() {
            return Ok(());
        }
        let finished =
            self.job.check().and_then(|()| self.quiet()).and_then(|()| self.synchronize());
        if finished.is_err() {
            self.drain();
        }
        self.stop_observing();
        self.debug(format_args!("left the job"));
        self.left.store(true, Ordering::Relaxed);
        self.gpu_if_open().into_iter().for_each(GpuSide::retire);
        let departed = self.depart();
        finished.and(departed)
    }

    fn stop_observing(&self) {
        if let Some(gpu) = self.gpu_if_open() {
            // A trace is not worth an error.
            let _ = gpu.finish_trace(self.job.here());
        }
        self.job.turns().into_iter().for_each(|turns| turns.end(self.me));
    }

    /// Gives back the host heap's memory.
    ///
    /// # Safety
    /// All PEs have finalised, and nothing uses the heap again.
    pub unsafe fn discard_heap(&self) {
        // SAFETY: the caller's contract.
        unsafe { discard(self.host.addresses()) };
    }
}
