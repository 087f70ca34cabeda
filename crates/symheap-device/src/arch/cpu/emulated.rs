//! The interface between an emulated GPU thread and the host's scheduler.

use core::cell::Cell;
use core::panic::Location;
use core::sync::atomic::{AtomicBool, Ordering};

use super::memory::store_unit;
pub use super::operation::{Instruction, Operation, Scope};
use crate::Dim3;
use crate::abi::Handle;
use crate::arch::Bits;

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

/// A thread's position in its launch.
#[derive(Clone, Copy)]
pub struct ThreadPosition {
    /// The launch's handle.
    pub handle: Handle,
    /// CUDA's `threadIdx`.
    pub thread_index: Dim3,
    /// CUDA's `blockDim`.
    pub block_dim: Dim3,
    /// CUDA's `blockIdx`.
    pub block_index: Dim3,
    /// CUDA's `gridDim`.
    pub grid_dim: Dim3,
    /// The block's rank in its cluster.
    pub cluster_rank: u32,
    /// The blocks in a cluster.
    pub cluster_size: u32,
    /// Whether the launch is of the library's built-in kernel.
    pub is_builtin: bool,
}

/// Whether this process's emulators delay puts until a release requires them, which exposes missing
/// fences.
pub static HOLDS_PUTS: AtomicBool = AtomicBool::new(false);

/// Whether this process has used the link model, so that accesses are reported to their thread.
pub static REPORTS_ACCESSES: AtomicBool = AtomicBool::new(false);

/// Whether this process has run the race detector, so that threads pass it their [`Operation`]s.
pub static FINDS_RACES: AtomicBool = AtomicBool::new(false);

/// Whether this process has run warps in lockstep, so that threads report their [`Divergence`].
pub static RUNS_LOCKSTEP: AtomicBool = AtomicBool::new(false);

/// A line of source.
pub type Line = &'static Location<'static>;

/// What the file of each [`Line`] in this crate begins with.
pub fn source_folder() -> &'static str {
    file!().trim_end_matches("arch/cpu/emulated.rs")
}

/// The address of the host segment of the PE that has `handle`. Call it outside a kernel.
///
/// # Safety
/// The handle's control block is mapped and filled in.
pub unsafe fn host_segment(handle: Handle) -> usize {
    handle.pointer(crate::abi::REQUESTS_ADDRESS)
}

/// A point at which the lanes of a warp may part, or come together again.
#[derive(Clone, Copy, Debug)]
pub enum Divergence {
    /// The lane enters the polling loop of the wait at this line.
    BeginsWait(Line),
    /// It leaves that loop.
    EndsWait(Line),
    /// It enters code that the lanes run one after another.
    BeginsTurn,
    /// It leaves that code.
    EndsTurn,
}

/// What an [`Access`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It reads, or is the half of an atomic that returns the old value.
    Load,
    /// It writes, or is an atomic that only the GPU's own threads take part in.
    Store,
    /// It updates atomically, at system scope.
    Update,
}

/// An access to memory, as the link model sees it.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// What it does.
    pub effect: Effect,
    /// Its address.
    pub at: usize,
    /// Its size.
    pub bytes: usize,
    /// Whether it is of a kind by which one thread can wait for another.
    pub is_flag: bool,
}

/// One delayed store of a put.
pub struct Put {
    at: usize,
    bits: Bits,
    bytes: usize,
}

impl Put {
    pub(super) fn new(at: usize, bytes: usize, bits: Bits) -> Self {
        Self { at, bits, bytes }
    }

    /// Performs the store.
    ///
    /// # Safety
    /// The kernel that issued the put has not finished.
    pub unsafe fn deliver(&self) {
        // SAFETY: the put's target stays mapped while its kernel runs, and the kernel is still
        // running.
        unsafe { store_unit(self.at, self.bytes, self.bits, Ordering::Relaxed) }
    }
}

/// One emulated thread. Addresses are aligned to 128 bytes and last as long as the block.
pub trait Thread {
    /// Its position in the launch.
    fn place(&self) -> &ThreadPosition;
    /// Yields, and returns when the scheduler resumes the thread.
    fn pause(&self, why: Pause);
    /// The warp's next mailbox, with a word for each lane. Two mailboxes alternate, so an exchange
    /// needs only one barrier.
    fn next_mailbox(&self) -> &[Cell<u32>; WARP];
    /// The address of the block's shared array `id`.
    fn static_shared(&self, id: u64, bytes: usize) -> usize;
    /// The address and size of the block's dynamic shared memory.
    fn dynamic_shared(&self) -> (usize, usize);
    /// The address of the constant array `id`.
    fn constant(&self, id: u64, bytes: usize) -> usize;
    /// Waits at the barrier `which`. Unlike a pause for an exchange, that orders memory accesses.
    fn synchronize(&self, which: Pause);
    /// Delays `put`, which is the store `operation`.
    fn hold(&self, put: Put, operation: Operation);
    /// Performs all puts that the thread's block has delayed.
    fn deliver(&self);
    /// Passes `access` to the link model, if that is measuring.
    fn observe(&self, access: Access);
    /// Calls `perform` once, to make `operation`. The race detector sees the two as one step.
    fn check(&self, operation: Operation, perform: &mut dyn FnMut());
    /// Tells the race detector that the thread is in the call that the kernel made at `line`.
    fn note_call(&self, line: Line);
    /// Tells the race detector that the thread is about to take part in the library's known race.
    fn excuse_close_after_pull(&self);
    /// In lockstep, returns once the lane may pass `point`.
    fn diverge(&self, point: Divergence);
}

std::thread_local! {
    static CURRENT: Cell<Option<*const dyn Thread>> = const { Cell::new(None) };
}

/// Sets the emulated thread that runs on this system thread.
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
    // SAFETY: `set_current` requires the pointer to stay valid until it is replaced.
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

/// Calls `f` on the running emulated thread, if `mode` is on and there is one.
#[inline(always)]
pub(super) fn tell(mode: &AtomicBool, f: impl FnOnce(&dyn Thread)) {
    #[cold]
    #[inline(never)]
    fn apart(f: impl FnOnce(&dyn Thread)) {
        try_current(f);
    }
    if mode.load(Ordering::Relaxed) {
        apart(f);
    }
}

/// Performs the delayed puts. Every release calls this first, since on a GPU it covers all that the
/// block did.
#[inline]
pub(super) fn deliver() {
    if holds_puts() {
        try_current(|thread| thread.deliver());
    }
}
