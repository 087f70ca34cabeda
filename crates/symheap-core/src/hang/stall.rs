//! Detecting a CUDA context that starts no new work until a waiting kernel ends.
//!
//! With lazy loading, the driver loads a kernel at its first launch, and first waits for all of the
//! context's streams. If one of those waits for something that this launch would send, the job
//! hangs outside any symheap call.

use std::sync::Weak;
use std::thread::JoinHandle;

use super::{GpuProbe, Role, activities, kernel_waits, spawn};
use crate::Result;
use crate::base::system::{SECOND, now};
use crate::job::{Job, State};

/// How long a wait on the GPU lasts before the context is probed.
const SUSPICIOUS: u64 = SECOND;
/// A probe that takes this long has stalled. An event in an idle stream takes microseconds, or
/// milliseconds under time slicing.
const CERTAIN: u64 = 2 * SECOND;

pub const HEADLINE: &str = "its GPU starts no new work while a kernel or a stream waits there. \
    CUDA's lazy loading of a kernel does that, and so do cudaFree and copies to pageable \
    memory. Run each kernel once before the wait, or set CUDA_MODULE_LOADING=EAGER. \
    Synchronise the stream before cudaFree or such a copy";

/// Probes one PE's context.
pub struct StallProbe {
    pub pe: usize,
    pub gpu: Weak<dyn GpuProbe>,
    /// The start time and the thread of the probe that is running.
    running: Option<(u64, JoinHandle<Result<()>>)>,
    has_warned: bool,
}

impl StallProbe {
    pub fn new(pe: usize, gpu: Weak<dyn GpuProbe>) -> Self {
        Self { pe, gpu, running: None, has_warned: false }
    }

    /// Returns true, at most once in a job, if the context has stalled and no PE is likely to end
    /// the wait.
    pub fn finds_stall(&mut self, job: &Job) -> bool {
        self.running.take_if(|(_, thread)| thread.is_finished());
        if self.has_warned
            || kernel_waits::activities(job, self.pe).all(|wait| wait.waited < SUSPICIOUS)
        {
            return false;
        }
        match (&self.running, self.gpu.upgrade()) {
            (Some((began, _)), _) => self.has_warned = now() - began > CERTAIN && all_wait(job),
            (None, Some(gpu)) => {
                // Any driver call may block, so the probe has its own thread.
                let thread = spawn("symheap probe", Role::Helper, move || gpu.run_empty_work());
                self.running = thread.ok().map(|thread| (now(), thread));
            }
            (None, None) => {}
        }
        self.has_warned
    }
}

/// Whether every PE of this node is in a long wait. A copy to pageable memory also blocks the probe,
/// and is harmless while it only waits for a slow PE.
fn all_wait(job: &Job) -> bool {
    let mut joined = job.local_pes().iter().filter(|&&pe| job.state(pe) == State::Joined);
    joined.all(|&pe| activities(job, pe).iter().any(|wait| wait.waited >= SUSPICIOUS))
}
