//! The course of a collective whose parts have one size, from its checks to its steps.

use super::packets::{self, Receiver, Relay, Step, TOO_LARGE};
use super::piece::{Grain, Parts};
use super::{Digest, Round};
use crate::abi::Fault;
use crate::fault::require;
use crate::{Group, Team, View};

/// A call's team and buffers.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub team: Team,
    pub dst: View<T>,
    pub src: View<T>,
}

impl<T> Operands<T> {
    /// Ends the job unless `ok`, which may also be false because this PE is not a member.
    #[inline(always)]
    #[track_caller]
    pub fn require(self, ok: bool, fault: Fault, a: usize, b: usize) {
        if !ok {
            require(self.team.is_member(), Fault::NotMember, 0, 0);
            require(false, fault, a, b);
        }
    }

    /// Checks that `whole` is `parts` times `part`.
    #[inline(always)]
    #[track_caller]
    pub fn require_len(self, whole: usize, parts: usize, part: usize) {
        self.require(whole == parts * part, Fault::Length, whole, parts * part);
    }
}

/// What a member says in a call, and the parts that packets would carry.
#[derive(Clone, Copy)]
pub struct Plan {
    /// It covers every buffer that peers reach, and its terms have the bytes of a part.
    pub digest: Digest,
    /// What this member sends, if anything.
    pub outgoing: Option<Parts>,
    /// Where its results go.
    pub results: Parts,
}

/// One kind of collective on `T`s, with the arguments that are not [`Operands`].
pub trait Pattern<T: Copy>: Receiver<T> {
    /// Whether all members get the same result, which a [`Relay`] can then hand round.
    const IS_ALIKE: bool = false;

    /// Checks the lengths too.
    #[track_caller]
    fn plan(self, call: Operands<T>) -> Plan;

    /// Whether the buffers overlap. It checks that they do so in a way that is allowed.
    #[track_caller]
    fn in_place(self, call: Operands<T>) -> bool;

    /// The steps of a call that is too large for packets.
    ///
    /// # Safety
    /// The call has been checked, and the round has the digest of its plan.
    #[track_caller]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool);

    /// Whether one step among `members` can carry parts of `bytes`, and by which relay if any.
    #[inline(always)]
    fn route(bytes: u32, members: u32) -> (bool, Option<Relay>) {
        let relay = if Self::IS_ALIKE { Relay::of(bytes, members) } else { None };
        (relay.is_some() | packets::fit(bytes, members), relay)
    }
}

impl Group {
    #[inline(always)]
    #[track_caller]
    pub(super) fn collective<T: Copy>(self, pattern: impl Pattern<T>, call: Operands<T>) {
        self.quickly::<true, _, _>(pattern, call);
    }

    /// Makes any call, in any job.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn fully<T: Copy, P: Pattern<T>>(self, pattern: P, call: Operands<T>) {
        let Operands { team, dst, src } = call;
        require(team.is_member(), Fault::NotMember, 0, 0);
        let (Plan { digest, outgoing, results }, in_place) =
            (pattern.plan(call), pattern.in_place(call));
        if self.by_hosts(team, digest, [dst.at, src.at], []) {
            return;
        }
        let (mut round, bytes) = (Round::open(self, team, digest), digest.collective_args.bytes);
        round.count(if outgoing.is_some() { bytes } else { 0 });
        let (fits, relay) = P::route(bytes.min(TOO_LARGE) as u32, team.size);
        // SAFETY: the call has been checked, and the step is made only if it fits.
        unsafe {
            if !fits {
                return pattern.large(round, call, in_place);
            }
            let step = Step { round, bytes: bytes as u32, relay, grain: Grain::Any };
            if let Some(parts) = outgoing {
                step.send::<T>(parts);
            }
            // Headers first: a member that disagrees may never send the packets.
            round.await_offers::<false>(round.offer(Some(false)), true);
            step.receive(pattern, results);
        }
        round.finish();
    }
}

/// Whether the `bytes` at `part` lie in the `parts * bytes` at `whole`. If so they must be its
/// first part or part number `own`.
#[inline(always)]
#[track_caller]
pub fn in_place(whole: usize, parts: usize, part: usize, own: usize, bytes: usize) -> bool {
    let overlaps = part < whole + parts * bytes && whole < part + bytes;
    require(!overlaps || part == whole || part == whole + own * bytes, Fault::Overlap, 0, 0);
    overlaps
}
