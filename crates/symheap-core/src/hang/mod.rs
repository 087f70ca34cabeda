//! Explaining a hang.
//!
//! A thread whose wait is not short puts up a card on the job's [`WaitTable`], and a kernel writes a
//! note. A thread of each process reads them, and warns of a long wait or proves a deadlock. In a
//! job on several machines the hub does that, from what their delegates read.

mod deadlock;
mod detector;
mod kernel_waits;
mod last_thread;
pub(crate) mod report;
mod stall;
mod thread_scan;
mod watchdog;

pub use deadlock::Snapshot;
pub use detector::{Awake, DeadlockDetector, Diagnosis, SUSPICIOUS};
pub use report::{Group, activities, groups, name_all, name_pes, name_team, render, whereabouts};
pub use thread_scan::{Role, is_library_thread, spawn};
pub use watchdog::Watchdog;

/// Nanoseconds on a clock that all processes of the machine share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

pub(crate) const SECOND: u64 = 1_000_000_000;

/// The calling thread's id.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}
