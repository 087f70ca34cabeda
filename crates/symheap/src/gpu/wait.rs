//! Waiting on the host for a PE's GPU.

use std::sync::Arc;
use std::time::Instant;

use super::Queue;
use super::timeline::Timeline;
use crate::Result;
use crate::bootstrap::{GRACE, abandon};
use crate::pe::Pe;
use crate::watch::{Needs, Role, Wait, spawn};

impl Pe {
    /// Waits for `queue`. Fails if the job has, since a kernel that gave up looks finished.
    pub fn wait_for(&self, queue: &dyn Queue) -> Result<()> {
        let idle = || queue.is_idle().map_err(|error| self.job.abort_for(&error.on(self.me)));
        self.wait_on_gpu("a stream", || Ok(idle()?.then_some(())))?;
        self.job.check()?;
        self.gpu_if_open()
            .and_then(|gpu| gpu.timeline.as_ref())
            .into_iter()
            .for_each(Timeline::collect);
        Ok(())
    }

    /// Polls for `what` of this PE's GPU.
    pub(crate) fn wait_on_gpu<T>(
        &self,
        what: &str,
        ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.job.wait(self.me, ready, || Ok(Wait::new(Needs::Anyone, format!("waits for {what}"))))
    }

    /// Waits for all work on this PE's GPU, whoever launched it.
    pub fn wait_for_gpu(&self) -> Result<()> {
        let Some(gpu) = self.gpu_if_open().filter(|gpu| !gpu.backend.info().is_emulated()) else {
            return self.job.check();
        };
        // The driver's wait has no way out, so another thread makes it.
        let backend = Arc::clone(&gpu.backend);
        let waiter = spawn("symheap waiter", Role::Helper, move || backend.finish_all())?;
        self.wait_on_gpu("its GPU", || Ok(waiter.is_finished().then_some(())))?;
        let finished = waiter.join().expect("the driver's calls do not panic");
        finished.map_err(|error| self.job.abort_for(&error.on(self.me))).and(self.job.check())
    }

    fn queues(&self) -> Vec<Arc<dyn Queue>> {
        self.gpu_if_open().map_or_else(Vec::new, |gpu| gpu.streams.all())
    }

    /// Waits for all of this PE's streams.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.queues().iter().try_for_each(|queue| self.wait_for(&**queue))
    }

    /// Waits for the kernels of a failed job to leave. Only the end of the process stops one that
    /// does not, and freeing anything would wait for it.
    pub fn drain(&self) {
        let (began, mut backoff) = (Instant::now(), self.job.backoff());
        while self.queues().iter().any(|queue| matches!(queue.is_idle(), Ok(false))) {
            if began.elapsed() > GRACE {
                abandon(&self.job);
            }
            backoff.pause();
        }
    }
}
