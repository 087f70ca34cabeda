//! The thread that performs the atomics of a PE's kernels on host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use symheap_device::abi::{REQUESTS, Request};

use crate::Result;
use crate::job::turns::PROXY;
use crate::pe::Process;
use crate::watch::{Role, spawn};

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
        job.turns().into_iter().for_each(|turns| turns.invite(me, PROXY));
        let main = move || {
            if let Some(turns) = job.turns() {
                turns.sit(me, PROXY);
                turns.await_turn();
            }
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
        Ok(Self { stop, thread: Some(spawn(format!("PE {me} proxy"), Role::Helper, main)?) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
