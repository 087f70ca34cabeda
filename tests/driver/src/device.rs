//! Starting the driver, and asking about its devices.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};

use symheap_core::gpu::cuda::driver as cu;

use crate::machine::{self, Gpu, MACHINE};
use crate::rules::{Answer, CODES, INVALID_VALUE, NO_DEVICE, give};

/// There are few, since the built-in kernels' grids grow with their number.
pub const MULTIPROCESSORS: usize = 4;
pub const SHARED_BYTES: c_int = 227 << 10;

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

pub fn is_initialised() -> bool {
    IS_INITIALISED.load(Ordering::Relaxed)
}

pub fn gpu_of(device: c_int) -> Answer<Gpu> {
    let gpu = MACHINE.visible.get(device as usize).copied();
    gpu.ok_or_else(|| broken!(INVALID_DEVICE, "this process has no device {device}"))
}

calls! {
    fn cuInit(flags: c_uint) {
        rule!(flags == 0, INVALID_VALUE, "the flags are not 0");
        MACHINE.visible.first().ok_or(NO_DEVICE)?;
        IS_INITIALISED.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(version: &mut c_int) {
        give(version, MACHINE.version)
    }

    fn cuGetErrorString(code: c_int, text: &mut *const c_char) {
        give(text, CODES.iter().find(|known| known.0 == code).ok_or(INVALID_VALUE)?.1.as_ptr())
    }

    fn cuDeviceGetCount(count: &mut c_int) {
        give(count, MACHINE.visible.len() as c_int)
    }

    fn cuDeviceGetName(name: *mut u8, len: c_int, device: c_int) {
        let text = format!("stand-in GPU {}\0", gpu_of(device)?);
        // SAFETY: `name` has room for `len` bytes.
        unsafe { name.copy_from(text.as_ptr(), text.len().min(len as usize)) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int) {
        give(uuid, machine::uuid(gpu_of(device)?))
    }

    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) {
        gpu_of(device)?;
        give(value, match attribute {
            cu::DEVICE_MULTIPROCESSORS => MULTIPROCESSORS as c_int,
            cu::DEVICE_MAJOR => 9,
            cu::DEVICE_MINOR => 0,
            cu::DEVICE_RDMA_WITH_VIRTUAL_MEMORY | cu::DEVICE_RDMA_FLUSHES | cu::DEVICE_DMA_BUF => MACHINE.has_gpudirect.into(),
            cu::DEVICE_RDMA_ORDERING => 0,
            cu::DEVICE_USES_HOST_POINTERS | cu::DEVICE_VIRTUAL_MEMORY => 1,
            cu::DEVICE_SHARED_BYTES => SHARED_BYTES,
            cu::DEVICE_MPS_ENABLED if MACHINE.version < 12030 => return Err(INVALID_VALUE.into()),
            cu::DEVICE_MPS_ENABLED => MACHINE.has_mps.into(),
            _ => return Err(broken!(NOT_SUPPORTED, "attribute {attribute} is not modelled")),
        })
    }

    fn cuDeviceGetP2PAttribute(value: &mut c_int, attribute: c_int, from: c_int, to: c_int) {
        let (from, to) = (gpu_of(from)?, gpu_of(to)?);
        rule!(from != to, INVALID_DEVICE, "both devices are the same");
        give(value, match attribute {
            cu::PEER_ACCESS => MACHINE.has_access(from, to).into(),
            cu::PEER_NATIVE_ATOMICS => MACHINE.has_atomics(from, to).into(),
            _ => return Err(broken!(NOT_SUPPORTED, "attribute {attribute} is not modelled")),
        })
    }
}
