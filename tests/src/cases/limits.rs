//! The limits in `docs/settings.md`. Exceeding one fails immediately, with the documented message.

use std::process::Command;
use std::time::Instant;

use libtest_mimic::Trial;

use super::c::build;
use super::namespaces::needs_fabric;
use super::running::DEADLINE;
use super::{Finish, Pes, needs_prefix, program, test_case, test_case_if};
use crate::programs::limits::OF_CALLS;

/// A script, with `symheap` in `$0` and a program in `$1`, and part of the expected error message.
const OF_JOBS: [(&str, &str); 9] = [
    ("$0 run -n 257 $1", "one node takes 256"),
    (
        "SYMHEAP_SECRET=x $0 run -n 257 --nodes 2 --node-id 1 --server localhost:0 $1",
        "one node takes 256",
    ),
    ("SYMHEAP_MACHINES=2 $0 run -n 513 $1", "one node takes 256"),
    ("SYMHEAP_MACHINES=2 $0 run -n 1000000000000 $1", "a job takes 16384"),
    (
        "SYMHEAP_SECRET=x $0 run -n 1 --nodes 16385 --node-id 1 --server localhost:0 $1",
        "a job takes 16384",
    ),
    ("SYMHEAP_MACHINES=2 $0 run -n 257 --trace run.json $1", "a trace takes up to 256 PEs"),
    ("ulimit -v 8000000; $1", "a GPU needs 4.0 GiB of address space for each PE"),
    ("ulimit -v 2000000; $0 run -n 40 $1", "which `ulimit -v` does not allow"),
    ("ulimit -f 200000; $1", "which `ulimit -f` does not allow"),
];

const OF_ACTIVE_SETS: &str = "a PE can use 57344 pairs";

/// All the messages that these cases expect, which the manual must quote.
pub fn words() -> impl Iterator<Item = &'static str> {
    let of_calls = OF_CALLS.into_iter().map(|(_, words, _)| words);
    OF_JOBS.into_iter().map(|(_, words)| words).chain(of_calls).chain([OF_ACTIVE_SETS])
}

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("limits::of_jobs", || {
            let folder = tempfile::tempdir().expect("a temporary folder");
            for (script, words) in OF_JOBS {
                let mut shell = Command::new("sh");
                shell.args(["-c", script]).args(["symheap", "ring"].map(program));
                refused(shell.current_dir(&folder), &[words]);
            }
        }),
        test_case("limits::of_calls", || {
            for (case, (_, words, _)) in OF_CALLS.into_iter().enumerate() {
                let mut job = Pes::Processes(2).job(&format!("limit:{case}"));
                // A GPU runs out of connections before a PE has all its streams.
                refused(job.env("SYMHEAP_DEVICE", "cpu"), &["symheap: PE ", words]);
            }
        }),
        test_case_if("limits::with_smaller_heaps", needs_prefix, || {
            let limits = [("-v 2000000", 6, 1), ("-f 1000000", 4, 1), ("-v 4000000", 4, 2)];
            let programs = ["one_sided.c", "active_sets.c"].map(|name| build(name, &[]));
            for (limit, pes, nodes) in
                limits.into_iter().filter(|it| it.2 == 1 || needs_fabric().is_ok())
            {
                for program in &programs {
                    let script = format!("ulimit {limit}; exec $0 run -n {pes} $1 host");
                    let mut shell = Command::new("sh");
                    shell.args(["-c", &script]).arg(super::program("symheap")).arg(program);
                    shell.env("SYMHEAP_MACHINES", nodes.to_string()).env("SYMHEAP_DEVICE", "none");
                    shell
                        .env("FI_PROVIDER", "tcp;ofi_rxm")
                        .env("FI_TCP_IFACE", "lo")
                        .finish()
                        .succeeded();
                }
            }
        }),
        test_case_if("limits::of_active_sets", needs_prefix, || {
            refused(&mut Command::new(build("many_sets.c", &[])), &["PE 0: ", OF_ACTIVE_SETS]);
        }),
    ]
}

#[track_caller]
fn refused(job: &mut Command, words: &[&str]) {
    let began = Instant::now();
    job.finish().ended_with(1).said(words);
    assert!(began.elapsed() < DEADLINE, "{words:?} took {:?}", began.elapsed());
}
