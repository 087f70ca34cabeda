//! Tells `symheap-device` where this source is, which its build for the GPU needs too.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets this for build scripts");
    println!("cargo::metadata=source={source}");
    println!("cargo::rerun-if-changed=build.rs");
}
