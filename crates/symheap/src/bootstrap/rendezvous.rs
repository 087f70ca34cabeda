//! PEs as processes of one machine that our launcher did not start.
//!
//! They know a name, from a unique id or from their launcher. PE 0 hands out the job's memory under that
//! name, as a launcher would, and the PEs watch each other through the same connections.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::local::{self, Link};
use super::{GRACE, Membership, abandon};
use crate::error::{bail, ensure};
use crate::job::{Failure, Job, State, check_interrupt};
use crate::watch::{Role, spawn, whereabouts};
use crate::{Error, Result};

/// How long the PEs wait for each other to start.
const PATIENCE: Duration = Duration::from_secs(120);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The PEs that this one watches, and its connection to each.
type Peers = Vec<(usize, OwnedFd)>;

/// What one process makes, and passes to the other PEs of a job that is about to start.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId {
    mark: [u8; 8],
    machine: [u8; 8],
    random: [u8; 16],
}

impl UniqueId {
    const MARK: [u8; 8] = *b"symheap1";

    /// One that no other job has.
    pub fn new() -> Result<Self> {
        Ok(Self { mark: Self::MARK, machine: machine(), random: local::random()? })
    }
}

/// Differs between machines, and between network namespaces, whose sockets are apart too.
fn machine() -> [u8; 8] {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok();
    hash((boot, std::fs::read_link("/proc/self/ns/net").ok())).to_ne_bytes()
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// The variables that a launcher sets.
struct Launcher {
    name: &'static str,
    /// One that no other sets.
    mark: &'static str,
    /// The process's rank, the job's size, and its size on this machine.
    numbers: [&'static str; 3],
    /// Together they tell the job from all others that are running.
    job: [&'static str; 4],
}

/// The first that fits counts, and `mpirun` may have started `torchrun`.
const LAUNCHERS: [Launcher; 2] = [
    Launcher {
        name: "torchrun",
        mark: "TORCHELASTIC_RUN_ID",
        numbers: ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
        job: ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
    },
    Launcher {
        name: "mpirun",
        mark: "OMPI_COMM_WORLD_RANK",
        numbers: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        job: ["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_URI21", "PMIX_SERVER_TMPDIR"],
    },
];

/// Where the PEs of a job meet, and which of them this process is.
#[derive(Clone, PartialEq, Eq)]
pub struct Rendezvous {
    name: String,
    /// This process's number.
    pub pe: usize,
    /// PEs in the job.
    pub pes: usize,
}

impl Rendezvous {
    /// PE `pe` of the `pes` that have `id`.
    pub fn new(id: &UniqueId, pe: isize, pes: isize) -> Result<Self> {
        ensure!((0..pes).contains(&pe), Invalid, "PE {pe} is out of range for a job of {pes} PEs");
        let check = || {
            ensure!(
                id.mark == UniqueId::MARK,
                Invalid,
                "the unique id is not one that symheap made"
            );
            ensure!(
                id.machine == machine(),
                Unavailable,
                "the unique id was made on another machine, and a job is on one"
            );
            Ok(())
        };
        check().map_err(|error: Error| error.on(pe as usize))?;
        let name = format!("symheap-{:x}", u128::from_ne_bytes(id.random));
        Ok(Self { name, pe: pe as usize, pes: pes as usize })
    }

    /// That of the job that another launcher started this process in, if one did.
    pub(super) fn of_launcher() -> Result<Option<Self>> {
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| env::var_os(launcher.mark).is_some())
        else {
            return Ok(None);
        };
        let [pe, pes, here] =
            launcher.numbers.map(|name| env::var(name).ok()?.parse::<usize>().ok());
        let Some((pe, pes)) = pe.zip(pes) else { return Ok(None) };
        if let Some(here) = here.filter(|&here| here != pes) {
            let name = launcher.name;
            let message =
                format!("{name} put {here} of {pes} PEs on this machine, and a job is on one");
            return Err(Error::new(crate::ErrorKind::Unavailable, message).on(pe));
        }
        let job = hash(launcher.job.map(env::var_os));
        Ok(Some(Self { name: format!("symheap-{}-{job:x}", launcher.name), pe, pes }))
    }

    /// Waits until all PEs have come.
    pub(super) fn join(&self) -> Result<Membership> {
        let deadline = Instant::now() + PATIENCE;
        let joined = Link::bind(self.name.clone(), self.pe)
            .map_err(|cause| match cause {
                Errno::ADDRINUSE => Error::new(
                    crate::ErrorKind::Invalid,
                    "another process has the same number in this job",
                ),
                cause => Error::system("listen for the other PEs")(cause),
            })
            .and_then(|link| {
                Ok((link, if self.pe == 0 { self.serve(deadline) } else { self.visit(deadline) }?))
            });
        let (link, (job, peers)) = joined.map_err(|error| error.on(self.pe))?;
        let (watched, pe) = (Arc::clone(&job), self.pe);
        spawn("symheap link", Role::Helper, move || watch(&watched, pe, peers))?;
        let (pes, link, rendezvous) = (pe..pe + 1, Some(link), Some(self.clone()));
        Ok(Membership { job, pes, link, rendezvous, watcher: OnceLock::new() })
    }

    fn serve(&self, deadline: Instant) -> Result<(Arc<Job>, Peers)> {
        // Whoever started us may have bound each PE to a core of its own.
        let cores = rustix::thread::sched_getaffinity(rustix::process::getppid());
        let job =
            Arc::new(Job::on_cores(self.pes, cores.map_or(1, |cores| cores.count() as usize))?);
        let listener =
            local::listen(&self.name).map_err(Error::system("listen for the other PEs"))?;
        let mut peers = Peers::new();
        while peers.len() + 1 < self.pes {
            if !is_readable(&listener, deadline).map_err(|error| job.abort_for(&error))? {
                let is_missing = |pe: &usize| peers.iter().all(|(came, _)| came != pe);
                let missing: Vec<_> = (1..self.pes).filter(is_missing).collect();
                let message =
                    format!("PEs {missing:?} of {} did not start within {PATIENCE:?}", self.pes);
                return Err(refuse(&job, message));
            }
            let Ok(connection) = net::accept_with(&listener, SocketFlags::CLOEXEC) else {
                continue;
            };
            let mut words = [0usize; 2];
            if !local::is_ours(&connection)
                || !is_readable(&connection, deadline).map_err(|error| job.abort_for(&error))?
                || rustix::io::read(&connection, bytemuck::bytes_of_mut(&mut words))
                    != Ok(size_of_val(&words))
            {
                continue;
            }
            let [pe, pes] = words;
            let differs = (pes != self.pes || pe >= pes).then(|| {
                refuse(&job, format!("it has a job of {} PEs, and PE {pe} one of {pes}", self.pes))
            });
            if local::send(&connection, None, [0; 3], job.file()).is_ok() {
                peers.push((pe, connection));
            }
            differs.map_or(Ok(()), Err)?;
        }
        Ok((job, peers))
    }

    fn visit(&self, deadline: Instant) -> Result<(Arc<Job>, Peers)> {
        let connection = loop {
            match local::connect(&self.name) {
                Ok(connection) => break connection,
                Err(Errno::CONNREFUSED) if Instant::now() < deadline => {
                    check_interrupt()?;
                    thread::sleep(Duration::from_millis(1));
                }
                Err(Errno::CONNREFUSED) => {
                    bail!(Unavailable, "PE 0 did not start within {PATIENCE:?}")
                }
                Err(cause) => return Err(Error::system("reach PE 0")(cause)),
            }
        };
        let job = net::send(
            &connection,
            bytemuck::bytes_of(&[self.pe, self.pes]),
            net::SendFlags::NOSIGNAL,
        )
        .and_then(|_| local::receive_job(&connection))
        .map_err(Error::system("get the job from PE 0"))?;
        let job = Arc::new(Job::open(job)?);
        job.check()?;
        Ok((job, vec![(0, connection)]))
    }
}

/// Ends a job that PE 0 cannot start.
fn refuse(job: &Job, message: String) -> Error {
    job.abort(Failure::new(0, &message));
    Error::new(crate::ErrorKind::Unavailable, message)
}

fn is_readable(socket: &OwnedFd, deadline: Instant) -> Result<bool> {
    while Instant::now() < deadline {
        if rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&TICK)) == Ok(1) {
            return Ok(true);
        }
        check_interrupt()?;
    }
    Ok(false)
}

/// How `pe` has ended. Its status can be read only until its parent has taken it.
fn death(job: &Job, pe: usize) -> Failure {
    const EXIT_CODE: usize = 52;
    let process = job.board().desks[pe].process.load(Ordering::Relaxed);
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    let status =
        stat.rsplit(") ").next().and_then(|rest| rest.split_whitespace().nth(EXIT_CODE - 3));
    let how = match status.and_then(|status| status.parse::<i32>().ok()).unwrap_or(0) {
        0 => String::new(),
        status if libc::WIFSIGNALED(status) => {
            format!(", killed by signal {}", libc::WTERMSIG(status))
        }
        status => format!(", with status {}", libc::WEXITSTATUS(status)),
    };
    let place = if process == 0 { String::new() } else { format!(" {}", whereabouts(process)) };
    Failure::new(pe, format!("its process ended without finalising{how}{place}"))
}

/// Ends the job when one of `peers` dies, and this process when the job has failed.
fn watch(job: &Arc<Job>, me: usize, mut peers: Peers) {
    while job.failure().is_none() {
        // The process has moved on to another job.
        if Arc::strong_count(job) == 1 {
            return;
        }
        let mut sockets: Vec<_> =
            peers.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)).collect();
        let _ = rustix::event::poll(&mut sockets, Some(&TICK));
        if let Some(ended) = sockets.iter().position(|socket| !socket.revents().is_empty()) {
            let (pe, _) = peers.swap_remove(ended);
            if !job.advance(pe, State::Left, State::Gone) {
                job.abort(death(job, pe));
            }
        }
    }
    if job.state(me) != State::Left {
        job.announce_failure();
        super::flush_c_streams();
        thread::sleep(GRACE / 3);
        if job.state(me) != State::Left {
            abandon(job);
        }
    }
}
