//! PEs as processes of one machine, started by `symheap run`.
//!
//! The launcher hands each PE the job's memory file over an abstract Unix socket, which leaves
//! nothing in the file system. Anyone on the machine can reach such a socket, so each side
//! checks that the other is the same user.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{env, thread};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::process::getuid;

use super::{GRACE, Membership, abandon};
use crate::error::ensure;
use crate::job::{Failure, Job, State};
use crate::{Error, Result};

const JOB: &str = "SYMHEAP_JOB";
const PE: &str = "SYMHEAP_PE";

/// The launcher's side.
pub struct Server {
    job: Arc<Job>,
    name: String,
}

impl Server {
    /// Creates a job, and serves it to its PEs for as long as this process lives.
    pub fn start(pes: usize) -> Result<Self> {
        let job = Arc::new(Job::create(pes)?);
        let mut random = [0; 16];
        let listen = || {
            rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
            let name = format!("symheap-{:x}", u128::from_ne_bytes(random));
            let listener = socket(SocketType::SEQPACKET)?;
            net::bind(&listener, &address(&name)?)?;
            net::listen(&listener, pes as i32)?;
            Ok::<_, Errno>((name, listener))
        };
        let (name, listener) = { listen }().map_err(Error::system("listen for the PEs"))?;
        let served = Arc::clone(&job);
        thread::spawn(move || {
            // Kept open, since a PE takes the end of its connection for the end of the launcher.
            let mut connections = Vec::new();
            while let Ok(connection) =
                rustix::io::retry_on_intr(|| net::accept_with(&listener, SocketFlags::CLOEXEC))
            {
                if is_ours(&connection) && send(&connection, None, 0, served.file()).is_ok() {
                    connections.push(connection);
                }
            }
        });
        Ok(Self { job, name })
    }

    /// The job.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The environment that makes a process PE `pe`.
    pub fn environment(&self, pe: usize) -> [(&'static str, String); 2] {
        [(JOB, self.name.clone()), (PE, pe.to_string())]
    }
}

/// Joins the launcher's job, if a launcher started this process.
pub fn join() -> Result<Option<Membership>> {
    let Ok(name) = env::var(JOB) else { return Ok(None) };
    let connect = || {
        let connection = socket(SocketType::SEQPACKET)?;
        net::connect(&connection, &address(&name)?)?;
        let file =
            if is_ours(&connection) { receive(&connection, RecvFlags::empty())? } else { None };
        Ok::<_, Errno>((connection, file.ok_or(Errno::ACCESS)?.file))
    };
    let (connection, file) =
        connect().map_err(Error::system(&format!("reach the launcher that {JOB} names")))?;
    let job = Arc::new(Job::open(file)?);
    let pe = env::var(PE).ok().and_then(|pe| pe.parse().ok()).unwrap_or(usize::MAX);
    ensure!(pe < job.pes(), Invalid, "{PE} is not a PE of this job of {}", job.pes());
    ensure!(
        job.state(pe) == State::Absent,
        Invalid,
        "PE {pe} has already had its one context in this job"
    );

    let link = Link::bind(name, pe)
        .map_err(|cause| Error::system("listen for the other PEs")(cause).on(pe))?;
    let watched = Arc::clone(&job);
    thread::spawn(move || {
        let _ = rustix::io::retry_on_intr(|| net::recv(&connection, &mut [0], RecvFlags::empty()));
        watched.abort(Failure::new(pe, "the launcher has gone"));
        thread::sleep(GRACE);
        abandon(&watched);
    });
    Ok(Some(Membership { job, pes: pe..pe + 1, link: Some(link) }))
}

/// A PE's way to hand files to the others.
pub struct Link {
    name: String,
    pe: usize,
    socket: OwnedFd,
}

impl Link {
    fn bind(name: String, pe: usize) -> Result<Self, Errno> {
        let socket = socket(SocketType::DGRAM)?;
        sockopt::set_socket_passcred(&socket, true)?;
        net::bind(&socket, &address(&format!("{name}-{pe}"))?)?;
        Ok(Self { name, pe, socket })
    }

    /// Collective, between two steps that all PEs take together: sends `file` to every other PE,
    /// and calls `each` with each of theirs.
    pub fn swap(
        &self,
        job: &Job,
        file: BorrowedFd<'_>,
        mut each: impl FnMut(usize, OwnedFd),
    ) -> Result<()> {
        let (mut sent, mut received, others) = (0, 0, job.pes() - 1);
        let mut step = || {
            while received < others {
                match receive(&self.socket, RecvFlags::DONTWAIT) {
                    Ok(Some(parcel)) if parcel.from_us && parcel.sender < job.pes() => {
                        each(parcel.sender, parcel.file);
                        received += 1;
                    }
                    Ok(_) => {}
                    Err(Errno::AGAIN) => break,
                    Err(cause) => return Err(cause),
                }
            }
            while sent < others {
                let to = address(&format!("{}-{}", self.name, (self.pe + 1 + sent) % job.pes()))?;
                match send(&self.socket, Some(&to), self.pe, file) {
                    Ok(()) => sent += 1,
                    // The peer's queue is full, or the user has too many files in flight.
                    Err(Errno::AGAIN | Errno::TOOMANYREFS) => break,
                    Err(cause) => return Err(cause),
                }
            }
            Ok((sent == others && received == others).then_some(()))
        };
        job.wait(|| {
            step().map_err(|cause| {
                job.abort_for(&Error::system("pass memory to the other PEs")(cause).on(self.pe))
            })
        })
    }
}

fn socket(kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
}

fn address(name: &str) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

fn is_ours(connection: &OwnedFd) -> bool {
    sockopt::socket_peercred(connection).is_ok_and(|peer| peer.uid == getuid())
}

fn send(
    socket: &OwnedFd,
    to: Option<&SocketAddrUnix>,
    sender: usize,
    file: BorrowedFd<'_>,
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (files, sender) = ([file], sender.to_ne_bytes());
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let (data, flags) = ([IoSlice::new(&sender)], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    match to {
        Some(to) => net::sendmsg_addr(socket, to, &data, &mut control, flags).map(drop),
        None => net::sendmsg(socket, &data, &mut control, flags).map(drop),
    }
}

struct Parcel {
    sender: usize,
    file: OwnedFd,
    from_us: bool,
}

/// The next message, if it carries a file.
fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Option<Parcel>, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut sender = usize::MAX.to_ne_bytes();
    rustix::io::retry_on_intr(|| {
        net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut sender)],
            &mut control,
            flags | RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let (mut file, mut from_us) = (None, false);
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmRights(mut files) => file = files.next(),
            RecvAncillaryMessage::ScmCredentials(peer) => from_us = peer.uid == getuid(),
            _ => {}
        }
    }
    match file {
        // The kernel drops a file that we have no room for.
        None if from_us => Err(Errno::MFILE),
        file => Ok(file.map(|file| Parcel { sender: usize::from_ne_bytes(sender), file, from_us })),
    }
}
