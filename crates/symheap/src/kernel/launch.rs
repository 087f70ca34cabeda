//! The shape and the options of a launch.

use symheap_core::gpu::LaunchConfig;
use symheap_device::Dim3;

use crate::Stream;

/// The shape and the options of a launch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Launch<'a> {
    pub(crate) config: LaunchConfig,
    pub(crate) stream: Option<&'a Stream>,
}

/// A hint for one launch. The emulator, and a GPU that lacks the feature, ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LaunchAttribute {
    /// The lower the number, the sooner the kernel's blocks are scheduled. The default is 0.
    Priority(i32),
    /// Whether a cluster's blocks go to different multiprocessors, or wherever there is room.
    SpreadClusters(bool),
    /// Whether the kernel is in the remote memory synchronisation domain, so that other kernels'
    /// fences need not wait for its writes to peers.
    RemoteSyncDomain(bool),
}

impl<'a> Launch<'a> {
    /// Describes a launch of `grid` blocks of `block` threads on the default stream. Each shape is
    /// `n`, `(x, y)` or `(x, y, z)`.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self { config: LaunchConfig::new(grid, block), stream: None }
    }

    /// Groups the blocks in clusters of this shape. That needs sm_90.
    pub fn cluster(mut self, cluster: impl Into<Dim3>) -> Self {
        self.config.cluster = cluster.into();
        self
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(mut self, bytes: usize) -> Self {
        self.config.shared_bytes = bytes;
        self
    }

    /// Launches on `stream`.
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Sets a hint.
    pub fn attribute(mut self, attribute: LaunchAttribute) -> Self {
        match attribute {
            LaunchAttribute::Priority(priority) => self.config.priority = Some(priority),
            LaunchAttribute::SpreadClusters(on) => self.config.spread_clusters = Some(on),
            LaunchAttribute::RemoteSyncDomain(on) => self.config.remote_sync_domain = Some(on),
        }
        self
    }
}
