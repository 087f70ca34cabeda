//! Collectives on data, from the host and on streams.
//!
//! A small one in host memory is one step, with the data inside the messages. Any other moves the
//! data straight between the buffers, between two steps, and every member does a part of that.

use std::mem::MaybeUninit;
use std::ops::Range;

use symheap_device::abi::{Call, Spread, Task};

use super::copy::copy_to_each;
use super::signature::mix;
use super::{Folder, Lane, Rows, Signature, host_copy, host_zero};
use crate::channel::{Channel, Exchange, PAYLOAD};
use crate::error::ensure;
use crate::gpu::Queue;
use crate::pe::Pe;
use crate::teams::TeamState;
use crate::{Error, ErrorKind, Result, device};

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

#[inline]
fn is_small(call: &Collective, members: usize) -> bool {
    let is_dense = !matches!(call.pattern, Pattern::Collect { .. } | Pattern::Alltoalls(_));
    is_dense && fits_messages(call.extents(members)[1], members)
}

#[inline]
fn fits_messages(bytes: usize, members: usize) -> bool {
    /// Every member reads all messages, which beyond this costs more than a second step.
    const ALL_MESSAGES: usize = 16 << 10;
    bytes <= PAYLOAD && bytes * members <= ALL_MESSAGES
}

/// # Safety
/// As for [`Pe::collective`].
#[inline]
unsafe fn small(exchange: &mut Exchange, call: &Collective) -> Result<()> {
    let (members, rank) = (exchange.members().size(), exchange.channel.rank);
    let (dst, bytes) = (call.dst, call.count * call.size);
    let sent = match call.pattern {
        Pattern::Broadcast { root, .. } if root != rank => 0,
        _ => call.extents(members)[1],
    };
    // SAFETY: the caller's contract. The members agree on the call, so their messages are as long
    // as ours, and they stay until our next step.
    unsafe {
        let mut copy = MaybeUninit::<[u128; PAYLOAD / 16]>::uninit();
        let own = copy.as_mut_ptr() as usize;
        host_copy(own, call.src, sent);
        host_copy(exchange.outbox(), own, sent);
        exchange.step(call.signature(0), sent)?;
        let inbox = |member| if member == rank { own } else { exchange.inbox(member).0 };
        let fold = |folder: &Folder, members, skip| {
            folder.fold((members, 0), Spread::Own, bytes, |member| inbox(member) + skip, |_| dst);
        };
        match &call.pattern {
            Pattern::Broadcast { root, to_root } if *root == rank && !to_root => {}
            Pattern::Broadcast { root, .. } => host_copy(dst, inbox(*root), bytes),
            Pattern::Reduce(folder) => fold(folder, members, 0),
            Pattern::ReduceScatter(folder) => fold(folder, members, rank * bytes),
            Pattern::Inscan(folder) => fold(folder, rank + 1, 0),
            Pattern::Exscan(_) if rank == 0 && bytes > 0 => host_zero(dst, bytes),
            Pattern::Exscan(folder) => fold(folder, rank, 0),
            pattern => {
                let skip = if matches!(pattern, Pattern::Alltoall) { rank * bytes } else { 0 };
                (0..members).for_each(|member| {
                    host_copy(dst + member * bytes, inbox(member) + skip, bytes)
                });
            }
        }
    }
    Ok(())
}

enum Meeting<'a> {
    Hosts(Exchange<'a>),
    Streams(device::Team),
}

/// One member's part in a collective that is not small.
struct Round<'a> {
    pe: &'a Pe,
    channel: &'a Channel,
    lane: Lane<'a>,
    meeting: Meeting<'a>,
    signature: Signature,
    /// See [`Collective::is_constant`].
    is_constant: bool,
}

impl Round<'_> {
    /// The address on member `rank` of this PE's `at`.
    fn on(&self, rank: usize, at: usize) -> usize {
        self.pe.on(self.channel.members.pes()[rank], at)
    }

    /// The same for an address in the source.
    fn source(&self, rank: usize, at: usize) -> usize {
        if self.is_constant { at } else { self.on(rank, at) }
    }

    /// A step after which all have done what came before. It tells the others this member's `share`.
    fn meet(&mut self, share: usize) -> Result<()> {
        let signature = self.signature;
        match (&mut self.meeting, self.lane.queue()) {
            (Meeting::Streams(team), Some((gpu, queue))) => {
                let task = Task::Meet {
                    team: *team,
                    call: signature.call,
                    digest: signature.digest(),
                    share,
                };
                // SAFETY: the team is linked.
                unsafe { gpu.run(queue, task) }
            }
            (Meeting::Streams(_), None) => unreachable!("streams meet in their queues"),
            (Meeting::Hosts(exchange), _) => {
                self.lane.finish()?;
                // SAFETY: a word fits a message.
                unsafe {
                    host_copy(exchange.outbox(), &raw const share as usize, size_of::<usize>())
                };
                exchange.step(signature, size_of::<usize>())
            }
        }
    }

    /// Part `rank` of `bytes` that are cut into `parts` at multiples of a few cache lines.
    fn slice(bytes: usize, parts: usize, rank: usize) -> Range<usize> {
        let each = bytes.div_ceil(parts).next_multiple_of(256);
        (rank * each).min(bytes)..((rank + 1) * each).min(bytes)
    }

    /// # Safety
    /// As for [`Pe::collective`].
    unsafe fn run(&mut self, call: &Collective, overlaps: bool) -> Result<()> {
        let (members, rank) = (self.channel.members.size(), self.channel.rank);
        let Collective { dst, src, count, size, .. } = *call;
        let bytes = count * size;
        // Members start with themselves, so that no one is read by all at once.
        let in_turn = (rank..members).chain(0..rank);
        // SAFETY: the caller's contract. Between the steps all members are in the same call.
        unsafe {
            if overlaps && matches!(call.pattern, Pattern::Fcollect) {
                self.lane.copy(dst + rank * bytes, src, bytes)?;
            }
            if let Pattern::Collect { room } = call.pattern
                && self.collect_if_small(dst, room, src, bytes)?
            {
                return Ok(());
            }
            if !matches!(call.pattern, Pattern::Collect { .. }) {
                self.meet(usize::MAX)?;
            }
            match &call.pattern {
                &Pattern::Broadcast { root, to_root } => {
                    // A root with no copy of its own to make takes a part of the others'.
                    let is_idle = (!to_root || dst == src) && matches!(self.lane, Lane::Cpu);
                    let pushed = if is_idle { Self::slice(bytes, members, 0).end } else { 0 };
                    if rank != root || !is_idle && to_root {
                        self.lane.copy(
                            dst + pushed,
                            self.source(root, src) + pushed,
                            bytes - pushed,
                        )?;
                    }
                    for member in in_turn.skip(1).filter(|_| rank == root) {
                        self.lane.copy(self.on(member, dst), src, pushed)?;
                    }
                }
                &Pattern::Collect { room } => {
                    if let Err(error) = self.collect(dst, room, src) {
                        return Err(self.refuse(error));
                    }
                }

                Pattern::Fcollect if matches!(self.lane, Lane::Cpu) => {
                    let own = dst + rank * bytes;
                    let takers = in_turn.skip(overlaps.into()).map(|member| self.on(member, own));
                    copy_to_each(takers, if overlaps { own } else { src }, bytes);
                }
                Pattern::Fcollect => {
                    for member in in_turn {
                        let part = dst + member * bytes;
                        self.lane.copy(
                            part,
                            self.source(member, if overlaps { part } else { src }),
                            bytes,
                        )?;
                    }
                }
                Pattern::Alltoall | Pattern::Alltoalls(_) => {
                    let strides = if let Pattern::Alltoalls(strides) = call.pattern {
                        strides
                    } else {
                        [1; 2]
                    };
                    let [dst_step, src_step] = strides.map(|stride| stride * size);
                    for member in in_turn {
                        self.lane.copy_rows(Rows {
                            dst: dst + member * count * dst_step,
                            dst_step: dst_step as isize,
                            src: self.source(member, src) + rank * count * src_step,
                            src_step: src_step as isize,
                            bytes: size,
                            count,
                        })?;
                    }
                }
                Pattern::ReduceScatter(folder) => {
                    // The others may still be reading the first part.
                    let own = src + rank * bytes;
                    self.fold(folder, Spread::Own, if overlaps { own } else { dst }, own, bytes)?;
                    if overlaps {
                        self.meet(usize::MAX)?;
                        return self.lane.copy(dst, own, bytes).and_then(|()| self.lane.finish());
                    }
                }
                Pattern::Reduce(folder) | Pattern::Inscan(folder) | Pattern::Exscan(folder) => {
                    let spread = match call.pattern {
                        Pattern::Inscan(_) => Spread::Inclusive,
                        Pattern::Exscan(_) => Spread::Exclusive,
                        _ => Spread::All,
                    };
                    let own = Self::slice(bytes, members, rank);
                    self.fold(folder, spread, dst + own.start, src + own.start, own.len())?;
                }
            }
        }
        self.meet(usize::MAX)
    }

    /// Takes the place of the last step.
    fn refuse(&mut self, error: Error) -> Error {
        match &mut self.meeting {
            Meeting::Hosts(exchange) => exchange.refuse(self.signature.call, &error),
            Meeting::Streams(_) => error,
        }
    }

    /// The first step of a collect. A small share in host memory goes along, and if all do, that
    /// finishes it.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn collect_if_small(
        &mut self,
        dst: usize,
        room: usize,
        src: usize,
        bytes: usize,
    ) -> Result<bool> {
        const WORD: usize = size_of::<usize>();
        let members = self.channel.members.size();
        let (Meeting::Hosts(exchange), Lane::Cpu) = (&mut self.meeting, &self.lane) else {
            return self.meet(bytes).map(|()| false);
        };
        let sent = if fits_messages(WORD + bytes, members) { bytes } else { 0 };
        // SAFETY: the caller's contract, and each message is a share's size with the share or nothing.
        unsafe {
            host_copy(exchange.outbox(), &raw const bytes as usize, WORD);
            host_copy(exchange.outbox() + WORD, src, sent);
            exchange.step(self.signature, WORD + sent)?;
            let messages = (0..members).map(|member| exchange.inbox(member));
            if messages.clone().any(|(at, len)| (at as *const usize).read_volatile() != len - WORD)
            {
                return Ok(false);
            }
            let total: usize = messages.clone().map(|(_, len)| len - WORD).sum();
            ensure!(
                total <= room,
                Invalid,
                "the members give {total} bytes, and the destination has {room}"
            );
            messages.fold(dst, |to, (at, len)| {
                host_copy(to, at + WORD, len - WORD);
                to + len - WORD
            });
        }
        Ok(true)
    }

    /// # Safety
    /// As for [`run`](Self::run), just after the first step.
    unsafe fn collect(&self, dst: usize, room: usize, src: usize) -> Result<()> {
        // SAFETY: the caller's contract; each member's message is its share.
        unsafe {
            let exchange = match (&self.meeting, self.lane.queue()) {
                (&Meeting::Streams(team), Some((gpu, queue))) => {
                    return gpu.run(queue, Task::Collect { team, dst, room, src });
                }
                (Meeting::Hosts(exchange), _) => exchange,
                _ => unreachable!("streams meet in their queues"),
            };
            let share = |member| (exchange.inbox(member).0 as *const usize).read_volatile();
            let members = 0..self.channel.members.size();
            let (total, most) =
                (members.clone().map(share).sum::<usize>(), members.clone().map(share).max());
            ensure!(
                total <= room,
                Invalid,
                "the members give {total} bytes, and the destination has {room}"
            );
            let apart = total == 0 || dst + total <= src || src + most.unwrap_or(0) <= dst;
            ensure!(
                apart || members.len() == 1 && dst == src,
                Invalid,
                "source and destination overlap"
            );
            members.into_iter().try_fold(dst, |to, member| {
                self.lane
                    .copy(to, self.source(member, src), share(member))
                    .map(|()| to + share(member))
            })?;
        }
        Ok(())
    }

    /// Combines the members' `bytes` at `src`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other member uses these ranges.
    unsafe fn fold(
        &self,
        folder: &Folder,
        spread: Spread,
        dst: usize,
        src: usize,
        bytes: usize,
    ) -> Result<()> {
        let (members, rank) = (self.channel.members.size(), self.channel.rank);
        // SAFETY: the caller's contract.
        unsafe {
            let Some((gpu, queue)) = self.lane.queue() else {
                folder.fold(
                    (members, rank),
                    spread,
                    bytes,
                    |k| self.source(k, src),
                    |k| self.on(k, dst),
                );
                return Ok(());
            };
            let team = match (&self.meeting, self.channel.members.spacing()) {
                (Meeting::Streams(team), _) => Some(*team),
                // A fold uses no state, unless that lists the members.
                (_, spacing) => {
                    spacing.map(|spacing| device::Team::new(spacing, members, rank, 0, false))
                }
            };
            if let (Some(team), Some((kind, code))) =
                (team.filter(|_| !self.is_constant), folder.native)
            {
                return gpu.run(queue, Task::Fold { team, kind, code, spread, dst, src, bytes });
            }
            // The CPU does it, on copies.
            let step = (1 << 20).min(bytes.next_multiple_of(16)).max(16);
            let mut copies = vec![0u128; members * step / 16];
            let first = copies.as_mut_ptr() as usize;
            let copy = |member| first + member * step;
            let stage = |offset| {
                let piece = step.min(bytes - offset);
                (0..members).try_for_each(|k| {
                    self.lane.copy(copy(k), self.source(k, src) + offset, piece)
                })?;
                self.lane.finish()?;
                folder.fold((members, rank), spread, piece, copy, copy);
                let mut takers = (0..members).filter(|&k| spread != Spread::Own || k == rank);
                takers
                    .try_for_each(|k| self.lane.copy(self.on(k, dst) + offset, copy(k), piece))?;
                self.lane.finish()
            };
            (0..bytes).step_by(step).try_for_each(stage).inspect_err(|_| _ = self.lane.finish())
        }
    }
}
