//! The bootstrap methods of the NVSHMEM API.

use std::path::PathBuf;
use std::process::Command;

use super::c::{build, oshrun, with_device};
use super::{Finish, Outcome, needs_prefix, prefix, test_case_if};
use libtest_mimic::Trial;
use symheap_core::gpu::listing::find_tool;

const PROGRAM: &str = "../cuda/start.cpp";

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("start::launcher", needs_prefix, || {
            for way in ["plain", "openshmem"] {
                of_three(run(oshrun(3).arg(build(PROGRAM, &[])).arg(way)));
            }
        }),
        test_case_if("start::unique_id", needs_prefix, unique_id),
        test_case_if("start::mpirun", needs_open_mpi, || {
            of_three(run(mpirun(3).arg(build(PROGRAM, &[])).arg("plain")));
        }),
        test_case_if("start::communicator", needs_open_mpi, || {
            let outcome = run(mpirun(5).arg(with_open_mpi("mpi", &["-DWITH_MPI"])).arg("mpi"));
            of_three(outcome).said(&["PE 1 of 2 got 10 and 21"]);
        }),
        test_case_if("start::other_openshmem", needs_its_openshmem, || {
            let mut job = mpirun(3);
            job.args(["--mca", "memory", "^patcher"]).env("UCX_TLS", "sm,self");
            of_three(run(job.arg(with_open_mpi("openshmem", &["-loshmem"])).arg("openshmem")));
        }),
    ]
}

pub fn needs_open_mpi() -> Result<(), &'static str> {
    needs_prefix()?;
    find_tool("ompi_info").and(find_tool("mpicxx")).map(drop).ok_or("skipped: needs Open MPI")
}

fn needs_its_openshmem() -> Result<(), &'static str> {
    needs_open_mpi()?;
    find_tool("oshmem_info").map(drop).ok_or("skipped: needs Open MPI's OpenSHMEM")
}

fn run(job: &mut Command) -> Outcome {
    with_device(job).finish()
}

fn of_three(outcome: Outcome) -> Outcome {
    outcome.succeeded().said(&["PE 0 of 3 got 12 and 33"]).said(&["PE 2 of 3 got 11 and 33"])
}

fn unique_id() {
    let forks = |way| run(Command::new(build(PROGRAM, &[])).args([way, "3"]));
    of_three(forks("id"));
    forks("dies").ended_with(1).said(&["symheap: PE 1"]);
}

pub fn mpirun(pes: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["--oversubscribe", "--allow-run-as-root", "--mca", "btl", "self,vader"]);
    command.args(["--mca", "oob_tcp_if_include", "lo", "-np", &pes.to_string()]);
    command
}

fn with_open_mpi(name: &str, flags: &[&str]) -> PathBuf {
    let (program, prefix) = (build(PROGRAM, &[]).with_extension(name), prefix());
    let mut compiler = Command::new("mpicxx");
    compiler.arg(super::c::source(PROGRAM)).arg("-o").arg(&program).args(flags);
    let folders = [("-I", "include"), ("-L", "lib"), ("-Wl,-rpath,", "lib")];
    compiler.args(folders.map(|(flag, folder)| format!("{flag}{}", prefix.join(folder).display())));
    compiler.arg("-lsymheap").finish().succeeded();
    program
}
