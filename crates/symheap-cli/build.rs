//! Compiles the benchmark's kernels for the GPU.

fn main() {
    symheap_build::kernels("src/bench/kernels.rs");
}
