//! The messages between participants and the bootstrap root. Each is a 4-byte length followed by
//! `postcard` data.

use std::io;
use std::net::IpAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::secret::{Nonce, Proof};
use crate::hang::{Group, Snapshot};
use crate::job::{Failure, JoinCounts, NodeMap};

/// The largest message that is accepted before authentication.
pub const UNAUTHENTICATED_LIMIT: usize = 1 << 10;
/// The largest message that is accepted after authentication.
pub const LIMIT: usize = 16 << 20;

/// A request to join, from a process or a launcher. Depending on how the job starts, a group is a
/// rank or a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub group: usize,
    pub groups: usize,
    /// How many PEs the group has. The next field is how many of them this participant brings.
    pub quota: usize,
    pub pes: usize,
    /// Equal for participants that are to share memory, and so form a node.
    pub node_key: u64,
    /// Equal for participants that share cores.
    pub host_key: u64,
    pub host: String,
    pub is_launcher: bool,
}

/// A participant's PE numbers and node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub pes: Range<usize>,
    pub node: usize,
    /// Set for the node's leader, which is its first process.
    pub leader_info: Option<LeaderInfo>,
}

/// What a node's leader needs in order to create the job there.
#[derive(Debug, Serialize, Deserialize)]
pub struct LeaderInfo {
    pub node_map: NodeMap,
    /// The number of the node's other processes.
    pub followers: usize,
    /// The node's address on the network that the job was bootstrapped over.
    pub address: IpAddr,
    /// Together with the secret, it gives the token of the job's network messages.
    pub nonce: Nonce,
    /// The host name of the root.
    pub host: String,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The root's first message, with its [`VERSION`](crate::job::VERSION).
    Challenge(u32, Nonce),
    /// A participant's nonce, its proof of the secret, and its request.
    Hello(Nonce, Proof, Hello),
    /// The root's proof of the secret.
    Welcome(Proof),
    /// Why the participant cannot join, or the job cannot start.
    Refused(String),
    Assignment(Assignment),
    /// From a node agent, the addresses of its PEs. From the root, those of all PEs. Both are in PE
    /// order.
    NicAddresses(Vec<u64>),
    /// A node's join counts, its longest wait in nanoseconds, and the PE that is in that wait.
    Heartbeat(JoinCounts, (u64, usize)),
    /// All PEs have left the job this many times.
    Released(u32),
    /// The job has failed. The root relays this to every node.
    Failed(Failure),
    /// Asks a node for the snapshot that the deadlock detector needs.
    GetSnapshot,
    Snapshot(Snapshot),
    /// Asks a node for its part of a hang report.
    GetWaits,
    Waits(Vec<Group>),
}

impl Message {
    pub fn encode(&self, to: &mut Vec<u8>) {
        let body = postcard::to_allocvec(self).expect("any message can be encoded");
        to.extend((body.len() as u32).to_le_bytes().into_iter().chain(body));
    }

    /// Removes one message of up to `limit` bytes from the front of `bytes`, if it has arrived
    /// completely.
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
