//! Starting inside a job of an MPI, or of another OpenSHMEM, that the program has loaded.
//!
//! Its functions are looked up at run time, so that a build needs neither.

use std::ffi::{CStr, c_int, c_void};

use symheap::internal::{Rendezvous, UniqueId};
use symheap::{Error, ErrorKind, Result};

use crate::invalid;

/// Libraries that a program may have loaded for itself alone, as Python's modules do.
const LIBRARIES: [&CStr; 3] = [c"libmpi.so.40", c"libmpi.so.12", c"liboshmem.so.40"];

/// The address of another library's symbol.
fn find(name: &CStr) -> Option<usize> {
    let object_of = |at: usize| {
        // SAFETY: zeros are a valid description, which the call fills in.
        unsafe {
            let mut info = std::mem::zeroed();
            libc::dladdr(at as _, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: loads nothing.
    let private = LIBRARIES
        .map(|name| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) });
    let scopes = [libc::RTLD_DEFAULT, libc::RTLD_NEXT]
        .into_iter()
        .chain(private.into_iter().filter(|found| !found.is_null()));
    let is_ours = |at| {
        name.to_bytes().starts_with(b"shmem")
            && object_of(at) == object_of(find as *const () as usize)
    };
    // SAFETY: each is a scope, and the name ends with a zero.
    scopes
        .map(|scope| unsafe { libc::dlsym(scope, name.as_ptr()) } as usize)
        .find(|&at| at != 0 && !is_ours(at))
}

/// Calls a function of up to five integers or pointers, which on 64-bit Linux all travel alike.
///
/// # Safety
/// The function takes these.
unsafe fn call(name: &CStr, arguments: &[usize]) -> Result<usize> {
    let function = find(name).ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            format!("the program has no library with {}", name.to_string_lossy()),
        )
    })?;
    let [a, b, c, d, e] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> usize;
    // SAFETY: the caller's contract.
    Ok(unsafe { std::mem::transmute::<usize, Function>(function)(a, b, c, d, e) })
}

/// Collective over the communicator.
///
/// # Safety
/// `comm` points at an `MPI_Comm`.
pub unsafe fn of_communicator(comm: *const c_void) -> Result<Rendezvous> {
    /// `MPI_BYTE` in MPICH and the libraries that share its ABI, whose handles are integers.
    const MPICH_BYTE: usize = 0x4c00_010d;
    let (mut id, mut numbers) = (UniqueId::new()?, [0 as c_int; 3]);
    let [started, rank, size] =
        numbers.each_mut().map(|number| std::ptr::from_mut(number) as usize);
    // SAFETY: the caller's contract, and MPI's signatures.
    unsafe {
        let mpi = |name: &CStr, arguments: &[usize]| match call(name, arguments)? as c_int {
            0 => Ok(()),
            code => Err(invalid(format!("{} failed with {code}", name.to_string_lossy()))),
        };
        mpi(c"MPI_Initialized", &[started])?;
        if *(started as *const c_int) == 0 {
            return Err(invalid("MPI has not been initialised"));
        }
        let (comm, byte) = match find(c"ompi_mpi_byte") {
            Some(byte) => (*comm.cast::<usize>(), byte),
            None => (*comm.cast::<u32>() as usize, MPICH_BYTE),
        };
        mpi(c"MPI_Comm_rank", &[comm, rank])?;
        mpi(c"MPI_Comm_size", &[comm, size])?;
        mpi(c"MPI_Bcast", &[&raw mut id as usize, size_of::<UniqueId>(), byte, 0, comm])?;
    }
    Rendezvous::new(&id, numbers[1] as isize, numbers[2] as isize)
}

/// Collective over the job of the other OpenSHMEM, which has been initialised.
pub fn of_openshmem() -> Result<Rendezvous> {
    if find(c"shmem_my_pe").is_none() {
        return Err(invalid("NVSHMEMX_INIT_WITH_SHMEM needs shmem_init to have been called"));
    }
    let (mut id, bytes) = (UniqueId::new()?, size_of::<UniqueId>());
    // SAFETY: OpenSHMEM's signatures, and the block has room for an id.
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
