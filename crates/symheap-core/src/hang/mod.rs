//! Detecting and explaining hangs.
//!
//! A thread that has waited for 50 ms publishes a record in the job's
//! [`WaitTable`](crate::job::WaitTable), and a waiting kernel writes a record to host memory. Each
//! process has a watchdog thread that reads them, and warns of a long wait or proves a deadlock. In
//! a multi-node job the bootstrap root decides instead, from snapshots that the node agents send
//! it.

mod deadlock;
mod detector;
mod kernel_waits;
mod last_thread;
mod report;
mod stall;
mod thread_scan;
mod watchdog;

pub(crate) use deadlock::Snapshot;
pub(crate) use detector::{DeadlockDetector, Diagnosis, SUSPICIOUS, WaitClock};
pub use report::name_all;
pub use report::{Activity, activities, longest_stream_wait, time_out};
pub(crate) use report::{Group, groups, name_pes, name_team, render};
pub(crate) use thread_scan::{Role, is_library_thread, spawn};
pub(crate) use watchdog::{GpuProbe, Watchdog};
