//! Where the calling thread is in its launch, and its block's and cluster's barriers and reductions.

use crate::{Number, Operator, arch, warp};

/// A size or position in three dimensions. `n`, `(x, y)` and `(x, y, z)` convert to a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim3 {
    /// The dimension that varies fastest.
    pub x: usize,
    /// The second dimension.
    pub y: usize,
    /// The dimension that varies slowest.
    pub z: usize,
}

impl Dim3 {
    /// `x * y * z`.
    #[inline(always)]
    pub fn count(self) -> usize {
        self.x * self.y * self.z
    }
}

impl From<usize> for Dim3 {
    fn from(x: usize) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(usize, usize)> for Dim3 {
    fn from((x, y): (usize, usize)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(usize, usize, usize)> for Dim3 {
    fn from((x, y, z): (usize, usize, usize)) -> Self {
        Self { x, y, z }
    }
}

/// CUDA's `threadIdx`.
#[inline(always)]
pub fn index() -> Dim3 {
    arch::thread_index()
}

/// CUDA's `blockDim`.
#[inline(always)]
pub fn block_dim() -> Dim3 {
    arch::block_dim()
}

/// CUDA's `blockIdx`.
#[inline(always)]
pub fn block_index() -> Dim3 {
    arch::block_index()
}

/// CUDA's `gridDim`.
#[inline(always)]
pub fn grid_dim() -> Dim3 {
    arch::grid_dim()
}

#[inline(always)]
fn flatten(index: Dim3, dim: Dim3) -> usize {
    index.x + dim.x * (index.y + dim.y * index.z)
}

/// This thread's number in its block, for any block shape.
#[inline(always)]
pub fn rank() -> usize {
    // The cast tells the compiler that 32-bit arithmetic will do.
    flatten(index(), block_dim()) as u32 as usize
}

/// Threads in a block.
#[inline(always)]
pub fn block_size() -> usize {
    block_dim().count() as u32 as usize
}

/// This block's number in the grid, for any grid shape.
#[inline(always)]
pub fn block_rank() -> usize {
    flatten(block_index(), grid_dim())
}

/// Blocks in the grid.
#[inline(always)]
pub fn blocks() -> usize {
    grid_dim().count()
}

/// This thread's number in the grid.
#[inline(always)]
pub fn grid_rank() -> usize {
    block_rank() * block_size() + rank()
}

/// Threads in the grid.
#[inline(always)]
pub fn grid_size() -> usize {
    blocks() * block_size()
}

/// This block's number in its cluster. Without clusters it is 0.
#[inline(always)]
pub fn cluster_rank() -> usize {
    arch::cluster_rank() as usize
}

/// Blocks in a cluster. Without clusters it is 1.
#[inline(always)]
pub fn cluster_size() -> usize {
    arch::cluster_size() as usize
}

/// Waits for the block's other threads, and sees what they wrote: CUDA's `__syncthreads`.
///
/// As in CUDA, all threads of a warp must reach the same call, not calls in different branches.
#[inline(always)]
pub fn sync_block() {
    arch::sync_block();
}

/// Combines the values of the block's threads, like [`warp::reduce`]. It includes a [`sync_block`].
#[inline(always)]
pub fn reduce_block<T: Number>(value: T, op: impl Operator<T>) -> T {
    crate::shared!(partials: [u64; 32]);
    let own = warp::reduce_wide::<T>(value.widen(), op.code());
    // The block's previous reduction has read the partials.
    sync_block();
    if warp::lane() == 0 {
        partials.set(warp::rank(), own.to_word());
    }
    sync_block();
    let partial = |warp| T::Wide::from_word(partials.get(warp));
    let others = 1..block_size().div_ceil(warp::SIZE);
    T::narrow(others.fold(partial(0), |total, warp| T::combine(op.code(), total, partial(warp))))
}

/// Waits for the cluster's other threads, and sees what they wrote.
#[inline(always)]
pub fn sync_cluster() {
    arch::sync_cluster();
}

/// A clock in nanoseconds. On a GPU it may tick as seldom as once a microsecond.
#[inline(always)]
pub fn nanoseconds() -> u64 {
    arch::nanoseconds()
}
