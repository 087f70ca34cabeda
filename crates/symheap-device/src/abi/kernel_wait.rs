//! How a kernel tells the host what it has long been waiting for.

#![allow(missing_docs)]

use super::{Call, DataType, Origin};
use crate::Cmp;

/// A tick is this power of two of nanoseconds: about a quarter of a second.
pub const TICK_SHIFT: u32 = 28;

/// Notes of a PE. Each sort of wait has its own, so that a crowd in one does not hide another.
pub const KERNEL_WAITS: usize = 14;

coded! {
    /// What a thread waits for. Each variant lists the note's values.
    Awaited {
        /// the address of a word, the value it is compared with, the value seen, and the number of
        /// words of which one would do
        Word,
        /// a bit for the rank of each member that has not come
        Team,
        Grid,
        /// none: the data of a small collective, which follows the members' headers
        Packets,
        /// none: the proxy's answer to a request, or a free request
        Proxy,
    }
}

/// An [`Awaited`] with what else is constant in a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Topic(pub(crate) u32);

impl Topic {
    /// Of a wait that has nothing else to say.
    #[inline(always)]
    pub(crate) fn of(awaited: Awaited) -> Self {
        Self(awaited as u32)
    }

    #[inline(always)]
    pub fn word(cmp: Cmp, kind: DataType) -> Self {
        Self(Awaited::Word as u32 | (cmp as u32) << 4 | (kind as u32) << 8)
    }

    /// `state` is the offset of the team's, a multiple of 256.
    #[inline(always)]
    pub(crate) fn team(call: u32, state: u32) -> Self {
        Self(Awaited::Team as u32 | call << 4 | state)
    }

    #[inline(always)]
    pub fn awaited(self) -> Option<Awaited> {
        Awaited::from_code(self.0 & 0xf)
    }

    /// Of a wait for a word.
    pub fn comparison(self) -> Option<(Cmp, DataType)> {
        Cmp::from_code(self.0 >> 4 & 0xf).zip(DataType::from_code(self.0 >> 8))
    }

    /// Of a wait for a team: the call, and the number of the team's state.
    pub fn collective(self) -> Option<(Call, usize)> {
        Call::from_code(self.0 >> 4 & 0xf).zip(super::state_at(self.0 as usize & !0xff))
    }

    /// The note for this wait, which if it is for a word is for the one at `at`.
    #[inline(always)]
    pub(crate) fn note(self, at: usize) -> usize {
        (match self.awaited() {
            Some(Awaited::Word) => (at as u32 >> 3).wrapping_mul(0x9e37_79b9) >> 29,
            Some(Awaited::Team) => 8 + (self.0 >> 13) % 3,
            Some(Awaited::Packets) => 11,
            Some(Awaited::Proxy) => 12,
            _ => 13,
        }) as usize
    }
}

/// It lies in host memory. While the wait lasts, a thread writes it again in each tick.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelWait {
    pub values: [u64; 4],
    /// The tick in which it was written, or 0 while that is being done.
    pub stamp: u32,
    /// In ticks.
    pub waited: u32,
    pub topic: Topic,
    pub origin: Origin,
}
