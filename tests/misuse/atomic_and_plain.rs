use symheap::device::{Atomic, Pe, Slot};

fn mix(pe: Pe, plain: Slot<u32>, word: Slot<Atomic<u32>>) {
    pe.atomic_add(plain, 1, 0); // error: mismatched types
    word.set(1); // error: trait bounds were not satisfied
}

fn main() {
    let _ = mix;
}
