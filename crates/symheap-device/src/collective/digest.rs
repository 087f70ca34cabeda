//! What all members of a collective must agree on, and the hash of it that their headers carry.

use crate::abi::{Call, CollectiveArgs};
use crate::arch;

#[derive(Clone, Copy)]
pub struct Digest {
    pub call: Call,
    /// For a message. They are not part of the hash.
    pub collective_args: CollectiveArgs,
    words: [u32; 4],
    len: usize,
}

impl Digest {
    /// Those of a hash that are its call.
    pub const CALL_BITS: u32 = 0xf;

    #[inline(always)]
    pub fn of(call: Call) -> Self {
        Self { call, collective_args: CollectiveArgs::NONE, words: [0; _], len: 0 }
    }

    #[inline(always)]
    pub fn on(self, collective_args: CollectiveArgs) -> Self {
        Self { collective_args, ..self }
    }

    /// Adds the low half of `value`, which for a symmetric address is the same on all PEs.
    #[inline(always)]
    pub fn with(mut self, value: usize) -> Self {
        self.words[self.len] = value as u32;
        Self { len: self.len + 1, ..self }
    }

    /// It is worked out where it is asked for, since most warps have no use for it.
    #[inline(always)]
    pub fn hash(self) -> u32 {
        let mut hash = if self.len == 0 { 0 } else { arch::here(0) };
        unroll!(i in [0 1 2 3] {
            if i < self.len {
                hash = (hash.rotate_left(15) ^ self.words[i]).wrapping_mul(0x9e37_79b1);
            }
        });
        hash & !Self::CALL_BITS | self.call as u32
    }
}
