//! The parts of a buffer, and the piece of one that a packet carries.

use super::members::{BATCH, each};
use crate::abi::PAYLOAD;
use crate::arch::{self, Bits, Global, Load, Store, unit};

/// A part for each member: that of rank `r` is at `at + r * apart`.
#[derive(Clone, Copy)]
pub struct Parts {
    pub at: usize,
    apart: usize,
    /// Whether one stands for all. Unlike `apart`, it is a constant of each call.
    pub is_one: bool,
}

impl Parts {
    #[inline(always)]
    pub fn each(at: usize, apart: usize) -> Self {
        Self { at, apart, is_one: false }
    }

    /// One part that stands for all.
    #[inline(always)]
    pub fn one(at: usize) -> Self {
        Self { at, apart: 0, is_one: true }
    }

    #[inline(always)]
    pub fn from(self, rank: u32) -> Self {
        Self { at: self.at + rank as usize * self.apart, ..self }
    }

    /// A multiple of whatever each one's address is a multiple of.
    #[inline(always)]
    pub fn skew(self) -> u32 {
        (self.at | self.apart) as u32
    }
}

/// Whether addresses and sizes of `T`s, whose `bits` are joined, are all of whole aligned words.
#[inline(always)]
pub fn are_words<T>(bits: u32) -> bool {
    unit::<T>() >= PAYLOAD || bits.is_multiple_of(PAYLOAD as u32)
}

/// How a [`Piece`] is read and written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    /// As the aligned word that it is known to be.
    Word,
    /// In halves if its elements are those. That costs less than a branch, for a thread's one piece.
    Halves,
    /// As a word if it turns out to be one.
    Any,
}

/// The bytes of a part that one packet carries.
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u32,
    len: u32,
    grain: Grain,
}

impl Piece {
    /// That at `offset` of parts of `bytes`.
    #[inline(always)]
    pub fn at(offset: u32, bytes: u32, grain: Grain) -> Self {
        Self { offset, len: bytes.wrapping_sub(offset).min(PAYLOAD as u32), grain }
    }

    /// Calls `access` with `k` and the address of this piece in each of a batch of `count` parts.
    /// If it is not an aligned word, the calls are for each `T`, with the bit where that starts.
    #[inline(always)]
    fn visit<T>(self, parts: Parts, count: u32, mut access: impl FnMut(usize, usize, Option<u32>)) {
        let mut batch = |offset: u32, bit| {
            let at = arch::moved(parts.at + offset as usize, 0);
            each(count, |k| access(k, at + k * parts.apart, bit));
        };
        if unit::<T>() == 4 && self.grain == Grain::Halves {
            batch(self.offset, Some(0));
            if self.len > 4 {
                batch(self.offset + 4, Some(32));
            }
            return;
        }
        if self.grain == Grain::Word || are_words::<T>(parts.skew() | self.len) {
            return batch(self.offset, None);
        }
        let mut done = 0;
        loop {
            batch(self.offset + done, Some(8 * done));
            done += unit::<T>() as u32;
            // A test with no trip count keeps `ptxas` from unrolling a loop that seldom runs.
            if arch::here(1 << done) >> self.len != 0 {
                return;
            }
        }
    }

    /// Reads this piece of each of a batch of `count` parts of `T`s.
    ///
    /// # Safety
    /// The parts are in a heap, and the piece is not empty.
    #[inline(always)]
    pub unsafe fn load<T>(self, parts: Parts, count: u32) -> [u64; BATCH] {
        let mut words = [0; BATCH];
        // SAFETY: the caller's contract; each access is aligned and within the piece.
        self.visit::<T>(parts, count, |k, at, bit| unsafe {
            words[k] |= match bit {
                None => Global::load::<u64>(at).0[0],
                Some(bit) => Global::load::<T>(at).0[0] << bit,
            };
        });
        words
    }

    /// Writes this piece of each of a batch of `count` parts of `T`s.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub unsafe fn store<T>(self, parts: Parts, count: u32, words: [Bits; BATCH]) {
        // SAFETY: the caller's contract; each access is aligned and within the piece.
        self.visit::<T>(parts, count, |k, at, bit| unsafe {
            match bit {
                None => Global::store::<u64>(at, words[k]),
                Some(bit) => Global::store::<T>(at, (words[k].0[0] >> bit).into()),
            }
        });
    }

    /// Writes this piece of the one part at `at`.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub unsafe fn store_in<T>(self, at: usize, word: Bits) {
        // SAFETY: the caller's contract.
        unsafe { self.store::<T>(Parts::one(at), 1, [word; BATCH]) }
    }
}
