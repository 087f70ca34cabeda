use symheap::device::{Atomic, BitOp, Pe, Slot, View};

fn mask(pe: Pe, word: Slot<Atomic<f32>>, data: View<f32>) {
    pe.atomic_xor(word, 1.0, 0);
    pe.block().reduce(pe.world(), data, data, BitOp::And);
}

fn main() {
    let _ = mask;
}
