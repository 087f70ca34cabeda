//! Tells dependent crates where the sources of this crate and of its macros are, so that
//! `symheap-build` can compile them again for the GPU.

fn main() {
    for (key, name) in [("source", "CARGO_MANIFEST_DIR"), ("macros", "DEP_SYMHEAP_MACROS_SOURCE")] {
        let folder = std::env::var(name).expect("cargo sets this for build scripts");
        println!("cargo::metadata={key}={folder}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
