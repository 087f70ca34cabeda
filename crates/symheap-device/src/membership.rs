//! Checks that a peer is in the team that allocated a block, using the table at [`TEAM_BLOCKS`].

use crate::abi::{Fault, Handle, TEAM_BLOCK_BITS, TEAM_BLOCKS};
use crate::arch::{self, Fence, Global};
use crate::fault::require;

/// Ends the job if PE `pe` of the world is outside the team that allocated this PE's address `at`.
#[inline(always)]
#[track_caller]
pub fn require_member(handle: Handle, at: usize, pe: usize) {
    require(!is_outsider(handle, at, pe), Fault::NotInTeam, pe, at);
}

/// Whether PE `pe` is outside the team that allocated `at`. A number that is out of range is left
/// to the caller's own check.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn is_outsider(handle: Handle, at: usize, pe: usize) -> bool {
    let [_, pes] = handle.world();
    if !handle.has_team_blocks()
        || pe >= pes as usize
        || !search(handle, word(handle, 0) as u32, at, pe as u32)
    {
        return false;
    }
    // The host may have rewritten the table while this kernel runs. Confirm the answer as a seqlock
    // reader does: search again between two reads of the same version. The fences empty the cache.
    // If the loads bypassed it instead, `ptxas` would take the caller's loop for a wait, and yield
    // in each turn.
    arch::fence(Fence::Acquire);
    let header = word(handle, 0);
    arch::fence(Fence::Acquire);
    let is_outsider = search(handle, header as u32, at, pe as u32);
    arch::fence(Fence::Acquire);
    is_outsider && word(handle, 0) == header
}

/// Reads word `index` of the table.
#[inline(always)]
fn word(handle: Handle, index: u32) -> u64 {
    let offset = TEAM_BLOCKS as u32 + index % (1 << TEAM_BLOCK_BITS) * 8;
    // SAFETY: the index wraps within the table, which is in the control block.
    unsafe { arch::read::<Global, u64, u64>(handle.control() | offset as usize) }
}

/// Finds the last of the `rows` that starts at or below `at`, and says whether its bitmap lacks
/// `pe`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn search(handle: Handle, mut rows: u32, at: usize, pe: u32) -> bool {
    let (mut first, mut bitmap) = (1, 0);
    while rows != 0 {
        let (half, row) = (rows / 2, word(handle, first + rows / 2));
        if row >> TEAM_BLOCK_BITS <= at as u64 {
            bitmap = row as u32 % (1 << TEAM_BLOCK_BITS);
            (first, rows) = (first + half + 1, rows - half - 1);
        } else {
            rows = half;
        }
    }
    bitmap != 0 && word(handle, bitmap + pe / 64) >> (pe % 64) & 1 == 0
}
