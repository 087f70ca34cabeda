//! Compiles a package's kernels for the GPU. Call it from `build.rs`:
//!
//! ```no_run
//! symheap_build::kernels("src/kernels.rs");
//! ```
//!
//! The file is an ordinary module of the package, which is how the emulator runs it. It is
//! compiled a second time, with its submodules and without `std`, to PTX. The build script only plans
//! that. `#[kernel]` carries the plan out when the package is built, and not when it is checked.
//!
//! That needs the toolchain's `rust-src` component or its `nvptx64-nvidia-cuda` target. With
//! neither, the build warns and goes on, and the kernels run on the emulator only.

mod cargo;
#[doc(hidden)]
pub mod deferred;
mod llvm;
mod package;
mod ptx;
mod symbols;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The variable that names the folder of a package's plans.
const PLANS: &str = "SYMHEAP_KERNELS";

/// Compiles the kernels of the module in `file`, a path from the package's root.
pub fn kernels(file: impl AsRef<Path>) {
    Build::new().file(file).compile();
}

/// Like [`kernels`], for several modules or with more crates.
#[derive(Debug, Default)]
#[must_use = "nothing is built before `compile`"]
pub struct Build {
    files: Vec<PathBuf>,
    dependencies: Vec<String>,
    cfgs: Vec<String>,
}

impl Build {
    /// Starts a build with no modules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the module in `file`. The modules are each other's siblings: `super::NAME`.
    pub fn file(mut self, file: impl AsRef<Path>) -> Self {
        self.files.push(file.as_ref().into());
        self
    }

    /// Lets the kernels use a `no_std` crate. `entry` is a line of a manifest's `[dependencies]`,
    /// with any path absolute. The package itself must depend on the crate too.
    pub fn dependency(mut self, entry: &str) -> Self {
        self.dependencies.push(entry.into());
        self
    }

    /// Sets a `cfg` for the kernels, as rustc's `--cfg` does. The package's features are set
    /// automatically.
    pub fn cfg(mut self, cfg: &str) -> Self {
        self.cfgs.push(cfg.into());
        self
    }

    /// Has the kernels compiled when the package is built.
    pub fn compile(self) {
        self.plan().unwrap_or_else(|error| fail(&*error));
    }

    /// Returns the PTX of all exported functions as one module, or `None` if the toolchain cannot
    /// compile for GPUs.
    #[doc(hidden)]
    pub fn functions(self) -> Option<String> {
        // Clippy never runs the code that it checks, so skip the slow compilation.
        println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
        let compile = |plan: cargo::Plan| {
            let compiled = plan.compile()?;
            for file in &compiled.sources {
                println!("cargo::rerun-if-changed={}", file.display());
            }
            Ok(fs::read_to_string(plan.package.join("all.ptx"))?)
        };
        let plan = package::prepare(&self).unwrap_or_else(|error| fail(&*error));
        let ptx: Result<_> = compile(plan.filter(|_| env::var_os("CLIPPY_ARGS").is_none())?);
        Some(ptx.unwrap_or_else(|error| fail(&*error)))
    }

    fn plan(&self) -> Result<()> {
        let folder = Path::new(&variable("OUT_DIR")?).join("symheap-kernels");
        // Files from an earlier run of the build script may be out of date.
        static CLEAR: Once = Once::new();
        CLEAR.call_once(|| drop(fs::remove_dir_all(&folder)));
        fs::create_dir_all(&folder)?;
        println!("cargo::rustc-env={PLANS}={}", folder.display());
        let Some(plan) = package::prepare(self)? else {
            let why = "the Rust toolchain could not compile for GPUs; run `rustup \
                 component add rust-src` and build again";
            println!("cargo::warning=kernels will run on the emulator only: {why}");
            println!("cargo::rustc-env=SYMHEAP_KERNELS_MISSING={why}");
            return Ok(());
        };
        plan.write(&folder.join(plan.package.file_name().ok_or("no package")?))
    }
}

fn fail(error: &dyn Error) -> ! {
    eprintln!("symheap could not compile the kernels for the GPU:\n{error}");
    std::process::exit(1);
}

fn variable(name: &str) -> Result<String> {
    let cure = "call this from the build.rs of a package that depends on `symheap`";
    env::var(name).map_err(|_| format!("{name} is not set: {cure}").into())
}
