//! What processes say to the job's hub. A message is its length in four bytes, and then `postcard`.

use std::io;
use std::net::IpAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::secret::{Nonce, Proof};
use crate::hang::{Group, Snapshot};
use crate::job::{Failure, Progress, Roster};

/// The most bytes of a message from one who has not proved that it has the secret.
pub const STRANGERS_LIMIT: usize = 1 << 10;
/// The same for one who has.
pub const LIMIT: usize = 16 << 20;

/// A process, or a launcher, that wants to join. A group is a rank or a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub group: usize,
    pub groups: usize,
    /// The PEs of its group, and those of them that it brings.
    pub quota: usize,
    pub pes: usize,
    /// The same for those that are to share memory.
    pub machine: u64,
    /// The same for those that share cores.
    pub computer: u64,
    pub host: String,
    pub is_launcher: bool,
}

/// Its place in the job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seat {
    pub pes: Range<usize>,
    pub machine: usize,
    /// For the first process of each machine.
    pub charge: Option<Charge>,
}

/// What it takes to speak for a machine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Charge {
    pub roster: Roster,
    /// The machine's other processes.
    pub followers: usize,
    /// The machine's address on the network that the job started over.
    pub address: IpAddr,
    /// With the secret, it gives the fabric's token.
    pub nonce: Nonce,
    /// The hub's.
    pub host: String,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The hub's first, with its [`VERSION`](crate::job::VERSION).
    Challenge(u32, Nonce),
    Hello(Nonce, Proof, Hello),
    Welcome(Proof),
    Refused(String),
    Seat(Seat),
    /// Those of a machine's PEs, or from the hub those of all, in order.
    NicAddresses(Vec<u64>),
    /// How far a machine is, and its longest wait in nanoseconds with the PE that is in it.
    Beat(Progress, (u64, usize)),
    /// All PEs have left the job this many times.
    Released(u32),
    Failed(Failure),
    Look,
    Seen(Snapshot),
    Tell,
    Told(Vec<Group>),
}

impl Message {
    pub fn encode(&self, to: &mut Vec<u8>) {
        let body = postcard::to_allocvec(self).expect("any message can be encoded");
        to.extend((body.len() as u32).to_le_bytes().into_iter().chain(body));
    }

    /// Takes one of up to `limit` bytes off the front of `bytes`, if it is all there.
    pub fn decode(bytes: &mut Vec<u8>, limit: usize) -> io::Result<Option<Self>> {
        let nonsense =
            || io::Error::new(io::ErrorKind::InvalidData, "it does not speak symheap's protocol");
        let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > limit {
            return Err(nonsense());
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let Ok((message, [])) = postcard::take_from_bytes(body) else { return Err(nonsense()) };
        bytes.drain(..size_of::<u32>() + len);
        Ok(Some(message))
    }
}
