//! GPUDirect RDMA: mapping device memory for the strict provider's NIC, and flushing its writes.

use std::ffi::c_int;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::ptr::null_mut;
use std::sync::Once;

use rustix::mm::{MapFlags, ProtFlags, mmap};
use symheap_core::gpu::cuda::driver as cu;

use crate::access::addresses;
use crate::machine::{Gpu, MACHINE};
use crate::rules::{Answer, NOT_SUPPORTED, OUT_OF_MEMORY, give};
use crate::{context, device};

/// The file of the allocation that has the `bytes` at `at`, with its position there, and its GPU.
fn for_rdma(at: usize, bytes: usize) -> Answer<(File, u64, Gpu)> {
    MACHINE.has_gpudirect.then_some(()).ok_or(NOT_SUPPORTED)?;
    let region = addresses().regions.get(&at).filter(|one| at + bytes <= one.range.end).cloned();
    let found = region.and_then(|one| Some((one.allocation?, (at - one.range.start) as u64)));
    let (allocation, offset) = found.ok_or_else(|| {
        broken!(INVALID_VALUE, "{at:#x} and its {bytes} bytes are not in one allocation")
    })?;
    rule!(allocation.is_for_rdma, INVALID_VALUE, "the allocation was not made for RDMA");
    let path = format!("/proc/self/fd/{}", allocation.file.as_raw_fd());
    let mut file = File::options().read(true).write(true).open(path).map_err(|_| OUT_OF_MEMORY)?;
    file.seek(SeekFrom::Start(offset)).map_err(|_| OUT_OF_MEMORY)?;
    Ok((file, offset, allocation.gpu))
}

calls! {
    fn cuMemGetHandleForAddressRange(file: &mut c_int, at: usize, bytes: usize, kind: c_int, flags: u64) {
        context::current()?;
        rule!((kind, flags) == (cu::RANGE_DMA_BUF, 0), INVALID_VALUE, "it is no plain dma-buf");
        give(file, for_rdma(at, bytes)?.0.into_raw_fd())
    }

    // Like a real NIC's, the mapping keeps its pages when the range is unmapped or mapped anew.
    fn stand_in_pin(mapping: &mut usize, at: usize, bytes: usize, device: c_int) {
        let (file, offset, gpu) = for_rdma(at, bytes)?;
        rule!(gpu == device::gpu_of(device)?, INVALID_VALUE, "the memory is another GPU's");
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, so it replaces nothing.
        let start = unsafe { mmap(null_mut(), bytes, rights, MapFlags::SHARED, &file, offset) };
        give(mapping, start.map_err(|_| OUT_OF_MEMORY)? as usize)
    }

    // The NIC's writes are visible at once here, so a test can only see that they are flushed.
    fn cuFlushGPUDirectRDMAWrites(_target: c_int, _scope: c_int) {
        static FIRST: Once = Once::new();
        rule!(MACHINE.has_gpudirect, NOT_SUPPORTED, "the GPU has no GPUDirect RDMA");
        FIRST.call_once(|| eprintln!("stand-in: flushed the NIC's writes"));
        context::current().map(drop)
    }
}
