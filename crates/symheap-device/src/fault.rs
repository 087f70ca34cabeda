//! Ending the job from a kernel.
//!
//! A thread that fails traps, so that no later CUDA call succeeds on a result that was never
//! computed. It traps only after a host has read the cause, which the trap could otherwise hide.

use core::mem::offset_of;
use core::panic::Location;

use crate::abi::{self, Fault, Handle, Origin, Report, Text};
use crate::arch::{self, Fence, Generic, Global, Load, Ordered, Relaxed, Store};
use crate::thread;

/// The line of the user's code that made a call.
pub type Site = &'static Location<'static>;

/// Ends the job unless `ok`.
#[inline(always)]
#[track_caller]
pub fn require(ok: bool, fault: Fault, a: usize, b: usize) {
    if !ok {
        raise(fault, a, b, Location::caller());
    }
}

/// Reports `fault` with the values `a` and `b`, and ends the job.
#[cfg(not(all(feature = "_intrinsics", target_arch = "nvptx64")))]
#[cold]
#[inline(never)]
pub fn raise(fault: Fault, a: usize, b: usize, site: Site) -> ! {
    report(fault, [a, b], site, "")
}

/// Reports `fault`. A device intrinsic can make no call, and has no static data with which to name
/// a file.
#[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
#[inline(always)]
pub fn raise(fault: Fault, a: usize, b: usize, _: Site) -> ! {
    core::hint::cold_path();
    arch::go_to_report(fault as u32, a, b)
}

/// Reports a fault in a device intrinsic. `name` holds the bytes of its name, padded with zeros.
#[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
#[inline(always)]
pub fn report_intrinsic(fault: u32, values: [usize; 2], name: [u64; 2]) -> ! {
    // SAFETY: `fill_report` gives this thread the report to itself, and 16 bytes fit its text.
    fill_report(fault, values, |report| unsafe {
        let origin = report + offset_of!(Report, origin);
        write_thread(origin, 0);
        let text = origin + offset_of!(Origin, file);
        arch::write::<Global, u32, u32>(text + offset_of!(Text, len), size_of_val(&name) as u32);
        arch::write::<Global, _, u32>(text + offset_of!(Text, bytes), name);
    })
}

/// Reports a fault at `site`, with the message of a panic.
#[inline(always)]
pub fn report(fault: Fault, values: [usize; 2], site: &Location<'_>, message: &str) -> ! {
    // SAFETY: `fill_report` gives this thread the report to itself.
    fill_report(fault as u32, values, |report| unsafe {
        write_origin(report + offset_of!(Report, origin), site);
        write_text(report + offset_of!(Report, message), message);
    })
}

/// Fills in this PE's report unless another thread has, sets the abort word, and traps. `describe`
/// gets the report's address.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn fill_report(fault: u32, values: [usize; 2], describe: impl FnOnce(usize)) -> ! {
    let handle = arch::module_handle();
    // SAFETY: the control block holds the addresses of the abort word and of this PE's report,
    // and the claim leaves the report to one thread.
    unsafe {
        if arch::own::swap(handle.control() + abi::REPORT_CLAIM, 1) == 0 {
            let report = handle.pointer(abi::REPORT_ADDRESS);
            arch::write::<Global, _, u64>(report + offset_of!(Report, values), values);
            arch::write::<Global, u32, u32>(report + offset_of!(Report, fault), fault);
            describe(report);
            arch::write::<Ordered, u32, u32>(report + offset_of!(Report, is_complete), 1);
            arch::fence(Fence::AcquireRelease);
            // No compare-and-swap: over PCIe it would not be atomic, and either cause will do.
            let abort = handle.pointer(abi::ABORT_ADDRESS);
            if arch::read::<Relaxed, u32, u32>(abort) == 0 {
                arch::write::<Relaxed, u32, u32>(abort, abi::ABORT_BY_KERNEL | (handle.pe() + 1));
            }
        }
    }
    while !trap_if_failed(handle) {
        arch::pause(true);
    }
    arch::exit()
}

/// Records the calling thread and its call site.
///
/// # Safety
/// `at` is an [`Origin`] that this thread may write.
#[inline(always)]
pub unsafe fn write_origin(at: usize, site: &Location<'_>) {
    let is_intrinsic = cfg!(all(feature = "_intrinsics", target_arch = "nvptx64"));
    // SAFETY: `at` is a writable `Origin`, and its `file` is a `Text` inside it.
    unsafe {
        if arch::is_builtin() {
            return write_thread(at, Origin::BUILTIN);
        }
        write_thread(at, if is_intrinsic { 0 } else { site.line() });
        write_text(at + offset_of!(Origin, file), if is_intrinsic { "" } else { site.file() });
    }
}

/// # Safety
/// `at` is an [`Origin`] that this thread may write.
#[inline(always)]
unsafe fn write_thread(at: usize, line: u32) {
    // SAFETY: each offset is that of a `u32` field in the writable `Origin`.
    let word = |offset, value| unsafe { arch::write::<Global, u32, u32>(at + offset, value) };
    word(offset_of!(Origin, line), line);
    word(offset_of!(Origin, block), thread::block_rank() as u32);
    word(offset_of!(Origin, thread), thread::rank() as u32);
}

/// # Safety
/// `at` is a [`Text`] that this thread may write.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn write_text(at: usize, text: &str) {
    let room = size_of::<Text>() - offset_of!(Text, bytes);
    let len = text.len().min(room);
    let from = text.as_ptr() as usize + text.len() - len;
    // SAFETY: `at` is a writable `Text`, and the `len` bytes lie in `text` and fit its array.
    unsafe {
        Global::store::<u32>(at + offset_of!(Text, len), (len as u64).into());
        let mut i = 0;
        while i < len {
            Global::store::<u8>(at + offset_of!(Text, bytes) + i, Generic::load::<u8>(from + i));
            i += 1;
        }
    }
}

/// Traps if the job has failed and a host has recorded why, and says whether it has.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn trap_if_failed(handle: Handle) -> bool {
    let abort = handle.pointer(abi::ABORT_ADDRESS);
    // SAFETY: the abort word and the one behind it are mapped for as long as the job lasts.
    unsafe {
        let has_failed = arch::read::<Relaxed, u32, u32>(abort + abi::TRAP_ORDER) != 0;
        arch::trap_if(has_failed, abort);
        has_failed
    }
}
