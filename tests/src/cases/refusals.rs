//! A collective that goes wrong on one PE of a C program fails on all.

use libtest_mimic::Trial;

use super::c::{build, oshrun};
use super::{Finish, Outcome, needs_prefix, test_case_if};

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("refusals::other_buffers", needs_prefix, other_buffers),
        test_case_if("refusals::signal_handler", needs_prefix, signal_handler),
        test_case_if("refusals::statuses", needs_prefix, statuses),
    ]
}

fn run(case: &str) -> Outcome {
    oshrun(2).arg("--no-mps").arg(build("refusals.c", &["-pthread"])).arg(case).finish()
}

fn other_buffers() {
    let words = ["called reduce (sum of i64, 4 elements, buffers", "where PE"];
    run("threads").ended_with(1).said(&words).said_times(0, "the sums are");
}

fn signal_handler() {
    let words = ["PE 0: a signal handler called shmem_sync_all", "another collective"];
    run("handler").ended_with(1).said(&words);
}

fn statuses() {
    run("statuses")
        .succeeded()
        .said(&["PE 1: shmem_align: an alignment is a power of two"])
        .said(&["PE 1: shmem_space_create:", "is not a space"]);
}
