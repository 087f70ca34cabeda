//! A small stream collective between nodes, whose data leaves with no round before it.
//!
//! Each member's source is in its team's input slot. The node leaders all-gather those, or pass a
//! broadcast down a tree, and each member then takes its result from its leader's scratch. The root of
//! a broadcast waits for no other node.

use super::bruck::{Gathered, deliver};
use super::hierarchy::check_size;
use super::schedule::binary_tree;
use super::select::MAX_GATHERED;
use super::stream_proxy::total_bytes;
use super::{Collective, Pattern};
use crate::Result;
use crate::base::host_copy;
use crate::ops::CopyPath;
use crate::pe::{Pe, TeamBuffers};
use crate::team::bruck::Round;
use crate::team::{Channel, Tag};

/// Whether this is the algorithm of a call on the slots.
pub fn suits(call: &Collective, members: usize) -> bool {
    !matches!(call.pattern, Pattern::Gather { .. } | Pattern::Scatter { .. })
        && total_bytes(call, members) <= MAX_GATHERED
}

/// # Safety
/// The algorithm [`suits`] the call, whose source and destination are the team's first slots.
pub unsafe fn run(pe: &Pe, channel: &Channel, call: &Collective) -> Result<()> {
    let nodes = channel.inter_node.as_ref().expect("the team spans nodes");
    let (signature, members, local) = (call.signature(0), channel.members.size(), channel.local());
    let (tag, len) = (channel.tag_for(Tag::Data, signature), call.extents(members)[1]);
    let input_of = |member| pe.team_buffers_of(member, call.src);
    let result = TeamBuffers::scratch_beside(input_of(local.pes()[0])?);
    let root = if let Pattern::Broadcast { root, .. } = call.pattern { Some(root) } else { None };
    let share = |rank| if root.is_none_or(|root| root == rank) { len } else { 0 };
    let gathered =
        Gathered::new(nodes, members, |rank| if root.is_some() { 0 } else { share(rank) });
    let receive = |from| nodes.receive(signature.call, tag, nodes.leader(from));

    let mut exchange = nodes.local.enter();
    exchange.barrier(signature)?;
    pe.begin_comparison(channel, signature)?;
    // SAFETY: the parts fit the slots and the scratch. Between the two steps only the leader accesses
    // the inputs and the result, and it writes those again only after the next call's first step.
    unsafe {
        match root.filter(|_| nodes.is_leader()) {
            Some(root) => {
                let (parent, children) =
                    binary_tree(nodes.nodes(), nodes.node_of(root), nodes.node);
                match parent.map(receive).transpose()? {
                    Some(data) => {
                        check_size(data.len(), len)?;
                        host_copy(result, data.as_ptr() as usize, len);
                    }
                    None => host_copy(result, input_of(channel.members.pes()[root])?, len),
                }
                let data = std::slice::from_raw_parts(result as *const u8, len);
                children.for_each(|child| nodes.send(tag, nodes.leader(child), data));
            }
            None if nodes.is_leader() => {
                let inputs =
                    local.pes().iter().map(|&it| input_of(it)).collect::<Result<Vec<_>>>()?;
                gathered.fill(nodes, (&inputs, result), |round: &Round, sent| {
                    nodes.send(tag, nodes.leader(round.to), sent);
                    receive(round.from)
                })?;
            }
            None => {}
        }
        exchange.barrier(signature.call)?;
        if !call.pattern.has_buffers(channel.rank)[0] {
            return Ok(());
        }
        let part = |rank| (result + gathered.offsets[rank], share(rank), share(rank));
        deliver(&CopyPath::Cpu, call, (members, channel.rank), [call.dst; 2], part)
    }
}
