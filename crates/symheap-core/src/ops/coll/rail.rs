//! The part of a stream collective that crosses the network, on one rail.
//!
//! A rail has one member of each node, all with the same rank on their node. Each exchanges its piece
//! with the others directly, by RMA between their [team buffers](crate::pe::TeamBuffers), so every NIC
//! of a node carries a share. [`stream::rails`](super::stream) queues the pieces.

use std::ops::Range;

use symheap_device::abi::Spread;

use super::schedule::{slice, staggered};
use super::{Collective, Pattern};
use crate::Result;
use crate::base::ReduceOp;
use crate::pe::{Pe, TeamBuffers};
use crate::team::Channel;
use crate::transport::{Local, Net, RemoteAddr};

/// Added to a team's tag, for the messages that say that a buffer is free, and that it is filled.
const FREE: u64 = 3 << 40;
const FILLED: u64 = 4 << 40;

/// The data for one node: its number, the source, and this PE's address of the destination there.
type Part = (usize, Range<usize>, usize);

struct Rail<'a> {
    pe: &'a Pe,
    net: &'a Net,
    channel: &'a Channel,
    call: &'a Collective,
}

/// Which piece of a call a request is.
#[derive(Clone, Copy, PartialEq)]
pub enum Piece {
    /// It follows a step of the team, so the peers' buffers are known to be free.
    First,
    Later,
    /// All of a small reduction. A block has each member's operand, so that those are combined in rank
    /// order and rounded once.
    Uncombined,
}

/// Runs one piece of `call` on this member's rail. The call's source and destination are slots of the
/// team's buffers. A block is what one node gives to one other, and a root is a node.
///
/// # Safety
/// The blocks of all nodes fit a slot, or a single one does in an all-reduce or a broadcast.
pub unsafe fn run(pe: &Pe, channel: &Channel, call: &Collective, piece: Piece) -> Result<()> {
    let (is_first, each) = (piece != Piece::Later, channel.local().size());
    let (net, nodes) = (pe.net.as_deref().expect("the team spans nodes"), channel.nodes());
    let (rail, node) = (Rail { pe, net, channel, call }, channel.rank / each);
    let (Collective { dst, src, .. }, bytes) = (*call, call.bytes());
    let (others, scratch) = (staggered(nodes, node).skip(1), TeamBuffers::scratch_beside(dst));
    let to_all = |part: &dyn Fn(usize) -> (Range<usize>, usize), are_free| {
        let parts = others.clone().map(|to| (to, part(to).0, part(to).1));
        // SAFETY: each part lies within a slot here, and within a slot or the scratch there.
        unsafe { rail.exchange(parts, others.clone(), are_free) }
    };
    let block = |k: usize| src + k * bytes..src + (k + 1) * bytes;
    // SAFETY: the sources and the result lie within the slots and the scratch, and do not overlap.
    let reduce = |op: &ReduceOp, own: Range<usize>, step: usize, to: usize| unsafe {
        let source = |k| if k == node { own.start } else { scratch + k * step };
        op.fold((nodes, 0), Spread::Own, own.len(), source, |_| to)
    };
    match &call.pattern {
        Pattern::Fcollect => to_all(&|_| (block(0), dst + node * bytes), is_first),
        Pattern::Alltoall => to_all(&|to| (block(to), dst + node * bytes), is_first),
        Pattern::Reduce(op) | Pattern::ReduceScatter(op) if piece == Piece::Uncombined => {
            let (len, scatters) = (each * bytes, matches!(call.pattern, Pattern::ReduceScatter(_)));
            let of = |to| if scatters { src + to * len } else { src };
            to_all(&|to| (of(to)..of(to) + len, scratch + node * len), true)?;
            let operand = |rank| match rank / each == node {
                true => of(node) + rank % each * bytes,
                false => scratch + rank * bytes,
            };
            // SAFETY: the operands lie within the input slot and the scratch, and the result in the output.
            unsafe { op.fold((nodes * each, 0), Spread::Own, bytes, operand, |_| dst) };
            Ok(())
        }
        Pattern::ReduceScatter(op) => {
            to_all(&|to| (block(to), scratch + node * bytes), is_first)?;
            reduce(op, block(node), bytes, dst);
            Ok(())
        }
        Pattern::Reduce(op) => {
            let of =
                |at: usize, k| at + slice(bytes, nodes, k).start..at + slice(bytes, nodes, k).end;
            let (step, own) = (slice(bytes, nodes, 0).len(), of(dst, node));
            to_all(&|to| (of(src, to), scratch + node * step), is_first)?;
            reduce(op, of(src, node), step, own.start);
            to_all(&|_| (own.clone(), own.start), true)
        }
        &Pattern::Broadcast { root, .. } => {
            // A binary tree, so that no node sends more than twice the data.
            let (place, at) = ((node + nodes - root) % nodes, |place| (place + root) % nodes);
            let (parent, from) =
                (place.checked_sub(1).map(|k| at(k / 2)), if place == 0 { src } else { dst });
            let children = [1, 2].map(|k| 2 * place + k).into_iter().filter(|&k| k < nodes);
            // SAFETY: the data lies within a slot on both sides.
            unsafe {
                rail.exchange([].into_iter(), parent.into_iter(), is_first)?;
                rail.exchange(
                    children.map(|k| (at(k), from..from + bytes, dst)),
                    None.into_iter(),
                    is_first,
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

    fn tell(&self, news: u64, node: usize) {
        self.net.send_tagged((self.pe.me, news | self.channel.tag()), self.peer(node), &[]);
    }

    fn hear(&self, news: u64, node: usize) -> Result<()> {
        let (own, peer) = ((self.pe.me, news | self.channel.tag()), self.peer(node));
        let missing = || [peer].into_iter().collect();
        let describe =
            || Ok(self.channel.wait_for(self.call.call(), missing(), " on another node"));
        self.pe.job.wait(own.0, || Ok(self.net.take_tagged(own, peer).map(drop)), describe)
    }

    /// Writes `parts`, and waits for those of the `senders`. Each waits for word that its destination
    /// is free, unless all `are_free`.
    ///
    /// # Safety
    /// Each part's source is within this team's buffers, and so is its destination.
    unsafe fn exchange(
        &self,
        parts: impl Iterator<Item = Part> + Clone,
        mut senders: impl Iterator<Item = usize> + Clone,
        are_free: bool,
    ) -> Result<()> {
        let (&Self { pe, net, .. }, mut pending) = (self, 0);
        let named = |owner, at| RemoteAddr::new(owner, false, at - pe.own_segment());
        senders.clone().filter(|_| !are_free).for_each(|node| self.tell(FREE, node));
        for (node, source, to) in parts.clone() {
            if !are_free {
                self.hear(FREE, node)?;
            }
            let in_heap = Some(named(pe.me, source.start));
            let local = Local { in_heap, ..Local::plain(source.start, source.len()) };
            // SAFETY: a team's buffers stay mapped, and the transfer is waited for below.
            pending = pending
                .max(unsafe { net.transfer(pe.me, true, named(self.peer(node), to), local) }?);
        }
        net.await_tickets(pe.me, pending)?;
        parts.for_each(|(node, ..)| self.tell(FILLED, node));
        senders.try_for_each(|node| self.hear(FILLED, node))
    }
}
