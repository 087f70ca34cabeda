//! Passes on where the device library's source is, for `symheap-build` in a dependant's build script.

fn main() {
    let source = std::env::var("DEP_SYMHEAP_DEVICE_SOURCE")
        .expect("symheap-device's build script sets this");
    println!("cargo::metadata=device_source={source}");
    println!("cargo::rerun-if-changed=build.rs");
}
