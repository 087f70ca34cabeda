//! Each GPU's primary context, and each thread's current one.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex, Once, OnceLock};

use symheap_core::gpu::cuda::driver as cu;
use symheap_core::gpu::cuda::software::{Detached, OpenEmulator, TakeEmulator};
use symheap_core::lock;

use crate::handles::Table;
use crate::machine::Gpu;
use crate::rules::{Answer, MISALIGNED_ADDRESS, give};
use crate::{access, device, stream};

pub struct Context {
    pub gpu: Gpu,
    device: c_int,
    pub emulator: Detached,
    flags: Mutex<c_uint>,
    stack_bytes: Mutex<usize>,
    reporting: Once,
}

static CONTEXTS: Table<Context> = Table::new("context");
/// The handle of each GPU's context.
static PRIMARY: Mutex<BTreeMap<Gpu, usize>> = Mutex::new(BTreeMap::new());
static OPEN_EMULATOR: OnceLock<OpenEmulator> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<c_int> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
fn symheap_take_emulator(open: OpenEmulator) {
    OPEN_EMULATOR.get_or_init(|| open);
}

const _: TakeEmulator = symheap_take_emulator;

/// The calling thread's context, unless a kernel has trapped in it.
pub fn current() -> Answer<Arc<Context>> {
    rule!(CURRENT.get() != 0, INVALID_CONTEXT, "the thread has no current context");
    let context = CONTEXTS.get(CURRENT.get())?;
    context.check().map(|()| context)
}

impl Context {
    pub fn handle(&self) -> usize {
        lock(&PRIMARY)[&self.gpu]
    }

    /// Fails for good once a kernel has trapped. symheap's kernels trap by a misaligned load.
    pub fn check(&self) -> Answer {
        let Some(failure) = self.emulator.job.failure() else { return Ok(()) };
        // To the emulator, a thread that has trapped looks like one that stays away from a barrier.
        self.reporting.call_once(|| {
            eprintln!("stand-in GPU {}: a kernel has trapped, or {}", self.gpu, failure.message)
        });
        Err(MISALIGNED_ADDRESS.into())
    }

    /// Requires this context, which owns the object of a call, to be current.
    pub fn is_current_for(&self, object: &str) -> Answer {
        let (own, current) = (self.gpu, current()?.gpu);
        rule!(
            own == current,
            INVALID_HANDLE,
            "the {object} belongs to the context of GPU {own}, and that of GPU {current} is current"
        );
        Ok(())
    }
}

calls! {
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) {
        let (gpu, mut primary) = (device::gpu_of(device)?, lock(&PRIMARY));
        if let Some(&known) = primary.get(&gpu) {
            return give(context, known);
        }
        let open = OPEN_EMULATOR.get();
        let open = open.ok_or_else(|| broken!(NOT_SUPPORTED, "the program has lent no emulator"))?;
        let new = CONTEXTS.add(Context {
            gpu,
            device,
            emulator: open(Arc::new(move |access| access::watch_kernel(gpu, access)))?,
            flags: 0.into(),
            stack_bytes: 1024.into(),
            reporting: Once::new(),
        });
        primary.insert(gpu, new);
        give(context, new)
    }

    fn cuCtxSetCurrent(context: usize) {
        if context != 0 {
            CONTEXTS.get(context)?;
        }
        CURRENT.set(context);
        Ok(())
    }

    fn cuCtxGetCurrent(context: &mut usize) {
        give(context, CURRENT.get())
    }

    fn cuCtxGetDevice(device: &mut c_int) {
        give(device, current()?.device)
    }

    fn cuCtxGetFlags(flags: &mut c_uint) {
        give(flags, *lock(&current()?.flags))
    }

    fn cuCtxSetFlags(flags: c_uint) {
        give(&mut *lock(&current()?.flags), flags)
    }

    fn cuCtxGetLimit(value: &mut usize, limit: c_int) {
        rule!(limit == cu::LIMIT_STACK, NOT_SUPPORTED, "limit {limit} is not modelled");
        give(value, *lock(&current()?.stack_bytes))
    }

    fn cuCtxSetLimit(limit: c_int, value: usize) {
        rule!(limit == cu::LIMIT_STACK, NOT_SUPPORTED, "limit {limit} is not modelled");
        give(&mut *lock(&current()?.stack_bytes), value)
    }

    fn cuCtxSynchronize() {
        let context = current()?;
        stream::finish_all(|gpu| gpu == context.gpu)?;
        context.check()
    }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int) {
        give(mode, CAPTURE_MODE.replace(*mode))
    }
}
