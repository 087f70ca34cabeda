//! Which PEs can access a block, how much memory a job holds, and what core files and forked
//! children contain.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use libtest_mimic::{Completion, Trial};

use super::c::{SKIPPED, build, oshrun, with_device};
use super::{Finish, Pes, line_of, needs_prefix, test_case, test_case_if};

const OUTSIDER: &str = "is not in the team that allocated";

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case_if("memory::outsiders::c", needs_prefix, outsiders_in_c),
        test_case("memory::outsiders::kernels", outsiders_in_kernels),
        test_case_if("memory::constants", needs_large_segments, || {
            for flags in [&["-mcmodel=medium"][..], &["-mcmodel=medium", "-fno-PIE", "-no-pie"]] {
                oshrun(2).arg(build("constants.c", flags)).finish().succeeded();
            }
        }),
        test_case_if("memory::forks::c", needs_prefix, || {
            let outcome = oshrun(2).arg(build("forks.c", &[])).finish();
            outcome.succeeded().said(&["a forked child is not a PE"]);
        }),
        test_case_if("memory::forks::sanitized", needs_sanitizer, || {
            for nodes in ["1", "2"] {
                let mut job = oshrun(2);
                job.arg(build("forks.c", &["-fsanitize=address"])).env("SYMHEAP_MACHINES", nodes);
                job.finish().succeeded().said_times(0, "overflow").said_times(0, "leak");
            }
        }),
        test_case_if("memory::address_sanitizer", needs_sanitizer, || {
            let program = build("overrun.c", &["-fsanitize=address"]);
            oshrun(2).arg(&program).finish().succeeded();
            for whose in ["own", "next"] {
                oshrun(2)
                    .arg(&program)
                    .arg(whose)
                    .finish()
                    .ended_with(1)
                    .said(&["use-after-poison"]);
            }
        }),
        test_case_if("memory::thread_sanitizer", needs_sanitizer, || {
            // Older sanitizers cannot cope with the randomisation of newer kernels.
            let mut job = oshrun(2);
            job.args(["setarch", "-R"]).arg(build("overrun.c", &["-fsanitize=thread"]));
            job.finish().succeeded().said_times(0, "WARNING");
        }),
        test_case_if("memory::valgrind", needs_valgrind, || {
            let mut job = oshrun(2);
            job.args(["valgrind", "-q", "--error-exitcode=9"]).arg(build("overrun.c", &[]));
            job.finish().succeeded();
        }),
        test_case("memory::forks::rust", || {
            drop(Pes::Processes(2).job("forked").finish().succeeded())
        }),
        test_case("memory::dropped", || {
            Pes::both(2).into_iter().for_each(|pes| drop(pes.job("dropped").finish().succeeded()));
        }),
        test_case_if("memory::core_file", needs_core_files, core_file),
    ];
    // Each case of `memory.c`, with its space, PE count and node count.
    for (case, space, pes, nodes) in [
        ("freed", "host", 2, 1),
        ("freed", "host", 2, 2),
        ("freed_in_pieces", "host", 2, 1),
        ("loop", "host", 2, 1),
        ("overcommit", "host", 2, 1),
        ("locked", "host", 2, 1),
        ("flood", "host", 4, 4),
    ] {
        cases.push(Trial::ignorable_test(format!("memory::{case}::{nodes}_nodes"), move || {
            if let Err(why) = needs_prefix() {
                return Ok(Completion::ignored_with(why));
            }
            let mut job = oshrun(pes);
            job.arg(build("memory.c", &[])).args([space, case]);
            let outcome = job.env("SYMHEAP_MACHINES", nodes.to_string()).finish();
            if outcome.status == SKIPPED {
                return Ok(Completion::ignored_with("skipped: needs `ulimit -l unlimited`"));
            }
            outcome.succeeded();
            Ok(Completion::Completed)
        }));
    }
    cases
}

fn outsiders_in_c() {
    let job = |arguments: &[&str]| {
        let mut job = oshrun(4);
        with_device(job.arg("--no-mps").arg(build("outsiders.c", &[])).args(arguments)).finish()
    };
    let calls = ["p", "get", "iput", "atomic", "signal", "stream", "reduce"];
    for (space, calls) in [("host", &calls[..]), ("further", &calls[..1]), ("device", &calls[..1])]
    {
        job(&[space]).succeeded();
        for call in calls {
            job(&[space, call]).in_time().ended_with(1).said(&["PE 2: shmem", OUTSIDER]);
        }
    }
}

fn outsiders_in_kernels() {
    let place =
        format!("outsiders.rs:{} ", line_of(include_str!("../kernels/outsiders.rs"), "put"));
    for (pes, name) in Pes::both(4).into_iter().zip(["outsider_on_host", "outsider_on_device"]) {
        pes.job("members").finish().succeeded();
        let outcome = pes.job(name).finish().in_time().ended_with(1);
        outcome.said(&["PE 2: a kernel failed at", &place, &format!("PE 1 {OUTSIDER}")]);
    }
}

fn needs_large_segments() -> Result<(), &'static str> {
    needs_prefix()?;
    cfg!(target_arch = "x86_64").then_some(()).ok_or("skipped: needs x86-64's medium code model")
}

fn needs_valgrind() -> Result<(), &'static str> {
    needs_prefix()?;
    symheap_core::gpu::listing::find_tool("valgrind").map(drop).ok_or("skipped: needs Valgrind")
}

fn needs_sanitizer() -> Result<(), &'static str> {
    needs_prefix()?;
    let found = Command::new("cc").arg("-print-file-name=libasan.so").finish().output;
    found.starts_with('/').then_some(()).ok_or("skipped: needs AddressSanitizer")
}

fn needs_core_files() -> Result<(), &'static str> {
    needs_prefix()?;
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap_or_default();
    let allowed = Command::new("sh").args(["-c", "ulimit -c unlimited"]).finish().status == 0;
    (allowed && pattern.starts_with("core"))
        .then_some(())
        .ok_or("skipped: needs core files in the working folder")
}

fn core_file() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut job = oshrun(2);
    job.args(["sh", "-c", "ulimit -c unlimited && exec $0"]).arg(build("core_file.c", &[]));
    job.current_dir(&folder).finish().ended_with(134);
    let core = folder.path().read_dir().into_iter().flatten().flatten().next();
    let core = core.expect("PE 0 has dumped core").path();
    let mib = core.metadata().expect("it has a size").blocks() / 2048;
    assert!(mib < 100, "the core file has {mib} MiB");
    for text in ["heap of 0", "array of0"] {
        Command::new("grep").args(["-q", text]).arg(&core).env("LC_ALL", "C").finish().succeeded();
    }
}
