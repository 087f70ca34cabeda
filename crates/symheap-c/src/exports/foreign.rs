//! Bootstrapping over another OpenSHMEM library: `NVSHMEMX_INIT_WITH_SHMEM`.

use std::ffi::c_int;

use symheap_core::bootstrap::foreign::{call, find};
use symheap_core::bootstrap::id::UniqueId;
use symheap_core::bootstrap::rendezvous::Rendezvous;
use symheap_core::{Error, ErrorKind, Result, bail};

/// Broadcasts a unique id. It is collective over the other library's job, which must be
/// initialised.
pub fn of_openshmem() -> Result<Rendezvous> {
    if find(c"shmem_my_pe").is_none() {
        bail!(Invalid, "NVSHMEMX_INIT_WITH_SHMEM needs shmem_init to have been called");
    }
    let (mut id, bytes) = (UniqueId::new()?, size_of::<UniqueId>());
    // SAFETY: the arguments match OpenSHMEM's signatures, and the block has room for an id.
    unsafe {
        let (pe, pes) = (call(c"shmem_my_pe", &[])? as c_int, call(c"shmem_n_pes", &[])? as c_int);
        let shared = call(c"shmem_malloc", &[bytes])?;
        if shared == 0 {
            return Err(Error::new(ErrorKind::OutOfMemory, "the other OpenSHMEM's heap is full"));
        }
        (shared as *mut UniqueId).write(id);
        call(c"shmem_barrier_all", &[])?;
        call(c"shmem_getmem", &[&raw mut id as usize, shared, bytes, 0])?;
        call(c"shmem_barrier_all", &[])?;
        call(c"shmem_free", &[shared])?;
        Rendezvous::new(&id, pe as isize, pes as isize)
    }
}
