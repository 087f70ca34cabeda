//! Collectives on data, from the host and on streams.
//!
//! A small one in host memory is one step, with the data inside the messages. Any other moves the
//! data straight between the buffers, between two steps, and every member does a part of that.
//! Across machines it goes through their speakers instead.

mod across;
mod agent;
mod refusal;
mod round;
mod small;
mod stream;

use std::ops::Range;

pub use agent::for_kernel;
use round::Round;
use small::{is_small, small};
use symheap_device::abi::{Call, Rows, Spread, Work};

use super::CopyPath;
use crate::base::{ReduceOp, Signature, mix};
use crate::gpu::Queue;
use crate::job::trace::Flow;
use crate::pe::Pe;
use crate::team::{Channel, TeamState};
use crate::{ErrorKind, Result, ensure};

/// Which collective it is.
#[derive(Clone, Copy)]
pub enum Pattern {
    /// The root's own destination is written only if `to_root`.
    Broadcast {
        root: usize,
        to_root: bool,
    },
    /// Members give any number of elements, and the destination has `room` bytes.
    Collect {
        room: usize,
    },
    Fcollect,
    Alltoall,
    /// With the distances between elements of the destination, and of the source.
    Alltoalls([usize; 2]),
    Reduce(ReduceOp),
    ReduceScatter(ReduceOp),
    Inscan(ReduceOp),
    Exscan(ReduceOp),
}

/// One member's call.
#[derive(Clone, Copy)]
pub struct Collective {
    pub pattern: Pattern,
    pub dst: usize,
    pub src: usize,
    /// Elements that a member gives to, or gets from, one other.
    pub count: usize,
    /// Of an element.
    pub size: usize,
    /// Whether the source is not symmetric, but host memory that is the same on all members.
    pub is_constant: bool,
}

/// How the members meet.
#[derive(Clone, Copy)]
pub enum Via<'a> {
    /// The calling threads do.
    Host(&'a Channel),
    /// Their streams do.
    Stream(&'a TeamState, &'a dyn Queue),
}

impl Collective {
    pub fn call(&self) -> Call {
        match self.pattern {
            Pattern::Broadcast { .. } => Call::Broadcast,
            Pattern::Collect { .. } => Call::Collect,
            Pattern::Fcollect => Call::Fcollect,
            Pattern::Alltoall => Call::Alltoall,
            Pattern::Alltoalls(_) => Call::Alltoalls,
            Pattern::Reduce(_) => Call::Reduce,
            Pattern::ReduceScatter(_) => Call::ReduceScatter,
            Pattern::Inscan(_) => Call::Inscan,
            Pattern::Exscan(_) => Call::Exscan,
        }
    }

    #[inline]
    fn reduce_op(&self) -> Option<&ReduceOp> {
        use Pattern::*;
        match &self.pattern {
            Reduce(reduce_op)
            | ReduceScatter(reduce_op)
            | Inscan(reduce_op)
            | Exscan(reduce_op) => Some(reduce_op),
            _ => None,
        }
    }

    /// The bytes that the call spans at the destination and at the source, in a team of `members`.
    #[inline]
    pub fn extents(&self, members: usize) -> [usize; 2] {
        let one = self.count.saturating_mul(self.size);
        let all = one.saturating_mul(members);
        match self.pattern {
            Pattern::Collect { room } => [room, one],
            Pattern::Fcollect => [all, one],
            Pattern::Alltoall => [all, all],
            Pattern::Alltoalls(strides) => strides.map(|stride| {
                all.checked_sub(self.size)
                    .map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(self.size))
            }),
            Pattern::ReduceScatter(_) => [one, all],
            _ => [one, one],
        }
    }

    /// Checks the arguments, and says whether source and destination overlap.
    #[inline]
    fn check(&self, members: usize, rank: usize, is_small: bool) -> Result<bool> {
        let ([to, from], Self { dst, src, .. }) = (self.extents(members), *self);
        let overlaps =
            to > 0 && from > 0 && dst < src.saturating_add(from) && src < dst.saturating_add(to);
        let allowed = match self.pattern {
            Pattern::Broadcast { root, .. } => {
                ensure!(
                    root < members,
                    Invalid,
                    "root {} is out of range for a team of {members} PEs",
                    root as isize
                );
                dst == src
            }
            // The size of the result is not known yet.
            Pattern::Collect { .. } => return Ok(overlaps),
            Pattern::Fcollect => dst == src || src == dst + rank * from,
            Pattern::ReduceScatter(_) => dst == src || dst == src + rank * to,
            Pattern::Alltoalls(strides) => {
                ensure!(
                    strides.iter().all(|&stride| stride as isize > 0),
                    Invalid,
                    "a stride is below 1"
                );
                // The two may interleave.
                dst != src || members == 1 && strides[0] == strides[1]
            }
            Pattern::Alltoall => members == 1 && dst == src,
            _ => dst == src,
        };
        // A small call has read all before it writes. Programs rely on that, by mistake.
        ensure!(
            !overlaps || allowed || is_small,
            Invalid,
            "source and destination overlap in a way that the call does not allow"
        );
        Ok(overlaps)
    }

    fn check_for_stream(&self) -> Result<()> {
        ensure!(!self.is_constant, Invalid, "a stream cannot read a constant of the program");
        let is_native = self.reduce_op().is_none_or(|reduce_op| reduce_op.native.is_some());
        ensure!(is_native, Invalid, "a stream cannot reduce this type");
        Ok(())
    }

    /// What an all-to-all gives member `rank` from the first, with this PE's address of the source.
    fn rows_from_first(&self, rank: usize) -> Rows {
        let strides = if let Pattern::Alltoalls(strides) = self.pattern { strides } else { [1; 2] };
        let [dst_step, src_step] = strides.map(|stride| (stride * self.size) as isize);
        let src = self.src + rank * self.count * src_step as usize;
        Rows { dst: self.dst, dst_step, src, src_step, bytes: self.size, count: self.count }
    }

    /// The range of a reduction or a scan that member `rank` combines, and where that goes.
    fn part_to_fold(
        &self,
        members: usize,
        rank: usize,
        overlaps: bool,
    ) -> (&ReduceOp, Spread, Rows) {
        let (Self { dst, src, .. }, bytes) = (*self, self.count * self.size);
        let reduce_op = self.reduce_op().expect("the call combines");
        let spread = match self.pattern {
            Pattern::ReduceScatter(_) => {
                // The others may still be reading the first part.
                let own = src + rank * bytes;
                let rows = Rows::contiguous(if overlaps { own } else { dst }, own, bytes);
                return (reduce_op, Spread::Own, rows);
            }
            Pattern::Inscan(_) => Spread::Inclusive,
            Pattern::Exscan(_) => Spread::Exclusive,
            _ => Spread::All,
        };
        let own = slice(bytes, members, rank);
        (reduce_op, spread, Rows::contiguous(dst + own.start, src + own.start, own.len()))
    }

    #[inline]
    fn signature(&self, places: u64) -> Signature {
        let (count, extra) = match self.pattern {
            Pattern::Broadcast { root, .. } => (self.count, root as u64),
            Pattern::Alltoalls([dst, src]) => (self.count, ((dst as u64) << 16) ^ src as u64),
            Pattern::Collect { .. } => (0, 0),
            _ => (self.count, 0),
        };
        let element = self.reduce_op().map_or(self.size as u32, |reduce_op| reduce_op.number);
        Signature {
            call: self.call(),
            arguments: [count as u64, extra << 32 | u64::from(element), places],
        }
    }
}

impl Pe {
    /// Collective. Waits for the other members, after this PE's transfers are complete if `quiet`.
    #[inline]
    pub fn barrier(&self, via: Via, quiet: bool) -> Result<()> {
        match via {
            Via::Host(channel) => {
                // Posting releases the CPU's stores, and only peers that have seen it go on.
                if quiet {
                    self.complete()?;
                }
                channel.enter().barrier(Call::Barrier)
            }
            Via::Stream(team, queue) => self.step_on_stream((team, queue), Call::Barrier),
        }
    }

    /// Queues a collective that has no data.
    fn step_on_stream(&self, on: (&TeamState, &dyn Queue), call: Call) -> Result<()> {
        // SAFETY: the call reads and writes no buffer.
        unsafe {
            match on.0.channel.inter_node {
                Some(_) => self.ask_on_stream(on, call, [0; 6]),
                None => self.meet_on_stream(on, call.into(), Work::Nothing, 0),
            }
        }
    }

    /// Collective. A call that one member cannot make [fails on all](Self::refuse).
    ///
    /// # Safety
    /// The [extents](Collective::extents) are aligned, and mapped on all members until it is over.
    #[inline]
    pub unsafe fn collective(&self, via: Via, call: &Collective) -> Result<()> {
        let channel = match via {
            Via::Host(channel) => channel,
            Via::Stream(team, _) => &team.channel,
        };
        let (members, rank) = (channel.members.size(), channel.rank);

        let is_empty = call.count == 0 && !matches!(call.pattern, Pattern::Collect { .. });
        let on_gpu = !is_empty
            && (self.is_device(call.dst) || !call.is_constant && self.is_device(call.src));
        let is_small = matches!(via, Via::Host(_)) && !on_gpu && is_small(call, members);
        let checked = call.check(members, rank, is_small);
        if self.tracer.is_some() && checked.is_ok() {
            let gives = !matches!(call.pattern, Pattern::Broadcast { root, .. } if root != rank);
            let takers =
                channel.members.pes().iter().enumerate().filter(|&(taker, _)| match call.pattern {
                    Pattern::Inscan(_) => taker >= rank,
                    Pattern::Exscan(_) => taker > rank,
                    _ => gives,
                });
            takers.for_each(|(_, &pe)| self.count(Flow::Sent, pe, call.count * call.size));
        }
        let places = |overlaps| {
            // In place, one buffer may be this member's own part of the other.
            let [dst, src] = match call.pattern {
                _ if call.is_constant => [self.place_of(call.dst), 2],
                Pattern::Fcollect if overlaps => [self.place_of(call.dst), 1],
                Pattern::ReduceScatter(_) if overlaps => [1, self.place_of(call.src)],
                _ => [self.place_of(call.dst), self.place_of(call.src)],
            };
            if is_empty { 0 } else { mix([dst, src]) }
        };
        if let Via::Stream(team, queue) = via {
            let checked = checked.and_then(|overlaps| call.check_for_stream().map(|()| overlaps));
            let overlaps = checked.map_err(|error| self.refuse(via, call.call(), error))?;
            let signature = call.signature(places(overlaps));
            // SAFETY: the caller's contract.
            return unsafe { self.collective_on_stream((team, queue), call, signature, overlaps) };
        }
        let mut exchange = channel.enter();
        let ready = checked.and_then(|overlaps| Ok((overlaps, CopyPath::new(self, on_gpu)?)));
        let (overlaps, path) = ready.map_err(|error| exchange.refuse(call.call(), &error))?;
        let (signature, is_constant) = (call.signature(places(overlaps)), call.is_constant);
        if is_small {
            // SAFETY: the caller's contract.
            return unsafe { small(&mut exchange, call, signature) };
        }
        let mut round = Round { pe: self, channel, path, exchange, signature, is_constant };
        // SAFETY: the caller's contract.
        let ran = unsafe {
            if channel.inter_node.is_some() {
                round.run_across(call)
            } else {
                round.run(call, overlaps)
            }
        };
        ran.map_err(|error| match error.kind() {
            ErrorKind::Invalid => error,
            // The others would wait for this member.
            _ => self.job.abort_for(&error.on(self.me)),
        })
    }
}

/// Part `rank` of `bytes` that are cut into `parts` at multiples of a few cache lines.
fn slice(bytes: usize, parts: usize, rank: usize) -> Range<usize> {
    let each = bytes.div_ceil(parts).next_multiple_of(256);
    (rank * each).min(bytes)..((rank + 1) * each).min(bytes)
}
