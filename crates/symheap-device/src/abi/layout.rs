//! The kernel's one-word handle, and the layout of the control block.
//!
//! The PEs of a node map each other's device heaps in one window, in which each PE has a segment.
//! The control block is at the start of the segment, and the constants here are offsets into it.

use crate::arch::{self, Global};

/// The most PEs on one node.
pub const MAX_PES: usize = 256;
/// The most PEs in a job.
pub const MAX_WORLD: usize = 1 << 14;
/// The most teams that a PE can be in at once, including the predefined ones.
pub const MAX_TEAMS: usize = 1024;
/// The most streams of a PE.
pub const MAX_STREAMS: usize = 32;
/// Windows and segments are aligned to this, which leaves the handle's low 32 bits for its fields.
pub const SEGMENT_ALIGN: usize = 1 << 32;

/// The cache line size. Words that different threads poll are this far apart.
const LINE: usize = 128;

/// Holds the address of the job's abort word.
pub const ABORT_ADDRESS: usize = 0;
/// Holds the address of this PE's [`Report`](super::Report).
pub const REPORT_ADDRESS: usize = 8;
/// Holds the address of this PE's [`Request`](super::Request)s.
pub const REQUESTS_ADDRESS: usize = 16;
/// Set by the one thread that may fill in the report.
pub const REPORT_CLAIM: usize = 24;
/// Holds the address of this PE's wait records ([`KernelWait`](super::KernelWait)).
pub const KERNEL_WAITS_ADDRESS: usize = 32;
/// Two 32-bit words: this PE's world number minus its segment's, and the number of remote PEs.
pub const ABOVE_SEGMENTS: usize = 40;
/// A 32-bit word that is 1 if the first team that this PE linked has several members on one GPU.
pub const SHARES_GPU: usize = 48;
/// A word for each wait record, with the tick in which a thread last claimed it.
pub const KERNEL_WAIT_CLAIMS: usize = 64;
/// A 32-bit counter with the ticket of the next proxy request.
pub const NEXT_TICKET: usize = 8192;
/// A 32-bit count of the [`ADDITIONS`] that no thread has taken yet.
pub const PENDING_ADDITIONS: usize = NEXT_TICKET + LINE;
/// Additions from other nodes, each of which is the address of a 64-bit word and the operand.
pub const ADDITIONS: usize = PENDING_ADDITIONS + LINE;
/// The most entries in that list.
pub const MAX_ADDITIONS: usize = 64;
/// In a traced job, a 64-bit count for each segment of the bytes that kernels sent there, followed
/// by the counts of the bytes that they fetched.
pub const TRAFFIC: usize = 12288;

/// The offset of the arrival counter for the grid barrier of the kernel that runs on `stream`.
pub const fn grid_barrier(stream: usize) -> usize {
    LINE * (1 + stream)
}

/// The offset of the state of team `index`, which begins with the team's epoch. The team's
/// stream-ordered collectives use state `MAX_TEAMS + index`, which directly follows it.
pub const fn team_state(index: usize) -> usize {
    teams_end(index % MAX_TEAMS) + index / MAX_TEAMS * TEAM_BYTES
}

/// The inverse of [`team_state`]: the index of the state that contains `offset`, if any.
pub const fn state_at(offset: usize) -> Option<usize> {
    let Some(offset) = offset.checked_sub(teams_end(0)) else { return None };
    let is_stream = offset % (TEAM_BYTES + STREAM_BYTES) >= TEAM_BYTES;
    Some(offset / (TEAM_BYTES + STREAM_BYTES) + is_stream as usize * MAX_TEAMS)
}

/// The offset at which the states of the first `teams` teams end. The control block is backed by
/// memory only as far as it is used.
pub const fn teams_end(teams: usize) -> usize {
    STAGING + STAGING_BUFFERS * STAGING_BYTES + teams * (TEAM_BYTES + STREAM_BYTES)
}

/// In a team's state: a second copy of the epoch, which is swapped atomically to detect concurrent
/// collectives. Swapping the first copy would evict it from the multiprocessor's cache.
pub const TEAM_CLAIM: usize = LINE;
/// In a team's state: a header from each member, for even and for odd epochs.
pub const TEAM_HEADERS: usize = 2 * LINE;
/// In a team's state: each member's distance from this PE in segments, as 32-bit integers.
pub const TEAM_SEGMENTS: usize = TEAM_HEADERS + 2 * 8 * MAX_PES;
/// In a team's state: each member's world number, as 32-bit integers. In a multi-node team the list
/// may extend into the scratch, which such a team does not use.
pub const TEAM_MEMBERS: usize = TEAM_SEGMENTS + 4 * MAX_PES;
/// In a team's state: [`PACKETS`] packets for even epochs, then as many for odd ones.
pub const TEAM_SCRATCH: usize = 8192;
/// Size of a team's state.
pub const TEAM_BYTES: usize = TEAM_SCRATCH + 2 * PACKETS * PACKET_BYTES;
/// In a team's stream state, which has the same lists of members: the counts to send and to receive
/// in an `alltoallv`, if they come from the host.
pub const STREAM_COUNTS: usize = TEAM_HEADERS;
/// In a team's stream state: the channels of its collectives. Besides their headers, they have room
/// for packets with 512 KiB of data.
pub const STREAM_CHANNELS: usize = TEAM_SCRATCH;
/// In a team's stream state: the channels of its sends and receives.
pub const STREAM_PAIRS: usize = STREAM_CHANNELS + (2 << 20) + (64 << 10);
/// Size of a team's stream state.
pub const STREAM_BYTES: usize = STREAM_PAIRS + (256 << 10);
/// In a checked job, the allocation table: the start and end of each live block. A start of 0 ends
/// it.
pub const ALLOCATION_TABLE: usize = 16384;
/// The rows of the allocation table, including the one that ends it.
pub const ALLOCATION_TABLE_ROWS: usize = 4096;
/// The peer table. Each PE of the world has two bytes: its segment, and the flags below.
pub const PEERS: usize = ALLOCATION_TABLE + 16 * ALLOCATION_TABLE_ROWS;
/// In a peer's entry: the PE has a GPU.
pub const HAS_GPU: u16 = 1 << 8;
/// In a peer's entry: the PE is on another node.
pub const IS_REMOTE: u16 = 1 << 9;
/// In a peer's entry: the PE is on this node, but this GPU cannot map its device heap.
pub const IS_STAGED: u16 = IS_REMOTE << 1;
/// In a peer's entry: this GPU's atomics are not atomic on the PE's GPU.
pub const LACKS_ATOMICS: u16 = 1 << 11;
/// The table of this PE's team blocks: allocations that only the members of a team have.
///
/// Word 0 has a version in its high half. Its low half is the number of rows, which is 0 while the
/// host rewrites them. The rows follow, sorted by address. A row is one word, with an address above
/// its low [`TEAM_BLOCK_BITS`] bits. Those bits are the index in the table of a bitmap of the PEs
/// that have the memory from this address to the next row's. They are 0 if all PEs have it.
pub const TEAM_BLOCKS: usize = PEERS + 2 * MAX_WORLD;
/// The width of a word index in that table.
pub const TEAM_BLOCK_BITS: u32 = 14;
/// A lock word for each staging buffer, 32 bytes apart.
pub const STAGING_LOCKS: usize = TEAM_BLOCKS + (8 << TEAM_BLOCK_BITS);
/// The buffers through which stream collectives pass data that is not symmetric.
pub const STAGING: usize = STAGING_LOCKS + 8192;
/// The number of staging buffers: one for each block of three calls at the default limit.
pub const STAGING_BUFFERS: usize = 96;
/// The size of a staging buffer.
pub const STAGING_BYTES: usize = 512 << 10;
/// Size of the control block.
pub const CONTROL_BYTES: usize = teams_end(MAX_TEAMS);

/// The packets that a PE can receive in one step. For more data, two fences cost less than the
/// flags.
pub const PACKETS: usize = 4096;
/// The size of a packet: two words, each with four bytes of data and the epoch as its flag.
pub const PACKET_BYTES: usize = 16;
/// Bytes of data in a packet.
pub const PAYLOAD: usize = 8;

/// Every team's epoch starts just short of wrapping around, so that every run exercises the wrap.
pub const FIRST_EPOCH: u32 = u32::MAX - 15;

const _: () = assert!(grid_barrier(MAX_STREAMS) <= NEXT_TICKET);
const _: () = assert!(KERNEL_WAIT_CLAIMS + 4 * super::KERNEL_WAITS <= grid_barrier(0));
const _: () = assert!(ADDITIONS + 16 * MAX_ADDITIONS <= TRAFFIC);
const _: () = assert!(TRAFFIC + 2 * 8 * MAX_PES <= ALLOCATION_TABLE);
const _: () = assert!(team_state(0).is_multiple_of(TEAM_SCRATCH));
const _: () = assert!(STAGING_LOCKS + 32 * STAGING_BUFFERS <= STAGING);
const _: () = assert!(STREAM_COUNTS + 2 * 8 * MAX_PES <= TEAM_SEGMENTS);
const _: () = assert!(CONTROL_BYTES < SEGMENT_ALIGN);
const _: () = assert!(TEAM_MEMBERS + 4 * MAX_PES <= TEAM_SCRATCH);
const _: () = assert!(TEAM_MEMBERS + 4 * MAX_WORLD <= TEAM_BYTES);

/// Everything that a kernel needs to find its peers without a load: the address of the control
/// block in the high half, and bit fields in the low half. The fields count the segments of this
/// node, which are all the PEs unless the job is multi-node.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    // A field is its first bit and its width. A flag is its bit.
    const PE: (u32, u32) = (0, 8);
    const PES: (u32, u32) = (8, 9);
    /// Stored minus 32, since a peer's address differs from ours in the high half only.
    const SHIFT: (u32, u32) = (17, 3);
    const STREAM: (u32, u32) = (20, 5);
    const COLLECTIVE: u32 = 25;
    const PEER_ATOMICS: u32 = 26;
    const HAS_TEAM_BLOCKS: u32 = 27;
    const MIXED: u32 = 28;
    const CHECKS: u32 = 29;
    const COUNTS: u32 = 30;
    const PROXIED: u32 = 31;

    /// The handle of the PE that has segment `pe` of `pes`. Its segment starts at `control` and has
    /// `1 << shift` bytes. In a `mixed` job, some PEs have no GPU.
    pub fn new(control: usize, pe: usize, pes: usize, shift: u32, mixed: bool) -> Self {
        assert!(control.is_multiple_of(SEGMENT_ALIGN) && pe < pes && pes <= MAX_PES);
        assert!(shift - 32 < 1 << Self::SHIFT.1);
        let fields = (pe as u32) << Self::PE.0
            | (pes as u32) << Self::PES.0
            | (shift - 32) << Self::SHIFT.0
            | u32::from(mixed) << Self::MIXED;
        Self(control as u64 | u64::from(fields))
    }

    /// Sets whether some PEs reach each other only through their proxies: those of different nodes,
    /// and those whose GPUs lack peer access.
    pub fn proxied(self, are_any: bool) -> Self {
        Self(self.0 | u64::from(are_any) << Self::PROXIED)
    }

    /// Sets whether kernels check their addresses against the [`ALLOCATION_TABLE`] (`checks`), and
    /// whether they add to the [`TRAFFIC`] counters (`counts`).
    pub fn observed(self, checks: bool, counts: bool) -> Self {
        let others = self.0 & !(1 << Self::CHECKS | 1 << Self::COUNTS);
        Self(others | u64::from(checks) << Self::CHECKS | u64::from(counts) << Self::COUNTS)
    }

    /// Sets whether this PE has any [`TEAM_BLOCKS`], against which kernels must then check each
    /// peer.
    pub fn with_team_blocks(self, are_any: bool) -> Self {
        Self(self.0 & !(1 << Self::HAS_TEAM_BLOCKS) | u64::from(are_any) << Self::HAS_TEAM_BLOCKS)
    }

    /// Adds the fields of one launch. `peer_atomics` says that this GPU's atomics are atomic on all
    /// other GPUs too.
    pub fn for_launch(self, stream: usize, collective: bool, peer_atomics: bool) -> Self {
        let fields = (stream as u64) << Self::STREAM.0
            | u64::from(collective) << Self::COLLECTIVE
            | u64::from(peer_atomics) << Self::PEER_ATOMICS;
        Self(self.0 | fields)
    }

    #[inline(always)]
    fn field(self, (at, bits): (u32, u32)) -> u32 {
        (self.0 as u32 >> at) & ((1 << bits) - 1)
    }

    /// The address of this PE's control block.
    #[inline(always)]
    pub(crate) fn control(self) -> usize {
        self.0 as usize & !(SEGMENT_ALIGN - 1)
    }

    /// The number of this PE's segment.
    #[inline(always)]
    pub(crate) fn pe(self) -> u32 {
        self.field(Self::PE)
    }

    /// The number of PEs on this node.
    #[inline(always)]
    pub(crate) fn pes(self) -> u32 {
        self.field(Self::PES)
    }

    /// This PE's world number and the job's size.
    #[inline(always)]
    pub(crate) fn world(self) -> [u32; 2] {
        // SAFETY: both words are in the control block, and no kernel writes them.
        let above =
            |i| unsafe { arch::load_if(self.is_proxied(), self.control() | (ABOVE_SEGMENTS + i)) };
        [self.pe() + above(0), self.pes() + above(4)]
    }

    #[inline(always)]
    pub(crate) fn is_proxied(self) -> bool {
        self.field((Self::PROXIED, 1)) != 0
    }

    /// Whether some PEs are on other nodes. Only a [proxied](Self::is_proxied) handle takes a load.
    #[inline(always)]
    pub(crate) fn is_multi_node(self) -> bool {
        self.world()[1] != self.pes()
    }

    #[inline(always)]
    pub(crate) fn stream(self) -> usize {
        self.field(Self::STREAM) as usize
    }

    #[inline(always)]
    pub(crate) fn is_collective(self) -> bool {
        self.field((Self::COLLECTIVE, 1)) != 0
    }

    #[inline(always)]
    pub(crate) fn has_peer_atomics(self) -> bool {
        self.field((Self::PEER_ATOMICS, 1)) != 0
    }

    #[inline(always)]
    pub(crate) fn is_mixed(self) -> bool {
        self.field((Self::MIXED, 1)) != 0
    }

    #[inline(always)]
    pub(crate) fn has_team_blocks(self) -> bool {
        self.field((Self::HAS_TEAM_BLOCKS, 1)) != 0
    }

    #[inline(always)]
    pub(crate) fn checks(self) -> bool {
        self.field((Self::CHECKS, 1)) != 0
    }

    #[inline(always)]
    pub(crate) fn counts(self) -> bool {
        self.field((Self::COUNTS, 1)) != 0
    }

    /// Reads the address that the control block holds at the offset `field`.
    #[inline(always)]
    pub(crate) fn pointer(self, field: usize) -> usize {
        // SAFETY: the field lies in the control block, which is always mapped.
        unsafe { arch::read::<Global, usize, usize>(self.control() + field) }
    }

    /// Whether `at`, which may be any address, is in this PE's device segment or host segment.
    #[inline(always)]
    pub(crate) fn is_own(self, at: usize) -> bool {
        // The host segment begins with the proxy requests.
        !self.is_host(at) || self.is_in_segment(at, self.pointer(REQUESTS_ADDRESS))
    }

    /// Whether this PE's symmetric address `at` is in the host space.
    #[inline(always)]
    pub(crate) fn is_host(self, at: usize) -> bool {
        !self.is_in_segment(at, self.0 as usize)
    }

    /// Whether `at` is in the segment that starts at `segment`. Only the high halves are compared.
    #[inline(always)]
    pub(crate) fn is_in_segment(self, at: usize, segment: usize) -> bool {
        ((at >> 32) as u32).wrapping_sub((segment >> 32) as u32) >> self.field(Self::SHIFT) == 0
    }

    /// Whether the fast path applies: every PE has a GPU that all others map, nothing is checked
    /// or traced, and this PE has no team block.
    #[inline(always)]
    pub(crate) fn is_fast_path(self) -> bool {
        self.field((Self::HAS_TEAM_BLOCKS, 5)) == 0
    }

    /// Whether [the fast path applies](Self::is_fast_path) and the GPU has peer atomics, in one
    /// comparison.
    #[inline(always)]
    pub(crate) fn is_fast_path_with_atomics(self) -> bool {
        const { assert!(Self::HAS_TEAM_BLOCKS == Self::PEER_ATOMICS + 1) };
        self.field((Self::PEER_ATOMICS, 6)) == 1
    }

    /// Clears the flags that [`is_fast_path`](Self::is_fast_path) found clear, so that the compiler
    /// knows it too.
    #[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
    #[inline(always)]
    pub(crate) fn as_fast_path(self) -> Self {
        Self(self.0 & !(0x1f << Self::HAS_TEAM_BLOCKS))
    }

    /// Whether the fast path applies and `pe` is in range. This is one comparison, so the support
    /// for other jobs costs the fast path nothing.
    #[inline(always)]
    pub(crate) fn is_fast_peer(self, pe: usize) -> bool {
        pe < if self.is_fast_path() { self.pes() } else { 0 } as usize
    }

    /// Whether `pe` is a [fast peer](Self::is_fast_peer) and `at` is in the device segment. In a loop
    /// over addresses, that leaves one subtraction and one comparison.
    #[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
    #[inline(always)]
    pub(crate) fn is_fast_target(self, at: usize, pe: usize) -> bool {
        let limit = u32::from(self.is_fast_peer(pe)) << self.field(Self::SHIFT);
        ((at >> 32) as u32).wrapping_sub((self.0 >> 32) as u32) < limit
    }

    /// The [`PEERS`] entry of `pe`, if that PE exists and has the memory space of this PE's address
    /// `at`. It has [`IS_REMOTE`] whenever loads and stores do not reach that space.
    #[inline(always)]
    pub(crate) fn look_up(self, at: usize, pe: usize) -> Option<u16> {
        // SAFETY: the closure runs only if `pe` is in the world.
        let entry = (pe < self.world()[1] as usize).then(|| unsafe { self.entry(pe) })?;
        if self.is_host(at) {
            return Some(entry);
        }
        (entry & HAS_GPU != 0).then_some(entry | (entry & IS_STAGED) >> 1)
    }

    /// The [`PEERS`] entry of `pe`.
    ///
    /// # Safety
    /// `pe` is in the world.
    #[inline(always)]
    pub(crate) unsafe fn entry(self, pe: usize) -> u16 {
        // SAFETY: the table has an entry for each PE of the world.
        unsafe { arch::read::<Global, u16, u16>(self.control() + PEERS + 2 * pe) }
    }

    /// Translates this PE's symmetric address `at` to `segment`.
    #[inline(always)]
    pub(crate) fn on(self, segment: u32, at: usize) -> usize {
        arch::add_high(at, self.distance(segment as i32 - self.pe() as i32))
    }

    /// What to add, wrapping, to the high half of an address to move it by that many `segments`.
    #[inline(always)]
    pub(crate) fn distance(self, segments: i32) -> u32 {
        (segments << self.field(Self::SHIFT)) as u32
    }

    /// The number of the segment at this [`distance`](Self::distance) from this PE's.
    #[inline(always)]
    pub(crate) fn segment_at(self, distance: u32) -> u32 {
        self.pe().wrapping_add((distance as i32 >> self.field(Self::SHIFT)) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTROL: usize = 0x7000 << 32;

    #[test]
    fn a_handle_keeps_its_fields_apart() {
        let handle = Handle::new(CONTROL, MAX_PES - 1, MAX_PES, 39, false).for_launch(
            MAX_STREAMS - 1,
            false,
            true,
        );
        assert_eq!((handle.control(), handle.pe(), handle.pes()), (CONTROL, 255, 256));
        assert_eq!((handle.stream(), handle.world()), (31, [255, 256]));
        assert!(!handle.is_collective() && handle.is_fast_path_with_atomics());
    }

    #[test]
    fn each_rare_feature_turns_the_fast_path_off() {
        let plain = Handle::new(CONTROL, 1, 4, 32, false).for_launch(0, true, true);
        assert!(plain.is_fast_peer(3) && !plain.is_fast_peer(4));
        for handle in [
            Handle::new(CONTROL, 1, 4, 32, true).for_launch(0, true, true),
            plain.proxied(true),
            plain.observed(true, false),
            plain.observed(false, true),
            plain.with_team_blocks(true),
        ] {
            assert!(
                !handle.is_fast_path()
                    && !handle.is_fast_path_with_atomics()
                    && !handle.is_fast_peer(0)
            );
        }
        assert!(plain.observed(true, true).observed(false, false).is_fast_path());
        assert!(plain.with_team_blocks(true).with_team_blocks(false).is_fast_path());
    }

    #[test]
    fn addresses_move_between_segments() {
        let (handle, at) = (Handle::new(CONTROL, 2, 4, 34, false), CONTROL + (1 << 33) + 40);
        assert_eq!(
            [0, 2, 3].map(|segment| handle.on(segment, at)),
            [at - (2 << 34), at, at + (1 << 34)]
        );
        assert_eq!([-2, 1].map(|segments| handle.segment_at(handle.distance(segments))), [0, 3]);
        assert!(!handle.is_host(CONTROL + (1 << 34) - 1));
        assert!(handle.is_host(CONTROL + (1 << 34)) && handle.is_host(CONTROL - 1));
    }

    #[test]
    fn team_states_tile_the_end_of_the_control_block() {
        for index in 0..2 * MAX_TEAMS {
            let start = team_state(index);
            assert_eq!([state_at(start), state_at(start + TEAM_BYTES - 1)], [Some(index); 2]);
            assert!(start + TEAM_BYTES <= teams_end(index % MAX_TEAMS + 1));
        }
        assert_eq!(team_state(2 * MAX_TEAMS - 1) + STREAM_BYTES, CONTROL_BYTES);
        assert_eq!(state_at(team_state(0) - 1), None);
    }
}
