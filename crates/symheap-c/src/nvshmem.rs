//! What NVSHMEM's interface has beyond OpenSHMEM's: its ways to start, launches and registered buffers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::runtime::Runtime;
use crate::site::Site;
use crate::{exit, foreign, invalid, setup};
use symheap_core::bootstrap::id::UniqueId;
use symheap_core::bootstrap::mpi;
use symheap_core::bootstrap::rendezvous::Rendezvous;
use symheap_core::{Error, ErrorKind, Result};
use symheap_device::abi::{Call, LAYOUT_VERSION};

/// The `NVSHMEMX_INIT_WITH_` flags.
const WITH_MPI_COMM: c_uint = 2;
const WITH_SHMEM: c_uint = 4;
const WITH_UNIQUE_ID: c_uint = 8;

/// Some of `enum nvshmemx_status`.
const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const LAUNCH_FAILED: c_int = 6;
const INTERNAL: c_int = 7;

/// # Safety
/// `comm` and `id` are what the flag calls for, or null.
unsafe fn rendezvous(
    flags: c_uint,
    comm: *const c_void,
    id: Option<&UniqueId>,
    [pe, pes]: [c_int; 2],
) -> Result<Option<Rendezvous>> {
    match (flags, id) {
        (0, _) => Ok(None),
        (WITH_SHMEM, _) if Runtime::get().is_some() => Ok(None),
        (WITH_SHMEM, _) => foreign::of_openshmem().map(Some),
        (WITH_MPI_COMM, _) if comm.is_null() => Err(invalid("the attributes have no communicator")),
        // SAFETY: the caller's contract.
        (WITH_MPI_COMM, _) => unsafe { mpi::of_communicator(comm) }.map(Some),
        (WITH_UNIQUE_ID, Some(id)) => Rendezvous::new(id, pe as isize, pes as isize).map(Some),
        (WITH_UNIQUE_ID, None) => Err(invalid("the attributes have no unique id")),
        _ => {
            Err(invalid(format!("the flags {flags:#x} are not one way to start that symheap has")))
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn symheap_start(
    site: &Site,
    layout: c_uint,
    flags: c_uint,
    comm: *const c_void,
    id: Option<&UniqueId>,
    pe: c_int,
    pes: c_int,
) {
    let find = || {
        if layout != LAYOUT_VERSION {
            return Err(invalid(
                "its kernels were compiled with the headers of another symheap: compile them again",
            ));
        }
        // SAFETY: the program's attributes.
        unsafe { rendezvous(flags, comm, id, [pe, pes]) }
    };
    let rendezvous = find().unwrap_or_else(|error| exit::fail_aloud(site, &error));
    match (setup::init(site, 0, rendezvous.as_ref()), rendezvous) {
        (Ok(_), _) => symheap_ready(site),
        (Err(error), None) => site.fail(error),
        // Even under our launcher, which knows nothing of this job.
        (Err(error), Some(_)) => exit::fail_aloud(site, &error),
    }
}

/// Lets kernels run, once the PEs have chosen their GPUs.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_ready(site: &Site) {
    site.run(|runtime| runtime.pe.link_if_chosen());
}

/// An `nvshmemx_init_status_t`.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_init_status(_: &Site) -> c_int {
    let linked = Runtime::get().filter(|runtime| runtime.pe.is_linked());
    match linked.and_then(|runtime| runtime.pe.gpu_if_open()) {
        Some(gpu) if gpu.sharers() > 1 => 4,
        Some(_) => 2,
        None => exit::has_joined().into(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn symheap_make_id(site: &Site, id: Option<&mut UniqueId>) -> c_int {
    let made = id
        .ok_or_else(|| invalid("the id is NULL"))
        .and_then(|id| UniqueId::new().map(|new| *id = new));
    made.inspect_err(|error| exit::complain(site, error)).map_or(INVALID_VALUE, |()| 0)
}

/// Runs a call that returns a status, and says why if that is not success.
fn status(site: &Site, call: impl FnOnce(&Runtime) -> Result<()>) -> c_int {
    site.run(|runtime| {
        let Err(error) = call(runtime) else { return Ok(0) };
        let code = match error.kind() {
            _ if site.passes_on(&error) => return Err(error),
            ErrorKind::Invalid => INVALID_VALUE,
            ErrorKind::OutOfMemory => OUT_OF_MEMORY,
            ErrorKind::Limit => LAUNCH_FAILED,
            _ => INTERNAL,
        };
        // An error of a collective comes to all its members.
        if error.pe().is_none_or(|pe| pe == runtime.pe.me) {
            exit::warn(site, runtime, &error);
        }
        Ok(code)
    })
}

/// This PE's part of the `blocks` that its GPU holds at once.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_share_of_gpu(site: &Site, blocks: c_int) -> c_int {
    site.run(|runtime| {
        let gpu = runtime.pe.link(runtime.pe.device_team()?, Call::Launch)?;
        // Another node's signal takes a launch here. On one node, programs expect NVSHMEM's full grid.
        Ok(match runtime.pe.job.is_multi_node() {
            true => gpu.own_share_with_room(blocks as usize),
            false => gpu.own_share(blocks as usize),
        } as c_int)
    })
}

/// Fails on all PEs unless each one's `blocks` are from 1 to its `most`, and it has no `refusal` from CUDA.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_agree_launch(
    site: &Site,
    blocks: usize,
    most: c_int,
    refusal: c_int,
) -> c_int {
    status(site, |Runtime { pe, .. }| {
        let why = match refusal {
            0 if (1..=most as usize).contains(&blocks) => None,
            0 => Some(format!(
                "a grid of {blocks} blocks cannot be launched collectively: the largest that fits is {most}"
            )),
            code => Some(format!("CUDA refuses the kernel with error {code}")),
        };
        let checked = why.map_or(Ok(()), |why| Err(Error::new(ErrorKind::Limit, why)));
        pe.device_team()?.channel.enter().agree(Call::Launch, checked)
    })
}

/// Ends the job, since the peers' kernels would wait for this PE's.
#[unsafe(no_mangle)]
unsafe extern "C" fn symheap_launch_failed(site: &Site, why: *const c_char) {
    // SAFETY: the CUDA runtime's text for an error.
    let why = unsafe { CStr::from_ptr(why) }.to_string_lossy();
    site.fail(Error::new(ErrorKind::System, format!("CUDA could not launch the kernel: {why}")));
}

#[unsafe(no_mangle)]
extern "C" fn symheap_buffer_register(site: &Site, at: usize, bytes: usize) -> c_int {
    status(site, |runtime| runtime.pe.register(at..at.saturating_add(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_buffer_unregister(site: &Site, at: usize) -> c_int {
    status(site, |runtime| runtime.pe.unregister(Some(at)))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_buffer_unregister_all(site: &Site) {
    site.run(|runtime| runtime.pe.unregister(None));
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_buffer_register_symmetric_at_preferred_address(
    site: &Site,
    from: usize,
    bytes: usize,
    wanted: usize,
    _flags: c_int,
) -> usize {
    let mut at = 0;
    status(site, |runtime| runtime.pe.borrow(from, bytes, wanted).map(|found| at = found));
    at
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_buffer_unregister_symmetric(
    site: &Site,
    at: usize,
    bytes: usize,
) -> c_int {
    status(site, |runtime| runtime.pe.give_back(at, bytes))
}
