//! C and C++ programs, built with `oshcc` and run with `oshrun`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use libtest_mimic::{Completion, Trial};

use super::{Finish, has_gpu, needs_prefix, prefix, test_case_if};

/// The exit status with which a program reports that it cannot run here.
pub const SKIPPED: i32 = 77;

pub fn source(file: &str) -> PathBuf {
    super::source("tests/c").join(file)
}

pub fn tool(name: &str) -> Command {
    Command::new(prefix().join("bin").join(name))
}

/// Compiles `file`, once for each set of `flags`, and returns the program's path.
pub fn build(file: &str, flags: &[&str]) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashSet<PathBuf>>> = LazyLock::new(Mutex::default);
    let folder = prefix().with_file_name("c-programs");
    let program = folder.join(format!("{file}{}.out", flags.concat()).replace('/', "_"));
    let mut built = BUILT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    if !built.contains(&program) {
        std::fs::create_dir_all(folder).expect("the folder is made");
        let mut compiler = tool(if file.ends_with(".cpp") { "oshc++" } else { "oshcc" });
        compiler
            .args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"])
            .arg(&program)
            .arg(source(file))
            .args(flags);
        compiler.finish().succeeded();
        built.insert(program.clone());
    }
    program
}

pub fn oshrun(pes: usize) -> Command {
    let mut command = tool("oshrun");
    command.args(["-np", &pes.to_string()]);
    command
}

/// Gives a job a device space, on a GPU if there is one and otherwise on the emulator.
pub fn with_device(command: &mut Command) -> &mut Command {
    command.env("SYMHEAP_DEVICE", if has_gpu() { "cuda" } else { "pretend" })
}

/// Each case of `endings.c`, with the job's expected status and parts of its error message.
const ENDINGS: &[(&str, i32, &[&str])] = &[
    ("implicit", 0, &[]),
    ("exit_zero", 0, &["PE 2 began"]),
    ("exit_seven", 7, &["PE 1: called global_exit(7)"]),
    ("status", 9, &["PE 1: exited with status 9"]),
    ("returns", 1, &["PE 1", "finalize", "barrier"]),
    ("before_init", 1, &["PE ", "shmem_barrier_all was called before shmem_init"]),
    ("after_finalize", 1, &["PE ", "shmem_long_p was called after shmem_finalize"]),
    ("sizes", 1, &["PE 0 asks for 16 bytes", "PE 1 asks for 24 bytes"]),
    ("calloc", 1, &["PE ", "alloc"]),
    ("blocks", 1, &["PE 1", "free of the host block at offset"]),
    ("counts", 1, &["PE 1", "sum of i64, 2 elements", "sum of i64, 1 elements"]),
    ("roots", 1, &["PE 1", "root 0", "root 1"]),
    ("types", 1, &["PE 1", "sum of u64", "sum of i64"]),
    ("operators", 1, &["PE 1", "max of i64", "sum of i64"]),
    ("splits", 1, &["PE 1", "stride 1, size 2", "stride 1, size 3"]),
    ("orphan", 139, &["PE 1: was killed by SIGSEGV (process "]),
    (
        "check:put",
        1,
        &["PE 1: shmem_putmem: 17 bytes", "1 bytes past the end of the block of 16 bytes"],
    ),
    (
        "check:element",
        1,
        &["PE 1: shmem_long_p: 8 bytes", "past the end of the block of 4096 bytes"],
    ),
    ("check:local", 1, &["PE 1: shmem_getmem: 24 bytes", "8 bytes past the end"]),
    ("check:strided", 1, &["PE 1: shmem_long_iput: 4104 bytes", "8 bytes past the end"]),
    ("check:collective", 1, &["shmem_long_fcollect: 24 bytes", "8 bytes past the end"]),
    ("check:freed", 1, &["PE 1: shmem_long_atomic_inc:", "block of 4096 bytes", "that was freed"]),
    ("check:wait", 1, &["PE 1: shmem_long_test:", "that was freed"]),
    ("check:moved", 1, &["shmem_long_g:", "block of 16 bytes", "that was freed"]),
    ("pe", 1, &["PE 1: shmem_long_p: PE 3 is out of range for a job of 3 PEs"]),
    ("negative_pe", 1, &["PE 1: shmem_long_atomic_inc: PE -1 is out of range"]),
    ("address", 1, &["PE 1: shmem_long_put: the address", "is not symmetric"]),
    ("past_the_end", 1, &["PE 1: shmem_getmem:", "past the end of symmetric memory"]),
    ("misaligned", 1, &["PE 1: ", "is not a multiple of 8"]),
    ("comparison", 1, &["PE 1: ", "17 is not a SHMEM_CMP_ constant"]),
    ("signal", 1, &["PE 1: ", "3 is neither SHMEM_SIGNAL_SET"]),
    ("team", 1, &["PE 1: shmem_team_sync:", "destroyed"]),
    ("invalid_team", 1, &["PE 1: ", "SHMEM_TEAM_INVALID"]),
    ("context", 1, &["PE 1: shmem_ctx_long_p:", "destroyed"]),
    ("set", 1, &["PE 1: ", "not in the active set [0, 2]"]),
    ("large_set", 1, &["PE 1: ", "not an active set of a job of 3"]),
    ("lock", 1, &["PE 1: ", "the lock is not set"]),
    ("free", 1, &["PE 1: shmem_free:", "not in a symmetric heap"]),
];

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case_if("c::endings", needs_prefix, endings),
        test_case_if("c::globals", needs_prefix, globals),
        test_case_if("c::large_node", needs_prefix, large_node),
        test_case_if("c::spaces", needs_prefix, spaces),
        test_case_if("c::heap_sizes", needs_prefix, heap_sizes),
        test_case_if("c::profiler", needs_prefix, profiler),
    ];
    // Each program, with the space and the PE counts that it runs with.
    let jobs: [(_, _, &[_]); 12] = [
        ("one_sided.c", "host", &[1, 2, 3, 64]),
        ("one_sided.c", "device", &[3]),
        ("collectives.c", "host", &[1, 2, 5, 64]),
        ("collectives.c", "device", &[3]),
        ("active_sets.c", "host", &[1, 2, 3, 4, 5, 6, 7]),
        ("lifecycle.c", "host", &[2]),
        ("threads.c", "host", &[3]),
        ("threads.c", "device", &[2]),
        ("streams.c", "host", &[3]),
        ("streams.c", "device", &[3]),
        ("overloads.cpp", "host", &[3]),
        ("far.c", if has_gpu() { "device" } else { "host" }, &[2]),
    ];
    for (file, space, sizes) in jobs {
        let name = format!("c::{}::{space}", file.split('.').next().unwrap_or(file));
        cases.push(Trial::ignorable_test(name, move || {
            if let Err(why) = needs_prefix() {
                return Ok(Completion::ignored_with(why));
            }
            for &pes in sizes {
                let outcome = with_device(oshrun(pes).arg(build(file, &[])).arg(space)).finish();
                if outcome.status == SKIPPED {
                    return Ok(Completion::ignored_with("skipped: needs more memory"));
                }
                outcome.succeeded();
            }
            // `SYMHEAP_CHECK` must not reject a correct program.
            if file != "far.c" {
                let mut job = oshrun(sizes[sizes.len() / 2].min(3));
                with_device(job.arg(build(file, &[])).arg(space))
                    .env("SYMHEAP_CHECK", "1")
                    .finish()
                    .succeeded();
            }
            Ok(Completion::Completed)
        }));
    }
    cases
}

fn large_node() {
    let job = |pes, case| {
        let mut job = oshrun(pes);
        job.arg(build("large_node.c", &[])).arg(case).env("SYMHEAP_DEVICE", "none").finish()
    };
    // The last PE is alone in its group on two levels of the tree.
    job(65, "correct").succeeded();
    job(9, "main_exits").succeeded();
    job(33, "counts").ended_with(1).said(&["PE 31", "2 elements", "1 elements"]);
    job(33, "calls").ended_with(1).said(&["PE 9", "alloc", "barrier"]);
    job(33, "deadlock")
        .ended_with(1)
        .said_all(&[&["deadlock"], &["barrier of the world waits for PE 20"]]);
}

fn endings() {
    for &(name, status, words) in ENDINGS {
        let outcome = oshrun(3)
            .arg("--no-mps")
            .arg(build("endings.c", &[]))
            .arg(name)
            .env("SYMHEAP_CHECK", name.starts_with("check:").to_string())
            .finish()
            .in_time()
            .ended_with(status)
            .said(words);
        if status == 0 {
            outcome.said_times(3, "began").said_times(0, "symheap");
        }
    }
    let alone = Command::new(build("endings.c", &[])).arg("after_finalize").finish();
    alone.ended_with(1).said(&["PE 0: shmem_long_p was called after"]);
}

fn globals() {
    let archive = prefix().join("lib/libsymheap.a");
    let statically = archive
        .to_str()
        .filter(|_| archive.exists())
        .map(|archive| vec![archive, "-Wl,--as-needed"]);
    let others = [
        vec!["-fPIE", "-pie"],
        vec!["-fno-PIE", "-no-pie", "-Wl,-z,norelro"],
        vec!["-DSYMHEAP_NO_INLINE", "-Wl,-z,now"],
    ];
    for flags in others.into_iter().chain(statically) {
        oshrun(2).arg(build("globals.c", &flags)).finish().succeeded();
        Command::new(build("globals.c", &flags)).finish().succeeded();
    }
    // Two programs share a heap but no variables.
    let mut job = oshrun(2);
    job.args(["sh", "-c", "test $SYMHEAP_PE = 0 && exec $0 || exec $1"]);
    job.args([&[][..], &["-O0"]].map(|flags| build("hello.c", flags)));
    job.finish().ended_with(1).said(&["shmem_long_g", "the PEs run different programs"]);
}

fn spaces() {
    let spaces = || build("spaces.c", &[]);
    with_device(oshrun(3).arg(spaces()).arg("111")).finish().succeeded();
    let mut some = oshrun(5);
    some.args([
        "sh",
        "-c",
        "case $SYMHEAP_PE in 1|4) export SYMHEAP_DEVICE=none;; esac; exec $0 10110",
    ]);
    with_device(some.arg(spaces())).finish().succeeded().said_times(0, "no GPU");
    let mut none = oshrun(3);
    none.arg(spaces()).arg("000").env("CUDA_VISIBLE_DEVICES", "").env_remove("SYMHEAP_DEVICE");
    none.finish()
        .succeeded()
        .said(&["PE 2: shmem_space_malloc: it has no GPU: no NVIDIA GPU was found"]);
}

fn heap_sizes() {
    let hello = |name, value| {
        oshrun(2).arg("--no-mps").arg(build("hello.c", &[])).env(name, value).finish()
    };
    for size in ["123456789", "1.5g", ".5m", "1GiB", "0"] {
        hello("SHMEM_SYMMETRIC_SIZE", size).succeeded().said(&["PE 1 read 100"]);
    }
    for name in [
        "SHMEM_SYMMETRIC_SIZE",
        "SMA_SYMMETRIC_SIZE",
        "SHMEM_GPU_SYMMETRIC_SIZE",
        "NVSHMEM_SYMMETRIC_SIZE",
    ] {
        hello(name, "plenty").ended_with(1).said(&[&format!("{name}=plenty is not understood")]);
    }
    hello("SHMEM_SYMMETRIC_SIZE", "400g").ended_with(1).said(&[
        "PE ",
        "cannot start with 400.0 GiB",
        "SHMEM_SYMMETRIC_SIZE",
    ]);
    let mut device = oshrun(1);
    device.arg(build("spaces.c", &[])).arg("1").env("SHMEM_DEVICE_SYMMETRIC_SIZE", "500g");
    with_device(&mut device)
        .finish()
        .ended_with(1)
        .said(&["PE 0: ", "device heap cannot start with 500.0 GiB"]);
    hello("SHMEM_VERSION", "").succeeded().said_times(1, "OpenSHMEM 1.6");
    hello("SMA_INFO", "1").succeeded().said_times(1, "SHMEM_SYMMETRIC_SIZE, SMA_SYMMETRIC_SIZE = ");
    hello("SHMEM_DEBUG", "1").succeeded().said(&["PE 1: joined a job of 2 PEs"]);
}

fn profiler() {
    let preload = format!("LD_PRELOAD={}", build("profiler.c", &["-shared", "-fPIC"]).display());
    let mut job = oshrun(2);
    job.args(["env", &preload]).arg(build("hello.c", &[]));
    job.finish().succeeded().said_times(2, "profiled 1").said(&["PE 0 read 101"]);
}
