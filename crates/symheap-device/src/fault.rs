//! Ending the job from a kernel, and leaving a kernel when the job has ended.
//!
//! A failing thread exits instead of trapping, which would ruin the CUDA context.

use core::mem::offset_of;
use core::panic::Location;

use crate::abi::{self, Fault, Handle, Report, Text};
use crate::arch::{self, Fence, Generic, Global, Load, Relaxed, Store};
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

#[cfg(not(all(feature = "_leaves", target_arch = "nvptx64")))]
#[cold]
#[inline(never)]
pub fn raise(fault: Fault, a: usize, b: usize, site: Site) -> ! {
    report(fault, [a, b], site, "")
}

/// A leaf makes no call, and has no data to name a file with.
#[cfg(all(feature = "_leaves", target_arch = "nvptx64"))]
#[inline(always)]
pub fn raise(fault: Fault, a: usize, b: usize, _: Site) -> ! {
    core::hint::cold_path();
    arch::go_to_report(fault as u32, a, b)
}

/// Reports a fault of the leaf whose name, filled up with zeros, is the bytes of `name`.
#[cfg(all(feature = "_leaves", target_arch = "nvptx64"))]
#[inline(always)]
pub fn report_leaf(fault: u32, values: [usize; 2], name: [u64; 2]) -> ! {
    // SAFETY: the report is this thread's, and the name fits.
    fill_report(fault, values, 0, |report| unsafe {
        let text = report + offset_of!(Report, file);
        arch::write::<Global, u32, u32>(text + offset_of!(Text, len), size_of_val(&name) as u32);
        arch::write::<Global, _, u32>(text + offset_of!(Text, bytes), name);
    })
}

#[inline(always)]
pub fn report(fault: Fault, values: [usize; 2], site: &Location<'_>, message: &str) -> ! {
    // SAFETY: the report is this thread's.
    fill_report(fault as u32, values, site.line(), |report| unsafe {
        write_text(report + offset_of!(Report, file), site.file());
        write_text(report + offset_of!(Report, message), message);
    })
}

/// Fills in this PE's report if no other thread has, raises the abort word and exits. `describe`
/// is given the report's address.
#[inline(always)]
fn fill_report(fault: u32, values: [usize; 2], line: u32, describe: impl FnOnce(usize)) -> ! {
    let handle = arch::module_handle();
    // SAFETY: the control block holds the addresses of the abort word and of this PE's report,
    // and the claim leaves the report to one thread.
    unsafe {
        if arch::own::swap(handle.control() + abi::REPORT_CLAIM, 1) == 0 {
            let report = pointer(handle, abi::REPORT_ADDRESS);
            let word =
                |offset, value: usize| Global::store::<u32>(report + offset, (value as u64).into());
            arch::write::<Global, _, u64>(report + offset_of!(Report, values), values);
            word(offset_of!(Report, fault), fault as usize);
            word(offset_of!(Report, line), line as usize);
            word(offset_of!(Report, block), thread::block_rank());
            word(offset_of!(Report, thread), thread::rank());
            describe(report);
            arch::fence(Fence::AcquireRelease);
            // No compare-and-swap: over PCIe it would not be atomic, and either cause will do.
            if !aborted(handle) {
                let cause = abi::ABORT_BY_KERNEL | (handle.pe() + 1);
                Relaxed::store::<u32>(pointer(handle, abi::ABORT_ADDRESS), u64::from(cause).into());
            }
        }
    }
    // Exiting releases the block's barriers, so the job must be seen to have failed first.
    while !aborted(handle) {
        arch::pause(true);
    }
    arch::fence(Fence::Sequential);
    arch::exit()
}

/// # Safety
/// `at` is a [`Text`] that this thread may write.
#[inline(always)]
unsafe fn write_text(at: usize, text: &str) {
    let room = size_of::<Text>() - offset_of!(Text, bytes);
    let len = text.len().min(room);
    let from = text.as_ptr() as usize + text.len() - len;
    // SAFETY: the caller's contract; `len` bytes lie in `text` and fit.
    unsafe {
        Global::store::<u32>(at + offset_of!(Text, len), (len as u64).into());
        let mut i = 0;
        while i < len {
            Global::store::<u8>(at + offset_of!(Text, bytes) + i, Generic::load::<u8>(from + i));
            i += 1;
        }
    }
}

#[inline(always)]
pub fn pointer(handle: Handle, field: usize) -> usize {
    // SAFETY: the field lies in the control block, which is always mapped.
    unsafe { arch::read::<Global, usize, usize>(handle.control() + field) }
}

#[inline(always)]
fn aborted(handle: Handle) -> bool {
    // SAFETY: the abort word is mapped for as long as the job lasts.
    unsafe { arch::read::<Relaxed, u32, u32>(pointer(handle, abi::ABORT_ADDRESS)) != 0 }
}

/// Polls until `ready` gives a value, or leaves the kernel if the job ends first.
#[inline(always)]
pub fn spin<R>(handle: Handle, mut ready: impl FnMut() -> Option<R>) -> R {
    /// About a millisecond: the abort word is in host memory, a trip over the bus.
    const POLLS_PER_LOOK: u32 = 4096;
    let mut polls = 0u32;
    loop {
        if let Some(result) = ready() {
            return result;
        }
        arch::pause(polls != 0);
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(POLLS_PER_LOOK) && aborted(handle) {
            arch::exit();
        }
    }
}

/// The way out of a loop that the user wrote around one of our calls. There is no count of
/// polls to go by, so it looks during one 2048th of the time.
#[inline(always)]
pub fn checkpoint(handle: Handle) {
    arch::pause(false);
    if arch::ticks() & (0x7ff << 8) == 0 && aborted(handle) {
        arch::exit();
    }
}
