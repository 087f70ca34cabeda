//! Collectives on data whose members are on several machines.
//!
//! Piece by piece, each member copies its part to its stage. Its machine's speaker takes those, trades
//! with the other speakers in a logarithmic number of rounds, and leaves the outcome in its own stage
//! for its members to copy. So only a member itself touches its buffers, wherever they are.

use symheap_device::abi::{Call, Rows, Spread};

use super::round::Round;
use super::{Collective, Pattern};
use crate::base::{ReduceOp, host_copy, host_zero};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::pe::bounce::{self, BounceBuffer};
use crate::team::{Exchange, InterNodeExchange};
use crate::transport::RemoteAddr;
use crate::{Result, ensure};

/// A stage has this much for its member's part, and as much for a speaker's outcome.
const HALF: usize = bounce::BYTES / 2;
/// While all members' parts are this small, each gets them all and combines them in rank order, as on
/// one machine. That also takes half the rounds.
const GATHERED: usize = 256 << 10;

/// The size of each of that many parts that fill half a stage.
fn piece(parts: usize) -> usize {
    HALF / parts / 16 * 16
}

/// One member's way to the others' data.
struct Relay<'a> {
    path: &'a CopyPath<'a>,
    inter_node: &'a InterNodeExchange,
    near: Exchange<'a>,
    call: Call,
    own: BounceBuffer<'a>,
    /// Those of this machine's members, the speaker's first.
    stages: Vec<usize>,
}

/// Memory that is aligned for any element.
struct Values(Vec<u128>);

impl Values {
    fn new(bytes: usize) -> Self {
        Self(vec![0; bytes.div_ceil(16)])
    }

    fn at(&mut self) -> usize {
        self.0.as_mut_ptr() as usize
    }

    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// The contract of the unsafe methods is that of [`Pe::collective`], and all members make the same call.
impl<'a> Relay<'a> {
    fn open(
        pe: &'a Pe,
        path: &'a CopyPath,
        inter_node: &'a InterNodeExchange,
        call: Call,
    ) -> Result<Self> {
        let (own, mut near) = (pe.take_bounce_buffer()?, inter_node.near.enter());
        let offsets = near.all_gather(call, &[(own.at - pe.own_segment()) as u64])?;
        let members = inter_node.near.members.pes().iter().zip(offsets);
        let stages = members
            .map(|(&member, offset)| pe.bounce_buffer_of(member, offset[0] as usize))
            .collect::<Result<_>>()?;
        Ok(Self { path, inter_node, near, call, own, stages })
    }

    fn outcome(&self) -> usize {
        self.stages[0] + HALF
    }

    /// Completes this member's copies, has the speaker do its part, and returns when it has.
    fn hand_over(&mut self, speak: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.path.finish()?;
        self.near.barrier(self.call)?;
        if self.inter_node.is_leader() {
            speak(self)?;
        }
        self.near.barrier(self.call)
    }

    /// The speaker keeps its stage until all have read it.
    fn close(mut self) -> Result<()> {
        self.path.finish()?;
        self.near.barrier(self.call)
    }

    /// Has each member of a rank give its `shares[rank]` at `src`. For each piece, `take` gets its
    /// offset in a share, and the address and size of each member's.
    unsafe fn gather(
        &mut self,
        rank: usize,
        (src, shares): (usize, &[usize]),
        mut take: impl FnMut(&Self, usize, &[(usize, usize)]) -> Result<()>,
    ) -> Result<()> {
        let givers = shares.iter().filter(|&&share| share > 0).count();
        let (piece, inter_node) = (piece(givers.max(1)), self.inter_node);
        for offset in (0..shares.iter().copied().max().unwrap_or(0)).step_by(piece) {
            let len = |rank: usize| shares[rank].saturating_sub(offset).min(piece);
            // Each is kept aligned, in the order in which the speaker comes to know them.
            let (mut ends, mut parts) = (vec![0], vec![(0, 0); shares.len()]);
            for (known, &rank) in inter_node
                .ranks
                .iter()
                .cycle()
                .skip(inter_node.start())
                .take(shares.len())
                .enumerate()
            {
                parts[rank] = (self.outcome() + ends[known], len(rank));
                ends.push(ends[known] + len(rank).next_multiple_of(16));
            }
            // SAFETY: the caller's contract, and all pieces together fit half a stage.
            unsafe {
                self.path.copy(self.own.at, src + offset, len(rank))?;
                self.hand_over(|this| {
                    let mut known = vec![0; ends[this.stages.len()]];
                    for (member, &stage) in this.stages.iter().enumerate() {
                        host_copy(
                            known.as_mut_ptr() as usize + ends[member],
                            stage,
                            ends[member + 1] - ends[member],
                        );
                    }
                    inter_node.gather(this.call, &mut known, |members| ends[members])?;
                    host_copy(this.outcome(), known.as_ptr() as usize, known.len());
                    Ok(())
                })?;
            }
            take(self, offset, &parts)?;
        }
        Ok(())
    }

    /// Combines, for each of `rows` that are `bytes` apart, the members' `bytes` at `src`. Row `own`
    /// of the outcome goes to `dst`.
    unsafe fn reduce(
        &mut self,
        reduce_op: &ReduceOp,
        [dst, src]: [usize; 2],
        bytes: usize,
        [rows, own]: [usize; 2],
    ) -> Result<()> {
        let piece = piece(rows);
        for offset in (0..bytes).step_by(piece) {
            let len = piece.min(bytes - offset);
            let (dst_step, src_step) = (len as isize, bytes as isize);
            // SAFETY: the caller's contract, and the rows of a piece fit half a stage.
            unsafe {
                self.path.copy_rows(Rows {
                    dst: self.own.at,
                    dst_step,
                    src: src + offset,
                    src_step,
                    bytes: len,
                    count: rows,
                })?;
                self.hand_over(|this| this.combine(reduce_op, rows * len / reduce_op.size))?;
                self.path.copy(dst + offset, self.outcome() + own * len, len)?;
            }
        }
        Ok(())
    }

    /// The speaker's part of that, for `len` elements. It adds up its own members, then each speaker
    /// gets the total of one block, and then all get all. So they have the same bits.
    unsafe fn combine(&self, reduce_op: &ReduceOp, len: usize) -> Result<()> {
        let (wide, inter_node, machines) =
            (reduce_op.wide(), self.inter_node, self.inter_node.machines());
        let block = len.div_ceil(machines) * wide.size;
        let (mut totals, mut more) = (Values::new(machines * block), Values::new(machines * block));
        // SAFETY: the caller's contract, and both have room for all elements.
        unsafe {
            let add = |totals: &mut Values, more: &mut Values, bytes| {
                let both = [totals.at(), more.at()];
                wide.fold((2, 0), Spread::Own, bytes, |k| both[k], |_| both[0]);
            };
            reduce_op.convert(false, totals.at(), self.stages[0], len);
            for &stage in &self.stages[1..] {
                reduce_op.convert(false, more.at(), stage, len);
                add(&mut totals, &mut more, len * wide.size);
            }
            let swap = |distance, told: &[u8], heard: &mut [u8]| {
                let letter = inter_node.swap(self.call, distance, told)?;
                ensure!(
                    letter.len() == heard.len(),
                    System,
                    "the machines disagree on a collective's size"
                );
                heard.copy_from_slice(&letter);
                Ok(())
            };
            // Its own block comes first meanwhile.
            totals.bytes()[..machines * block].rotate_left(inter_node.machine * block);
            for (distance, count) in inter_node.rounds().rev() {
                swap(
                    distance as isize,
                    &totals.bytes()[distance * block..][..count * block],
                    &mut more.bytes()[..count * block],
                )?;
                add(&mut totals, &mut more, count * block);
            }
            for (distance, count) in inter_node.rounds() {
                let (known, unknown) = totals.bytes().split_at_mut(distance * block);
                swap(-(distance as isize), &known[..count * block], &mut unknown[..count * block])?;
            }
            totals.bytes()[..machines * block].rotate_right(inter_node.machine * block);
            reduce_op.convert(true, self.outcome(), totals.at(), len);
        }
        Ok(())
    }
}

impl Round<'_> {
    /// # Safety
    /// As for [`Pe::collective`], but only an all-to-all's destination has to be symmetric.
    pub unsafe fn run_across(&mut self, call: &Collective) -> Result<()> {
        let (channel, Collective { dst, src, count, size, pattern, .. }) = (self.channel, *call);
        let (members, rank, bytes) = (channel.members.size(), channel.rank, count * size);
        if matches!(pattern, Pattern::Alltoall | Pattern::Alltoalls(_)) {
            // SAFETY: the caller's contract.
            return unsafe { self.exchange_parts(call) };
        }
        self.meet(if let Pattern::Collect { .. } = pattern { bytes } else { 0 })?;
        let shares = match pattern {
            Pattern::Broadcast { root, .. } => {
                (0..members).map(|rank| if rank == root { bytes } else { 0 }).collect()
            }
            Pattern::Collect { room } => {
                let shares = self.shares([dst, src], room, piece(members));
                self.exchange.agree(Call::Collect, shares)?
            }
            _ => vec![call.extents(members)[1]; members],
        };
        let inter_node = channel.inter_node.as_ref().expect("the members are on several machines");
        let mut relay = Relay::open(self.pe, &self.path, inter_node, self.signature.call)?;
        let (is_small, whole) = (shares[0].saturating_mul(members) <= GATHERED, (src, &shares[..]));
        // Combines the parts of the first `ranks`, from `skip` on.
        let fold = |reduce_op: ReduceOp, ranks: usize, skip: usize| {
            move |relay: &Relay, offset: usize, parts: &[(usize, usize)]| {
                let len = parts[0].1.min(bytes);
                // SAFETY: the caller's contract. Our own part has been taken, and this is waited for
                // before the next is staged.
                unsafe {
                    match ranks {
                        0 => host_zero(relay.own.at, len),
                        _ => reduce_op.fold(
                            (ranks, 0),
                            Spread::Own,
                            len,
                            |k| parts[k].0 + skip,
                            |_| relay.own.at,
                        ),
                    }
                    relay.path.copy(dst + offset, relay.own.at, len).and(relay.path.finish())
                }
            }
        };
        // SAFETY: the caller's contract.
        unsafe {
            match pattern {
                Pattern::Reduce(reduce_op) if is_small => {
                    relay.gather(rank, whole, fold(reduce_op, members, 0))
                }
                Pattern::ReduceScatter(reduce_op) if is_small => {
                    relay.gather(rank, whole, fold(reduce_op, members, rank * bytes))
                }
                Pattern::Reduce(reduce_op) => relay.reduce(&reduce_op, [dst, src], bytes, [1, 0]),
                Pattern::ReduceScatter(reduce_op) => {
                    relay.reduce(&reduce_op, [dst, src], bytes, [members, rank])
                }
                Pattern::Inscan(reduce_op) => {
                    relay.gather(rank, whole, fold(reduce_op, rank + 1, 0))
                }
                Pattern::Exscan(reduce_op) => relay.gather(rank, whole, fold(reduce_op, rank, 0)),
                Pattern::Broadcast { root, to_root }
                    if root == rank && (!to_root || dst == src) =>
                {
                    relay.gather(rank, whole, |_, _, _| Ok(()))
                }
                _ => relay.gather(rank, whole, |relay, offset, parts| {
                    let place = |to: usize, (&(at, len), share): (&(usize, usize), &usize)| {
                        relay.path.copy(to + offset, at, len).map(|()| to + share)
                    };
                    parts.iter().zip(&shares).try_fold(dst, place).map(drop)
                }),
            }?;
        }
        relay.close()
    }

    /// Starts a copy of which one side may be on another machine.
    ///
    /// # Safety
    /// As for [`CopyPath::copy`], until [`Pe::complete`].
    pub(super) unsafe fn copy_with(&self, rows: Rows) -> Result<()> {
        let is_on_gpu = |at: usize| {
            RemoteAddr::of(at).is_none() && matches!(self.path, CopyPath::Transfers(..))
        };
        let path = CopyPath::between(
            self.pe,
            [rows.dst, rows.src],
            is_on_gpu(rows.dst) || is_on_gpu(rows.src),
        )?;
        // SAFETY: the caller's contract.
        unsafe { path.copy_rows(rows) }.map(|()| path.finish_later())
    }

    /// Each pair of members has data of its own, so each puts it straight there, between two steps.
    ///
    /// # Safety
    /// As for [`run_across`](Self::run_across).
    unsafe fn exchange_parts(&mut self, call: &Collective) -> Result<()> {
        let (members, rank) = (self.channel.members.size(), self.channel.rank);
        let mut copy = vec![0u8; if call.dst == call.src { call.extents(members)[1] } else { 0 }];
        let src = if copy.is_empty() { call.src } else { copy.as_mut_ptr() as usize };
        // SAFETY: the caller's contract, and the copy lasts until all is complete.
        unsafe {
            self.path.copy(src, call.src, copy.len())?;
            self.meet(0)?;
            for member in (rank..members).chain(0..rank).filter(|_| call.count > 0) {
                let rows = Collective { src, ..*call }.rows_from_first(member);
                let dst = self.on(member, call.dst + rank * call.count * rows.dst_step as usize);
                self.copy_with(Rows { dst, ..rows })?;
            }
        }
        self.pe.complete().and_then(|()| self.meet(0))
    }
}
