//! The shape and the options of a launch.

use symheap_device::Dim3;

use crate::error::ensure;
use crate::{Gpu, Result, Stream};

/// The shape and the options of a launch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Launch<'a> {
    pub(crate) grid: Dim3,
    pub(crate) block: Dim3,
    pub(crate) cluster: Dim3,
    pub(crate) shared_bytes: usize,
    pub(crate) stream: Option<&'a Stream>,
    pub(crate) priority: Option<i32>,
    pub(crate) spread_clusters: Option<bool>,
    pub(crate) remote_sync_domain: Option<bool>,
    /// Whether it may start before the stream's last kernel has ended, which it then waits for.
    pub(crate) starts_early: bool,
}

/// A hint for one launch. A GPU that lacks the feature, and the emulator, pass over it.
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

/// A setting of a loaded kernel. Its limit of dynamic shared memory is raised without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FunctionAttribute {
    /// The percentage of the L1 cache that it would rather have as shared memory.
    SharedMemoryCarveout(u8),
    /// Whether clusters may have more than 8 blocks, which not every GPU can run.
    NonPortableClusterSize(bool),
}

/// What a loaded kernel uses. On the emulator only `max_threads` is known, and the rest are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// Most threads in a block, by its `max_threads` and by its registers.
    pub max_threads: usize,
    /// Registers of each thread.
    pub registers: usize,
    /// Stack and spilled registers of each thread.
    pub local_bytes: usize,
    /// Static shared memory of each block.
    pub shared_bytes: usize,
}

impl<'a> Launch<'a> {
    /// A `grid` of blocks of `block` threads, each `n`, `(x, y)` or `(x, y, z)`, on the context's stream.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            cluster: 1.into(),
            shared_bytes: 0,
            stream: None,
            priority: None,
            spread_clusters: None,
            remote_sync_domain: None,
            starts_early: false,
        }
    }

    /// Groups the blocks in clusters of this shape. That needs sm_90.
    pub fn cluster(self, cluster: impl Into<Dim3>) -> Self {
        Self { cluster: cluster.into(), ..self }
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Launches on `stream`.
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Sets a hint.
    pub fn attribute(self, attribute: LaunchAttribute) -> Self {
        match attribute {
            LaunchAttribute::Priority(priority) => Self { priority: Some(priority), ..self },
            LaunchAttribute::SpreadClusters(on) => Self { spread_clusters: Some(on), ..self },
            LaunchAttribute::RemoteSyncDomain(on) => Self { remote_sync_domain: Some(on), ..self },
        }
    }

    /// CUDA's limits, checked here so that the emulator has them too and the message has the numbers.
    pub(super) fn check(&self, name: &str, kernel: &Resources, gpu: &Gpu) -> Result<()> {
        let axes = |dim: Dim3| [dim.x, dim.y, dim.z];
        let (grid, block, cluster) = (axes(self.grid), axes(self.block), axes(self.cluster));
        for (what, shape, limit) in [
            ("grid", grid, [i32::MAX as usize, 65535, 65535]),
            ("block", block, [1024, 1024, 64]),
            ("cluster", cluster, [MAX_CLUSTER; 3]),
        ] {
            let fits = shape.iter().zip(limit).all(|(size, limit)| (1..=limit).contains(size));
            ensure!(
                fits,
                Invalid,
                "`{name}` cannot have a {what} of {shape:?}: its sides go from 1 to {limit:?}"
            );
        }
        let (threads, most) = (self.block.count(), kernel.max_threads);
        ensure!(
            threads <= most,
            Limit,
            "`{name}` takes at most {most} threads in a block, not {threads}; \
                 #[kernel(max_threads = ...)] sets that, up to 1024"
        );
        let divides = grid.iter().zip(cluster).all(|(grid, cluster)| grid.is_multiple_of(cluster));
        ensure!(
            divides,
            Invalid,
            "clusters of {cluster:?} do not divide the grid {grid:?} of `{name}`"
        );
        ensure!(
            self.cluster.count() <= MAX_CLUSTER,
            Limit,
            "a cluster has at most {MAX_CLUSTER} blocks, not {cluster:?}"
        );
        ensure!(
            self.cluster.count() == 1 || gpu.clusters,
            Unavailable,
            "clusters need sm_90 and a driver for CUDA 12.8 or later"
        );
        let (shared, most) =
            (self.shared_bytes.saturating_add(kernel.shared_bytes), gpu.shared_bytes);
        ensure!(
            shared <= most,
            Limit,
            "`{name}` would have {shared} bytes of shared memory, and a block can have {most}"
        );
        Ok(())
    }
}

const MAX_CLUSTER: usize = 16;
