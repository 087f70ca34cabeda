//! The library's own kernel.

use symheap::device::abi::Task;
use symheap::device::{Pe, kernel};

#[kernel(max_threads = 256, min_blocks = 2)]
pub fn serve(pe: Pe, task: Task) {
    // SAFETY: only the runtime launches this, with ranges that it has checked.
    unsafe { task.run(pe) }
}
