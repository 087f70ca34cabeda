//! The start and the end of a C program's process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;

use rustix::fs::FileType;
use symheap_core::base::stdio::fill_closed_stdio;
use symheap_core::bootstrap::launchers::is_launched;
use symheap_core::job::{Failure, caller};

use crate::exit;
use crate::site::Site;
use crate::state::globals;
use crate::state::runtime::Runtime;

#[unsafe(no_mangle)]
extern "C" fn symheap_global_exit(site: &Site, status: c_int) -> ! {
    let Some(runtime) = Runtime::get() else { exit::uninitialised(site.name()) };
    exit::end_job(runtime, Failure::exit(runtime.pe.me, status))
}

/// The library's constructor, which runs before `main`.
#[unsafe(no_mangle)]
extern "C" fn symheap_load() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    let placeholders = fill_closed_stdio();
    globals::remap();
    drop(placeholders);
    buffer_by_line();
    // SAFETY: the library is never unloaded, so the handler stays valid. It is registered first,
    // and therefore runs after the program's handlers.
    unsafe { on_exit(finalize_implicitly, std::ptr::null_mut()) };
}

/// Makes `stdout` line-buffered under a launcher. The launcher reads it from a pipe, for which C
/// would buffer 4 KiB and lose them in a crash. The program can still call `setvbuf`, and a buffer
/// that `stdbuf` has chosen is kept.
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

/// A PE that exits with status 0 waits for the others, which may still use its memory. It frees
/// nothing, since the GPU's driver may have shut down.
extern "C" fn finalize_implicitly(status: c_int, _: *mut c_void) {
    let ends_well = status == 0 && !exit::is_exiting() && !exit::is_inherited();
    if let Some(runtime) = Runtime::get().filter(|_| ends_well) {
        // SAFETY: `gettid` has no preconditions, and `fflush` takes null for all streams.
        unsafe {
            exit::EXITING.store(libc::gettid(), Ordering::Release);
            libc::fflush(std::ptr::null_mut());
        }
        if let Err(error) =
            runtime.pe.within(&caller::Implicit("exit"), || runtime.pe.finalize_at_exit())
        {
            exit::fail("exit", error);
        }
    }
}
