//! The thread that performs the atomics of a PE's kernels on host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use symheap_device::abi::{REQUESTS, Request};

use crate::pe::Process;
use crate::{Error, Result};

/// Its thread ends when it is dropped.
pub struct Proxy {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Serves the requests at `requests`, in the process's host window.
    pub fn start(process: &Process, requests: usize, me: usize) -> Result<Self> {
        let (job, window) = (Arc::clone(&process.membership.job), Arc::clone(&process.host_window));
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let main = move || {
            let (_window, mut backoff) = (window, job.backoff());
            while !stopped.load(Ordering::Relaxed) {
                // SAFETY: we keep the window, and a PE has one proxy.
                let serve =
                    |i: &usize| unsafe { Request::serve(requests + i * size_of::<Request>()) };
                if (0..REQUESTS).filter(serve).count() > 0 {
                    backoff = job.backoff();
                }
                backoff.pause();
            }
        };
        let thread = thread::Builder::new().name(format!("PE {me} proxy")).spawn(main);
        Ok(Self { stop, thread: Some(thread.map_err(Error::system("start a thread"))?) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
