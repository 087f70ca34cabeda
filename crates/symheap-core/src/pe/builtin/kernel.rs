//! The library's built-in kernels.

use symheap::device::abi::{Bulk, Packets, SendRecv, SlotCall, Task};
use symheap::device::{Pe, kernel};

/// Runs a one-sided call, for a host or on a stream.
#[kernel(max_threads = 256, min_blocks = 2)]
pub fn serve(pe: Pe, task: Task) {
    // SAFETY: only the runtime launches this, with ranges that it has checked.
    unsafe { task.run(pe) }
}

/// Runs a collective or a message between nodes, with the proxy.
#[kernel(max_threads = 256, min_blocks = 2)]
pub fn slot_call(pe: Pe, call: SlotCall) {
    // SAFETY: only the runtime launches this, in one block, with ranges that it has checked.
    unsafe { call.run(pe) }
}

// The others wait for peers, so their blocks must leave room for other calls. `most_threads` counts on
// two blocks of 512 threads fitting a multiprocessor.

/// Runs a small collective on a stream.
#[kernel(max_threads = 512, min_blocks = 2)]
pub fn packets(pe: Pe, call: Packets) {
    // SAFETY: only the runtime launches this, with ranges that it has checked, in a linked team.
    unsafe { call.run::<false>(pe) }
}

/// Runs a small collective that [is simple](Packets::is_simple).
#[kernel(max_threads = 512, min_blocks = 2)]
pub fn simple_packets(pe: Pe, call: Packets) {
    // SAFETY: only the runtime launches this, with a simple call that it has checked, in a linked team.
    unsafe { call.run::<true>(pe) }
}

/// Runs a large collective on a stream, or a host's reduction of GPU memory.
#[kernel(max_threads = 512, min_blocks = 2)]
pub fn bulk(pe: Pe, call: Bulk) {
    // SAFETY: only the runtime launches this, with ranges that it has checked, in a linked team.
    unsafe { call.run(pe) }
}

/// Runs a send and a receive on a stream.
#[kernel(max_threads = 512, min_blocks = 2)]
pub fn send_recv(pe: Pe, call: SendRecv) {
    // SAFETY: only the runtime launches this, with ranges that it has checked, in a linked team.
    unsafe { call.run(pe) }
}
