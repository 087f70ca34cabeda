//! The two-level scheme of the algorithms in which only node leaders use the network.
//!
//! Piece by piece, each member copies its input to its bounce buffer in shared memory. The leader takes
//! those, runs the algorithm with the other leaders, and leaves the result in its own bounce buffer for
//! the members to copy. So only a member itself touches its buffers, whichever space they are in.

use symheap_device::abi::Call;

use super::host::HostCall;
use crate::ops::CopyPath;
use crate::pe::bounce::{self, BounceBuffer};
use crate::team::{Exchange, InterNodeExchange};
use crate::{Result, ensure};

/// The first half of a bounce buffer is for its member's input, and the second for a leader's result.
const HALF: usize = bounce::BYTES / 2;

/// Returns the largest aligned size of which `parts` fit half a bounce buffer.
pub fn piece(parts: usize) -> usize {
    HALF / parts / 16 * 16
}

/// Checks the number of bytes that a leader has received.
pub fn check_size(received: usize, expected: usize) -> Result<()> {
    ensure!(received == expected, System, "the nodes disagree on a collective's size");
    Ok(())
}

/// One member's state during such a collective.
pub struct Hierarchy<'a> {
    pub path: &'a CopyPath<'a>,
    pub inter_node: &'a InterNodeExchange,
    local: Exchange<'a>,
    pub call: Call,
    pub own: BounceBuffer<'a>,
    /// The bounce buffers of this node's members, the leader's first.
    pub inputs: Vec<usize>,
}

impl<'a> Hierarchy<'a> {
    /// Takes a bounce buffer, and maps those of the node's other members, who all call this.
    pub fn open(host: &'a HostCall) -> Result<Self> {
        let HostCall { pe, channel, path, signature, .. } = host;
        let inter_node = channel.inter_node.as_ref().expect("the members are on several nodes");
        let (own, mut local, call) =
            (pe.take_bounce_buffer()?, inter_node.local.enter(), signature.call);
        let offsets = local.all_gather(call, &[(own.at - pe.own_segment()) as u64])?;
        let members = inter_node.local.members.pes().iter().zip(offsets);
        let inputs =
            members.map(|(&member, offset)| pe.bounce_buffer_of(member, offset[0] as usize));
        Ok(Self { path, inter_node, local, call, own, inputs: inputs.collect::<Result<_>>()? })
    }

    /// The address at which the leader leaves its result.
    pub fn result(&self) -> usize {
        self.inputs[0] + HALF
    }

    /// Waits for the copies of all members on this node, and then for the leader to run `work`.
    pub fn on_leader(&mut self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.sync()?;
        if self.inter_node.is_leader() {
            work(self)?;
        }
        self.local.barrier(self.call)
    }

    /// Waits for the copies of all members on this node. A collective ends with this, so that the leader
    /// keeps its bounce buffer until all have read the result.
    pub fn sync(&mut self) -> Result<()> {
        self.path.finish()?;
        self.local.barrier(self.call)
    }
}
