//! Starting a job.

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use symheap_core::base::{panic, signals};
use symheap_core::gpu::Choice;
use symheap_core::init::threads;
use symheap_core::lock;
use symheap_core::pe::{Pe, Process};

use crate::{Context, Error, ErrorKind, Placement, Result, Start};

/// The result of a PE's closure. `?` converts any error into it, so a function that returns
/// symheap's own [`Result`] is called as `|ctx| Ok(check(ctx)?)`.
pub type ProgramResult<R> = Result<R, Box<dyn std::error::Error + Send + Sync>>;

/// Runs `program` on every PE of this process, and returns their results in order.
///
/// Under `symheap run -n N`, `mpirun` or `srun`, this process is one PE of N, and `pes` is ignored.
/// Otherwise it starts a thread for each of `pes` PEs. Those threads are the whole job, unless
/// `SYMHEAP_NODES` is set or [`Builder::start`] was called.
///
/// An error or a panic on one PE ends the job, and this function returns it. If a thread or a
/// kernel is still running three seconds later, the cause is printed and the process exits.
pub fn run<R: Send>(
    pes: usize,
    program: impl Fn(&Context) -> ProgramResult<R> + Sync,
) -> Result<Vec<R>> {
    Builder::new().run(pes, program)
}

/// Options for starting a job.
#[derive(Default)]
#[must_use = "nothing starts before `run` or `init`"]
pub struct Builder {
    choice: Choice,
    start: Option<Start>,
}

impl Builder {
    /// Creates the default options, with which PE `i` of a node takes GPU `i % gpus`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `choose` to pick each PE's GPU: a number below [`Placement::gpus`], or `None` for no
    /// GPU.
    pub fn choose_gpu<N: Into<Option<usize>>>(
        mut self,
        choose: impl Fn(Placement) -> N + 'static,
    ) -> Self {
        self.choice = Choice::By(Box::new(move |placement| choose(placement).into()));
        self
    }

    /// Makes this process's PEs use an existing `CUcontext`, and therefore that context's GPU.
    ///
    /// By default they use their GPU's primary context, which is the one that the CUDA runtime,
    /// PyTorch and cudarc use.
    ///
    /// # Safety
    /// `context` is a valid `CUcontext` that outlives the job's [`Context`]s and everything made
    /// from them.
    pub unsafe fn adopt_cuda_context(mut self, context: *mut c_void) -> Self {
        self.choice = Choice::Context(context as usize);
        self
    }

    /// Makes this process join the others by the method `start`, whichever launcher started it.
    pub fn start(mut self, start: Start) -> Self {
        self.start = Some(start);
        self
    }

    /// Like [`Context::init`], with these options.
    pub fn init(self) -> Result<Context> {
        signals::honour_sent_faults();
        let (rendezvous, mpi) = self.start.map(Start::open).transpose()?.unzip();
        // On an early return MPI must not be finalised, which would wait for the other processes.
        let mpi = ManuallyDrop::new(mpi.flatten());
        let mut context = Context::new(Pe::start(self.choice, None, rendezvous.as_ref())?);
        context.mpi = ManuallyDrop::into_inner(mpi);
        Ok(context)
    }

    /// Like [`run`], with these options.
    pub fn run<R: Send>(
        self,
        pes: usize,
        program: impl Fn(&Context) -> ProgramResult<R> + Sync,
    ) -> Result<Vec<R>> {
        signals::honour_sent_faults();
        let (rendezvous, mpi) = self.start.map(Start::open).transpose()?.unzip();
        // After a failure MPI must not be finalised, which would wait for the other processes.
        let mpi = ManuallyDrop::new(mpi);
        let processes = Process::start(self.choice, pes, rendezvous.as_ref())?;
        // The PEs stay alive until all threads are done, since peers use a PE's memory after it
        // leaves.
        let joined = Mutex::new(Vec::new());
        let results = threads::run(&processes, |process, me| {
            let (pe, job) = (Pe::join(Arc::clone(process), me, None)?, &process.membership.job);
            lock(&joined).push(Arc::clone(&pe));
            let context = Context::new(pe);
            let result = match panic::catch(|| program(&context)) {
                Ok(result) => result.map_err(|error| Error::from_program(error).on(me)),
                Err(panic) => Err(job.abort(panic.failure(me))),
            };
            let result = result.inspect_err(|error| drop(job.abort_for(error)));
            let left = context.leave();
            result.and_then(|value| left.map(|()| value))
        });
        let Err(failure) = processes.iter().try_for_each(|process| process.membership.job.check())
        else {
            drop(ManuallyDrop::into_inner(mpi));
            return results.into_iter().collect();
        };
        // Prefer the original error, if this process has it, to the `Aborted` errors that it
        // caused.
        let began_it =
            |error: &Error| error.kind() != ErrorKind::Aborted && error.pe() == failure.pe();
        Err(results.into_iter().filter_map(Result::err).find(began_it).unwrap_or(failure))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
