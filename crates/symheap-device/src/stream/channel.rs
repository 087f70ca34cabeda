//! A channel: the state through which one block of each member synchronizes with the others.
//!
//! In a step, one warp of each block sends every member a header with the step's epoch and
//! the call's digest, and waits for theirs. No member can get more than one step ahead, so two sets
//! of headers are enough. A channel's epochs stay in device memory, so a graph can be replayed.
//!
//! | offset | contents |
//! |---|---|
//! | 0 | the epoch of the next step, and that of the next call that sends packets |
//! | 8 | a copy of the first, which a block swaps out to detect concurrent calls |
//! | 12 | in a first channel, the count of blocks that have finished |
//! | 128 | two headers for each member |
//! | after those | the packets of even and of odd epochs |
//!
//! Only the channel's own PE uses the words before the headers. They stay in its GPU's control block
//! even if the rest is in host memory, where each access would cross the bus.

use core::panic::Location;

use super::argument::Argument;
use crate::abi::{self, Awaited, Call, CollectiveArgs, Fault, Handle, Topic};
use crate::arch::{self, Bits, Fence, Load, Relaxed, Store, WARP, own};
use crate::collective::{Digest, Members};
use crate::poll::{self, WaitSite};
use crate::{Team, fault};

const CLAIM: usize = 8;
const LINE: u32 = 128;
const HEADER_BYTES: u32 = 32;

/// The channels of a launch, and the call that it makes on them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Channels {
    /// The members.
    pub team: Team,
    /// The offset of the first channel in this PE's control block.
    pub own: u32,
    /// Its offset on the other members.
    pub theirs: u32,
    /// The size of a channel.
    pub bytes: u32,
    /// The [high half](Self::home) of the address of the control block in the GPU's memory. In a
    /// staged team, the launch's handle names a copy in host memory.
    pub home: u32,
    /// Whether each block adds itself to the count at [`FINISHED`](Self::FINISHED). A call on
    /// another stream waits for that count.
    pub is_counted: bool,
    /// Whether the stream's next kernel may start once all members have come, if it asked to.
    pub admits: bool,
    /// Which call it is.
    pub call: Call,
    /// The hash of what the members must agree on.
    pub digest: u32,
    /// The arguments that an error message names.
    pub collective_args: CollectiveArgs,
}

impl Channels {
    /// The offset in the first channel of its count of finished blocks.
    pub const FINISHED: usize = 12;

    /// The short form of a control block's address. With it, all that locates a channel's epochs fits
    /// the first cache line of the kernel's argument, and a second miss would add 0.1 us to a call.
    pub fn home(control: usize) -> u32 {
        (control / abi::SEGMENT_ALIGN) as u32
    }

    /// The size of the headers and all before them, in a channel of `members`.
    #[inline(always)]
    pub fn overhead(members: u32) -> u32 {
        LINE + (2 * members * HEADER_BYTES).next_multiple_of(LINE)
    }

    /// Lets the stream's next kernel start. All threads call this, and only once all members have come:
    /// that kernel could otherwise take the multiprocessors that a peer needs.
    #[inline(always)]
    pub(super) fn admit_later_grids(&self) {
        if self.admits {
            arch::admit_later_grids();
        }
    }

    /// The bytes of a channel that packets can use.
    #[inline(always)]
    pub fn scratch_bytes(&self) -> u32 {
        self.bytes.saturating_sub(Self::overhead(self.team.size))
    }
}

/// What a header carries besides the digest: two numbers below 2^48.
pub type Payload = [u64; 2];

/// One block's state of its channel.
pub struct Channel {
    of: Argument<Channels>,
    pub handle: Handle,
    /// The channel's number.
    pub index: u32,
    /// Whether it is known at compile time to be a team's, whose members are evenly spaced and fit a warp.
    pub is_simple: bool,
    /// The two epochs as they are stored: as distances from the first, so that zeroed memory is a new
    /// channel. They are converted where they are used, so that nothing waits for them sooner.
    stored: [u32; 2],
}

/// The stored form of the next epoch. The wrap skips epoch 0, which would look like cleared scratch,
/// and epoch 1, to keep the parity.
#[inline(always)]
fn advance(stored: u32) -> u32 {
    stored.wrapping_add(if stored == u32::MAX - abi::FIRST_EPOCH { 3 } else { 1 })
}

/// A packet of the 8 bytes `data`. Each of its words has `flag` in the high half.
#[inline(always)]
pub fn packet(data: u64, flag: u32) -> Bits {
    Bits([data as u32, (data >> 32) as u32].map(|half| u64::from(flag) << 32 | u64::from(half)))
}

/// The data of a packet.
#[inline(always)]
pub fn data_of(Bits([low, high]): Bits) -> u64 {
    high << 32 | u64::from(low as u32)
}

/// Zero if both words of a packet have `flag`.
#[inline(always)]
pub fn staleness(Bits([low, high]): Bits, flag: u32) -> u32 {
    (low >> 32) as u32 ^ flag | (high >> 32) as u32 ^ flag
}

/// The calling thread's number in its block, which has one dimension.
#[inline(always)]
pub fn thread_rank() -> u32 {
    arch::thread_index().x as u32
}

/// The threads of the block, a whole number of warps.
#[inline(always)]
pub fn threads() -> u32 {
    arch::block_dim().x as u32
}

/// The calling thread's number in its warp.
#[inline(always)]
pub fn lane() -> u32 {
    thread_rank() % WARP
}

impl Channel {
    /// Channel `index`, whose epochs are not known until it is [opened](Self::open).
    #[inline(always)]
    pub fn new(handle: Handle, of: Argument<Channels>, index: u32) -> Self {
        Self { of, handle, index, is_simple: false, stored: [0; 2] }
    }

    /// The channels of the launch.
    #[inline(always)]
    pub fn of(&self) -> Channels {
        self.of.get()
    }

    /// Waits for the stream's earlier kernels, and reads the epochs.
    ///
    /// # Safety
    /// All members have the channel, and zeroed it before its first use.
    #[inline(always)]
    pub unsafe fn open(&mut self) {
        let at = self.private();
        arch::await_earlier_grids();
        // SAFETY: a channel begins with its epochs. They change only after a barrier of the block.
        let stored = unsafe { Relaxed::load::<u64>(at) }.0[0];
        self.stored = [stored as u32, (stored >> 32) as u32];
    }

    /// The epoch of the next step.
    #[inline(always)]
    fn epoch(&self) -> u32 {
        self.stored[0].wrapping_add(abi::FIRST_EPOCH)
    }

    /// The flag of this call's packets.
    #[inline(always)]
    pub fn packet_epoch(&self) -> u32 {
        self.stored[1].wrapping_add(abi::FIRST_EPOCH)
    }

    #[inline(always)]
    pub fn members(&self) -> Members {
        let members = Members::of(self.of().team, self.handle);
        if self.is_simple { members.evenly_spaced() } else { members }
    }

    /// This PE's rank.
    #[inline(always)]
    pub fn rank(&self) -> u32 {
        self.of().team.rank
    }

    /// The number of members.
    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.of().team.size
    }

    /// The address of `offset` in this PE's channel.
    #[inline(always)]
    pub fn own(&self, offset: u32) -> usize {
        self.handle.control() | (self.of().own + self.index * self.of().bytes + offset) as usize
    }

    /// The address of `offset` in the control block in the GPU's memory.
    #[inline(always)]
    pub fn at_home(&self, offset: u32) -> usize {
        self.of().home as usize * abi::SEGMENT_ALIGN + offset as usize
    }

    /// The address of the words that only this PE uses.
    #[inline(always)]
    pub fn private(&self) -> usize {
        self.at_home(self.of().own + self.index * self.of().bytes)
    }

    /// This PE's address for the place where member `rank` has `offset` of its channel.
    #[inline(always)]
    pub fn as_on(&self, rank: u32, offset: u32) -> usize {
        let apart = if self.is_simple || rank == self.rank() {
            0
        } else {
            self.of().theirs.wrapping_sub(self.of().own)
        };
        self.handle.control() | (self.own(offset) as u32).wrapping_add(apart) as usize
    }

    /// In one warp, calls `f` with the calling lane's share of the ranks.
    #[inline(always)]
    pub fn each_rank(&self, mut f: impl FnMut(u32)) {
        let mut rank = lane();
        while rank < self.size() {
            f(rank);
            if self.is_simple {
                return;
            }
            rank += WARP;
        }
    }

    /// Marks the channel as in use, in one warp. Returns what [`check_claim`](Self::check_claim)
    /// takes, so that nothing waits for the answer until then.
    #[inline(always)]
    pub fn claim(&self) -> [u32; 2] {
        let expected = self.stored[0];
        if lane() != 0 {
            return [expected; 2];
        }
        // Epoch 0 is never used, so its distance from the first marks a channel that is in use.
        // SAFETY: the word is in the channel.
        [expected, unsafe { own::swap(self.private() + CLAIM, abi::FIRST_EPOCH.wrapping_neg()) }]
    }

    /// Ends the job if another launch has used the channel since this one read its epochs.
    #[inline(always)]
    pub fn check_claim(&self, [expected, found]: [u32; 2]) {
        fault::require(arch::opaque(found) == expected, Fault::Concurrent, 0, 0);
    }

    #[inline(always)]
    fn header_of(&self, rank: u32) -> u32 {
        LINE + (self.epoch() % 2 * self.size() + rank) * HEADER_BYTES
    }

    #[inline(always)]
    fn digest(&self) -> u32 {
        self.of().digest & !Digest::CALL_BITS | self.of().call as u32 & Digest::CALL_BITS
    }

    /// In one warp, sends each member its header. If it `releases`, they follow all that the
    /// block did before its last barrier.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn send_headers(&self, releases: bool, payload: impl Fn(u32) -> Payload) {
        if releases {
            arch::fence(Fence::Release);
        } else {
            arch::after_used_loads();
        }
        self.each_rank(|rank| {
            let ([a, b], at) = (
                payload(rank),
                self.members().on(rank, self.as_on(rank, self.header_of(self.rank()))),
            );
            let first = u64::from(self.digest()) | a << 32;
            // SAFETY: every member's channel has a header for each rank.
            unsafe {
                Relaxed::store::<Bits>(at, packet(first, self.epoch()));
                Relaxed::store::<Bits>(at + 16, packet(a >> 32 | b << 16, self.epoch()));
            }
        });
    }

    /// In one warp, waits for each member's header, and gives `take` its rank and payload. It
    /// acquires if `ORDERED`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn await_headers<const ORDERED: bool>(&self, mut take: impl FnMut(u32, Payload)) {
        let is_pair = !self.is_simple && self.of().call == Call::SendRecv;
        let topic = match is_pair {
            true => Topic::of(Awaited::Peer),
            false => Topic::team(self.of().call as u32, self.of().team.state),
        };
        self.each_rank(|rank| {
            let at = self.own(self.header_of(rank));
            let ready = || {
                // SAFETY: the channel has a header for each rank.
                let [low, high] = [at, at + 16].map(|at| unsafe { Relaxed::load::<Bits>(at) });
                (staleness(low, self.epoch()) | staleness(high, self.epoch()) == 0)
                    .then(|| [data_of(low), data_of(high)])
            };
            let [low, high] = poll::watch(
                self.handle,
                WaitSite { topic, at: 0, site: Location::caller() },
                ready,
                #[inline(always)]
                |values| match is_pair {
                    true => {
                        values.set_all([self.members().segment(rank).into(), rank.into(), 0, 0])
                    }
                    false => self.list_missing(values),
                },
            );
            if ORDERED {
                // SAFETY: as above.
                unsafe { arch::acquire_from(at) };
            }
            self.check(rank, low as u32);
            take(rank, [low >> 32 | (high & 0xffff) << 32, high >> 16]);
        });
    }

    /// Sets a bit in a wait record for each member whose header has not arrived.
    #[inline(always)]
    fn list_missing(&self, values: poll::Values) {
        let (mut rank, mut missing) = (arch::opaque(0), 0u64);
        while rank < self.size() {
            // SAFETY: the channel has a header for each rank.
            let header = unsafe { Relaxed::load::<Bits>(self.own(self.header_of(rank))) };
            missing = if rank % 64 == 0 { 0 } else { missing };
            missing |= u64::from(staleness(header, self.epoch()) != 0) << (rank % 64);
            values.set(rank as usize / 64, missing);
            rank = arch::opaque(rank + 1);
        }
    }

    /// Ends the job if the digest of member `rank` differs from ours.
    #[inline(always)]
    fn check(&self, rank: u32, theirs: u32) {
        if theirs != self.digest() {
            core::hint::cold_path();
            let (ours, CollectiveArgs { bytes, detail }) =
                (self.of().call as u32, self.of().collective_args);
            // Only the low bits of a call's code travel.
            let theirs = theirs & Digest::CALL_BITS | ours & !Digest::CALL_BITS;
            let who = self.members().segment(rank) | theirs << 16 | ours << 24;
            let first = who as usize | (detail as usize) << 32;
            fault::raise(Fault::Mismatch, first, bytes, Location::caller());
        }
    }

    /// Ends a step, in the warp that has exchanged the headers.
    #[inline(always)]
    pub fn end_step(&mut self) {
        // A lane's next header must also follow the other lanes' reading of this step's.
        arch::sync_warp();
        self.stored[0] = advance(self.stored[0]);
    }

    /// In one warp, stores the epochs for the next launch, and counts the block as finished. The block
    /// has passed a barrier since all else that it did.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn close(&self, has_sent_packets: bool) {
        let [epoch, packets] = self.stored;
        let [epoch, packets] =
            [epoch, if has_sent_packets { advance(packets) } else { packets }].map(u64::from);
        if lane() == 0 {
            // SAFETY: the words are in the channel, which this block has claimed, and in the first one.
            unsafe {
                Relaxed::store::<u64>(self.private(), (epoch | packets << 32).into());
                Relaxed::store::<u32>(self.private() + CLAIM, epoch.into());
                if self.of().is_counted {
                    own::add_release(self.at_home(self.of().own) + Channels::FINISHED, 1);
                }
            }
        }
    }

    /// Zeroes `bytes` of this PE's channel from `offset`, so that no packet seems to be there.
    #[inline(always)]
    pub fn clear(&self, offset: u32, bytes: u32) {
        let mut done = thread_rank() * 16;
        while done < bytes {
            // SAFETY: the range is in the channel's scratch, which the block has finished reading.
            unsafe { Relaxed::store::<Bits>(self.own(offset + done), Bits::default()) };
            done += threads() * 16;
        }
        arch::fence(Fence::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_current_only_if_both_words_are() {
        let sent = packet(0x1122_3344_5566_7788, 9);
        assert_eq!((data_of(sent), staleness(sent, 9)), (0x1122_3344_5566_7788, 0));
        assert_ne!(staleness(Bits([sent.0[0], packet(0, 7).0[1]]), 9), 0);
    }

    #[test]
    fn the_epochs_alternate_across_the_wrap() {
        let next = |epoch: u32| {
            advance(epoch.wrapping_sub(abi::FIRST_EPOCH)).wrapping_add(abi::FIRST_EPOCH)
        };
        assert_eq!([u32::MAX - 1, u32::MAX, 2].map(next), [u32::MAX, 2, 3]);
    }
}
