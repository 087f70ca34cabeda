//! The ways in which a C program's PE ends.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

use crate::runtime::Runtime;
use crate::site::Site;
use crate::{globals, say};
use rustix::fs::FileType;
use symheap_core::Error;
use symheap_core::base::stdio::fill_closed_stdio;
use symheap_core::bootstrap::launchers::is_launched;
use symheap_core::job::{Failure, caller};

/// The thread that is in `exit`, which no second one may call.
static EXITING: AtomicI32 = AtomicI32::new(0);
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

/// Reports an error that no job knows of.
pub fn complain(site: &Site, error: &Error) {
    say(&format!("{}: {error}", site.name()));
}

/// Reports an error that the call also returns.
pub fn warn(site: &Site, runtime: &Runtime, error: &Error) {
    let pe = error.pe().unwrap_or(runtime.pe.me);
    say(&format!("PE {pe}: {}: {}", site.name(), error.message()));
}

/// Under MPS a process must not end while its kernels run. In a failed job ours leave by
/// themselves. If one of the program's does not, the launcher or our watcher ends the wait.
pub fn await_kernels() {
    let launched = Runtime::get().filter(|runtime| runtime.pe.is_watched());
    if let Some(gpu) = launched.and_then(|runtime| runtime.pe.gpu_if_open()) {
        let _ = gpu.backend.finish_all();
    }
}

/// Ends the process as `exit` does, so that its output is flushed and its handlers run.
fn leave(status: c_int) -> ! {
    // SAFETY: none of these has a precondition, and one thread calls `exit`, once.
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

/// Ends the job for `failure`, unless it has ended already, and this process with it.
fn end_job(runtime: &Runtime, failure: Failure) -> ! {
    runtime.pe.job.abort(failure.clone());
    let failure = runtime.pe.job.failure().unwrap_or(failure);
    // A launcher says it once for all.
    if !runtime.pe.has_launcher() {
        runtime.pe.job.announce_failure();
    }
    leave(failure.status)
}

#[cold]
pub fn fail(name: &str, error: Error) -> ! {
    let Some(runtime) = Runtime::get() else {
        // The launcher has the cause if the job knows it.
        if std::env::var_os("SYMHEAP_JOB").is_none() || error.pe().is_none() {
            say(&format!("{name}: {error}"));
        }
        leave(1)
    };
    let pe = error.pe().unwrap_or(runtime.pe.me);
    end_job(runtime, Failure::new(pe, format!("{name}: {}", error.message())))
}

/// Ends the process for an error that no job knows of.
#[cold]
pub fn fail_aloud(site: &Site, error: &Error) -> ! {
    complain(site, error);
    leave(1)
}

#[cold]
pub fn uninitialised(site: &Site) -> ! {
    let when = if has_joined() { "after shmem_finalize" } else { "before shmem_init" };
    let pe = std::env::var("SYMHEAP_PE").unwrap_or("0".into());
    if !is_exiting() {
        say(&format!("PE {pe}: {} was called {when}", site.name()));
    }
    leave(1)
}

#[unsafe(no_mangle)]
extern "C" fn symheap_global_exit(site: &Site, status: c_int) -> ! {
    let Some(runtime) = Runtime::get() else { uninitialised(site) };
    end_job(runtime, Failure::exit(runtime.pe.me, status))
}

/// Runs before `main`.
#[unsafe(no_mangle)]
extern "C" fn symheap_load() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    let placeholders = fill_closed_stdio();
    globals::remap();
    drop(placeholders);
    buffer_by_line();
    // SAFETY: the library is never unloaded. Being the first handler, this runs after the program's.
    unsafe { on_exit(finalize_implicitly, std::ptr::null_mut()) };
}

/// A launcher reads a PE's output from a pipe, where C would hold back 4 KiB and lose them in a crash.
/// The program can still call `setvbuf`, and a buffer that `stdbuf` has chosen stays.
fn buffer_by_line() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn __fbufsize(stream: *mut libc::FILE) -> usize;
    }
    let kind =
        rustix::fs::fstat(std::io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    // SAFETY: `stdout` is the C library's open stream, and has no buffer yet that could be lost.
    unsafe {
        if matches!(kind, Ok(FileType::Fifo | FileType::Socket))
            && __fbufsize(stdout) == 0
            && is_launched()
        {
            libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
        }
    }
}

/// A PE that exits with 0 waits for the others, which may still use its memory. It frees nothing,
/// since the GPU's driver may have shut down.
extern "C" fn finalize_implicitly(status: c_int, _: *mut c_void) {
    let ends_well = status == 0 && !is_exiting() && !is_inherited();
    if let Some(runtime) = Runtime::get().filter(|_| ends_well) {
        // SAFETY: neither has a precondition.
        unsafe {
            EXITING.store(libc::gettid(), Ordering::Release);
            libc::fflush(std::ptr::null_mut());
        }
        if let Err(error) =
            runtime.pe.within(&caller::Implicit("exit"), || runtime.pe.finalize_at_exit())
        {
            fail("exit", error);
        }
    }
}
