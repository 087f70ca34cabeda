//! A buffer's parts, one for each member, and the fragment of a part that one packet carries.

use super::members::{BATCH, each};
use crate::abi::PAYLOAD;
use crate::arch::{self, Bits, Global, Load, Store, unit};

/// A part for each member. The part of rank `r` is at `at + r * apart`.
#[derive(Clone, Copy)]
pub struct Parts {
    pub at: usize,
    apart: usize,
    /// Whether one part serves all members. Unlike `apart`, this is known at compile time.
    pub is_one: bool,
}

impl Parts {
    #[inline(always)]
    pub fn each(at: usize, apart: usize) -> Self {
        Self { at, apart, is_one: false }
    }

    /// A single part that serves all members.
    #[inline(always)]
    pub fn one(at: usize) -> Self {
        Self { at, apart: 0, is_one: true }
    }

    /// The parts from that of `rank` on.
    #[inline(always)]
    pub fn from(self, rank: u32) -> Self {
        Self { at: self.at + rank as usize * self.apart, ..self }
    }

    /// The bits of all the parts' addresses, combined for a test of their alignment.
    #[inline(always)]
    pub fn skew(self) -> u32 {
        (self.at | self.apart) as u32
    }
}

/// Whether addresses and sizes of `T`s, combined by bitwise or into `bits`, are all whole aligned
/// words.
#[inline(always)]
pub fn are_words<T>(bits: u32) -> bool {
    unit::<T>() >= PAYLOAD || bits.is_multiple_of(PAYLOAD as u32)
}

/// How a [`Fragment`] is read and written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alignment {
    /// As one word, since it is known to be whole and aligned.
    Word,
    /// In halves, if the elements have 4 bytes. For a thread's only fragment, that is cheaper than
    /// a branch.
    Halves,
    /// As one word if a test finds it whole and aligned, and otherwise element by element.
    Any,
}

/// The bytes of a part that one packet carries.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub offset: u32,
    len: u32,
    alignment: Alignment,
}

impl Fragment {
    /// The fragment at `offset` in parts of `bytes`.
    #[inline(always)]
    pub fn at(offset: u32, bytes: u32, alignment: Alignment) -> Self {
        Self { offset, len: bytes.wrapping_sub(offset).min(PAYLOAD as u32), alignment }
    }

    /// Calls `access` with `k` and the fragment's address in part `k`, for a batch of `count`
    /// parts. If the fragment is not an aligned word, there is a call for each `T`, with its bit
    /// offset in the word.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn visit<T>(self, parts: Parts, count: u32, mut access: impl FnMut(usize, usize, Option<u32>)) {
        let mut batch = |offset: u32, bit| {
            let at = arch::add_high(parts.at + offset as usize, 0);
            each(count, |k| access(k, at + k * parts.apart, bit));
        };
        if unit::<T>() == 4 && self.alignment == Alignment::Halves {
            batch(self.offset, Some(0));
            if self.len > 4 {
                batch(self.offset + 4, Some(32));
            }
            return;
        }
        if self.alignment == Alignment::Word || are_words::<T>(parts.skew() | self.len) {
            return batch(self.offset, None);
        }
        let mut done = 0;
        loop {
            batch(self.offset + done, Some(8 * done));
            done += unit::<T>() as u32;
            // A test with no trip count keeps `ptxas` from unrolling a loop that seldom runs.
            if arch::opaque(1 << done) >> self.len != 0 {
                return;
            }
        }
    }

    /// Reads this fragment from each of a batch of `count` parts of `T`s.
    ///
    /// # Safety
    /// The parts are in a heap, and the fragment is not empty.
    #[inline(always)]
    pub unsafe fn load<T>(self, parts: Parts, count: u32) -> [u64; BATCH] {
        let mut words = [0; BATCH];
        // SAFETY: the parts are in a heap, and `visit` gives aligned addresses within the fragment.
        self.visit::<T>(parts, count, |k, at, bit| unsafe {
            words[k] |= match bit {
                None => Global::load::<u64>(at).0[0],
                Some(bit) => Global::load::<T>(at).0[0] << bit,
            };
        });
        words
    }

    /// Writes this fragment in each of a batch of `count` parts of `T`s.
    ///
    /// # Safety
    /// The parts are in a heap, and the fragment is not empty.
    #[inline(always)]
    pub unsafe fn store<T>(self, parts: Parts, count: u32, words: [Bits; BATCH]) {
        // SAFETY: the parts are in a heap, and `visit` gives aligned addresses within the fragment.
        self.visit::<T>(parts, count, |k, at, bit| unsafe {
            match bit {
                None => Global::store::<u64>(at, words[k]),
                Some(bit) => Global::store::<T>(at, (words[k].0[0] >> bit).into()),
            }
        });
    }

    /// Writes this fragment in the single part at `at`.
    ///
    /// # Safety
    /// The part is in a heap, and the fragment is not empty.
    #[inline(always)]
    pub unsafe fn store_in<T>(self, at: usize, word: Bits) {
        // SAFETY: the one part is in a heap, and the fragment is not empty.
        unsafe { self.store::<T>(Parts::one(at), 1, [word; BATCH]) }
    }
}
