//! The shape and the options of a kernel launch.

use std::mem::MaybeUninit;

use symheap_device::abi::{self, Handle};
use symheap_device::{Dim3, Params};

use super::{Gpu, Module, Queue};
use crate::{Result, ensure};

/// The shape and the options of a launch.
#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    /// Blocks in the grid.
    pub grid: Dim3,
    /// Threads in a block.
    pub block: Dim3,
    /// Blocks in a cluster.
    pub cluster: Dim3,
    /// Dynamic shared memory of each block.
    pub shared_bytes: usize,
    /// The lower the number, the sooner the blocks are scheduled.
    pub priority: Option<i32>,
    /// Whether a cluster's blocks go to different multiprocessors.
    pub spread_clusters: Option<bool>,
    /// Whether the kernel is in the remote memory synchronisation domain.
    pub remote_sync_domain: Option<bool>,
    /// Programmatic dependent launch: the kernel may start before the previous one in its queue has
    /// ended, and waits for that one itself.
    pub starts_early: bool,
}

/// A setting of a loaded kernel. Its limit of dynamic shared memory is raised automatically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FunctionAttribute {
    /// The preferred percentage of the L1 cache to use as shared memory.
    SharedMemoryCarveout(u8),
    /// Whether clusters may have more than 8 blocks, which not every GPU can run.
    NonPortableClusterSize(bool),
}

/// What a loaded kernel uses. On the emulator only `max_threads` is known, and the rest are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// The most threads in a block, as limited by its `max_threads` and by its registers.
    pub max_threads: usize,
    /// Registers of each thread.
    pub registers: usize,
    /// Stack and spilled registers of each thread.
    pub local_bytes: usize,
    /// Static shared memory of each block.
    pub shared_bytes: usize,
}

impl LaunchConfig {
    /// A `grid` of blocks of `block` threads, with no options.
    #[inline]
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            cluster: 1.into(),
            shared_bytes: 0,
            priority: None,
            spread_clusters: None,
            remote_sync_domain: None,
            starts_early: false,
        }
    }

    /// Checks CUDA's limits. Doing it here gives the emulator the same limits, and puts the numbers
    /// in the message.
    pub fn check(&self, name: &str, kernel: &Resources, gpu: &Gpu) -> Result<()> {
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

/// Queues a kernel.
///
/// # Safety
/// The kernel takes `params`, and the memory that they point at stays valid until it ends.
pub unsafe fn start<P: Params>(
    module: &dyn Module,
    queue: &dyn Queue,
    launch: &LaunchConfig,
    handle: Handle,
    collective: bool,
    params: P,
) -> Result<()> {
    let parameter = abi::Launch::<P> { handle, params: params.pack() };
    // SAFETY: the slice covers a live value, and `MaybeUninit` allows its padding. The kernel takes
    // these parameters, as this function requires.
    unsafe {
        let bytes = (&raw const parameter).cast::<MaybeUninit<u8>>();
        let bytes = std::slice::from_raw_parts(bytes, size_of_val(&parameter));
        module.launch(queue, launch, collective, handle, bytes)
    }
}
