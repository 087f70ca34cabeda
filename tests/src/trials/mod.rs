//! The list of tests, and how they start programs.

mod c;
mod code;
mod command;
mod cuda;
mod device;
mod examples;
mod failures;
mod host;
mod installed;
mod outside;
mod start;

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use libtest_mimic::{Completion, Trial};

pub fn all() -> Vec<Trial> {
    [
        code::trials(),
        command::trials(),
        failures::trials(),
        examples::trials(),
        device::trials(),
        host::trials(),
        c::trials(),
        start::trials(),
        cuda::trials(),
        installed::trials(),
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

/// A program of the workspace. It lies beside the suite in a bundle, and is built here under cargo.
fn program(name: &str) -> PathBuf {
    let suite = std::env::current_exe().expect("the suite has a path");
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
        self.command(std::env::current_exe().expect("the suite has a path"), &["--program", name])
    }
}

fn symheap(args: &[&str]) -> Command {
    let mut command = Command::new(program("symheap"));
    command.args(args);
    command
}

/// How a command ended, and all that it printed.
struct Outcome {
    /// As a shell gives it.
    status: i32,
    output: String,
}

trait Finish {
    /// Runs the command until it and all its descendants have gone.
    fn finish(&mut self) -> Outcome;
}

impl Finish for Command {
    fn finish(&mut self) -> Outcome {
        let seconds = std::env::var("SUITE_SECONDS").ok().and_then(|text| text.parse().ok());
        let limit = Duration::from_secs(seconds.unwrap_or(600));
        let mut log = tempfile::tempfile().expect("a temporary file");
        let to_log = || Stdio::from(log.try_clone().expect("a file can be duplicated"));
        let mut child = self
            .stdin(Stdio::null())
            .stdout(to_log())
            .stderr(to_log())
            .process_group(0)
            .spawn()
            .expect("the program starts");
        let (began, group) = (Instant::now(), child.id());
        while has_live_members(group) {
            if let Some(late) = began.elapsed().checked_sub(limit) {
                // A launcher that is asked first lets its kernels leave.
                let (whom, signal) =
                    if late.as_secs() < 5 { (1, libc::SIGTERM) } else { (-1, libc::SIGKILL) };
                // SAFETY: signals the command, or the group that was made for it.
                unsafe { libc::kill(whom * group as i32, signal) };
                std::thread::sleep(Duration::from_secs(1));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let ended = child.wait().expect("the child is ours");
        let mut output = String::new();
        log.rewind().and_then(|()| log.read_to_string(&mut output)).expect("the output is text");
        Outcome { status: ended.code().unwrap_or(128 + ended.signal().unwrap_or(0)), output }
    }
}

/// Those that have ended but were not reaped do not count.
fn has_live_members(group: u32) -> bool {
    let stats = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| std::fs::read_to_string(entry.path().join("stat")).ok());
    stats.into_iter().any(|stat| {
        let fields: Vec<_> = stat.rsplit(") ").next().unwrap_or("").split(' ').take(3).collect();
        matches!(fields[..], [state, _, theirs] if state != "Z" && theirs == group.to_string())
    })
}

impl Outcome {
    #[track_caller]
    fn ended_with(self, status: i32) -> Self {
        assert!(
            self.status == status,
            "the status is {}, not {status}:\n{}",
            self.status,
            self.output
        );
        self
    }

    #[track_caller]
    fn succeeded(self) -> Self {
        self.ended_with(0)
    }

    /// Checks that one line has all of `words`.
    #[track_caller]
    fn said(self, words: &[&str]) -> Self {
        assert!(
            self.output.lines().any(|line| words.iter().all(|word| line.contains(word))),
            "no line has {words:?}:\n{}",
            self.output
        );
        self
    }

    #[track_caller]
    fn said_times(self, times: usize, words: &str) -> Self {
        assert!(
            self.output.matches(words).count() == times,
            "{words:?} is not there {times} times:\n{}",
            self.output
        );
        self
    }
}
