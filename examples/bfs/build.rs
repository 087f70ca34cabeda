fn main() {
    symheap_build::kernels("src/kernels.rs");
}
