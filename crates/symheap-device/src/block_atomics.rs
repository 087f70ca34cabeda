//! Atomics on a block's shared memory.

use crate::arch::{self, AmoOp};
use crate::{AtomicInteger, AtomicNumber, Span, word};

/// An array of atomic words in shared memory: `shared!(bins: [Atomic<u32>; 256])`.
///
/// Its operations are atomic within the block, and order nothing. Use
/// [`sync_block`](crate::thread::sync_block) between the phases that clear, update and read it.
#[derive(Clone, Copy)]
pub struct BlockAtomics<T>(pub(crate) Span<T>);

macro_rules! updates {
    ($($bound:ident: $op:ident, $name:ident, $what:literal;)*) => {$(
        #[doc = concat!($what, ", and returns what it held.")]
        #[inline(always)]
        #[track_caller]
        pub fn $name(self, index: usize, value: T) -> T where T: $bound {
            self.perform(AmoOp::$op, index, [value; 2])
        }
    )*};
}

impl<T: AtomicNumber> BlockAtomics<T> {
    /// The launch's [dynamic shared memory](crate::dynamic_shared), as atomic words.
    #[inline(always)]
    pub fn dynamic() -> Self {
        Self(crate::dynamic_shared())
    }

    /// The number of words.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// Whether there is no word.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Reads the word at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, index: usize) -> T {
        self.perform(AmoOp::Fetch, index, [T::zeroed(); 2])
    }

    /// Writes the word at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn set(self, index: usize, value: T) {
        self.perform(AmoOp::Set, index, [value; 2]);
    }

    /// Writes `value` to the word at `index` if it holds `expected`, and returns what it held.
    #[inline(always)]
    #[track_caller]
    pub fn compare_swap(self, index: usize, expected: T, value: T) -> T
    where
        T: AtomicInteger,
    {
        self.perform(AmoOp::CompareSwap, index, [value, expected])
    }

    updates! {
        AtomicNumber: Swap, swap, "Writes the word at `index`";
        AtomicNumber: Add, fetch_add, "Adds `value` to the word at `index`";
        AtomicInteger: And, fetch_and, "Keeps only the bits of `value` in the word at `index`";
        AtomicInteger: Or, fetch_or, "Sets the bits of `value` in the word at `index`";
        AtomicInteger: Xor, fetch_xor, "Flips the bits of `value` in the word at `index`";
        AtomicNumber: Min, fetch_min, "Lowers the word at `index` to at most `value`";
        AtomicNumber: Max, fetch_max, "Raises the word at `index` to at least `value`";
    }

    #[inline(always)]
    #[track_caller]
    fn perform(self, op: AmoOp, index: usize, operands: [T; 2]) -> T {
        let (at, [value, expected]) = (self.0.address(index), operands.map(T::to_word));
        // A thread may be polling for another one of its block.
        if matches!(op, AmoOp::Fetch | AmoOp::Swap | AmoOp::CompareSwap) {
            arch::pause(false);
        }
        // SAFETY: the word is in bounds, aligned and in shared memory, which no reference points at.
        T::from_word(unsafe {
            word::perform_in::<T, true>(op, true, arch::to_shared(at), value, expected)
        })
    }
}
