//! Passes on where the device library's source is, for `symheap-build` in a dependant's build script.

fn main() {
    for key in ["SOURCE", "MACROS"] {
        let folder = std::env::var(format!("DEP_SYMHEAP_DEVICE_{key}"))
            .expect("symheap-device's build script sets this");
        println!("cargo::metadata=DEVICE_{key}={folder}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
