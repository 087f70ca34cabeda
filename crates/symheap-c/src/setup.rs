//! Initialisation, finalisation and queries.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use crate::runtime::Runtime;
use crate::site::Site;
use crate::{exit, globals, invalid, lock};
use symheap_core::bootstrap::rendezvous::Rendezvous;
use symheap_core::gpu::Choice;
use symheap_core::job::caller;
use symheap_core::ops::Via;
use symheap_core::pe::Pe;
use symheap_core::{ErrorKind, Result};
use symheap_device::abi::Call;

/// Every call is safe in any thread, so this is the level whichever was asked for.
const THREAD_MULTIPLE: c_int = 3;
/// `SHMEM_DEVICE_HOST_INIT` and `SHMEM_DEVICE_KERNEL_INIT`.
const DEVICE_FLAGS: c_int = 3 << 8;

/// Initialisations that have not been finalised.
static DEPTH: Mutex<usize> = Mutex::new(0);
static PROVIDED: AtomicI32 = AtomicI32::new(THREAD_MULTIPLE);

/// Joins the job that meets at `rendezvous`, or the one that this process was started in.
pub fn init(site: &Site, requested: c_int, rendezvous: Option<&Rendezvous>) -> Result<c_int> {
    if !(0..=THREAD_MULTIPLE).contains(&(requested & !DEVICE_FLAGS)) {
        return Err(invalid(format!("{requested} is not a thread level")));
    }
    if exit::is_inherited() {
        return Err(invalid("a forked child of a PE cannot join its job"));
    }
    let mut depth = lock(&DEPTH);
    if let Some((Runtime { pe, .. }, asked)) = Runtime::get().zip(rendezvous)
        && (pe.me, pe.job.pes()) != (asked.group, asked.groups)
    {
        let (me, pes) = (pe.me, pe.job.pes());
        return Err(invalid(format!(
            "it is PE {me} of {pes} already, and cannot be PE {} of {} too",
            asked.group, asked.groups
        )));
    }
    if *depth == 0 {
        let globals = globals::image()
            .filter(|_| !globals::is_forked_child())
            .and_then(|image| image.globals());
        let start = || Pe::start(Choice::Current, globals.as_ref(), rendezvous);
        Runtime::install(caller::within(site, start)?);
        exit::JOINED_AS.store(std::process::id(), Ordering::Relaxed);
        PROVIDED.store(THREAD_MULTIPLE, Ordering::Relaxed);
    }
    *depth += 1;
    drop(depth);
    site.run(|runtime| {
        let Some(team) = runtime.pe.gpu_team().filter(|_| requested & DEVICE_FLAGS != 0) else {
            return Ok(());
        };
        match runtime.pe.link(team, Call::Load) {
            Ok(_) => _ = PROVIDED.fetch_or(requested & DEVICE_FLAGS, Ordering::Relaxed),
            Err(error) if error.kind() == ErrorKind::Aborted => return Err(error),
            Err(error) => exit::warn(site, runtime, &error),
        }
        Ok(())
    });
    Ok(PROVIDED.load(Ordering::Relaxed))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_init(site: &Site) {
    if let Err(error) = init(site, 0, None) {
        site.fail(error);
    }
}

#[unsafe(no_mangle)]
extern "C" fn symheap_start_pes(site: &Site, _: c_int) {
    if Runtime::get().is_none() {
        symheap_init(site);
    }
}

#[unsafe(no_mangle)]
extern "C" fn symheap_init_thread(
    site: &Site,
    requested: c_int,
    provided: Option<&mut c_int>,
) -> c_int {
    let level = init(site, requested, None).inspect_err(|error| exit::complain(site, error));
    if let (Ok(level), Some(provided)) = (&level, provided) {
        *provided = *level;
    }
    level.is_err().into()
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_finalize(site: &Site) {
    // Programs register this with `atexit`, and call it twice.
    if exit::is_exiting() || exit::is_inherited() {
        return;
    }
    let mut depth = lock(&DEPTH);
    if *depth == 0 && exit::has_joined() {
        return;
    }
    *depth = depth.saturating_sub(1);
    let is_last = *depth == 0;
    drop(depth);
    site.run(|Runtime { pe, .. }| {
        if !is_last {
            return pe.barrier(Via::Host(&pe.teams.world.channel), true);
        }
        // The program's own streams may still be using the heaps.
        pe.wait_for_gpu()?;
        pe.finalize()
    });
    // SAFETY: no other call may run beside the last `shmem_finalize`, which all PEs have now made.
    unsafe {
        // Python's arrays keep the PE, and their values.
        if let Some(runtime) = is_last.then(|| Runtime::remove()).flatten()
            && Arc::strong_count(&runtime.pe) == 1
        {
            runtime.pe.discard_heap();
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn symheap_query_thread(_: &Site, provided: &mut c_int) {
    *provided = PROVIDED.load(Ordering::Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn symheap_query_initialized(_: &Site, initialized: &mut c_int) {
    *initialized = Runtime::get().is_some().into();
}

#[unsafe(no_mangle)]
extern "C" fn symheap_my_pe(site: &Site) -> c_int {
    site.run_unseen(|runtime| Ok(runtime.pe.me as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_n_pes(site: &Site) -> c_int {
    site.run_unseen(|runtime| Ok(runtime.pe.job.pes() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_pe_accessible(site: &Site, pe: c_int) -> c_int {
    (0..symheap_n_pes(site)).contains(&pe).into()
}
