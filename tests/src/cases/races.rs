//! The emulator's race detector, and lockstep.

use std::process::Command;

use libtest_mimic::Trial;

use super::{Finish, Outcome, Pes, line_of, program, sample, test_case};
use crate::programs::DEVICE_TESTS;

const PROGRAMS: &str = include_str!("../../planted/src/programs.rs");

/// Each small program with a bug, the comments on its two lines, and what the report says is missing.
const BUGS: [(&str, [&str; 2], &str); 6] = [
    ("block", ["write the tile", "read the tile"], "a barrier of the block"),
    ("grid", ["write for the grid", "read in the grid"], "a barrier of the grid"),
    ("signal", ["put with a signal", "read what was sent"], "a barrier"),
    ("fences", ["write one element", "read one element"], "a release fence"),
    ("streams", ["write", "read"], "a wait for the first one's stream"),
    ("hosts", ["write", "read"], "a barrier between the two"),
];

/// The other small programs.
const OTHERS: [&str; 12] = [
    "signal_add",
    "fence",
    "barrier",
    "thread_barrier",
    "broadcast",
    "reducescatter",
    "stream_collectives",
    "two_teams",
    "ragged",
    "host_atomic",
    "turns",
    "proxy",
];

/// Each mutation of the library, and what the report says is missing.
const MUTATIONS: [(&str, &[&str]); 16] = [
    ("barrier_release", &["a release fence", "round.rs"]),
    ("barrier_scope", &[".gpu does not include another PE", "round.rs"]),
    ("barrier_acquire", &["an acquire fence", "round.rs"]),
    ("thread_acquire", &["an acquire fence", "round.rs"]),
    ("broadcast_acquire", &["an acquire fence", "round.rs"]),
    ("grid_release", &["a release fence", "group.rs"]),
    ("grid_scope", &[".cta does not include another block"]),
    ("signal_release", &["a release fence", "peer.rs"]),
    ("signal_scope", &[".gpu does not include another PE"]),
    ("wait_acquire", &["an acquire fence", "wait.rs"]),
    ("fence_scope", &[".gpu does not include another PE"]),
    ("stream_release", &["a release fence", "channel.rs"]),
    ("stream_scope", &[".gpu does not include another PE", "channel.rs"]),
    ("stream_acquire", &["an acquire fence", "channel.rs"]),
    // The known race is a real one, so its excuse has not outlived its need.
    ("close_after_pull", &["a release fence", "round.rs"]),
    ("stream_close_after_pull", &["a release fence", "channel.rs"]),
];

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case("races::hosts_that_synchronise_unseen", unseen),
        test_case("races::none::long_wait", || {
            checked(&mut small("right", "long_wait", Pes::Threads(2)), None).assert_clean();
        }),
        test_case("races::staging_reuse", staging_reuse),
        test_case("races::lockstep::lanes_that_wait_for_each_other", || {
            checked(&mut small("wrong", "turns", Pes::Threads(1)), None).assert_clean();
            hangs_in_lockstep(small("wrong", "turns", Pes::Threads(1)));
        }),
    ];
    for name in BUGS.map(|bug| bug.0).into_iter().chain(OTHERS) {
        cases.push(test_case(format!("races::none::{name}"), move || {
            for (pes, seed) in schedules() {
                let lockstep = matches!(pes, Pes::Threads(_)).to_string();
                checked(small("right", name, pes).env("SYMHEAP_LOCKSTEP", lockstep), seed)
                    .assert_clean();
            }
        }));
    }
    for (name, lines, missing) in BUGS {
        cases.push(test_case(format!("races::bug::{name}"), move || {
            let [a, b] = lines.map(|line| format!("programs.rs:{}", line_of(PROGRAMS, line)));
            for (pes, seed) in schedules() {
                let outcome = checked(&mut small("wrong", name, pes), seed);
                // Only this one may be a warning.
                let outcome = if name == "hosts" { outcome } else { outcome.ended_with(1) };
                outcome.said_all(&[&["data race", &a, &b], &["missing: ", missing]]);
            }
        }));
    }
    for (name, missing) in MUTATIONS {
        cases.push(test_case(format!("races::mutation::{name}"), move || {
            for (pes, seed) in schedules() {
                // With one block, the latest flag between two PEs is the one that the mutation weakens.
                let settings = [
                    ("SYMHEAP_ALGORITHM", "direct"),
                    ("SYMHEAP_MAX_BLOCKS", if name.starts_with("stream") { "1" } else { "" }),
                ];
                let outcome = checked(small("mutation", name, pes).envs(settings), seed);
                let outcome = outcome.ended_with(1);
                outcome.said_all(&[&["data race"], &[&["missing: "], missing].concat()]);
            }
        }));
    }
    // `heaps` expects freed blocks to be reused, which a checked job delays.
    for (name, _) in DEVICE_TESTS.into_iter().filter(|&(name, _)| name != "heaps") {
        cases.push(test_case(format!("races::lockstep::{name}"), move || {
            let one_in = if name == "calls" { "80" } else { "4" };
            in_lockstep(sample(&mut Pes::Threads(3).job(name), one_in)).assert_clean();
        }));
    }
    cases.push(test_case("races::lockstep::streams", || {
        let mut job = Pes::Processes(3).command(program("host-tests"), &["streams"]);
        in_lockstep(sample(&mut job, "4")).assert_clean();
    }));
    cases
}

/// Threads and processes, running freely and under a seed.
fn schedules() -> [(Pes, Option<u64>); 3] {
    [(Pes::Threads(3), None), (Pes::Processes(3), None), (Pes::Threads(2), Some(1))]
}

fn small(way: &str, name: &str, pes: Pes) -> Command {
    pes.command(program("planted"), &[way, name])
}

/// Runs `job` on the emulator, under the race detector.
pub fn checked(job: &mut Command, seed: Option<u64>) -> Outcome {
    job.envs(seed.map(|seed| ("SYMHEAP_SEED", seed.to_string())));
    job.env("SYMHEAP_DEVICE", "cpu").env("SYMHEAP_CHECK", "1").finish()
}

fn in_lockstep(job: &mut Command) -> Outcome {
    checked(job.env("SYMHEAP_LOCKSTEP", "1"), None)
}

fn hangs_in_lockstep(mut job: Command) {
    let outcome = job.env("SYMHEAP_DEVICE", "cpu").env("SYMHEAP_LOCKSTEP", "1").finish();
    outcome.ended_with(1).said_all(&[&["deadlock"], &["with its warps in lockstep"]]);
}

impl Outcome {
    #[track_caller]
    pub fn assert_clean(self) {
        self.succeeded().said_times(0, "data race");
    }
}

/// A correct program whose hosts meet in a barrier of `std` must not fail.
fn unseen() {
    let outcome = checked(&mut small("right", "outside", Pes::Threads(3)), None).succeeded();
    outcome.said_times(1, "warning").said(&["unless the hosts synchronise outside symheap"]);
}

/// Whether two streams share a staging buffer depends on the schedule.
fn staging_reuse() {
    let mut job = small("mutation", "staging_acquire", Pes::Threads(2));
    job.env("SYMHEAP_ALGORITHM", "staged");
    assert!(
        (0..8).any(|seed| checked(&mut job, Some(seed)).output.contains("library's own buffers"))
    );
    let mut job = small("right", "two_teams", Pes::Threads(2));
    job.env("SYMHEAP_ALGORITHM", "staged");
    (0..4).for_each(|seed| checked(&mut job, Some(seed)).assert_clean());
}
