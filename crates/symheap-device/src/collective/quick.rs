//! Small collectives of a warp or a block, among at most a [`BATCH`] of members.
//!
//! A block's warps share four schedulers, so such a call's time is mostly that of its instructions.
//! These paths have a third of those of [`Group::fully`], and send the same packets: the members
//! need not take the same path.

use super::Round;
use super::members::BATCH;
use super::packets::{Incoming, Relay, Step, TOO_LARGE, payload};
use super::pattern::{Operands, Pattern, Plan};
use super::piece::{Grain, Parts, Piece, are_words};
use crate::abi::PAYLOAD;
use crate::arch::{self, Bits, Relaxed, WARP};
use crate::{Group, Scope, warp};

const LANES: u32 = BATCH as u32;
const LARGEST_BLOCK: u32 = 1024;

// So the first lane of a piece has the piece's offset for its rank, and no member relays these.
const _: () = assert!(BATCH == PAYLOAD && LARGEST_BLOCK * LANES < Relay::BYTES);

impl Group {
    /// Makes the call if it is one of these, or if it `FALLS_BACK`, and says whether it has.
    /// A Rust kernel would really test that result: its compiler threads no jumps.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn quickly<const FALLS_BACK: bool, T: Copy, P: Pattern<T>>(
        self,
        pattern: P,
        call: Operands<T>,
    ) -> bool {
        let (team, plan) = (call.team, pattern.plan(call));
        let bytes = plan.digest.collective_args.bytes;
        let is_usual = matches!(self.scope, Scope::Warp | Scope::Block)
            & (team.flags | u32::from(self.pe.handle.counts()) == 0);
        let is_small = is_usual & (bytes < TOO_LARGE) & (team.size.wrapping_sub(1) < LANES);
        if is_small & (bytes as u32 <= self.size / LANES * LANES) {
            // SAFETY: the plan has checked the lengths, and there are enough lanes.
            unsafe { Round::open(self, team, plan.digest).by_lanes(pattern, call, plan) };
            return true;
        }
        let bytes = arch::here(bytes as u32);
        let skew = plan.outgoing.map_or(0, Parts::skew) | plan.results.skew() | bytes;
        let (fits, relay) = P::route(bytes, team.size);
        if !(is_small & (team.size != 1) & are_words::<T>(skew) & fits) {
            if FALLS_BACK {
                self.fully(pattern, call);
            }
            return FALLS_BACK;
        }
        // SAFETY: the plan has checked the lengths, and the rest has just been.
        unsafe { Round::open(self, team, plan.digest).by_words(pattern, call, plan, relay) };
        true
    }
}

impl Round {
    /// Awaits the headers, before any packet: a member that disagrees may never send those. The
    /// overlap is checked meanwhile, since a wrong one leaves all accesses within the buffers.
    #[inline(always)]
    #[track_caller]
    fn settle<T: Copy>(&self, offer: Option<u32>, pattern: impl Pattern<T>, call: Operands<T>) {
        if offer.is_some() {
            let [mut dst, mut src] = [call.dst, call.src];
            [dst.at, src.at] = [arch::moved(dst.at, 0), arch::moved(src.at, 0)];
            pattern.in_place(Operands { dst, src, ..call });
        }
        self.await_offers::<false>(offer, true);
    }

    /// A step in which a thread has one packet to send and one to await.
    ///
    /// # Safety
    /// The plan is the call's, and the group has a lane for each member and piece.
    #[inline(always)]
    #[track_caller]
    unsafe fn by_lanes<T: Copy>(mut self, pattern: impl Pattern<T>, call: Operands<T>, plan: Plan) {
        let bytes = arch::here(plan.digest.collective_args.bytes as u32);
        let has_data = self.group.rank / WARP * WARP < bytes;
        // Worked out on each side of the headers, so that the other warps skip it.
        let lane = || {
            let thread = arch::here(self.group.rank);
            let (rank, offset) = (thread % LANES, thread / LANES * LANES);
            let ours = Incoming::direct(&self, Piece::at(offset, bytes, Grain::Halves), bytes);
            (ours, ((rank < self.members.count) & (offset < bytes)).then_some(rank))
        };
        // SAFETY: the caller's contract; a lane with a rank has a member and a piece.
        unsafe {
            if let Some(parts) = plan.outgoing.filter(|_| has_data)
                && let (ours, Some(rank)) = lane()
            {
                ours.send(rank, ours.piece.load::<T>(Parts::one(parts.from(rank).at), 1)[0]);
            }
            self.settle(self.offer(Some(false)), pattern, call);
            if has_data {
                warp::sync();
                let (ours, rank) = lane();
                let sender = rank.filter(|&rank| pattern.hears(rank));
                let packet =
                    self.poll_in_warp::<Relaxed, Bits, false>(sender.map(|rank| ours.place(rank)));
                pattern.lane(ours, plan.results, sender, payload(packet));
            }
        }
        self.finish();
    }

    /// A step in which a thread has whole words, for each member.
    ///
    /// # Safety
    /// The plan and the relay are the call's. Its parts are of words, and it has 2 to 8 members.
    #[inline(always)]
    #[track_caller]
    unsafe fn by_words<T: Copy>(
        mut self,
        pattern: impl Pattern<T>,
        call: Operands<T>,
        plan: Plan,
        relay: Option<Relay>,
    ) {
        let (bytes, offer) = (plan.digest.collective_args.bytes as u32, self.offer(Some(false)));
        let step = Step { round: self, bytes, relay, grain: Grain::Word };
        // SAFETY: the caller's contract.
        unsafe {
            if let Some(parts) = plan.outgoing {
                step.by_size(
                    #[inline(always)]
                    |step| step.send::<T>(parts),
                );
            }
            self.settle(offer, pattern, call);
            step.by_size(
                #[inline(always)]
                |step| step.receive(pattern, plan.results),
            );
        }
        self.finish();
    }
}

impl Step {
    /// Calls `f` from a branch in which the compiler knows about how many of 2 to 8 members there are.
    #[inline(always)]
    fn by_size(self, f: impl Fn(Self)) {
        let of = |fewest, most| {
            let mut step = self;
            step.round.members = self.round.members.between(fewest, most);
            step
        };
        match self.round.members.count {
            5.. => f(of(5, 8)),
            3.. => f(of(3, 4)),
            _ => f(Self { relay: None, ..of(2, 2) }),
        }
    }
}
