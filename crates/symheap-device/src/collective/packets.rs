//! The one step of a small collective: data travels with its flag, so nothing is fenced.
//!
//! All that is read of an offset in the members' parts is read before any of it is written. That
//! is what lets source and destination be the same buffer.

use super::members::{BATCH, each};
use super::piece::{Grain, Parts, Piece};
use super::round::Round;
use crate::abi::{PACKET_BYTES, PACKETS, PAYLOAD};
use crate::arch::{self, Bits, Relaxed, Store};

/// Bytes of packets for each byte of data.
const GROWTH: u32 = (PACKET_BYTES / PAYLOAD) as u32;

/// Parts of this size are too large for any step. Below it, 32 bits are enough for all sums.
pub const TOO_LARGE: usize = 1 << 16;

/// Whether each of `members` can send `bytes` to each in one step.
#[inline(always)]
pub fn fit(bytes: u32, members: u32) -> bool {
    pieces(bytes).wrapping_mul(members) <= PACKETS as u32
}

/// In a few `bytes`. `div_ceil` would take twice the instructions, to allow for overflow.
#[inline(always)]
fn pieces(bytes: u32) -> u32 {
    bytes.wrapping_add(PAYLOAD as u32 - 1) / PAYLOAD as u32
}

/// A way in two hops, for a result that is the same on all members. Each works out one slice of it
/// and hands that to all, so it sends twice the bytes of a part, however many members there are.
#[derive(Clone, Copy)]
pub struct Relay {
    /// A slice has `1 << shift` bytes. The last members may have none.
    shift: u32,
}

impl Relay {
    /// Bytes of data that a hop has room for. It is also what a member would have to send in one
    /// hop for that to take as long as two.
    pub const BYTES: u32 = (PACKETS * PAYLOAD / 2) as u32;

    /// That for `bytes`, if they fit and it is faster.
    #[inline(always)]
    pub fn of(bytes: u32, members: u32) -> Option<Self> {
        if (bytes > Self::BYTES) | (members <= 2) | (bytes.wrapping_mul(members) < Self::BYTES) {
            return None;
        }
        // The length is rounded up to a power of two, and the members down.
        let shift = (members.leading_zeros() + 1).saturating_sub((bytes - 1).leading_zeros());
        let shift = shift.max(PAYLOAD.trailing_zeros());
        (members << shift <= Self::BYTES).then_some(Self { shift })
    }
}

/// What a member does with the packets of `T`s that it is sent. Unless it says otherwise, it puts
/// each sender's in that one's part of the results.
pub trait Receiver<T>: Copy {
    /// Whether member `rank` sends any.
    #[inline(always)]
    fn hears(self, _rank: u32) -> bool {
        true
    }

    /// For a thread that has one piece from all members.
    ///
    /// # Safety
    /// The `results` are in a heap.
    #[inline(always)]
    unsafe fn all(self, incoming: Incoming<'_>, results: Parts) {
        // A whole batch would need just over 64 registers, and `ptxas` spills to get down to those.
        const WIDTH: u32 = 6;
        // SAFETY: the caller's contract; the batches are of members.
        incoming.round.members.batches_of(WIDTH, |first, count| unsafe {
            let words = incoming.batch(first, count);
            // `here` keeps the addresses out of the wait, which needs all the registers.
            incoming.piece.store::<T>(results.from(arch::here(first)), count, words)
        });
    }

    /// For each lane of a warp in which a [`BATCH`] of neighbours has one piece from all members.
    /// This one has the `word` of the member `sender`, if any.
    ///
    /// # Safety
    /// As for [`all`](Self::all).
    #[inline(always)]
    unsafe fn lane(self, incoming: Incoming<'_>, results: Parts, sender: Option<u32>, word: u64) {
        if let Some(rank) = sender {
            // SAFETY: the caller's contract.
            unsafe { incoming.piece.store_in::<T>(results.from(rank).at, word.into()) }
        }
    }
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
        let step = pieces(bytes) * PACKET_BYTES as u32;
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
    fn relayed(round: &'a Round, piece: Piece, Relay { shift }: Relay) -> Self {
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
}

/// The packets of a step in which the members send each other `bytes`.
#[derive(Clone, Copy)]
pub struct Step {
    pub round: Round,
    pub bytes: u32,
    pub relay: Option<Relay>,
    pub grain: Grain,
}

impl Step {
    #[inline(always)]
    fn incoming(&self, offset: u32, bytes: u32) -> Incoming<'_> {
        let piece = Piece::at(offset, bytes, self.grain);
        match self.relay {
            Some(relay) => Incoming::relayed(&self.round, piece, relay),
            None => Incoming::direct(&self.round, piece, bytes),
        }
    }

    /// Sends the calling thread's share of `parts` of `T`s.
    ///
    /// # Safety
    /// They are in a heap and of that grain. They [`fit`], or else are one part and have a relay.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn send<T>(&self, parts: Parts) {
        let (round, bytes) = (&self.round, arch::here(self.bytes));
        // SAFETY: the caller's contract; every member has the scratch at the same place.
        round.group.share(
            bytes,
            PAYLOAD as u32,
            #[inline(always)]
            |offset| unsafe {
                let ours = self.incoming(offset, bytes);
                let at = round.address(ours.place(round.rank));
                if parts.is_one {
                    let word = ours.piece.load::<T>(parts, 1)[0];
                    return match self.relay {
                        Some(relay) => ours.send(offset >> relay.shift, word),
                        None => round.members.store_all::<Relaxed, Bits>(at, round.packet(word)),
                    };
                }
                round.members.batches(|first, count| {
                    let words = ours.piece.load::<T>(parts.from(first), count);
                    round.members.each_on(first, at, |k, at| {
                        Relaxed::store::<Bits>(at, round.packet(words[k]))
                    });
                });
            },
        );
    }

    /// Has the `receiver` make the calling thread's share of the `results`.
    ///
    /// # Safety
    /// As for [`send`](Self::send), and the headers have come.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn receive<T>(&self, receiver: impl Receiver<T>, results: Parts) {
        let (round, bytes) = (&self.round, arch::here(self.bytes));
        let (start, len) = self.relay.map_or((0, bytes), |Relay { shift }| {
            (round.rank << shift, bytes.saturating_sub(round.rank << shift).min(1 << shift))
        });
        // SAFETY: the caller's contract.
        unsafe {
            round.group.share(
                len,
                PAYLOAD as u32,
                #[inline(always)]
                |offset| receiver.all(self.incoming(start + offset, bytes), results),
            );
            if self.relay.is_some() {
                round.group.share(bytes, PAYLOAD as u32, |offset| {
                    let result = Incoming::direct(round, Piece::at(offset, bytes, self.grain), 0);
                    result.piece.store_in::<T>(results.at, result.batch(0, 1)[0]);
                });
            }
        }
    }
}
