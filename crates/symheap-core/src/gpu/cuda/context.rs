//! A CUDA context, and its limited number of connections (hardware queues).
//!
//! Streams beyond the number of connections share one, and a kernel then waits behind another
//! stream's kernel. If that one waits for it, they deadlock. So we never create more streams than
//! there are connections.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Mutex, OnceLock};

use super::driver::{self as cu, Driver, Object, output};
use super::survey::Found;
use crate::base::environment;
use crate::base::signals::BlockedSignals;
use crate::gpu::Gpu;
use crate::hang::is_library_thread;
use crate::{Result, ensure, lock};

const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const MOST_CONNECTIONS: usize = 32;

/// The value of `CUDA_DEVICE_MAX_CONNECTIONS` that the driver read when it started.
static ASKED: OnceLock<Option<usize>> = OnceLock::new();

/// How many streams we have in each context. Simulated nodes and several jobs may share a context.
static STREAMS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Asks for the most connections if several PEs are threads of this process and the driver has not
/// started yet.
pub fn ask_for_connections(pes: usize) {
    ASKED.get_or_init(|| {
        // SAFETY: the call writes one integer to `count`, or fails because the driver has not
        // started.
        let answers =
            |driver: &Driver| output(|count| unsafe { driver.cuDeviceGetCount(count) }).is_ok();
        let started = Driver::is_loaded() && Driver::get().is_ok_and(answers);
        if pes > 1 && !started && env::var_os(CONNECTIONS).is_none() {
            // The driver has no other way to set this.
            environment::add(CONNECTIONS, &MOST_CONNECTIONS.to_string());
        }
        env::var(CONNECTIONS).ok()?.parse().ok()
    });
}

/// The calling thread's context.
pub fn current(driver: &Driver) -> Result<Option<Object>> {
    // SAFETY: the call writes one handle to `context`.
    let context = output(|context| unsafe { driver.cuCtxGetCurrent(context) })?;
    Ok(Some(context).filter(|&context| context != Object::default()))
}

/// Whether the calling thread has a context, as it does after `cudaSetDevice`.
pub fn is_chosen() -> bool {
    Driver::is_loaded() && Driver::get().is_ok_and(|driver| matches!(current(driver), Ok(Some(_))))
}

pub fn device_of(driver: &'static Driver, context: Object) -> Result<c_int> {
    let driver = Entered::new(driver, context)?;
    // SAFETY: a context is current, and the call writes one integer to `device`.
    Ok(output(|device| unsafe { driver.cuCtxGetDevice(device) })?)
}

/// The driver, with a context current in this thread. Dropping it restores the caller's.
pub struct Entered {
    driver: &'static Driver,
    /// The context that was current before, if it was a different one. It may be null.
    previous: Option<Object>,
    in_this_thread: PhantomData<*const ()>,
}

impl Entered {
    fn new(driver: &'static Driver, context: Object) -> Result<Self> {
        let previous = Some(current(driver)?.unwrap_or_default()).filter(|&other| other != context);
        if previous.is_some() {
            // SAFETY: the context is alive: either we retain it, or the program that gave it to us
            // keeps it.
            unsafe { driver.cuCtxSetCurrent(context) }?;
        }
        Ok(Self { driver, previous, in_this_thread: PhantomData })
    }

    /// Leaves the context current.
    pub fn stay(mut self) {
        self.previous = None;
    }
}

impl Deref for Entered {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: `previous` is null, or was this thread's current context when the guard was
            // made.
            let _ = unsafe { self.driver.cuCtxSetCurrent(previous) };
        }
    }
}

pub struct Context {
    driver: &'static Driver,
    pub raw: Object,
    pub device: c_int,
    pub gpu: Gpu,
    pub uuid: [u64; 2],
    pub under_mps: bool,
    /// Whether kernels see a NIC's writes in order without a flush, and whether the host can flush them.
    pub orders_remote_writes: bool,
    pub flushes_remote_writes: bool,
    pub connections: usize,
}

impl Context {
    /// Opens the GPU's primary context, unless another is `adopted`. The context is never released,
    /// since the program may have memory in it.
    pub fn open(driver: &'static Driver, found: &Found, adopted: Option<Object>) -> Result<Self> {
        // The driver starts threads for a context.
        let (device, _blocked) = (found.device, BlockedSignals::enter());
        // SAFETY: the call writes one handle to `raw`.
        let raw = adopted.map_or_else(
            || output(|raw| unsafe { driver.cuDevicePrimaryCtxRetain(raw, device) }),
            Ok,
        )?;
        Entered::new(driver, raw)?.make_blocking_copies_block()?;
        let under_mps = super::mps::is_enabled(driver, device);
        let has = |attribute| driver.attribute(attribute, device) as c_int;
        let default = if under_mps { 2 } else { 8 };
        let connections =
            ASKED.get().copied().flatten().unwrap_or(default).clamp(1, MOST_CONNECTIONS);
        Ok(Self {
            driver,
            raw,
            device,
            gpu: found.gpu.clone(),
            uuid: found.uuid,
            under_mps,
            orders_remote_writes: has(cu::DEVICE_RDMA_ORDERING) >= cu::RDMA_ORDERED_FOR_ALL,
            flushes_remote_writes: has(cu::DEVICE_RDMA_FLUSHES) & cu::RDMA_FLUSH_BY_HOST != 0,
            connections,
        })
    }

    /// Makes this the thread's context while the result lives.
    pub fn enter(&self) -> Result<Entered> {
        let entered = Entered::new(self.driver, self.raw)?;
        // A driver call made on behalf of a peer must not invalidate a graph that the program is
        // capturing.
        if is_library_thread() {
            let mut mode = cu::CAPTURE_RELAXED;
            // SAFETY: the call reads and writes only the integer `mode`.
            unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        }
        Ok(entered)
    }

    /// Makes this the context of a thread that has none, so that its own CUDA calls go to the same GPU.
    pub fn become_default(&self) -> Result<()> {
        if current(self.driver)?.is_none() {
            self.enter()?.stay();
        }
        Ok(())
    }

    /// The `CUmemorytype` of the memory at `at`, or 0 if the driver does not know the address.
    pub fn memory_type(&self, at: usize) -> c_uint {
        let (attribute, mut kind) = (cu::POINTER_MEMORY_TYPE, 0);
        // SAFETY: this attribute is one integer, which the call writes to `kind` or leaves alone.
        let _ = self.enter().map(|driver| unsafe {
            driver.cuPointerGetAttributes(1, &attribute, &(&raw mut kind).cast(), at)
        });
        kind
    }

    pub fn has_room_for_pes(&self, pes: usize) -> Result<()> {
        self.has_room(pes, "PEs as threads")
    }

    fn has_room(&self, streams: usize, what: &str) -> Result<()> {
        ensure!(
            streams <= self.connections,
            Limit,
            "too many {what} on one GPU: {streams} streams are needed and the process has \
             {} connections to it; {CONNECTIONS} gives up to {MOST_CONNECTIONS}",
            self.connections
        );
        Ok(())
    }

    pub fn take_connection(&self) -> Result<()> {
        let mut all = lock(&STREAMS);
        let streams = all.entry(self.raw.0).or_default();
        self.has_room(*streams + 1, "streams").map(|()| *streams += 1)
    }

    pub fn return_connection(&self) {
        lock(&STREAMS).entry(self.raw.0).and_modify(|streams| *streams -= 1);
    }
}
