//! Queueing a collective of a multi-node team by rails.
//!
//! The GPUs of a node first give each member the piece for its [rail](crate::ops::coll::rail), in its
//! pinned buffer. The proxies exchange those, and the GPUs then spread the results within each node.
//! The GPUs work on the pieces before and after the one that is on the network.

use symheap_device::abi::{Awaits, Rows, Work};

use super::StreamCall;
use crate::Result;
use crate::ops::coll::rail::Piece;
use crate::ops::coll::select::MAX_GATHERED;
use crate::ops::coll::stream_proxy::{Mode, total_bytes};
use crate::ops::{Collective, Pattern};
use crate::pe::{DeviceState, TeamBuffers};

/// A rail's members all talk to each other. On more nodes, their messages would be too short.
const MAX_NODES: usize = 64;
/// A call with at most this many bytes for each node is faster in the log2 rounds of the node leaders.
const MAX_BY_LEADERS: usize = 16 << 10;
/// A call is cut into this many pieces, unless they would be shorter than the next constant or too
/// long for a slot.
const PIECES: usize = 4;
const SHORTEST_PIECE: usize = 1 << 20;
/// The emulator's are short, so that its tests have several.
const SHORTEST_EMULATED: usize = 32 << 10;
/// The number of the request that opens the call. The pieces take turns at 0 and 1.
const OPENING: u32 = 2;

/// One member's view of a call by rails.
pub struct Rails<'a> {
    stream: &'a StreamCall<'a>,
    call: &'a Collective,
    /// The number of nodes, and of the members on each.
    nodes: usize,
    each: usize,
    /// This member's node.
    node: usize,
    /// The bytes of each block that go by rails, and the most in one piece.
    pub bytes: usize,
    piece: usize,
    /// Whether it is a reduction whose operands cross the network [uncombined](Piece::Uncombined).
    is_uncombined: bool,
}

impl<'a> Rails<'a> {
    /// Returns `None` unless the call is best made by rails. That needs as many members on each node,
    /// with consecutive ranks.
    pub fn new(
        stream: &'a StreamCall<'a>,
        gpu: &DeviceState,
        call: &'a Collective,
    ) -> Option<Self> {
        let channel = &stream.team.channel;
        let (nodes, each) = (channel.nodes(), channel.local().size());
        channel.inter_node.as_ref().filter(|it| it.is_regular() && nodes <= MAX_NODES)?;
        let total = total_bytes(call, nodes * each);
        if total <= MAX_GATHERED.min(nodes * MAX_BY_LEADERS) {
            return None;
        }
        // A piece of a block is this many times as long as a slot's data, as a fraction.
        let ([more, fewer], unit) = match call.pattern {
            Pattern::Reduce(_) | Pattern::Broadcast { .. } => ([each, 1], 16 * each),
            Pattern::ReduceScatter(_) | Pattern::Fcollect => ([1, nodes], 1),
            Pattern::Alltoall => ([1, nodes * each], 1),
            _ => return None,
        };
        let bytes = call.bytes() / unit * unit;
        let is_emulated = gpu.backend.info().is_emulated();
        let shortest = if is_emulated { SHORTEST_EMULATED } else { SHORTEST_PIECE };
        let in_slot = (bytes / more * fewer / PIECES).clamp(shortest, TeamBuffers::SLOT);
        let is_uncombined = call.pattern.reduction().is_some() && total <= MAX_GATHERED;
        let piece = if is_uncombined { bytes } else { in_slot / fewer / 16 * 16 * more };
        let node = channel.rank / each;
        let rails = Self { stream, call, nodes, each, node, bytes, piece, is_uncombined };
        (bytes > 0 && piece > 0).then_some(rails)
    }

    /// # Safety
    /// The call is checked, and its buffers stay mapped until the stream has run it.
    pub unsafe fn queue(&self, gpu: &DeviceState, buffers: TeamBuffers) -> Result<()> {
        let (&Self { stream, call, .. }, count) = (self, self.bytes.div_ceil(self.piece));
        let part = |k: usize| {
            let offset = k * self.piece;
            (offset, self.piece.min(self.bytes - offset), buffers.slots(k % 2))
        };
        let kind = if self.is_uncombined { Piece::Uncombined } else { Piece::Combined };
        let header = |number| stream.request(Awaits::Nothing, number);
        // SAFETY: each piece lies within the call's buffers and fits a slot. A slot is filled again only
        // after the stream has waited for its request, and has spread its result.
        unsafe {
            let run = |work| gpu.run(stream.queue, work);
            // The proxies compare the members' arguments while the GPUs are at the first piece.
            run(Work::ProxyRequest(header(OPENING), Mode::Opening.encode(call)))?;
            for k in 0..=count {
                if k < count {
                    let (offset, len, slots) = part(k);
                    let on_rail = self.gather(gpu, offset, len, slots)?;
                    let mode = Mode::OnRail(kind);
                    // A single piece has nothing to overlap with, and saves a launch by blocking.
                    if count == 1 {
                        let header = stream.request(Awaits::Target, 0);
                        run(Work::ProxyRequest(header, mode.encode(&on_rail)))?;
                        return self.spread(gpu, offset, len, slots);
                    }
                    run(Work::ProxyRequest(header(k as u32 % 2), mode.encode(&on_rail)))?;
                }
                if let Some(k) = k.checked_sub(1) {
                    let (offset, len, slots) = part(k);
                    run(Work::AwaitRequest(header(k as u32 % 2)))?;
                    self.spread(gpu, offset, len, slots)?;
                }
            }
        }
        Ok(())
    }

    /// A collective of this node's members with blocks of `bytes`. A side that is a slot has no step.
    /// The other is the call's own buffer, whose blocks are that step apart.
    ///
    /// # Safety
    /// The blocks lie within those buffers.
    unsafe fn on_node(
        &self,
        pattern: Pattern,
        [dst, src]: [(usize, Option<usize>); 2],
        bytes: usize,
    ) -> Result<()> {
        let (call, steps) = (self.call, [dst.1, src.1]);
        let part = Collective {
            is_symmetric: [0, 1].map(|i| call.is_symmetric[i] && steps[i].is_some()),
            ..Collective::new(pattern, [dst.0, src.0], bytes / call.size, call.size)
        };
        // SAFETY: the blocks are within mapped buffers, as this function requires.
        unsafe { self.stream.spaced_collective(&part, steps, false) }
    }

    /// The offset in a buffer with a block for each member of the first one of `node`.
    fn blocks_of(&self, node: usize) -> usize {
        node * self.each * self.call.bytes()
    }

    /// Fills the `input` slot for the `len` bytes at `offset` of each block, and returns the call on
    /// the rail.
    ///
    /// # Safety
    /// That is a piece of the call, and the slot is free.
    unsafe fn gather(
        &self,
        gpu: &DeviceState,
        offset: usize,
        len: usize,
        [input, output]: [usize; 2],
    ) -> Result<Collective> {
        let (&Self { call, nodes, each, node, .. }, step) = (self, Some(self.call.bytes()));
        let (src, share, mut pattern) = (call.src + offset, len / each, call.pattern);
        let blocks = |node| (src + self.blocks_of(node), step);
        // How a reduction gives each member its operands, and how many those are.
        let scatter = |op| match self.is_uncombined {
            true => (Pattern::Alltoall, each),
            false => (Pattern::ReduceScatter(op), 1),
        };
        // SAFETY: the piece lies within the call's buffers, and its share of it fits the slot.
        let bytes = unsafe {
            match &mut pattern {
                &mut Pattern::Reduce(op) => {
                    let sides = [(input, None), (src, Some(share))];
                    self.on_node(scatter(op).0, sides, share).map(|()| share)
                }
                Pattern::Broadcast { root, .. } => {
                    let scatter = Pattern::Scatter { root: *root % each };
                    *root /= each;
                    let sides = [(input, None), (src, Some(share))];
                    if *root == node { self.on_node(scatter, sides, share) } else { Ok(()) }
                        .map(|()| share)
                }
                &mut Pattern::ReduceScatter(op) => {
                    let (local, operands) = scatter(op);
                    let sides = |k| [(input + k * operands * len, None), blocks(k)];
                    (0..nodes).try_for_each(|k| self.on_node(local, sides(k), len)).map(|()| len)
                }
                Pattern::Alltoall => {
                    let own = (call.dst + offset + self.blocks_of(node), step);
                    let to = |k| if k == node { own } else { (input + k * each * len, None) };
                    (0..nodes)
                        .try_for_each(|k| self.on_node(call.pattern, [to(k), blocks(k)], len))
                        .map(|()| each * len)
                }
                _ => gpu
                    .run(self.stream.queue, Work::Copy(Rows::contiguous(input, src, len)))
                    .map(|()| len),
            }
        }?;
        Ok(Collective::new(pattern, [output, input], bytes / call.size, call.size))
    }

    /// Takes the rail's result for the `len` bytes at `offset` of each block to the destinations.
    ///
    /// # Safety
    /// That is a piece of the call, whose request the stream has waited for.
    unsafe fn spread(
        &self,
        gpu: &DeviceState,
        offset: usize,
        len: usize,
        [input, output]: [usize; 2],
    ) -> Result<()> {
        let (&Self { call, nodes, each, node, .. }, step) = (self, self.call.bytes());
        let (dst, share) = (call.dst + offset, len / each);
        // SAFETY: the piece lies within the call's destination, and the slots hold what is read.
        unsafe {
            let all_gather = |to, step, from, bytes| {
                self.on_node(Pattern::Fcollect, [(to, Some(step)), (from, None)], bytes)
            };
            let copy = |rows: Rows| gpu.run(self.stream.queue, Work::Copy(rows.merged()));
            match call.pattern {
                Pattern::Broadcast { root, .. } if root / each == node => {
                    all_gather(dst, share, input, share)
                }
                Pattern::Reduce(_) | Pattern::Broadcast { .. } => {
                    all_gather(dst, share, output, share)
                }
                Pattern::Fcollect => (0..nodes).try_for_each(|k| {
                    let from = if k == node { input } else { output + k * len };
                    all_gather(dst + self.blocks_of(k), step, from, len)
                }),
                Pattern::Alltoall => {
                    let mut others =
                        [0..node, node + 1..nodes].into_iter().filter(|it| !it.is_empty());
                    others.try_for_each(|others| {
                        let (dst, src) = (
                            dst + self.blocks_of(others.start),
                            output + others.start * each * len,
                        );
                        let (dst_step, src_step) = (step as isize, len as isize);
                        copy(Rows {
                            dst,
                            dst_step,
                            src,
                            src_step,
                            bytes: len,
                            count: others.len() * each,
                        })
                    })
                }
                _ => copy(Rows::contiguous(dst, output, len)),
            }
        }
    }
}
