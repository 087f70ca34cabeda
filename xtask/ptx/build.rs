//! Compiles the library's own kernel for the GPU.

fn main() {
    symheap_build::kernels("../../crates/symheap-core/src/pe/builtin/kernel.rs");
}
