//! Heap memory in the job's file: the host space, and the emulator's device space.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{Advice, madvise};

use super::Backing;
use crate::Result;
use crate::error::{Bytes, ensure};
use crate::job::Mapping;

/// The whole window is mapped from the start, and the file gets its pages as they are touched.
pub struct FileBacking {
    slot: usize,
    end: AtomicUsize,
    registered: bool,
    _window: Arc<Mapping>,
}

impl FileBacking {
    /// For the slot at the address `slot` of `window`. What lies below `start` is not counted,
    /// since it is mostly never touched.
    pub fn new(window: Arc<Mapping>, slot: usize, start: usize, registered: bool) -> Self {
        Self { slot, end: start.into(), registered, _window: window }
    }
}

impl Backing for FileBacking {
    fn end(&self) -> usize {
        self.end.load(Ordering::Relaxed)
    }

    fn is_registered(&self) -> bool {
        self.registered
    }

    /// Touching more than the machine has would get a PE killed, so this refuses beforehand.
    fn acquire(&self, end: usize, sharers: usize) -> Result<()> {
        let wanted = end.saturating_sub(self.end()) as u128 * sharers as u128;
        if let Some(free) = (wanted > 0).then(available_memory).flatten() {
            let (wanted, free) = (Bytes(wanted), Bytes(free));
            ensure!(
                wanted.0 <= free.0,
                OutOfMemory,
                "{sharers} PEs need {wanted} of host memory, and {free} is free"
            );
        }
        self.end.fetch_max(end, Ordering::Relaxed);
        Ok(())
    }

    fn shrink(&self, used: usize) {
        let end = self.end.fetch_min(used, Ordering::Relaxed);
        // SAFETY: no block lies above `used`.
        unsafe { discard(self.slot + used..self.slot + end) };
    }
}

/// Gives back the pages of a range of the job's file, which then reads as zeros.
///
/// # Safety
/// It is whole pages of a window, and nothing uses them.
pub unsafe fn discard(range: Range<usize>) {
    // SAFETY: the caller's contract.
    let _ = unsafe { madvise(range.start as _, range.len(), Advice::LinuxRemove) };
}

/// What the machine, and this process's control groups, can still give.
fn available_memory() -> Option<u128> {
    let field = |text: &str, name: &str| -> Option<u128> {
        text.lines()
            .find_map(|line| line.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let machine = field(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let left_in_groups = std::path::Path::new(group).ancestors().filter_map(|group| {
        let read = |file, name| {
            field(
                &fs::read_to_string(format!("/sys/fs/cgroup{}/{file}", group.display())).ok()?,
                name,
            )
        };
        // The page cache gives way.
        Some(
            read("memory.max", "")?
                .saturating_sub(read("memory.stat", "anon ")? + read("memory.stat", "shmem ")?),
        )
    });
    left_in_groups.chain([machine]).min()
}
