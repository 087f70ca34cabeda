//! Fetching what a fresh machine lacks. Nothing is done where it is there already.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::target_dir;

pub const GPU_TARGET: &str = "nvptx64-nvidia-cuda";

/// Pinned, since the tests hold register counts to limits.
const CUDA_WHEELS: [&str; 7] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-nvrtc==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-nvdisasm==13.2.86",
];

fn rustlib(sh: &Shell) -> Result<PathBuf> {
    Ok(Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join("lib/rustlib"))
}

/// Whether the toolchain has `core` compiled for the GPU.
pub fn has_gpu_target(sh: &Shell) -> Result<bool> {
    Ok(rustlib(sh)?.join(GPU_TARGET).exists())
}

/// That, or the source of `core`: from rustup, or else from conda-forge.
pub fn gpu_core(sh: &Shell) -> Result<()> {
    let rustlib = rustlib(sh)?;
    if has_gpu_target(sh)?
        || rustlib.join("src/rust/library/core").exists()
        || cmd!(sh, "rustup component add rust-src").run().is_ok()
    {
        return Ok(());
    }
    let version = cmd!(sh, "rustc --version").read()?;
    let (version, prefix) =
        (version.split(' ').nth(1).unwrap_or_default(), target_dir()?.join("tools/rust-src"));
    cmd!(sh, "micromamba create -yq --no-deps -p {prefix} -c conda-forge rust-src={version}")
        .run()
        .context(
            "neither rustup nor micromamba could fetch \
             rust-src, which compiling kernels needs",
        )?;
    Ok(cmd!(sh, "cp -RL {prefix}/lib/rustlib/src {rustlib}").run()?)
}

/// CUDA's compilers and `nvdisasm`, from NVIDIA's wheels unless they are on the path.
pub fn cuda_tools(sh: &Shell) -> Result<()> {
    if runs(sh, "nvcc") && runs(sh, "nvdisasm") {
        return Ok(());
    }
    let folder = target_dir()?.join("tools/cuda");
    let home = folder.join("nvidia/cu13");
    if !home.join("lib/libnvrtc.so").exists() {
        cmd!(
            sh,
            "python3 -m pip install --quiet --no-deps --upgrade --target {folder} {CUDA_WHEELS...}"
        )
        .run()
        .context("the tests need CUDA's nvcc and nvdisasm, or Python with pip to fetch them")?;
        // A wheel can hold no links, and linkers look for these names.
        for name in ["libcudart.so", "libnvrtc.so"] {
            cmd!(sh, "ln -sf {name}.13 {home}/lib/{name}").quiet().run()?;
        }
    }
    sh.set_var("CUDA_HOME", home);
    Ok(())
}

pub fn linters(sh: &Shell) -> Result<()> {
    for (command, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cmd!(sh, "cargo {command} --version").quiet().ignore_stderr().read().is_err() {
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    Ok(())
}

/// CMake and pkg-config, whose files the tests try, from their wheels unless they are on the path.
pub fn build_systems(sh: &Shell) -> Result<()> {
    let folder = target_dir()?.join("tools/build");
    let tools = [("cmake", "cmake", "cmake/data/bin"), ("pkg-config", "pkgconf", "pkgconf/.bin")];
    for (tool, wheel, bin) in tools.into_iter().filter(|(tool, ..)| !runs(sh, tool)) {
        let bin = folder.join(bin);
        if !bin.exists() {
            cmd!(sh, "python3 -m pip install --quiet --no-deps --target {folder} {wheel}")
                .run()
                .with_context(|| {
                    format!("the tests need {tool}, or Python with pip to fetch it")
                })?;
        }
        sh.set_var(tool.to_uppercase().replace('-', "_"), bin.join(wheel));
    }
    Ok(())
}

fn runs(sh: &Shell, tool: &str) -> bool {
    cmd!(sh, "{tool} --version").quiet().ignore_stderr().read().is_ok()
}
