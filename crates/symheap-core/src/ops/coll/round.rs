//! The host's collectives that move their data straight between the buffers, between two steps.

use symheap_device::abi::{Reduce, Rows, Spread};

use super::small::fits_messages;
use super::{Collective, Pattern, slice};
use crate::base::memcpy::copy_to_each;
use crate::base::{ReduceOp, Signature, host_copy};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::{Channel, Exchange};
use crate::{Result, device, ensure};

/// One member's part in a collective that is not small.
pub struct Round<'a> {
    pub pe: &'a Pe,
    pub channel: &'a Channel,
    pub path: CopyPath<'a>,
    pub exchange: Exchange<'a>,
    pub signature: Signature,
    /// See [`Collective::is_constant`].
    pub is_constant: bool,
}

impl Round<'_> {
    /// The address on member `rank` of this PE's `at`.
    pub(super) fn on(&self, rank: usize, at: usize) -> usize {
        self.pe.on(self.channel.members.pes()[rank], at)
    }

    /// The same for an address in the source.
    fn source(&self, rank: usize, at: usize) -> usize {
        if self.is_constant { at } else { self.on(rank, at) }
    }

    /// A step after which all have done what came before. It tells the others this member's `share`.
    pub(super) fn meet(&mut self, share: usize) -> Result<()> {
        if let Err(error) = self.path.finish() {
            return Err(self.exchange.refuse(self.signature.call, &error));
        }
        // SAFETY: a word fits a message.
        unsafe { host_copy(self.exchange.outbox(), &raw const share as usize, size_of::<usize>()) };
        self.exchange.step(self.signature, size_of::<usize>())
    }

    /// # Safety
    /// As for [`Pe::collective`].
    pub unsafe fn run(&mut self, call: &Collective, overlaps: bool) -> Result<()> {
        let (members, rank) = (self.channel.members.size(), self.channel.rank);
        let Collective { dst, src, count, size, .. } = *call;
        let bytes = count * size;
        // Members start with themselves, so that no one is read by all at once.
        let in_turn = (rank..members).chain(0..rank);
        // SAFETY: the caller's contract. Between the steps all members are in the same call.
        unsafe {
            if overlaps && matches!(call.pattern, Pattern::Fcollect) {
                self.path.copy(dst + rank * bytes, src, bytes)?;
            }
            if let Pattern::Collect { room } = call.pattern
                && self.collect_if_small(dst, room, src, bytes)?
            {
                return Ok(());
            }
            if !matches!(call.pattern, Pattern::Collect { .. }) {
                self.meet(0)?;
            }
            match &call.pattern {
                &Pattern::Broadcast { root, to_root } => {
                    // A root with no copy of its own to make takes a part of the others'.
                    let is_idle = (!to_root || dst == src) && matches!(self.path, CopyPath::Cpu);
                    let pushed = if is_idle { slice(bytes, members, 0).end } else { 0 };
                    if rank != root || !is_idle && to_root {
                        self.path.copy(
                            dst + pushed,
                            self.source(root, src) + pushed,
                            bytes - pushed,
                        )?;
                    }
                    for member in in_turn.skip(1).filter(|_| rank == root) {
                        self.path.copy(self.on(member, dst), src, pushed)?;
                    }
                }
                &Pattern::Collect { room } => {
                    if let Err(error) = self.collect(dst, room, src) {
                        return Err(self.exchange.refuse(self.signature.call, &error));
                    }
                }
                Pattern::Fcollect if matches!(self.path, CopyPath::Cpu) => {
                    let own = dst + rank * bytes;
                    let takers = in_turn.skip(overlaps.into()).map(|member| self.on(member, own));
                    copy_to_each(takers, if overlaps { own } else { src }, bytes);
                }
                Pattern::Fcollect => {
                    for member in in_turn {
                        let part = dst + member * bytes;
                        self.path.copy(
                            part,
                            self.source(member, if overlaps { part } else { src }),
                            bytes,
                        )?;
                    }
                }
                Pattern::Alltoall | Pattern::Alltoalls(_) => {
                    let first = call.rows_from_first(rank);
                    for member in in_turn {
                        let dst = dst + member * count * first.dst_step as usize;
                        self.path.copy_rows(Rows {
                            dst,
                            src: self.source(member, first.src),
                            ..first
                        })?;
                    }
                }
                pattern => {
                    let (reduce_op, spread, part) = call.part_to_fold(members, rank, overlaps);
                    self.fold(reduce_op, spread, part.dst, part.src, part.bytes)?;
                    if overlaps && matches!(pattern, Pattern::ReduceScatter(_)) {
                        self.meet(0)?;
                        return self
                            .path
                            .copy(dst, part.dst, bytes)
                            .and_then(|()| self.path.finish());
                    }
                }
            }
        }
        self.meet(0)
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
        let (exchange, CopyPath::Cpu) = (&mut self.exchange, &self.path) else {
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

    /// What each member gave the latest [step](Self::meet) of a collect, if that all fits. Shares
    /// of up to `staged` bytes are read before anything is written.
    pub(super) fn shares(
        &self,
        [dst, src]: [usize; 2],
        room: usize,
        staged: usize,
    ) -> Result<Vec<usize>> {
        // SAFETY: each member's message begins with its share.
        let share =
            |member| unsafe { (self.exchange.inbox(member).0 as *const usize).read_volatile() };
        let shares: Vec<_> = (0..self.channel.members.size()).map(share).collect();
        let (total, most) = (shares.iter().sum::<usize>(), shares.iter().max().unwrap_or(&0));
        ensure!(
            total <= room,
            Invalid,
            "the members give {total} bytes, and the destination has {room}"
        );
        let apart = *most <= staged || dst + total <= src || src + most <= dst;
        ensure!(
            apart || shares.len() == 1 && dst == src,
            Invalid,
            "source and destination overlap"
        );
        Ok(shares)
    }

    /// # Safety
    /// As for [`run`](Self::run), just after the first step.
    unsafe fn collect(&self, dst: usize, room: usize, src: usize) -> Result<()> {
        let copy = |to, (member, share)| {
            // SAFETY: the caller's contract, and the shares fit.
            unsafe { self.path.copy(to, self.source(member, src), share) }.map(|()| to + share)
        };
        self.shares([dst, src], room, 0)?.into_iter().enumerate().try_fold(dst, copy).map(drop)
    }

    /// Combines the members' `bytes` at `src`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other member uses these ranges.
    unsafe fn fold(
        &self,
        reduce_op: &ReduceOp,
        spread: Spread,
        dst: usize,
        src: usize,
        bytes: usize,
    ) -> Result<()> {
        let (members, rank) = (self.channel.members.size(), self.channel.rank);
        // SAFETY: the caller's contract.
        unsafe {
            let Some((gpu, queue)) = self.path.queue() else {
                reduce_op.fold(
                    (members, rank),
                    spread,
                    bytes,
                    |k| self.source(k, src),
                    |k| self.on(k, dst),
                );
                return Ok(());
            };
            // A fold uses no state, unless that lists the members.
            let team = (self.pe.spacing(&self.channel.members))
                .map(|spacing| device::Team::new(spacing, members, rank, 0, [false; 2]));
            if let (Some(team), Some((kind, code))) =
                (team.filter(|_| !self.is_constant), reduce_op.native)
            {
                return gpu.fold(queue, team, Reduce { kind, code, spread, dst, src, bytes });
            }
            // The CPU does it, on copies.
            let step = (1 << 20).min(bytes.next_multiple_of(16)).max(16);
            let mut copies = vec![0u128; members * step / 16];
            let first = copies.as_mut_ptr() as usize;
            let copy = |member| first + member * step;
            let stage = |offset| {
                let piece = step.min(bytes - offset);
                (0..members).try_for_each(|k| {
                    self.path.copy(copy(k), self.source(k, src) + offset, piece)
                })?;
                self.path.finish()?;
                reduce_op.fold((members, rank), spread, piece, copy, copy);
                let mut takers = (0..members).filter(|&k| spread != Spread::Own || k == rank);
                takers
                    .try_for_each(|k| self.path.copy(self.on(k, dst) + offset, copy(k), piece))?;
                self.path.finish()
            };
            (0..bytes).step_by(step).try_for_each(stage).inspect_err(|_| _ = self.path.finish())
        }
    }
}
