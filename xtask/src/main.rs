//! `cargo xtask`: each task sets up what it needs.

mod bundle;
mod install;
mod layers;
mod python;
mod setup;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the heat example on 4 PEs
    Demo {
        /// More options for it, such as --width 2048
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run the tests, on a GPU if there is one
    Test {
        /// Run only the tests whose names contain this. Python tests begin with `python::`
        filter: Option<String>,
    },
    /// Run the layer check, cargo-deny, rustfmt, clippy (also for the GPU), rustdoc, ruff and mypy
    Lint,
    /// Check that modules import in one direction. `lint` does this too
    Layers,
    /// Write the PTX of the library's own kernels, after a change to their source
    Ptx,
    /// Install the commands, the C library and its headers
    Install {
        /// Install into DIR/bin, DIR/lib and DIR/include
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
    },
    /// Pack the tests, examples and benchmarks for a GPU machine with no Rust
    GpuBundle {
        /// The folder to fill [default: target/gpu-bundle]
        #[arg(long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
}

/// Cargo's target folder, found from the path of this program.
fn target_dir() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    Ok(program.ancestors().nth(2).unwrap_or(&program).into())
}

fn main() -> Result<()> {
    let (task, sh) = (Task::parse(), Shell::new()?);
    // Paths on the command line are relative to the user's working directory.
    let here = sh.current_dir();
    sh.change_dir(Path::new(&std::env::var("CARGO_MANIFEST_DIR")?).join(".."));
    if !matches!(task, Task::Layers) {
        setup::gpu_core(&sh)?;
    }
    let built = target_dir()?.join("release");
    match task {
        Task::Demo { args } => {
            cmd!(sh, "cargo build --release --package heat").run()?;
            sh.change_dir(here);
            cmd!(sh, "{built}/heat -n 4 {args...}").run()?;
        }
        Task::Test { filter } => {
            setup::cuda_tools(&sh)?;
            setup::build_systems(&sh)?;
            let of_python = filter.as_deref().map(|filter| filter.strip_prefix("python::"));
            let (aside, needs_python) = (sh.clone(), of_python != Some(None));
            // Download during the build, which leaves a core idle at times. A failure here is
            // ignored, since it recurs when the packages are needed.
            let fetching = std::thread::spawn(move || {
                _ = needs_python.then(|| python::environment(&aside));
            });
            // `--tests` selects the same features as `cargo test`, so that nothing is built twice.
            let build = cmd!(sh, "cargo build --release --bins --lib --tests").run();
            let _ = fetching.join();
            build?;
            let prefix = built.join("prefix");
            install::install(&sh, &built, &prefix)?;
            let others = || match (of_python.flatten(), filter.as_deref()) {
                (None, filter) => {
                    Ok(cmd!(sh, "cargo test --release {filter...}").env("SUITE_JOBS", "1").run()?)
                }
                _ => Ok(()),
            };
            match needs_python {
                true => python::test_after(&sh, &prefix, of_python.flatten(), others)?,
                false => others()?,
            }
        }
        Task::Layers => layers::check(&sh.current_dir())?,
        Task::Lint => {
            layers::check(&sh.current_dir())?;
            setup::linters(&sh)?;
            let deny = setup::cargo_deny(&sh)?;
            // Advisories need a database from the internet, so the hosted workflow checks those.
            cmd!(sh, "{deny} check licenses bans sources").run()?;
            python::lint(&sh)?;
            // In a folder of their own, the checks neither wait for the tests' build nor invalidate it.
            sh.set_var("CARGO_TARGET_DIR", target_dir()?.join("lint"));
            cmd!(sh, "cargo fmt --all --check").run()?;
            cmd!(sh, "cargo clippy --release --workspace --all-targets -- -D warnings").run()?;
            let (target, core) =
                (setup::GPU_TARGET, (!setup::has_gpu_target(&sh)?).then_some("-Zbuild-std=core"));
            for features in ["--features=", "--features=_intrinsics"] {
                cmd!(sh, "cargo clippy --release -p symheap-device {features} --target={target} {core...} -- -D warnings")
                    .env("RUSTC_BOOTSTRAP", "1")
                    .env("CARGO_TARGET_DIR", target_dir()?.join("lint-gpu"))
                    .run()?;
            }
            cmd!(sh, "cargo doc --release --lib --no-deps")
                .env("RUSTDOCFLAGS", "-D warnings")
                .run()?;
        }
        Task::Ptx => cmd!(sh, "cargo run --release --package library-ptx").run()?,
        Task::Install { prefix } => {
            let (packages, prefix) = (install::PACKAGES, here.join(prefix));
            cmd!(sh, "cargo build --release {packages...}").run()?;
            install::install(&sh, &built, &prefix)?;
            println!("installed in {}", prefix.display());
        }
        Task::GpuBundle { output } => {
            bundle::pack(
                &sh,
                &built,
                &output.map_or(built.with_file_name("gpu-bundle"), |output| here.join(output)),
            )?;
        }
    }
    Ok(())
}
