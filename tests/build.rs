//! Compiles the tests' kernels for the GPU: whole where there is one, and else the widest in excerpts.

use std::path::Path;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(all_kernels)");
    println!("cargo::rerun-if-env-changed=SUITE_ALL_KERNELS");
    let has_driver = ["/dev/nvidiactl", "/dev/dxg"].iter().any(|file| Path::new(file).exists());
    let build = symheap_build::Build::new().file("src/kernels/mod.rs");
    if has_driver || std::env::var_os("SUITE_ALL_KERNELS").is_some() {
        println!("cargo::rustc-cfg=all_kernels");
        build.cfg("all_kernels").compile();
    } else {
        build.compile();
    }
}
