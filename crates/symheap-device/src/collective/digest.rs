//! The digest of a collective's arguments, which each header carries so that members detect a
//! mismatch.

use crate::abi::{Call, CollectiveArgs};
use crate::arch;

/// The arguments that all members must agree on.
#[derive(Clone, Copy)]
pub struct Digest {
    pub call: Call,
    /// The arguments that an error message names. They are not hashed.
    pub collective_args: CollectiveArgs,
    words: [u32; 4],
    len: usize,
}

impl Digest {
    /// The bits of a hash that hold the call's code.
    pub const CALL_BITS: u32 = 0xf;

    #[inline(always)]
    pub fn of(call: Call) -> Self {
        Self { call, collective_args: CollectiveArgs::NONE, words: [0; _], len: 0 }
    }

    #[inline(always)]
    pub fn on(self, collective_args: CollectiveArgs) -> Self {
        Self { collective_args, ..self }
    }

    /// Adds the low half of `value` to the hash. That half of a symmetric address is the same on
    /// all PEs.
    #[inline(always)]
    pub fn with(mut self, value: usize) -> Self {
        self.words[self.len] = value as u32;
        Self { len: self.len + 1, ..self }
    }

    /// Computes the hash at the point of use, since most warps never need it.
    #[inline(always)]
    pub fn hash(self) -> u32 {
        let mut hash = if self.len == 0 { 0 } else { arch::opaque(0) };
        unroll!(i in [0 1 2 3] {
            if i < self.len {
                hash = (hash.rotate_left(15) ^ self.words[i]).wrapping_mul(0x9e37_79b1);
            }
        });
        hash & !Self::CALL_BITS | self.call as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(call: Call, a: usize, b: usize) -> u32 {
        Digest::of(call).with(a).with(b).hash()
    }

    #[test]
    fn a_hash_tells_calls_and_arguments_apart() {
        assert_eq!(hash(Call::Alltoall, 64, 4096) & Digest::CALL_BITS, Call::Alltoall as u32);
        assert_ne!(hash(Call::Reduce, 64, 4096), hash(Call::Reduce, 65, 4096));
        assert_ne!(hash(Call::Reduce, 64, 4096), hash(Call::Reduce, 4096, 64));
        assert!(Call::Refused as u32 <= Digest::CALL_BITS);
    }

    #[test]
    fn members_hash_a_symmetric_address_alike() {
        assert_eq!(hash(Call::Reduce, 64, 1 << 32 | 4096), hash(Call::Reduce, 64, 5 << 32 | 4096));
    }
}
