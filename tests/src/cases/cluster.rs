//! The host, device and C suites, the examples, and each bootstrap method, on several nodes.

use std::process::Command;

use libtest_mimic::Trial;

use super::c::{build, with_device};
use super::namespaces::{Hosts, Launcher, finish_all, needs_fabric, needs_namespaces, words_of};
use super::{Finish, Pes, has_gpu, program, sample, test_case_if};
use crate::programs::DEVICE_TESTS;

/// A job's name, its PE count, and the command that the launcher runs for each PE.
pub type Job = (String, usize, Box<dyn Fn() -> Command + Send>);

fn in_rust(name: &str, threads: usize) -> Command {
    Pes::Threads(threads).command(program("host-tests"), &[name])
}

pub fn suites() -> Vec<Job> {
    let mut jobs = Vec::<Job>::new();
    for (name, pes) in [("cluster", 5), ("calls", 3), ("again", 3), ("mixed", 5), ("streams", 4)] {
        jobs.push((format!("host::{name}"), pes, Box::new(move || in_rust(name, 1))));
    }
    for (name, _) in DEVICE_TESTS {
        let job = move || {
            let mut job = Pes::Threads(1).job(name);
            sample(&mut job, if name == "calls" { "40" } else { "8" });
            job
        };
        jobs.push((format!("device::{name}"), 4, Box::new(job)));
    }
    let programs = [
        ("one_sided.c", "host", 4),
        ("one_sided.c", "device", 3),
        ("collectives.c", "host", 5),
        ("collectives.c", "device", 3),
        ("active_sets.c", "host", 6),
        ("lifecycle.c", "host", 3),
        ("threads.c", "host", 3),
        ("threads.c", "device", 3),
        ("streams.c", "host", 3),
        ("streams.c", "device", 3),
        ("overloads.cpp", "host", 3),
        ("globals.c", "host", 4),
        ("spaces.c", "1111", 4),
    ];
    for (file, argument, pes) in programs {
        let job = move || {
            let mut job = Command::new(build(file, &[]));
            with_device(job.arg(argument));
            job
        };
        jobs.push((
            format!("c::{}::{argument}", file.split('.').next().unwrap_or(file)),
            pes,
            Box::new(job),
        ));
    }
    jobs
}

/// Uses the emulator where the launcher starts no MPS, since sharing a GPU without it takes minutes.
fn emulated_without_mps(mut job: Command, launcher: Launcher) -> Command {
    if std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some() {
        // `symheap run` sets this for its own daemon. The driver's default of two is too few.
        job.env("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    } else if has_gpu() && launcher != Launcher::Simulated {
        job.env("SYMHEAP_DEVICE", "pretend");
    }
    job
}

pub fn cases() -> Vec<Trial> {
    let mut cases = Vec::new();
    let ways = Launcher::ALL.into_iter().flat_map(|launcher| [2, 3].map(|hosts| (launcher, hosts)));
    for (way, (launcher, hosts)) in ways.enumerate() {
        // By default each job runs with only one combination of launcher and node count.
        let is_its_turn = |(index, _): &(usize, Job)| {
            index * 3 % 8 == way || std::env::var_os("SUITE_ALL_LAUNCHERS").is_some()
        };
        for (_, (name, pes, job)) in suites().into_iter().enumerate().filter(is_its_turn) {
            cases.push(test_case_if(
                format!("cluster::{name}::{}_{hosts}", launcher.label()),
                launcher.needs(),
                move || {
                    let mut job = emulated_without_mps(job(), launcher);
                    let outcome = Hosts::new(hosts).run(launcher, pes, &mut job);
                    outcome.succeeded().said_times(0, "warning");
                },
            ));
        }
    }
    cases.extend([
        test_case_if("cluster::examples", needs_fabric, examples),
        test_case_if("cluster::simulated_threads", needs_fabric, || {
            let mut job = in_rust("cluster", 4);
            job.env("SYMHEAP_MACHINES", "3").env("SUITE_LAYOUT", "0012");
            Hosts::new(1).command(0, words_of(&job), &job).finish().succeeded();
        }),
        // No call goes by rails here, so the waiting kernels make most copies.
        test_case_if("cluster::streams_on_uneven_nodes", needs_fabric, || {
            simulated(Pes::Processes(3).command(program("host-tests"), &["streams"]), 2)
        }),
        test_case_if("cluster::stream_mistakes", needs_fabric, || {
            for (name, [_, words]) in super::host::MISTAKES {
                let mut job = in_rust(name, 2);
                job.env("SYMHEAP_MACHINES", "2");
                Hosts::new(1)
                    .command(0, words_of(&job), &job)
                    .finish()
                    .ended_with(1)
                    .said(&[words]);
            }
        }),
        test_case_if("cluster::threads_over_tcp", needs_fabric, threads_over_tcp),
        test_case_if("cluster::threads_with_an_id", needs_namespaces, threads_with_an_id),
        test_case_if("cluster::benchmark", needs_fabric, || {
            let mut job = Command::new(build("../../bench/net_bench.c", &[]));
            Hosts::new(2)
                .run(Launcher::Nodes, 2, job.arg("200"))
                .succeeded()
                .said(&["put_nbi_8B\t"]);
        }),
    ]);
    for (pes, nodes) in [(2, 2), (4, 2), (6, 3), (5, 5), (8, 4), (8, 8), (16, 16)] {
        let name = format!("cluster::traffic::{pes}_pes_{nodes}_nodes");
        cases.push(test_case_if(name, needs_fabric, move || {
            let mut job = Pes::Threads(pes).job("network_collectives");
            // One process has too few connections to a GPU for more PEs on their own nodes.
            job.envs((pes > 8).then_some(("SYMHEAP_DEVICE", "cpu")));
            simulated(job, nodes)
        }));
    }
    for name in ["batches", "stopped_target", "large_transfers"] {
        cases.push(test_case_if(format!("cluster::{name}"), needs_fabric, move || {
            simulated(Pes::Processes(2).job(name), 2)
        }));
    }
    for launcher in [Launcher::Mpirun, Launcher::Hydra] {
        cases.push(test_case_if(
            format!("cluster::threads_in_mpi::{}", launcher.label()),
            launcher.needs(),
            move || {
                for (hosts, layout) in [(2, "0011"), (1, "0000")] {
                    let mut job = emulated_without_mps(in_rust("mpi", 2), launcher);
                    let outcome =
                        Hosts::new(hosts).run(launcher, 2, job.env("SUITE_LAYOUT", layout));
                    outcome.succeeded().said_times(4, "of 4 is done");
                }
            },
        ));
    }
    cases
}

/// Runs `job`, which must succeed, as that many simulated nodes.
fn simulated(mut job: Command, nodes: usize) {
    job.env("SYMHEAP_MACHINES", nodes.to_string());
    Hosts::new(1).command(0, words_of(&job), &job).finish().succeeded();
}

/// Runs `heat` and `moe`, which check every value against a sequential computation.
fn examples() {
    let hosts = Hosts::new(3);
    let mut heat = Command::new(program("heat"));
    heat.args(["--width", "301", "--height", "103", "--iterations", "25"]);
    let mut pictures = [true, false].into_iter().map(|is_multi_node| {
        let _ = std::fs::remove_file(hosts.file("heat.png"));
        let outcome = match is_multi_node {
            true => hosts.run(Launcher::Nodes, 4, &mut heat),
            false => {
                hosts.command(0, words_of(&heat).chain(["-n".into(), "4".into()]), &heat).finish()
            }
        };
        outcome.succeeded().said(&["checked: every cell"]);
        std::fs::read(hosts.file("heat.png")).expect("it draws a picture")
    });
    assert!(pictures.next() == pictures.next());
    let mut moe = Command::new(program("moe"));
    hosts
        .run(Launcher::Nodes, 5, moe.args(["--tokens", "9", "--rounds", "1"]))
        .succeeded()
        .said(&["checked: every value"]);
}

/// Each process runs two PEs as threads. The first job has one process on each of two nodes. The
/// second has two on node 0, and is configured in code, which must override the environment.
fn threads_over_tcp() {
    let hosts = Hosts::new(2);
    for (nodes, layout) in [(&[(1, 2), (0, 2)][..], "0011"), (&[(0, 4), (1, 2), (0, 4)], "000011")]
    {
        let server = hosts.server();
        let start = |&(node, quota): &(usize, usize)| {
            let mut job = emulated_without_mps(in_rust("tcp", 2), Launcher::Nodes);
            let (mut numbers, mut address) = ([2, node, quota], &*server);
            if nodes.len() > 2 {
                job.env("SUITE_ID", format!("{server} {node} {quota}"));
                job.env("SYMHEAP_SECRET", format!("node {node}'s own"));
                (numbers, address) = ([5, 4, 1], "localhost:0");
            }
            let names = ["SYMHEAP_NODES", "SYMHEAP_NODE_ID", "SYMHEAP_PES_PER_NODE"];
            job.envs(names.into_iter().zip(numbers.map(|number| number.to_string())));
            job.env("SYMHEAP_SERVER", address).env("SUITE_LAYOUT", layout);
            hosts.command(node, words_of(&job), &job).start()
        };
        finish_all(nodes.iter().map(start).collect())
            .succeeded()
            .said_times(layout.len(), " is done");
    }
}

fn threads_with_an_id() {
    let hosts = Hosts::new(2);
    let start = |rank: usize| {
        let mut job = emulated_without_mps(in_rust("id", 2), Launcher::Nodes);
        job.env("SUITE_ID", format!("{} {rank} 3", hosts.file("id").display()))
            .env("SUITE_LAYOUT", "001100");
        hosts.command(rank % 2, words_of(&job), &job).start()
    };
    finish_all((0..3).map(start).collect()).succeeded().said_times(6, "of 6 is done");
}
