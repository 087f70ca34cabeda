//! The emulator: each PE has an emulated GPU, and each of its streams is a system thread.

mod block;
pub mod detached;
mod grid;
mod held;
mod lockstep;
mod meter;
mod mutation;
mod queue;
mod races;
mod stack;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use block::Arrays;
use meter::Meter;
pub use mutation::Mutation;
use races::Detector;
use symheap_device::abi::emulated::{HOLDS_PUTS, RUNS_LOCKSTEP, WARP};
use symheap_device::abi::{CONTROL_BYTES, Handle, Image};

use super::{Attached, Backend, Gpu, Module, Pinned, Queue, Uuid, own};
use crate::gpu::{FunctionAttribute, LaunchConfig, Resources};
use crate::heap::FileBacking;
use crate::job::{Job, Window};
use crate::{Error, ErrorKind, Result, lock};

// A multiprocessor is like an H100's. There are few, since every resident thread has a stack.
const MULTIPROCESSORS: usize = 8;
const THREADS_PER_MULTIPROCESSOR: usize = 2048;
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;
const SHARED_BYTES: usize = 227 << 10;

pub struct Platform {
    job: Arc<Job>,
    window: Arc<Window>,
    detector: Option<Arc<Detector>>,
}

impl Platform {
    pub fn open(job: &Arc<Job>) -> Result<Self> {
        HOLDS_PUTS.fetch_or(job.turns().is_some() || job.is_checked(), Ordering::Relaxed);
        RUNS_LOCKSTEP.fetch_or(job.runs_lockstep(), Ordering::Relaxed);
        let window =
            Window::map(job, 1, CONTROL_BYTES.next_multiple_of(rustix::param::page_size()))?;
        window.open_controls(job.local_pes())?;
        let detector = Detector::open(job, window.start())?;
        Ok(Self { job: Arc::clone(job), window, detector })
    }

    pub(super) fn attach(&self, me: usize) -> Attached {
        let segment = self.job.segment_in(&self.window, me);
        let (job, window) = (Arc::clone(&self.job), self.window.start());
        Attached {
            backend: Arc::new(Emulator {
                detector: self.detector.clone(),
                ..Emulator::new(job, window, me)
            }),
            backing: Box::new(FileBacking::new(Arc::clone(&self.window), me, false)),
            segment,
        }
    }
}

pub fn uuid(pe: usize) -> Uuid {
    [0, pe as u64]
}

struct Emulator {
    info: Gpu,
    job: Arc<Job>,
    /// The start of the device window.
    window: usize,
    me: usize,
    /// The number of queues that it has created.
    queues: AtomicUsize,
    detector: Option<Arc<Detector>>,
    watcher: Option<detached::Watcher>,
}

impl Emulator {
    fn new(job: Arc<Job>, window: usize, me: usize) -> Self {
        let info = Gpu {
            name: "emulator".into(),
            ordinal: None,
            sm: None,
            multiprocessors: MULTIPROCESSORS,
            shared_bytes: SHARED_BYTES,
            clusters: true,
        };
        Self { info, job, window, me, queues: 0.into(), detector: None, watcher: None }
    }
}

impl Backend for Emulator {
    fn info(&self) -> &Gpu {
        &self.info
    }

    fn uuid(&self) -> Uuid {
        uuid(self.me)
    }

    fn holds(&self, _: usize) -> bool {
        false
    }

    fn knows(&self, _: usize) -> bool {
        true
    }

    fn map_page(&self, _: usize) -> Result<Pinned> {
        Err(Error::new(ErrorKind::Unavailable, "the emulator runs Rust kernels only"))
    }

    /// Only symheap launches work here, and it waits for its own.
    fn finish_all(&self) -> Result<()> {
        Ok(())
    }

    fn native_handle(&self) -> Option<*mut c_void> {
        None
    }

    fn create_queue(&self) -> Result<Arc<dyn Queue>> {
        let number = self.queues.fetch_add(1, Ordering::Relaxed);
        let mut meter = Meter::new(Arc::clone(&self.job), self.window, self.me, number);
        meter.watcher = self.watcher.clone();
        let mut worker = queue::Worker::start(Arc::clone(&self.job), self.me, number, meter)?;
        worker.races = self.detector.as_ref().map(|detector| detector.stream(self.me, number));
        Ok(Arc::new(worker))
    }

    unsafe fn adopt_queue(&self, _: *mut c_void) -> Result<Arc<dyn Queue>> {
        Err(Error::new(ErrorKind::Unavailable, "the emulator cannot adopt a CUDA stream"))
    }

    fn load(&self, image: &'static Image, _: Handle, _: &dyn Queue) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(Function { image, constants: Mutex::default() }))
    }

    unsafe fn init_module(&self, _: *mut c_void, _: Handle, _: &dyn Queue) -> Result<()> {
        Ok(())
    }

    fn pin(&self, _: Range<usize>) -> Result<Pinned> {
        Ok(Box::new(()))
    }
}

struct Function {
    image: &'static Image,
    constants: Mutex<Arrays>,
}

impl Module for Function {
    fn resources(&self) -> Resources {
        let max_threads = if self.image.max_threads == 0 { 1024 } else { self.image.max_threads };
        Resources { max_threads, ..Resources::default() }
    }

    fn resident_blocks(&self, launch: &LaunchConfig) -> Result<usize> {
        let by_threads = THREADS_PER_MULTIPROCESSOR / launch.block.count().next_multiple_of(WARP);
        let by_memory = SHARED_BYTES / launch.shared_bytes.max(1);
        Ok(MULTIPROCESSORS * by_threads.min(by_memory).min(BLOCKS_PER_MULTIPROCESSOR))
    }

    fn set_attribute(&self, _: FunctionAttribute) -> Result<()> {
        Ok(())
    }

    fn set_constant(&self, _: &dyn Queue, id: u64, bytes: &[u8]) -> Result<()> {
        lock(&self.constants).set(id, bytes);
        Ok(())
    }

    unsafe fn launch(
        &self,
        queue: &dyn Queue,
        launch: &LaunchConfig,
        _collective: bool,
        handle: Handle,
        parameter: &[MaybeUninit<u8>],
    ) -> Result<()> {
        own::<queue::Worker>(queue).launch(grid::Grid {
            image: self.image,
            parameter: parameter.into(),
            constants: lock(&self.constants).clone(),
            handle,
            blocks: launch.grid,
            threads: launch.block,
            cluster: launch.cluster,
            shared_bytes: launch.shared_bytes,
            resident_blocks: self.resident_blocks(launch)?,
        });
        Ok(())
    }
}
