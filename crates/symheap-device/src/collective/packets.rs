//! The one step of a small collective: data travels with its flag, so nothing is fenced.
//!
//! All that is read of an offset in the members' parts is read before any of it is written. That
//! is what lets source and destination be the same buffer.

use super::members::{BATCH, each};
use super::piece::{Parts, Piece};
use super::round::Round;
use crate::abi::{PACKET_BYTES, PACKETS, PAYLOAD};
use crate::arch::{self, Bits, Relaxed, Store};

/// Bytes of packets for each byte of data.
const GROWTH: u32 = (PACKET_BYTES / PAYLOAD) as u32;

/// Whether each of `members` can send `bytes` to each in one step.
#[inline(always)]
pub fn fit(bytes: usize, members: usize) -> bool {
    bytes <= PACKETS * PAYLOAD
        && (bytes as u32).div_ceil(PAYLOAD as u32) * members as u32 <= PACKETS as u32
}

/// A way in two hops, for a result that is the same on all members. Each works out one slice of it
/// and hands that to all, so it sends twice the bytes of a part, however many members there are.
#[derive(Clone, Copy)]
pub struct Relay {
    /// A slice has `1 << shift` bytes. The last members may have none.
    shift: u32,
    dst: usize,
}

impl Relay {
    /// Bytes of data that a hop has room for. It is also what a member would have to send in one
    /// hop for that to take as long as two.
    pub const BYTES: u32 = (PACKETS * PAYLOAD / 2) as u32;

    /// That for `bytes` at `dst`, if they fit and it is faster.
    #[inline(always)]
    pub fn to(dst: usize, bytes: usize, members: usize) -> Option<Self> {
        let (len, members) = (bytes as u32, members as u32);
        if bytes > Self::BYTES as usize || members <= 2 || len * members < Self::BYTES {
            return None;
        }
        // The length is rounded up to a power of two, and the members down.
        let shift = (members.leading_zeros() + 1).saturating_sub((len - 1).leading_zeros());
        let shift = shift.max(PAYLOAD.trailing_zeros());
        (members << shift <= Self::BYTES).then_some(Self { shift, dst })
    }
}

/// What a member does with the packets that it is sent.
pub trait Receiver {
    /// Whether member `rank` sends any.
    #[inline(always)]
    fn hears(&self, _rank: u32) -> bool {
        true
    }

    /// For a thread that has one piece from all members.
    ///
    /// # Safety
    /// The parts that the receiver writes are in a heap.
    unsafe fn all(&self, incoming: Incoming<'_>);

    /// For each lane of a warp in which a [`BATCH`] of neighbours has one `piece` from all members.
    /// This one has the `word` of the member `sender`, if any.
    ///
    /// # Safety
    /// As for [`all`](Self::all).
    unsafe fn lane(&self, round: &Round, piece: Piece, sender: Option<u32>, word: u64);
}

/// The packets of one [`Piece`] that this PE is sent.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub round: &'a Round,
    pub piece: Piece,
    /// The place of the first member's.
    first: u32,
    /// From one member's packets to the next.
    step: u32,
    /// Whether they are of a [`Relay`]'s first hop.
    is_relayed: bool,
}

impl<'a> Incoming<'a> {
    /// Those of `piece`, in a step in which the members send `bytes` straight to each other.
    #[inline(always)]
    pub fn direct(round: &'a Round, piece: Piece, bytes: u32) -> Self {
        let step = bytes.div_ceil(PAYLOAD as u32) * PACKET_BYTES as u32;
        Self {
            round,
            piece,
            first: round.scratch() + piece.offset * GROWTH,
            step,
            is_relayed: false,
        }
    }

    /// Those for the member that has `piece` in its slice. They lie behind those of the second hop.
    #[inline(always)]
    fn relayed(round: &'a Round, piece: Piece, Relay { shift, .. }: Relay) -> Self {
        let first = round.scratch() + (Relay::BYTES + piece.offset % (1 << shift)) * GROWTH;
        Self { round, piece, first, step: GROWTH << shift, is_relayed: true }
    }

    /// The place of member `rank`'s packet, in its target's control block.
    #[inline(always)]
    pub fn place(&self, rank: u32) -> u32 {
        self.first + rank * self.step
    }

    /// Sends this PE's `word` to member `rank`.
    ///
    /// # Safety
    /// The piece is one that it awaits.
    #[inline(always)]
    pub unsafe fn send(&self, rank: u32, word: u64) {
        let round = self.round;
        let at = round.members.on(rank, round.address(self.place(round.rank)));
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        unsafe { Relaxed::store::<Bits>(at, round.packet(word)) }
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

    /// Writes the piece's result in the part at `dst`, or in a relay hands it to all.
    ///
    /// # Safety
    /// The part is in a heap.
    #[inline(always)]
    pub unsafe fn deliver<T>(&self, dst: usize, result: Bits) {
        let Self { round, piece, .. } = *self;
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        unsafe {
            if !self.is_relayed {
                return piece.store_in::<T>(dst, result);
            }
            let at = round.address(Self::direct(round, piece, 0).first);
            round.members.store_all::<Relaxed, Bits>(at, round.packet(result.0[0]));
        }
    }
}

#[inline(always)]
pub fn payload(Bits([low, high]): Bits) -> u64 {
    u64::from(low as u32) | high << 32
}

impl Round {
    #[inline(always)]
    fn packet(&self, word: u64) -> Bits {
        Bits([self.flagged(word as u32), self.flagged((word >> 32) as u32)])
    }

    /// A step in which this PE sends each member `bytes` of `T`s from `outgoing`, if it has any.
    ///
    /// # Safety
    /// The parts are in a heap. They [`fit`], or else are one part and have a `relay`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn exchange<T>(
        &mut self,
        bytes: usize,
        outgoing: Option<Parts>,
        relay: Option<Relay>,
        receiver: impl Receiver,
    ) {
        let (group, members, bytes) = (self.group, self.members, arch::here(bytes as u32));
        let incoming = |offset: u32| match relay {
            Some(relay) => Incoming::relayed(self, Piece::at(offset, bytes), relay),
            None => Incoming::direct(self, Piece::at(offset, bytes), bytes),
        };
        self.announce(false);
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        unsafe {
            if let Some(parts) = outgoing {
                group.share(bytes, PAYLOAD as u32, |offset| {
                    let ours = incoming(offset);
                    let at = self.address(ours.place(self.rank));
                    if parts.apart == 0 {
                        let word = ours.piece.load::<T>(parts, 1)[0];
                        return match relay {
                            Some(relay) => ours.send(offset >> relay.shift, word),
                            None => members.store_all::<Relaxed, Bits>(at, self.packet(word)),
                        };
                    }
                    members.batches(|first, count| {
                        let words = ours.piece.load::<T>(parts.from(first), count);
                        members.each_on(first, at, |k, at| {
                            Relaxed::store::<Bits>(at, self.packet(words[k]))
                        });
                    });
                });
            }
            let claimed = self.claim();
            // Headers first: a member that disagrees may never send the packets.
            self.await_headers::<false>();
            let (start, len) = relay.map_or((0, bytes), |Relay { shift, .. }| {
                (self.rank << shift, bytes.saturating_sub(self.rank << shift).min(1 << shift))
            });
            group.share(len, PAYLOAD as u32, |offset| receiver.all(incoming(start + offset)));
            if let Some(Relay { dst, .. }) = relay {
                group.share(bytes, PAYLOAD as u32, |offset| {
                    let result = Incoming::direct(self, Piece::at(offset, bytes), 0);
                    result.piece.store_in::<T>(dst, result.batch(0, 1)[0]);
                });
            }
            self.finish(claimed);
        }
    }
}
