//! An emulated GPU that belongs to no PE, for a [software driver](crate::gpu::cuda::software).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use symheap_device::abi::emulated::{Access, REPORTS_ACCESSES};

use super::Emulator;
use crate::Result;
use crate::gpu::Backend;
use crate::job::{Job, NodeMap};

/// Is told of each access that a kernel makes: before a write, and after a read.
pub type Watcher = Arc<dyn Fn(Access) + Send + Sync>;

/// An emulated GPU that, like a real one, knows nothing of the job whose kernels it runs.
pub struct Detached {
    /// Its queues and kernels work on any memory of this process.
    pub backend: Arc<dyn Backend>,
    /// A job of its own, which fails when one of its kernels traps or panics.
    pub job: Arc<Job>,
}

pub fn open(watcher: Watcher) -> Result<Detached> {
    REPORTS_ACCESSES.store(true, Ordering::Relaxed);
    // With no core of its own, a kernel that waits yields at once.
    let alone = NodeMap { node_of: vec![0], node: 0, pes_sharing_cores: 1, first_host_rank: 0 };
    let job = Arc::new(Job::of(&alone, 0)?);
    job.size_segments()?;
    let emulator = Emulator { watcher: Some(watcher), ..Emulator::new(Arc::clone(&job), 0, 0) };
    Ok(Detached { backend: Arc::new(emulator), job })
}
