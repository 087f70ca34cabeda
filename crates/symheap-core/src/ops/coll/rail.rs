//! The part of a stream collective that crosses the network, on one rail.
//!
//! A rail has one member of each node, all with the same rank on their node. Each exchanges its piece
//! with the others directly, between their [team buffers](crate::pe::TeamBuffers), so every NIC of a node
//! carries a share. [`stream::rails`](super::stream) queues the pieces.

use std::ops::Range;

use symheap_device::abi::Spread;

use super::hierarchy::check_size;
use super::schedule::{binary_tree, slice, staggered};
use super::{Collective, Pattern};
use crate::Result;
use crate::base::{ReduceOp, Signature, host_copy};
use crate::pe::{Pe, TeamBuffers};
use crate::team::{Channel, InterNodeExchange, Tag};
use crate::transport::{Local, Net, RemoteAddr};

/// A part of up to this size travels in a message, and so need not wait until its destination is free.
const MAX_EAGER: usize = 32 << 10;

/// The data for one node: its number, the source, and this PE's address of the destination there.
type Outgoing = (usize, Range<usize>, usize);
/// The data from one node: its number, and the destination.
type Incoming = (usize, Range<usize>);

struct Rail<'a> {
    pe: &'a Pe,
    net: &'a Net,
    channel: &'a Channel,
    nodes: &'a InterNodeExchange,
    /// That of the whole collective.
    signature: Signature,
}

/// What a request's piece of a call is.
#[derive(Clone, Copy, PartialEq)]
pub enum Piece {
    Combined,
    /// All of a small reduction. A block has each member's operand, so that those are combined in rank
    /// order and rounded once.
    Uncombined,
}

/// Runs one piece of the collective with this `signature` on this member's rail. The call's source and destination are slots of the
/// team's buffers. A block is what one node gives to one other, and a root is a node.
///
/// # Safety
/// The blocks of all nodes fit a slot, or a single one does in an all-reduce or a broadcast.
pub unsafe fn run(
    pe: &Pe,
    channel: &Channel,
    signature: Signature,
    (call, piece): (&Collective, Piece),
) -> Result<()> {
    let (net, nodes) =
        pe.net.as_deref().zip(channel.inter_node.as_deref()).expect("the team spans nodes");
    let (rail, each) = (Rail { pe, net, channel, nodes, signature }, channel.local().size());
    let (Collective { dst, src, .. }, bytes) = (*call, call.bytes());
    let (nodes, node) = (nodes.nodes(), channel.rank / each);
    let (others, scratch) = (staggered(nodes, node).skip(1), TeamBuffers::scratch_beside(dst));
    // `part` gives the source and the destination of what one node sends to another.
    let to_all = |part: &dyn Fn(usize, usize) -> (Range<usize>, usize), are_free| {
        let outgoing = others.clone().map(|to| (to, part(node, to).0, part(node, to).1));
        let place = |(source, at): (Range<usize>, usize)| at..at + source.len();
        let incoming = others.clone().map(|from| (from, place(part(from, node))));
        // SAFETY: each part lies within a slot here, and within a slot or the scratch there.
        unsafe { rail.exchange(outgoing, incoming, are_free) }
    };
    let block = |k: usize| src + k * bytes..src + (k + 1) * bytes;
    // SAFETY: the sources and the result lie within the slots and the scratch, and do not overlap.
    let reduce = |op: &ReduceOp, own: Range<usize>, step: usize, to: usize| unsafe {
        let source = |k| if k == node { own.start } else { scratch + k * step };
        op.fold((nodes, 0), Spread::Own, own.len(), source, |_| to)
    };
    match &call.pattern {
        Pattern::Fcollect => to_all(&|from, _| (block(0), dst + from * bytes), false),
        Pattern::Alltoall => to_all(&|from, to| (block(to), dst + from * bytes), false),
        Pattern::Reduce(op) | Pattern::ReduceScatter(op) if piece == Piece::Uncombined => {
            let (len, scatters) = (each * bytes, matches!(call.pattern, Pattern::ReduceScatter(_)));
            let of = |to| if scatters { src + to * len } else { src };
            to_all(&|from, to| (of(to)..of(to) + len, scratch + from * len), false)?;
            let operand = |rank| match rank / each == node {
                true => of(node) + rank % each * bytes,
                false => scratch + rank * bytes,
            };
            // SAFETY: the operands lie within the input slot and the scratch, and the result in the output.
            unsafe { op.fold((nodes * each, 0), Spread::Own, bytes, operand, |_| dst) };
            Ok(())
        }
        Pattern::ReduceScatter(op) => {
            to_all(&|from, to| (block(to), scratch + from * bytes), false)?;
            reduce(op, block(node), bytes, dst);
            Ok(())
        }
        Pattern::Reduce(op) => {
            let of =
                |at: usize, k| at + slice(bytes, nodes, k).start..at + slice(bytes, nodes, k).end;
            let (step, own) = (slice(bytes, nodes, 0).len(), of(dst, node));
            to_all(&|from, to| (of(src, to), scratch + from * step), false)?;
            reduce(op, of(src, node), step, own.start);
            // A node that has sent its part is in this piece, so its output is free.
            to_all(&|from, _| (of(dst, from), of(dst, from).start), true)
        }
        &Pattern::Broadcast { root, .. } => {
            let (parent, children) = binary_tree(nodes, root, node);
            let from = if node == root { src } else { dst };
            // SAFETY: the data lies within a slot on both sides.
            unsafe {
                let incoming = parent.map(|parent| (parent, dst..dst + bytes));
                rail.exchange(None.into_iter(), incoming.into_iter(), false)?;
                rail.exchange(
                    children.map(|to| (to, from..from + bytes, dst)),
                    None.into_iter(),
                    false,
                )
            }
        }
        _ => Err(super::damaged()),
    }
}

impl Rail<'_> {
    /// The PE that this rail has on `node`.
    fn peer(&self, node: usize) -> usize {
        let (channel, each) = (self.channel, self.channel.local().size());
        channel.members.pes()[node * each + channel.rank % each]
    }

    fn send(&self, kind: Tag, node: usize, data: &[u8]) {
        self.nodes.send(self.channel.tag_for(kind, self.signature), self.peer(node), data);
    }

    fn receive(&self, kind: Tag, node: usize) -> Result<Vec<u8>> {
        let tag = self.channel.tag_for(kind, self.signature);
        self.nodes.receive(self.signature.call, tag, self.peer(node))
    }

    /// Sends the `outgoing` parts, and waits for the `incoming` ones. A long part is an RMA write that an
    /// empty message follows. It waits for word that its destination is free, unless all `are_free`.
    ///
    /// # Safety
    /// Each part's source is within this team's buffers, and so is its destination.
    unsafe fn exchange(
        &self,
        outgoing: impl Iterator<Item = Outgoing> + Clone,
        incoming: impl Iterator<Item = Incoming> + Clone,
        are_free: bool,
    ) -> Result<()> {
        let (&Self { pe, net, .. }, mut pending) = (self, 0);
        let is_long = |part: &Range<usize>| part.len() > MAX_EAGER;
        for (node, _) in incoming.clone().filter(|(_, place)| is_long(place) && !are_free) {
            self.send(Tag::Free, node, &[]);
        }
        for (node, source, to) in outgoing.clone() {
            let (at, bytes) = (source.start, source.len());
            if !is_long(&source) {
                // SAFETY: the source is in a slot, which nothing writes during its request.
                self.send(Tag::Data, node, unsafe { std::slice::from_raw_parts(at as _, bytes) });
                continue;
            }
            if !are_free {
                self.receive(Tag::Free, node)?;
            }
            let remote = RemoteAddr::new(self.peer(node), false, to - pe.own_segment());
            let local = Local { at, bytes, in_heap: pe.host_name(at) };
            // SAFETY: a team's buffers stay mapped, and the transfer is waited for below.
            pending = pending.max(unsafe { net.transfer(pe.me, true, remote, local) }?);
        }
        net.order_after(pe.me, pending)?;
        outgoing.filter(|it| is_long(&it.1)).for_each(|(node, ..)| self.send(Tag::Data, node, &[]));
        for (node, place) in incoming {
            let data = self.receive(Tag::Data, node)?;
            check_size(data.len(), if is_long(&place) { 0 } else { place.len() })?;
            // SAFETY: the destination is in this team's buffers, and has the data's length.
            unsafe { host_copy(place.start, data.as_ptr() as usize, data.len()) };
        }
        net.await_tickets(pe.me, pending)
    }
}
