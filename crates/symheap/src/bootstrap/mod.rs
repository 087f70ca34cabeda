//! How the PEs of a job find each other.

pub mod local;
pub mod threads;

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::job::Job;

/// How long a failed job's PEs get to leave by themselves.
pub const GRACE: Duration = Duration::from_secs(3);

/// This process's part in a job.
pub struct Membership {
    pub job: Arc<Job>,
    /// The PEs that are in this process.
    pub pes: Range<usize>,
    /// The way to the other processes, if a launcher started this one.
    pub link: Option<local::Link>,
}

impl Membership {
    /// The job that a launcher started this process in, or else a new one of `pes` PEs, all here.
    pub fn new(pes: usize) -> crate::Result<Arc<Self>> {
        /// A process stays in its launcher's job, so that it can join again.
        static LAUNCHED: Mutex<Option<Arc<Membership>>> = Mutex::new(None);
        let mut launched = crate::lock(&LAUNCHED);
        if launched.is_none() {
            *launched = local::join()?.map(Arc::new);
        }
        launched.clone().map_or_else(
            || Ok(Arc::new(Self { job: Arc::new(Job::create(pes)?), pes: 0..pes, link: None })),
            Ok,
        )
    }
}

/// Ends this process for a failed job, without running exit handlers, which may wait for a GPU.
pub fn abandon(job: &Job) -> ! {
    // Never unlocked, so that only one thread prints.
    std::mem::forget(std::io::stderr().lock());
    let failure = job.failure();
    if let Some(failure) = failure.as_ref().filter(|failure| !failure.on_purpose) {
        let _ = writeln!(std::io::stderr(), "symheap: {}", failure.error());
    }
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(failure.map_or(1, |failure| failure.status)) }
}
