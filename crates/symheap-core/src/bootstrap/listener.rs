//! The first phase of the bootstrap root: accepting and authenticating participants until all have
//! arrived.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, SocketFlags};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::message::{LIMIT, Message};
use super::participants::Participants;
use super::root::Machine;
use super::secret::{Nonce, Secret};
use super::wire::Wire;
use super::{unix, wire};
use crate::base::system::random;
use crate::job::VERSION;
use crate::{Error, ErrorKind, Result, bail};

/// How long a new connection has to authenticate.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Beyond this many unauthenticated connections, the oldest is dropped. A real participant connects
/// again.
const STRANGERS: usize = 512;

pub struct Listener {
    pub secret: Secret,
    pub participants: Participants,
    pub patience: Duration,
    /// The Unix socket for the processes of this node.
    pub local: OwnedFd,
    pub network: Option<OwnedFd>,
    /// An address to listen on as well, if participants are still missing after the given time.
    pub later: Option<(SocketAddr, Duration)>,
}

pub fn listen(address: SocketAddr) -> Result<OwnedFd> {
    let listener = wire::bind(address)
        .and_then(|(socket, _)| Ok(net::listen(&socket, 4096).map(|()| socket)?));
    listener.map_err(|cause| {
        let why = match cause.kind() {
            std::io::ErrorKind::AddrInUse => "the port is in use".into(),
            std::io::ErrorKind::AddrNotAvailable => "that is not an address of this machine".into(),
            _ => cause.to_string(),
        };
        Error::new(ErrorKind::Unavailable, format!("cannot listen on {address}: {why}"))
    })
}

impl Listener {
    /// Sends every participant its assignment, or the reason why the job cannot start. Returns the
    /// nodes if there are several.
    pub fn run(mut self) -> Option<Vec<Machine>> {
        // Each process needs a connection, so raise the limit on open files if necessary.
        let mut files = getrlimit(Resource::Nofile);
        if files
            .current
            .is_some_and(|current| current < 2 * self.participants.expected() as u64 + 256)
        {
            files.current = files.maximum;
            let _ = setrlimit(Resource::Nofile, files);
        }
        let mut wires = Vec::new();
        let seats = self.gather(&mut wires).and_then(|()| self.participants.seats(random()?));
        let Self { participants, local, network, .. } = self;
        drop((local, network));
        let mut machines = Vec::new();
        match seats {
            Ok(seats) => {
                for ((seat, mut wire), (hello, _)) in
                    seats.into_iter().zip(wires).zip(participants.all)
                {
                    let pes = seat.charge.as_ref().map(|charge| charge.roster.local_pes());
                    wire.send(&Message::Seat(seat));
                    machines.extend(pes.map(|pes| Machine::new(wire, hello, pes)));
                }
            }
            Err(error) => wires
                .iter_mut()
                .for_each(|wire| wire.send(&Message::Refused(error.message().into()))),
        }
        machines.sort_by_key(Machine::first);
        (machines.len() > 1).then_some(machines)
    }

    fn gather(&mut self, wires: &mut Vec<Wire>) -> Result<()> {
        let (began, mut strangers) = (Instant::now(), Vec::<(Wire, Nonce, Instant)>::new());
        let mut looked = began;
        while !self.participants.are_all_here() {
            if began.elapsed() > self.patience {
                bail!(
                    Unavailable,
                    "{} did not start within {:?}",
                    self.participants.missing(),
                    self.patience
                );
            }
            if let Some((address, _)) = self.later.take_if(|(_, after)| began.elapsed() >= *after) {
                self.network = Some(listen(address)?);
            }
            let listeners = [Some(&self.local), self.network.as_ref()].into_iter().flatten();
            let files = listeners.map(|listener| PollFd::new(listener, PollFlags::IN));
            wire::wait(
                files.chain(strangers.iter().map(|(wire, ..)| wire.readiness())),
                Duration::from_millis(20),
            );
            for mut wire in self.accept() {
                let nonce = random()?;
                wire.send(&Message::Challenge(VERSION, nonce));
                strangers.push((wire, nonce, Instant::now()));
            }
            let excess = strangers.len().saturating_sub(STRANGERS);
            for (mut wire, ours, since) in std::mem::take(&mut strangers).into_iter().skip(excess) {
                match wire.receive() {
                    Ok(None) if since.elapsed() < HANDSHAKE => strangers.push((wire, ours, since)),
                    Ok(Some(Message::Hello(theirs, proof, hello))) => {
                        let nonces = [ours, theirs].concat();
                        if !self.secret.confirms("guest", &nonces, &proof) {
                            wire.send(&Message::Refused("it has another secret".into()));
                            continue;
                        }
                        wire.limit = LIMIT;
                        wire.send(&Message::Welcome(self.secret.derive("hub", &nonces)));
                        let ends = wire.ends;
                        wires.push(wire);
                        self.participants.admit(hello, ends)?;
                    }
                    _ => {}
                }
            }
            if looked.elapsed() > Duration::from_millis(200) {
                looked = Instant::now();
                if let Some(gone) = wires.iter_mut().position(|wire| wire.receive().is_err()) {
                    bail!(
                        Unavailable,
                        "{} went away before the job had started",
                        self.participants.name(gone)
                    );
                }
            }
        }
        Ok(())
    }

    fn accept(&self) -> Vec<Wire> {
        let all = |listener| {
            std::iter::from_fn(move || net::accept_with(listener, SocketFlags::CLOEXEC).ok())
                .take(64)
        };
        let near = all(&self.local).filter(unix::is_ours).map(Wire::local);
        let far = self
            .network
            .iter()
            .flat_map(all)
            .filter_map(|socket| Wire::tcp(TcpStream::from(socket)).ok());
        near.chain(far).collect()
    }
}
