//! The allocator of PyTorch's symmetric memory pool. PyTorch calls it with a lock that other threads wait
//! for while they hold the GIL, so it must never take the GIL.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pyo3::prelude::*;
use symheap_abi::{BlockRequest, ByteSlice, ErrorCode, SPACE_DEVICE, Site, TEAM_INVALID};

use crate::call::{WITHOUT_PYTHON, site_of};
use crate::library::library;

/// The reference to each block, by its address.
static REFERENCES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// PyTorch's own error for a null pointer only says that the GPU is out of memory.
extern "C" fn report(_: ErrorCode, text: ByteSlice) {
    eprintln!("symheap: {}", text.string());
}

/// Collective over the PEs that have a GPU.
extern "C" fn allocate(bytes: usize, _device: c_int, _stream: *mut c_void) -> usize {
    let site = Site { report: Some(report), ..site_of("mem_pool") };
    let request = BlockRequest { count: bytes, size: 1, align: 512 };
    WITHOUT_PYTHON.set(true);
    // SAFETY: the library only reads the site and the request.
    let block =
        unsafe { (library().allocate_ref)(&site, TEAM_INVALID, SPACE_DEVICE, &request, false) };
    WITHOUT_PYTHON.set(false);
    if block.at != 0 {
        REFERENCES.lock().expect("its holders do not panic").insert(block.at, block.reference);
    }
    block.at
}

/// This waits for no other PE. The block is reused once all have freed it.
extern "C" fn free(at: usize, _bytes: usize, _device: c_int, _stream: *mut c_void) {
    if let Some(reference) = REFERENCES.lock().expect("its holders do not panic").remove(&at) {
        // SAFETY: the reference is the library's, and has just left the table.
        unsafe { (library().release)(reference) }
    }
}

/// The addresses of the two functions.
#[pyfunction]
fn pool_functions() -> (usize, usize) {
    (allocate as *const () as usize, free as *const () as usize)
}

crate::functions!(pool_functions);
