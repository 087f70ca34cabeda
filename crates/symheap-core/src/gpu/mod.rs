//! What the runtime needs of a GPU, and the choice between a real one and the emulator.

pub mod cuda;
mod emulator;
mod launch;
pub mod listing;
mod pins;
pub(crate) mod plan;
mod platform;

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use launch::{FunctionAttribute, LaunchConfig, Resources, start};
pub use plan::{Choice, Layout, Placement, Plan, visible_gpus};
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
    /// Its multiprocessors.
    pub multiprocessors: usize,
    /// Most shared memory of a block.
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

/// Keeps memory within reach of kernels until it is dropped.
pub type Pinned = Box<dyn Any + Send + Sync>;

/// Names a GPU on the whole machine. That of an emulated one is 0 and its PE.
pub type Uuid = [u64; 2];

/// One PE's GPU.
pub trait Backend: Send + Sync {
    fn info(&self) -> &Gpu;
    fn uuid(&self) -> Uuid;
    /// Whether only a GPU reaches the address `at`.
    fn holds(&self, at: usize) -> bool;
    /// The percentage of the GPU that this process is limited to. [`Module::resident_blocks`] counts that
    /// part only.
    fn compute_percent(&self) -> usize {
        100
    }
    /// Whether the driver knows the memory at `at`, so that kernels reach it.
    fn knows(&self, at: usize) -> bool;
    /// Waits for all work in the context, whoever launched it.
    fn finish_all(&self) -> Result<()>;
    /// Makes it the calling thread's GPU, unless the thread has one.
    fn become_default(&self) -> Result<()> {
        Ok(())
    }
    fn native_handle(&self) -> Option<*mut c_void>;
    fn create_queue(&self) -> Result<Arc<dyn Queue>>;
    /// # Safety
    /// `stream` is a stream of this context that outlives the queue.
    unsafe fn adopt_queue(&self, stream: *mut c_void) -> Result<Arc<dyn Queue>>;
    /// `queue` is idle.
    fn load(
        &self,
        image: &'static Image,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<Arc<dyn Module>>;
    /// # Safety
    /// `module` is loaded in this context.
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

/// Runs work in order.
pub trait Queue: Any + Send + Sync {
    /// May take a moment to answer, but never waits for long.
    fn is_idle(&self) -> Result<bool>;
    /// Whether its work goes into a graph instead of running.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }
    /// # Safety
    /// Both ranges stay mapped, and `dst` free of references, until [`finish`](Self::finish).
    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()>;
    /// # Safety
    /// As for [`copy`](Self::copy), for each row.
    unsafe fn copy_rows(&self, rows: Rows) -> Result<()> {
        // SAFETY: the caller's contract.
        rows.each().try_for_each(|(dst, src)| unsafe { self.copy(dst, src, rows.bytes) })
    }
    /// # Safety
    /// As for the destination of [`copy`](Self::copy).
    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()>;
    /// Tells it from every other queue that the process has had.
    fn id(&self) -> Result<u64>;
    /// Holds its later work back until the word at `at` is `value`. That takes no multiprocessor.
    ///
    /// # Safety
    /// The word is in GPU memory that stays mapped, and work that is queued already will write it.
    unsafe fn wait_for_word(&self, at: usize, value: u32) -> Result<()>;
    /// Stores a word of 4 or 8 `bytes` atomically, after its earlier work. That takes no multiprocessor.
    ///
    /// # Safety
    /// The word is aligned, and in GPU memory that stays mapped.
    unsafe fn write_word(&self, at: usize, bytes: usize, value: u64) -> Result<()>;
    /// Waits for all of it, which holds no kernel that waits for a peer.
    fn finish(&self) -> Result<()>;
    fn record_event(&self) -> Result<Box<dyn QueueEvent>>;
    fn raw(&self) -> Option<*mut c_void>;
}

/// A moment in a queue.
pub trait QueueEvent: Any + Send + Sync {
    /// The time from `earlier`, of the same back end, once both have passed.
    fn since(&self, earlier: &dyn QueueEvent) -> Result<Option<Duration>>;
}

/// A loaded kernel.
pub trait Module: Send + Sync {
    fn resources(&self) -> Resources;
    /// Blocks of this shape that the whole GPU holds at once.
    fn resident_blocks(&self, launch: &LaunchConfig) -> Result<usize>;
    fn set_attribute(&self, attribute: FunctionAttribute) -> Result<()>;
    fn set_constant(&self, queue: &dyn Queue, id: u64, bytes: &[u8]) -> Result<()>;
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

/// A back end's own type behind one of the traits above.
pub fn own<T: Any>(value: &dyn Any) -> &T {
    value.downcast_ref().expect("a PE has one back end")
}
