//! The panic handler and the `memcmp` that `core` needs.

use crate::abi::Fault;
use crate::fault;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    // Formatting would link in `core::fmt`, which raises every kernel to the maximum register
    // count.
    let message = info.message().as_str().unwrap_or("");
    let site = info.location().unwrap_or(core::panic::Location::caller());
    fault::report(Fault::Panic, [0, 0], site, message)
}

/// C's `memcmp`.
///
/// # Safety
/// `a` and `b` are readable for `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(a: *const u8, b: *const u8, len: usize) -> i32 {
    for i in 0..len {
        // SAFETY: `i` is below `len`, and both ranges have that many bytes. The reads are volatile,
        // or LLVM would turn this loop into a call of `memcmp`.
        let (a, b) = unsafe { (a.add(i).read_volatile(), b.add(i).read_volatile()) };
        if a != b {
            return i32::from(a) - i32::from(b);
        }
    }
    0
}
