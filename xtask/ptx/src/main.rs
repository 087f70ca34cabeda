//! Writes the PTX of the library's own kernels, under a checksum of the source that they come from.

#[path = "../../../crates/symheap-core/src/pe/builtin/kernel.rs"]
mod kernel;

use std::fs;
use std::path::{Path, PathBuf};

use symheap::device::abi::Image;

const SOURCES: [&str; 3] =
    ["symheap-device/src", "symheap-build/src", "symheap-core/src/pe/builtin/kernel.rs"];

fn in_crates(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates").join(path)
}

/// FNV-1a of the files at or under `path`, which unlike `std`'s hasher is the same in all toolchains.
fn checksum(hash: u64, path: PathBuf) -> u64 {
    let Ok(entries) = fs::read_dir(&path) else {
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        return bytes
            .into_iter()
            .fold(hash, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter().fold(hash, checksum)
}

fn first_line() -> String {
    let sum = SOURCES.map(in_crates).into_iter().fold(0xcbf2_9ce4_8422_2325, checksum);
    format!("// Written by `cargo xtask ptx` from source {sum:016x}.\n")
}

/// Each kernel's code, and the file for its PTX.
fn kernels() -> [(&'static Image, PathBuf); 6] {
    let images = [
        kernel::serve().image(),
        kernel::packets().image(),
        kernel::simple_packets().image(),
        kernel::bulk().image(),
        kernel::send_recv().image(),
        kernel::slot_call().image(),
    ];
    images
        .map(|image| (image, in_crates(&format!("symheap-core/src/pe/builtin/{}.ptx", image.name))))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let is_remark =
        |line: &str| line.is_empty() || line.starts_with("//") && !line.starts_with("// sm_90:");
    for (image, file) in kernels() {
        let ptx = symheap_core::gpu::cuda::code::portable_ptx(image)?;
        // Unrolling doubles the time that the driver takes to compile it.
        let ptx = ptx.replacen(".maxntid", ".pragma \"nounroll\";\n.maxntid", 1);
        let lines = ptx.lines().map(str::trim).filter(|line| !is_remark(line));
        fs::write(file, lines.fold(first_line(), |text, line| text + line + "\n"))?;
    }
    Ok(())
}

#[test]
fn the_committed_ptx_is_fresh() {
    for (_, file) in kernels() {
        let committed = fs::read_to_string(file).expect("the PTX is committed");
        assert!(
            committed.starts_with(&first_line()),
            "its source has changed: run `cargo xtask ptx`"
        );
    }
}
