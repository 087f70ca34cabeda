//! The table that picks the algorithm of a stream collective within a node.
//!
//! The choice depends only on what all members agree on. Whether the buffers are symmetric may
//! differ between them, so the kernels choose between direct access and staging themselves.

use symheap_device::abi::{Bulk, Channels, PAYLOAD, Packets};

use super::plan::{Plan, Shape};
use crate::base::settings::StreamAlgorithm::{self, Direct, OneShot, Staged, TwoShot};
use crate::ops::{Collective, Pattern};
use crate::team::Topology;

/// The packets that a block sends before another block is added.
const PACKETS_PER_BLOCK: usize = 256;
/// The same for the bytes that a block copies.
const BYTES_PER_BLOCK: usize = 16 << 10;
/// The most bytes that go over a link as packets. Their flags double the traffic, which beyond this
/// takes longer on an NVLink than the fences that they save.
const MAX_PACKET_BYTES: usize = 1 << 20;
/// The same in a staged team, whose polling loads cross the bus and compete with the data.
const MAX_STAGED_PACKET_BYTES: usize = 16 << 10;

/// What the choice depends on besides the call.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    /// The number of members, and the caller's rank.
    pub team: (usize, usize),
    pub topology: Topology,
    pub channels: &'a Channels,
    /// The algorithm that the user has asked for.
    pub wanted: Option<StreamAlgorithm>,
}

/// An algorithm with its plan, and how that is divided among blocks.
pub struct Choice {
    pub algorithm: StreamAlgorithm,
    pub plan: Plan,
    pub blocks: usize,
    /// The bytes of each part that a block handles.
    pub span: usize,
}

/// Picks the algorithm. The first row that matches and fits the team's channels wins.
pub fn select(call: &Collective, steps: [Option<usize>; 2], situation: Situation) -> Choice {
    use Pattern::*;
    let Situation { team: (members, _), topology, wanted, .. } = situation;
    let whole = Plan::of(call, situation.team).spaced(steps);
    // Packets count the offsets in a buffer with 31 bits.
    let is_regular = !matches!(call.pattern, Collect { .. })
        && whole.gaps == [0; 2]
        && whole.dst_step.max(whole.src_step).saturating_mul(members) < 1 << 31;
    // Slicing divides the bytes over a link by up to half the team's size, and adds a hop.
    let sliced = match call.pattern {
        Reduce(_) | Inscan(_) | Exscan(_) if members > 1 => Some(whole.sliced(None)),
        Broadcast { root, .. } | ReduceTo { root, .. } if members > 2 => {
            Some(whole.sliced(Some(root)))
        }
        _ => None,
    };
    let two_shot = sliced.filter(|plan| !plan.reduction.is_scan());
    // A hop takes about as long as sending this many bytes as packets.
    let hop = if topology.is_shared { 64 << 10 } else { 128 << 10 };
    let slicing_pays = sliced.is_some() && members > 2 && whole.bytes.saturating_mul(members) > hop;
    let rows = [
        (OneShot, Some(whole).filter(|_| wanted.map_or(!slicing_pays, |wanted| wanted == OneShot))),
        (TwoShot, two_shot.filter(|_| wanted.is_none_or(|wanted| wanted == TwoShot))),
    ];
    let in_packets =
        |(algorithm, plan)| in_packets(algorithm, Option::filter(plan, |_| is_regular)?, situation);
    rows.into_iter().find_map(in_packets).unwrap_or_else(|| {
        let algorithm =
            if wanted == Some(Staged) || whole.gaps != [0; 2] { Staged } else { Direct };
        // A hop through host memory takes long, and here slicing would spare the bus no bytes.
        let stays_whole = topology.is_staged
            && match call.pattern {
                Broadcast { .. } => true,
                Reduce(_) => members == 2,
                _ => false,
            };
        let plan = sliced.filter(|_| !stays_whole).unwrap_or(whole);
        let blocks = match call.pattern {
            // The members of a collect do not know each other's sizes.
            Collect { .. } => topology.blocks,
            _ => (plan.bytes * members).div_ceil(BYTES_PER_BLOCK).clamp(1, topology.blocks),
        };
        Choice { algorithm, plan, blocks, span: Bulk::span(plan.bytes, blocks as u32) }
    })
}

/// Divides a plan's packets among blocks, if the channels have room for them.
fn in_packets(algorithm: StreamAlgorithm, plan: Plan, situation: Situation) -> Option<Choice> {
    let slots = plan.senders.count + if plan.shape == Shape::Relay { plan.owners.count } else { 0 };
    let (longest, most) =
        (Packets::longest_span(situation.channels, slots), situation.topology.blocks);
    let packets = plan.bytes.div_ceil(PAYLOAD).saturating_mul(plan.members as usize);
    let blocks =
        packets.div_ceil(PACKETS_PER_BLOCK).max(plan.bytes.div_ceil(longest.max(1))).clamp(1, most);
    let span = plan.bytes.div_ceil(blocks).next_multiple_of(16);
    let Topology { is_shared, is_staged, .. } = situation.topology;
    let most_bytes = if is_staged { MAX_STAGED_PACKET_BYTES } else { MAX_PACKET_BYTES };
    let pays = is_shared || packets.saturating_mul(PAYLOAD) <= most_bytes;
    (span <= longest && pays).then(|| Choice {
        algorithm,
        plan,
        blocks: plan.bytes.div_ceil(span.max(1)).max(1),
        span,
    })
}
