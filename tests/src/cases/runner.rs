//! Schedules the test cases. Jobs run one at a time, since they would only compete for the cores or
//! the GPU. Many of them mostly sleep, so the cases that only compile run beside them, at low
//! priority.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use super::{all, has_gpu, is_under_cargo};

/// The name prefixes of the cases that only compile. With a GPU, later cases run their output.
const COMPILING: [&str; 6] =
    ["code::", "cuda::", "installed::headers", "installed::moved", "misuse::", "outside::"];

/// Whether the whole suite was asked for: by `cargo xtask test`, or by starting it without cargo.
pub fn is_full_run() -> bool {
    !is_under_cargo() || std::env::var_os("SUITE_JOBS").is_some()
}

/// Runs the selected cases. With `--test-threads`, the compiling cases get no thread of their own.
pub fn run(arguments: Arguments) -> ExitCode {
    if !is_full_run() && arguments.filter.is_none() && !arguments.list {
        println!(
            "skipped: the job suite takes many minutes, and needs programs that `cargo test` does \
             not build. Run `cargo xtask test`, or `cargo xtask test FILTER` for a part of it."
        );
        return ExitCode::SUCCESS;
    }
    let (cases, may_split) = (all(), arguments.test_threads.is_none() && !arguments.list);
    let arguments = Arguments { test_threads: arguments.test_threads.or(Some(1)), ..arguments };
    let compiles = |case: &Trial| COMPILING.iter().any(|start| case.name().starts_with(start));
    let has =
        |kind| cases.iter().any(|one| compiles(one) == kind && !arguments.is_filtered_out(one));
    if !may_split || !has(true) || !has(false) || has_gpu() {
        return libtest_mimic::run(&arguments, cases).exit_code();
    }
    let (compiling, jobs) = cases.into_iter().partition(compiles);
    let log = tempfile::NamedTempFile::new().expect("a temporary file");
    // They have a thread for each core, so that none is idle if the jobs end first.
    let logfile = Some(log.path().display().to_string());
    let logged = Arguments { logfile, test_threads: None, ..arguments.clone() };
    let aside = std::thread::spawn(move || {
        // A nice value is not enough. A waiting PE yields, which would give its core to a compiler
        // for a whole time slice, while its peers spin on the other cores.
        // SAFETY: the call only reads its parameter. It affects only this thread and its children.
        unsafe {
            libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 })
        };
        libtest_mimic::run(&logged, compiling)
    });
    let jobs = libtest_mimic::run(&arguments, jobs);
    let compiled = aside.join().expect("a test's panic is caught");
    print!("{}", std::fs::read_to_string(&log).expect("the log can be read"));
    if jobs.has_failed() { jobs } else { compiled }.exit_code()
}
