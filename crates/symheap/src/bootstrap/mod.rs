//! How the PEs of a job find each other.

pub mod local;
pub mod rendezvous;
pub mod threads;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rendezvous::Rendezvous;

use crate::job::{Job, Reporter};
use crate::watch::Watcher;

/// How long a failed job's PEs get to leave by themselves.
pub const GRACE: Duration = Duration::from_secs(3);

/// This process's part in a job.
pub struct Membership {
    pub job: Arc<Job>,
    /// The PEs that are in this process.
    pub pes: Range<usize>,
    /// The way to the other processes, if the job may have any.
    pub link: Option<local::Link>,
    /// Where those met, if our launcher did not start them.
    pub rendezvous: Option<Rendezvous>,
    /// Started with the first PE.
    pub watcher: OnceLock<Watcher>,
}

impl Membership {
    /// The job that meets at `rendezvous`. With none it is the one that this process was started
    /// in or has last been in, or else a new one of `pes` PEs, all here.
    pub fn new(pes: usize, rendezvous: Option<&Rendezvous>) -> crate::Result<Arc<Self>> {
        /// A process stays in its job, so that it can join again.
        static JOINED: Mutex<Option<Arc<Membership>>> = Mutex::new(None);
        let mut joined = crate::lock(&JOINED);
        let found = match (rendezvous, &*joined) {
            (None, Some(_)) => None,
            (Some(_), Some(known)) if known.rendezvous.as_ref() == rendezvous => None,
            (Some(rendezvous), _) => Some(rendezvous.join()?),
            (None, None) => match local::join()? {
                None => Rendezvous::of_launcher()?.map(|found| found.join()).transpose()?,
                launched => launched,
            },
        };
        if let Some(found) = found {
            let reporter = if found.has_launcher() { Reporter::Launcher } else { Reporter::AnyPe };
            found.job.reporter.get_or_init(|| reporter);
            *joined = Some(Arc::new(found));
        }
        joined.clone().map_or_else(
            || {
                let job = Arc::new(Job::create(pes)?);
                Ok(Arc::new(Self {
                    job,
                    pes: 0..pes,
                    link: None,
                    rendezvous: None,
                    watcher: OnceLock::new(),
                }))
            },
            Ok,
        )
    }

    /// Whether our launcher started this process, and so reports how the job ends.
    pub fn has_launcher(&self) -> bool {
        self.link.is_some() && self.rendezvous.is_none()
    }
}

/// On a thread of its own, since the program may hold a stream's lock.
fn flush_c_streams() {
    // SAFETY: flushes all of C's streams, each under its lock.
    std::thread::spawn(|| unsafe { libc::fflush(std::ptr::null_mut()) });
}

/// Ends this process for a failed job, without running exit handlers, which may wait for a GPU.
pub fn abandon(job: &Job) -> ! {
    job.announce_failure();
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(job.failure().map_or(1, |failure| failure.status)) }
}
