//! Virtual memory management, and the registration of host memory.

use std::ffi::{c_int, c_uint};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{BorrowedFd, IntoRawFd};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use symheap_core::gpu::cuda::driver as cu;

use crate::access::{Addresses, Region, addresses, addresses_mut, host_mappings};
use crate::handles::Table;
use crate::machine::{Gpu, MACHINE};
use crate::rules::{Answer, INVALID_DEVICE, INVALID_VALUE, NOT_FOUND, OUT_OF_MEMORY, give};
use crate::{context, device, host_access, stream};

const GRANULARITY: usize = 2 << 20;
const GPU_BYTES: usize = 16 << 30;
/// An allocation's file has this name, followed by its GPU. That tells an importer whose it is.
const FILE_NAME: &str = "memory of stand-in GPU ";
const MEMORY_HOST: c_uint = 1;
const REGISTER_PORTABLE: c_uint = 1;

pub struct Allocation {
    pub gpu: Gpu,
    pub file: File,
    bytes: usize,
    is_exportable: bool,
    pub is_for_rdma: bool,
}

static ALLOCATIONS: Table<Allocation> = Table::new("allocation");

/// What is left of the GPU's memory, counting only this process's allocations.
fn free_bytes(gpu: Gpu) -> usize {
    let own = ALLOCATIONS.all().into_iter().filter(|allocation| allocation.gpu == gpu);
    GPU_BYTES.saturating_sub(own.map(|allocation| allocation.bytes).sum())
}

fn granular(what: &str, value: usize) -> Answer {
    let is_granular = value.is_multiple_of(GRANULARITY);
    rule!(is_granular, INVALID_VALUE, "the {what} {value:#x} is not a multiple of the granularity");
    Ok(())
}

fn gpu_at(kind: c_int, device: c_int) -> Answer<Gpu> {
    rule!(kind == cu::LOCATION_DEVICE, NOT_SUPPORTED, "location type {kind} is not modelled");
    device::gpu_of(device)
}

/// Makes `bytes` inaccessible, at `at` or as near as the `placement` asks.
///
/// # Safety
/// A fixed placement replaces only the driver's own mappings.
unsafe fn reserve(at: usize, bytes: usize, placement: MapFlags) -> Answer<usize> {
    let flags = placement | MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: nothing of the program is replaced, as this function requires.
    let start = unsafe { mmap_anonymous(at as _, bytes, ProtFlags::empty(), flags) };
    Ok(start.map_err(|_| OUT_OF_MEMORY)? as usize)
}

impl Addresses {
    /// The mappings of device memory that make up exactly `range`.
    fn whole_mappings(&self, range: &Range<usize>) -> Answer<Vec<Region>> {
        let is_mapped = self.reserved.overlaps(range) && self.regions.gaps(range).next().is_none();
        rule!(is_mapped, INVALID_VALUE, "not all of {range:x?} is mapped");
        let all: Vec<_> = self.regions.overlapping(range).map(|(_, one)| one.clone()).collect();
        let is_whole = *range == (all[0].range.start..all[all.len() - 1].range.end);
        rule!(is_whole, INVALID_VALUE, "{range:x?} has only a part of a mapping");
        Ok(all)
    }

    fn add(&mut self, region: Region) {
        self.regions.insert(region.range.clone(), region);
    }
}

calls! {
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        *total = GPU_BYTES;
        give(free, free_bytes(context::current()?.gpu))
    }

    fn cuMemAddressReserve(at: &mut usize, bytes: usize, align: usize, hint: usize, _flags: u64) {
        let in_pages = bytes > 0 && (bytes | hint).is_multiple_of(rustix::param::page_size());
        rule!(in_pages, INVALID_VALUE, "the size or the address is not a number of pages");
        let align = if align == 0 { GRANULARITY } else { align };
        rule!(align.is_power_of_two(), INVALID_VALUE, "the alignment is not a power of two");
        // SAFETY: the mapping is new, and only its own spare ends are unmapped.
        let start = unsafe {
            let wide = reserve(hint, bytes + align, MapFlags::empty())?;
            let start = wide.next_multiple_of(align);
            let _ = munmap(wide as _, start - wide);
            let _ = munmap((start + bytes) as _, wide + align - start);
            start
        };
        addresses_mut().reserved.insert(start..start + bytes, start);
        give(at, start)
    }

    fn cuMemAddressFree(at: usize, bytes: usize) {
        let (range, mut addresses) = (at..at + bytes, addresses_mut());
        let is_whole = addresses.reserved.get_key_value(&at).is_some_and(|(one, _)| *one == range);
        rule!(is_whole, INVALID_VALUE, "{range:x?} is not one whole reservation");
        rule!(!addresses.regions.overlaps(&range), INVALID_VALUE, "{range:x?} still has mappings");
        addresses.reserved.remove(range);
        // SAFETY: the range is a reservation of the driver, with nothing in it.
        Ok(unsafe { munmap(at as _, bytes) }.map_err(|_| INVALID_VALUE)?)
    }

    fn cuMemCreate(handle: &mut usize, bytes: usize, kind: &cu::AllocationProperties, _flags: u64) {
        granular("size", bytes)?;
        let is_valid = bytes > 0 && kind.kind == cu::ALLOCATION_PINNED;
        rule!(is_valid, INVALID_VALUE, "the allocation is empty or not pinned");
        let gpu = gpu_at(kind.location_kind, kind.device)?;
        let file = memfd_create(format!("{FILE_NAME}{gpu}"), MemfdFlags::CLOEXEC).map(File::from);
        let fits = |file: &File| bytes <= free_bytes(gpu) && file.set_len(bytes as u64).is_ok();
        let file = file.ok().filter(fits).ok_or(OUT_OF_MEMORY)?;
        let is_exportable = kind.handle_types & cu::HANDLE_FILE_DESCRIPTOR != 0;
        let is_for_rdma = kind.is_for_rdma != 0;
        let is_possible = MACHINE.has_gpudirect || !is_for_rdma;
        rule!(is_possible, INVALID_DEVICE, "the GPU has no GPUDirect RDMA");
        give(handle, ALLOCATIONS.add(Allocation { gpu, file, bytes, is_exportable, is_for_rdma }))
    }

    fn cuMemRelease(handle: usize) {
        ALLOCATIONS.remove(handle)
    }

    fn cuMemRetainAllocationHandle(handle: &mut usize, at: usize) {
        let allocation = addresses().regions.get(&at).and_then(|one| one.allocation.clone());
        give(handle, ALLOCATIONS.add(allocation.ok_or(INVALID_VALUE)?))
    }

    fn cuMemGetAddressRange_v2(start: &mut usize, bytes: &mut usize, at: usize) {
        context::current()?;
        let range = addresses().regions.get(&at).ok_or(NOT_FOUND)?.range.clone();
        *start = range.start;
        give(bytes, range.len())
    }

    fn cuMemExportToShareableHandle(file: &mut c_int, handle: usize, kind: c_int, _flags: u64) {
        let allocation = ALLOCATIONS.get(handle)?;
        let was_asked_for = allocation.is_exportable && kind == cu::HANDLE_FILE_DESCRIPTOR;
        rule!(was_asked_for, INVALID_VALUE, "the allocation was not made for this type of handle");
        give(file, allocation.file.try_clone().map_err(|_| OUT_OF_MEMORY)?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(handle: &mut usize, file: usize, kind: c_int) {
        rule!(kind == cu::HANDLE_FILE_DESCRIPTOR, NOT_SUPPORTED, "type {kind} is not modelled");
        let open = || {
            let link = fs::read_link(format!("/proc/self/fd/{file}")).ok()?;
            let gpu = link.to_str()?.split_once(FILE_NAME)?.1.split(' ').next()?.parse().ok()?;
            // SAFETY: the descriptor is open, since it has a link.
            let file = unsafe { BorrowedFd::borrow_raw(file as c_int) };
            let file = File::from(file.try_clone_to_owned().ok()?);
            let bytes = file.metadata().ok()?.len() as usize;
            Some(Allocation { gpu, file, bytes, is_exportable: false, is_for_rdma: false })
        };
        let allocation = open().ok_or_else(|| broken!(INVALID_VALUE, "the file is no allocation"))?;
        // A GPU that only `CUDA_VISIBLE_DEVICES` hides can be imported from.
        MACHINE.cgroup.iter().find(|&&gpu| gpu == allocation.gpu).ok_or(INVALID_DEVICE)?;
        give(handle, ALLOCATIONS.add(allocation))
    }

    fn cuMemMap(at: usize, bytes: usize, offset: usize, handle: usize, _flags: u64) {
        let (allocation, range) = (ALLOCATIONS.get(handle)?, at..at + bytes);
        granular("address", at).and(granular("size", bytes))?;
        let fits = offset == 0 && (1..=allocation.bytes).contains(&bytes);
        rule!(fits, INVALID_VALUE, "the offset is not 0, or the size does not fit the allocation");
        let mut addresses = addresses_mut();
        let reservation = addresses.reserved.get_key_value(&at);
        let is_reserved = reservation.is_some_and(|(one, _)| range.end <= one.end);
        rule!(is_reserved, INVALID_VALUE, "{range:x?} is not within one reservation");
        rule!(!addresses.regions.overlaps(&range), INVALID_VALUE, "{range:x?} is already mapped");
        // SAFETY: the range is an unused part of a reservation of the driver.
        unsafe {
            let (flags, file) = (MapFlags::SHARED | MapFlags::FIXED, &allocation.file);
            mmap(at as _, bytes, ProtFlags::empty(), flags, file, 0).map_err(|_| OUT_OF_MEMORY)?;
            host_access::open_to_gpus(&range);
        }
        addresses.add(Region { range, allocation: Some(allocation), users: vec![] });
        Ok(())
    }

    fn cuMemSetAccess(at: usize, bytes: usize, list: *const cu::Access, count: usize) {
        let mut addresses = addresses_mut();
        // SAFETY: the list has `count` entries.
        for access in unsafe { std::slice::from_raw_parts(list, count) } {
            let gpu = gpu_at(access.location_kind, access.device)?;
            let is_full = access.flags == cu::ACCESS_READ_WRITE;
            rule!(is_full, NOT_SUPPORTED, "only access to both read and write is modelled");
            for mut region in addresses.whole_mappings(&(at..at + bytes))? {
                let owner = region.allocation.as_ref().expect("it is device memory").gpu;
                let is_peer = MACHINE.has_access(gpu, owner);
                rule!(is_peer, INVALID_DEVICE, "GPU {gpu} has no peer access to GPU {owner}");
                region.users.push(gpu);
                addresses.regions.remove(region.range.clone());
                addresses.add(region);
            }
        }
        Ok(())
    }

    fn cuMemUnmap(at: usize, bytes: usize) {
        let mappings = addresses().whole_mappings(&(at..at + bytes))?;
        // The call is synchronous.
        stream::finish_all(|gpu| mappings.iter().any(|one| one.users.contains(&gpu)))?;
        addresses_mut().regions.remove(at..at + bytes);
        // SAFETY: the range consists of mappings of the driver.
        unsafe { reserve(at, bytes, MapFlags::FIXED) }.map(drop)
    }

    fn cuMemHostRegister_v2(at: usize, bytes: usize, flags: c_uint) {
        let (own, range) = (context::current()?.gpu, at..at + bytes);
        let writable = host_mappings(|rights| rights.starts_with("rw"));
        let mut addresses = addresses_mut();
        let is_host = bytes > 0 && !addresses.reserved.overlaps(&range);
        let is_valid = is_host && writable.gaps(&range).next().is_none();
        rule!(is_valid, INVALID_VALUE, "{range:x?} is not writable host memory");
        let is_new = !addresses.regions.overlaps(&range);
        rule!(is_new, ALREADY_REGISTERED, "{range:x?} overlaps a registration");
        let is_portable = flags & REGISTER_PORTABLE != 0;
        let users = if is_portable { MACHINE.visible.clone() } else { vec![own] };
        addresses.add(Region { range, allocation: None, users });
        Ok(())
    }

    fn cuMemHostUnregister(at: usize) {
        context::current()?;
        let mut addresses = addresses_mut();
        let is_it = |one: &&Region| one.range.start == at && one.allocation.is_none();
        let range = addresses.regions.get(&at).filter(is_it).map(|one| one.range.clone());
        let range = range.ok_or_else(|| broken!(NOT_REGISTERED, "no registration is at {at:#x}"))?;
        addresses.regions.remove(range);
        Ok(())
    }

    fn cuPointerGetAttributes(
        count: c_uint, attribute: &c_int, value: &*mut c_uint, at: usize
    ) {
        let is_type = count == 1 && *attribute == cu::POINTER_MEMORY_TYPE;
        rule!(is_type, NOT_SUPPORTED, "only the memory type is modelled");
        let kind = |is_device| if is_device { cu::MEMORY_DEVICE } else { MEMORY_HOST };
        let found = addresses().regions.get(&at).map_or(0, |one| kind(one.allocation.is_some()));
        // SAFETY: the value of this attribute is one integer.
        give(unsafe { &mut **value }, found)
    }
}
