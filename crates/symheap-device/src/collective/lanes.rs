//! The smallest collectives, in which a thread has one packet to send and one to await.
//!
//! Their time is that of one warp's instructions and of the branches that it takes, so they have
//! a straight path of their own. The packets are those of [`Round::exchange`], which a member with
//! fewer threads uses.

use super::members::BATCH;
use super::packets::{Incoming, Receiver, Relay, payload};
use super::piece::{Parts, Piece};
use super::{Digest, Round};
use crate::abi::PAYLOAD;
use crate::arch::{self, Bits, Relaxed, WARP};
use crate::{Group, Scope, Team, warp};

const LANES: u32 = BATCH as u32;
const LARGEST_BLOCK: u32 = 1024;

// So the first lane of a piece has the piece's offset for its rank, and no member relays these.
const _: () = assert!(BATCH == PAYLOAD && LARGEST_BLOCK * LANES < Relay::BYTES);

impl Group {
    /// Does an [`exchange`](Round::exchange) if the group has a lane for each member and piece, and
    /// says whether it has.
    ///
    /// # Safety
    /// The parts are in a heap.
    #[inline(always)]
    #[track_caller]
    pub(super) unsafe fn by_lanes<T>(
        self,
        team: Team,
        digest: Digest,
        outgoing: Option<Parts>,
        receiver: &impl Receiver,
    ) -> bool {
        let bytes = digest.terms.bytes;
        let is_usual = (team.flags == 0) & !self.pe.handle.counts();
        let has_lanes = (team.size <= LANES) & (bytes <= (self.size / LANES * LANES) as usize);
        if !(matches!(self.scope, Scope::Warp | Scope::Block) & is_usual & has_lanes) {
            return false;
        }
        let (mut round, bytes) = (Round::open(self, team, digest), arch::here(bytes as u32));
        let (rank, offset) = (self.rank % LANES, self.rank / LANES * LANES);
        let ours = Incoming::direct(&round, Piece::at(offset, bytes).alone(), bytes);
        let is_busy = (rank < team.size) & (offset < bytes);
        // SAFETY: the caller's contract; a lane that is busy has a member and a piece.
        unsafe {
            if let Some(parts) = outgoing.filter(|_| is_busy) {
                ours.send(rank, ours.piece.load::<T>(Parts::one(parts.from(rank).at), 1)[0]);
            }
            round.announce(false);
            let claimed = round.claim();
            // Headers first: a member that disagrees may never send the packets.
            round.await_headers::<false>();
            if self.rank / WARP * WARP < bytes {
                warp::sync();
                let sender = (is_busy & receiver.hears(rank)).then_some(rank);
                let packet =
                    round.poll_in_warp::<Relaxed, Bits, false>(sender.map(|rank| ours.place(rank)));
                receiver.lane(&round, ours.piece, sender, payload(packet));
            }
            round.finish(claimed);
        }
        true
    }
}
