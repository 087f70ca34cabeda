//! Waiting on the host for a PE's GPU.

use std::sync::Arc;
use std::time::Instant;

use super::timeline::Timeline;
use crate::bootstrap::{GRACE, abandon};
use crate::gpu::Queue;
use crate::hang::{Role, spawn};
use crate::job::{Needs, Wait};
use crate::pe::Pe;
use crate::{Error, ErrorKind, Result};

impl Pe {
    /// Waits for `queue`. Fails if the job has, since an emulated kernel that gave up looks finished.
    pub fn wait_for(&self, queue: &dyn Queue) -> Result<()> {
        self.ensure_not_capturing(queue)?;
        let idle = || queue.is_idle().map_err(|error| self.wait_failed(error));
        self.wait_on_gpu("a stream", || Ok(idle()?.then_some(())))?;
        self.job.check()?;
        self.gpu_if_open()
            .and_then(|gpu| gpu.timeline.as_ref())
            .into_iter()
            .for_each(Timeline::collect);
        Ok(())
    }

    /// Querying a capturing stream would invalidate its capture.
    fn ensure_not_capturing(&self, queue: &dyn Queue) -> Result<()> {
        match queue.is_capturing().map_err(|error| self.wait_failed(error))? {
            true => Err(crate::gpu::during_capture()),
            false => Ok(()),
        }
    }

    /// A driver error ends the job, unless the driver has only refused to wait during a capture.
    fn wait_failed(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Invalid => error,
            _ => self.job.abort_for(&error.on(self.me)),
        }
    }

    /// Polls `ready`, which waits for something on this PE's GPU. Hang reports call it `what`.
    pub fn wait_on_gpu<T>(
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
        // The driver's wait cannot be interrupted, so another thread makes it.
        let backend = Arc::clone(&gpu.backend);
        let waiter = spawn("symheap waiter", Role::Helper, move || backend.finish_all())?;
        self.wait_on_gpu("its GPU", || Ok(waiter.is_finished().then_some(())))?;
        let finished = waiter.join().expect("the driver's calls do not panic");
        finished.map_err(|error| self.wait_failed(error)).and(self.job.check())?;
        self.complete_proxied()
    }

    fn queues(&self) -> Vec<Arc<dyn Queue>> {
        self.gpu_if_open().map_or_else(Vec::new, |gpu| gpu.streams.all())
    }

    /// In a multi-node job, completes the transfers that this PE's kernels and streams have started.
    pub fn complete_proxied(&self) -> Result<()> {
        let Some(net) = self.net.as_ref().filter(|_| self.gpu_if_open().is_some()) else {
            return Ok(());
        };
        self.await_proxy().and_then(|()| net.quiet(self.me))
    }

    /// Waits for all of this PE's streams, and completes their transfers.
    pub fn synchronize(&self) -> Result<()> {
        let queues = self.queues();
        // Querying any stream invalidates a capture on another. `wait_for` checks the first.
        queues.iter().skip(1).try_for_each(|queue| self.ensure_not_capturing(&**queue))?;
        queues.iter().try_for_each(|queue| self.wait_for(&**queue))?;
        self.complete_proxied()
    }

    /// Waits for the kernels of a failed job to end. If one does not, this ends the process:
    /// nothing else stops the kernel, and freeing any memory would wait for it.
    pub fn drain(&self) {
        // Reading the failure is what lets the kernels trap.
        self.job.failure();
        let (began, mut backoff) = (Instant::now(), self.job.backoff());
        while self.queues().iter().any(|queue| matches!(queue.is_idle(), Ok(false))) {
            if began.elapsed() > GRACE {
                abandon(&self.job);
            }
            backoff.pause();
        }
    }
}
