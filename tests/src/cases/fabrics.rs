//! Jobs on two nodes over other providers than the cluster tests': the strict provider in each of its
//! roles, and a second installation of libfabric with its default provider.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::Trial;

use super::c::build;
use super::cluster::suites;
use super::machine::Machine;
use super::namespaces::{Hosts, Launcher, find_libfabric, needs_fabric, words_of};
use super::{Finish, Outcome, Pes, prefix, source_root, symheap, test_case_if};

/// Each role of the strict provider, and how the doctor names the NICs of the first and the fourth PE.
const ROLES: [(&str, [&str; 2]); 3] = [
    ("verbs", ["verbs;ofi_rxm on mlx5_0", "verbs;ofi_rxm on mlx5_3"]),
    ("efa", ["efa on efa_0-rdm", "efa on efa_3-rdm"]),
    ("cxi", ["cxi on cxi0", "cxi on cxi3"]),
];
/// The folder of another libfabric.
const OTHER: &str = "SUITE_LIBFABRIC";

fn needs_headers() -> Result<(), &'static str> {
    needs_fabric()?;
    let has_both = Path::new("/usr/include/rdma/fabric.h").exists() && source_root().exists();
    has_both.then_some(()).ok_or("skipped: needs the repository and libfabric's headers")
}

fn needs_other() -> Result<(), &'static str> {
    needs_fabric()?;
    env::var_os(OTHER).map(drop).ok_or("skipped: needs SUITE_LIBFABRIC")
}

/// Compiles the strict provider, and returns its folder.
fn strict_provider() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = prefix().with_file_name("strict-provider");
        std::fs::create_dir_all(&folder).expect("the folder is made");
        let provider = ["library.c", "registration.c", "endpoint.c", "cache.c"];
        for (library, files) in [("libfabric.so.1", &provider[..]), ("hooks.so", &["hooks.c"])] {
            let mut compiler = Command::new("cc");
            compiler.current_dir(source_root().join("tests/provider")).args(files);
            compiler.args(["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-o"]);
            compiler.arg(folder.join(library)).finish().succeeded();
        }
        folder
    });
    &FOLDER
}

fn as_role<'a>(job: &'a mut Command, role: &str) -> &'a mut Command {
    job.env("STRICT_ROLE", role).env("STRICT_INTERFACE", "lo");
    job.env("STRICT_LIBFABRIC", find_libfabric().expect("libfabric is installed"));
    job.env("LD_LIBRARY_PATH", strict_provider())
        .env("LD_PRELOAD", strict_provider().join("hooks.so"))
}

/// Runs `job` as two simulated nodes in a network namespace.
fn passes(pes: usize, job: &mut Command) {
    Hosts::new(2).run(Launcher::Simulated, pes, job).succeeded().said_times(0, "warning");
}

/// Makes large transfers between two nodes of stand-in GPUs, whose NICs claim `FI_HMEM`. `support` is
/// `works`, `dma-buf` if they need that, or `refuses` if they register no GPU memory.
fn with_hmem(role: &str, support: &str) -> Outcome {
    let (machine, mut job) = (Machine::new("aa,aa"), Pes::Threads(1).job("large_transfers"));
    machine
        .set_up(as_role(&mut job, role))
        .env("STRICT_HMEM", support)
        .env("STAND_IN_GPUDIRECT", "1");
    let folders = env::join_paths([strict_provider(), &machine.file("")]);
    job.env("LD_LIBRARY_PATH", folders.expect("no path has a colon"));
    machine.kept_the_rules(Hosts::new(2).run(Launcher::Simulated, 2, &mut job)).succeeded()
}

pub fn cases() -> Vec<Trial> {
    let (mut cases, is_all) = (Vec::new(), env::var_os("SUITE_ALL_FABRICS").is_some());
    for (turn, (role, nics)) in ROLES.into_iter().enumerate() {
        // By default each role runs the C test of one-sided calls, and one in nine of the other jobs.
        let is_its_turn = |index: usize, name: &str| {
            is_all || name == "c::one_sided::host" || index % 9 == 3 * turn
        };
        for (_, (name, pes, job)) in
            suites().into_iter().enumerate().filter(|(index, job)| is_its_turn(*index, &job.0))
        {
            cases.push(test_case_if(
                format!("fabrics::{role}::{name}"),
                needs_headers,
                move || {
                    passes(pes, as_role(&mut job(), role));
                },
            ));
        }
        cases.push(test_case_if(
            format!("fabrics::{role}::registration"),
            needs_headers,
            move || {
                passes(2, as_role(&mut Command::new(build("registration.c", &[])), role));
            },
        ));
        cases.push(test_case_if(format!("fabrics::{role}::gpudirect"), needs_headers, move || {
            for support in ["works", "dma-buf"] {
                with_hmem(role, support).said_times(0, "warning").said(&["stand-in: flushed"]);
            }
        }));
        // A job of threads closes its endpoints, and its two nodes take turns among the NICs.
        cases.push(test_case_if(format!("fabrics::{role}::doctor"), needs_headers, move || {
            let mut job = symheap(&["doctor", "--full", "-n", "4"]);
            as_role(&mut job, role).env("SYMHEAP_MACHINES", "4");
            Hosts::new(1)
                .command(0, words_of(&job), &job)
                .finish()
                .succeeded()
                .said(&[nics[0]])
                .said(&[nics[1]]);
        }));
    }
    cases.push(test_case_if("fabrics::gpu_memory_is_refused", needs_headers, || {
        with_hmem("verbs", "refuses").said_times(2, "copies GPU memory into messages");
    }));
    cases.push(test_case_if("fabrics::named_nic", needs_headers, || {
        let run = |names| {
            let mut job = symheap(&["doctor"]);
            as_role(&mut job, "efa").env("SYMHEAP_MACHINES", "2").env("SYMHEAP_NIC", names);
            Hosts::new(1).command(0, words_of(&job), &job).finish()
        };
        run(" EFA_2 ").succeeded().said_times(2, "efa on efa_2-rdm, without GPUDirect RDMA");
        run("ib0")
            .ended_with(1)
            .said(&["SYMHEAP_NIC=ib0 names no NIC", "efa_0, efa_1, efa_2, efa_3"]);
    }));
    let is_chosen = |name: &str| is_all || ["host::cluster", "c::one_sided::host"].contains(&name);
    for (name, pes, job) in suites().into_iter().filter(|job| is_chosen(&job.0)) {
        cases.push(test_case_if(format!("fabrics::other::{name}"), needs_other, move || {
            let folder = env::var_os(OTHER).unwrap_or_default();
            for launcher in [Launcher::Simulated, Launcher::Nodes] {
                let mut job = job();
                job.env("LD_LIBRARY_PATH", &folder).env("FI_PROVIDER", "tcp");
                Hosts::new(2).run(launcher, pes, &mut job).succeeded().said_times(0, "warning");
            }
        }));
    }
    cases
}
