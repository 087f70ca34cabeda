//! What an emulated thread asks of its scheduler.

use core::cell::Cell;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::Dim3;
use crate::abi::Handle;
use crate::arch::{Bits, Relaxed, Store};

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
pub struct ThreadPosition {
    pub handle: Handle,
    pub thread_index: Dim3,
    pub block_dim: Dim3,
    pub block_index: Dim3,
    pub grid_dim: Dim3,
    pub cluster_rank: u32,
    pub cluster_size: u32,
}

/// Whether the emulators of this process hold puts back until something requires them.
pub static HOLDS_PUTS: AtomicBool = AtomicBool::new(false);

/// One store of a put that is held back.
pub struct Put {
    at: usize,
    bits: Bits,
    store: unsafe fn(usize, Bits),
}

impl Put {
    pub(super) fn of<U>(at: usize, bits: Bits) -> Self {
        Self { at, bits, store: Relaxed::store::<U> }
    }

    /// # Safety
    /// The kernel that made it has not finished.
    pub unsafe fn deliver(self) {
        // SAFETY: the contract of the put holds for as long as its kernel runs.
        unsafe { (self.store)(self.at, self.bits) }
    }
}

/// One emulated thread. Addresses are aligned to 128 bytes and last as long as the block.
pub trait Thread {
    /// Where it is.
    fn place(&self) -> &ThreadPosition;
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
    /// Keeps `put` for later.
    fn hold(&self, put: Put);
    /// Delivers all that its block is keeping.
    fn deliver(&self);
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

#[inline]
pub(super) fn holds_puts() -> bool {
    HOLDS_PUTS.load(Ordering::Relaxed)
}

/// Comes before whatever releases, which on a GPU covers all that the block did.
#[inline]
pub(super) fn deliver() {
    if holds_puts() {
        try_current(|thread| thread.deliver());
    }
}
