//! Additions to this PE's signals that have come from other nodes.
//!
//! Only a kernel can add atomically to GPU memory, and a kernel that waits for the signal may leave no
//! room for another. So the host lists the additions in the control block, and any thread that waits
//! applies them.

use crate::abi::{self, AmoOp, Handle};
use crate::arch::{self, Bits, Fence, Load, Ordered, Relaxed, Store, own};
use crate::word;

/// Applies the [pending additions](abi::ADDITIONS), unless there are none or another thread does.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn apply_additions(handle: Handle) {
    // Keep these computations from being hoisted, where they would cost a short wait registers.
    let handle = Handle(arch::add_high(handle.0 as usize, 0) as u64);
    let count = handle.control() | abi::PENDING_ADDITIONS;
    // SAFETY: the control block has the count and the list, which the host leaves alone from when it
    // sets the count until it sees that they are done. It has checked the listed addresses.
    unsafe {
        if Relaxed::load::<u32>(count).0[0] as u32 == 0 {
            return;
        }
        let mut left = own::swap(count, 0);
        if left == 0 {
            return;
        }
        // The additions release the data that the host wrote before the count.
        arch::fence(Fence::AcquireRelease);
        while left != 0 {
            left = arch::opaque(left - 1);
            let entry = handle.control() | (abi::ADDITIONS as u32 + 16 * left) as usize;
            let Bits([at, value]) = Relaxed::load::<Bits>(entry);
            word::perform::<u64>(AmoOp::Add, false, at as usize, value, 0);
        }
        let done = handle.pointer(abi::REQUESTS_ADDRESS) + abi::ADDITIONS_DONE;
        Ordered::store::<u32>(done, 1.into());
    }
}
