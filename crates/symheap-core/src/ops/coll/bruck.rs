//! Bruck's all-gather among the node leaders, in ceil(log2 nodes) rounds for each piece.
//!
//! Every member gets all sources. A broadcast is an all-gather to which only the root contributes. In a
//! scan or a small reduction each member then combines the sources itself, in rank order. In a small
//! all-to-all it picks its blocks.

use symheap_device::abi::{Call, Rows, Spread};

use super::hierarchy::{Hierarchy, check_size, piece};
use super::host::HostCall;
use super::{Collective, Pattern};
use crate::Result;
use crate::base::{host_copy, host_zero};
use crate::ops::CopyPath;
use crate::team::InterNodeExchange;
use crate::team::bruck::{self, Round};

/// # Safety
/// `call` is checked, and is no gather, scatter or large or strided all-to-all. Its buffers are mapped, but need not be symmetric.
pub unsafe fn run(host: &mut HostCall, call: &Collective) -> Result<()> {
    let ((members, rank), Collective { dst, src, pattern, .. }) = (host.team(), *call);
    let bytes = call.bytes();
    host.sync_with_share(if let Pattern::Collect { .. } = pattern { bytes } else { 0 })?;
    let shares = match pattern {
        Pattern::Broadcast { root, .. } => {
            (0..members).map(|rank| if rank == root { bytes } else { 0 }).collect()
        }
        Pattern::Collect { room } => {
            let shares = host.shares([dst, src], room, Some(piece(members)));
            host.exchange.agree(Call::Collect, shares)?
        }
        _ => vec![call.extents(members)[1]; members],
    };
    let writes_nothing = !pattern.has_buffers(rank)[0]
        || matches!(
            pattern,
            Pattern::Broadcast { root, to_root } if root == rank && (!to_root || dst == src)
        );
    let mut node = Hierarchy::open(host)?;
    let (piece, path) =
        (piece(shares.iter().filter(|&&share| share > 0).count().max(1)), node.path);
    for offset in (0..shares.iter().copied().max().unwrap_or(0)).step_by(piece) {
        let len = |rank: usize| shares[rank].saturating_sub(offset).min(piece);
        // SAFETY: a piece is within its member's share, and the shares are within the call's extents.
        // All members' pieces together fit half a bounce buffer. Ours is free again once the leader has
        // taken it, and the copy out of it is complete before the next piece goes in.
        unsafe {
            path.copy_to_host(Rows::contiguous(node.own.at, src + offset, len(rank)))?;
            let parts = all_gather(&mut node, members, len)?;
            if writes_nothing {
                continue;
            }
            let part = |k| (parts[k], len(k), shares[k]);
            deliver(path, call, (members, rank), [dst + offset, node.own.at], part)?;
        }
    }
    node.sync()
}

/// Writes this member's result for one piece to `dst`. `part` gives the address and the length of each
/// member's piece, and the length of its whole source. A reduction is made in `scratch`, which may be `dst`.
///
/// # Safety
/// The parts and `scratch` are host memory, and `path` reaches the result's place at `dst`.
pub unsafe fn deliver(
    path: &CopyPath,
    call: &Collective,
    (members, rank): (usize, usize),
    [dst, scratch]: [usize; 2],
    part: impl Fn(usize) -> (usize, usize, usize),
) -> Result<()> {
    let bytes = call.bytes();
    // SAFETY: each copy is within a part and the destination, as this function requires.
    unsafe {
        let copy = |dst, src, bytes| path.copy_from_host(Rows::contiguous(dst, src, bytes));
        if let Some((op, _)) = call.pattern.reduction() {
            // A reduce-scatter comes here only if its whole source is one piece.
            let len = part(0).1.min(bytes);
            match call.operands(members, rank) {
                (0, _) => host_zero(scratch, len),
                (count, skip) => {
                    op.fold((count, 0), Spread::Own, len, |k| part(k).0 + skip, |_| scratch)
                }
            }
            copy(dst, scratch, len).and(path.finish())
        } else if let Pattern::Alltoall = call.pattern {
            (0..members).try_for_each(|k| copy(dst + k * bytes, part(k).0 + rank * bytes, bytes))
        } else {
            let append = |to, (at, len, share)| copy(to, at, len).map(|()| to + share);
            (0..members).map(part).try_fold(dst, append).map(drop)
        }
    }
}

/// Where an all-gather leaves the members' parts: in the order in which a leader receives them, each
/// aligned for any element.
pub struct Gathered {
    /// The offset of each part, by rank.
    pub offsets: Vec<usize>,
    /// The bounds of the parts in that order.
    ends: Vec<usize>,
}

impl Gathered {
    pub fn new(nodes: &InterNodeExchange, members: usize, len: impl Fn(usize) -> usize) -> Self {
        let (mut ends, mut offsets) = (vec![0], vec![0; members]);
        for (position, rank) in nodes.rotated_ranks().enumerate() {
            offsets[rank] = ends[position];
            ends.push(ends[position] + len(rank).next_multiple_of(16));
        }
        Self { offsets, ends }
    }

    /// For a leader: gathers the parts at `result`, given the `inputs` of this node's members.
    /// `send_receive` makes one round.
    ///
    /// # Safety
    /// Each input has its part and the padding after it, and `result` has room for all. No other thread
    /// accesses them meanwhile.
    pub unsafe fn fill(
        &self,
        nodes: &InterNodeExchange,
        (inputs, result): (&[usize], usize),
        send_receive: impl Fn(&Round, &[u8]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let end = |count| self.ends[nodes.members_on(count)];
        // SAFETY: all copies are within the inputs and the result, which are ours.
        unsafe {
            for (&input, bounds) in inputs.iter().zip(self.ends.windows(2)) {
                host_copy(result + bounds[0], input, bounds[1] - bounds[0]);
            }
            for round in bruck::all_gather(nodes.node, nodes.nodes()) {
                let sent = std::slice::from_raw_parts(result as *const u8, end(round.send.end));
                let (received, start) = (send_receive(&round, sent)?, end(round.receive.start));
                check_size(received.len(), end(round.receive.end) - start)?;
                host_copy(result + start, received.as_ptr() as usize, received.len());
            }
        }
        Ok(())
    }
}

/// Gathers the `len(rank)` bytes in each member's bounce buffer, and returns their addresses by rank.
///
/// # Safety
/// Those lengths, each rounded up to 16 bytes, together fit half a bounce buffer.
unsafe fn all_gather(
    node: &mut Hierarchy,
    members: usize,
    len: impl Fn(usize) -> usize,
) -> Result<Vec<usize>> {
    let (nodes, result) = (node.inter_node, node.result());
    let gathered = Gathered::new(nodes, members, len);
    // SAFETY: the bounce buffers are mapped and long enough, and the members wait for the leader.
    node.on_leader(|node| unsafe {
        gathered.fill(nodes, (&node.inputs, result), |round, sent| {
            nodes.send_receive(node.call, round, sent)
        })
    })?;
    Ok(gathered.offsets.iter().map(|offset| result + offset).collect())
}
