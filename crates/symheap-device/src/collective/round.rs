//! The synchronization steps from which all collectives are built.
//!
//! In each step, every member sends every member a header with the step's epoch and the call's
//! digest, and waits for theirs. No member can get more than one step ahead, so two sets of headers
//! and packets are enough. Members that disagree on a call find out from the digest.

use core::panic::Location;

use super::Digest;
use super::members::{BATCH, Members, each};
use crate::abi::{self, Awaited, Fault, Topic};
use crate::arch::{self, Bits, Fence, Global, Load, Ordered, Relaxed, Store, own};
use crate::fault::{self, Site, require};
use crate::observe::Traffic;
use crate::poll::{self, WaitSite};
use crate::{Group, Scope, Team};

const HEADER_BYTES: u32 = 8;
const SCRATCH_BYTES: u32 = (abi::PACKETS * abi::PACKET_BYTES) as u32;

/// The state of one group in one collective.
#[derive(Clone, Copy)]
pub struct Round {
    pub group: Group,
    pub members: Members,
    /// This PE's rank.
    pub rank: u32,
    /// Whether the group is known at compile time to have a thread for each member's header.
    pub has_thread_per_member: bool,
    epoch: u32,
    /// The offset of the team's state in the control block.
    state: u32,
    digest: Digest,
    site: Site,
}

impl Round {
    /// Reads the team's epoch and joins the group, ready for the first step.
    #[inline(always)]
    #[track_caller]
    pub fn open(group: Group, team: Team, digest: Digest) -> Self {
        require(team.is_member(), Fault::NotMember, 0, 0);
        require(team.flags == 0, Fault::TeamWithoutGpu, 0, 0);
        let (members, rank) = (Members::of(team, group.pe.handle), arch::opaque(team.rank));
        let (state, site) = (team.state, Location::caller());
        // SAFETY: a team's state begins with its epoch. All threads read it before they join, and
        // it changes only after that.
        let epoch =
            unsafe { arch::read::<Global, u32, u32>(group.pe.handle.control() | state as usize) };
        group.join();
        Self { group, members, rank, has_thread_per_member: false, epoch, state, digest, site }
    }

    /// In a traced job, counts `bytes` as sent to each member.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn count(&self, bytes: usize) {
        let handle = self.group.pe.handle;
        if handle.counts() {
            core::hint::cold_path();
            self.group.share(
                self.members.count,
                1,
                #[inline(always)]
                |rank| Traffic::sent(bytes).count(handle, self.members.segment(rank) as usize),
            );
        }
    }

    /// A barrier step: afterwards each member sees all that the others' groups did before it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn sync(&mut self) {
        self.meet(true);
        self.finish();
    }

    /// Begins a barrier step, which [`finish`](Self::finish) ends. The step's packets stay valid
    /// until then. Only the members for which `releases` is true release their earlier writes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn meet(&self, releases: bool) {
        self.await_peers::<true>(self.send_header(releases));
    }

    /// The last step of a call. If the members only read from each other, each has already used
    /// what it read, so it is fenced only if they `have_written` to each other.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn close(&mut self, have_written: bool) {
        if !have_written {
            arch::excuse_close_after_pull();
        }
        self.await_peers::<false>(self.send_header(have_written));
        if have_written && self.partner() < self.members.count {
            arch::fence(Fence::Acquire);
        }
        self.finish();
    }

    /// The address of an offset in this PE's control block.
    #[inline(always)]
    pub fn address(&self, offset: u32) -> usize {
        self.group.pe.handle.control() | offset as usize
    }

    /// The offset of this step's packets.
    #[inline(always)]
    pub fn scratch(&self) -> u32 {
        self.state + abi::TEAM_SCRATCH as u32 + self.epoch % 2 * SCRATCH_BYTES
    }

    /// The offset of this step's header from member `rank`.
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

    /// The first rank that the calling thread exchanges headers with, which may be out of range.
    /// The group's last threads handle the headers, so that in a block they run beside the first
    /// threads, which have the data.
    #[inline(always)]
    fn partner(&self) -> u32 {
        self.group.size - 1 - arch::opaque(self.group.rank)
    }

    /// Sends this PE's header, and returns the result of its [`claim`](Self::claim). A warp with no
    /// partner returns `None` after one branch, which leaves the scheduler to the other warps.
    #[inline(always)]
    pub fn send_header(&self, releases: bool) -> Option<u32> {
        if self.group.scope != Scope::Thread && !arch::warp_any(self.partner() < self.members.count)
        {
            return None;
        }
        self.store_headers(releases);
        Some(self.claim())
    }

    /// Waits for the members' headers, given the result of [`send_header`](Self::send_header), and
    /// then stores the team's next epoch.
    #[inline(always)]
    pub fn await_peers<const ORDERED: bool>(&self, claimed: Option<u32>) {
        let Some(claimed) = claimed else { return };
        self.await_headers::<ORDERED>();
        // `opaque` keeps the comparison, and so the wait for the claim, after the polling.
        if arch::opaque(claimed) != self.epoch {
            fault::raise(Fault::Concurrent, 0, 0, self.site);
        }
        if self.partner() == 0 {
            let next = u64::from(self.next_epoch()).into();
            // SAFETY: a team's state begins with its epoch. (If the store came sooner, a fence
            // would wait for it.)
            unsafe { Global::store::<u32>(self.address(self.state), next) };
        }
    }

    /// Stores this PE's header on each member. If it `releases`, that follows all that the group
    /// did.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn store_headers(&self, releases: bool) {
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
        // SAFETY: every member has the team's state at the same offset, with a header for each
        // rank.
        unsafe {
            if self.group.scope == Scope::Thread {
                return self.members.store_all::<Relaxed, u64>(at, header);
            }
            loop {
                Relaxed::store::<u64>(self.members.on(rank, at), header);
                rank += self.group.size;
                if self.has_thread_per_member || rank >= self.members.count {
                    return;
                }
            }
        }
    }

    /// Claims the step, in one thread. Returns the epoch that was due to be claimed, which differs
    /// from ours if another group of this PE is also in a collective of the team.
    #[inline(always)]
    fn claim(&self) -> u32 {
        if self.partner() != 0 {
            return self.epoch;
        }
        // SAFETY: the word is in the team's state.
        unsafe { own::swap(self.address(self.state + abi::TEAM_CLAIM as u32), self.next_epoch()) }
    }

    /// The wrap skips epoch 0, which would look like cleared scratch, and epoch 1, to keep the
    /// parity.
    #[inline(always)]
    fn next_epoch(&self) -> u32 {
        self.epoch.checked_add(1).unwrap_or(2)
    }

    /// Waits for the members' headers and checks their digests. It acquires if `ORDERED`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_headers<const ORDERED: bool>(&self) {
        let hash = self.digest.hash();
        // SAFETY: the team's state has a header for each member, and only members' are polled.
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
                let offset = (rank < self.members.count).then_some(self.header_of(rank));
                let header = if ORDERED {
                    self.poll_in_warp::<Ordered, u64, true>(offset)
                } else {
                    self.poll_in_warp::<Relaxed, u64, true>(offset)
                };
                self.check(rank, offset.map_or(hash, |_| header.0[0] as u32), hash);
                rank += self.group.size;
                if self.has_thread_per_member || !arch::warp_any(rank < self.members.count) {
                    return;
                }
            }
        }
    }

    /// A unit that counts as arrived, for the lanes and batch entries that wait for nothing.
    #[inline(always)]
    fn blank(&self) -> Bits {
        Bits([self.flagged(self.epoch); 2])
    }

    /// Zero if the unit's flags have this step's epoch.
    #[inline(always)]
    fn staleness<U>(&self, Bits([low, high]): Bits) -> u32 {
        let of = |word: u64| (word >> 32) as u32 ^ self.epoch;
        if arch::unit::<U>() == 16 { of(low) | of(high) } else { of(low) }
    }

    /// Polls for `HEADERS`, or else for packets. Packets are sure to arrive once the headers have,
    /// so only a wait for headers records who is missing.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn wait<R, const HEADERS: bool>(&self, ready: impl FnMut() -> Option<R>) -> R {
        let handle = self.group.pe.handle;
        if !HEADERS {
            return poll::spin(handle, Awaited::Packets, ready);
        }
        let topic = Topic::team(self.digest.call as u32, self.state);
        poll::watch(
            handle,
            WaitSite { topic, at: 0, site: self.site },
            ready,
            #[inline(always)]
            |values| {
                let (mut rank, mut missing) = (arch::opaque(0), 0u64);
                while rank < self.members.count {
                    // SAFETY: `rank` is a member, and the team's state has a header for each.
                    let header =
                        unsafe { Relaxed::load::<u64>(self.address(self.header_of(rank))) };
                    missing = if rank % 64 == 0 { 0 } else { missing };
                    missing |= u64::from(self.staleness::<u64>(header) != 0) << (rank % 64);
                    values.set(rank as usize / 64, missing);
                    rank = arch::opaque(rank + 1);
                }
            },
        )
    }

    /// Waits for a flagged unit in each lane that has an offset in `offset`. The whole warp calls
    /// this.
    ///
    /// # Safety
    /// The unit at that offset lies in the team's state.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub unsafe fn poll_in_warp<L: Load, U, const HEADERS: bool>(
        &self,
        offset: Option<u32>,
    ) -> Bits {
        let mut unit = self.blank();
        self.wait::<_, HEADERS>(|| {
            if let Some(offset) = offset {
                // SAFETY: the unit lies in the team's state, which is mapped.
                unit = unsafe { L::load::<U>(self.address(offset)) };
            }
            (!arch::warp_any(self.staleness::<U>(unit) != 0)).then_some(unit)
        })
    }

    /// Waits for a batch of `count` flagged units, `step` bytes apart, with all loads in flight at
    /// once.
    ///
    /// # Safety
    /// The units lie in the team's state.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub unsafe fn poll<U, const HEADERS: bool>(
        &self,
        offset: u32,
        step: u32,
        count: u32,
    ) -> [Bits; BATCH] {
        let mut units = [self.blank(); BATCH];
        self.wait::<_, HEADERS>(|| {
            let offset = arch::opaque(offset);
            each(count, |k| {
                // SAFETY: `k` is below `count`, so the unit lies in the team's state.
                units[k] = unsafe { Relaxed::load::<U>(self.address(offset + k as u32 * step)) }
            });
            let mut stale = 0;
            each(BATCH as u32, |k| stale |= self.staleness::<U>(units[k]));
            (stale == 0).then_some(())
        });
        units
    }

    /// Ends the job if the digest of member `rank` differs from ours.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn check(&self, rank: u32, theirs: u32, ours: u32) {
        if theirs != ours {
            core::hint::cold_path();
            let (theirs, ours) = (theirs & Digest::CALL_BITS, self.digest.call as u32);
            // Empty buffers may have any address. A member whose buffers are not empty reports the
            // mismatch itself.
            if theirs == ours && self.digest.collective_args.bytes == 0 {
                return;
            }
            let who = self.members.segment(arch::opaque(rank)) | theirs << 16 | ours << 24;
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
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn finish(&mut self) {
        self.group.join_at(self.site);
        if self.epoch >= u32::MAX - 1 {
            core::hint::cold_path();
            // A packet that was never overwritten would look current after the epoch wraps, so
            // clear them. No member writes here again before it has our next header, which follows
            // the fence.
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
