//! Finding a CUDA context that starts no new work until a waiting kernel ends.
//!
//! The driver loads a kernel at its first launch, and first waits for all the context's streams. If
//! one of those waits for what that launch would send, the job hangs, and no call of ours is to blame.

use std::sync::Weak;
use std::thread::JoinHandle;

use super::{GpuProbe, Role, kernel_waits, spawn};
use crate::Result;
use crate::base::system::{SECOND, now};
use crate::job::Job;

/// How long a wait on the GPU lasts before the context is probed.
const SUSPICIOUS: u64 = SECOND;
/// An event in an idle stream takes microseconds, or under time slicing milliseconds.
const CERTAIN: u64 = 2 * SECOND;

pub const HEADLINE: &str = "its GPU starts no new work while a kernel or a stream waits there. \
    CUDA's lazy loading of a kernel does that, and so do calls such as cudaFree. Run each kernel once \
    before the wait, or set CUDA_MODULE_LOADING=EAGER";

/// Probes one PE's context.
pub struct StallProbe {
    pub pe: usize,
    pub gpu: Weak<dyn GpuProbe>,
    /// When the probe that is under way began, and its thread.
    running: Option<(u64, JoinHandle<Result<()>>)>,
    has_warned: bool,
}

impl StallProbe {
    pub fn new(pe: usize, gpu: Weak<dyn GpuProbe>) -> Self {
        Self { pe, gpu, running: None, has_warned: false }
    }

    /// Says, once in a job, that the context has stalled.
    pub fn finds_stall(&mut self, job: &Job) -> bool {
        self.running.take_if(|(_, thread)| thread.is_finished());
        if self.has_warned
            || kernel_waits::activities(job, self.pe).all(|wait| wait.waited < SUSPICIOUS)
        {
            return false;
        }
        match (&self.running, self.gpu.upgrade()) {
            (Some((began, _)), _) => self.has_warned = now() - began > CERTAIN,
            (None, Some(gpu)) => {
                // Any of the driver's calls may block, so they have a thread of their own.
                let thread = spawn("symheap probe", Role::Helper, move || gpu.run_empty_work());
                self.running = thread.ok().map(|thread| (now(), thread));
            }
            (None, None) => {}
        }
        self.has_warned
    }
}
