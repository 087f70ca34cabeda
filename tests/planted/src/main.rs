//! Runs the example that `EXAMPLE` names, with the bug that `build.rs` plants. It has no GPU code.

use symheap::device::{Atomic, Pe, Pod, Signal, Slot, View, thread};

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

/// What a block's `put_signal` would be without its fence.
fn put_then_signal<T: Pod>(
    pe: Pe,
    dst: View<T>,
    src: View<T>,
    word: Slot<Atomic<u64>>,
    signal: Signal,
    to: usize,
) {
    pe.block().put(dst, src, to);
    if thread::rank() == 0 {
        pe.signal_op(word, signal, to);
    }
}

fn main() -> symheap::Result<()> {
    match std::env::var("EXAMPLE").as_deref() {
        Ok("ring") => ring::main(),
        Ok("heat") => heat::main(),
        Ok("moe") => moe::main(),
        _ => panic!("EXAMPLE is ring, heat or moe"),
    }
}
