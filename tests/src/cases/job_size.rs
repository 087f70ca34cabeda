//! With any launcher, a job either has the requested size or is refused.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::c::{build, oshrun, source, tool};
use super::namespaces::{Hosts, SECRET, finish_all};
use super::start::{mpirun, needs_open_mpi};
use super::{Finish, Outcome, Pes, needs_prefix, test_case_if};
use libtest_mimic::Trial;
use symheap_core::gpu::listing::find_tool;

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("job_size::flags", needs_prefix, flags),
        test_case_if("job_size::several_programs", needs_prefix, several_programs),
        test_case_if("job_size::cleared_environment", needs_prefix, cleared_environment),
        test_case_if("job_size::variables", needs_prefix, variables),
        test_case_if("job_size::variables_and_a_server", needs_prefix, variables_and_a_server),
        test_case_if("job_size::open_mpi", needs_open_mpi, open_mpi),
        test_case_if("job_size::mpich", needs_mpich, mpich),
    ]
}

fn needs_mpich() -> Result<(), &'static str> {
    needs_prefix()?;
    find_tool("mpiexec.hydra").map(drop).ok_or("skipped: needs MPICH")
}

/// A command line that passes a value around a ring, and prints the job's size.
fn ring() -> [PathBuf; 2] {
    [build("guest.c", &[]), "plain".into()]
}

#[track_caller]
fn is_one_job(outcome: Outcome, pes: usize) -> Outcome {
    outcome.succeeded().said_times(pes, &format!("of {pes} is done"))
}

/// The expected counts are those of Open MPI 4.1's `mpirun --oversubscribe`, or MPICH's for `-ppn`.
fn flags() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (name, text) in
        [("five", "localhost slots=5 # all\r\n"), ("thrice", "localhost\nlocalhost\nlocalhost\n")]
    {
        fs::write(folder.path().join(name), text).expect("the file is written");
    }
    let run = |flags: &str| {
        tool("oshrun").args(flags.split(' ')).args(["echo", "it ran"]).current_dir(&folder).finish()
    };
    for (flags, pes) in [
        ("-np 4 --npernode 8", 4),
        ("-N 3", 3),
        ("-np 4 -ppn 1", 4),
        ("-H localhost:5", 5),
        ("-H localhost", 1),
        ("-H localhost:2,localhost -H LOCALHOST:4", 7),
        ("--hostfile five", 5),
        ("--hostfile thrice", 3),
        ("--hostfile five -H localhost:3", 3),
        ("--map-by ppr:5:node", 5),
        ("--map-by PPR:5:node:PE=1 -np 3", 3),
        ("--mca rmaps_base_mapping_policy ppr:5:node", 5),
    ] {
        run(flags).succeeded().said_times(pes, "it ran");
    }
    for (flags, why) in [
        ("-np 4 -N 1", "-N 1 allows 1"),
        ("-np 3 --map-by ppr:2:node", "ppr:2:node allows 2"),
        ("--map-by ppr:2:socket", "give it with -np"),
        ("--map-by slot:PE=2", "give it with -np"),
        ("-H localhost:many", "not `many`"),
        ("-np 1 true :", "needs its own -np"),
    ] {
        run(flags).ended_with(1).said(&[why]).said_times(0, "it ran");
    }
}

fn several_programs() {
    let mut job = oshrun(1);
    job.args(ring()).args([":", "-np", "2"]).args(ring());
    is_one_job(job.finish(), 3);

    let show = ["sh", "-c", "echo $0 is $SYMHEAP_PE with $ROLE. in $PWD."];
    let mut job = oshrun(1);
    job.args(["-x", "ROLE=server", "-wdir", "/usr"]).args(show);
    job.args(["a", ":", "-np", "2"]).args(show).arg("b").current_dir("/");
    let outcome = job.finish().succeeded().said(&["a is 0 with server. in /usr."]);
    outcome.said(&["b is 1 with . in /."]).said(&["b is 2 with . in /."]);
}

fn cleared_environment() {
    is_one_job(oshrun(2).args(["env", "-i"]).args(ring()).finish(), 2);
    // This wrapper closes the descriptors too, as Python's `subprocess` does.
    let wrapper = "(for file in /proc/$BASHPID/fd/*; do n=${file##*/}; ((n > 2)) && exec {n}>&-; done; exec env -i $0 $1); exit $?";
    is_one_job(oshrun(2).args(["bash", "-c", wrapper]).args(ring()).finish(), 2);
}

fn variables() {
    let run =
        |variables: &str| Command::new("env").args(variables.split(' ')).args(ring()).finish();
    for (variables, cure) in [
        ("PMI_SIZE=4", "MPI_Init"),
        ("WORLD_SIZE=4", "torchrun"),
        ("WORLD_SIZE=4 RANK=0 SYMHEAP_NODES=1", "SYMHEAP_SERVER"),
        ("OMPI_COMM_WORLD_SIZE=4", "MPI_Init"),
        ("PALS_LOCAL_SIZE=4 PALS_RANKID=0", "MPI_Init"),
        ("PALS_RANKID=3", "MPI_Init"),
        ("FLUX_JOB_SIZE=4 FLUX_TASK_RANK=0", "SYMHEAP_SERVER"),
        ("MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_RANK=1", "PE 1: "),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", "srun --mpi=pmix"),
    ] {
        let evidence = variables.split(' ').next().expect("there is one");
        run(variables).ended_with(1).said(&[evidence, cure, "SYMHEAP_STANDALONE=1"]);
        is_one_job(run(&format!("{variables} SYMHEAP_STANDALONE=1")), 1);
    }
    // These are single processes: a batch script's, and one started by a launcher nested in a
    // larger job.
    is_one_job(run("SLURM_NTASKS=4 SLURM_PROCID=0"), 1);
    is_one_job(run("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2 PMI_SIZE=1 PMI_RANK=0"), 1);
    is_one_job(oshrun(2).args(ring()).env("WORLD_SIZE", "4").finish(), 2);
    let threads = Pes::Threads(2).job("basics").env("WORLD_SIZE", "4").finish();
    threads.ended_with(1).said(&["WORLD_SIZE=4 says"]);
}

fn variables_and_a_server() {
    let server = Hosts::new(0).server();
    let start = |rank: usize| {
        let mut process = Command::new("env");
        process.args(ring()).envs([("SYMHEAP_SERVER", &*server), ("SYMHEAP_SECRET", SECRET)]);
        process.env("FLUX_JOB_SIZE", "2").env("FLUX_TASK_RANK", rank.to_string()).start()
    };
    is_one_job(finish_all(vec![start(0), start(1)]), 2);
}

/// MPI does not recognise our launcher, and would make each process an MPI job of size one.
fn is_refused_under_oshrun(program: &Path) {
    let run = |order, standalone| {
        // Otherwise Open MPI would start a daemon for each process.
        let variables =
            [("SYMHEAP_STANDALONE", standalone), ("OMPI_MCA_ess_singleton_isolated", "1")];
        oshrun(2).arg(program).arg(order).envs(variables).env("OMPI_MCA_btl", "self").finish()
    };
    for order in ["mpi_first", "shmem_first"] {
        run(order, "0").ended_with(1).said(&["PE ", "MPI has made each a job of one", "`mpirun`"]);
    }
    run("mpi_first", "1").succeeded().said_times(2, "2 PEs and 1 ranks");
}

fn open_mpi() {
    let flags = Command::new("mpicc").arg("-show").finish().succeeded().output;
    let program = ring()[0].with_file_name("with_open_mpi");
    let mut compiler = tool("oshcc");
    compiler.arg(source("with_mpi.c")).args(flags.split_whitespace().skip(1));
    compiler.arg("-o").arg(&program).finish().succeeded();
    is_refused_under_oshrun(&program);
    mpirun(3).arg(program).arg("mpi_first").finish().succeeded().said_times(3, "3 PEs and 3 ranks");
}

fn mpich() {
    let by_port = || {
        let mut launcher = Command::new("mpiexec.hydra");
        launcher.args(["-launcher", "fork", "-iface", "lo", "-pmi-port", "-n", "2"]);
        launcher
    };
    is_one_job(by_port().args(ring()).finish(), 2);
    let program = build("with_mpi.c", &["-DMPICH_ABI", "-l:libmpich.so.12"]);
    is_refused_under_oshrun(&program);
    for order in ["mpi_first", "shmem_first"] {
        by_port().arg(&program).arg(order).finish().succeeded().said_times(2, "2 PEs and 2 ranks");
    }
}
