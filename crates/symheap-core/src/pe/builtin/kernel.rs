//! The library's built-in kernel.

use symheap::device::abi::Task;
use symheap::device::{Pe, kernel};

/// Runs one task for a host call on GPU memory, or for a stream-ordered call.
#[kernel(max_threads = 256, min_blocks = 2)]
pub fn serve(pe: Pe, task: Task) {
    // SAFETY: only the runtime launches this, with ranges that it has checked.
    unsafe { task.run(pe) }
}
