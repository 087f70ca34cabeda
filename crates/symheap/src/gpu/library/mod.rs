//! Launching the library's own kernel. Its PTX is committed, so that building symheap needs no
//! compiler for GPUs. `cargo xtask ptx` writes it.

mod kernel;

use std::sync::LazyLock;

use symheap_device::abi::{Image, Task};

use super::{GpuSide, Queue};
use crate::kernel::start;
use crate::{Launch, Result};

pub fn image() -> &'static Image {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| Image {
        compiled: Ok([include_bytes!("kernel.ptx"), b""]),
        ..*kernel::serve().image()
    });
    &IMAGE
}

impl GpuSide {
    /// Queues `task`.
    ///
    /// # Safety
    /// As for [`Task::run`], until it has run.
    pub(crate) unsafe fn run(&self, queue: &dyn Queue, task: Task) -> Result<()> {
        let gpu = self.backend.info();
        let (most, threads) =
            if gpu.is_emulated() { (2, 32) } else { (8 * gpu.multiprocessors, 256) };
        let grid = |work: usize| Launch::new(work.div_ceil(threads).clamp(1, most), threads);
        let launch = match task {
            Task::Atomic { .. } | Task::Wait { .. } => Launch::new(1, 1),
            Task::Meet { .. } => Launch::new(1, 32),
            Task::Fold { bytes, .. } => grid(bytes / 16),
            Task::Copy { bytes, count: 1, .. } | Task::Collect { room: bytes, .. } => {
                grid(bytes / 64)
            }
            Task::Copy { count, .. } => grid(count),
        };
        // SAFETY: the kernel takes a task, and the caller's contract.
        unsafe { start(&*self.library, queue, &launch, self.handle_for(0, false), false, (task,)) }
    }
}
