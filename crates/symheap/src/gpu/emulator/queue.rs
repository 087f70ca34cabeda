//! An emulated stream.

use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use super::grid::{Grid, Scheduler};
use crate::gpu::{Mark, Queue, host_copy, host_zero, own};
use crate::job::Job;
use crate::{Error, Result, lock};

enum Work {
    Run(Box<Grid>),
    Mark(Arc<OnceLock<Instant>>),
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
                    Work::Mark(moment) => drop(moment.set(Instant::now())),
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
        unsafe { host_copy(dst, src, bytes) };
        Ok(())
    }

    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { host_zero(dst, bytes) };
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        let moment = Arc::default();
        self.submit(Work::Mark(Arc::clone(&moment)));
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
