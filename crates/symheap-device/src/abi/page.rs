//! The page at a fixed address, from which kernels in other languages learn which PE they are on.

use crate::Team;

/// Incremented with any change that code compiled from the headers would notice: to this page, to
/// the control block, or to the steps of a collective.
pub const LAYOUT_VERSION: u32 = 8;

/// The page's address, far from where Linux, the driver and the sanitizers map things. Each layout
/// version has its own, so that a kernel built for another faults at once.
pub const PAGE: usize = 0x2000_0000_0000 + ((LAYOUT_VERSION as usize) << 32);

/// The start of the page.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PageHeader {
    /// The PE's [`Handle`](super::Handle).
    pub handle: u64,
    /// The address of the PE's segment of the host window.
    pub host_segment: usize,
    /// The program's own address of its global variables.
    pub variables: usize,
    /// Their size.
    pub variable_bytes: usize,
    /// Their address in the host segment.
    pub alias: usize,
}

/// The page's entry for a team, found by the team's C handle.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct PageTeam {
    /// The team, which has no members if this PE is not one.
    pub team: Team,
    /// The C handle, which distinguishes the team from earlier ones in the same entry.
    pub handle: i32,
    /// Padding.
    pub unused: u32,
}

/// The C handle of a split team has the team's index in this many low bits, and a serial number
/// above them.
pub const TEAM_INDEX_BITS: u32 = super::MAX_TEAMS.ilog2();

/// The offset in the page of the team that C's `handle` stands for.
#[inline(always)]
pub const fn page_team(handle: i32) -> usize {
    const INDICES: u32 = 1 << TEAM_INDEX_BITS;
    let handle = handle as u32;
    let entry = if handle < INDICES { handle } else { INDICES + handle % INDICES };
    128 + entry as usize * size_of::<PageTeam>()
}

/// The bytes of the page that are in use.
pub const PAGE_BYTES: usize = page_team(-1) + size_of::<PageTeam>();
