//! The steps of a collective.
//!
//! In each step every member sends every member a header of the step's epoch and the call's
//! digest, and awaits theirs. So no member gets more than one step ahead, two sets of places for
//! headers and packets are enough, and members that disagree on a call find out.

use core::panic::Location;

use crate::abi::{self, Call, Fault};
use crate::arch::{self, Bits, Fence, Global, Load, Ordered, Relaxed, Store, own};
use crate::copy::Target;
use crate::fault::{self, Site, require};
use crate::{Group, Scope, Team};

/// Members whose words one thread has in flight at once.
pub const BATCH: usize = 8;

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

/// The members of a team, as distances between addresses.
#[derive(Clone, Copy)]
pub struct Members {
    /// From this PE to the member of rank 0.
    first: usize,
    /// From each member to the next.
    pub step: usize,
    pub count: usize,
}

impl Members {
    /// The address on member `rank` of this PE's symmetric address `at`.
    #[inline(always)]
    pub fn on(self, rank: usize, at: usize) -> usize {
        at.wrapping_add(self.first).wrapping_add(self.step.wrapping_mul(rank))
    }

    /// Calls `f` with the first rank and the size of each batch of members.
    #[inline(always)]
    pub fn batches(self, mut f: impl FnMut(usize, usize)) {
        let mut first = 0u32;
        loop {
            f(first as usize, (self.count as u32 - first).min(BATCH as u32) as usize);
            first += BATCH as u32;
            if first >= self.count as u32 {
                return;
            }
        }
    }

    /// Stores `bits` at `at` on every member.
    ///
    /// # Safety
    /// As for [`Store::store`], on each of them.
    #[inline(always)]
    pub unsafe fn store_all<S: Store, U>(self, at: usize, bits: Bits) {
        self.batches(
            #[inline(always)]
            |first, count| {
                unroll!(k in [0 1 2 3 4 5 6 7] {
                    if k < count {
                        // SAFETY: the caller's contract.
                        unsafe { S::store::<U>(self.on(first + k, at), bits) };
                    }
                });
            },
        );
    }
}

impl Target for Members {
    #[inline(always)]
    unsafe fn store<U>(self, at: usize, bits: Bits) {
        // SAFETY: the caller's contract.
        unsafe { self.store_all::<Global, U>(at, bits) }
    }
}

/// One group's part in one collective.
pub struct Round {
    pub group: Group,
    pub members: Members,
    /// This PE's rank.
    pub rank: usize,
    pub epoch: u32,
    state: usize,
    digest: u32,
    site: Site,
}

impl Round {
    /// Joins the group, ready for the first step.
    #[inline(always)]
    #[track_caller]
    pub fn open(group: Group, team: Team, digest: Digest) -> Self {
        require(team.is_member(), Fault::NotMember, 0, 0);
        let handle = group.pe.handle;
        let state = handle.control() + team.state as usize;
        // SAFETY: a team's state begins with its epoch. All threads read it before they join,
        // and it changes after that.
        let epoch = unsafe { arch::read::<Global, u32, u32>(state) };
        group.join();
        let members = Members {
            first: handle.distance(-(team.rank as i32) * team.stride),
            step: handle.distance(team.stride),
            count: team.n_pes(),
        };
        let (digest, site) = (digest.finish(), Location::caller());
        Self { group, members, rank: team.my_pe(), epoch, state, digest, site }
    }

    /// A step after which each member sees all that the others' groups did before it.
    #[inline(always)]
    pub fn meet(&mut self) {
        self.announce::<true>();
        let claimed = self.claim();
        self.await_headers::<true>();
        self.finish(claimed);
    }

    /// The address of this step's packets.
    #[inline(always)]
    pub fn scratch(&self) -> usize {
        self.state + abi::TEAM_SCRATCH + self.parity() * abi::PACKETS * abi::PACKET_BYTES
    }

    #[inline(always)]
    fn parity(&self) -> usize {
        (self.epoch & 1) as usize
    }

    #[inline(always)]
    fn header_of(&self, rank: usize) -> usize {
        self.state + abi::TEAM_HEADERS + (self.parity() * abi::MAX_PES + rank) * size_of::<u64>()
    }

    /// `data` in the low half of a word, with this step's epoch as the flag in the high half.
    #[inline(always)]
    pub fn flagged(&self, data: u32) -> u64 {
        u64::from(self.epoch) << 32 | u64::from(data)
    }

    #[inline(always)]
    pub fn is_current(&self, word: u64) -> bool {
        (word >> 32) as u32 == self.epoch
    }

    /// Calls `f` with each member that the calling thread exchanges headers with. The last
    /// threads do that, so that in a block they run beside the first ones, which have the data.
    #[inline(always)]
    fn each_partner(&self, mut f: impl FnMut(usize)) {
        let size = self.group.size() as u32;
        let mut rank = size - 1 - self.group.rank() as u32;
        while rank < self.members.count as u32 {
            f(rank as usize);
            rank += size;
        }
    }

    /// Sends this PE's header, after all that its group did if `ORDERED`.
    #[inline(always)]
    pub fn announce<const ORDERED: bool>(&self) {
        let (place, header) = (self.header_of(self.rank), self.flagged(self.digest).into());
        // SAFETY: every member has the team's state at the same place.
        unsafe {
            if ORDERED && self.group.size() - self.group.rank() <= self.members.count {
                arch::fence(Fence::Release);
            }
            if self.group.scope == Scope::Thread {
                self.members.store_all::<Relaxed, u64>(place, header);
            } else {
                self.each_partner(|rank| {
                    Relaxed::store::<u64>(self.members.on(rank, place), header)
                });
            }
        }
    }

    /// Moves the team's epoch on, in one thread. Returns the epoch that was there, which differs
    /// from ours if another group of this PE is in a collective of the team too.
    #[inline(always)]
    pub fn claim(&self) -> u32 {
        if self.group.rank() != self.group.size() / 2 {
            return self.epoch;
        }
        // SAFETY: a team's state begins with its epoch.
        unsafe { own::swap(self.state, self.next_epoch()) }
    }

    /// Epoch 0 would look like cleared scratch, and 1 is skipped to keep the parity.
    #[inline(always)]
    fn next_epoch(&self) -> u32 {
        self.epoch.checked_add(1).unwrap_or(2)
    }

    /// Awaits and checks the members' headers, and sees what came before them if `ORDERED`.
    #[inline(always)]
    pub fn await_headers<const ORDERED: bool>(&self) {
        if self.group.scope == Scope::Thread {
            self.members.batches(
                #[inline(always)]
                |first, count| {
                    // SAFETY: there is a header for each member.
                    let headers =
                        unsafe { self.poll::<u64>(self.header_of(first), size_of::<u64>(), count) };
                    unroll!(k in [0 1 2 3 4 5 6 7] {
                        self.check(first + k, headers[k].0[0]);
                    });
                },
            );
            if ORDERED {
                arch::fence(Fence::Acquire);
            }
            return;
        }
        self.each_partner(
            #[inline(always)]
            |rank| {
                let place = self.header_of(rank);
                let header = fault::spin(self.group.pe.handle, || {
                    // SAFETY: there is a header for each member.
                    let Bits([header, _]) = unsafe {
                        if ORDERED {
                            Ordered::load::<u64>(place)
                        } else {
                            Relaxed::load::<u64>(place)
                        }
                    };
                    self.is_current(header).then_some(header)
                });
                self.check(rank, header);
            },
        );
    }

    /// Awaits `count` flagged units, `step` bytes apart, all at once. The rest of the batch reads
    /// as our own header.
    ///
    /// # Safety
    /// They lie in the team's state.
    #[inline(always)]
    pub unsafe fn poll<U>(&self, at: usize, step: usize, count: usize) -> [Bits; BATCH] {
        fault::spin(
            self.group.pe.handle,
            #[inline(always)]
            || {
                let mut units = [Bits([self.flagged(self.digest); 2]); BATCH];
                let mut arrived = true;
                unroll!(k in [0 1 2 3 4 5 6 7] {
                    if k < count {
                        // SAFETY: the caller's contract.
                        units[k] = unsafe { Relaxed::load::<U>(at + k * step) };
                    }
                });
                unroll!(k in [0 1 2 3 4 5 6 7] {
                    let Bits([low, high]) = units[k];
                    arrived &= self.is_current(low) & (arch::unit::<U>() < 16 || self.is_current(high));
                });
                arrived.then_some(units)
            },
        )
    }

    #[inline(always)]
    fn check(&self, rank: usize, header: u64) {
        if header as u32 != self.digest {
            let calls = header as u32 & Digest::CALL_BITS | (self.digest & Digest::CALL_BITS) << 8;
            fault::raise(Fault::Mismatch, rank, calls as usize, self.site);
        }
    }

    /// Ends a step, joining the group. `claimed` is what [`claim`](Self::claim) returned.
    #[inline(always)]
    pub fn finish(&mut self, claimed: u32) {
        if claimed != self.epoch {
            fault::raise(Fault::Concurrent, 0, 0, self.site);
        }
        self.group.join();
        if self.epoch >= u32::MAX - 1 {
            // A packet that was never overwritten would look current after the wrap. No member
            // writes here again before it has our next header, which follows the fence.
            let scratch = self.scratch();
            self.group.share(abi::PACKETS * abi::PACKET_BYTES, abi::PACKET_BYTES, |offset| {
                // SAFETY: the offset is within the step's packets.
                unsafe { Relaxed::store::<Bits>(scratch + offset, Bits::default()) }
            });
            arch::fence(Fence::Release);
            self.group.join();
        }
        self.epoch = self.next_epoch();
    }
}
