//! The processes of one machine that our launcher did not start.
//!
//! The first hands out the job's memory, as a launcher would, and they watch each other through the
//! same connections.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, SocketType};

use super::link::Link;
use super::rendezvous::Rendezvous;
use super::unix;
use super::{GRACE, Membership, abandon, wire};
use crate::job::{Failure, Job, State, check_interrupt};
use crate::members::PeSet;
use crate::watch::{Role, name_pes, spawn, whereabouts};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(20);

/// The PEs of each process that this one watches, and its connection to that.
type Peers = Vec<(Range<usize>, OwnedFd)>;

/// Waits until all processes have come. This one has `pes` PEs.
pub fn join(rendezvous: &Rendezvous, pes: usize) -> Result<Membership> {
    let admission = rendezvous.attend(pes, false)?;
    let (name, pes) = (admission.name.clone(), admission.seat.pes.clone());
    // All were there a moment ago.
    let deadline = Instant::now() + admission.patience.min(Duration::from_secs(60));
    let meet = || {
        let link = Link::bind(name.clone(), pes.clone())
            .map_err(Error::system("listen for the other PEs"))?;
        // Whoever started us may have bound each PE to a core of its own.
        let cores = rustix::thread::sched_getaffinity(rustix::process::getppid());
        let (job, peers) = match admission
            .found(cores.map_or(1, |cores| cores.count() as usize), false)?
        {
            Some((job, followers)) => {
                let peers = serve(&job, &name, (&pes, followers), deadline);
                let peers = peers
                    .inspect_err(|error| _ = job.abort(Failure::new(pes.start, error.message())))?;
                (job, peers)
            }
            None => visit(&name, &pes, deadline)?,
        };
        Ok((link, job, peers))
    };
    let (link, job, peers) = meet().map_err(|error: Error| error.on(pes.start))?;
    let (watched, own) = (Arc::downgrade(&job), pes.clone());
    spawn("symheap link", Role::Helper, move || watch(&watched, own, peers))?;
    Ok(Membership::of(job, pes, Some(link), Some(rendezvous.clone())))
}

fn serve(
    job: &Job,
    name: &str,
    (own, followers): (&Range<usize>, usize),
    deadline: Instant,
) -> Result<Peers> {
    let listener = unix::listen(name, SocketType::SEQPACKET)
        .map_err(Error::system("listen for the other PEs"))?;
    let mut peers = Peers::new();
    while peers.len() < followers {
        if !is_readable(&listener, deadline)? {
            let has_come =
                |pe: &usize| own.contains(pe) || peers.iter().any(|(pes, _)| pes.contains(pe));
            let missing: PeSet = job.here().iter().copied().filter(|pe| !has_come(pe)).collect();
            crate::error::bail!(Unavailable, "{} went away as the job started", name_pes(&missing));
        }
        let Ok(connection) = net::accept_with(&listener, SocketFlags::CLOEXEC) else { continue };
        let mut words = [0usize; 2];
        if unix::is_ours(&connection)
            && is_readable(&connection, deadline)?
            && rustix::io::read(&connection, bytemuck::bytes_of_mut(&mut words))
                == Ok(size_of_val(&words))
        {
            // If it has gone, the watch finds out.
            let _ = unix::send(&connection, None, [own.start, own.end, 0], job.file());
            peers.push((words[0]..words[1], connection));
        }
    }
    Ok(peers)
}

fn visit(name: &str, own: &Range<usize>, deadline: Instant) -> Result<(Arc<Job>, Peers)> {
    let connection = loop {
        match unix::connect(name, SocketType::SEQPACKET) {
            Err(Errno::CONNREFUSED) if Instant::now() < deadline => {
                check_interrupt()?;
                thread::sleep(Duration::from_millis(1));
            }
            connected => break connected,
        }
    };
    let ask = |connection| {
        net::send(
            &connection,
            bytemuck::bytes_of(&[own.start, own.end]),
            net::SendFlags::NOSIGNAL,
        )?;
        Ok((unix::receive_job(&connection)?, connection))
    };
    let (parcel, connection) = connection
        .and_then(ask)
        .map_err(Error::system("get the job from the first PE of its machine"))?;
    let job = Arc::new(Job::open(parcel.file)?);
    job.check()?;
    Ok((job, vec![(parcel.pe..parcel.offsets.start, connection)]))
}

fn is_readable(socket: &OwnedFd, deadline: Instant) -> Result<bool> {
    while Instant::now() < deadline {
        if wire::wait([PollFd::new(socket, PollFlags::IN)], TICK)[0] {
            return Ok(true);
        }
        check_interrupt()?;
    }
    Ok(false)
}

/// How `pe` has ended. Its status can be read only until its parent has taken it.
fn death(job: &Job, pe: usize) -> Failure {
    const EXIT_CODE: usize = 52;
    let process = job.desk(pe).process.load(Ordering::Relaxed);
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
fn watch(job: &std::sync::Weak<Job>, own: Range<usize>, mut peers: Peers) {
    let job = loop {
        let ended =
            wire::wait(peers.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)), TICK);
        // The process may have moved on to another job.
        let Some(job) = job.upgrade() else { return };
        for pe in
            ended.iter().position(|&ended| ended).map_or(0..0, |ended| peers.swap_remove(ended).0)
        {
            if !job.advance(pe, State::Left, State::Gone) {
                job.abort(death(&job, pe));
            }
        }
        if job.has_failed() {
            break job;
        }
    };
    let is_in = || own.clone().any(|pe| job.state(pe) != State::Left);
    if is_in() {
        job.announce_failure();
        super::flush_c_streams();
        thread::sleep(GRACE / 3);
        if is_in() {
            abandon(&job);
        }
    }
}
