//! Reductions. Values are combined in rank order, so every PE gets the same bits in every run.

use core::marker::PhantomData;

use super::members::{BATCH, Members, each};
use super::packets::{self, Incoming, Parts, Receiver};
use super::{Digest, Round, in_place, require_len};
use crate::abi::Call;
use crate::arch::{self, Bits, Global, Load, unit};
use crate::copy::{Cut, One, Target};
use crate::element::Code;
use crate::{Group, Number, Operator, Team, View, warp};

impl Group {
    /// Combines the members' `src` element by element into every member's `dst`, which has the
    /// same length and may be the same buffer: `shmem_reduce`.
    #[inline(always)]
    #[track_caller]
    pub fn reduce<T: Number>(self, team: Team, dst: View<T>, src: View<T>, op: impl Operator<T>) {
        require_len(team, dst.len(), 1, src.len());
        let (op, bytes) = (op.code(), src.len() * size_of::<T>());
        in_place(dst.at, 1, src.at, 0, bytes);
        let digest = digest::<T>(Call::Reduce, op, src).with(dst.at);
        let mut round = Round::open(self, team, digest);
        // SAFETY: the members agree on the digest, so all have both ranges.
        unsafe {
            if packets::fit(bytes, team.n_pes()) {
                return round.exchange::<T>(
                    bytes,
                    Some(Parts::one(src.at)),
                    Fold::<T>(op, dst.at, PhantomData),
                );
            }
            // Each member reduces one slice and hands it to all. No other member touches that
            // slice anywhere, which makes it right in place too.
            let slice = bytes.div_ceil(team.n_pes()).next_multiple_of(size_of::<Bits>());
            let start = (slice * team.my_pe()).min(bytes);
            let len = slice.min(bytes - start);
            round.meet();
            round.pull::<T>(op, round.members, dst.at + start, src.at + start, len);
        }
        self.join();
        round.meet();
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
        require_len(team, src.len(), team.n_pes(), dst.len());
        let (op, bytes) = (op.code(), dst.len() * size_of::<T>());
        let own = src.at + team.my_pe() * bytes;
        // Peers read the other parts until the call ends.
        let result =
            if in_place(src.at, team.n_pes(), dst.at, team.my_pe(), bytes) { own } else { dst.at };
        let mut round = Round::open(self, team, digest::<T>(Call::ReduceScatter, op, src));
        // SAFETY: the members agree on the digest, so all have `src`; `dst` is used here only.
        unsafe {
            if packets::fit(bytes, team.n_pes()) {
                return round.exchange::<T>(
                    bytes,
                    Some(Parts { at: src.at, apart: bytes }),
                    Fold::<T>(op, dst.at, PhantomData),
                );
            }
            round.meet();
            round.pull::<T>(op, One::<Global>::TARGET, result, own, bytes);
            self.join();
            round.meet();
            if result != dst.at {
                self.copy::<T, Global>(One::<Global>::TARGET, dst.at, result, bytes);
                self.join();
            }
        }
    }
}

#[inline(always)]
fn digest<T: Number>(call: Call, op: Code, src: View<T>) -> Digest {
    Digest::of(call).with(T::KIND as usize | (op as usize) << 8).with(src.len()).with(src.at)
}

/// Reduces what the members send into the part at an address.
struct Fold<T>(Code, usize, PhantomData<T>);

impl<T: Number> Receiver for Fold<T> {
    #[inline(always)]
    unsafe fn all(&self, incoming: Incoming<'_>) {
        // SAFETY: the caller's contract; `fold` asks for batches of members.
        unsafe {
            let result = fold::<T, u64>(
                self.0,
                incoming.round.members,
                #[inline(always)]
                |first, count| incoming.batch(first, count),
            );
            incoming.piece.store::<T>(Parts::one(self.1), 1, [result; BATCH]);
        }
    }

    #[inline(always)]
    unsafe fn lane(&self, incoming: Incoming<'_>, rank: u32, idle: bool, lanes_apart: u32) {
        // SAFETY: a lane that is not idle has a piece from a member.
        let word = if idle { 0 } else { unsafe { incoming.batch(rank, 1)[0].0[0] } };
        let (lanes, lane) = (warp::lanes(), incoming.round.group.rank);
        // Only the lanes of rank 0 get a meaningful result.
        let result = fold::<T, u64>(
            self.0,
            incoming.round.members,
            #[inline(always)]
            |first, _| {
                let mut words = [Bits::default(); BATCH];
                each(
                    BATCH as u32,
                    #[inline(always)]
                    |k| {
                        let from = lane + (first + k as u32) * lanes_apart;
                        let [low, high] = [0, 32]
                            .map(|bit| u64::from(arch::shuffle(lanes, (word >> bit) as u32, from)));
                        words[k] = (low | high << 32).into();
                    },
                );
                words
            },
        );
        if rank == 0 && !idle {
            // SAFETY: the caller's contract.
            unsafe { incoming.piece.store::<T>(Parts::one(self.1), 1, [result; BATCH]) };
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
        let (dst, src) = (arch::moved(dst, 0), arch::moved(src, 0));
        let cut = if (dst ^ src).is_multiple_of(size_of::<Bits>()) {
            Cut::new(dst, bytes, size_of::<Bits>())
        } else {
            Cut { head: bytes, body: 0, edges: bytes }
        };
        // SAFETY: the caller's contract; the body is aligned on both sides.
        unsafe {
            self.group.share_runs(
                cut.body,
                size_of::<Bits>() as u32,
                1,
                #[inline(always)]
                |i, _| {
                    to.store::<Bits>(
                        dst + cut.head + i,
                        self.pull_unit::<T, Bits>(op, src + cut.head + i),
                    );
                },
            );
            self.group.share_runs(
                cut.edges,
                size_of::<T>() as u32,
                1,
                #[inline(always)]
                |i, _| {
                    to.store::<T>(dst + cut.edge(i), self.pull_unit::<T, T>(op, src + cut.edge(i)));
                },
            );
        }
    }

    /// # Safety
    /// Every member has an aligned `U` at `at`.
    #[inline(always)]
    unsafe fn pull_unit<T: Number, U>(&self, op: Code, at: usize) -> Bits {
        fold::<T, U>(
            op,
            self.members,
            #[inline(always)]
            |first, _| {
                let mut units = [Bits::default(); BATCH];
                // SAFETY: the caller's contract.
                self.members
                    .each_on(first, at, |k, at| units[k] = unsafe { Global::load::<U>(at) });
                units
            },
        )
    }
}

/// Combines the `T`s in one `U` from each member, lane by lane.
#[inline(always)]
fn fold<T: Number, U>(
    op: Code,
    members: Members,
    mut fetch: impl FnMut(u32, u32) -> [Bits; BATCH],
) -> Bits {
    let lanes = const { unit::<U>() / size_of::<T>() };
    let place = |lane: usize| (lane * size_of::<T>() / 8, lane * size_of::<T>() % 8 * 8);
    let mut sums = [T::identity(op); size_of::<Bits>()];
    members.batches(
        #[inline(always)]
        |first, count| {
            let units = fetch(first, count);
            each(
                count,
                #[inline(always)]
                |k| {
                    for (lane, sum) in sums[..lanes].iter_mut().enumerate() {
                        let (word, shift) = place(lane);
                        *sum =
                            T::combine(op, *sum, T::from_word(units[k].0[word] >> shift).widen());
                    }
                },
            );
        },
    );
    let mut result = Bits::default();
    for (lane, sum) in sums[..lanes].iter().enumerate() {
        let (word, shift) = place(lane);
        result.0[word] |= T::narrow(*sum).to_word() << shift;
    }
    result
}
