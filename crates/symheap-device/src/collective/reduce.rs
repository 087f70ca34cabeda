//! Reductions. Values are combined in rank order, so every PE gets the same bits in every run.

use core::marker::PhantomData;

use super::members::{BATCH, each};
use super::packets::{Incoming, Receiver};
use super::pattern::{Operands, Pattern, Plan, in_place};
use super::piece::Parts;
use super::{Digest, Round};
use crate::abi::{Call, CollectiveArgs};
use crate::arch::{self, Bits, Global, Load, Streamed, unit};
use crate::copy::{Cut, One, Target};
use crate::element::Code;
use crate::{Group, Number, Operator, Team, View};

impl Group {
    /// Combines the members' `src` element by element into every member's `dst`, which has the
    /// same length and may be the same buffer: `shmem_reduce`.
    #[inline(always)]
    #[track_caller]
    pub fn reduce<T: Number>(self, team: Team, dst: View<T>, src: View<T>, op: impl Operator<T>) {
        self.collective(Reduce::<false>(op.code()), Operands { team, dst, src });
    }

    /// Reduces `src`, which has a part of `dst`'s length for each member, and gives each member
    /// its part of the result.
    ///
    /// `dst` may be the first part of `src` or the caller's own. The rest of `src` is then left
    /// with unknown contents.
    #[inline(always)]
    #[track_caller]
    pub fn reducescatter<T: Number>(
        self,
        team: Team,
        dst: View<T>,
        src: View<T>,
        op: impl Operator<T>,
    ) {
        self.collective(Reduce::<true>(op.code()), Operands { team, dst, src });
    }
}

/// A reduction, whose result goes to all or is `SCATTERED` among them.
#[derive(Clone, Copy)]
pub struct Reduce<const SCATTERED: bool>(pub Code);

impl<T: Number, const SCATTERED: bool> Pattern<T> for Reduce<SCATTERED> {
    const IS_ALIKE: bool = !SCATTERED;

    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        let (bytes, detail) = (dst.len() * size_of::<T>(), (T::DTYPE as u32) << 8 | self.0 as u32);
        let digest = |call| {
            let digest = Digest::of(call).on(CollectiveArgs { bytes, detail });
            digest.with(detail as usize).with(src.len()).with(src.at)
        };
        let (digest, outgoing) = if SCATTERED {
            call.require_len(src.len(), team.n_pes(), dst.len());
            (digest(Call::ReduceScatter), Parts::each(src.at, bytes))
        } else {
            call.require_len(dst.len(), 1, src.len());
            (digest(Call::Reduce).with(dst.at), Parts::one(src.at))
        };
        Plan { digest, outgoing: Some(outgoing), results: Parts::one(dst.at) }
    }

    #[inline(always)]
    fn in_place(self, Operands { team, dst, src }: Operands<T>) -> bool {
        let (parts, own) = if SCATTERED { (team.n_pes(), team.my_pe()) } else { (1, 0) };
        in_place(src.at, parts, dst.at, own, dst.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, mut round: Round, call: Operands<T>, in_place: bool) {
        let (Operands { team, dst, src }, group) = (call, round.group);
        let bytes = dst.len() * size_of::<T>();
        round.meet();
        // SAFETY: the members agree on the digest, so all have `src`, and `dst` if it is written.
        unsafe {
            if !SCATTERED {
                // Each member reduces one slice and hands it to all. No other member touches that
                // slice anywhere, which makes it right in place too.
                let slice = bytes.div_ceil(team.n_pes()).next_multiple_of(size_of::<Bits>());
                let start = (slice * team.my_pe()).min(bytes);
                let len = slice.min(bytes - start);
                round.pull::<T>(self.0, round.members, dst.at + start, src.at + start, len);
                group.join();
                return round.meet();
            }
            // Peers read the other parts until the call ends.
            let own = src.at + team.my_pe() * bytes;
            let result = if in_place { own } else { dst.at };
            round.pull::<T>(self.0, One::<Global>::TARGET, result, own, bytes);
            group.join();
            round.part();
            if result != dst.at {
                group.copy::<T, Global>(One::<Global>::TARGET, dst.at, result, bytes);
                group.join();
            }
        }
    }
}

impl<T: Number, const SCATTERED: bool> Receiver<T> for Reduce<SCATTERED> {
    #[inline(always)]
    unsafe fn all(self, incoming: Incoming<'_>, results: Parts) {
        let mut sums = Sums::<T, u64>::new(self.0);
        // SAFETY: the caller's contract; the batches are of members.
        unsafe {
            incoming.round.members.batches(
                #[inline(always)]
                |first, count| sums.add(incoming.batch(first, count), count),
            );
            incoming.deliver::<T>(results.at, sums.result());
        }
    }

    #[inline(always)]
    unsafe fn lane(self, incoming: Incoming<'_>, results: Parts, sender: Option<u32>, word: u64) {
        let (mut words, mut sums) = ([Bits::default(); BATCH], Sums::<T, u64>::new(self.0));
        let Incoming { round, piece, .. } = incoming;
        each(BATCH as u32, |k| {
            // A piece's offset is also the rank of its first lane.
            let half =
                |bit| u64::from(arch::shuffle((word >> bit) as u32, piece.offset | k as u32));
            words[k] = (half(0) | half(32) << 32).into();
        });
        sums.add(words, round.members.count);
        if sender == Some(0) {
            // SAFETY: the caller's contract.
            unsafe { piece.store_in::<T>(results.at, sums.result()) };
        }
    }
}

impl Round {
    /// Reduces the calling thread's share of the members' `bytes` at `src` into `dst`.
    ///
    /// # Safety
    /// Every member has the range `src` of `T`s, and `dst` is such a range wherever `to` writes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn pull<T: Number>(
        &self,
        op: Code,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        const WIDE: usize = size_of::<Bits>();
        let (group, dst, src) = (self.group, arch::moved(dst, 0), arch::moved(src, 0));
        let cut = if (dst ^ src).is_multiple_of(WIDE) {
            Cut::new(dst, bytes, WIDE)
        } else {
            Cut { head: bytes, body: 0, edges: bytes }
        };
        let (body_dst, body_src) = (dst + cut.head, src + cut.head);
        // SAFETY: the caller's contract; the body is aligned on both sides.
        unsafe {
            if self.members.count == 2 {
                self.pull_pair::<T>(op, to, body_dst, body_src, cut.body);
            } else {
                group.share_runs(cut.body, WIDE as u32, 1, |i, _| {
                    to.store::<Bits>(body_dst + i, self.pull_unit::<T, Bits>(op, body_src + i));
                });
            }
            group.share_runs(cut.edges, size_of::<T>() as u32, 1, |i, _| {
                to.store::<T>(dst + cut.edge(i), self.pull_unit::<T, T>(op, src + cut.edge(i)));
            });
        }
    }

    /// # Safety
    /// Every member has an aligned `U` at `at`.
    #[inline(always)]
    unsafe fn pull_unit<T: Number, U>(&self, op: Code, at: usize) -> Bits {
        let mut sums = Sums::<T, U>::new(op);
        let neutral = sums.result();
        self.members.batches(
            #[inline(always)]
            |first, _| {
                // All are added, loaded or not: under a condition, ptxas waits for each load in turn.
                let mut units = [neutral; BATCH];
                self.members.each_on(first, at, |k, at| {
                    // SAFETY: the caller's contract.
                    units[k] = unsafe { Streamed::load::<U>(at) };
                });
                sums.add(units, BATCH as u32);
            },
        );
        sums.result()
    }

    /// With two members, a full batch of loads takes four units from each.
    ///
    /// # Safety
    /// As for [`pull`](Self::pull), with ranges of whole aligned [`Bits`].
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
            // SAFETY: the caller's contract; a unit past the end is replaced by the first.
            unsafe {
                unroll!(k in [0 1 2 3] {
                    let at = src + offset + if k as u32 * step < left { k as u32 * step } else { 0 } as usize;
                    units[k] = [0, 1].map(|rank| Streamed::load::<Bits>(self.members.on(rank, at)));
                });
                let mut results = [Bits::default(); 4];
                unroll!(k in [0 1 2 3] {
                    let mut sums = Sums::<T, Bits>::new(op);
                    sums.add(units[k], 2);
                    results[k] = sums.result();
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

/// The running results for the `T`s in one `U`.
struct Sums<T: Number, U> {
    op: Code,
    lanes: [T::Wide; size_of::<Bits>()],
    unit: PhantomData<U>,
}

impl<T: Number, U> Sums<T, U> {
    const LANES: usize = unit::<U>() / size_of::<T>();

    #[inline(always)]
    fn new(op: Code) -> Self {
        Self { op, lanes: [T::identity(op); _], unit: PhantomData }
    }

    /// Takes in the first `count` of `units`.
    #[inline(always)]
    fn add<const N: usize>(&mut self, units: [Bits; N], count: u32) {
        // Where the operator is not a constant, this tests it once and not once for each lane.
        macro_rules! by_operator {
            ($($op:ident)*) => {
                match self.op {
                    $(Code::$op => each(count, #[inline(always)] |k| self.combine(Code::$op, units[k % N])),)*
                }
            };
        }
        by_operator!(Sum Prod Min Max And Or Xor);
    }

    #[inline(always)]
    fn combine(&mut self, op: Code, unit: Bits) {
        for lane in 0..Self::LANES {
            self.lanes[lane] = T::combine(op, self.lanes[lane], unit.lane::<T>(lane).widen());
        }
    }

    #[inline(always)]
    fn result(&self) -> Bits {
        Bits::of_first(Self::LANES, |lane| T::narrow(self.lanes[lane]))
    }
}
