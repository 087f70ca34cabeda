//! Compiles the library's own kernel for the GPU.

fn main() {
    symheap_build::kernels("../../crates/symheap/src/gpu/library/kernel.rs");
}
