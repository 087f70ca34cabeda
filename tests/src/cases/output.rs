//! The launcher loses none of its PEs' output, and replaces none of the user's files.

use std::fs;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use libtest_mimic::Trial;

use super::c::{build, oshrun};
use super::{Finish, Outcome, needs_prefix, program, symheap, test_case, test_case_if};

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("output::full_device", full_device),
        test_case("output::non_blocking_pipe", non_blocking_pipe),
        test_case("output::slow_filter", slow_filter),
        test_case("output::filter_that_outlasts_the_launcher", filter_that_outlasts_the_launcher),
        test_case("output::keeps_the_users_files", keeps_the_users_files),
        test_case_if("output::of_a_crash", needs_prefix, || {
            let outcome = oshrun(2).arg(build("guest.c", &[])).arg("crash").finish();
            outcome.ended_with(137).said_times(2, "reached step 1");
        }),
    ]
}

/// Runs `script`, in which `$0` is the `symheap` command.
fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-c", script]).arg(program("symheap")).finish()
}

fn full_device() {
    let outcome = shell("$0 run -n 2 echo result >/dev/full");
    outcome.ended_with(1).said(&["cannot write the standard output of PE", "No space left"]);
    shell("$0 run -n 2 sh -c 'echo result >&2' 2>/dev/full").ended_with(1);
}

fn non_blocking_pipe() {
    let (mut reader, writer) = std::io::pipe().expect("a pipe");
    // SAFETY: `writer` owns the descriptor, and `F_SETFL` accesses no memory.
    assert_eq!(unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) }, 0);
    let mut launcher =
        symheap(&["run", "-n", "2", "seq", "100000"]).stdout(writer).spawn().expect("it starts");
    // Let the pipe fill up.
    std::thread::sleep(Duration::from_millis(500));
    let mut text = String::new();
    reader.read_to_string(&mut text).expect("the pipe is read");
    assert!(launcher.wait().expect("the child is ours").success());
    let sum: u64 = text.lines().map(|line| line.parse::<u64>().expect("a whole line")).sum();
    assert_eq!((text.lines().count(), sum), (200_000, 100_000 * 100_001));
}

fn slow_filter() {
    for status in [0, 3] {
        let pe = format!("seq -f line%g 10 | (sleep 0.3; cat) & exit {status}");
        let outcome = shell(&format!("$0 run -n 2 sh -c '{pe}'; echo ended with $?"));
        let (before, after) = outcome.output.split_once("ended with ").expect("the shell went on");
        assert_eq!(
            (before.matches("line").count(), after.trim()),
            (20, &*status.to_string()),
            "{before}"
        );
    }
}

/// The filter writes only after the launcher has exited, so a launcher that waited for it would hang.
fn filter_that_outlasts_the_launcher() {
    let pe = "(while kill -0 $PPID 2>/dev/null; do sleep 0.1; done; echo late line) &";
    let outcome = shell(&format!("$0 run -n 1 sh -c '{pe}'; echo ended with $?"));
    outcome
        .said(&["still has the standard output of PE 0 open"])
        .said(&["ended with 0"])
        .said(&["late line"]);
}

fn keeps_the_users_files() {
    const OWN: &str = "print('a day of work')\n";
    let folder = tempfile::tempdir().expect("a temporary folder");
    let run = |args: &str| symheap(&Vec::from_iter(args.split(' '))).current_dir(&folder).finish();
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).ok();
    for (file, args) in [
        ("train.py", "run -n 2 --trace train.py config.yaml"),
        ("logo.svg", "run -n 2 --trace logo true"),
        ("figure.svg", "bench --quick --plot figure.svg"),
    ] {
        fs::write(folder.path().join(file), OWN).expect("the file is written");
        run(args).ended_with(1).said(&["will not replace", file]);
        assert_eq!(read(file).as_deref(), Some(OWN));
    }
    assert_eq!([read("train.py.svg"), read("logo")], [None, None]);

    // A new trace replaces an earlier one, but a job that fails to start does not.
    run("run -n 1 --trace run.json echo first").succeeded();
    run("run -n 1 --trace run.json echo second").succeeded();
    run("run -n 1 --trace run.json no-such-program").ended_with(127);
    for file in ["run.json", "run.json.svg"] {
        assert!(read(file).is_some_and(|text| text.contains("echo second")));
    }
}
