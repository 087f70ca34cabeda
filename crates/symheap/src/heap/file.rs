//! Heap memory in the job's file: the host space, and the emulator's device space.

use std::fs;
use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{Advice, madvise};

use super::Backing;
use crate::Result;
use crate::error::{Bytes, ensure};
use crate::gpu::{Backend, Pinned};
use crate::job::{Job, Mapping};

/// The whole window is mapped from the start, and the file gets its pages as they are touched.
pub struct FileBacking {
    /// The offset of each chunk's registrations. They must end before the window does.
    pinned: Vec<(usize, Pinned)>,
    /// The GPU whose kernels are to reach the memory, and the slots to register with it.
    gpu: Option<(Arc<dyn Backend>, Range<usize>)>,
    job: Arc<Job>,
    window: Arc<Mapping>,
    pe: usize,
}

impl FileBacking {
    pub fn new(
        job: Arc<Job>,
        window: Arc<Mapping>,
        pe: usize,
        gpu: Option<(Arc<dyn Backend>, Range<usize>)>,
    ) -> Self {
        Self { pinned: Vec::new(), gpu, job, window, pe }
    }

    fn addresses(&self, pe: usize, range: &Range<usize>) -> Range<usize> {
        let slot = self.window.start() + (pe << self.job.slot_shift());
        slot + range.start..slot + range.end
    }
}

impl Backing for FileBacking {
    /// Touching more than the machine has would get a PE killed, so this refuses beforehand.
    /// Control blocks are mostly never touched.
    fn acquire(&mut self, range: Range<usize>) -> Result<()> {
        let Some(free) = (range.start > 0).then(available_memory).flatten() else { return Ok(()) };
        let (pes, wanted) = (self.job.pes(), range.len() as u128 * self.job.pes() as u128);
        ensure!(
            wanted <= free,
            OutOfMemory,
            "{pes} PEs need {} of host memory, and {} is free",
            Bytes(wanted),
            Bytes(free)
        );
        Ok(())
    }

    fn connect(&mut self, range: Range<usize>) -> Result<()> {
        // Kernels have no business in the host's control block.
        let Some((gpu, slots)) = self.gpu.clone().filter(|_| range.start > 0) else {
            return Ok(());
        };
        for pe in slots {
            self.pinned.push((range.start, gpu.pin(self.addresses(pe, &range))?));
        }
        Ok(())
    }

    fn release(&mut self, range: Range<usize>) {
        self.pinned.retain(|(offset, _)| *offset != range.start);
        let own = self.addresses(self.pe, &range);
        // SAFETY: no block lies in the range, so nothing uses it.
        let _ = unsafe { madvise(own.start as _, own.len(), Advice::LinuxRemove) };
    }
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
