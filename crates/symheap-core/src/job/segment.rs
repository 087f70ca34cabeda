//! The layout of a PE's segment of the host window. Untouched pages cost no memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use symheap_device::abi::{MAX_TEAMS, PROXY_BYTES};

use super::Job;
use super::inbox::Inbox;

/// The size of a team's mailbox.
pub const MAILBOX_BYTES: usize = 2176;
/// Where the built-in kernel leaves the old value of an atomic. Before it, the segment begins with
/// what this PE's kernels share with its proxy.
pub const ANSWER: usize = PROXY_BYTES;
/// The requests of the node's other PEs to this one: an [`Inbox`].
pub const INBOX: usize = ANSWER + 128;
/// Kernels can access the segment up to this offset, which is a multiple of every page size.
pub const KERNEL_BYTES: usize = 384 << 10;
/// The world team's mailbox, unless the node [has many PEs](Job::has_many_local_pes). It keeps its contents when a PE
/// joins again.
const WORLD: usize = KERNEL_BYTES;
/// The other teams' mailboxes. Everything from here on is cleared when a PE joins again.
pub const TEAMS: usize = WORLD + (64 << 10);
/// The control area, which has the predefined teams' mailboxes, ends here. Mailboxes above it are mapped
/// when their team is created.
pub const CONTROL_END: usize = 2 << 20;
/// A hash table of mailboxes for active sets.
pub const ACTIVE_SETS: usize = 8 << 20;

/// Room for a mailbox.
#[repr(C, align(128))]
pub(super) struct MailboxBytes([AtomicU64; MAILBOX_BYTES / 8]);

impl Job {
    /// Whether the node has so many PEs that joining touches no peer's segment. Otherwise the world's
    /// mailboxes are in the segments, where a barrier of two PEs is faster than in the header.
    pub(crate) fn has_many_local_pes(&self) -> bool {
        self.local_pes().len() > 8
    }

    /// Where a C program's global variables are, and after them the heap.
    pub(crate) fn globals_offset(&self) -> usize {
        (256 << 20).min(1 << (self.segment_shift() - 2))
    }

    /// The tables in which the members of new teams find each other. PEs on other nodes may access a
    /// segment from their start on.
    pub(crate) fn directory(&self) -> Range<usize> {
        self.globals_offset() - (2 << 20)..self.globals_offset()
    }

    /// The number of mailboxes in the table at [`ACTIVE_SETS`].
    pub(crate) fn max_active_sets(&self) -> usize {
        ((self.directory().start - ACTIVE_SETS) / MAILBOX_BYTES).min(1 << 16)
    }
}

/// The offset of the mailbox of team `index`. The mailboxes for its kernels and its streams follow
/// it, and have the indices `index + MAX_TEAMS` and `index + 2 * MAX_TEAMS`.
pub const fn team(index: usize) -> usize {
    let place = index % MAX_TEAMS * 3 + index / MAX_TEAMS;
    if index == 0 { WORLD } else { TEAMS + place * MAILBOX_BYTES }
}

const _: () = assert!(INBOX + size_of::<Inbox>() <= KERNEL_BYTES);
const _: () = assert!(team(3 * MAX_TEAMS - 1) < ACTIVE_SETS - (1 << 20));
