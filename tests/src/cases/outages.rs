//! A failure in a multi-node job ends it on all nodes, in time, and with a message that gives the
//! cause.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use super::c::build;
use super::hangs::side_by_side;
use super::namespaces::{
    Hosts, Launcher, SECRET, finish_all, needs_fabric, needs_namespaces, words_of,
};
use super::running::Running;
use super::{Finish, Pes, has_gpu, program, symheap, test_case_if};
use crate::programs::faults::{MARK, RESULT};

/// A program that runs as three PEs on three nodes, with its expected status and lines of output.
const ENDINGS: &[(&str, i32, &[&[&str]])] = &[
    (
        "hang:skip",
        1,
        &[
            &["deadlock: every thread of every PE waits"],
            &["PE 0 and PE 2: barrier_all at", "waits for PE 1 on another node"],
            &["PE 1: wait_until at", "is >= 5, and sees 2"],
        ],
    ),
    ("hang:lock", 1, &[&["deadlock"], &["PE 2: lock at", "waits for the lock"]]),
    (
        "hang:cycle",
        1,
        &[&["the collectives of PE 0 and PE 1 wait for each other"], &["PE 2: running"]],
    ),
    ("hang:leave", 1, &[&["deadlock"], &["PE 1: left the job"]]),
    ("fault:return/host", 1, &[&["PE 1: left the job while PE"]]),
    ("fault:other_host_call/host", 1, &[&["PE 1", "alloc", "barrier"]]),
    ("fault:other_length", 1, &[&["PE 1", "sum of u32, 9 elements", "sum of u32, 16 elements"]]),
    ("fault:other_length_on_stream", 1, &[&["PE 1", "min of u32, 5 el", "min of u32, 9 el"]]),
    ("fault:concurrent", 1, &[&["PE 1: ", "in collectives of one team at once"]]),
    ("fault:pe", 1, &[&["PE 1: a kernel failed at", "PE 3 is out of range for a job of 3 PEs"]]),
    ("fault:exit", 7, &[]),
    ("fault:kill", 137, &[&["PE 1: was killed by SIGKILL (process "]]),
];

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case_if("outages::endings", needs_fabric, || {
            side_by_side(ENDINGS, |&(name, status, lines)| {
                let mut job = Pes::Threads(1).job(name);
                let outcome = Hosts::new(3).run(
                    Launcher::Nodes,
                    3,
                    job.env("RUST_BACKTRACE", "0").env("SYMHEAP_DEVICE", "cpu"),
                );
                outcome.in_time().ended_with(status).said_all(lines).said_times(0, RESULT);
            })
        }),
        test_case_if("outages::long_waits", needs_fabric, long_waits),
        test_case_if("outages::lost_hosts", needs_namespaces, lost_hosts),
        test_case_if("outages::bad_starts", needs_fabric, bad_starts),
        test_case_if("outages::strangers", needs_fabric, strangers),
        test_case_if("outages::one_node_opens_no_port", needs_namespaces, no_port),
    ];
    for launcher in [Launcher::Mpirun, Launcher::Hydra] {
        cases.push(test_case_if(
            format!("outages::under::{}", launcher.label()),
            launcher.needs(),
            move || {
                let cases = [
                    ("hangs.c", "skip", "deadlock: every thread"),
                    ("endings.c", "sizes", "PE 1 asks for 24 bytes"),
                ];
                side_by_side(&cases, |&(file, case, words)| {
                    let outcome =
                        Hosts::new(2).run(launcher, 3, Command::new(build(file, &[])).arg(case));
                    assert_ne!(outcome.said(&[words]).status, 0);
                });
            },
        ));
    }
    cases
}

fn long_waits() {
    let cases = [
        ("hang:slow", "SYMHEAP_WARN_AFTER", 0),
        ("hang:asleep", "SYMHEAP_TIMEOUT", 1),
        ("hang:gpu:kernel", "SYMHEAP_TIMEOUT", 1),
    ];
    side_by_side(&cases, |&(name, limit, status)| {
        let mut job = Pes::Threads(1).job(name);
        job.env(limit, if name.contains("gpu") && !has_gpu() { "0" } else { "1.2" });
        let outcome = Hosts::new(2).run(Launcher::Nodes, 3, &mut job).ended_with(status);
        outcome
            .said(&["PE 0", "barrier of the world waits for PE 1"])
            .said_times((status == 0).into(), "warning: PE ");
    });
}

fn await_output(job: &Running, words: &str) {
    let began = Instant::now();
    while !job.output().contains(words) {
        assert!(
            began.elapsed() < Duration::from_secs(60),
            "it never says {words:?}:\n{}",
            job.output()
        );
        sleep(Duration::from_millis(10));
    }
}

/// Each of three nodes has two PEs, and PE 1 keeps the others waiting.
fn lost_hosts() {
    let cases = [
        ("kill", 0),
        ("kill", 2),
        ("cut", 0),
        ("cut", 1),
        ("freeze", 1),
        ("cut without a launcher", 2),
    ];
    std::thread::scope(|scope| {
        cases.into_iter().for_each(|(way, lost)| _ = scope.spawn(move || lose(way, lost)))
    });
}

fn lose(way: &str, lost: usize) {
    let (hosts, mut job) = (Hosts::new(3), Pes::Threads(2).job("hang:asleep"));
    let mut nodes = if way.ends_with("launcher") {
        job.env("SYMHEAP_NODES", "3").env("SYMHEAP_SERVER", hosts.server());
        let start = |node| {
            hosts
                .command(node, words_of(&job), &job)
                .env("SYMHEAP_NODE_ID", node.to_string())
                .start()
        };
        (0..3).map(start).collect()
    } else {
        hosts.start(Launcher::Nodes, 6, &mut job)
    };
    nodes.iter().for_each(|node| await_output(node, MARK));
    let (victim, began) = (nodes.remove(lost), Instant::now());
    // Stop all processes first, so that none can report the death of another.
    let signal =
        |signal| victim.members().into_iter().for_each(|member| _ = victim.signal(member, signal));
    match way {
        "kill" => [libc::SIGSTOP, libc::SIGKILL].into_iter().for_each(signal),
        "freeze" => signal(libc::SIGSTOP),
        _ => hosts.cut_off(lost),
    }
    let words = format!(
        "lost contact with host host{lost}, and so PE {} and PE {}",
        2 * lost,
        2 * lost + 1
    );
    nodes.into_iter().for_each(|node| _ = node.finish().ended_with(1).said(&[&words]));
    signal(libc::SIGCONT);
    assert!(
        victim.finish().status != 0 && began.elapsed() < Duration::from_secs(15),
        "{way}: {:?}",
        began.elapsed()
    );
}

/// A launcher for node `id` of a job on loopback.
fn node(id: usize, nodes: usize, server: &str) -> Command {
    let mut command = symheap(&[
        "run",
        "-n",
        "1",
        "--nodes",
        &nodes.to_string(),
        "--node-id",
        &id.to_string(),
        "--server",
        server,
    ]);
    command
        .arg(build("hello.c", &[]))
        .env("SYMHEAP_SECRET", SECRET)
        .env("SYMHEAP_START_TIMEOUT", "1.5");
    command
}

fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").expect("there is a free port");
    let address = listener.local_addr().expect("it has an address").to_string();
    (listener, address)
}

fn bad_starts() {
    let fails =
        |command: &mut Command, words: &[&str]| drop(command.finish().ended_with(1).said(words));
    let all = |nodes: &[(usize, usize)]| {
        let server = listener().1;
        finish_all(nodes.iter().map(|&(id, nodes)| node(id, nodes, &server).start()).collect())
            .ended_with(1)
    };
    let cases: [&(dyn Fn() + Sync); 8] = [
        &|| {
            drop(
                all(&[(0, 4), (2, 4)])
                    .said_times(2, "node 1 and node 3 of 4 did not start within 1.5s"),
            )
        },
        &|| {
            drop(
                all(&[(0, 2), (1, 3)])
                    .said_times(2, "node 0 has a job of 2 nodes, and node 1 one of 3"),
            )
        },
        &|| {
            drop(
                all(&[(0, 3), (1, 3), (1, 3)]).said(&["another process is node 1 of this job too"]),
            )
        },
        &|| {
            let server = listener().1;
            fails(
                &mut node(1, 2, &server),
                &["node 1: node 0 did not start", "or the address is wrong", "refused"],
            )
        },
        &|| {
            let (_taken, server) = listener();
            fails(
                &mut node(0, 2, &server),
                &[&format!("node 0: cannot listen on {server}: the port is in use")],
            );
        },
        &|| {
            let (other, server) = listener();
            let running = node(1, 2, &server).start();
            let greeted = other
                .accept()
                .and_then(|(mut stream, _)| stream.write_all(b"SSH-2.0-x\r\n").map(|()| stream));
            running.finish().ended_with(1).said(&[&server, "it does not speak symheap's protocol"]);
            drop(greeted);
        },
        &|| {
            fails(&mut node(1, 2, "127.0.0.1"), &["the server 127.0.0.1 is not a known HOST:PORT"]);
            fails(&mut node(2, 2, &listener().1), &["node 2 is out of range for a job of 2 nodes"]);
            fails(
                node(1, 2, &listener().1).env_remove("SYMHEAP_SECRET"),
                &["node 1", "needs the same SYMHEAP_SECRET"],
            );
        },
        &|| {
            let mut job = Command::new(program("ring"));
            job.env("SYMHEAP_MACHINES", "2").env("FI_PROVIDER", "none");
            fails(&mut job, &["PE ", "libfabric has no provider", "FI_PROVIDER=none"]);
        },
    ];
    side_by_side(&cases, |case| case());
}

/// Connections from other programs do not keep the job from starting.
fn strangers() {
    let server = listener().1;
    let first = node(0, 2, &server).env("SYMHEAP_START_TIMEOUT", "60").start();
    let connect = || {
        (0..6000).find_map(|_| {
            TcpStream::connect(&server).inspect_err(|_| sleep(Duration::from_millis(10))).ok()
        })
    };
    let mut random = fastrand::Rng::with_seed(7);
    let mut nonsense = |len: u32| {
        [len.to_le_bytes().to_vec(), (0..len.min(2000)).map(|_| random.u8(..)).collect()].concat()
    };
    for bytes in [b"GET / HTTP/1.1\r\n\r\n".into(), nonsense(0), nonsense(90), nonsense(u32::MAX)] {
        let (mut stream, mut heard) = (connect().expect("node 0 listens"), Vec::new());
        stream.write_all(&bytes).expect("it can be sent");
        // The listener closes the connection, having sent nothing but its challenge.
        let _ = stream.read_to_end(&mut heard);
        assert!(heard.len() <= 22, "{heard:?}");
    }
    node(1, 2, &server)
        .env("SYMHEAP_SECRET", "a guess")
        .finish()
        .ended_with(1)
        .said(&["node 1", "has another secret"]);
    let silent: Vec<_> = (0..600).map(|_| connect()).collect();
    finish_all(vec![first, node(1, 2, &server).env("SYMHEAP_START_TIMEOUT", "60").start()])
        .succeeded()
        .said(&["PE 1 read 100"]);
    drop(silent);
}

fn no_port() {
    let hosts = Hosts::new(1);
    let job = Pes::Processes(3).job("hang:slow");
    let running = hosts.command(0, words_of(&job), &job).start();
    await_output(&running, MARK);
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        let sockets = std::fs::read_to_string(format!("/proc/{}/net/{table}", running.id()))
            .unwrap_or_default();
        assert!(sockets.lines().count() <= 1, "{sockets}");
    }
    running.finish().succeeded();
}
