//! The one-word handle, and the control block at the start of each PE's slot of the device window.

use crate::arch::{self, Global};

/// Most PEs on one machine.
pub const MAX_PES: usize = 256;
/// Most PEs of a job.
pub const MAX_WORLD: usize = 1 << 14;
/// Most teams that a PE is in at once, the predefined ones included.
pub const MAX_TEAMS: usize = 1024;
/// Most streams of a PE.
pub const MAX_STREAMS: usize = 32;
/// Windows and slots start on multiples of this, which leaves the handle its low 32 bits.
pub const SEGMENT_ALIGN: usize = 1 << 32;

/// Words that different threads poll stay a cache line apart.
const LINE: usize = 128;

/// Holds the address of the job's abort word.
pub const ABORT_ADDRESS: usize = 0;
/// Holds the address of this PE's [`Report`](super::Report).
pub const REPORT_ADDRESS: usize = 8;
/// Holds the address of this PE's [`Request`](super::Request)s.
pub const REQUESTS_ADDRESS: usize = 16;
/// Set by the one thread that may fill in the report.
pub const REPORT_CLAIM: usize = 24;
/// Holds the address of this PE's [`KernelWait`](super::KernelWait)s.
pub const KERNEL_WAITS_ADDRESS: usize = 32;
/// Two words: what this PE's number is above its slot's, and how many PEs are on other machines.
pub const ABOVE_SEGMENTS: usize = 40;
/// A word for each note: the tick in which a thread last took it.
pub const KERNEL_WAIT_CLAIMS: usize = 64;
/// A word for each request: whether a thread is using it.
pub const REQUEST_LOCKS: usize = 8192;
/// In a traced job: eight bytes for each slot that count what kernels sent there, and then as many
/// for what they fetched from there.
pub const TRAFFIC: usize = 12288;

/// The arrival counter of the grid that runs on `stream`.
pub const fn grid_barrier(stream: usize) -> usize {
    LINE * (1 + stream)
}

/// The state of the team numbered `index`. It begins with the team's epoch. The team's
/// stream-ordered collectives have state `MAX_TEAMS + index`, which lies right behind it.
pub const fn team_state(index: usize) -> usize {
    teams_end(index % MAX_TEAMS) + index / MAX_TEAMS * TEAM_BYTES
}

/// The number of the state at `offset`, if one is there.
pub const fn state_at(offset: usize) -> Option<usize> {
    let Some(offset) = offset.checked_sub(teams_end(0)) else { return None };
    Some(offset / (2 * TEAM_BYTES) + offset / TEAM_BYTES % 2 * MAX_TEAMS)
}

/// Where the states of the first `teams` end. The control block has memory only as far as it needs.
pub const fn teams_end(teams: usize) -> usize {
    TEAM_BLOCKS + (8 << TEAM_BLOCK_BITS) + teams * 2 * TEAM_BYTES
}

/// In a team's state: the count of its stream-ordered collectives that are complete.
pub const TEAM_TURN: usize = 4;
/// In a team's state: a second copy of the epoch, which is swapped to find misuse. Swapping the
/// first would evict it from the multiprocessor's cache.
pub const TEAM_CLAIM: usize = LINE;
/// In a team's state: the bytes that this PE gives to a stream-ordered `collect`.
pub const TEAM_SHARE: usize = LINE + 8;
/// In a team's state: the blocks that have done their part of a stream-ordered collective.
pub const TEAM_ARRIVALS: usize = LINE + 16;
/// In a team's state: a header from each member, for even and for odd epochs.
pub const TEAM_HEADERS: usize = 2 * LINE;
/// In a team's state: how many slots each member is from this PE, in four bytes.
pub const TEAM_SEGMENTS: usize = TEAM_HEADERS + 2 * 8 * MAX_PES;
/// In a team's state: each member's world number, likewise. In a team on several machines the list
/// may run on into the scratch, which that does not use.
pub const TEAM_MEMBERS: usize = TEAM_SEGMENTS + 4 * MAX_PES;
/// In a team's state: [`PACKETS`] packets for even epochs, then as many for odd ones.
pub const TEAM_SCRATCH: usize = 8192;
/// Size of a team's state.
pub const TEAM_BYTES: usize = TEAM_SCRATCH + 2 * PACKETS * PACKET_BYTES;
/// In a checked job: a row with the start and the end of each live block, until a start of 0.
pub const ALLOCATION_TABLE: usize = 16384;
/// Rows of the ledger, the one that ends it included.
pub const ALLOCATION_TABLE_ROWS: usize = 4096;
/// Two bytes for each PE of the world: its slot, [`HAS_GPU`] and [`IS_REMOTE`].
pub const PEERS: usize = ALLOCATION_TABLE + 16 * ALLOCATION_TABLE_ROWS;
/// The PE has a GPU.
pub const HAS_GPU: u16 = 1 << 8;
/// The PE is on another machine.
pub const IS_REMOTE: u16 = 1 << 9;
/// The table of this PE's team blocks, which are those that only some PEs have.
///
/// Word 0 has a version in its high half, and in its low half the number of rows, which is 0 while
/// the host rewrites them. The rows follow, in the order of their addresses. A row is a word with an
/// address above [`TEAM_BLOCK_BITS`] bits. Those say which word of the table begins the bitmap of the
/// PEs that have the memory from this address to the next row's, or are 0 if all PEs have it.
pub const TEAM_BLOCKS: usize = PEERS + 2 * MAX_WORLD;
/// The bits that number a word of that table.
pub const TEAM_BLOCK_BITS: u32 = 14;
/// Size of the control block.
pub const CONTROL_BYTES: usize = teams_end(MAX_TEAMS);

/// Packets that a PE can receive in one step. Beyond this, two fences cost less than the flags.
pub const PACKETS: usize = 4096;
/// A packet is two words, each with four bytes of data and the epoch.
pub const PACKET_BYTES: usize = 16;
/// Bytes of data in a packet.
pub const PAYLOAD: usize = 8;

/// Every team starts just short of the wrap, so that every run tests it.
pub const FIRST_EPOCH: u32 = u32::MAX - 15;

const _: () = assert!(grid_barrier(MAX_STREAMS) <= REQUEST_LOCKS);
const _: () = assert!(KERNEL_WAIT_CLAIMS + 4 * super::KERNEL_WAITS <= grid_barrier(0));
const _: () = assert!(REQUEST_LOCKS + 4 * super::REQUESTS <= TRAFFIC);
const _: () = assert!(TRAFFIC + 2 * 8 * MAX_PES <= ALLOCATION_TABLE);
const _: () = assert!(team_state(0).is_multiple_of(TEAM_SCRATCH));
const _: () = assert!(TEAM_MEMBERS + 4 * MAX_PES <= TEAM_SCRATCH);
const _: () = assert!(TEAM_MEMBERS + 4 * MAX_WORLD <= TEAM_BYTES);

/// All that a kernel needs to find its peers, without a load. It counts the slots of this machine,
/// which are the PEs unless the job is spread over several.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    const PE: (u32, u32) = (0, 8);
    const PES: (u32, u32) = (8, 9);
    /// Stored less 32: a peer's address differs in its high half only.
    const SHIFT: (u32, u32) = (17, 3);
    const STREAM: (u32, u32) = (20, 5);
    const COLLECTIVE: u32 = 25;
    const PEER_ATOMICS: u32 = 26;
    const HAS_TEAM_BLOCKS: u32 = 27;
    const MIXED: u32 = 28;
    const CHECKS: u32 = 29;
    const COUNTS: u32 = 30;
    const MULTI_NODE: u32 = 31;

    /// The handle of the PE with slot `pe` of `pes`, whose `1 << shift` bytes start at `control`.
    /// In a `mixed` job some PEs have no GPU.
    pub fn new(control: usize, pe: usize, pes: usize, shift: u32, mixed: bool) -> Self {
        assert!(control.is_multiple_of(SEGMENT_ALIGN) && pe < pes && pes <= MAX_PES);
        assert!(shift - 32 < 1 << Self::SHIFT.1);
        let fields = (pe as u32) << Self::PE.0
            | (pes as u32) << Self::PES.0
            | (shift - 32) << Self::SHIFT.0
            | u32::from(mixed) << Self::MIXED;
        Self(control as u64 | u64::from(fields))
    }

    /// The handle in a job that `is_multi_node` over several machines.
    pub fn spread(self, is_multi_node: bool) -> Self {
        Self(self.0 | u64::from(is_multi_node) << Self::MULTI_NODE)
    }

    /// The handle of kernels that hold their addresses against the [`ALLOCATION_TABLE`] if `checks`, and add
    /// to the [`TRAFFIC`] if `counts`.
    pub fn observed(self, checks: bool, counts: bool) -> Self {
        let others = self.0 & !(1 << Self::CHECKS | 1 << Self::COUNTS);
        Self(others | u64::from(checks) << Self::CHECKS | u64::from(counts) << Self::COUNTS)
    }

    /// The handle of kernels that check each peer against the [`TEAM_BLOCKS`] if there `are_any`.
    pub fn with_team_blocks(self, are_any: bool) -> Self {
        Self(self.0 & !(1 << Self::HAS_TEAM_BLOCKS) | u64::from(are_any) << Self::HAS_TEAM_BLOCKS)
    }

    /// The handle for one launch. With `peer_atomics` this GPU's atomics are atomic on all others.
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

    #[inline(always)]
    pub(crate) fn control(self) -> usize {
        self.0 as usize & !(SEGMENT_ALIGN - 1)
    }

    #[inline(always)]
    pub(crate) fn pe(self) -> u32 {
        self.field(Self::PE)
    }

    #[inline(always)]
    pub(crate) fn pes(self) -> u32 {
        self.field(Self::PES)
    }

    /// This PE's number and the job's size.
    #[inline(always)]
    pub(crate) fn world(self) -> [u32; 2] {
        // SAFETY: two words of the control block, which no kernel writes.
        let above = |i| unsafe {
            arch::load_if(self.is_multi_node(), self.control() | (ABOVE_SEGMENTS + i))
        };
        [self.pe() + above(0), self.pes() + above(4)]
    }

    #[inline(always)]
    pub(crate) fn is_multi_node(self) -> bool {
        self.field((Self::MULTI_NODE, 1)) != 0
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

    /// The address that the control block holds at `field`.
    #[inline(always)]
    pub(crate) fn pointer(self, field: usize) -> usize {
        // SAFETY: the field lies in the control block, which is always mapped.
        unsafe { arch::read::<Global, usize, usize>(self.control() + field) }
    }

    /// Whether any address `at` is in one of this PE's two slots.
    #[inline(always)]
    pub(crate) fn is_own(self, at: usize) -> bool {
        // The host's slot begins with the requests.
        !self.is_host(at) || self.is_in_segment(at, self.pointer(REQUESTS_ADDRESS))
    }

    /// Whether this PE's symmetric address `at` is in the host space.
    #[inline(always)]
    pub(crate) fn is_host(self, at: usize) -> bool {
        !self.is_in_segment(at, self.0 as usize)
    }

    /// Whether `at` is in the slot whose start has the same high half as `slot`.
    #[inline(always)]
    pub(crate) fn is_in_segment(self, at: usize, slot: usize) -> bool {
        ((at >> 32) as u32).wrapping_sub((slot >> 32) as u32) >> self.field(Self::SHIFT) == 0
    }

    /// Whether the job is on one machine, has a GPU for each PE, and is neither checked nor traced,
    /// and this PE has no team block.
    #[inline(always)]
    pub(crate) fn is_usual(self) -> bool {
        self.field((Self::HAS_TEAM_BLOCKS, 5)) == 0
    }

    /// Whether it [is usual](Self::is_usual) and has peer atomics, in one comparison.
    #[inline(always)]
    pub(crate) fn is_usual_with_atomics(self) -> bool {
        const { assert!(Self::HAS_TEAM_BLOCKS == Self::PEER_ATOMICS + 1) };
        self.field((Self::PEER_ATOMICS, 6)) == 1
    }

    /// A handle that [is usual](Self::is_usual), such that the compiler sees it.
    #[cfg(all(feature = "_leaves", target_arch = "nvptx64"))]
    #[inline(always)]
    pub(crate) fn as_usual(self) -> Self {
        Self(self.0 & !(0x1f << Self::HAS_TEAM_BLOCKS))
    }

    /// Whether there is a PE `pe`, in a usual job. It is one comparison, so other jobs cost those nothing.
    #[inline(always)]
    pub(crate) fn is_plain(self, pe: usize) -> bool {
        pe < if self.is_usual() { self.pes() } else { 0 } as usize
    }

    /// The entry of [`PEERS`] for `pe`, if it is a PE with the space of this PE's address `at`.
    #[inline(always)]
    pub(crate) fn look_up(self, at: usize, pe: usize) -> Option<u16> {
        // SAFETY: the control block has an entry for each PE.
        let entry = || unsafe { arch::read::<Global, u16, u16>(self.control() + PEERS + 2 * pe) };
        let entry = (pe < self.world()[1] as usize).then(entry)?;
        (self.is_host(at) || entry & HAS_GPU != 0).then_some(entry)
    }

    /// The address in `slot` of this PE's symmetric address `at`.
    #[inline(always)]
    pub(crate) fn on(self, slot: u32, at: usize) -> usize {
        arch::moved(at, self.distance(slot as i32 - self.pe() as i32))
    }

    /// What to add to the high half of an address, wrapping, to move it `slots` slots on.
    #[inline(always)]
    pub(crate) fn distance(self, slots: i32) -> u32 {
        (slots << self.field(Self::SHIFT)) as u32
    }

    /// The slot that is a [`distance`](Self::distance) from this one.
    #[inline(always)]
    pub(crate) fn segment_at(self, distance: u32) -> u32 {
        self.pe().wrapping_add((distance as i32 >> self.field(Self::SHIFT)) as u32)
    }
}
