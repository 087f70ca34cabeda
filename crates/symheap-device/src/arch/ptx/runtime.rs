//! What `core` expects of the platform.

use crate::abi::Fault;
use crate::fault;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    // Formatting would keep `core::fmt` alive, and with it cost every kernel all its registers.
    let message = info.message().as_str().unwrap_or("");
    let site = info.location().unwrap_or(core::panic::Location::caller());
    fault::report(Fault::Panic, [0, 0], site, message)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(a: *const u8, b: *const u8, len: usize) -> i32 {
    for i in 0..len {
        // SAFETY: C's contract for `memcmp`. Volatile, or LLVM turns this loop into a call of it.
        let (a, b) = unsafe { (a.add(i).read_volatile(), b.add(i).read_volatile()) };
        if a != b {
            return i32::from(a) - i32::from(b);
        }
    }
    0
}
