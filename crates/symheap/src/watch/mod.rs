//! Explaining a hang.
//!
//! A thread whose wait is not short puts up a card on the job's [`Board`], and a kernel writes a
//! note. A thread of each process reads them, and warns of a long wait or proves a deadlock. In a
//! job on several machines the hub does that, from what their delegates read.

mod board;
pub mod caller;
mod census;
mod judge;
mod last_thread;
mod notes;
mod report;
mod stall;
mod verdict;
mod vigil;
mod watcher;

pub use board::{Board, Desk, Needs};
pub use caller::Caller;
pub use census::{Role, is_library_thread, spawn};
pub use judge::{Awake, Judge, SUSPICIOUS, Verdict};
pub use report::{Group, activities, groups, name_all, name_pes, name_team, render, whereabouts};
pub use verdict::Snapshot;
pub use vigil::{Vigil, Wait};
pub use watcher::Watcher;

/// Nanoseconds on a clock that all processes of the machine share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

const SECOND: u64 = 1_000_000_000;

/// The calling thread's id.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}
