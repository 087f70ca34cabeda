//! Compiles the library's own kernel for the GPU.

fn main() {
    symheap_build::Build::new()
        .file("../../crates/symheap-core/src/pe/builtin/kernel.rs")
        .dependency(r#"symheap-device.features = ["_builtin"]"#)
        .compile();
}
