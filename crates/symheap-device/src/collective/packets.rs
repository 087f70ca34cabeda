//! The one step of a small collective: data travels with its flag, so nothing is fenced.
//!
//! A thread handles the same offset of every member's part, and reads all of them before it
//! writes any. That is what lets source and destination be the same buffer.

use super::round::{BATCH, Round};
use crate::abi::{PACKET_BYTES, PACKETS, PAYLOAD};
use crate::arch::{Bits, Global, Load, Relaxed, Store, unit};

/// Whether each of `members` can send `bytes` to each in one step.
#[inline(always)]
pub fn fit(bytes: usize, members: usize) -> bool {
    bytes.div_ceil(PAYLOAD) * members <= PACKETS
}

/// The bytes of a part that one packet carries.
#[derive(Clone, Copy)]
pub struct Piece {
    offset: usize,
    len: u32,
}

impl Piece {
    /// Reads this piece of the part of `T`s at `part`.
    ///
    /// # Safety
    /// The part is in a heap.
    #[inline(always)]
    unsafe fn load<T>(self, part: usize) -> u64 {
        let at = part + self.offset;
        // SAFETY: the caller's contract; each access is aligned and within the piece.
        unsafe {
            if self.is_word::<T>(at) {
                return Global::load::<u64>(at).0[0];
            }
            let (mut word, mut i) = (0, 0);
            while i < self.len {
                word |= Global::load::<T>(at + i as usize).0[0] << (8 * i);
                i += unit::<T>() as u32;
            }
            word
        }
    }

    /// Writes this piece of the part of `T`s at `part`.
    ///
    /// # Safety
    /// The part is in a heap.
    #[inline(always)]
    pub unsafe fn store<T>(self, part: usize, word: u64) {
        let at = part + self.offset;
        // SAFETY: the caller's contract; each access is aligned and within the piece.
        unsafe {
            if self.is_word::<T>(at) {
                return Global::store::<u64>(at, word.into());
            }
            let mut i = 0;
            while i < self.len {
                Global::store::<T>(at + i as usize, (word >> (8 * i)).into());
                i += unit::<T>() as u32;
            }
        }
    }

    #[inline(always)]
    fn is_word<T>(self, at: usize) -> bool {
        unit::<T>() >= PAYLOAD || self.len as usize == PAYLOAD && at.is_multiple_of(PAYLOAD)
    }
}

/// What this PE sends.
#[derive(Clone, Copy)]
pub enum Outgoing {
    Nothing,
    /// The part at this address, to every member.
    Same(usize),
    /// To the member of rank `r`, the part at the first value plus `r` times the second.
    Each(usize, usize),
}

/// The packets of one [`Piece`] that this PE is sent.
pub struct Incoming<'a> {
    round: &'a Round,
    /// The address of member 0's.
    at: usize,
    /// From one member's to the next.
    step: usize,
}

impl Incoming<'_> {
    /// Awaits the pieces of `count` members from rank `first`. The others are meaningless.
    ///
    /// # Safety
    /// They are members, and at most a [`BATCH`].
    #[inline(always)]
    pub unsafe fn batch(&self, first: usize, count: usize) -> [Bits; BATCH] {
        // SAFETY: the caller's contract; each member has a packet for the piece.
        let mut packets =
            unsafe { self.round.poll::<Bits>(self.at + first * self.step, self.step, count) };
        unroll!(k in [0 1 2 3 4 5 6 7] {
            let Bits([low, high]) = packets[k];
            packets[k] = (u64::from(low as u32) | high << 32).into();
        });
        packets
    }
}

impl Round {
    /// A step that sends parts of `bytes` of `T`s, and calls `receive` with each piece.
    ///
    /// # Safety
    /// The parts are in a heap, and they [`fit`].
    #[inline(always)]
    pub unsafe fn exchange<T>(
        &mut self,
        bytes: usize,
        outgoing: Outgoing,
        mut receive: impl FnMut(Piece, Incoming<'_>),
    ) {
        // The casts tell the compiler how small all this is.
        let bytes = bytes as u16 as usize;
        let step = bytes.div_ceil(PAYLOAD) * PACKET_BYTES;
        let piece = |offset| Piece { offset, len: ((bytes - offset) as u32).min(PAYLOAD as u32) };
        let packet =
            |word: u64| Bits([self.flagged(word as u32), self.flagged((word >> 32) as u32)]);
        let place = |offset| self.scratch() + offset * (PACKET_BYTES / PAYLOAD);

        self.announce::<false>();
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        self.group.share(bytes, PAYLOAD, #[inline(always)] |offset| unsafe {
            let (piece, ours) = (piece(offset), place(offset) + self.rank * step);
            match outgoing {
                Outgoing::Nothing => {}
                Outgoing::Same(part) => {
                    self.members.store_all::<Relaxed, Bits>(ours, packet(piece.load::<T>(part)));
                }
                Outgoing::Each(parts, apart) => self.members.batches(#[inline(always)] |first, count| {
                    let mut words = [0; BATCH];
                    unroll!(k in [0 1 2 3 4 5 6 7] {
                        if k < count {
                            words[k] = piece.load::<T>(parts + (first + k) * apart);
                        }
                    });
                    unroll!(k in [0 1 2 3 4 5 6 7] {
                        if k < count {
                            Relaxed::store::<Bits>(self.members.on(first + k, ours), packet(words[k]));
                        }
                    });
                }),
            }
        });
        let claimed = self.claim();
        // Headers first: a member that disagrees may never send the packets.
        self.await_headers::<false>();
        self.group.share(
            bytes,
            PAYLOAD,
            #[inline(always)]
            |offset| {
                receive(piece(offset), Incoming { round: self, at: place(offset), step });
            },
        );
        self.finish(claimed);
    }
}
