//! The host's calls from Rust, in both spaces.

use std::collections::BTreeSet;
use std::process::Command;

use libtest_mimic::Trial;

use super::start::{mpirun, needs_open_mpi};
use super::{Finish, Pes, program, test_case, test_case_if};

const FAULTS: [(&str, &str); 4] = [
    ("no_gpu", "PE 2 has no GPU"),
    ("world", "a team in which a PE has no GPU"),
    ("context", "PE 7 is out of range for a context of 3 PEs"),
    ("shared_context", "PE 7 is out of range for its context's team"),
];

/// Mistakes on a stream that only the GPUs can see, with the words of each error on one node and
/// between two.
pub const MISTAKES: [(&str, [&str; 2]); 6] = [
    ("mistake_roots", ["called broadcast", "called broadcast"]),
    ("mistake_lengths", ["called fcollect", "called fcollect"]),
    ("mistake_sizes", ["called sendrecv (2", "sends 20 bytes where PE 1 receives 24"]),
    ("mistake_room", ["48 bytes, and the destination has 40", "12, and the destination has 10"]),
    ("mistake_len", ["44 bytes, and the source has 40", "11, and the source has 10"]),
    ("mistake_counts", ["which is not the receive count", "where this PE expects 2"]),
];

fn job(name: &str, pes: Pes) -> Command {
    pes.command(program("host-tests"), &[name])
}

/// A kernel's lines are whole, equal the host's, and appear if it then fails.
fn print() {
    for pes in Pes::both(2) {
        let output = job("print", pes).finish().succeeded().output;
        let (all, formats): (Vec<_>, Vec<_>) = (output.lines())
            .filter(|line| line.starts_with(|first: char| first.is_ascii_digit()))
            .partition(|line| line.ends_with("are all equal"));
        assert_eq!(formats[..6], formats[6..]);
        let line =
            |i: usize| format!("{} {}are all equal", i / 800, format!("{} ", i % 800).repeat(16));
        assert_eq!(all.len(), 1600);
        assert_eq!(
            BTreeSet::from_iter(all.into_iter().map(str::to_owned)),
            (0..1600).map(line).collect()
        );
    }
    job("print_and_fail", Pes::Processes(1))
        .finish()
        .ended_with(1)
        .said(&["0 0 0 ", "are all equal"]);
}

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![test_case_if("host::communicator", needs_open_mpi, || {
        let outcome = mpirun(2).arg(program("host-tests")).args(["communicator", "2"]).finish();
        outcome.succeeded().said_times(4, "counts [2]").said_times(4, "counts [4]");
    })];
    let sizes: [(_, &[_]); 5] = [
        ("streams", &[1, 2, 3, 8]),
        ("host_only", &[2]),
        ("again", &[3]),
        ("calls", &[1, 2, 3, 8]),
        ("mixed", &[5]),
    ];
    for (name, sizes) in sizes {
        for pes in sizes.iter().flat_map(|&count| Pes::both(count)) {
            cases.push(test_case(format!("host::{name}::{}", pes.label()), move || {
                let outcome = job(name, pes).finish().succeeded().said_times(0, "warning");
                if name == "host_only" {
                    outcome.said_times(0, "emulated");
                }
            }));
        }
    }
    cases.extend([
        test_case("host::language", || {
            job("language", Pes::Processes(2)).finish().succeeded();
            job("language", Pes::Threads(3)).env("SYMHEAP_CHECK", "1").finish().succeeded();
        }),
        test_case("host::print", print),
    ]);
    let algorithms =
        ["one-shot", "two-shot", "direct", "staged"].map(|name| ("SYMHEAP_ALGORITHM", name, name));
    for (variable, value, label) in
        algorithms.into_iter().chain([("SYMHEAP_MAX_BLOCKS", "1", "one_block")])
    {
        cases.push(test_case(format!("host::streams::{label}"), move || {
            job("streams", Pes::Processes(3)).env(variable, value).finish().succeeded();
        }));
    }
    for (name, [words, _]) in MISTAKES {
        cases.push(test_case(format!("host::streams::{name}"), move || {
            job(name, Pes::Processes(2)).finish().ended_with(1).said(&["PE ", words]);
        }));
    }
    for (name, words) in FAULTS {
        cases.push(test_case(format!("host::faults::{name}"), move || {
            job(name, Pes::Threads(5))
                .finish()
                .ended_with(1)
                .said(&["PE 1: a kernel failed", words]);
        }));
    }
    cases
}
