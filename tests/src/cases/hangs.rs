//! A job that hangs reports what each PE is waiting for, and a job that is only slow keeps running.

use std::process::Command;

use libtest_mimic::Trial;

use super::c::{build, oshrun};
use super::failures::gpu_is_usable;
use super::{Finish, Outcome, Pes, has_gpu, line_of, needs_prefix, test_case, test_case_if};
use crate::programs::faults::RESULT;

const TOTAL: &[&str] = &["deadlock: every thread of every PE waits"];

/// A case and the expected lines of its report. `{name}` stands for the number of the source line
/// that ends in the comment `name`.
type Hang = (&'static str, &'static [&'static [&'static str]]);

const ON_THE_HOST: &[Hang] = &[
    (
        "skip",
        &[
            TOTAL,
            &["PE 0 and PE 2: barrier_all at", "{barrier}: barrier of the world waits for PE 1"],
            &["PE 1: wait_until at", "{wait}: waits until the word at 0x", "is >= 5, and sees 2"],
        ],
    ),
    ("leave", &[TOTAL, &["PE 1: left the job"], &["PE 0 and PE 2: wait_until", "(on PE 0)"]]),
    ("any", &[TOTAL, &["PE 1: wait_until_any", "any of 4 words", "== 9"]]),
    (
        "lock",
        &[
            TOTAL,
            &["PE 2: lock at", "{lock}: waits for the lock at 0x"],
            &["PE 1: sync", "PE 0 and PE 2"],
        ],
    ),
    ("threads", &[TOTAL, &["PE 1: wait_until at", "{wait}"]]),
    (
        "cycle",
        &[
            &["deadlock: the collectives of PE 0 and PE 1 wait for each other"],
            &["PE 0: barrier at", "{cycle}: barrier of team", "(PE 0 and PE 1) waits for PE 1"],
            &["PE 1: barrier at", "waits for PE 0"],
            &["PE 2: running"],
        ],
    ),
    ("gpu:word", &[TOTAL, &["PE 1: wait_until at", "is > 6, and sees 0"]]),
];

/// Only the emulator can prove that a kernel is blocked. On a GPU these cases need a timeout.
const IN_KERNELS: &[Hang] = &[
    (
        "gpu:kernel",
        &[
            &["PE 0", "a kernel at", "{kernel barrier}: barrier of the world waits for PE 1"],
            &["PE 0", "a kernel at", "{kernel barrier}: a block waits for the others of its grid"],
            &[
                "PE 1: a kernel at",
                "{kernel wait} (block 0, thread 37): waits until",
                "< -4, and sees 0",
            ],
            &["PE 1: barrier_all at", "waits for a stream"],
        ],
    ),
    (
        "gpu:stream",
        &[
            &["PE 0", "a stream: barrier of the world waits for PE 1"],
            &["PE 1: a stream: waits until the word at", "!= 0, and sees 0"],
        ],
    ),
];

const IN_C: &[Hang] = &[
    (
        "skip",
        &[
            TOTAL,
            &[
                "PE 0 and PE 2: shmem_barrier_all at",
                "{barrier}: barrier of the world waits for PE 1",
            ],
            &[
                "PE 1: shmem_long_wait_until at",
                "{wait}: waits until the word at",
                "== 1, and sees -7",
            ],
        ],
    ),
    ("exit", &[TOTAL, &["PE 1: exit: finalize of the world waits for PE 0 and PE 2"]]),
    (
        "sets",
        &[
            &["the collectives of PE 0 and PE 1"],
            &["PE 1: shmem_barrier at", "active set (PE 0 and PE 1)"],
        ],
    ),
];

fn check(job: &mut Command, lines: &[&[&str]], sources: &[(&str, &str)]) -> Outcome {
    let with_line = |word: &&str| match word.strip_prefix('{').and_then(|rest| rest.split_once('}'))
    {
        Some((name, rest)) => {
            let (file, text) = sources[usize::from(name.starts_with("kernel"))];
            format!("{file}:{}{rest}", line_of(text, name))
        }
        None => word.to_string(),
    };
    let outcome = job.finish().in_time().ended_with(1).said_times(0, RESULT);
    lines.iter().fold(outcome, |outcome, words| {
        let words: Vec<_> = words.iter().map(with_line).collect();
        outcome.said(&words.iter().map(String::as_str).collect::<Vec<_>>())
    })
}

fn job(pes: Pes, case: &str) -> Command {
    pes.job(&format!("hang:{case}"))
}

/// Runs several cases at once, since their jobs mostly sleep.
pub fn side_by_side<T: Sync>(cases: &[T], test: impl Fn(&T) + Sync) {
    for cases in cases.chunks(if has_gpu() { 1 } else { 4 }) {
        std::thread::scope(|scope| cases.iter().for_each(|case| _ = scope.spawn(|| test(case))));
    }
}

pub fn cases() -> Vec<Trial> {
    const SOURCES: [(&str, &str); 2] = [
        ("programs/hangs.rs", include_str!("../programs/hangs.rs")),
        ("kernels/hangs.rs", include_str!("../kernels/hangs.rs")),
    ];
    let mut cases = Vec::new();
    for (hangs, in_kernels) in [(ON_THE_HOST, false), (IN_KERNELS, true)] {
        cases.extend(hangs.iter().map(|&(case, lines)| {
            test_case(format!("hangs::{case}"), move || {
                side_by_side(&Pes::both(3), |&pes| {
                    let limit = if in_kernels && has_gpu() { "2.5" } else { "0" };
                    check(job(pes, case).env("SYMHEAP_TIMEOUT", limit), lines, &SOURCES);
                });
                gpu_is_usable();
            })
        }));
    }
    cases.extend([
        test_case("hangs::kernels_wait_for_a_pe_that_left", || {
            let words = ["PE 1: left the job while PE", "in barrier on its GPU", "on host"];
            for pes in Pes::both(3) {
                // The deadlock detector is off, since on the emulator it would report first.
                side_by_side(&["gpu:finalize", "gpu:return"], |case| {
                    check(job(pes, case).env("SYMHEAP_DEADLOCK", "0"), &[&words], &SOURCES);
                });
            }
            gpu_is_usable();
        }),
        test_case("hangs::timeout", || {
            let lines: &[&[&str]] = &[
                &["has waited for 500ms, which is the SYMHEAP_TIMEOUT"],
                &["PE 0 and PE 2: barrier_all at", "{barrier}", "waits for PE 1"],
                &["PE 1: running"],
            ];
            check(job(Pes::Processes(3), "asleep").env("SYMHEAP_TIMEOUT", "0.5"), lines, &SOURCES);
            let mut endured = job(Pes::Threads(3), "skip");
            endured.env("SYMHEAP_DEADLOCK", "0").env("SYMHEAP_TIMEOUT", "2");
            check(&mut endured, &[&["SYMHEAP_TIMEOUT"]], &SOURCES).said_times(0, "deadlock");
        }),
        test_case("hangs::many_like_pes", || {
            let lines: &[&[&str]] = &[&["PE 0 and PE 2 to PE 39: barrier_all", "waits for PE 1 ["]];
            check(&mut job(Pes::Processes(40), "skip"), lines, &SOURCES)
                .said_times(1, "barrier_all");
        }),
        test_case("hangs::slow_is_no_error", slow_is_no_error),
        test_case("hangs::bad_settings", || {
            for (name, value) in [("SYMHEAP_TIMEOUT", "-1"), ("SYMHEAP_CHECK", "all")] {
                let outcome = job(Pes::Threads(3), "skip").env(name, value).finish();
                outcome.ended_with(1).said(&[&format!("{name}={value} is not understood")]);
            }
        }),
        test_case_if("hangs::in_c", needs_prefix, in_c),
    ]);
    cases
}

fn slow_is_no_error() {
    let cases = [("slow", 1), ("slow_twice", 2), ("helper", 1), ("gpu:late_kernel", 1)];
    for pes in Pes::both(3) {
        side_by_side(&cases, |&(case, warnings)| {
            let outcome = job(pes, case).env("SYMHEAP_WARN_AFTER", "1.2").finish().succeeded();
            let outcome = outcome.said_times(3, RESULT).said_times(warnings, "warning: PE ");
            outcome.said(&["PE 0 and PE 2: barrier_all at", "waits for PE 1"]);
        });
    }
}

fn in_c() {
    let sources = [("hangs.c", include_str!("../../c/hangs.c"))];
    let job = |flags, case| {
        let mut job = oshrun(3);
        job.arg("--no-mps").arg(build("hangs.c", flags)).arg(case);
        job
    };
    side_by_side(IN_C, |&(case, lines)| {
        let outcome = check(&mut job(&["-g"], case), lines, &sources);
        // The report shows the address that the program itself has for the variable.
        let address = outcome.output.lines().find_map(|line| line.strip_prefix("the word is at "));
        let words = format!("the word at {} ", address.expect("PE 1 prints it"));
        outcome.said_times((case == "skip").into(), &words);
    });
    side_by_side(&["skip", "alarm"], |&case| match case {
        "skip" => {
            _ = check(
                &mut job(&[], case),
                &[&["shmem_barrier_all at hangs.c.out+0x", " in main"]],
                &[],
            )
        }
        _ => _ = job(&[], case).finish().succeeded().said_times(0, "symheap"),
    });
}
