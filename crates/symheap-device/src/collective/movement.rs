//! Collectives that only move data.

use core::marker::PhantomData;

use bytemuck::Pod;

use super::packets::{self, Incoming, Receiver, Relay};
use super::piece::{Parts, Piece};
use super::{Digest, Round, in_place, require_len};
use crate::abi::{Call, Fault, PACKETS, PAYLOAD, Terms};
use crate::arch::{self, Global, Streamed};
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
        require_len(team, dst.len(), 1, src.len());
        require(root < team.n_pes(), Fault::NoSuchRoot, root, team.n_pes());
        let (bytes, is_root) = (src.len() * size_of::<T>(), team.my_pe() == root);
        let same = in_place(dst.at, 1, src.at, 0, bytes);
        let digest = digest(Call::Broadcast, src, bytes, root).with(root);
        let outgoing = is_root.then_some(Parts::one(src.at));
        let copy = FromRoot::<T>(root as u32, dst.at, PhantomData);
        // SAFETY: the members agree on the digest, so all have `src`; `dst` is used here only.
        unsafe {
            if self.by_lanes::<T>(team, digest, outgoing, &copy)
                || self.by_hosts(team, digest, [dst.at, src.at], [])
            {
                return;
            }
            let mut round = Round::open(self, team, digest);
            round.count(if is_root { bytes } else { 0 });
            let relay = Relay::to(dst.at, bytes, team.n_pes());
            if relay.is_some() || packets::fit(bytes, team.n_pes()) {
                return round.exchange::<T>(bytes, outgoing, relay, copy);
            }
            round.meet_givers(is_root);
            if !(is_root && same) {
                let from = round.members.on(root as u32, src.at);
                self.copy::<T, Streamed>(HERE, dst.at, from, bytes);
            }
            self.join();
            round.meet();
        }
    }

    /// Puts the members' `src` one after another in every member's `dst`: `shmem_fcollect`.
    /// `src` may be the first part of `dst` or the caller's own.
    #[inline(always)]
    #[track_caller]
    pub fn fcollect<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        require_len(team, dst.len(), team.n_pes(), src.len());
        let bytes = src.len() * size_of::<T>();
        let own = dst.at + team.my_pe() * bytes;
        // Peers write the other parts once the call has begun.
        let from =
            if in_place(dst.at, team.n_pes(), src.at, team.my_pe(), bytes) { own } else { src.at };
        let digest = digest(Call::Fcollect, dst, bytes, 0);
        let (outgoing, place) = (Some(Parts::one(src.at)), Place::<T>::new(dst.at, bytes));
        // SAFETY: the members agree on the digest, so all have `dst`; `src` is used here only.
        unsafe {
            if self.by_lanes::<T>(team, digest, outgoing, &place)
                || self.by_hosts(team, digest, [dst.at, src.at], [])
            {
                return;
            }
            let mut round = Round::open(self, team, digest);
            round.count(bytes);
            if packets::fit(bytes, team.n_pes()) {
                return round.exchange::<T>(bytes, outgoing, None, place);
            }
            if from != src.at {
                self.copy::<T, Streamed>(HERE, from, src.at, bytes);
                self.join();
            }
            round.meet();
            self.copy::<T, Streamed>(round.members, own, from, bytes);
            self.join();
            round.meet();
        }
    }

    /// Sends part `j` of member `i`'s `src` to part `i` of member `j`'s `dst`: `shmem_alltoall`.
    /// Both have an equal part for each member. They may be the same buffer, which is slower.
    #[inline(always)]
    #[track_caller]
    pub fn alltoall<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        self.alltoall_parts(team, dst, src, src.len().checked_div(team.n_pes()).unwrap_or(0));
    }

    /// The same for a caller that knows the length of a `part`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn alltoall_parts<T: Pod>(
        self,
        team: Team,
        dst: View<T>,
        src: View<T>,
        part: usize,
    ) {
        let members = team.n_pes();
        require_len(team, src.len(), members, part);
        require_len(team, dst.len(), members, part);
        let bytes = part * size_of::<T>();
        let same = in_place(dst.at, 1, src.at, 0, members * bytes);
        let digest = digest(Call::Alltoall, dst, bytes, 0).with(same.into());
        let outgoing = |done| Some(Parts { at: src.at + done, apart: bytes });
        let place = |done| Place::<T>::new(dst.at + done, bytes);
        // SAFETY: the members agree on the digest, so all have `dst`; `src` is used here only.
        unsafe {
            if self.by_lanes::<T>(team, digest, outgoing(0), &place(0))
                || self.by_hosts(team, digest, [dst.at, src.at], [])
            {
                return;
            }
            let mut round = Round::open(self, team, digest);
            round.count(bytes);
            let small = packets::fit(bytes, members);
            if small || same {
                let most = if small { bytes } else { PACKETS / members * PAYLOAD };
                let mut done = 0;
                loop {
                    let len = most.min(bytes - done);
                    round.exchange::<T>(len, outgoing(done), None, place(done));
                    done += len;
                    if done == bytes {
                        return;
                    }
                }
            }
            round.meet();
            round.each_in_turn(|rank| {
                let to = round.members.on(rank, dst.at + team.my_pe() * bytes);
                self.copy::<T, Streamed>(HERE, to, src.at + rank as usize * bytes, bytes);
            });
            self.join();
            round.meet();
        }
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
        require_len(team, src_offsets.len(), 1, team.n_pes() + 1);
        require_len(team, dst_offsets.len(), 1, team.n_pes() + 1);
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
        round.meet();
    }
}

/// `reached` is the buffer that peers read or write, and `bytes` are one member's part.
#[inline(always)]
fn digest<T: Pod>(call: Call, reached: View<T>, bytes: usize, root: usize) -> Digest {
    let terms = Terms::moving(bytes, size_of::<T>(), root);
    Digest::of(call).on(terms).with(reached.len() * size_of::<T>()).with(reached.at)
}

/// Puts what each member sends in its part.
struct Place<T>(Parts, PhantomData<T>);

impl<T> Place<T> {
    #[inline(always)]
    fn new(at: usize, apart: usize) -> Self {
        Self(Parts { at, apart }, PhantomData)
    }
}

impl<T> Receiver for Place<T> {
    #[inline(always)]
    unsafe fn all(&self, incoming: Incoming<'_>) {
        // SAFETY: the caller's contract; the batches are of members.
        incoming.round.members.batches(|first, count| unsafe {
            incoming.piece.store::<T>(self.0.from(first), count, incoming.batch(first, count))
        });
    }

    #[inline(always)]
    unsafe fn lane(&self, _: &Round, piece: Piece, sender: Option<u32>, word: u64) {
        if let Some(rank) = sender {
            // SAFETY: the caller's contract.
            unsafe { piece.store_in::<T>(self.0.from(rank).at, word.into()) }
        }
    }
}

/// Puts what the member of a rank sends in the part at an address.
struct FromRoot<T>(u32, usize, PhantomData<T>);

impl<T> Receiver for FromRoot<T> {
    #[inline(always)]
    fn hears(&self, rank: u32) -> bool {
        rank == self.0
    }

    #[inline(always)]
    unsafe fn all(&self, incoming: Incoming<'_>) {
        // SAFETY: the caller's contract; the root is a member.
        unsafe { incoming.deliver::<T>(self.1, incoming.batch(self.0, 1)[0]) }
    }

    #[inline(always)]
    unsafe fn lane(&self, round: &Round, piece: Piece, sender: Option<u32>, word: u64) {
        // SAFETY: the caller's contract.
        unsafe { Place::<T>::new(self.1, 0).lane(round, piece, sender, word) }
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
