//! Reductions. Values are combined in rank order, so every PE gets the same bits in every run.

use super::packets::{self, Outgoing};
use super::round::{BATCH, Members};
use super::{Digest, Round, in_place, require_len};
use crate::abi::Call;
use crate::arch::{Bits, Global, Load, unit};
use crate::copy::{Cut, One, Target};
use crate::element::Code;
use crate::{Group, Number, Operator, Team, View};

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
                return round.reduce_packets::<T>(op, dst.at, Outgoing::Same(src.at), bytes);
            }
            // Each member reduces one slice and hands it to all. No other member touches that
            // slice anywhere, which makes it right in place too.
            let slice = bytes.div_ceil(team.n_pes()).next_multiple_of(size_of::<Bits>());
            let start = (slice * round.rank).min(bytes);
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
                return round.reduce_packets::<T>(op, dst.at, Outgoing::Each(src.at, bytes), bytes);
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

impl Round {
    /// # Safety
    /// As for [`exchange`](Self::exchange), and `dst` is a part too.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn reduce_packets<T: Number>(
        &mut self,
        op: Code,
        dst: usize,
        outgoing: Outgoing,
        bytes: usize,
    ) {
        let members = self.members;
        // SAFETY: the caller's contract; `fold` asks for batches of members.
        unsafe {
            self.exchange::<T>(
                bytes,
                outgoing,
                #[inline(always)]
                |piece, incoming| {
                    let result = fold::<T, u64>(
                        op,
                        members,
                        #[inline(always)]
                        |first, count| incoming.batch(first, count),
                    );
                    piece.store::<T>(dst, result.0[0]);
                },
            );
        }
    }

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
        let cut = if (dst ^ src).is_multiple_of(size_of::<Bits>()) {
            Cut::new(dst, bytes, size_of::<Bits>())
        } else {
            Cut { head: bytes, body: 0, edges: bytes }
        };
        // SAFETY: the caller's contract; the body is aligned on both sides.
        unsafe {
            self.group.share(
                cut.body,
                size_of::<Bits>(),
                #[inline(always)]
                |i| {
                    to.store::<Bits>(
                        dst + cut.head + i,
                        self.pull_unit::<T, Bits>(op, src + cut.head + i),
                    );
                },
            );
            self.group.share(
                cut.edges,
                size_of::<T>(),
                #[inline(always)]
                |i| {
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
            |first, count| {
                let mut units = [Bits::default(); BATCH];
                unroll!(k in [0 1 2 3 4 5 6 7] {
                    if k < count {
                        // SAFETY: the caller's contract.
                        units[k] = unsafe { Global::load::<U>(self.members.on(first + k, at)) };
                    }
                });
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
    mut fetch: impl FnMut(usize, usize) -> [Bits; BATCH],
) -> Bits {
    let lanes = const { unit::<U>() / size_of::<T>() };
    let place = |lane: usize| (lane * size_of::<T>() / 8, lane * size_of::<T>() % 8 * 8);
    let mut sums = [T::identity(op); size_of::<Bits>()];
    members.batches(#[inline(always)] |first, count| {
        let units = fetch(first, count);
        unroll!(k in [0 1 2 3 4 5 6 7] {
            if k < count {
                for (lane, sum) in sums[..lanes].iter_mut().enumerate() {
                    let (word, shift) = place(lane);
                    *sum = T::combine(op, *sum, T::from_word(units[k].0[word] >> shift).widen());
                }
            }
        });
    });
    let mut result = Bits::default();
    for (lane, sum) in sums[..lanes].iter().enumerate() {
        let (word, shift) = place(lane);
        result.0[word] |= T::narrow(*sum).to_word() << shift;
    }
    result
}
