//! Explaining a hang.
//!
//! A thread whose wait is not short puts up a card on the job's [`WaitTable`], and a kernel writes a
//! note. A thread of each process reads them, and warns of a long wait or proves a deadlock. In a
//! job on several machines the hub does that, from what their delegates read.

mod deadlock;
mod detector;
mod kernel_waits;
mod last_thread;
mod report;
mod stall;
mod thread_scan;
mod watchdog;

pub use deadlock::Snapshot;
pub use detector::{Awake, DeadlockDetector, Diagnosis, SUSPICIOUS};
pub use report::{Group, activities, groups, name_all, name_pes, name_team, render};
pub use thread_scan::{Role, is_library_thread, spawn};
pub use watchdog::{GpuProbe, Watchdog};
