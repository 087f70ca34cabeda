//! Direct pull: after a barrier step, each member loads what it needs from the others' sources.
//! The closing step needs no fence, since nothing was written to a peer.

use bytemuck::Pod;

use super::one_shot_push::payload;
use crate::abi::{Code, Fault};
use crate::arch::{self, Bits, Global, Load, Streamed};
use crate::collective::Round;
use crate::collective::accumulator::Accumulator;
use crate::collective::members::{BATCH, each};
use crate::collective::plan::Operands;
use crate::copy::{DEEP, One, Split, Target};
use crate::fault::require;
use crate::observe::Traffic;
use crate::{Number, View};

/// A reduce-scatter, in which every member reduces its own part of all sources.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn reduce_scatter<T: Number>(
    mut round: Round,
    call: Operands<T>,
    op: Code,
    in_place: bool,
) {
    let (Operands { team, dst, src }, group) = (call, round.group);
    let bytes = dst.len() * size_of::<T>();
    round.sync();
    // SAFETY: the members agree on the digest, so all have `src`. Only our own `dst` is written.
    unsafe {
        // Peers read the other parts until the call ends.
        let own = src.at + team.my_pe() * bytes;
        let result = if in_place { own } else { dst.at };
        round.pull::<T>(op, One::<Global>::TARGET, result, own, bytes);
        group.join();
        round.close(false);
        if result != dst.at {
            group.copy::<T, Global>(One::<Global>::TARGET, dst.at, result, bytes);
            group.join();
        }
    }
}

/// An all-to-all of unequal parts. In the opening step, each member sends each other the bounds of
/// its part. The parts are then read side by side, each by the next warps of the group.
///
/// # Safety
/// Both lists have an offset for each member and one more, and the digest of `round` covers the
/// source.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn all_to_all_v<T: Pod>(
    mut round: Round,
    call: Operands<T>,
    dst_offsets: View<usize>,
    src_offsets: View<usize>,
) {
    let (Operands { dst, src, .. }, Round { group, members, .. }) = (call, round);
    group.share(2 * members.count, 1, |i| {
        let bound = src_offsets.get(i.div_ceil(2) as usize) as u64;
        // SAFETY: `i / 2` is a member, and the scratch has two packets for each.
        unsafe { round.send_packet(i / 2, 2 * round.rank + i % 2, bound) }
    });
    group.join();
    round.meet(true);
    group.join();
    // SAFETY: the packets are in the scratch, and the step has ordered them before these loads.
    let bound = |i| unsafe { payload(Global::load::<Bits>(round.address(round.packet_at(i)))) };
    let bounds = |rank: u32| [bound(2 * rank) as usize, bound(2 * rank + 1) as usize];

    // The turns begin after this member's own part.
    let (mut filled, mut next) = (0, 0);
    for rank in 0..members.count {
        let [start, end] = bounds(rank);
        require(start <= end && end <= src.len(), Fault::Offsets, rank as usize, src.len());
        let len = dst.slice(filled..filled + (end - start)).len();
        if group.rank() == 0 {
            let fetched = Traffic::fetched(len * size_of::<T>());
            fetched.count(group.pe.handle, members.segment(rank) as usize);
            dst_offsets.set(rank as usize, filled);
            dst_offsets.set(rank as usize + 1, filled + len);
        }
        filled += len;
        next = if rank == round.rank { filled } else { next };
    }
    let mut movers = group;
    round.each_in_turn(
        #[inline(always)]
        |rank| {
            let ([start, end], at) = (bounds(rank), if rank == 0 { 0 } else { next });
            let (to, bytes) = (dst.at + at * size_of::<T>(), (end - start) * size_of::<T>());
            let from = members.on(rank, src.at + start * size_of::<T>());
            // SAFETY: the members agree on the digest, so all have `src`, and both ranges were
            // checked above.
            unsafe { movers.copy::<T, Streamed>(One::<Global>::TARGET, to, from, bytes) };
            (movers, next) = (movers.after(DEEP, bytes), at + (end - start));
        },
    );
    round.finish();
    round.close(false);
}

impl Round {
    /// Reduces the calling thread's share of the members' `bytes` at `src` into `dst`.
    ///
    /// # Safety
    /// Every member has `bytes` of `T`s at `src`, and the same at `dst` wherever `to` writes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn pull<T: Number>(
        &self,
        op: Code,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        const WIDE: usize = size_of::<Bits>();
        let (group, dst, src) = (self.group, arch::add_high(dst, 0), arch::add_high(src, 0));
        let split = if (dst ^ src).is_multiple_of(WIDE) {
            Split::new(dst, bytes, WIDE)
        } else {
            Split { head: bytes, body: 0, edges: bytes }
        };
        let (body_dst, body_src) = (dst + split.head, src + split.head);
        // SAFETY: every member has both ranges, and the body is aligned to 16 bytes in both.
        unsafe {
            if self.members.count == 2 {
                self.pull_few::<T, 2>(op, to, body_dst, body_src, split.body);
            } else if matches!(self.members.count, 3 | 4) {
                self.pull_few::<T, 4>(op, to, body_dst, body_src, split.body);
            } else {
                group.share_runs(split.body, WIDE as u32, 1, |i, _| {
                    to.store::<Bits>(body_dst + i, self.pull_unit::<T, Bits>(op, body_src + i));
                });
            }
            group.share_runs(split.edges, size_of::<T>() as u32, 1, |i, _| {
                to.store::<T>(dst + split.edge(i), self.pull_unit::<T, T>(op, src + split.edge(i)));
            });
        }
    }

    /// Loads the `U` at `at` from every member, and reduces them.
    ///
    /// # Safety
    /// Every member has an aligned `U` at `at`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn pull_unit<T: Number, U>(&self, op: Code, at: usize) -> Bits {
        let mut totals = Accumulator::<T, U>::new(op);
        let neutral = totals.result();
        self.members.batches(
            #[inline(always)]
            |first, _| {
                // Add the whole batch, loaded or not. With a condition here, `ptxas` would wait for
                // each load in turn.
                let mut units = [neutral; BATCH];
                self.members.each_on(first, at, |k, at| {
                    // SAFETY: `at` is a member's copy of an aligned `U`.
                    units[k] = unsafe { Streamed::load::<U>(at) };
                });
                totals.add(units, BATCH as u32);
            },
        );
        totals.result()
    }

    /// Reduces among `MOST` members, or among 3 if that is 4. A full batch of loads then takes
    /// several units from each.
    ///
    /// # Safety
    /// All members have `bytes` at `src`, and at `dst` wherever `to` writes. The ranges are whole
    /// aligned [`Bits`].
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn pull_few<T: Number, const MOST: usize>(
        &self,
        op: Code,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        let (step, depth) = (self.group.size * size_of::<Bits>() as u32, (BATCH / MOST) as u32);
        let members = self.members.between(MOST as u32 / 2 + 1, MOST as u32);
        let neutral = Accumulator::<T, Bits>::new(op).result();
        self.group.share_runs(bytes, size_of::<Bits>() as u32, depth, |offset, left| {
            let (mut units, mut results) = ([[neutral; MOST]; 4], [Bits::default(); 4]);
            let is_wanted = |k: usize| k == 0 || k as u32 * step < left;
            // SAFETY: both ranges are whole aligned units. A load past the end is redirected to this
            // PE's own first unit, and a store there is skipped.
            unsafe {
                each(depth, |k| {
                    let at = src + offset + if is_wanted(k) { k as u32 * step } else { 0 } as usize;
                    each(members.count, |rank| {
                        let from = if is_wanted(k) { rank as u32 } else { self.rank };
                        units[k % 4][rank % MOST] = Streamed::load::<Bits>(members.on(from, at));
                    })
                });
                each(depth, |k| {
                    let mut totals = Accumulator::<T, Bits>::new(op);
                    totals.add(units[k % 4], MOST as u32);
                    results[k % 4] = totals.result();
                });
                each(depth, |k| {
                    if is_wanted(k) {
                        to.store::<Bits>(dst + offset + (k as u32 * step) as usize, results[k % 4]);
                    }
                });
            }
        });
    }
}
