//! What an emulated thread asks of its scheduler.

use core::cell::Cell;

use crate::Dim3;
use crate::abi::Handle;

/// Threads in a full warp.
pub const WARP: usize = crate::arch::WARP as usize;

/// Why a thread gives up the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It may be polling, and may have done something since it last paused.
    Step,
    /// It is polling, and has done nothing since it last paused.
    Stuck,
    /// It waits for its warp.
    Warp,
    /// It waits for its block.
    Block,
    /// It waits for its cluster.
    Cluster,
    /// It has finished, and is never resumed.
    Exit,
}

/// A thread's place in its launch.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Place {
    pub handle: Handle,
    pub thread_index: Dim3,
    pub block_dim: Dim3,
    pub block_index: Dim3,
    pub grid_dim: Dim3,
    pub cluster_rank: u32,
    pub cluster_size: u32,
}

/// One emulated thread. Addresses are aligned to 128 bytes and last as long as the block.
pub trait Thread {
    /// Where it is.
    fn place(&self) -> &Place;
    /// Returns once the scheduler resumes it.
    fn pause(&self, why: Pause);
    /// A word for each lane of its warp. Two take turns, so one barrier an exchange is enough.
    fn next_mailbox(&self) -> &[Cell<u32>; WARP];
    /// The address of the block's shared array `id`.
    fn static_shared(&self, id: u64, bytes: usize) -> usize;
    /// The address and size of the block's dynamic shared memory.
    fn dynamic_shared(&self) -> (usize, usize);
    /// The address of the constant array `id`.
    fn constant(&self, id: u64, bytes: usize) -> usize;
}

std::thread_local! {
    static CURRENT: Cell<Option<*const dyn Thread>> = const { Cell::new(None) };
}

/// Says which emulated thread runs on this system thread.
///
/// # Safety
/// `thread` stays valid until it is replaced.
#[inline]
pub unsafe fn set_current(thread: Option<*const dyn Thread>) {
    CURRENT.set(thread);
}

/// Calls `f` on the running emulated thread, if there is one.
#[inline]
pub fn try_current<R>(f: impl FnOnce(&dyn Thread) -> R) -> Option<R> {
    // SAFETY: the contract of `set_current`.
    CURRENT.get().map(|thread| f(unsafe { &*thread }))
}

#[inline]
pub(super) fn current<R>(f: impl FnOnce(&dyn Thread) -> R) -> R {
    try_current(f).expect("this call of symheap::device can only be made inside a kernel")
}
