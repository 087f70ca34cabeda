//! Ending a C program's job and process.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

use symheap_core::job::Failure;
use symheap_core::{Error, say};

use crate::state::runtime::Runtime;

/// The id of the thread that is in `exit`, or 0. A second thread must not call `exit` too.
pub static EXITING: AtomicI32 = AtomicI32::new(0);
/// The id of the process that has joined a job, or 0.
pub static JOINED_AS: AtomicU32 = AtomicU32::new(0);

/// Whether this is a forked child of a PE.
pub fn is_inherited() -> bool {
    ![0, std::process::id()].contains(&JOINED_AS.load(Ordering::Relaxed))
}

pub fn has_joined() -> bool {
    JOINED_AS.load(Ordering::Relaxed) != 0
}

pub fn is_exiting() -> bool {
    EXITING.load(Ordering::Relaxed) != 0
}

/// Waits for this PE's kernels, since under MPS a process must not exit while they run. In a failed
/// job our kernels exit by themselves. If one of the program's does not, the launcher or the
/// watchdog ends the wait.
pub fn await_kernels() {
    let launched = Runtime::get().filter(|runtime| runtime.pe.is_watched());
    if let Some(gpu) = launched.and_then(|runtime| runtime.pe.gpu_if_open()) {
        let _ = gpu.backend.finish_all();
    }
}

/// Ends the process as `exit` does, so that its output is flushed and its handlers run.
fn leave(status: c_int) -> ! {
    // SAFETY: `EXITING` lets only one thread call `exit`, once. The other calls have no
    // preconditions.
    unsafe {
        let thread = libc::gettid();
        match EXITING.compare_exchange(0, thread, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => {
                await_kernels();
                libc::exit(status)
            }
            // One of the program's exit handlers has called us.
            Err(first) if first == thread => {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status)
            }
            Err(_) => loop {
                libc::pause();
            },
        }
    }
}

/// Ends the job with `failure`, unless it has ended already, and exits the process.
pub fn end_job(runtime: &Runtime, failure: Failure) -> ! {
    runtime.pe.job.abort(failure.clone());
    let failure = runtime.pe.job.failure().unwrap_or(failure);
    // A launcher prints the failure once for all PEs.
    if !runtime.pe.has_launcher() {
        runtime.pe.job.announce_failure();
    }
    leave(failure.status)
}

/// Ends the job, or without one the process, for an error in the call `name`.
#[cold]
pub fn fail(name: &str, error: Error) -> ! {
    let Some(runtime) = Runtime::get() else {
        // An error that names a PE is in the job's record, from which the launcher prints it.
        if std::env::var_os("SYMHEAP_JOB").is_none() || error.pe().is_none() {
            say(&format!("{name}: {error}"));
        }
        leave(1)
    };
    let pe = error.pe().unwrap_or(runtime.pe.me);
    end_job(runtime, Failure::new(pe, format!("{name}: {}", error.message())))
}

/// Prints an error that is in no job's record, and exits the process.
#[cold]
pub fn fail_aloud(name: &str, error: &Error) -> ! {
    say(&format!("{name}: {error}"));
    leave(1)
}

#[cold]
pub fn uninitialised(name: &str) -> ! {
    let when = if has_joined() { "after shmem_finalize" } else { "before shmem_init" };
    let pe = std::env::var("SYMHEAP_PE").unwrap_or("0".into());
    if !is_exiting() {
        say(&format!("PE {pe}: {name} was called {when}"));
    }
    leave(1)
}
