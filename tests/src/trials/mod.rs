//! The list of tests, and how they start programs.

mod c;
mod cluster;
mod code;
mod command;
mod cuda;
mod cuda_interop;
mod device;
mod examples;
mod failures;
mod guest;
mod hangs;
mod host;
mod hosts;
mod installed;
mod job_size;
mod lanes;
mod limits;
mod manual;
mod memory;
mod misuse;
mod outages;
mod output;
mod outside;
mod refusals;
mod running;
mod schedules;
mod soak;
mod start;
mod tools;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

pub use lanes::run;
use libtest_mimic::{Completion, Trial};
use running::{Finish, Outcome};

/// Those that mostly sleep come first, since the compilers run beside them.
fn all() -> Vec<Trial> {
    [
        code::trials(),
        command::trials(),
        limits::trials(),
        failures::trials(),
        hangs::trials(),
        output::trials(),
        guest::trials(),
        outages::trials(),
        soak::trials(),
        tools::trials(),
        schedules::trials(),
        examples::trials(),
        device::trials(),
        host::trials(),
        c::trials(),
        refusals::trials(),
        memory::trials(),
        start::trials(),
        job_size::trials(),
        cluster::trials(),
        cuda::trials(),
        cuda_interop::trials(),
        installed::trials(),
        manual::trials(),
        misuse::trials(),
        outside::trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn trial(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    trial_if(name, || Ok(()), test)
}

/// A test that is skipped, with the reason, where `needs` fails.
fn trial_if(
    name: impl Into<String>,
    needs: fn() -> Result<(), &'static str>,
    test: impl FnOnce() + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, move || {
        Ok(needs()
            .map(|()| test())
            .map_or_else(Completion::ignored_with, |()| Completion::Completed))
    })
}

fn has_gpu() -> bool {
    static FOUND: LazyLock<bool> =
        LazyLock::new(|| symheap::device_count().is_ok_and(|gpus| gpus > 0));
    *FOUND
}

fn needs_gpu() -> Result<(), &'static str> {
    has_gpu().then_some(()).ok_or("skipped: needs a GPU")
}

/// Has `job` run one case in so many, unless `SUITE_SAMPLE` says otherwise.
fn sample<'a>(job: &'a mut Command, one_in: &str) -> &'a mut Command {
    job.env("SUITE_SAMPLE", std::env::var_os("SUITE_SAMPLE").unwrap_or(one_in.into()))
}

/// The number of the line of `source` that ends with the comment `name`.
fn line_of(source: &str, name: &str) -> usize {
    let is_it = |line: &str| {
        line.ends_with(&format!("// {name}")) || line.ends_with(&format!("/* {name} */"))
    };
    1 + source.lines().position(is_it).unwrap_or_else(|| panic!("no comment names a line {name}"))
}

fn suite() -> PathBuf {
    std::env::current_exe().expect("the suite has a path")
}

/// A program of the workspace. It lies beside the suite in a bundle, and is built here under cargo.
fn program(name: &str) -> PathBuf {
    let suite = suite();
    let Some(cargo) = std::env::var_os("CARGO") else { return suite.with_file_name(name) };
    let folder = suite.ancestors().nth(2).expect("cargo puts tests in PROFILE/deps");
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let release = folder.ends_with("release").then_some("--release");
        Command::new(cargo)
            .args(["build", "--quiet", "--bins", "--lib", "--tests"])
            .args(release)
            .current_dir(source_root())
            .finish()
            .succeeded();
    });
    folder.join(name)
}

/// Where `cargo xtask test`, or the bundle, has installed the C library.
fn prefix() -> PathBuf {
    program("prefix")
}

/// A path of the repository, which a bundle has a copy of.
fn source(path: &str) -> PathBuf {
    let bundled = prefix().with_file_name("source");
    if bundled.exists() { bundled.join(path) } else { source_root().join(path) }
}

fn source_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests are in the workspace")
}

fn needs_prefix() -> Result<(), &'static str> {
    prefix()
        .exists()
        .then_some(())
        .ok_or("skipped: needs the C library, which `cargo xtask test` installs")
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pes {
    Threads(usize),
    Processes(usize),
}

impl Pes {
    fn both(count: usize) -> [Self; 2] {
        [Self::Threads(count), Self::Processes(count)]
    }

    fn label(self) -> String {
        match self {
            Self::Threads(count) => format!("{count}_threads"),
            Self::Processes(count) => format!("{count}_processes"),
        }
    }

    /// Runs `program`, which takes a number of threads after `args`.
    fn command(self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let (mut command, threads) = match self {
            Self::Threads(count) => (Command::new(program), count),
            Self::Processes(count) => {
                let mut launcher = symheap(&["run", "-n", &count.to_string()]);
                launcher.arg(program);
                (launcher, 1)
            }
        };
        command.args(args).arg(threads.to_string());
        command
    }

    /// Runs one of the suite's own programs.
    fn job(self, name: &str) -> Command {
        self.command(suite(), &["--program", name])
    }
}

fn symheap(args: &[&str]) -> Command {
    let mut command = Command::new(program("symheap"));
    command.args(args);
    command
}

/// Runs one of the suite's own programs as processes that take turns on a GPU.
fn without_mps(pes: usize, name: &str) -> Command {
    let mut command = symheap(&["run", "--no-mps", "-n", &pes.to_string()]);
    command.arg(suite()).args(["--program", name, "1"]);
    command
}
