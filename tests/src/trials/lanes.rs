//! The order of a run. Jobs go one at a time, since those that share the cores or a GPU only slow each
//! other down. Many mostly sleep, so the tests that only compile run beside them, at a low priority.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use super::{all, has_gpu};

/// The starts of their names. Where there is a GPU, later tests run what they make.
const COMPILING: [&str; 6] =
    ["code::", "cuda::", "installed::headers", "installed::moved", "misuse::", "outside::"];

/// With `--test-threads` there is one lane.
pub fn run(arguments: Arguments) -> ExitCode {
    let (trials, may_split) = (all(), arguments.test_threads.is_none() && !arguments.list);
    let arguments = Arguments { test_threads: arguments.test_threads.or(Some(1)), ..arguments };
    let compiles = |trial: &Trial| COMPILING.iter().any(|start| trial.name().starts_with(start));
    let has =
        |kind| trials.iter().any(|one| compiles(one) == kind && !arguments.is_filtered_out(one));
    if !may_split || !has(true) || !has(false) || has_gpu() {
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    let (compiling, jobs) = trials.into_iter().partition(compiles);
    let log = tempfile::NamedTempFile::new().expect("a temporary file");
    let logged = Arguments { logfile: Some(log.path().display().to_string()), ..arguments.clone() };
    let aside = std::thread::spawn(move || {
        // SAFETY: it has no precondition. On Linux it is for this thread, and for all that it starts.
        unsafe { libc::nice(10) };
        libtest_mimic::run(&logged, compiling)
    });
    let jobs = libtest_mimic::run(&arguments, jobs);
    let compiled = aside.join().expect("a test's panic is caught");
    print!("{}", std::fs::read_to_string(&log).expect("the log can be read"));
    if jobs.has_failed() { jobs } else { compiled }.exit_code()
}
