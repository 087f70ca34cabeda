use symheap::device::{Atomic, BitOp, Pe, Slot, View};

fn mask(pe: Pe, word: Slot<Atomic<f32>>, data: View<f32>) {
    pe.atomic_xor(word, 1.0, 0); // error: needs a 32- or 64-bit integer
    pe.block().reduce(pe.world(), data, data, BitOp::And); // error: needs an integer, and `f32` is not one
}

fn main() {
    let _ = mask;
}
