//! Collectives that only move data.

use bytemuck::Pod;

use super::packets::{Incoming, Receiver};
use super::pattern::{Operands, Pattern, Plan, in_place};
use super::piece::Parts;
use super::{Digest, Round};
use crate::abi::{Call, CollectiveArgs, Fault};
use crate::arch::{self, Bits, Global, Streamed};
use crate::copy::One;
use crate::fault::require;
use crate::observe::Traffic;
use crate::{Group, Team, View};

const HERE: One<Global> = One::TARGET;

impl Group {
    /// Copies `src` of the member `root` to every member's `dst`, its own too: `shmem_broadcast`.
    /// They have the same length and may be the same buffer.
    #[inline(always)]
    #[track_caller]
    pub fn broadcast<T: Pod>(self, team: Team, dst: View<T>, src: View<T>, root: usize) {
        self.collective(Broadcast(root), Operands { team, dst, src });
    }

    /// Puts the members' `src` one after another in every member's `dst`: `shmem_fcollect`.
    /// `src` may be the first part of `dst` or the caller's own.
    #[inline(always)]
    #[track_caller]
    pub fn fcollect<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        self.collective(Fcollect, Operands { team, dst, src });
    }

    /// Sends part `j` of member `i`'s `src` to part `i` of member `j`'s `dst`: `shmem_alltoall`.
    /// Both have an equal part for each member. They may be the same buffer.
    #[inline(always)]
    #[track_caller]
    pub fn alltoall<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        let part = src.len().checked_div(team.n_pes()).unwrap_or(0);
        self.collective(Alltoall(part), Operands { team, dst, src });
    }

    /// An all-to-all of parts whose lengths only the sender knows.
    ///
    /// The caller sends `src[src_offsets[j]..src_offsets[j + 1]]` to member `j`. What it receives
    /// is packed into `dst` in rank order, and the call fills in `dst_offsets` likewise. Each
    /// list of offsets has one more element than the team has members. No two of the four overlap.
    #[inline(always)]
    #[track_caller]
    pub fn alltoallv<T: Pod>(
        self,
        team: Team,
        dst: View<T>,
        dst_offsets: View<usize>,
        src: View<T>,
        src_offsets: View<usize>,
    ) {
        let call = Operands { team, dst, src };
        call.require_len(src_offsets.len(), 1, team.n_pes() + 1);
        call.require_len(dst_offsets.len(), 1, team.n_pes() + 1);
        let (sent, received) =
            ([src.cast::<u8>(), src_offsets.cast()], [dst.cast::<u8>(), dst_offsets.cast()]);
        let apart =
            |a: View<u8>, b: View<u8>| a.at.max(b.at) >= (a.at + a.len()).min(b.at + b.len());
        let clear = |a| apart(a, sent[0]) && apart(a, sent[1]);
        require(
            clear(received[0]) && clear(received[1]) && apart(received[0], received[1]),
            Fault::Overlap,
            0,
            0,
        );

        let digest = digest(Call::Alltoallv, src, sent[0].len(), 0).with(src_offsets.at);
        if self.by_hosts(
            team,
            digest,
            [dst.at, src.at],
            [received[0].len(), dst_offsets.at, src_offsets.at],
        ) {
            return;
        }
        let mut round = Round::open(self, team, digest);
        round.meet();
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
            unsafe { self.copy::<T, Streamed>(HERE, to.at, from, to.len() * size_of::<T>()) };
            if self.rank() == 0 {
                let fetched = Traffic::fetched(to.len() * size_of::<T>());
                fetched.count(self.pe.handle, round.members.slot(rank as u32) as usize);
                dst_offsets.set(rank, filled);
                dst_offsets.set(rank + 1, filled + to.len());
            }
            filled += to.len();
        }
        self.join();
        round.part();
    }
}

/// `reached` is the buffer that peers read or write, and `bytes` are one member's part.
#[inline(always)]
fn digest<T: Pod>(call: Call, reached: View<T>, bytes: usize, root: usize) -> Digest {
    let collective_args = CollectiveArgs::moving(bytes, size_of::<T>(), root);
    Digest::of(call).on(collective_args).with(reached.len() * size_of::<T>()).with(reached.at)
}

/// From the member of this rank.
#[derive(Clone, Copy)]
pub struct Broadcast(pub usize);

impl<T: Pod> Pattern<T> for Broadcast {
    const IS_ALIKE: bool = true;

    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let (Operands { team, dst, src }, root) = (call, self.0);
        call.require_len(dst.len(), 1, src.len());
        call.require(root < team.n_pes(), Fault::NoSuchRoot, root, team.n_pes());
        Plan {
            digest: digest(Call::Broadcast, src, src.len() * size_of::<T>(), root).with(root),
            outgoing: (team.my_pe() == root).then_some(Parts::one(src.at)),
            results: Parts::one(dst.at),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { dst, src, .. }: Operands<T>) -> bool {
        in_place(dst.at, 1, src.at, 0, src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, mut round: Round, call: Operands<T>, in_place: bool) {
        let (Operands { team, dst, src }, group) = (call, round.group);
        let is_root = team.my_pe() == self.0;
        round.meet_givers(is_root);
        if !(is_root && in_place) {
            let from = round.members.on(self.0 as u32, src.at);
            // SAFETY: the members agree on the digest, so all have `src`.
            unsafe { group.copy::<T, Streamed>(HERE, dst.at, from, src.len() * size_of::<T>()) };
        }
        group.join();
        round.part();
    }
}

impl<T> Receiver<T> for Broadcast {
    #[inline(always)]
    fn hears(self, rank: u32) -> bool {
        rank == self.0 as u32
    }

    #[inline(always)]
    unsafe fn all(self, incoming: Incoming<'_>, results: Parts) {
        // SAFETY: the caller's contract; the root is a member.
        unsafe { incoming.deliver::<T>(results.at, incoming.batch(self.0 as u32, 1)[0]) }
    }
}

#[derive(Clone, Copy)]
pub struct Fcollect;

impl<T> Receiver<T> for Fcollect {}
impl<T: Pod> Pattern<T> for Fcollect {
    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        call.require_len(dst.len(), team.n_pes(), src.len());
        let bytes = src.len() * size_of::<T>();
        Plan {
            digest: digest(Call::Fcollect, dst, bytes, 0),
            outgoing: Some(Parts::one(src.at)),
            results: Parts::each(dst.at, bytes),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { team, dst, src }: Operands<T>) -> bool {
        in_place(dst.at, team.n_pes(), src.at, team.my_pe(), src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, mut round: Round, call: Operands<T>, in_place: bool) {
        let (Operands { team, dst, src }, group) = (call, round.group);
        let bytes = src.len() * size_of::<T>();
        let own = dst.at + team.my_pe() * bytes;
        // Peers write the other parts once the call has begun.
        let from = if in_place { own } else { src.at };
        // SAFETY: the members agree on the digest, so all have `dst`.
        unsafe {
            if from != src.at {
                group.copy::<T, Streamed>(HERE, from, src.at, bytes);
                group.join();
            }
            round.meet();
            group.copy::<T, Streamed>(round.members, own, from, bytes);
        }
        group.join();
        round.meet();
    }
}

/// Of parts with this many elements.
#[derive(Clone, Copy)]
pub struct Alltoall(pub usize);

impl<T> Receiver<T> for Alltoall {}
impl<T: Pod> Pattern<T> for Alltoall {
    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        call.require_len(src.len(), team.n_pes(), self.0);
        call.require_len(dst.len(), team.n_pes(), self.0);
        let bytes = self.0 * size_of::<T>();
        Plan {
            digest: digest(Call::Alltoall, dst, bytes, 0).with((dst.at == src.at).into()),
            outgoing: Some(Parts::each(src.at, bytes)),
            results: Parts::each(dst.at, bytes),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { dst, src, .. }: Operands<T>) -> bool {
        in_place(dst.at, 1, src.at, 0, src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, mut round: Round, call: Operands<T>, in_place: bool) {
        let (Operands { team, dst, src }, group) = (call, round.group);
        let bytes = self.0 * size_of::<T>();
        round.meet();
        // SAFETY: the members agree on the digest, so all have `dst`, and all or none work in place.
        round.each_in_turn(
            #[inline(always)]
            |rank| unsafe {
                let theirs = round.members.on(rank, dst.at + team.my_pe() * bytes);
                let ours = src.at + rank as usize * bytes;
                if !in_place {
                    return group.copy::<T, Streamed>(HERE, theirs, ours, bytes);
                }
                // Two members trade these parts, and each does that for one half of them.
                let half = (bytes / 2).next_multiple_of(size_of::<Bits>()).min(bytes);
                let (start, len) = if round.rank < rank { (0, half) } else { (half, bytes - half) };
                if round.rank != rank {
                    group.swap::<T>(ours + start, theirs + start, len);
                }
            },
        );
        group.join();
        round.meet();
    }
}

impl Round {
    /// Calls `f` with every rank, going round from our own so that the members do not all
    /// crowd one link.
    #[inline(always)]
    fn each_in_turn(&self, mut f: impl FnMut(u32)) {
        let mut rank = self.rank;
        loop {
            rank = if rank + 1 == self.members.count { 0 } else { rank + 1 };
            f(rank);
            if rank == self.rank {
                return;
            }
        }
    }
}
