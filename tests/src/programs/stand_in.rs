//! Programs that break the stand-in driver's rules on purpose.
//!
//! They run on three GPUs. The first two have peer access without atomics, and the third has none.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::ptr::null;

use symheap::{Context, ErrorKind, Launch};
use symheap_core::gpu::cuda::code;
use symheap_core::gpu::cuda::driver::{
    self as cu, Allocation, Driver, DriverError, Object, output,
};

use super::assert_error;
use crate::kernels::topology as kernels;

pub const LINKS: &str = "am-,ma-,--a";
const GRANULE: usize = 2 << 20;

pub fn main(name: &str, number: usize) -> symheap::Result<()> {
    // Opening a GPU initialises the driver, and makes the first context current.
    let ctx = Context::init()?;
    ctx.gpu()?;
    let driver = Driver::get().expect("the GPU is open");
    // SAFETY: the driver is the stand-in, which refuses each of these misuses, or ends the process.
    unsafe {
        match name {
            "memory" => memory(driver),
            "contexts" => contexts(driver),
            "launches" => launches(driver),
            "export" => export(driver),
            "trap" => trap(&ctx, driver),
            "import" => import(driver, number),
            "host" => ctx.alloc::<u32>(1).map(|word| word.as_ptr().write_volatile(1)),
            target => {
                let at = target_of_kernel(driver, target)?;
                ctx.load(kernels::trespass)?.launch(Launch::new(1, 1), (at, number as u32))?;
                ctx.synchronize()
            }
        }
    }
}

/// Checks that a call has failed with `code`, and that the only broken rule since the last check
/// has these `words`.
#[track_caller]
fn breaks<T>(result: Result<T, DriverError>, code: c_int, words: &str) {
    let log = std::env::var_os("STAND_IN_LOG").expect("the stand-in has a log");
    let rules = std::fs::read_to_string(&log).expect("the log can be read");
    assert_eq!(result.err().map(|error| error.code), Some(code), "{words}");
    assert!(rules.lines().count() == 1 && rules.contains(words), "{words:?} is not {rules:?}");
    std::fs::write(log, "").expect("the log can be emptied");
}

fn create(
    driver: &Driver,
    device: c_int,
    bytes: usize,
    handle_types: c_int,
) -> Result<Allocation, DriverError> {
    let (kind, location_kind) = (cu::ALLOCATION_PINNED, cu::LOCATION_DEVICE);
    let properties = cu::AllocationProperties {
        kind,
        handle_types,
        location_kind,
        device,
        ..Default::default()
    };
    // SAFETY: the call writes one handle.
    output(|allocation| unsafe { driver.cuMemCreate(allocation, bytes, &properties, 0) })
}

fn allow(driver: &Driver, at: usize, bytes: usize, device: c_int) -> Result<(), DriverError> {
    let access =
        cu::Access { location_kind: cu::LOCATION_DEVICE, device, flags: cu::ACCESS_READ_WRITE };
    // SAFETY: the call reads one descriptor.
    unsafe { driver.cuMemSetAccess(at, bytes, &access, 1) }
}

/// Reserves four granules, and maps memory of `device` at the first two.
fn mapped(driver: &Driver, device: c_int) -> Result<usize, DriverError> {
    // SAFETY: the first call writes one address, and the second maps at that new reservation.
    unsafe {
        let at = output(|at| driver.cuMemAddressReserve(at, 4 * GRANULE, 0, 0, 0))?;
        driver.cuMemMap(at, 2 * GRANULE, 0, create(driver, device, 2 * GRANULE, 0)?, 0).map(|()| at)
    }
}

/// Maps a granule of memory that other processes could share, as the host heap is.
fn shared_host_memory() -> usize {
    let (rights, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new.
    unsafe { libc::mmap(std::ptr::null_mut(), GRANULE, rights, flags, -1, 0) as usize }
}

/// # Safety
/// The driver is the stand-in.
unsafe fn memory(driver: &Driver) -> symheap::Result<()> {
    // SAFETY: the stand-in refuses each misuse, and the other calls use only what is made here.
    unsafe {
        let stream = output(|stream| driver.cuStreamCreate(stream, cu::STREAM_NON_BLOCKING))?;
        let (at, small, host) =
            (mapped(driver, 1)?, create(driver, 0, GRANULE, 0)?, shared_host_memory());
        let spare = at + 2 * GRANULE;
        breaks(create(driver, 0, 4096, 0), 1, "not a multiple of the granularity");
        breaks(create(driver, 3, GRANULE, 0), 101, "has no device 3");
        breaks(driver.cuMemMap(spare + 4096, GRANULE, 0, small, 0), 1, "granularity");
        breaks(driver.cuMemMap(spare, 2 * GRANULE, 0, small, 0), 1, "does not fit the allocation");
        breaks(driver.cuMemMap(at, GRANULE, 0, small, 0), 1, "already mapped");
        breaks(driver.cuMemMap(GRANULE, GRANULE, 0, small, 0), 1, "not within one reservation");
        breaks(allow(driver, spare, GRANULE, 0), 1, "is mapped");
        breaks(allow(driver, at, 2 * GRANULE, 2), 101, "GPU 2 has no peer access to GPU 1");
        let export = output(|file| {
            driver.cuMemExportToShareableHandle(file, small, cu::HANDLE_FILE_DESCRIPTOR, 0)
        });
        breaks(export, 1, "not made for this type of handle");

        breaks(driver.cuMemcpyAsync(at, host, 8, stream), 1, "GPU 0 has not been given access");
        allow(driver, at, 2 * GRANULE, 0)?;
        driver.cuMemcpyAsync(at, host, 8, stream)?;
        breaks(driver.cuMemcpyAsync(host, spare - 4, 8, stream), 1, "is mapped or registered");
        breaks(driver.cuMemsetD8Async(host, 0, 8, stream), 1, "is mapped or registered");
        let write =
            cu::WriteValue { operation: cu::WRITE_VALUE_64, at: at + 4, ..Default::default() };
        breaks(driver.cuStreamBatchMemOp_v2(stream, 1, &write, 0), 1, "not aligned");

        let flags = cu::REGISTER_PORTABLE_AND_MAPPED;
        driver.cuMemHostRegister_v2(host, GRANULE / 2, flags)?;
        breaks(driver.cuMemHostRegister_v2(host, GRANULE, flags), 712, "overlaps a registration");
        breaks(driver.cuMemHostRegister_v2(at, GRANULE, flags), 1, "not writable host memory");
        breaks(driver.cuMemcpyAsync(at, host, GRANULE, stream), 1, "is mapped or registered");
        breaks(driver.cuMemHostUnregister(host + GRANULE / 4), 713, "no registration");

        breaks(driver.cuMemUnmap(at, GRANULE), 1, "only a part of a mapping");
        breaks(driver.cuMemAddressFree(at, 4 * GRANULE), 1, "still has mappings");
        driver.cuMemUnmap(at, 2 * GRANULE)?;
        breaks(driver.cuMemAddressFree(at, GRANULE), 1, "not one whole reservation");
        driver.cuMemAddressFree(at, 4 * GRANULE)?;
        driver.cuMemRelease(small)?;
        breaks(driver.cuMemRelease(small), 400, "not a live allocation");
    }
    Ok(())
}

/// Loads the PTX of a kernel for sm_80 or sm_90 into the current context.
fn load(driver: &Driver, sm_90: bool) -> symheap::Result<Result<Object, DriverError>> {
    let ptx = code::loadable(kernels::trespass().image(), sm_90)?;
    let (text, values) = (ptx.as_ptr().cast(), std::ptr::null_mut());
    // SAFETY: the PTX ends with a zero, there are no options, and the call writes one handle.
    Ok(output(|module| unsafe { driver.cuModuleLoadDataEx(module, text, 0, null(), values) }))
}

/// # Safety
/// The driver is the stand-in.
unsafe fn contexts(driver: &Driver) -> symheap::Result<()> {
    // SAFETY: the stand-in refuses each misuse, and the other calls use only what is made here.
    unsafe {
        let new_stream = || output(|stream| driver.cuStreamCreate(stream, cu::STREAM_NON_BLOCKING));
        let (stream, module) = (new_stream()?, load(driver, false)??);
        let event = output(|event| driver.cuEventCreate(event, 0))?;
        let elsewhere = std::thread::scope(|scope| scope.spawn(new_stream).join());
        breaks(elsewhere.expect("it does not panic"), 201, "no current context");
        breaks(
            output(|time| driver.cuEventElapsedTime(time, event, event)),
            400,
            "not been recorded",
        );
        let link = output(|has| driver.cuDeviceGetP2PAttribute(has, cu::PEER_ACCESS, 1, 1));
        breaks(link, 101, "both devices are the same");

        driver.cuCtxSetCurrent(output(|context| driver.cuDevicePrimaryCtxRetain(context, 1))?)?;
        let second = new_stream()?;
        breaks(driver.cuStreamQuery(stream), 400, "the stream belongs to the context of GPU 0");
        breaks(driver.cuEventRecord(event, second), 400, "the event belongs to");
        breaks(driver.cuModuleUnload(module), 400, "the module belongs to");
        driver.cuStreamDestroy_v2(second)?;
        breaks(driver.cuStreamQuery(second), 400, "not a live stream");
    }
    Ok(())
}

/// Also checks what a driver for CUDA 12.0 lacks.
///
/// # Safety
/// The driver is the stand-in.
unsafe fn launches(driver: &Driver) -> symheap::Result<()> {
    // SAFETY: the stand-in refuses each launch before it reads the parameter.
    unsafe {
        breaks(load(driver, true)?, 222, "the PTX is newer than the driver");
        let mps = output(|has| driver.cuDeviceGetAttribute(has, cu::DEVICE_MPS_ENABLED, 0));
        assert!(mps.is_err_and(|error| error.code == 1));
        let library = libloading::Library::new("libcuda.so.1").expect("it is loaded");
        assert!(library.get::<fn()>("cuCtxSetFlags").is_err());

        let (module, entry) = (load(driver, false)??, c"trespass_kernel".as_ptr());
        let function = output(|function| driver.cuModuleGetFunction(function, module, entry))?;
        let stream = output(|stream| driver.cuStreamCreate(stream, cu::STREAM_NON_BLOCKING))?;
        let cooperative =
            cu::LaunchAttribute { id: cu::LAUNCH_COOPERATIVE, value: [1; 16], padding: 0 };
        let launch = |blocks, threads, shared_bytes| {
            let (grid, block, attributes) =
                ([blocks, 1, 1], [threads, 1, 1], &raw const cooperative);
            let config = cu::LaunchConfig {
                grid,
                block,
                shared_bytes,
                stream,
                attributes,
                attribute_count: 1,
            };
            driver.cuLaunchKernelEx(&config, function, &null(), null())
        };
        breaks(launch(1, 1, 0), 801, "has no native code");
        let take =
            library.get::<symheap_core::gpu::cuda::software::TakeKernel>("symheap_take_kernel");
        take.expect("the stand-in exports it")(function, kernels::trespass().image());
        breaks(launch(1, 2000, 0), 1, "cannot have a block");
        breaks(launch(1, 1, 64 << 10), 1, "limit of shared memory has not been raised");
        breaks(launch(9, 1024, 0), 720, "do not fit at once");
    }
    Ok(())
}

/// Makes a kernel index an empty array, which leaves its context unusable.
fn trap(ctx: &Context, driver: &Driver) -> symheap::Result<()> {
    let word = ctx.alloc(1)?;
    ctx.load(kernels::look_around)?.launch(Launch::new(1, 1), (&word, word.slice(..0)))?;
    assert_error(ctx.synchronize(), ErrorKind::Aborted, &["index 0 is out of bounds"]);
    // SAFETY: the context is current, and the second call writes one integer.
    let later = unsafe { [driver.cuCtxSynchronize(), driver.cuCtxGetDevice(&mut 0)] };
    assert_eq!(later.map(|result| result.err().map(|error| error.code)), [Some(716); 2]);
    Ok(())
}

/// Exports memory of GPU 1, and runs `import` where `CUDA_VISIBLE_DEVICES` hides that GPU, and
/// where a cgroup does.
fn export(driver: &Driver) -> symheap::Result<()> {
    let (kind, folder) =
        (cu::HANDLE_FILE_DESCRIPTOR, symheap_core::base::settings::device_folder());
    let allocation = create(driver, 1, GRANULE, kind)?;
    // SAFETY: the calls write one UUID and one descriptor, whose copy the children inherit.
    let (uuid, file) = unsafe {
        let file = output(|file| driver.cuMemExportToShareableHandle(file, allocation, kind, 0))?;
        (output(|uuid| driver.cuDeviceGetUuid_v2(uuid, 1))?, libc::dup(file))
    };
    let hex: String = bytemuck::bytes_of(&uuid).iter().map(|byte| format!("{byte:02x}")).collect();
    let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-");
    for (variable, value) in [
        ("CUDA_VISIBLE_DEVICES", "0".into()),
        ("SYMHEAP_DEVICE_FILES", folder.with_file_name("cgroup0")),
    ] {
        print!("with {variable}: ");
        let mut child = std::process::Command::new(std::env::current_exe().expect("it has a path"));
        child.args(["--program", "stand_in:import", &file.to_string()]).env(variable, value);
        let ended = child.env("SUITE_UUID", format!("GPU-{uuid}")).output().expect("it starts");
        println!("{}", String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()));
    }
    Ok(())
}

fn import(driver: &Driver, file: usize) -> symheap::Result<()> {
    type ByUuid = extern "C" fn(*const c_char, &mut usize) -> c_uint;
    let uuid = CString::new(std::env::var("SUITE_UUID").unwrap_or_default()).unwrap_or_default();
    // SAFETY: the calls have these signatures in `nvml.h`, and each writes one value.
    unsafe {
        let count = output(|count| driver.cuDeviceGetCount(count))?;
        let imported = output(|to| {
            driver.cuMemImportFromShareableHandle(to, file, cu::HANDLE_FILE_DESCRIPTOR)
        });
        let nvml = libloading::Library::new("libnvidia-ml.so.1").expect("the stand-in is NVML too");
        nvml.get::<extern "C" fn() -> c_uint>("nvmlInit_v2").expect("it has the call")();
        let found = nvml.get::<ByUuid>("nvmlDeviceGetHandleByUUID").expect("it has the call")(
            uuid.as_ptr(),
            &mut 0,
        );
        println!(
            "{count} GPU, import gives {}, NVML gives {found}",
            imported.map_or_else(|error| error.code, |_| 0)
        );
    }
    Ok(())
}

/// The address of a word for a kernel on GPU 0.
fn target_of_kernel(driver: &Driver, name: &str) -> symheap::Result<usize> {
    let at = if name.ends_with("peer") { mapped(driver, 1)? } else { shared_host_memory() };
    match name {
        "peer" => allow(driver, at, 2 * GRANULE, 0)?,
        "pinned" => {
            let flags = cu::REGISTER_PORTABLE_AND_MAPPED;
            // SAFETY: the memory is never unmapped.
            unsafe { driver.cuMemHostRegister_v2(at, GRANULE, flags) }?
        }
        _ => {}
    }
    Ok(at)
}
