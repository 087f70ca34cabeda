//! `symheap ps`, `symheap run --trace` and `symheap bench --plot`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use libtest_mimic::Trial;
use serde_json::Value;

use super::c::build;
use super::{
    Finish, Outcome, Pes, line_of, needs_prefix, program, suite, symheap, test_case, test_case_if,
};
use crate::programs::faults::MARK;
use crate::programs::schedules::THREAD;

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("tools::ps", ps),
        test_case("tools::trace", trace),
        test_case_if("tools::trace_of_a_hang", needs_prefix, trace_of_a_hang),
        test_case("tools::plot", plot),
    ]
}

fn ps() {
    for pes in Pes::both(3) {
        let job = pes.job("hang:asleep").start();
        let (id, site) =
            (job.id().to_string(), line_of(include_str!("../programs/hangs.rs"), "barrier"));
        let ps = || symheap(&["ps", &id]).finish();
        // Poll until both PEs have waited long enough to be shown.
        for _ in (0..200).take_while(|_| {
            !job.output().contains(MARK) || ps().output.matches("waits").count() < 2
        }) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let (shown, all) = (ps(), symheap(&["ps"]).finish());
        job.signal(job.id(), libc::SIGTERM);
        job.finish();
        let call = format!("hangs.rs:{site}: barrier of the world waits for PE 1");
        shown.succeeded().said_all(&[
            &["job of 3 PEs", "hang:asleep"],
            &["PE 0", " s  barrier_all at", &call],
            &["PE 1", "running"],
            &["PE 2", &call],
        ]);
        all.succeeded().said(&["job of 3 PEs", "hang:asleep"]);
        ps().ended_with(1).said(&["is in no job"]);
    }
}

fn traced(file: &Path) -> Command {
    let mut command = symheap(&["run", "-n", "3", "--trace"]);
    command.arg(file);
    command
}

struct Timeline(Vec<Value>);

impl Timeline {
    fn read(file: &Path) -> Self {
        let all: Value =
            serde_json::from_slice(&fs::read(file).expect("it was written")).expect("it is JSON");
        Self(all["traceEvents"].as_array().expect("it has events").clone())
    }

    /// The slices called `name` of PE `pe`, each with the name of its track.
    fn slices(&self, pe: usize, name: &str) -> Vec<(&str, &Value)> {
        let named = |kind: &'static str| self.0.iter().filter(move |event| event["name"] == kind);
        let process =
            named("process_name").find(|event| event["args"]["name"] == format!("PE {pe}"));
        let pid = &process.expect("each PE is a process")["pid"];
        let track = |slice: &Value| {
            let track = named("thread_name")
                .find(|event| event["tid"] == slice["tid"] && event["pid"] == *pid);
            track.and_then(|track| track["args"]["name"].as_str()).expect("each track has a name")
        };
        let slices = self
            .0
            .iter()
            .filter(|event| event["ph"] == "X" && event["pid"] == *pid && event["name"] == name);
        slices.map(|slice| (track(slice), &slice["args"])).collect()
    }
}

fn trace() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let file = folder.path().join("run.json");
    let mut job = traced(&file);
    job.args(["env", "NAME=<b>&\"\u{7}"])
        .arg(suite())
        .args(["--program", "traffic", "1"])
        .finish()
        .succeeded();
    let (timeline, picture) =
        (Timeline::read(&file), fs::read_to_string(file.with_extension("json.svg")));
    let picture = picture.expect("it was written");
    assert!(picture.contains("NAME=&#60;b&#62;&#38;&#34;\\u{7}"), "{picture}");
    for pe in 0..3 {
        let next = (pe + 1) % 3;
        let [(track, put)] = timeline.slices(pe, "put")[..] else { panic!("there is one put") };
        assert_eq!(
            (track, &put["peer"], &put["bytes"]),
            (&*format!("host: {THREAD}"), &format!("PE {next}").into(), &1000.into())
        );
        let tracks = |name| {
            timeline
                .slices(pe, name)
                .iter()
                .map(|slice| slice.0)
                .filter(|track| !track.starts_with("host"))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            [tracks("make_traffic"), tracks("put on a stream")],
            [["stream 0"], ["stream 1"]]
        );
        let gets = timeline.slices(pe, "get");
        assert_eq!(
            gets.iter().map(|(_, args)| args["calls"].as_u64().unwrap_or(1)).sum::<u64>(),
            5000
        );
        assert!(gets.len() < 5000, "a loop of short calls is not one slice for each");

        let broadcast = |from| if from == 0 { 8 } else { 0 };
        for (from, to, bytes) in [(pe, next, 1000 + 80 + 512), (next, pe, 256 + 5000 * 8)] {
            let cell = format!("PE {from} to PE {to}: {} bytes", bytes + broadcast(from));
            assert!(picture.contains(&cell), "the picture lacks {cell}:\n{picture}");
        }
    }
    let outcome = traced(&folder.path().join("none/run.json")).args(["echo", "it ran"]).finish();
    outcome.ended_with(1).said(&["cannot write", "none/run.json"]).said_times(0, "it ran");
}

fn trace_of_a_hang() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let file = folder.path().join("run.json");
    traced(&file)
        .arg("--no-mps")
        .arg(build("hangs.c", &[]))
        .arg("skip")
        .finish()
        .ended_with(1)
        .said(&["deadlock"]);
    let timeline = Timeline::read(&file);
    let count = |pe, name| timeline.slices(pe, name).len();
    assert_eq!(
        [0, 1].map(|pe| [count(pe, "shmem_barrier_all"), count(pe, "shmem_long_wait_until")]),
        [[1, 0], [0, 1]]
    );
}

fn plot() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let bench = |pes: Pes, file: &[&str]| {
        let args = [&["bench", "--quick", "--plot"], file, &["-n"]].concat();
        let mut command = pes.command(program("symheap"), &args);
        command.current_dir(&folder);
        command
    };
    // Each row gives one point in the latency plot and one in the bandwidth plot.
    let check = |outcome: Outcome, file: &str, rows: usize| {
        outcome.succeeded().said_times(rows, "\tus\n").said(&["alltoall_262144B\t"]);
        let picture = fs::read_to_string(folder.path().join(file)).expect("it was written");
        assert_eq!(picture.matches("<circle").count(), 2 * rows, "{picture}");
        assert!(picture.contains("Latency: 2 PEs, on the host"), "{picture}");
        picture
    };
    let picture = check(bench(Pes::Threads(2), &[]).finish(), "bench.svg", 9 * 8);
    assert_eq!(picture.matches("reduce_on_stream").count(), 1, "{picture}");
    let mut no_gpu = bench(Pes::Processes(2), &["host.svg"]);
    check(no_gpu.env("SYMHEAP_DEVICE", "none").finish(), "host.svg", 4 * 8);
    let outcome = bench(Pes::Threads(2), &["none/bench.svg"]).finish();
    outcome.ended_with(1).said(&["PE 0: cannot write none/bench.svg"]).said_times(0, "\tus\n");
    bench(Pes::Threads(2), &["x.png"]).finish().ended_with(1).said(&["SVG only", "x.svg"]);
    assert!(!folder.path().join("x.png").exists());
}
