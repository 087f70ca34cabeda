//! `symheap run` and `symheap doctor`, and the settings.

use std::os::unix::process::CommandExt;
use std::process::Command;

use libtest_mimic::Trial;

use super::{Finish, has_gpu, program, symheap, test_case};

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("command::run_statuses", run_statuses),
        test_case("command::oshrun_has_the_flags_of_run", oshrun_has_the_flags_of_run),
        test_case("command::most_pes", most_pes),
        test_case("command::settings", settings),
        test_case("command::doctor", doctor),
    ]
}

/// Runs `script` as `pes` PEs, with the ring example as its `$0`.
pub fn shell(pes: &str, script: &str) -> Command {
    let mut command = symheap(&["run", "-n", pes, "sh", "-c", script]);
    command.arg(program("ring"));
    command
}

fn run_statuses() {
    shell("3", "echo PE=$SYMHEAP_PE").finish().succeeded().said(&["PE=2"]).said_times(3, "PE=");
    shell("3", "test $SYMHEAP_PE = 2 && exit 5; exec $0")
        .finish()
        .ended_with(5)
        .said(&["PE 2: exited with status 5"]);
    shell("2", "test $SYMHEAP_PE = 1 || exec $0")
        .finish()
        .ended_with(1)
        .said(&["PE 1: left the job while PE 0 waits for it in init"]);
    shell("1", "$0 && $0").finish().ended_with(1).said(&["another process is PE 0"]);
    symheap(&["run", "-n", "2", "no-such-program"])
        .finish()
        .ended_with(127)
        .said(&["cannot start `no-such-program`"]);
    shell("0", "true").finish().ended_with(1).said(&["at least one PE"]);
    Command::new(program("ring"))
        .env("SYMHEAP_JOB", "stale")
        .finish()
        .ended_with(1)
        .said(&["cannot reach the launcher", "SYMHEAP_JOB"]);
}

fn oshrun_has_the_flags_of_run() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let flags =
        ["-np", "2", "--trace=run.json", "--nodes", "1", "--node-id", "0", "echo", "it ran"];
    let outcome = symheap(&flags).arg0("oshrun").current_dir(&folder).finish();
    outcome.succeeded().said_times(2, "it ran");
    assert!(folder.path().join("run.json.svg").exists());
}

fn most_pes() {
    shell("256", "exec $0")
        .env("SYMHEAP_DEVICE", "cpu")
        .finish()
        .succeeded()
        .said(&["PE 0 got [255, 255, 255]"])
        .said_times(256, " got ");
}

fn settings() {
    let ring = |name, value| {
        // An empty list hides any GPU from the driver.
        let mut ring = Command::new(program("ring"));
        ring.env("CUDA_VISIBLE_DEVICES", "").env_remove("SYMHEAP_DEVICE").env(name, value).finish()
    };
    ring("SYMHEAP_DEVICE", "").succeeded().said_times(1, "kernels are emulated");
    ring("SYMHEAP_DEVICE", " CPU ").succeeded().said(&["emulated", "SYMHEAP_DEVICE=cpu"]);
    ring("SYMHEAP_DEVICE", "cuda").ended_with(1).said(&["SYMHEAP_DEVICE=cuda asks for a GPU, but"]);
    ring("SYMHEAP_DEVICE", "gpu")
        .ended_with(1)
        .said(&["SYMHEAP_DEVICE=gpu is not understood", "`cuda`"]);
    ring("SYMHEAP_SEED", "-1").ended_with(1).said(&["SYMHEAP_SEED=-1 is not understood"]);
    ring("SYMHEAP_DUMP", "ptx,asm").ended_with(1).said(&["SYMHEAP_DUMP=ptx,asm is not understood"]);
    if !std::path::Path::new("/usr/local/cuda/bin/ptxas").exists() {
        let mut bare = Command::new(program("ring"));
        bare.env("SYMHEAP_DUMP", "sass").env("PATH", "").env_remove("CUDA_HOME");
        bare.finish().succeeded().said(&["warning: no sass", "`ptxas` was not found"]);
    }
    ring("SYMHEAP_DUMP", "ptx, llvm")
        .succeeded()
        .said_times(1, ".entry ring_kernel")
        .said(&["define ptx_kernel"]);
    let hidden = shell("2", "exec $0")
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("SYMHEAP_DEVICE", "cuda")
        .finish();
    hidden.ended_with(1).said(&["symheap: PE ", "asks for a GPU"]);
}

fn doctor() {
    let outcome = symheap(&["doctor"]).finish().succeeded().said(&[
        "ok",
        "test job",
        if has_gpu() { "NVIDIA" } else { "emulator" },
    ]);
    let (problems, fixes) =
        (outcome.output.matches("missing  ").count(), outcome.output.matches("fix: ").count());
    assert_eq!(problems, fixes, "{}", outcome.output);
    symheap(&["doctor"]).env("PATH", "").finish().succeeded().said(&["missing", "rustc"]);
    symheap(&["doctor"])
        .env("SYMHEAP_SEED", "x")
        .finish()
        .ended_with(1)
        .said(&["FAILED", "SYMHEAP_SEED=x"]);
}
