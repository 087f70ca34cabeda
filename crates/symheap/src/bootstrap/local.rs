//! PEs as processes of one machine, started by `symheap run`.
//!
//! The launcher hands each PE the job's memory file over an abstract Unix socket, which leaves
//! nothing in the file system. Anyone on the machine can reach such a socket, so each side
//! checks that the other is the same user.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::process::getuid;
use symheap_device::abi::MAX_PES;

use super::rendezvous::Rendezvous;
use super::secret::random;
use super::{GRACE, Membership, abandon};
use crate::error::ensure;
use crate::job::{Failure, Job, State};
use crate::watch::{self, Needs, Role, Wait};
use crate::{Error, Result, lock};

const JOB: &str = "SYMHEAP_JOB";
const PE: &str = "SYMHEAP_PE";

/// The launcher's side.
pub struct Server {
    job: Arc<Job>,
    name: String,
    /// Kept open, since a PE takes the end of its connection for the end of the job.
    connections: Arc<Mutex<Vec<OwnedFd>>>,
}

impl Server {
    /// Creates a job with `pes` PEs here, which are a `node` of it or all of it, and serves it to them
    /// for as long as this process lives. There is a server for each machine that this pretends to be.
    pub fn start(pes: usize, node: Option<&Rendezvous>) -> Result<Vec<Self>> {
        let jobs = match node {
            Some(node) => vec![node.attend_alone(pes, true)?],
            None => Membership::jobs_here(pes, true)?,
        };
        jobs.into_iter().map(|(job, _)| Self::serve(job)).collect()
    }

    fn serve(job: Arc<Job>) -> Result<Self> {
        let name = format!("symheap-{:x}", u128::from_ne_bytes(random()?));
        let listener =
            listen(&name, SocketType::SEQPACKET).map_err(Error::system("listen for the PEs"))?;
        let connections = Arc::<Mutex<Vec<_>>>::default();
        let (served, accepted) = (Arc::clone(&job), Arc::clone(&connections));
        thread::spawn(move || {
            while let Ok(connection) =
                rustix::io::retry_on_intr(|| net::accept_with(&listener, SocketFlags::CLOEXEC))
            {
                if is_ours(&connection) && send(&connection, None, [0; 3], served.file()).is_ok() {
                    lock(&accepted).push(connection);
                }
            }
        });
        Ok(Self { job, name, connections })
    }

    /// Tells the PEs that the job has failed, so that even those that are computing flush their output.
    pub fn hang_up(&self) {
        lock(&self.connections).clear();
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
    let (file, connection) = connect(&name, SocketType::SEQPACKET)
        .and_then(|connection| Ok((receive_job(&connection)?.file, connection)))
        .map_err(Error::system(&format!("reach the launcher that {JOB} names")))?;
    let job = Arc::new(Job::open(file)?);
    let pe = env::var(PE).ok().and_then(|pe| pe.parse().ok()).unwrap_or(usize::MAX);
    ensure!(job.is_here(pe), Invalid, "{PE} is not a PE of this job of {}", job.pes());
    ensure!(job.state(pe) == State::Absent, Invalid, "another process is PE {pe} of this job");

    let link = Link::bind(name, pe..pe + 1)
        .map_err(|cause| Error::system("listen for the other PEs")(cause).on(pe))?;
    let watched = Arc::clone(&job);
    watch::spawn("symheap link", Role::Helper, move || {
        let _ = rustix::io::retry_on_intr(|| net::recv(&connection, &mut [0], RecvFlags::empty()));
        watched.abort(Failure::new(pe, "the launcher has gone"));
        super::flush_c_streams();
        thread::sleep(GRACE);
        abandon(&watched);
    })?;
    Ok(Some(Membership::of(job, pe..pe + 1, Some(link), None)))
}

/// The way for a process's PEs to hand files to the others of their machine.
pub struct Link {
    name: String,
    first: usize,
    sockets: Vec<OwnedFd>,
}

impl Link {
    pub(super) fn bind(name: String, pes: Range<usize>) -> Result<Self, Errno> {
        let bind = |pe| {
            let socket = socket(SocketType::DGRAM)?;
            sockopt::set_socket_passcred(&socket, true)?;
            net::bind(&socket, &address(&format!("{name}-{pe}"))?).map(|()| socket)
        };
        let sockets = pes.clone().map(bind).collect::<Result<_, _>>()?;
        Ok(Self { name, first: pes.start, sockets })
    }

    /// Sends each of `outgoing`, and gives what arrives to `take`, until all is sent and `done`.
    /// A failure ends the job, since the peers wait for this PE.
    pub fn trade<F: AsFd>(
        &self,
        (job, me): (&Job, usize),
        mut outgoing: impl Iterator<Item = Result<Parcel<F>>>,
        mut take: impl FnMut(Parcel<OwnedFd>) -> Result<()>,
        done: impl Fn() -> bool,
    ) -> Result<()> {
        let failed = |cause| Error::system("pass memory to the other PEs")(cause);
        let (socket, mut unsent) = (&self.sockets[me - self.first], None);
        let mut step = || {
            loop {
                match receive(socket, RecvFlags::DONTWAIT) {
                    Ok(Some((parcel, true))) if job.is_here(parcel.pe) => take(parcel)?,
                    Ok(_) => {}
                    Err(Errno::AGAIN) => break,
                    Err(cause) => return Err(failed(cause)),
                }
            }
            while let Some(parcel) =
                unsent.take().map(Ok).or_else(|| outgoing.next()).transpose()?
            {
                let to = address(&format!("{}-{}", self.name, parcel.pe)).map_err(failed)?;
                let words = [me, parcel.offsets.start, parcel.offsets.end];
                match send(socket, Some(&to), words, parcel.file.as_fd()) {
                    Ok(()) => {}
                    // The peer's queue is full, or the user has too many files in flight.
                    Err(Errno::AGAIN | Errno::TOOMANYREFS) => {
                        unsent = Some(parcel);
                        return Ok(None);
                    }
                    Err(cause) => return Err(failed(cause)),
                }
            }
            Ok(done().then_some(()))
        };
        let describe = || Ok(Wait::new(Needs::Outside, "passes memory to the other PEs"));
        job.wait(me, || step().map_err(|error| job.abort_for(&error.on(me))), describe)
    }
}

/// Memory for a part of its sender's slot.
pub struct Parcel<F> {
    /// The PE at the other end.
    pub pe: usize,
    pub offsets: Range<usize>,
    pub file: F,
}

pub(super) fn listen(name: &str, kind: SocketType) -> Result<OwnedFd, Errno> {
    let listener = socket(kind)?;
    net::bind(&listener, &address(name)?)?;
    net::listen(&listener, MAX_PES as i32).map(|()| listener)
}

pub(super) fn connect(name: &str, kind: SocketType) -> Result<OwnedFd, Errno> {
    let connection = socket(kind)?;
    net::connect(&connection, &address(name)?)?;
    if is_ours(&connection) { Ok(connection) } else { Err(Errno::ACCESS) }
}

/// The job's memory file.
pub(super) fn receive_job(connection: &OwnedFd) -> Result<Parcel<OwnedFd>, Errno> {
    Ok(receive(connection, RecvFlags::empty())?.ok_or(Errno::CONNRESET)?.0)
}

fn socket(kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
}

fn address(name: &str) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

pub(super) fn is_ours(connection: &OwnedFd) -> bool {
    sockopt::socket_peercred(connection).is_ok_and(|peer| peer.uid == getuid())
}

pub(super) fn send(
    socket: &OwnedFd,
    to: Option<&SocketAddrUnix>,
    words: [usize; 3],
    file: BorrowedFd<'_>,
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let files = [file];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let (data, flags) =
        ([IoSlice::new(bytemuck::bytes_of(&words))], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    match to {
        Some(to) => net::sendmsg_addr(socket, to, &data, &mut control, flags).map(drop),
        None => net::sendmsg(socket, &data, &mut control, flags).map(drop),
    }
}

/// The next message, if it carries a file, and whether it is known to come from this user.
fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Option<(Parcel<OwnedFd>, bool)>, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut words = [usize::MAX; 3];
    rustix::io::retry_on_intr(|| {
        net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))],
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
        file => {
            Ok(file
                .map(|file| (Parcel { pe: words[0], offsets: words[1]..words[2], file }, from_us)))
        }
    }
}
