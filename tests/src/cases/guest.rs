//! The library leaves a program's signals, threads and standard descriptors as it found them.

use std::process::Command;

use libtest_mimic::Trial;

use super::c::{build, oshrun};
use super::namespaces::needs_fabric;
use super::start::{mpirun, needs_open_mpi};
use super::{Finish, Outcome, Pes, needs_prefix, test_case, test_case_if};

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("guest::one_node", needs_prefix, || all_cases(|| oshrun(2))),
        test_case_if("guest::two_nodes", needs_fabric, || {
            all_cases(|| {
                let mut launcher = oshrun(2);
                launcher.args(["-x", "SYMHEAP_MACHINES=2"]);
                launcher
            });
        }),
        test_case_if("guest::pmix", needs_open_mpi, || {
            all_cases(|| mpirun(2));
            // A timer rarely interrupts the bootstrap at a bad moment, so try many PEs several times.
            (0..3).for_each(|_| {
                _ = run(mpirun(8), "timer").succeeded().said_times(8, "of 8 is done")
            });
        }),
        test_case_if("guest::deadlock_after_pthread_exit", needs_prefix, || {
            run(oshrun(2), "pthread_exit_deadlock").ended_with(1).said(&["deadlock"]);
        }),
        test_case("guest::sent_segv", || {
            let outcome = Pes::Processes(2).job("fault:sent_segv/host").finish();
            outcome.ended_with(139).said(&["PE 1: was killed by SIGSEGV"]);
        }),
    ]
}

fn run(mut launcher: Command, case: &str) -> Outcome {
    launcher.arg(build("guest.c", &[])).arg(case).env("SYMHEAP_DEVICE", "none").finish()
}

fn all_cases(launcher: fn() -> Command) {
    for case in ["sigwait", "timer"] {
        run(launcher(), case).succeeded().said_times(2, "of 2 is done");
    }
    let outcome = run(launcher(), "pthread_exit").succeeded();
    outcome.said_times(2, "finished its work").said_times(2, "ran its exit handler");
    let mut closing = launcher();
    closing.args(["sh", "-c", "exec $0 $1 <&- >&- 2>&-"]);
    run(closing, "closed").succeeded();
}
