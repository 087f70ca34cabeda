//! The CUDA driver, loaded at run time: the few calls and constants of `cuda.h` that we use.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, ErrorKind};

const LIBRARY: &str = "libcuda.so.1";

/// A context, module, function, stream or event. The driver lets any thread use one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Object(pub usize);

/// Physical memory.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Allocation(u64);

pub const ERROR_OUT_OF_MEMORY: c_int = 2;
pub const ERROR_NOT_FOUND: c_int = 500;
pub const ERROR_NOT_READY: c_int = 600;
pub const ERROR_CAPTURE_UNSUPPORTED: c_int = 900;
pub const ERROR_CAPTURE_IMPLICIT: c_int = 906;
pub const ERROR_MISALIGNED_ADDRESS: c_int = 716;

pub const DEVICE_MULTIPROCESSORS: c_int = 16;
pub const DEVICE_MAJOR: c_int = 75;
pub const DEVICE_MINOR: c_int = 76;
pub const DEVICE_USES_HOST_POINTERS: c_int = 91;
pub const DEVICE_SHARED_BYTES: c_int = 97;
pub const DEVICE_VIRTUAL_MEMORY: c_int = 102;
pub const DEVICE_RDMA_WITH_VIRTUAL_MEMORY: c_int = 110;
pub const DEVICE_RDMA_FLUSHES: c_int = 117;
pub const DEVICE_RDMA_ORDERING: c_int = 118;
pub const DEVICE_DMA_BUF: c_int = 124;
pub const DEVICE_MPS_ENABLED: c_int = 133;
pub const PEER_ACCESS: c_int = 2;
pub const PEER_NATIVE_ATOMICS: c_int = 3;

pub const RDMA_FLUSH_BY_HOST: c_int = 1;
pub const RDMA_ORDERED_FOR_ALL: c_int = 200;
pub const RDMA_FLUSH_CURRENT_CONTEXT: c_int = 0;
pub const RDMA_FLUSH_TO_ALL: c_int = 200;

pub const FUNCTION_MAX_THREADS: c_int = 0;
pub const FUNCTION_SHARED_BYTES: c_int = 1;
pub const FUNCTION_LOCAL_BYTES: c_int = 3;
pub const FUNCTION_REGISTERS: c_int = 4;
pub const FUNCTION_MAX_DYNAMIC_SHARED: c_int = 8;
pub const FUNCTION_CARVEOUT: c_int = 9;
pub const FUNCTION_NON_PORTABLE_CLUSTERS: c_int = 14;

pub const LAUNCH_COOPERATIVE: c_int = 2;
pub const LAUNCH_CLUSTER: c_int = 4;
pub const LAUNCH_CLUSTER_POLICY: c_int = 5;
/// Programmatic stream serialization.
pub const LAUNCH_EARLY: c_int = 6;
pub const LAUNCH_PRIORITY: c_int = 8;
pub const LAUNCH_SYNC_DOMAIN: c_int = 10;
pub const CLUSTER_SPREAD: c_uint = 1;
pub const CLUSTER_LOAD_BALANCING: c_uint = 2;

pub const JIT_ERROR_LOG: c_int = 5;
pub const JIT_ERROR_LOG_BYTES: c_int = 6;
pub const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
pub const WAIT_VALUE_EQUAL: c_uint = 1;
pub const WRITE_VALUE_32: c_int = 2;
pub const WRITE_VALUE_64: c_int = 5;
/// The most operations in one call of `cuStreamBatchMemOp`.
pub const MAX_BATCH: usize = 255;
pub const LIMIT_STACK: c_int = 0;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_RELAXED: c_int = 2;
pub const REGISTER_PORTABLE_AND_MAPPED: c_uint = 3;
pub const ALLOCATION_PINNED: c_int = 1;
pub const HANDLE_FILE_DESCRIPTOR: c_int = 1;
pub const RANGE_DMA_BUF: c_int = 1;
pub const LOCATION_DEVICE: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;

pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const MEMORY_DEVICE: c_uint = 2;
pub const MEMORY_UNIFIED: c_uint = 4;

/// The source or the destination of a [`Copy2d`].
#[derive(Default)]
#[repr(C)]
pub struct Side {
    pub origin: [usize; 2],
    pub memory: c_uint,
    pub host: usize,
    pub at: usize,
    pub array: usize,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub src: Side,
    pub dst: Side,
    pub bytes: usize,
    pub rows: usize,
}

/// `CUstreamBatchMemOpParams`, as a write of a value.
#[derive(Default)]
#[repr(C)]
pub struct WriteValue {
    pub operation: c_int,
    pub at: usize,
    pub value: u64,
    pub flags: c_uint,
    pub rest: [usize; 2],
}

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location_kind: c_int,
    pub device: c_int,
    pub for_windows: usize,
    pub compression: u8,
    pub is_for_rdma: u8,
    pub unused: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location_kind: c_int,
    pub device: c_int,
    pub flags: c_int,
}

/// `CUlaunchAttribute`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_int,
    pub padding: c_int,
    pub value: [c_uint; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Object,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A driver call that failed, and its `CUresult`.
#[derive(Clone, Copy)]
pub struct DriverError {
    call: &'static str,
    pub code: c_int,
}

impl From<DriverError> for Error {
    fn from(DriverError { call, code }: DriverError) -> Self {
        if [ERROR_CAPTURE_UNSUPPORTED, ERROR_CAPTURE_IMPLICIT].contains(&code) {
            return crate::gpu::during_capture();
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver points `text` at a static string if it knows the code.
        let meaning = unsafe {
            let known =
                Driver::get().is_ok_and(|driver| driver.cuGetErrorString(code, &mut text).is_ok());
            if known { CStr::from_ptr(text).to_string_lossy() } else { "unknown".into() }
        };
        let kind =
            if code == ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::System };
        let cure = match code {
            ERROR_MISALIGNED_ADDRESS => {
                " (a kernel has faulted or its job has failed, so this process can use no GPU again)"
            }
            _ => "",
        };
        Self::new(kind, format!("CUDA error {code} in {call}: {meaning}{cure}"))
    }
}

/// The value that `call` writes through its argument.
pub fn output<T: Default>(
    call: impl FnOnce(&mut T) -> Result<(), DriverError>,
) -> Result<T, DriverError> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

macro_rules! calls {
    ($($name:ident($($arg:ident: $ty:ty),*);)*) => {
        pub struct Driver {
            pub(super) library: Library,
            $($name: unsafe extern "C" fn($($ty),*) -> c_int,)*
        }

        impl Driver {
            fn load() -> Result<Self, String> {
                crate::base::stdio::reserve_stdio();
                // SAFETY: the library is NVIDIA's driver, whose calls have these signatures.
                unsafe {
                    let library = Library::new(LIBRARY).map_err(|_| "no NVIDIA driver is installed")?;
                    let lacks = |name| format!("the NVIDIA driver lacks {name}, so it is older than CUDA 12.0");
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                        library,
                    })
                }
            }

            $(
                /// # Safety
                /// The arguments meet the requirements of this function in the CUDA driver API's
                /// manual.
                pub unsafe fn $name(&self, $($arg: $ty),*) -> Result<(), DriverError> {
                    // SAFETY: the pointer has the signature in `cuda.h`, and the arguments are
                    // valid for it, as this function requires.
                    match unsafe { (self.$name)($($arg),*) } {
                        0 => Ok(()),
                        code => Err(DriverError { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

calls! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(code: c_int, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u64; 2], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDeviceGetP2PAttribute(value: *mut c_int, attribute: c_int, from: c_int, to: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Object, device: c_int);

    cuCtxSetCurrent(context: Object);
    cuCtxGetCurrent(context: *mut Object);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxGetFlags(flags: *mut c_uint);
    cuCtxSynchronize();
    cuMemGetHandleForAddressRange(
        file: *mut c_int, at: usize, bytes: usize, kind: c_int, flags: u64
    );
    cuFlushGPUDirectRDMAWrites(target: c_int, scope: c_int);
    cuPointerGetAttributes(
        count: c_uint, attributes: *const c_int, values: *const *mut c_void, at: usize
    );
    cuCtxGetLimit(value: *mut usize, limit: c_int);
    cuCtxSetLimit(limit: c_int, value: usize);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAddressReserve(at: *mut usize, bytes: usize, align: usize, hint: usize, flags: u64);
    cuMemAddressFree(at: usize, bytes: usize);
    cuMemCreate(
        allocation: *mut Allocation, bytes: usize, properties: *const AllocationProperties, flags: u64
    );
    cuMemRetainAllocationHandle(allocation: *mut Allocation, at: usize);
    cuMemGetAddressRange_v2(start: *mut usize, bytes: *mut usize, at: usize);
    cuMemRelease(allocation: Allocation);
    cuMemMap(at: usize, bytes: usize, offset: usize, allocation: Allocation, flags: u64);
    cuMemUnmap(at: usize, bytes: usize);
    cuMemSetAccess(at: usize, bytes: usize, access: *const Access, count: usize);
    cuMemExportToShareableHandle(file: *mut c_int, allocation: Allocation, kind: c_int, flags: u64);
    cuMemImportFromShareableHandle(allocation: *mut Allocation, file: usize, kind: c_int);
    cuMemHostRegister_v2(at: usize, bytes: usize, flags: c_uint);
    cuMemHostUnregister(at: usize);
    cuMemcpyAsync(dst: usize, src: usize, bytes: usize, stream: Object);
    cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: Object);
    cuMemsetD8Async(dst: usize, value: u8, bytes: usize, stream: Object);
    cuStreamCreate(stream: *mut Object, flags: c_uint);
    cuStreamDestroy_v2(stream: Object);
    cuStreamGetId(stream: Object, id: *mut u64);
    cuStreamWaitValue32_v2(stream: Object, at: usize, value: u32, flags: c_uint);
    cuStreamBatchMemOp_v2(stream: Object, count: c_uint, batch: *const WriteValue, flags: c_uint);
    cuStreamGetCtx(stream: Object, context: *mut Object);
    cuStreamIsCapturing(stream: Object, status: *mut c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuStreamQuery(stream: Object);
    cuStreamSynchronize(stream: Object);
    cuEventCreate(event: *mut Object, flags: c_uint);
    cuEventDestroy_v2(event: Object);
    cuEventRecord(event: Object, stream: Object);
    cuEventElapsedTime(milliseconds: *mut f32, start: Object, end: Object);
    cuModuleLoadDataEx(
        module: *mut Object, image: *const c_char, count: c_uint,
        options: *const c_int, values: *mut usize
    );
    cuModuleUnload(module: Object);
    cuModuleGetFunction(function: *mut Object, module: Object, name: *const c_char);
    cuModuleGetGlobal_v2(at: *mut usize, bytes: *mut usize, module: Object, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: Object);
    cuFuncSetAttribute(function: Object, attribute: c_int, value: c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: Object, threads: c_int, shared_bytes: usize
    );
    cuOccupancyMaxActiveClusters(
        clusters: *mut c_int, function: Object, config: *const LaunchConfig
    );
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Object, parameters: *const *const c_void,
        extra: *const c_void
    );
}

impl Driver {
    /// The driver, or why there is none.
    pub fn get() -> Result<&'static Self, &'static str> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let load = || Self::load().inspect(super::software::lend_emulator);
        DRIVER.get_or_init(load).as_ref().map_err(String::as_str)
    }

    /// Whether anything in this process has loaded the driver.
    pub fn is_loaded() -> bool {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initialiser runs.
        unsafe {
            libloading::os::unix::Library::open(Some(LIBRARY), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
        }
        .is_ok()
    }

    /// Makes `cudaMemset` and `cudaMemcpy` in the current context return only when they are
    /// complete, as NVSHMEM does. A later barrier could otherwise overtake them. Drivers before
    /// CUDA 12.1 cannot do this.
    pub fn make_blocking_copies_block(&self) -> Result<(), DriverError> {
        const CALL: &str = "cuCtxSetFlags";
        // SAFETY: the call has this signature in `cuda.h`, and `cuCtxGetFlags` writes one integer.
        unsafe {
            let Ok(set) = self.library.get::<unsafe extern "C" fn(c_uint) -> c_int>(CALL) else {
                return Ok(());
            };
            match set(output(|flags| self.cuCtxGetFlags(flags))? | CONTEXT_SYNC_MEMOPS) {
                0 => Ok(()),
                code => Err(DriverError { call: CALL, code }),
            }
        }
    }

    /// A property of `device`, or 0 if this driver does not know it.
    pub fn attribute(&self, attribute: c_int, device: c_int) -> usize {
        // SAFETY: the call writes one integer to `value`.
        output(|value| unsafe { self.cuDeviceGetAttribute(value, attribute, device) }).unwrap_or(0)
            as usize
    }

    /// Whether device `from` has the peer-to-peer `attribute` towards device `to`.
    pub fn links(&self, attribute: c_int, from: c_int, to: c_int) -> bool {
        // SAFETY: the call writes one integer to `value`.
        from == to
            || output(|value| unsafe { self.cuDeviceGetP2PAttribute(value, attribute, from, to) })
                .unwrap_or(0)
                != 0
    }
}
