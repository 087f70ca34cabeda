//! What the runtime needs of a GPU, and the choice between a real one and the emulator.

pub mod cuda;
mod emulator;

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Arc, Once};
use std::time::Duration;

use symheap_device::abi::{Handle, Image};

use crate::bootstrap::Membership;
use crate::error::{bail, ensure};
use crate::exchange::{Call, Exchange};
use crate::heap::Backing;
use crate::settings::Settings;
use crate::{FunctionAttribute, Launch, Placement, Resources, Result};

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

/// The GPUs that a job in this process would use. With none it would use the emulator.
pub fn device_count() -> Result<usize> {
    let wanted = !Settings::from_env()?.forces_emulator();
    Ok(wanted.then(|| cuda::survey().ok()).flatten().map_or(0, |survey| survey.usable().count()))
}

/// Keeps host memory within reach of kernels until it is dropped.
pub type Pinned = Box<dyn Any + Send + Sync>;

/// One PE's GPU.
pub trait Backend: Send + Sync {
    fn info(&self) -> &Gpu;
    fn raw_context(&self) -> Option<*mut c_void>;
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
}

/// Runs work in order. Copies and fills are only given to a queue that holds no kernel.
pub trait Queue: Any + Send + Sync {
    /// May take a moment to answer, but never waits for long.
    fn is_idle(&self) -> Result<bool>;
    /// # Safety
    /// Both ranges stay mapped, and `dst` free of references, until [`finish`](Self::finish).
    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()>;
    /// # Safety
    /// As for the destination of [`copy`](Self::copy).
    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()>;
    /// Waits for the copies and fills.
    fn finish(&self) -> Result<()>;
    fn mark(&self) -> Result<Box<dyn Mark>>;
    fn raw(&self) -> Option<*mut c_void>;
}

/// A moment in a queue.
pub trait Mark: Any + Send + Sync {
    /// The time from `earlier`, of the same back end, once both have passed.
    fn since(&self, earlier: &dyn Mark) -> Result<Option<Duration>>;
}

/// A loaded kernel.
pub trait Module: Send + Sync {
    fn resources(&self) -> Resources;
    /// Blocks of this shape that the whole GPU holds at once.
    fn resident_blocks(&self, launch: &Launch<'_>) -> Result<usize>;
    fn set_attribute(&self, attribute: FunctionAttribute) -> Result<()>;
    fn set_constant(&self, queue: &dyn Queue, id: u64, bytes: &[u8]) -> Result<()>;
    /// # Safety
    /// `parameter` is what the kernel takes, and what it points at lasts until the kernel ends.
    unsafe fn launch(
        &self,
        queue: &dyn Queue,
        launch: &Launch<'_>,
        collective: bool,
        handle: Handle,
        parameter: &[MaybeUninit<u8>],
    ) -> Result<()>;
}

/// A back end's own type behind one of the traits above.
fn own<T: Any>(value: &dyn Any) -> &T {
    value.downcast_ref().expect("a PE has one back end")
}

/// How each PE's GPU is picked.
#[derive(Default)]
pub enum Choice {
    #[default]
    InTurn,
    By(Box<dyn Fn(Placement) -> usize>),
    /// The address of a `CUcontext`.
    Context(usize),
}

/// The GPUs of this process's PEs.
pub enum Platform {
    Cuda(Arc<cuda::Platform>),
    Emulator(emulator::Platform),
}

/// One PE's share of the platform.
pub struct Attached {
    pub gpu: Arc<dyn Backend>,
    pub backing: Box<dyn Backing>,
    /// The address of slot 0 of the device window.
    pub window: usize,
    /// PEs on the same GPU, this one included.
    pub sharers: usize,
    /// Whether this GPU's atomics are atomic in every peer's memory.
    pub peer_atomics: bool,
}

impl Platform {
    pub fn open(
        membership: &Arc<Membership>,
        settings: &Settings,
        choice: &Choice,
    ) -> Result<Self> {
        let why = match (!settings.forces_emulator()).then(|| cuda::Platform::find(membership)) {
            Some(Ok(survey)) => {
                return cuda::Platform::open(survey, membership, choice).map(Self::Cuda);
            }
            Some(Err(why)) => why.to_string(),
            None => "SYMHEAP_DEVICE=cpu".into(),
        };
        ensure!(
            !settings.requires_gpu(),
            Unavailable,
            "SYMHEAP_DEVICE=cuda asks for a GPU, but {why}"
        );
        ensure!(
            !matches!(choice, Choice::Context(_)),
            Unavailable,
            "a CUDA context cannot be adopted, since {why}"
        );
        static SAID: Once = Once::new();
        if membership.pes.contains(&0) {
            SAID.call_once(|| eprintln!("symheap: kernels are emulated on the CPU ({why})"));
        }
        emulator::Platform::open(&membership.job, settings.seed).map(Self::Emulator)
    }

    /// Collective.
    pub fn attach(&self, me: usize, world: &mut Exchange) -> Result<Attached> {
        let emulated = world.all_gather(Call::Init, &[matches!(self, Self::Emulator(_)).into()])?;
        if let [Some(with), Some(without)] =
            [0, 1].map(|flag| emulated.iter().position(|theirs| theirs[0] == flag))
        {
            bail!(Unavailable, "PE {with} has a GPU and PE {without} has none");
        }
        match self {
            Self::Cuda(platform) => platform.attach(me, world),
            Self::Emulator(platform) => Ok(platform.attach(me)),
        }
    }
}

/// Copies memory that another PE may be using. The compiler cannot see which function is called,
/// so it assumes nothing, and a race tears at worst.
///
/// # Safety
/// Both ranges are mapped, and no reference that is in use points at `dst`.
pub unsafe fn host_copy(dst: usize, src: usize, bytes: usize) {
    let copy: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the caller's contract.
    unsafe { std::hint::black_box(copy)(dst as _, src as _, bytes) };
}

/// # Safety
/// The range is mapped, and nothing else uses it.
pub unsafe fn host_zero(dst: usize, bytes: usize) {
    // SAFETY: the caller's contract.
    unsafe { (dst as *mut u8).write_bytes(0, bytes) }
}
