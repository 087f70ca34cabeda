//! GPUDirect RDMA: mapping device memory for the strict provider's NIC, and flushing its writes.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Once;

use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::access::addresses;
use crate::machine::MACHINE;
use crate::rules::{NOT_SUPPORTED, OUT_OF_MEMORY, give};
use crate::{context, device};

calls! {
    // Like a real NIC's, the mapping keeps its pages when the range is unmapped or mapped anew.
    fn stand_in_pin(mapping: &mut usize, at: usize, bytes: usize, device: c_int) {
        MACHINE.has_gpudirect.then_some(()).ok_or(NOT_SUPPORTED)?;
        let region = addresses().regions.get(&at).filter(|one| at + bytes <= one.range.end).cloned();
        let found = region.and_then(|one| Some((one.allocation?, at - one.range.start)));
        let (allocation, offset) =
            found.ok_or_else(|| broken!(INVALID_VALUE, "{at:#x} and its {bytes} bytes are not in one allocation"))?;
        rule!(allocation.gpu == device::gpu_of(device)?, INVALID_VALUE, "the memory is another GPU's");
        rule!(allocation.is_for_rdma, INVALID_VALUE, "the allocation was not made for RDMA");
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, so it replaces nothing.
        let start = unsafe { mmap(null_mut(), bytes, rights, MapFlags::SHARED, &allocation.file, offset as u64) };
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
