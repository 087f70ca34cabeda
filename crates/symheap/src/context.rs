//! The value that stands for a PE's part in a job.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::exchange::Call;
use crate::job::{Failure, State};
use crate::pe::Pe;
use crate::{Builder, Gpu, Result, Stream, Team, lock, panic};

/// One PE of a job. [`run`](crate::run) lends one to each PE, and [`init`](Self::init) makes one.
///
/// Dropping it waits for this PE's streams and leaves the job. Its memory stays for the peers.
/// Dropping it during a panic ends the job.
pub struct Context {
    pub(crate) pe: Arc<Pe>,
    world: Team,
    stream: Stream,
}

impl Context {
    /// Joins the job that `symheap run` started this process in, or starts a job of one PE.
    pub fn init() -> Result<Self> {
        Builder::new().init()
    }

    pub(crate) fn new(pe: Arc<Pe>) -> Self {
        Self { world: Team::world(Arc::clone(&pe)), stream: Stream::main(Arc::clone(&pe)), pe }
    }

    /// This PE's number: `shmem_my_pe`.
    pub fn my_pe(&self) -> usize {
        self.pe.me
    }

    /// PEs in the job: `shmem_n_pes`.
    pub fn n_pes(&self) -> usize {
        self.pe.job.pes()
    }

    /// The team of all PEs.
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The GPU, real or emulated, that this PE's kernels run on.
    pub fn gpu(&self) -> &Gpu {
        self.pe.gpu.info()
    }

    /// This PE's `CUcontext`, or `None` on the emulator.
    pub fn cuda_context(&self) -> Option<*mut c_void> {
        self.pe.gpu.raw_context()
    }

    /// The stream that launches go to unless they name another.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Waits for all that this PE has launched, on any of its streams.
    pub fn synchronize(&self) -> Result<()> {
        self.pe.call(|| self.pe.synchronize())
    }

    /// Collective. Waits for this PE's streams, and then for all PEs to have done so:
    /// `shmem_barrier_all`.
    pub fn barrier_all(&self) -> Result<()> {
        self.barrier(Call::Barrier)
    }

    fn barrier(&self, call: Call) -> Result<()> {
        self.pe.call(|| {
            self.pe.synchronize()?;
            lock(&self.pe.world).barrier(call)
        })
    }

    /// Ends every PE of the job, and this process, with `status`: `shmem_global_exit`.
    pub fn global_exit(&self, status: i32) -> ! {
        let error = self.pe.job.abort(Failure::exit(self.pe.me, status));
        self.pe.follow_global_exit();
        // The job had failed already, which must not be taken for success.
        eprintln!("symheap: {error}");
        self.pe.drain();
        std::process::exit(1)
    }

    /// Collective. Leaves the job once all PEs have finished their work, and reports the failure
    /// of any: `shmem_finalize`.
    pub fn finalize(mut self) -> Result<()> {
        self.barrier(Call::Finalize).and(self.leave())
    }

    /// Not collective: a PE that returns early with an error must get to report it.
    pub(crate) fn leave(&mut self) -> Result<()> {
        let pe = &self.pe;
        if pe.job.state(pe.me) == State::Left {
            return Ok(());
        }
        let finished = self.synchronize();
        if finished.is_err() {
            pe.drain();
        }
        pe.job.advance(pe.me, State::Joined, State::Left);
        finished
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.pe.job.abort(panic::latest().failure(self.pe.me));
        }
        // A launcher reports the job's failure, and without one it must not pass in silence.
        if let Err(error) = self.leave()
            && self.pe.process.membership.link.is_none()
        {
            eprintln!("symheap: {error}");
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
