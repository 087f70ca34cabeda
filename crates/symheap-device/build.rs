//! Tells dependants where this source is: `symheap-build` compiles it again for the GPU.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets this for build scripts");
    println!("cargo::metadata=source={source}");
    println!("cargo::rerun-if-changed=build.rs");
}
