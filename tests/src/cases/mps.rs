//! The MPS daemon that `symheap run` starts for processes that share a GPU.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use super::command::shell;
use super::machine::Machine;
use super::running::group_if_alive;
use super::{Finish, needs_gpu, symheap, test_case, test_case_if, without_mps};
use crate::programs::faults::MARK;

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("mps::keeper_stops_its_daemon", keeper_stops_its_daemon),
        test_case("mps::stuck_daemon::failed_job", || stuck_daemon(3)),
        test_case("mps::stuck_daemon::good_job", || stuck_daemon(0)),
        test_case_if("mps::always_stops", needs_gpu, always_stops),
        test_case_if("mps::too_many_pes", needs_gpu, too_many_pes),
        test_case_if("mps::warns_if_missing", needs_gpu, warns_if_missing),
    ]
}

/// Makes `command` run `script` in place of NVIDIA's control program, so that a test needs no GPU.
fn mock_control(command: &mut Command, folder: &Path, script: &str) {
    let mock = folder.join("nvidia-cuda-mps-control");
    fs::write(&mock, format!("#!/bin/sh\ncd {}\n{script}\n", folder.display()))
        .and_then(|()| fs::set_permissions(&mock, fs::Permissions::from_mode(0o755)))
        .expect("the mock is written");
    command.env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
}

fn is_alive(process: &str) -> bool {
    group_if_alive(process.parse().expect("a process id")).is_some()
}

fn keeper_stops_its_daemon() {
    let (folder, mut keeper) =
        (tempfile::tempdir().expect("a temporary folder"), symheap(&["keep-mps"]));
    let script = "read command; echo \"$1$command in $CUDA_MPS_PIPE_DIRECTORY\" >> log";
    mock_control(&mut keeper, folder.path(), script);
    let outcome = keeper.finish().succeeded();
    let pipes = outcome.output.trim();
    assert_eq!(
        fs::read_to_string(folder.path().join("log")).ok(),
        Some(format!("-d in {pipes}\nquit -t 5 in {pipes}\n"))
    );
    assert!(!Path::new(pipes).exists());
}

/// A daemon that ignores `quit` is killed with its server, and does not delay a failed job.
fn stuck_daemon(status: i32) {
    const CONTROL: &str = r#"test "$1" = -d || exit 0
        sh -c 'sleep 60 & echo $$ $! > processes; wait' &"#;
    let machine = Machine::new("a");
    let mut job = shell("2", &format!("echo {MARK}$(date +%s%3N); sleep 0.3; exit {status}"));
    mock_control(machine.set_up(&mut job), &machine.file(""), CONTROL);
    let outcome = job.finish().ended_with(status).said_times(0, "warning");
    if status != 0 {
        outcome.in_time();
    }
    let processes = fs::read_to_string(machine.file("processes")).expect("the daemon ran");
    let alive: Vec<_> = processes.split_whitespace().map(is_alive).collect();
    assert_eq!(alive, [false; 2], "the daemon or its server outlived the job");
}

fn always_stops() {
    let pes = (symheap::device_count().expect("the settings are good") + 1).to_string();
    for (ending, status) in
        [("true", 0), ("exit 3", 3), ("kill -INT $PPID", 130), ("kill -KILL $PPID", 137)]
    {
        let show = "echo daemon $CUDA_MPS_PIPE_DIRECTORY $(cat $CUDA_MPS_PIPE_DIRECTORY/*.pid)";
        // The pause gives the launcher time to forward that line.
        let script = format!("$0; test $SYMHEAP_PE != 0 || {{ {show}; sleep 0.3; {ending}; }}");
        let outcome = shell(&pes, &script).finish().ended_with(status).said_times(0, "warning");
        let daemon =
            outcome.output.lines().find_map(|line| line.strip_prefix("daemon ")?.split_once(' '));
        let (pipes, pid) = daemon.unwrap_or_else(|| panic!("no daemon ran:\n{}", outcome.output));
        let is_there = || Path::new(pipes).exists() || is_alive(pid);
        // A launcher waits for its daemon to stop, unless the launcher was killed.
        let began = Instant::now();
        while status == 137 && is_there() && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(!is_there(), "the daemon outlived `{ending}`");
    }
}

fn warns_if_missing() {
    let gpus = symheap::device_count().expect("the settings are good");
    let mut job = without_mps(gpus + 1, "waits");
    job.env("SUITE_SAMPLE", "20").finish().succeeded().said_times(1, "share a GPU without MPS");
}

fn too_many_pes() {
    let outcome = shell("49", "exec $0").env("CUDA_VISIBLE_DEVICES", "0").finish();
    outcome.ended_with(1).said(&["symheap: PE ", "too many PEs: MPS takes 48"]);
}
