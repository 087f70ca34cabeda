//! Direct pull: after a barrier step, each member loads what it needs from the others' sources.
//! The closing step needs no fence, since nothing was written to a peer.

use bytemuck::Pod;

use crate::abi::{Code, Fault};
use crate::arch::{self, Bits, Global, Load, Streamed};
use crate::collective::Round;
use crate::collective::accumulator::Accumulator;
use crate::collective::members::BATCH;
use crate::collective::plan::Operands;
use crate::copy::{One, Split, Target};
use crate::fault::require;
use crate::observe::Traffic;
use crate::{Number, View};

/// A broadcast, in which every member copies from the `root`.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[inline(always)]
#[track_caller]
pub unsafe fn broadcast<T: Pod>(mut round: Round, call: Operands<T>, root: usize, in_place: bool) {
    let (Operands { team, dst, src }, group) = (call, round.group);
    let is_root = team.my_pe() == root;
    round.sync_writers(is_root);
    if !(is_root && in_place) {
        let from = round.members.on(root as u32, src.at);
        // SAFETY: the members agree on the digest, so all have `src`.
        unsafe {
            group.copy::<T, Streamed>(
                One::<Global>::TARGET,
                dst.at,
                from,
                src.len() * size_of::<T>(),
            )
        };
    }
    group.join();
    round.sync_readers();
}

/// A reduce-scatter, in which every member reduces its own part of all sources.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[inline(always)]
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
        round.sync_readers();
        if result != dst.at {
            group.copy::<T, Global>(One::<Global>::TARGET, dst.at, result, bytes);
            group.join();
        }
    }
}

/// An all-to-all of unequal parts. For each member in rank order, it reads the bounds of its own
/// part from that member's offsets, and then copies the part.
///
/// # Safety
/// Both lists have an offset for each member and one more, and the digest of `round` covers the
/// source and `src_offsets`.
#[inline(always)]
#[track_caller]
pub unsafe fn all_to_all_v<T: Pod>(
    mut round: Round,
    call: Operands<T>,
    dst_offsets: View<usize>,
    src_offsets: View<usize>,
) {
    let (Operands { team, dst, src }, group) = (call, round.group);
    round.sync();
    let mut filled = 0;
    for rank in 0..team.n_pes() {
        let bounds =
            round.members.on(rank as u32, src_offsets.at + team.my_pe() * size_of::<usize>());
        // SAFETY: the members agree on the digest, so all have `src` and its offsets.
        let [start, end] = unsafe { arch::read::<Global, [usize; 2], usize>(bounds) };
        require(start <= end && end <= src.len(), Fault::Offsets, rank, src.len());
        let to = dst.slice(filled..filled + (end - start));
        let from = round.members.on(rank as u32, src.at + start * size_of::<T>());
        // SAFETY: both ranges were just checked.
        unsafe {
            group.copy::<T, Streamed>(One::<Global>::TARGET, to.at, from, to.len() * size_of::<T>())
        };
        if group.rank() == 0 {
            let fetched = Traffic::fetched(to.len() * size_of::<T>());
            fetched.count(group.pe.handle, round.members.segment(rank as u32) as usize);
            dst_offsets.set(rank, filled);
            dst_offsets.set(rank + 1, filled + to.len());
        }
        filled += to.len();
    }
    group.join();
    round.sync_readers();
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
                self.pull_pair::<T>(op, to, body_dst, body_src, split.body);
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
    #[inline(always)]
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

    /// Reduces between two members. A full batch of loads then takes four units from each.
    ///
    /// # Safety
    /// Both members have `bytes` at `src`, and at `dst` wherever `to` writes. The ranges are whole
    /// aligned [`Bits`].
    #[inline(always)]
    unsafe fn pull_pair<T: Number>(
        &self,
        op: Code,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        let step = self.group.size * size_of::<Bits>() as u32;
        self.group.share_runs(bytes, size_of::<Bits>() as u32, 4, |offset, left| {
            let mut units = [[Bits::default(); 2]; 4];
            // SAFETY: both ranges are whole aligned units. A load past the end is redirected to the
            // first unit, and a store there is skipped.
            unsafe {
                unroll!(k in [0 1 2 3] {
                    let at = src + offset + if k as u32 * step < left { k as u32 * step } else { 0 } as usize;
                    units[k] = [0, 1].map(|rank| Streamed::load::<Bits>(self.members.on(rank, at)));
                });
                let mut results = [Bits::default(); 4];
                unroll!(k in [0 1 2 3] {
                    let mut totals = Accumulator::<T, Bits>::new(op);
                    totals.add(units[k], 2);
                    results[k] = totals.result();
                });
                unroll!(k in [0 1 2 3] {
                    if k as u32 * step < left {
                        to.store::<Bits>(dst + offset + (k as u32 * step) as usize, results[k]);
                    }
                });
            }
        });
    }
}
