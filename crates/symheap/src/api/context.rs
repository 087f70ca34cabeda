//! [`Context`], the handle of one PE of a job.

use std::ffi::c_void;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use symheap_core::base::panic;
use symheap_core::job::Failure;
use symheap_core::job::caller::Implicit;
use symheap_core::pe::Pe;
use symheap_device::abi::Call;

use crate::{Builder, Ctx, Gpu, LinkUsage, Predefined, Reach, Result, Stream, Team};

/// One PE of a job. [`run`](crate::run) lends one to each PE, and [`init`](Self::init) makes one.
///
/// It dereferences to the default [`Ctx`], which has the one-sided calls. The GPU is opened when a
/// call first needs it.
///
/// Dropping it waits for this PE's streams and leaves the job, and its memory stays accessible to
/// peers. If some have less than the full [`Reach`], the process must serve those accesses, so dropping
/// then waits until all PEs have left. Dropping it during a panic ends the job.
pub struct Context {
    stream: OnceLock<Stream>,
    ctx: Ctx,
    pub(crate) pe: Arc<Pe>,
    /// Declared last, so that MPI is finalised after everything else.
    pub(super) mpi: Option<symheap_core::bootstrap::mpi::Started>,
}

impl Deref for Context {
    type Target = Ctx;

    fn deref(&self) -> &Ctx {
        &self.ctx
    }
}

impl Context {
    /// The PE in `symheap-core`, for calls that this crate does not wrap.
    #[doc(hidden)]
    pub fn as_core(&self) -> &Pe {
        &self.pe
    }

    /// Joins the job that a launcher started this process in, or else starts a job of one PE. A
    /// process has one such context at a time, and may join again after it has left.
    pub fn init() -> Result<Self> {
        Builder::new().init()
    }

    pub(crate) fn new(pe: Arc<Pe>) -> Self {
        Self { stream: OnceLock::new(), ctx: Team::world(&pe).create_ctx(), pe, mpi: None }
    }

    /// This PE's number: `shmem_my_pe`.
    pub fn my_pe(&self) -> usize {
        self.pe.me
    }

    /// The number of PEs in the job: `shmem_n_pes`.
    pub fn n_pes(&self) -> usize {
        self.pe.job.pes()
    }

    /// The team of all PEs.
    pub fn world(&self) -> &Team {
        self.ctx.team()
    }

    /// Returns a predefined team, if this PE is a member. It is not collective.
    pub fn predefined(&self, which: Predefined) -> Option<Team> {
        self.pe.predefined(which).map(|team| Team::new(&self.pe, team))
    }

    /// Collective over `pes` alone. Creates the team in which they have this order, like
    /// `MPI_Comm_create_group`. It waits for this PE's streams.
    #[track_caller]
    pub fn create_team(&self, pes: &[usize]) -> Result<Team> {
        let team = self.pe.call("create_team", || self.pe.create_team(pes))?;
        Ok(Team::new(&self.pe, &team))
    }

    /// The GPU, real or emulated, that this PE's kernels run on.
    #[track_caller]
    pub fn gpu(&self) -> Result<&Gpu> {
        self.pe.call("gpu", || Ok(self.pe.gpu()?.backend.info()))
    }

    /// Collective over the PEs that have a GPU, unless they have allocated GPU memory or loaded a
    /// kernel. Returns how this PE's GPU reaches that of each PE, or `None` for one that has no GPU.
    #[track_caller]
    pub fn reach(&self) -> Result<Vec<Option<Reach>>> {
        self.pe.call("reach", || {
            let gpu = self.pe.link(self.pe.device_team()?, Call::Init)?;
            let to = |pe| self.pe.layout.has_gpu(pe).then(|| gpu.reach.to(pe));
            Ok((0..self.n_pes()).map(to).collect())
        })
    }

    /// This PE's `CUcontext`, or `None` on the emulator.
    #[track_caller]
    pub fn cuda_context(&self) -> Result<Option<*mut c_void>> {
        self.pe.call("cuda_context", || Ok(self.pe.gpu()?.backend.native_handle()))
    }

    /// The default stream, which launches use unless they name another.
    #[track_caller]
    pub fn stream(&self) -> Result<&Stream> {
        if let Some(stream) = self.stream.get() {
            return Ok(stream);
        }
        let stream = self.pe.call("stream", || Stream::main(&self.pe))?;
        Ok(self.stream.get_or_init(|| stream))
    }

    /// Waits for all work that this PE has launched on any of its streams.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.pe.call("synchronize", || self.pe.synchronize())
    }

    /// Collective. Completes this PE's transfers and streams, and then waits for all PEs to have
    /// done so: `shmem_barrier_all`.
    #[track_caller]
    pub fn barrier_all(&self) -> Result<()> {
        self.pe.call("barrier_all", || {
            self.pe.settle(&mut self.pe.teams.world.channel.enter(), Call::Barrier)
        })
    }

    /// Collective. Runs `work`, and returns what its kernels and stream-ordered calls would ask of
    /// this PE's link if each PE had a GPU of its own. It needs the emulator, and does a
    /// [`barrier_all`](Self::barrier_all) before and after `work`.
    #[track_caller]
    pub fn measure_links(&self, work: impl FnOnce() -> Result<()>) -> Result<LinkUsage> {
        self.pe.call("measure_links", || self.pe.start_link_model())?;
        let outcome = work();
        let usage = self.pe.call("measure_links", || self.pe.stop_link_model());
        outcome.and(usage)
    }

    /// Ends every PE of the job, and this process, with `status`: `shmem_global_exit`.
    pub fn global_exit(&self, status: i32) -> ! {
        let error = self.pe.job.abort(Failure::exit(self.pe.me, status));
        self.pe.follow_global_exit();
        // The job had already failed, and that must not look like a successful exit.
        symheap_core::say(&error.to_string());
        self.pe.drain();
        std::process::exit(1)
    }

    /// Collective. Leaves the job once all PEs have finished their work, and reports the failure
    /// of any: `shmem_finalize`.
    #[track_caller]
    pub fn finalize(self) -> Result<()> {
        self.pe.call("finalize", || self.pe.finalize())
    }

    pub(crate) fn leave(&self) -> Result<()> {
        self.pe.within(&Implicit("leaving the job"), || self.pe.leave()).map_err(|error| {
            self.pe.follow_global_exit();
            error.on(self.pe.me)
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.pe.job.abort(panic::latest().failure(self.pe.me));
        }
        if self.pe.job.has_failed() {
            // Finalising MPI would wait for the other processes.
            std::mem::forget(self.mpi.take());
        }
        // A launcher reports the job's failure. Without one, it has to be printed here.
        if let Err(error) = self.leave()
            && !self.pe.has_launcher()
        {
            symheap_core::say(&error.to_string());
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("my_pe", &self.my_pe())
            .field("n_pes", &self.n_pes())
            .finish()
    }
}
