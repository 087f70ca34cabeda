//! CUDA C++ programs that mix symheap with CUDA's own calls. Each runs with MPS and without.

use std::process::Command;

use libtest_mimic::Trial;

use super::cuda::{MPS_MODES, built, needs_both};
use super::failures::gpu_is_usable;
use super::running::Running;
use super::{Finish, Outcome, symheap, test_case_if};
use crate::programs::faults::RESULT;

/// The self-checking cases of `interop.cu`, each with its PE count and node count.
const CASES: [(&str, usize, usize); 13] = [
    ("blocking_copies", 2, 1),
    ("own_memory", 2, 1),
    ("own_memory", 2, 2),
    ("order_of_streams", 1, 1),
    ("order_of_streams", 2, 1),
    ("order_of_streams", 2, 2),
    ("full_grid", 2, 2),
    ("callers_context", 2, 1),
    ("many_teams", 4, 1),
    ("held_back", 2, 2),
    ("held_back", 3, 2),
    ("long_wait", 2, 1),
    ("driver_threads", 1, 1),
];

const LAZY: &str = "lazy loading";

pub fn cases() -> Vec<Trial> {
    let mut cases =
        vec![test_case_if("cuda::interop::no_launcher", needs_both, report_comes_first)];
    for (mode, flag) in MPS_MODES {
        for (case, pes, nodes) in CASES {
            let name = format!("cuda::interop::{case}::{pes}_pes_{nodes}_nodes::{mode}");
            cases.push(test_case_if(name, needs_both, move || {
                let outcome =
                    job(case, pes, flag).env("SYMHEAP_MACHINES", nodes.to_string()).finish();
                outcome.succeeded().said_times(0, LAZY);
            }));
        }
        cases.push(test_case_if(
            format!("cuda::interop::dead_peer::{mode}"),
            needs_both,
            move || {
                for in_kernel in [None, Some(("IN_KERNEL", "1"))] {
                    let outcome = job("dead_peer", 2, flag).envs(in_kernel).finish().in_time();
                    outcome.ended_with(1).said(&["PE 1", "out of range"]).said_times(0, RESULT);
                    gpu_is_usable();
                }
            },
        ));
        cases.push(test_case_if(
            format!("cuda::interop::lazy_load::{mode}"),
            needs_both,
            move || {
                let outcome = job("lazy_load", 2, flag).env("SYMHEAP_TIMEOUT", "6").finish();
                outcome
                    .ended_with(1)
                    .said_all(&[&["warning", LAZY], &["a stream: waits until the word"]]);
            },
        ));
    }
    cases
}

fn job(case: &str, pes: usize, flag: Option<&str>) -> Command {
    let mut job = symheap(&["run", "-n", &pes.to_string()]);
    job.args(flag).arg(built("interop")).arg(case);
    job.env("CUDA_MODULE_LOADING", "LAZY").env("SYMHEAP_TIMEOUT", "20");
    job
}

/// Without a launcher, the PE must print the cause before the program can exit on CUDA's error.
fn report_comes_first() {
    let start = |_| {
        let mut job = Command::new(built("interop"));
        job.arg("dead_peer").env("SYMHEAP_NODES", "1").env("SYMHEAP_PES_PER_NODE", "2");
        job.env("SYMHEAP_SERVER", "localhost:0");
        job.env("SYMHEAP_SECRET", format!("interop of suite {}", std::process::id())).start()
    };
    let outcomes = [0, 1].map(start).map(Running::finish);
    let output = outcomes.iter().map(|outcome| &*outcome.output).collect::<String>();
    let outcome = Outcome { status: 1, output }.in_time().said_times(1, "out of range");
    outcome.said(&["CUDA reports an error"]).said_times(0, RESULT);
}
