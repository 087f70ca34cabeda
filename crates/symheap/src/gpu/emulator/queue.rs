//! An emulated stream.

use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use super::grid::{Grid, Scheduler};
use crate::gpu::{Mark, Queue, own};
use crate::heap::discard;
use crate::job::Job;
use crate::ops::{host_copy, host_zero};
use crate::{Error, Result, lock};

enum Work {
    Run(Box<Grid>),
    Call(Box<dyn FnOnce() + Send>),
}

/// Its thread ends when the worker is dropped and its work is done.
pub struct Worker {
    work: mpsc::Sender<Work>,
    pending: Arc<(Mutex<usize>, Condvar)>,
}

impl Worker {
    pub fn start(job: Arc<Job>, pe: usize, seed: u64) -> Result<Self> {
        let (work, queued) = mpsc::channel();
        let worker = Self { work, pending: Arc::default() };
        let pending = Arc::clone(&worker.pending);
        let main = move || {
            let mut scheduler = Scheduler::new(job, pe, seed);
            for work in queued {
                match work {
                    Work::Run(grid) => scheduler.run(*grid),
                    Work::Call(call) => call(),
                }
                let mut left = lock(&pending.0);
                *left -= 1;
                if *left == 0 {
                    pending.1.notify_all();
                }
            }
        };
        let thread = std::thread::Builder::new().name(format!("PE {pe} stream"));
        thread.spawn(main).map_err(Error::system("start an emulated stream"))?;
        Ok(worker)
    }

    pub fn launch(&self, grid: Grid) {
        self.submit(Work::Run(Box::new(grid)));
    }

    /// Makes the call after all earlier work.
    fn call(&self, call: impl FnOnce() + Send + 'static) {
        if *lock(&self.pending.0) == 0 { call() } else { self.submit(Work::Call(Box::new(call))) }
    }

    fn submit(&self, work: Work) {
        *lock(&self.pending.0) += 1;
        self.work.send(work).expect("the stream's thread outlives its sender");
    }
}

impl Queue for Worker {
    /// Sleeps briefly if the answer would be no, which leaves the cores to the kernels.
    fn is_idle(&self) -> Result<bool> {
        let waited = self.pending.1.wait_timeout_while(
            lock(&self.pending.0),
            Duration::from_millis(5),
            |left| *left > 0,
        );
        Ok(*waited.unwrap_or_else(PoisonError::into_inner).0 == 0)
    }

    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        self.call(move || unsafe { host_copy(dst, src, bytes) });
        Ok(())
    }

    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // Discarding whole pages keeps them from taking memory.
        let (page, end) = (rustix::param::page_size(), dst + bytes);
        let first = dst.next_multiple_of(page).min(end);
        let last = (end / page * page).max(first);
        // SAFETY: the caller's contract; a queue zeroes device memory only, which is the job's file.
        self.call(move || unsafe {
            host_zero(dst, first - dst);
            discard(first..last);
            host_zero(last, end - last);
        });
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        drop(self.pending.1.wait_while(lock(&self.pending.0), |left| *left > 0));
        Ok(())
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        let moment = Arc::<OnceLock<_>>::default();
        let marked = Arc::clone(&moment);
        self.call(move || _ = marked.set(Instant::now()));
        Ok(Box::new(moment))
    }

    fn raw(&self) -> Option<*mut c_void> {
        None
    }
}

impl Mark for Arc<OnceLock<Instant>> {
    fn since(&self, earlier: &dyn Mark) -> Result<Option<Duration>> {
        Ok(self.get().zip(own::<Self>(earlier).get()).map(|(later, earlier)| *later - *earlier))
    }
}
