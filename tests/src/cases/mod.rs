//! The list of test cases, and the helpers with which they start programs.

mod c;
mod cluster;
mod code;
mod command;
mod cuda;
mod cuda_interop;
mod device;
mod examples;
mod fabrics;
mod failures;
mod guest;
mod hangs;
mod host;
mod installed;
mod job_size;
mod limits;
mod links;
mod machine;
mod manual;
mod memory;
mod misuse;
mod mps;
mod namespaces;
mod outages;
mod output;
mod outside;
mod races;
mod reach;
mod refusals;
mod runner;
mod running;
mod schedules;
mod soak;
mod stand_in;
mod start;
mod tools;
mod topology;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::{Completion, Trial};
pub use runner::run;
use running::{Finish, Outcome};

/// Cases that mostly sleep come first, so that the compiling cases can run beside them.
fn all() -> Vec<Trial> {
    [
        code::cases(),
        command::cases(),
        mps::cases(),
        limits::cases(),
        failures::cases(),
        hangs::cases(),
        output::cases(),
        guest::cases(),
        outages::cases(),
        soak::cases(),
        tools::cases(),
        schedules::cases(),
        races::cases(),
        links::cases(),
        examples::cases(),
        device::cases(),
        host::cases(),
        stand_in::cases(),
        topology::cases(),
        c::cases(),
        refusals::cases(),
        memory::cases(),
        start::cases(),
        job_size::cases(),
        cluster::cases(),
        fabrics::cases(),
        reach::cases(),
        cuda::cases(),
        cuda_interop::cases(),
        installed::cases(),
        manual::cases(),
        misuse::cases(),
        outside::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn test_case(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    test_case_if(name, || Ok(()), test)
}

/// A test that is skipped, with the reason, where `needs` fails.
fn test_case_if(
    name: impl Into<String>,
    needs: fn() -> Result<(), &'static str>,
    test: impl FnOnce() + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, move || {
        Ok(needs_programs()
            .and_then(|()| needs())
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

/// Makes `job` run one case in `one_in`, unless `SUITE_SAMPLE` is already set.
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

fn is_under_cargo() -> bool {
    std::env::var_os("CARGO").is_some()
}

/// A program of the workspace: in cargo's output folder, or beside the suite in the GPU bundle.
fn program(name: &str) -> PathBuf {
    // Cargo puts tests in PROFILE/deps.
    let levels = if is_under_cargo() { 2 } else { 1 };
    suite().ancestors().nth(levels).expect("the suite is in a folder").join(name)
}

/// The suite builds nothing itself. A full run must not skip cases for that reason, so it fails instead.
fn needs_programs() -> Result<(), &'static str> {
    let names = ["symheap", "host-tests", "ring", "heat", "moe", "planted", machine::DRIVER];
    let Some(missing) = names.map(program).into_iter().find(|path| !path.exists()) else {
        return Ok(());
    };
    assert!(!runner::is_full_run(), "{} has not been built", missing.display());
    Err("skipped: needs the workspace's programs, which `cargo xtask test` builds")
}

/// The folder in which `cargo xtask test` or the GPU bundle has installed the C library.
fn prefix() -> PathBuf {
    program("prefix")
}

/// A file of the repository, or its copy in the GPU bundle.
fn source(path: &str) -> PathBuf {
    let bundled = prefix().with_file_name("source");
    if bundled.exists() { bundled.join(path) } else { source_root().join(path) }
}

fn source_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests are in the workspace")
}

fn needs_prefix() -> Result<(), &'static str> {
    needs_programs()?;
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

/// Runs one of the suite's own programs as processes that share a GPU by time-slicing.
fn without_mps(pes: usize, name: &str) -> Command {
    let mut command = symheap(&["run", "--no-mps", "-n", &pes.to_string()]);
    command.arg(suite()).args(["--program", name, "1"]);
    command
}
