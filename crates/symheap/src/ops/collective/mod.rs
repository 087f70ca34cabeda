//! Collectives on data, from the host and on streams.
//!
//! A small one in host memory is one step, with the data inside the messages. Any other moves the
//! data straight between the buffers, between two steps, and every member does a part of that.

mod round;
mod small;

use round::{Meeting, Round};
use small::{is_small, small};
use symheap_device::abi::Call;

use super::{Folder, Lane, Signature, mix};
use crate::channel::Channel;
use crate::error::ensure;
use crate::gpu::Queue;
use crate::pe::Pe;
use crate::teams::TeamState;
use crate::{ErrorKind, Result};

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
    Reduce(Folder),
    ReduceScatter(Folder),
    Inscan(Folder),
    Exscan(Folder),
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
pub enum Via<'a> {
    /// The calling threads do.
    Host(&'a Channel),
    /// Their streams do.
    Stream(&'a TeamState, &'a dyn Queue),
}

impl Collective {
    pub(crate) fn call(&self) -> Call {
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
    fn folder(&self) -> Option<&Folder> {
        use Pattern::*;
        match &self.pattern {
            Reduce(folder) | ReduceScatter(folder) | Inscan(folder) | Exscan(folder) => {
                Some(folder)
            }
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

    #[inline]
    fn signature(&self, places: u64) -> Signature {
        let (count, extra) = match self.pattern {
            Pattern::Broadcast { root, .. } => (self.count, root as u64),
            Pattern::Alltoalls([dst, src]) => (self.count, ((dst as u64) << 16) ^ src as u64),
            Pattern::Collect { .. } => (0, 0),
            _ => (self.count, 0),
        };
        let element = self.folder().map_or(self.size as u32, |folder| folder.number);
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
                    self.fence()?;
                }
                channel.enter().barrier(Call::Barrier)
            }
            Via::Stream(team, queue) => {
                self.on_stream(team, queue, Call::Barrier.into())?.meet(usize::MAX)
            }
        }
    }

    /// Collective. If the members are hosts, a call that one of them cannot make fails on all.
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
        // SAFETY: the caller's contract.
        unsafe {
            let (mut round, overlaps) = match via {
                Via::Stream(team, queue) => {
                    let overlaps = checked?;
                    let native = call.folder().is_none_or(|folder| folder.native.is_some());
                    ensure!(native, Invalid, "a stream cannot reduce this type");
                    ensure!(
                        !call.is_constant,
                        Invalid,
                        "a stream cannot read a constant of the program"
                    );
                    (self.on_stream(team, queue, call.signature(places(overlaps)))?, overlaps)
                }
                Via::Host(_) => {
                    let mut exchange = channel.enter();
                    let ready =
                        checked.and_then(|overlaps| Ok((overlaps, Lane::new(self, on_gpu)?)));
                    let (overlaps, lane) =
                        ready.map_err(|error| exchange.refuse(call.call(), &error))?;
                    if is_small {
                        return small(&mut exchange, call);
                    }
                    let signature = call.signature(places(overlaps));
                    (
                        Round {
                            pe: self,
                            channel,
                            lane,
                            meeting: Meeting::Hosts(exchange),
                            signature,
                            is_constant: call.is_constant,
                        },
                        overlaps,
                    )
                }
            };
            // The others would wait for this member.
            round.run(call, overlaps).map_err(|error| match error.kind() {
                ErrorKind::Invalid => error,
                _ => self.job.abort_for(&error.on(self.me)),
            })
        }
    }

    fn on_stream<'a>(
        &'a self,
        team: &'a TeamState,
        queue: &'a dyn Queue,
        signature: Signature,
    ) -> Result<Round<'a>> {
        let lane = Lane::Stream(self.link(team, signature.call)?, queue);
        let meeting = Meeting::Streams(self.team_on_device(team, true)?);
        Ok(Round { pe: self, channel: &team.channel, lane, meeting, signature, is_constant: false })
    }
}
