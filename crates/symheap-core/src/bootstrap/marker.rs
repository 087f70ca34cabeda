//! Finding our launcher from a process whose environment was cleared, as by `env -i`.
//!
//! Each PE inherits an empty memory file whose name repeats the launcher's variables.

use std::fs;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::fs::MemfdFlags;
use rustix::io::{Errno, FdFlags};

use crate::job::Job;

const PREFIX: &str = "pe-of-symheap:";

/// The marker of `pe`, for the launcher at the socket `server`. The next child process inherits it.
pub fn create(server: &str, pe: usize) -> Result<OwnedFd, Errno> {
    rustix::fs::memfd_create(format!("{PREFIX}{pe}:{server}"), MemfdFlags::empty())
}

/// The descriptors and names of the memory files that `process` has open.
fn memory_files(process: u32) -> Vec<(RawFd, String)> {
    let describe = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        let name = target.to_str()?.strip_prefix("/memfd:")?.trim_end_matches(" (deleted)");
        Some((entry.file_name().to_str()?.parse().ok()?, name.into()))
    };
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    entries.filter_map(describe).collect()
}

fn parent(process: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit(") ").next()?.split(' ').nth(1)?.parse().ok()
}

/// Returns the launcher's socket and this process's PE. The marker may belong to an ancestor, since
/// Python's `subprocess` closes descriptors. The search stops at a PE or a launcher, whose own
/// helper processes are not PEs.
pub fn find() -> Option<(String, usize)> {
    let ancestors = std::iter::successors(Some(std::process::id()), |&process| parent(process));
    let files = ancestors
        .map(memory_files)
        .take_while(|files| files.iter().all(|(_, name)| name != Job::FILE_NAME));
    files.flatten().find_map(|(_, name)| {
        let (pe, server) = name.strip_prefix(PREFIX)?.split_once(':')?;
        Some((server.into(), pe.parse().ok()?))
    })
}

/// Keeps this process's marker from being inherited by the programs that it starts.
pub fn withhold() {
    for (descriptor, name) in memory_files(std::process::id()) {
        if name.starts_with(PREFIX) {
            // SAFETY: the descriptor was open just now, and nothing in the process owns it to close it.
            let marker = unsafe { BorrowedFd::borrow_raw(descriptor) };
            let _ = rustix::io::fcntl_setfd(marker, FdFlags::CLOEXEC);
        }
    }
}
