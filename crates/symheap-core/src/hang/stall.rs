//! Finding a CUDA context that starts no new work until a waiting kernel ends.
//!
//! The driver loads a kernel at its first launch, and first waits for all the context's streams. If
//! one of those waits for what that launch would send, the job hangs, and no call of ours is to blame.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use super::{Role, SECOND, kernel_waits, now, spawn};
use crate::Result;
use crate::gpu::Queue;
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
    queue: Weak<dyn Queue>,
    /// When the probe that is under way began, and its thread.
    running: Option<(u64, JoinHandle<Result<()>>)>,
    has_warned: bool,
}

impl StallProbe {
    pub fn new(pe: usize, queue: &Arc<dyn Queue>) -> Self {
        Self { pe, queue: Arc::downgrade(queue), running: None, has_warned: false }
    }

    /// Says, once in a job, that the context has stalled.
    pub fn finds_stall(&mut self, job: &Job) -> bool {
        self.running.take_if(|(_, thread)| thread.is_finished());
        if self.has_warned
            || kernel_waits::activities(job, self.pe).all(|wait| wait.waited < SUSPICIOUS)
        {
            return false;
        }
        match (&self.running, self.queue.upgrade()) {
            (Some((began, _)), _) => self.has_warned = now() - began > CERTAIN,
            (None, Some(queue)) => {
                // Any of the driver's calls may block, so they have a thread of their own.
                let probe = move || match !queue.is_capturing()? && queue.is_idle()? {
                    true => wait_for_event(&*queue),
                    false => Ok(()),
                };
                let thread = spawn("symheap probe", Role::Helper, probe);
                self.running = thread.ok().map(|thread| (now(), thread));
            }
            (None, None) => {}
        }
        self.has_warned
    }
}

/// Records an event in `queue`, and sleeps until it has passed.
fn wait_for_event(queue: &dyn Queue) -> Result<()> {
    let event = queue.record_event()?;
    while event.since(&*event)?.is_none() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(())
}
