//! The steps of a collective.
//!
//! In each step every member sends every member a header of the step's epoch and the call's
//! digest, and awaits theirs. So no member gets more than one step ahead, two sets of places for
//! headers and packets are enough, and members that disagree on a call find out.

use core::panic::Location;

use super::members::{BATCH, Members, each};
use crate::abi::{self, Call, Fault};
use crate::arch::{self, Bits, Fence, Global, Load, Ordered, Relaxed, Store, own};
use crate::fault::{self, Site, require};
use crate::{Group, Scope, Team};

const HEADER_BYTES: u32 = 8;
const SCRATCH_BYTES: u32 = (abi::PACKETS * abi::PACKET_BYTES) as u32;

/// A hash of what all members must agree on.
#[derive(Clone, Copy)]
pub struct Digest {
    call: Call,
    hash: u32,
}

impl Digest {
    const CALL_BITS: u32 = 0xf;

    #[inline(always)]
    pub fn of(call: Call) -> Self {
        Self { call, hash: 0 }
    }

    /// Mixes in the low half of `value`, which for a symmetric address is the same on all PEs.
    #[inline(always)]
    pub fn with(self, value: usize) -> Self {
        Self { hash: (self.hash.rotate_left(15) ^ value as u32).wrapping_mul(0x9e37_79b1), ..self }
    }

    #[inline(always)]
    fn finish(self) -> u32 {
        self.hash & !Self::CALL_BITS | self.call as u32
    }
}

/// One group's part in one collective.
pub struct Round {
    pub group: Group,
    pub members: Members,
    /// This PE's rank.
    pub rank: u32,
    epoch: u32,
    /// Offsets in the control block, like this one of the team's state, are called places.
    state: u32,
    digest: u32,
    site: Site,
}

impl Round {
    /// Joins the group, ready for the first step.
    #[inline(always)]
    #[track_caller]
    pub fn open(group: Group, team: Team, digest: Digest) -> Self {
        require(team.is_member(), Fault::NotMember, 0, 0);
        let (members, rank) = (Members::of(team, group.pe.handle), arch::here(team.rank));
        let (digest, site) = (digest.finish(), Location::caller());
        let mut round = Self { group, members, rank, epoch: 0, state: team.state, digest, site };
        // SAFETY: a team's state begins with its epoch. All threads read it before they join,
        // and it changes after that.
        round.epoch = unsafe { arch::read::<Global, u32, u32>(round.address(round.state)) };
        group.join();
        round
    }

    /// A step after which each member sees all that the others' groups did before it.
    #[inline(always)]
    pub fn meet(&mut self) {
        self.announce::<true>();
        let claimed = self.claim();
        self.await_headers::<true>();
        self.finish(claimed);
    }

    #[inline(always)]
    pub fn address(&self, place: u32) -> usize {
        self.group.pe.handle.control() | place as usize
    }

    /// The place of this step's packets.
    #[inline(always)]
    pub fn scratch(&self) -> u32 {
        self.state + abi::TEAM_SCRATCH as u32 + self.epoch % 2 * SCRATCH_BYTES
    }

    /// The place of this step's header from member `rank`.
    #[inline(always)]
    fn header_of(&self, rank: u32) -> u32 {
        self.state
            + abi::TEAM_HEADERS as u32
            + (self.epoch % 2 * abi::MAX_PES as u32 + rank) * HEADER_BYTES
    }

    /// `data` in the low half of a word, with this step's epoch as the flag in the high half.
    #[inline(always)]
    pub fn flagged(&self, data: u32) -> u64 {
        u64::from(self.epoch) << 32 | u64::from(data)
    }

    /// Calls `f` with each member that the calling thread exchanges headers with. The last
    /// threads do that, so that in a block they run beside the first ones, which have the data.
    #[inline(always)]
    fn each_partner(&self, mut f: impl FnMut(u32)) {
        let mut rank = self.group.size - 1 - self.group.rank;
        while rank < self.members.count {
            f(rank);
            rank += self.group.size;
        }
    }

    /// Sends this PE's header, after all that its group did if `ORDERED`.
    #[inline(always)]
    pub fn announce<const ORDERED: bool>(&self) {
        if self.group.size - self.group.rank > self.members.count {
            return;
        }
        if ORDERED {
            arch::fence(Fence::Release);
        }
        let (at, header) =
            (self.address(self.header_of(self.rank)), self.flagged(self.digest).into());
        // SAFETY: every member has the team's state at the same place.
        unsafe {
            if self.group.scope == Scope::Thread {
                self.members.store_all::<Relaxed, u64>(at, header);
            } else {
                self.each_partner(|rank| Relaxed::store::<u64>(self.members.on(rank, at), header));
            }
        }
    }

    /// Moves the team's epoch on, in one thread. Returns the epoch that was there, which differs
    /// from ours if another group of this PE is in a collective of the team too.
    #[inline(always)]
    pub fn claim(&self) -> u32 {
        if self.group.rank != self.group.size / 2 {
            return self.epoch;
        }
        // SAFETY: a team's state begins with its epoch.
        unsafe { own::swap(self.address(self.state), self.next_epoch()) }
    }

    /// Epoch 0 would look like cleared scratch, and 1 is skipped to keep the parity.
    #[inline(always)]
    fn next_epoch(&self) -> u32 {
        self.epoch.checked_add(1).unwrap_or(2)
    }

    /// Awaits and checks the members' headers, and sees what came before them if `ORDERED`.
    #[inline(always)]
    pub fn await_headers<const ORDERED: bool>(&self) {
        // SAFETY: there is a header for each member.
        unsafe {
            if self.group.scope != Scope::Thread {
                return self.each_partner(
                    #[inline(always)]
                    |rank| {
                        let place = self.header_of(rank);
                        let headers = if ORDERED {
                            self.poll::<Ordered, u64>(place, 0, 1)
                        } else {
                            self.poll::<Relaxed, u64>(place, 0, 1)
                        };
                        self.check(rank, headers[0].0[0]);
                    },
                );
            }
            self.members.batches(
                #[inline(always)]
                |first, count| {
                    let headers =
                        self.poll::<Relaxed, u64>(self.header_of(first), HEADER_BYTES, count);
                    each(BATCH as u32, |k| self.check(first + k as u32, headers[k].0[0]));
                },
            );
        }
        if ORDERED {
            arch::fence(Fence::Acquire);
        }
    }

    /// Awaits a batch of `count` flagged units, `step` bytes apart, all at once. The rest of the
    /// batch reads as our own header.
    ///
    /// # Safety
    /// They lie in the team's state.
    #[inline(always)]
    pub unsafe fn poll<L: Load, U>(&self, place: u32, step: u32, count: u32) -> [Bits; BATCH] {
        let mut units = [Bits([self.flagged(self.digest); 2]); BATCH];
        fault::spin(
            self.group.pe.handle,
            #[inline(always)]
            || {
                let place = arch::here(place);
                // SAFETY: the caller's contract.
                each(count, |k| {
                    units[k] = unsafe { L::load::<U>(self.address(place + k as u32 * step)) }
                });
                let mut stale = 0;
                each(BATCH as u32, |k| {
                    let [low, high] = units[k].0.map(|word| (word >> 32) as u32 ^ self.epoch);
                    stale |= if arch::unit::<U>() == 16 { low | high } else { low };
                });
                (stale == 0).then_some(())
            },
        );
        units
    }

    #[inline(always)]
    fn check(&self, rank: u32, header: u64) {
        if header as u32 != self.digest {
            let calls = header as u32 & Digest::CALL_BITS | (self.digest & Digest::CALL_BITS) << 8;
            fault::raise(Fault::Mismatch, rank as usize, calls as usize, self.site);
        }
    }

    /// Ends a step, joining the group. `claimed` is what [`claim`](Self::claim) returned.
    #[inline(always)]
    pub fn finish(&mut self, claimed: u32) {
        // `here` keeps the comparison, and so the wait for the claim, after the polling.
        if arch::here(claimed) != self.epoch {
            fault::raise(Fault::Concurrent, 0, 0, self.site);
        }
        self.group.join();
        if self.epoch >= u32::MAX - 1 {
            // A packet that was never overwritten would look current after the wrap. No member
            // writes here again before it has our next header, which follows the fence.
            self.group.share(SCRATCH_BYTES, abi::PACKET_BYTES as u32, |offset| {
                // SAFETY: the offset is within the step's packets.
                unsafe {
                    Relaxed::store::<Bits>(self.address(self.scratch() + offset), Bits::default())
                }
            });
            arch::fence(Fence::Release);
            self.group.join();
        }
        self.epoch = self.next_epoch();
    }
}
