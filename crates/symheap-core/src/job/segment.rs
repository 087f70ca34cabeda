//! What lies where in a PE's slot of the host window. Pages that nobody touches cost nothing.

use symheap_device::abi::{MAX_TEAMS, REQUESTS, Request};

/// The size of a team's mailbox.
pub const MAILBOX_BYTES: usize = 2176;
/// The slot begins with the [`Request`]s of this PE's kernels. Here the library's kernel leaves
/// the old value of an atomic.
pub const ANSWER: usize = REQUESTS * size_of::<Request>();
/// Up to here kernels reach the slot. It is a multiple of any page size.
pub const KERNEL_BYTES: usize = 192 << 10;
/// The world's mailbox, which carries on when a PE joins again.
const WORLD: usize = KERNEL_BYTES;
/// All from here on is cleared when a PE joins again.
pub const TEAMS: usize = WORLD + (64 << 10);
/// Up to here every slot is mapped from the start. Later teams' mailboxes are when they are made.
pub const ALWAYS_MAPPED: usize = 2 << 20;
/// A hash table of mailboxes for active sets.
pub const ACTIVE_SETS: usize = 8 << 20;
/// Mailboxes in that table.
pub const MAX_ACTIVE_SETS: usize = 1 << 16;
/// A C program's global variables, and after them the heap.
pub const GLOBALS: usize = 256 << 20;

/// The mailbox of the team numbered `index`. Those of its kernels and its streams follow it, and have
/// numbers that are higher by `MAX_TEAMS` and by twice that.
pub const fn team(index: usize) -> usize {
    let place = index % MAX_TEAMS * 3 + index / MAX_TEAMS;
    if index == 0 { WORLD } else { TEAMS + place * MAILBOX_BYTES }
}

const _: () = assert!(ANSWER < KERNEL_BYTES && team(3 * MAX_TEAMS - 1) < ACTIVE_SETS - (1 << 20));
const _: () = assert!(ACTIVE_SETS + MAX_ACTIVE_SETS * MAILBOX_BYTES <= GLOBALS);
