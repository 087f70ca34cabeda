//! Generates a package around the kernel modules, which a nested cargo can compile for the GPU.

use std::fmt::Write;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cargo::{Plan, TARGET};
use crate::{Build, Result, variable};

/// Writes the build's package, in a build script. Returns `None` if the toolchain has no `core` for the
/// GPU.
pub fn prepare(build: &Build) -> Result<Option<Plan>> {
    let (root, out) = (variable("CARGO_MANIFEST_DIR")?, PathBuf::from(variable("OUT_DIR")?));
    let rustc = variable("RUSTC")?;
    let sysroot = Command::new(&rustc).args(["--print", "sysroot"]).output()?.stdout;
    let rustlib = Path::new(String::from_utf8(sysroot)?.trim()).join("lib/rustlib");
    let prebuilt = rustlib.join(TARGET).exists();
    if !prebuilt && !rustlib.join("src/rust/library/core").exists() {
        // Run again when the component is added.
        println!("cargo::rerun-if-changed={}", rustlib.display());
        return Ok(None);
    }

    let features = variable("CARGO_CFG_FEATURE").unwrap_or_default();
    let features =
        features.split(',').filter(|name| !name.is_empty()).map(|name| format!("feature={name:?}"));
    let cfgs: Vec<_> = features.chain(build.cfgs.iter().cloned()).collect();
    let mut hasher = DefaultHasher::new();
    (&root, &build.files, &build.dependencies, &cfgs).hash(&mut hasher);
    let name = format!("{}-{:x}", variable("CARGO_PKG_NAME")?, hasher.finish());
    // All packages and profiles share one folder, so that `core` is compiled once.
    let package = target_dir(&out).join("symheap-gpu").join(name);
    fs::create_dir_all(&package)?;
    write_package(build, Path::new(&root), &package)?;

    let mut arguments = Vec::from_iter((!prebuilt).then(|| "-Zbuild-std=core".to_owned()));
    arguments.extend(["--".into(), format!("--remap-path-prefix={root}/=")]);
    arguments.extend(cfgs.iter().map(|cfg| format!("--cfg={cfg}")));
    let device = variable("DEP_SYMHEAP_DEVICE_SOURCE")?;
    Ok(Some(Plan { package, cargo: variable("CARGO")?, rustc, device, arguments }))
}

/// The target folder of a build script whose output folder is `TARGET/PROFILE/build/.../out`.
/// `CACHEDIR.TAG` is no sign of it, since cargo writes that only in a folder that it has created.
fn target_dir(out: &Path) -> &Path {
    out.ancestors().skip_while(|dir| !dir.ends_with("build")).nth(2).unwrap_or(out)
}

/// Writes the manifest, crate root and lock file of the generated package.
fn write_package(build: &Build, root: &Path, package: &Path) -> Result<()> {
    let manifest = format!(
        r#"[workspace]
[package]
name = "kernels"
edition = "2024"
[lib]
path = "lib.rs"
crate-type = ["staticlib"]
[profile.release]
lto = "fat"
codegen-units = 1
panic = "abort"
# The host's copy, wherever that came from: both sides must give a kernel the same symbol.
[patch.crates-io]
symheap-macros.path = {:?}
[dependencies]
symheap-device.path = {:?}
{}
"#,
        variable("DEP_SYMHEAP_DEVICE_MACROS")?,
        variable("DEP_SYMHEAP_DEVICE_SOURCE")?,
        build.dependencies.join("\n"),
    );
    let mut source = String::from(
        "#![no_std]
#![feature(abi_ptx, asm_experimental_arch)]
#![allow(warnings)]
extern crate self as symheap;
pub use symheap_device as device;
",
    );
    for (i, file) in build.files.iter().enumerate() {
        let path = root.join(file);
        if !path.is_file() {
            return Err(format!("there is no file {}", path.display()).into());
        }
        let module = if path.ends_with("mod.rs") { path.parent().unwrap_or(&path) } else { &path };
        let (Some(folder), Some(name)) = (module.parent(), module.file_stem()) else { continue };
        // Declared by name inside its folder, a module finds its submodules as it does in the
        // package.
        let name = name.display();
        writeln!(source, "#[path = {folder:?}] mod folder{i} {{ use crate::*; pub mod {name}; }}")?;
        writeln!(source, "use folder{i}::{name};\nuse {name}::*;")?;
    }

    write_if_changed(&package.join("Cargo.toml"), &manifest)?;
    write_if_changed(&package.join("lib.rs"), &source)?;
    // Use the host's versions of shared crates, so that both sides agree on their types.
    if let Some(lock) =
        root.ancestors().map(|dir| dir.join("Cargo.lock")).find(|lock| lock.exists())
    {
        println!("cargo::rerun-if-changed={}", lock.display());
        // Another profile's nested cargo may be reading it.
        let copy = package.join(format!("Cargo.lock.{}", std::process::id()));
        fs::write(&copy, fs::read(lock)?)?;
        fs::rename(copy, package.join("Cargo.lock"))?;
    }
    Ok(())
}

/// Leaves an unchanged file alone, since cargo rebuilds when a file's time changes.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::write(path, text)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_and_profiles_share_a_target_folder() {
        for out in ["release/build/a-12/out", "debug/build/b-34/out", "debug/build/c/56/out"] {
            let target = Path::new("/build/target");
            assert_eq!(target_dir(&target.join(out)), target);
        }
    }
}
