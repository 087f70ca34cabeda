//! Bruck's all-gather among the node leaders, in ceil(log2 nodes) rounds for each piece.
//!
//! Every member gets all sources. A broadcast is an all-gather to which only the root contributes. In a
//! scan or a small reduction each member then combines the sources itself, in rank order. In a small
//! all-to-all it picks its blocks.

use symheap_device::abi::{Call, Spread};

use super::hierarchy::{Hierarchy, check_size, piece};
use super::host::HostCall;
use super::{Collective, Pattern};
use crate::Result;
use crate::base::{host_copy, host_zero};
use crate::team::bruck;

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
            path.copy(node.own.at, src + offset, len(rank))?;
            let parts = all_gather(&mut node, members, len)?;
            if writes_nothing {
                continue;
            }
            if let Some((op, _)) = pattern.reduction() {
                // A reduce-scatter comes here only if its whole source is one piece.
                let (own, len) = (node.own.at, len(0).min(bytes));
                match call.operands(members, rank) {
                    (0, _) => host_zero(own, len),
                    (count, skip) => {
                        op.fold((count, 0), Spread::Own, len, |k| parts[k] + skip, |_| own)
                    }
                }
                path.copy(dst + offset, own, len).and(path.finish())?;
            } else if let Pattern::Alltoall = pattern {
                let own = |k: usize| parts[k] + rank * bytes;
                (0..members).try_for_each(|k| path.copy(dst + k * bytes, own(k), bytes))?;
            } else {
                let copy = |to, k: usize| path.copy(to, parts[k], len(k)).map(|()| to + shares[k]);
                (0..members).try_fold(dst + offset, copy)?;
            }
        }
    }
    node.sync()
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
    // The parts lie in the order in which the leader receives them, each aligned for any element.
    let (inter_node, mut ends, mut parts) = (node.inter_node, vec![0], vec![0; members]);
    for (position, rank) in inter_node.rotated_ranks().enumerate() {
        parts[rank] = node.result() + ends[position];
        ends.push(ends[position] + len(rank).next_multiple_of(16));
    }
    node.on_leader(|node| {
        let mut known = vec![0u8; ends[node.inputs.len()]];
        for (&input, bounds) in node.inputs.iter().zip(ends.windows(2)) {
            let part = &mut known[bounds[0]..bounds[1]];
            // SAFETY: the member's bounce buffer is mapped, and is longer than its part.
            unsafe { host_copy(part.as_mut_ptr() as usize, input, part.len()) };
        }
        for round in bruck::all_gather(inter_node.node, inter_node.nodes()) {
            let sent = &known[..ends[inter_node.members_on(round.send.end)]];
            known.extend(inter_node.send_receive(node.call, &round, sent)?);
        }
        check_size(known.len(), ends[members])?;
        // SAFETY: `known` has the length of all parts, which fit the result's half of the bounce buffer.
        unsafe { host_copy(node.result(), known.as_ptr() as usize, known.len()) };
        Ok(())
    })?;
    Ok(parts)
}
