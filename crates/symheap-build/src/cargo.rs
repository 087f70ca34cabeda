//! Compiles a generated package for the GPU, with a nested cargo.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::Result;

pub const TARGET: &str = "nvptx64-nvidia-cuda";

/// The compiler flags of every crate in the build. The last two keep a block barrier from being
/// duplicated into branches that a warp's threads take separately, as clang does for CUDA.
const FLAGS: [&str; 4] = [
    "-Ctarget-cpu=sm_80",
    // A jump table costs a load, and hides from the assembler which case a constant operand
    // selects.
    "-Cjump-tables=no",
    "-Cllvm-args=-force-attribute=convergent",
    "-Zmir-enable-passes=-JumpThreading",
];

/// How the outer build's variables begin. Its flags, wrappers and profile are for the host, and even
/// incremental compilation would change the generated code. Its job server may not be inherited.
const FOR_HOST: [&str; 9] = [
    "RUSTFLAGS",
    "RUSTC_WORKSPACE_WRAPPER",
    "CARGO_PROFILE_",
    "CARGO_BUILD_",
    "CARGO_INCREMENTAL",
    "CARGO_MAKEFLAGS",
    "MAKEFLAGS",
    "CLIPPY_",
    crate::PLANS,
];

/// What only a build script can know of how to compile a package.
pub struct Plan {
    pub package: PathBuf,
    pub cargo: String,
    pub rustc: String,
    /// The folder of `symheap-device`.
    pub device: String,
    /// More arguments of `cargo rustc`, which end among those that it passes on.
    pub arguments: Vec<String>,
}

/// A package that has been compiled to `all.ptx` and `all.ll` in its folder.
pub struct Compiled {
    /// The files that it was compiled from, apart from its own.
    pub sources: Vec<PathBuf>,
    /// Other builds write the same files.
    _lock: fs::File,
}

impl Plan {
    pub fn write(&self, file: &Path) -> Result<()> {
        let fields = [&self.package.display().to_string(), &self.cargo, &self.rustc, &self.device];
        let fields = Vec::from_iter(fields.into_iter().chain(&self.arguments).map(String::as_str));
        Ok(fs::write(file, fields.join("\0"))?)
    }

    pub fn read(file: &Path) -> Result<Self> {
        let text = fs::read_to_string(file)?;
        let mut fields = text.split('\0').map(str::to_owned);
        let [package, cargo, rustc, device] = [(); 4].map(|()| fields.next().unwrap_or_default());
        Ok(Self { package: package.into(), cargo, rustc, device, arguments: fields.collect() })
    }

    /// Its error has a line for each of the compiler's.
    pub fn compile(&self) -> Result<Compiled> {
        let (package, target_dir) = (&self.package, self.package.parent().ok_or("no package")?);
        let lock = fs::File::create(target_dir.join("lock"))?;
        lock.lock()?;
        let mut cargo = Command::new(&self.cargo);
        cargo.args(["rustc", "--quiet", "--color=never", "--message-format=short", "--release"]);
        cargo.args(["--target", TARGET, "--target-dir"]).arg(target_dir).args(&self.arguments);
        cargo.arg(format!("--emit=asm={0}/all.ptx,llvm-ir={0}/all.ll", package.display()));
        // An array stays in registers only if the loops and closures that index it are flattened.
        cargo.arg("-Cllvm-args=-unroll-threshold=2000 -inline-threshold=5000");
        for (name, _) in env::vars_os() {
            if FOR_HOST.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                cargo.env_remove(name);
            }
        }
        let device = format!("--remap-path-prefix={}=symheap-device", self.device);
        cargo.current_dir(package).env("RUSTC", &self.rustc).env("RUSTC_BOOTSTRAP", "1");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f") + "\x1f" + &device);
        let output = cargo.output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let rule = fs::read_to_string(target_dir.join(TARGET).join("release/libkernels.d"))?;
        let rule = rule.replace("\\ ", "\0");
        let files = rule.split_whitespace().skip(1).map(|it| PathBuf::from(it.replace('\0', " ")));
        let sources = files.filter(|file| !file.starts_with(package) && file.is_file()).collect();
        Ok(Compiled { sources, _lock: lock })
    }
}
