//! A failure ends the job in time, with a status and a message that names the PE and the cause. No
//! PE gets a result.

use std::process::Command;

use libtest_mimic::Trial;

use super::running::Running;
use super::{Finish, Outcome, Pes, has_gpu, line_of, program, test_case, without_mps};
use crate::programs::faults::RESULT;

/// Faults that one PE detects at a known line of the kernel, with their messages.
const ON_A_LINE: [(&str, &str); 15] = [
    ("pe", "PE 3 is out of range for a job of 3 PEs"),
    ("negative_pe", "PE -1 is out of range"),
    ("index", "index 16 is out of bounds for length 16"),
    ("range", "a range reaches 17, past its limit of 16"),
    ("core_index", "thread 40): it panicked"),
    ("panic", "(block 0, thread 40): it panicked: the mesh is torn"),
    ("formatted_panic", "it panicked"),
    ("length", "has 5 elements where the call needs 4"),
    ("root", "root 3 is out of range for a team of 3 PEs"),
    ("overlap", "source and destination overlap"),
    ("private", "at thread scope only"),
    ("stride", "a stride is zero"),
    ("misaligned", "is not a multiple of 16"),
    ("not_member", "a team that it is not in"),
    ("parts", "has 16 elements where the call needs 15"),
];

/// A program, its expected status as threads and as processes, and parts of its error message. By
/// default the other PEs wait in a kernel; a suffix after `/` selects something else.
type Ending = (&'static str, Option<i32>, Option<i32>, &'static [&'static str]);

const OTHERS: &[Ending] = &[
    ("other_call", Some(1), Some(1), &["PE 1", "barrier", "reduce"]),
    (
        "other_length",
        Some(1),
        Some(1),
        &["PE 1", "(sum of u32, 9 elements)", "(sum of u32, 16 elements)"],
    ),
    ("other_root", Some(1), None, &["PE 1", "4 elements of 4 bytes, root 0", "root 1"]),
    (
        "other_operator",
        None,
        Some(1),
        &["PE 1", "max of f32, 4 elements", "sum of u32, 4 elements"],
    ),
    (
        "other_buffer",
        Some(1),
        None,
        &["PE 1", "(sum of u32, 4 elements) with other buffers than PE"],
    ),
    (
        "other_length_on_stream",
        Some(1),
        Some(1),
        &["PE 1", "on the GPU", "min of u32, 5 el", "min of u32, 9 el"],
    ),
    (
        "beside_a_slow_pe",
        None,
        Some(1),
        &["PE 1", "PE 2", "1 elements", "2 elements", "in reduce at", "faults.rs:"],
    ),
    (
        "check:past_the_end",
        Some(1),
        Some(1),
        &["PE 1: a kernel failed at", "64 bytes at", "not within one live block"],
    ),
    ("check:freed", Some(1), None, &["PE 1: a kernel failed at", "4 bytes at", "freed"]),
    ("check:not_symmetric", Some(1), None, &["PE 1: a kernel failed at", "0x40 is not symmetric"]),
    ("concurrent", Some(1), None, &["PE 1: ", "in collectives of one team at once"]),
    ("offsets", Some(1), None, &["the offsets of PE 1", "length of 8"]),
    ("not_collective", Some(1), None, &["PE 1: ", "needs `launch_collective`"]),
    ("exit", Some(7), Some(7), &[]),
    ("exit_zero", Some(0), Some(0), &[]),
    ("host_exit", Some(7), Some(7), &[]),
    (
        "host_panic",
        Some(1),
        Some(101),
        &["PE 1: panicked at", "faults.rs", "the input is upside down"],
    ),
    ("host_panic/host", Some(1), Some(101), &["PE 1: panicked"]),
    ("host_panic/all_running", Some(1), Some(101), &["PE 1: panicked"]),
    ("host_panic/asleep", Some(101), Some(101), &["PE 1: panicked"]),
    ("host_panic/stuck", Some(101), Some(101), &["PE 1: panicked"]),
    ("init:host_panic", None, Some(101), &["PE 1: panicked at", "the input is upside down"]),
    ("init:panic", None, Some(1), &["PE 1: ", "the mesh is torn"]),
    ("error", Some(1), Some(1), &["PE 1: the file has no header"]),
    ("return/host", Some(1), Some(1), &["PE 1: left the job while PE", "waits for it in barrier"]),
    ("other_host_call/host", Some(1), Some(1), &["PE 1", "alloc", "barrier"]),
    ("status", None, Some(9), &["PE 1: exited with status 9"]),
    ("quit", None, Some(1), &["PE 1: exited without finalising"]),
    ("abort", None, Some(134), &["PE 1: was killed by SIGABRT"]),
    ("kill", None, Some(137), &["PE 1: was killed by SIGKILL (process ", " on host "]),
    ("stop_launcher", None, Some(143), &["the launcher got SIGTERM"]),
    ("kill_launcher", None, Some(137), &[]),
];

pub fn cases() -> Vec<Trial> {
    let mut cases = Vec::new();
    let mut add = |fault: &'static str, pes: Pes, status, words: Vec<String>| {
        let test = move || {
            check(
                pes.job(&format!("fault:{fault}"))
                    .env("SYMHEAP_CHECK", fault.starts_with("check:").to_string()),
                status,
                &words.iter().map(String::as_str).collect::<Vec<_>>(),
            )
        };
        cases.push(test_case(format!("failures::{fault}::{}", pes.label()), test));
    };
    for (i, (fault, message)) in ON_A_LINE.into_iter().enumerate() {
        let line = line_of(include_str!("../kernels/faults.rs"), fault);
        for pes in Pes::both(3).into_iter().take(if i % 5 == 0 { 2 } else { 1 }) {
            add(
                fault,
                pes,
                1,
                vec![
                    "PE 1: a kernel failed at".into(),
                    format!("src/kernels/faults.rs:{line} "),
                    message.into(),
                ],
            );
        }
    }
    for &(fault, threads, processes, words) in OTHERS {
        for (pes, status) in Pes::both(3).into_iter().zip([threads, processes]) {
            status.into_iter().for_each(|status| {
                add(fault, pes, status, words.iter().map(|&word| word.into()).collect())
            });
        }
    }
    // This runs without MPS, where killing a process with a running kernel would endanger the others.
    cases.push(test_case("failures::kill_with_a_running_kernel", || {
        let mut job = without_mps(3, "fault:kill/all_running");
        check(&mut job, 137, &["PE 1: was killed by SIGKILL"]);
    }));
    cases.push(test_case("failures::after_the_first_has_left", after_the_first_has_left));
    cases
}

/// Without a launcher, a PE notices a peer's death even after the job's first process has exited.
fn after_the_first_has_left() {
    let start = |_| {
        let mut job = Pes::Threads(1).job("fault:after_the_first");
        job.env("SYMHEAP_NODES", "1").env("SYMHEAP_PES_PER_NODE", "3");
        // A single-node job does not open this port.
        job.env("SYMHEAP_SERVER", "localhost:0");
        job.env("SYMHEAP_SECRET", format!("of suite {}", std::process::id()));
        job.env("SYMHEAP_DEVICE", "cpu").env("SYMHEAP_TIMEOUT", "10").start()
    };
    let mut outcomes = [0, 1, 2].map(start).map(Running::finish);
    outcomes.sort_by_key(|outcome| outcome.status);
    let output = outcomes.iter().map(|outcome| &*outcome.output).collect::<String>();
    assert_eq!(outcomes.map(|outcome| outcome.status), [0, 1, 137], "{output}");
    Outcome { status: 1, output }.in_time().said(&["PE 1: its process ended without finalising"]);
}

fn check(job: &mut Command, status: i32, words: &[&str]) {
    job.env("RUST_BACKTRACE", "0")
        .finish()
        .in_time()
        .ended_with(status)
        .said(words)
        .said_times(0, RESULT);
    gpu_is_usable();
}

pub fn gpu_is_usable() {
    if has_gpu() {
        Command::new(program("ring")).finish().succeeded().said(&["PE 0 got [3, 3, 3]"]);
    }
}
