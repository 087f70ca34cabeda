//! The traits through which the runtime uses a GPU, and their two backends: [`cuda`] and the
//! emulator.

pub mod cuda;
mod emulator;
mod launch;
pub(crate) mod layout;
pub mod listing;
mod pci;
mod pins;
pub(crate) mod plan;
mod platform;

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

#[doc(hidden)]
pub use emulator::Mutation;
pub use launch::{FunctionAttribute, LaunchConfig, Resources, start};
pub use layout::Layout;
pub(crate) use plan::Plan;
pub use plan::{Choice, Placement, visible_gpus};
pub use platform::device_count;
pub(crate) use platform::{Attached, Platform};
use symheap_device::abi::{Handle, Image, Rows};

use crate::Result;

/// A GPU, real or emulated.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// Its model, or `emulator`.
    pub name: String,
    /// Its CUDA device number. `None` on the emulator.
    pub ordinal: Option<usize>,
    /// Its architecture, such as 90. `None` on the emulator.
    pub sm: Option<u32>,
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    /// Whether it runs clusters of blocks.
    pub clusters: bool,
}

impl Gpu {
    /// Whether it is the emulator.
    pub fn is_emulated(&self) -> bool {
        self.ordinal.is_none()
    }
}

/// The error of a call that would wait for the GPU during a stream capture.
pub(crate) fn during_capture() -> crate::Error {
    let why = "the call waits for the GPU, which CUDA forbids while a graph is being captured: \
        make it outside the capture, or use its stream-ordered form";
    crate::Error::new(crate::ErrorKind::Invalid, why)
}

/// Keeps memory accessible to kernels until it is dropped.
pub type Pinned = Box<dyn Any + Send + Sync>;

/// Identifies a GPU among all those of a host. An emulated GPU has 0 and its PE's number.
pub type Uuid = [u64; 2];

/// One PE's GPU.
pub trait Backend: Send + Sync {
    /// The GPU's properties.
    fn info(&self) -> &Gpu;
    /// The GPU's identity.
    fn uuid(&self) -> Uuid;
    /// Whether the address `at` is in GPU memory, which the host cannot access directly.
    fn holds(&self, at: usize) -> bool;
    /// The percentage of the GPU that this process is limited to. [`Module::resident_blocks`] counts that
    /// part only.
    fn compute_percent(&self) -> usize {
        100
    }
    /// Whether kernels can access the memory at `at`.
    fn knows(&self, at: usize) -> bool;
    /// Waits for all of this process's work on the GPU, whoever launched it.
    fn finish_all(&self) -> Result<()>;
    /// Whether a NIC may write its memory: kernels see such writes in order, or after a flush.
    fn takes_remote_writes(&self) -> bool {
        false
    }
    /// A dma-buf of `range`, which is one allocation, if the driver can make one.
    fn dma_buf(&self, _range: Range<usize>) -> Option<OwnedFd> {
        None
    }
    /// Makes a NIC's completed writes to its memory visible to all running kernels.
    fn flush_remote_writes(&self) -> Result<()> {
        Ok(())
    }
    /// Makes this the calling thread's current GPU, unless the thread has one.
    fn become_default(&self) -> Result<()> {
        Ok(())
    }
    /// The vendor's handle through which the program can use the same GPU, if there is one.
    fn native_handle(&self) -> Option<*mut c_void>;
    /// Creates a queue that runs concurrently with all others. Their number may be limited.
    fn create_queue(&self) -> Result<Arc<dyn Queue>>;
    /// How many such queues this process can have on the GPU.
    fn max_queues(&self) -> usize {
        usize::MAX
    }
    /// Wraps a queue that the program has created with the vendor's API.
    ///
    /// # Safety
    /// `native` is a queue of this GPU that outlives the result.
    unsafe fn adopt_queue(&self, native: *mut c_void) -> Result<Arc<dyn Queue>>;
    /// Loads a kernel for the PE with this `handle`. `queue` must be idle.
    fn load(
        &self,
        image: &'static Image,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<Arc<dyn Module>>;
    /// Gives the PE's `handle` to a module that the program has loaded with the vendor's API.
    ///
    /// # Safety
    /// `module` is loaded on this GPU, and `queue` is idle.
    unsafe fn init_module(
        &self,
        module: *mut c_void,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<()>;
    /// Lets kernels reach mapped host memory at the same addresses.
    fn pin(&self, range: Range<usize>) -> Result<Pinned>;
    /// Maps a large page of GPU memory at `at`.
    fn map_page(&self, at: usize) -> Result<Pinned>;
}

/// A store of a word of 4 or 8 bytes.
#[derive(Clone, Copy)]
pub struct WordWrite {
    /// The word's address.
    pub at: usize,
    /// Its size.
    pub bytes: usize,
    /// The value.
    pub value: u64,
}

/// An in-order queue of GPU work.
pub trait Queue: Any + Send + Sync {
    /// Whether all queued work has finished. It may block briefly, but never for long.
    fn is_idle(&self) -> Result<bool>;
    /// Whether its work is being recorded for later replay instead of running.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }
    /// Queues a copy.
    ///
    /// # Safety
    /// Both ranges stay mapped, and `dst` free of references, until [`finish`](Self::finish).
    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()>;
    /// Queues a strided copy.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), for each row.
    unsafe fn copy_rows(&self, rows: Rows) -> Result<()> {
        // SAFETY: each row stays mapped and free of references, as this function requires.
        rows.each().try_for_each(|(dst, src)| unsafe { self.copy(dst, src, rows.bytes) })
    }
    /// Queues a strided copy, as a plain one if neither side has gaps.
    ///
    /// # Safety
    /// As for [`copy_rows`](Self::copy_rows).
    unsafe fn copy_merged(&self, rows: Rows) -> Result<()> {
        // SAFETY: each row stays mapped and free of references, as this function requires.
        unsafe {
            match rows.merged() {
                Rows { dst, src, bytes, count: 1, .. } => self.copy(dst, src, bytes),
                rows => self.copy_rows(rows),
            }
        }
    }
    /// Queues the zeroing of `bytes` of GPU memory.
    ///
    /// # Safety
    /// As for the destination of [`copy`](Self::copy).
    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()>;
    /// A number that no other queue of this process has had.
    fn id(&self) -> Result<u64>;
    /// Holds later work back until the word at `at` equals `value`. The wait runs no kernel.
    ///
    /// # Safety
    /// The word is in GPU memory that stays mapped, and work that is queued already will write it.
    unsafe fn wait_for_word(&self, at: usize, value: u32) -> Result<()>;
    /// Queues stores, each of which is atomic and releases the earlier work. They run no kernel.
    ///
    /// # Safety
    /// The words are aligned, and in GPU memory that stays mapped.
    unsafe fn write_words(&self, words: &[WordWrite]) -> Result<()>;
    /// Blocks until all queued work has finished. None of it may be a kernel that waits for a peer.
    fn finish(&self) -> Result<()>;
    /// Queues an event.
    fn record_event(&self) -> Result<Box<dyn QueueEvent>>;
    /// The vendor's handle of the queue, if there is one.
    fn raw(&self) -> Option<*mut c_void>;
}

/// A point in a queue, with the time at which the queue passed it.
pub trait QueueEvent: Any + Send + Sync {
    /// The time since `earlier`, an event of the same backend. Returns `None` until both have
    /// passed.
    fn since(&self, earlier: &dyn QueueEvent) -> Result<Option<Duration>>;
}

/// A loaded kernel.
pub trait Module: Send + Sync {
    /// What the kernel uses on this GPU.
    fn resources(&self) -> Resources;
    /// How many blocks of this shape the whole GPU can run at once.
    fn resident_blocks(&self, launch: &LaunchConfig) -> Result<usize>;
    /// Sets an attribute for all later launches.
    fn set_attribute(&self, attribute: FunctionAttribute) -> Result<()>;
    /// Writes the kernel's constant array `id`. `queue` must be idle.
    fn set_constant(&self, queue: &dyn Queue, id: u64, bytes: &[u8]) -> Result<()>;
    /// Queues the kernel. If `collective`, all its blocks are resident at once.
    ///
    /// # Safety
    /// `parameter` is what the kernel takes, and what it points at lasts until the kernel ends.
    unsafe fn launch(
        &self,
        queue: &dyn Queue,
        launch: &LaunchConfig,
        collective: bool,
        handle: Handle,
        parameter: &[MaybeUninit<u8>],
    ) -> Result<()>;
}

/// Downcasts one of the traits above to the backend's own type.
pub(crate) fn own<T: Any>(value: &dyn Any) -> &T {
    value.downcast_ref().expect("a PE has one back end")
}
