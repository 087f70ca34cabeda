//! The one step of a small collective: data travels with its flag, so nothing is fenced.
//!
//! All that is read of an offset in the members' parts is read before any of it is written. That
//! is what lets source and destination be the same buffer.

use super::members::{BATCH, each};
use super::round::Round;
use crate::abi::{PACKET_BYTES, PACKETS, PAYLOAD};
use crate::arch::{self, Bits, Global, Load, Relaxed, Store, WARP, unit};
use crate::{Scope, thread, warp};

/// Whether each of `members` can send `bytes` to each in one step.
#[inline(always)]
pub fn fit(bytes: usize, members: usize) -> bool {
    bytes.div_ceil(PAYLOAD) * members <= PACKETS
}

/// A part for each member: that of rank `r` is at `at + r * apart`.
#[derive(Clone, Copy)]
pub struct Parts {
    pub at: usize,
    pub apart: usize,
}

impl Parts {
    /// One part that stands for all.
    #[inline(always)]
    pub fn one(at: usize) -> Self {
        Self { at, apart: 0 }
    }

    #[inline(always)]
    pub fn from(self, rank: u32) -> Self {
        Self { at: self.at + rank as usize * self.apart, ..self }
    }
}

/// The bytes of a part that one packet carries.
#[derive(Clone, Copy)]
pub struct Piece {
    offset: u32,
    len: u32,
}

impl Piece {
    /// Calls `access` with `k` and the address of this piece in each of a batch of `count` parts.
    /// If it is not an aligned word, the calls are for each `T`, with the bit where that starts.
    #[inline(always)]
    fn visit<T>(self, parts: Parts, count: u32, mut access: impl FnMut(usize, usize, Option<u32>)) {
        let mut batch = |offset: u32, bit| {
            let at = arch::moved(parts.at + offset as usize, 0);
            each(count, |k| access(k, at + k * parts.apart, bit));
        };
        let aligned = ((parts.at | parts.apart) as u32).is_multiple_of(PAYLOAD as u32);
        if unit::<T>() >= PAYLOAD || self.len == PAYLOAD as u32 && aligned {
            return batch(self.offset, None);
        }
        let mut done = 0;
        while done < self.len {
            batch(self.offset + done, Some(8 * done));
            done += unit::<T>() as u32;
        }
    }

    /// Reads this piece of each of a batch of `count` parts of `T`s.
    ///
    /// # Safety
    /// The parts are in a heap.
    #[inline(always)]
    unsafe fn load<T>(self, parts: Parts, count: u32) -> [u64; BATCH] {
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
    /// The parts are in a heap.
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
}

/// What a member does with the packets that it is sent.
pub trait Receiver {
    /// For a thread that has one piece from all members.
    ///
    /// # Safety
    /// The parts that the receiver writes are in a heap.
    unsafe fn all(&self, incoming: Incoming<'_>);

    /// For each lane of a warp that has a lane for each piece from each member: this one has
    /// `incoming` from member `rank`, if any. The next member's is `lanes_apart` on.
    ///
    /// # Safety
    /// As for [`all`](Self::all).
    unsafe fn lane(&self, incoming: Incoming<'_>, rank: Option<u32>, lanes_apart: u32);
}

/// The packets of one [`Piece`] that this PE is sent.
pub struct Incoming<'a> {
    pub round: &'a Round,
    pub piece: Piece,
    /// From one member's packets to the next.
    step: u32,
}

impl Incoming<'_> {
    /// The place of member `rank`'s packet, in its target's control block.
    #[inline(always)]
    fn place(&self, rank: u32) -> u32 {
        self.round.scratch()
            + rank * self.step
            + self.piece.offset * (PACKET_BYTES / PAYLOAD) as u32
    }

    /// Awaits the pieces of a batch of `count` members from rank `first`.
    ///
    /// # Safety
    /// They are members, and the piece is one that they send.
    #[inline(always)]
    pub unsafe fn batch(&self, first: u32, count: u32) -> [Bits; BATCH] {
        // SAFETY: the caller's contract.
        let mut packets =
            unsafe { self.round.poll::<Bits, false>(self.place(first), self.step, count) };
        each(BATCH as u32, |k| packets[k] = payload(packets[k]).into());
        packets
    }

    /// Awaits the piece of member `rank` in each lane that has one. The whole warp calls this.
    ///
    /// # Safety
    /// As for [`batch`](Self::batch).
    #[inline(always)]
    pub unsafe fn in_warp(&self, rank: Option<u32>) -> u64 {
        // SAFETY: the caller's contract.
        payload(unsafe {
            self.round.poll_in_warp::<Relaxed, Bits, false>(rank.map(|rank| self.place(rank)))
        })
    }
}

#[inline(always)]
fn payload(Bits([low, high]): Bits) -> u64 {
    u64::from(low as u32) | high << 32
}

impl Round {
    /// A step in which this PE sends each member `bytes` of `T`s from `outgoing`, if it has any.
    ///
    /// # Safety
    /// The parts are in a heap, and they [`fit`].
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn exchange<T>(
        &mut self,
        bytes: usize,
        outgoing: Option<Parts>,
        receiver: impl Receiver,
    ) {
        let (group, members, bytes) = (self.group, self.members, arch::here(bytes as u32));
        let pieces = bytes.div_ceil(PAYLOAD as u32);
        let incoming = |offset: u32| {
            let piece = Piece { offset, len: bytes.wrapping_sub(offset).min(PAYLOAD as u32) };
            Incoming { round: self, piece, step: pieces * PACKET_BYTES as u32 }
        };
        let packet =
            |word: u64| Bits([self.flagged(word as u32), self.flagged((word >> 32) as u32)]);
        // With a lane for each packet, the warp has an eighth of the instructions to get through.
        let shift = u32::BITS - pieces.saturating_sub(1).leading_zeros();
        let first_warp =
            if group.scope == Scope::Grid { thread::block_size() as u32 } else { group.size }
                .min(WARP);
        let in_one_warp = group.scope != Scope::Thread && members.count << shift <= first_warp;
        let (rank, offset) =
            (group.rank >> shift, (group.rank & ((1 << shift) - 1)) * PAYLOAD as u32);
        let idle = rank >= members.count || offset >= bytes;

        self.announce::<false>();
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        unsafe {
            match outgoing {
                None => {}
                Some(_) if in_one_warp && idle => {}
                Some(parts) if in_one_warp => {
                    let ours = incoming(offset);
                    let word = ours.piece.load::<T>(Parts::one(parts.from(rank).at), 1)[0];
                    Relaxed::store::<Bits>(
                        members.on(rank, self.address(ours.place(self.rank))),
                        packet(word),
                    );
                }
                Some(parts) => group.share(bytes, PAYLOAD as u32, |offset| {
                    let ours = incoming(offset);
                    let at = self.address(ours.place(self.rank));
                    if parts.apart == 0 {
                        return members.store_all::<Relaxed, Bits>(
                            at,
                            packet(ours.piece.load::<T>(parts, 1)[0]),
                        );
                    }
                    members.batches(|first, count| {
                        let words = ours.piece.load::<T>(parts.from(first), count);
                        members.each_on(first, at, |k, at| {
                            Relaxed::store::<Bits>(at, packet(words[k]))
                        });
                    });
                }),
            }
            let claimed = self.claim();
            // Headers first: a member that disagrees may never send the packets.
            self.await_headers::<false>();
            if !in_one_warp {
                group.share(bytes, PAYLOAD as u32, |offset| receiver.all(incoming(offset)));
            } else if group.rank < first_warp {
                warp::sync();
                receiver.lane(incoming(offset), (!idle).then_some(rank), 1 << shift);
            }
            self.finish(claimed);
        }
    }
}
