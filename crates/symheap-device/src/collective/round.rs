//! The steps of a collective.
//!
//! In each step every member sends every member a header of the step's epoch and the call's
//! digest, and awaits theirs. So no member gets more than one step ahead, two sets of places for
//! headers and packets are enough, and members that disagree on a call find out.

use core::panic::Location;

use super::Digest;
use super::members::{BATCH, Members, each};
use crate::abi::{self, Awaited, Fault, Topic};
use crate::arch::{self, Bits, Fence, Global, Load, Ordered, Relaxed, Store, own};
use crate::fault::{self, Site, require};
use crate::observe::Traffic;
use crate::poll::{self, Subject};
use crate::{Group, Scope, Team};

const HEADER_BYTES: u32 = 8;
const SCRATCH_BYTES: u32 = (abi::PACKETS * abi::PACKET_BYTES) as u32;

/// One group's part in one collective.
#[derive(Clone, Copy)]
pub struct Round {
    pub group: Group,
    pub members: Members,
    /// This PE's rank.
    pub rank: u32,
    epoch: u32,
    /// Offsets in the control block, like this one of the team's state, are called places.
    state: u32,
    digest: Digest,
    site: Site,
}

impl Round {
    /// Joins the group, ready for the first step.
    #[inline(always)]
    #[track_caller]
    pub fn open(group: Group, team: Team, digest: Digest) -> Self {
        let mut round = Self::resume(group, team, digest, 0);
        // SAFETY: a team's state begins with its epoch. All threads read it before they join,
        // and it changes after that.
        round.epoch = unsafe { arch::read::<Global, u32, u32>(round.address(round.state)) };
        group.join();
        round
    }

    /// The same for a group that has read the team's `epoch`, and joins by itself.
    #[inline(always)]
    #[track_caller]
    pub fn resume(group: Group, team: Team, digest: Digest, epoch: u32) -> Self {
        require(team.is_member(), Fault::NotMember, 0, 0);
        require(team.flags == 0, Fault::TeamWithoutGpu, 0, 0);
        let (members, rank) = (Members::of(team, group.pe.handle), arch::here(team.rank));
        Self { group, members, rank, epoch, state: team.state, digest, site: Location::caller() }
    }

    /// In a traced job, counts `bytes` as sent to each member.
    #[inline(always)]
    pub fn count(&self, bytes: usize) {
        let handle = self.group.pe.handle;
        if handle.counts() {
            core::hint::cold_path();
            self.group.share(
                self.members.count,
                1,
                #[inline(always)]
                |rank| Traffic::sent(bytes).count(handle, self.members.slot(rank) as usize),
            );
        }
    }

    /// That of the next step.
    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// A step after which each member sees all that the others' groups did before it.
    #[inline(always)]
    pub fn meet(&mut self) {
        self.meet_givers(true);
    }

    /// The same for one of several groups of a PE, of which one `leads` and the others listen.
    /// Until they have all begun, the step is not `recorded`, so no packet may follow.
    #[inline(always)]
    pub fn meet_if(&mut self, leads: bool, recorded: bool) {
        self.await_offers::<true>(self.offer(leads.then_some(true)), recorded);
        if recorded {
            return self.finish();
        }
        self.epoch = self.next_epoch();
    }

    /// A step after which each member sees all that was done before it by the groups that `give`.
    #[inline(always)]
    pub fn meet_givers(&mut self, gives: bool) {
        self.await_offers::<true>(self.offer(Some(gives)), true);
        self.finish();
    }

    /// The last step of a call in which the members only read from each other. Each has used all
    /// that it read, so nothing is fenced.
    #[inline(always)]
    pub fn part(&mut self) {
        self.await_offers::<false>(self.offer(Some(false)), true);
        self.finish();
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

    /// The first member that the calling thread exchanges headers with, if there are that many.
    /// The last threads do that, so that in a block they run beside the first, which have the data.
    #[inline(always)]
    fn partner(&self) -> u32 {
        self.group.size - 1 - arch::here(self.group.rank)
    }

    /// Sends this PE's header unless `releases` is `None`, and returns its [`claim`](Self::claim).
    /// A warp with no partner gets `None` in one branch, and so leaves the scheduler to the others.
    #[inline(always)]
    pub fn offer(&self, releases: Option<bool>) -> Option<u32> {
        if self.group.scope != Scope::Thread && !arch::go_on(self.partner() < self.members.count) {
            return None;
        }
        let Some(releases) = releases else { return Some(self.epoch) };
        self.announce(releases);
        Some(self.claim())
    }

    /// Awaits the members' headers after our `offer`. If it `records`, the team is then at its next step.
    #[inline(always)]
    pub fn await_offers<const ORDERED: bool>(&self, offer: Option<u32>, records: bool) {
        let Some(claimed) = offer else {
            // This warp may wait for nothing but the others, which trap when the job has failed.
            return poll::checkpoint(self.group.pe.handle);
        };
        self.await_headers::<ORDERED>();
        // `here` keeps the comparison, and so the wait for the claim, after the polling.
        if arch::here(claimed) != self.epoch {
            fault::raise(Fault::Concurrent, 0, 0, self.site);
        }
        if records && self.partner() == 0 {
            let next = u64::from(self.next_epoch()).into();
            // SAFETY: a team's state begins with its epoch. Any sooner, a fence would wait for this.
            unsafe { Global::store::<u32>(self.address(self.state), next) };
        }
    }

    /// Sends this PE's header, after all that its group did if it `releases`.
    #[inline(always)]
    fn announce(&self, releases: bool) {
        let mut rank = self.partner();
        if rank >= self.members.count {
            return;
        }
        if releases {
            arch::fence(Fence::Release);
        } else {
            arch::after_used_loads();
        }
        let (at, header) =
            (self.address(self.header_of(self.rank)), self.flagged(self.digest.hash()).into());
        // SAFETY: every member has the team's state at the same place.
        unsafe {
            if self.group.scope == Scope::Thread {
                return self.members.store_all::<Relaxed, u64>(at, header);
            }
            while rank < self.members.count {
                Relaxed::store::<u64>(self.members.on(rank, at), header);
                rank += self.group.size;
            }
        }
    }

    /// Claims the step, in one thread. Returns the epoch that was to be claimed next, which
    /// differs from ours if another group of this PE is in a collective of the team too.
    #[inline(always)]
    fn claim(&self) -> u32 {
        if self.partner() != 0 {
            return self.epoch;
        }
        // SAFETY: the word is in the team's state.
        unsafe { own::swap(self.address(self.state + abi::TEAM_CLAIM as u32), self.next_epoch()) }
    }

    /// Epoch 0 would look like cleared scratch, and 1 is skipped to keep the parity.
    #[inline(always)]
    fn next_epoch(&self) -> u32 {
        self.epoch.checked_add(1).unwrap_or(2)
    }

    /// Awaits and checks the members' headers, and sees what came before them if `ORDERED`.
    #[inline(always)]
    fn await_headers<const ORDERED: bool>(&self) {
        let hash = self.digest.hash();
        // SAFETY: there is a header for each member.
        unsafe {
            if self.group.scope == Scope::Thread {
                self.members.batches(|first, count| {
                    let headers =
                        self.poll::<u64, true>(self.header_of(first), HEADER_BYTES, count);
                    each(count, |k| self.check(first + k as u32, headers[k].0[0] as u32, hash));
                });
                if ORDERED {
                    arch::fence(Fence::Acquire);
                }
                return;
            }
            let mut rank = self.partner();
            loop {
                let place = (rank < self.members.count).then_some(self.header_of(rank));
                let header = if ORDERED {
                    self.poll_in_warp::<Ordered, u64, true>(place)
                } else {
                    self.poll_in_warp::<Relaxed, u64, true>(place)
                };
                self.check(rank, place.map_or(hash, |_| header.0[0] as u32), hash);
                rank += self.group.size;
                if !arch::go_on(rank < self.members.count) {
                    return;
                }
            }
        }
    }

    /// What a lane or a part of a batch that awaits nothing reads as.
    #[inline(always)]
    fn blank(&self) -> Bits {
        Bits([self.flagged(self.epoch); 2])
    }

    /// Zero if the flags of a unit are this step's.
    #[inline(always)]
    fn staleness<U>(&self, Bits([low, high]): Bits) -> u32 {
        let of = |word: u64| (word >> 32) as u32 ^ self.epoch;
        if arch::unit::<U>() == 16 { of(low) | of(high) } else { of(low) }
    }

    /// Polls for `HEADERS`, or for packets. Those are sure to come once the headers have.
    #[inline(always)]
    fn wait<R, const HEADERS: bool>(&self, ready: impl FnMut() -> Option<R>) -> R {
        let handle = self.group.pe.handle;
        if !HEADERS {
            return poll::spin(handle, Awaited::Packets, ready);
        }
        let topic = Topic::team(self.digest.call as u32, self.state);
        poll::watch(
            handle,
            Subject { topic, at: 0, site: self.site },
            ready,
            #[inline(always)]
            |values| {
                let (mut rank, mut missing) = (arch::here(0), 0u64);
                while rank < self.members.count {
                    // SAFETY: there is a header for each member.
                    let header =
                        unsafe { Relaxed::load::<u64>(self.address(self.header_of(rank))) };
                    missing = if rank % 64 == 0 { 0 } else { missing };
                    missing |= u64::from(self.staleness::<u64>(header) != 0) << (rank % 64);
                    values.set(rank as usize / 64, missing);
                    rank = arch::here(rank + 1);
                }
            },
        )
    }

    /// Awaits a flagged unit in each lane that has a `place`. The whole warp calls this.
    ///
    /// # Safety
    /// The unit lies in the team's state.
    #[inline(always)]
    pub unsafe fn poll_in_warp<L: Load, U, const HEADERS: bool>(&self, place: Option<u32>) -> Bits {
        let mut unit = self.blank();
        self.wait::<_, HEADERS>(|| {
            if let Some(place) = place {
                // SAFETY: the caller's contract.
                unit = unsafe { L::load::<U>(self.address(place)) };
            }
            (!arch::go_on(self.staleness::<U>(unit) != 0)).then_some(unit)
        })
    }

    /// Awaits a batch of `count` flagged units, `step` bytes apart, all at once.
    ///
    /// # Safety
    /// They lie in the team's state.
    #[inline(always)]
    pub unsafe fn poll<U, const HEADERS: bool>(
        &self,
        place: u32,
        step: u32,
        count: u32,
    ) -> [Bits; BATCH] {
        let mut units = [self.blank(); BATCH];
        self.wait::<_, HEADERS>(|| {
            let place = arch::here(place);
            each(count, |k| {
                // SAFETY: the caller's contract.
                units[k] = unsafe { Relaxed::load::<U>(self.address(place + k as u32 * step)) }
            });
            let mut stale = 0;
            each(BATCH as u32, |k| stale |= self.staleness::<U>(units[k]));
            (stale == 0).then_some(())
        });
        units
    }

    #[inline(always)]
    fn check(&self, rank: u32, theirs: u32, ours: u32) {
        if theirs != ours {
            core::hint::cold_path();
            let (theirs, ours) = (theirs & Digest::CALL_BITS, self.digest.call as u32);
            // Empty buffers may be anywhere. A member whose buffers are not empty objects by itself.
            if theirs == ours && self.digest.collective_args.bytes == 0 {
                return;
            }
            let who = self.members.slot(arch::here(rank)) | theirs << 16 | ours << 24;
            let detail = (self.digest.collective_args.detail as usize) << 32;
            fault::raise(
                Fault::Mismatch,
                who as usize | detail,
                self.digest.collective_args.bytes,
                self.site,
            );
        }
    }

    /// Ends a step, joining the group.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.group.join_at(self.site);
        if self.epoch >= u32::MAX - 1 {
            core::hint::cold_path();
            // A packet that was never overwritten would look current after the wrap. No member
            // writes here again before it has our next header, which follows the fence.
            self.group.share(SCRATCH_BYTES, abi::PACKET_BYTES as u32, |offset| {
                // SAFETY: the offset is within the step's packets.
                unsafe {
                    Relaxed::store::<Bits>(self.address(self.scratch() + offset), Bits::default())
                }
            });
            arch::fence(Fence::Release);
            self.group.join_at(self.site);
        }
        self.epoch = self.next_epoch();
    }
}
