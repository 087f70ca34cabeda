//! Picks the algorithm of a collective with equal parts.
//!
//! The first row that applies is taken. `n` is the team's size, and `bytes` is the size of a part.
//!
//! | condition | algorithm |
//! |---|---|
//! | some members do not map each other's GPUs | [proxied](super::algorithm::proxied) |
//! | all members get the same result, `n > 2`, and `bytes <= 16 KiB <= n * bytes` with slices that fit | [two-shot push](super::algorithm::two_shot_push) |
//! | `n * bytes <= 32 KiB`, with `bytes` rounded up to 8 | [one-shot push](super::algorithm::one_shot_push) |
//! | otherwise | the collective's own, which [`Collective::large`] names |
//!
//! A large broadcast is [relayed](super::algorithm::relayed_broadcast) between separate GPUs, and
//! [pulled](super::algorithm::direct_pull) from the root if the PEs share one.
//!
//! A warp or a block makes the two pushes by a [fast path](super::algorithm::small_team_push) if
//! the team has at most 8 members.

use super::Round;
use super::algorithm::one_shot_push::{self, Step, TOO_LARGE};
use super::algorithm::small_team_push::LANES;
use super::algorithm::two_shot_push::TwoShot;
use super::fragment::{Alignment, Parts, are_words};
use super::plan::{Collective, Operands, Plan};
use crate::abi::{self, Fault, Handle};
use crate::arch::Global;
use crate::fault::require;
use crate::{Group, Scope, arch};

/// Whether packets can carry parts of `bytes` among `members`, and the slicing if in two shots.
#[inline(always)]
pub fn select_push(is_replicated: bool, bytes: u32, members: u32) -> (bool, Option<TwoShot>) {
    let two_shot = if is_replicated { TwoShot::of(bytes, members) } else { None };
    (two_shot.is_some() | one_shot_push::fit(bytes, members), two_shot)
}

/// Whether this PE would rather relay a large broadcast. Between separate GPUs the root's link is
/// the limit, but on a shared one a pull needs one fence less.
#[inline(always)]
pub fn prefers_relay(handle: Handle) -> bool {
    // SAFETY: the word is in the control block.
    unsafe { arch::read::<Global, u32, u32>(handle.control() | abi::SHARES_GPU) == 0 }
}

impl Group {
    /// Runs a collective by the algorithm that suits it.
    #[inline(always)]
    #[track_caller]
    pub(super) fn collective<T: Copy>(self, collective: impl Collective<T>, call: Operands<T>) {
        self.select_and_run::<true, _, _>(collective, call);
    }

    /// Picks the algorithm of a call, and runs it. The small calls of a warp or a block take a fast
    /// path. The others take the [general path](Self::run_general) if `FALLS_BACK`.
    ///
    /// Returns whether the call was made. The fallback is here, and not in the caller, because a
    /// Rust kernel would really test that result: its compiler does no jump threading.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub(crate) fn select_and_run<const FALLS_BACK: bool, T: Copy, P: Collective<T>>(
        self,
        collective: P,
        call: Operands<T>,
    ) -> bool {
        let (team, plan) = (call.team, collective.plan(call));
        let bytes = plan.digest.collective_args.bytes;
        let is_fast_path = matches!(self.scope, Scope::Warp | Scope::Block)
            & (team.flags | u32::from(self.pe.handle.counts()) == 0);
        let is_small = is_fast_path & (bytes < TOO_LARGE) & (team.size.wrapping_sub(1) < LANES);
        if is_small & ((bytes as u32).wrapping_sub(1) < self.size / LANES * LANES) {
            // SAFETY: the plan has checked the lengths, and there is a lane for each member and
            // fragment.
            unsafe { Round::open(self, team, plan.digest).push_by_lanes(collective, call, plan) };
            return true;
        }
        let bytes = arch::opaque(bytes as u32);
        let skew = plan.outgoing.map_or(0, Parts::skew) | plan.results.skew() | bytes;
        let (fits, two_shot) = P::select_push(bytes, team.size);
        if !(is_small & (team.size != 1) & are_words::<T>(skew) & fits) {
            if FALLS_BACK {
                self.run_general(collective, call);
            }
            return FALLS_BACK;
        }
        // SAFETY: the plan has checked the lengths, and the test above found whole words that fit,
        // among 2 to 8 members.
        unsafe {
            Round::open(self, team, plan.digest).push_by_words(collective, call, plan, two_shot)
        };
        true
    }

    /// The general path, which can make any call in any job.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub(crate) fn run_general<T: Copy, P: Collective<T>>(self, collective: P, call: Operands<T>) {
        let Operands { team, dst, src } = call;
        require(team.is_member(), Fault::NotMember, 0, 0);
        let (Plan { digest, outgoing, results }, in_place) =
            (collective.plan(call), collective.in_place(call));
        if self.try_proxied(team, digest, [dst.at, src.at], []) {
            return;
        }
        let (mut round, bytes) = (Round::open(self, team, digest), digest.collective_args.bytes);
        round.count(if outgoing.is_some() { bytes } else { 0 });
        let (fits, two_shot) = P::select_push(bytes.min(TOO_LARGE) as u32, team.size);
        // SAFETY: the call has been checked, and the step is made only if it fits.
        unsafe {
            if !fits {
                return collective.large(round, call, in_place);
            }
            let step = Step { round, bytes: bytes as u32, two_shot, alignment: Alignment::Any };
            if let Some(parts) = outgoing {
                step.send::<T>(parts);
            }
            // Headers first: a member that disagrees may never send the packets.
            round.await_peers::<false>(round.send_header(false));
            step.receive(collective, results);
        }
        round.finish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::calls::{Alltoall, Broadcast};

    fn algorithm<P: Collective<u8>>(bytes: u32, members: u32) -> &'static str {
        match P::select_push(bytes, members) {
            (false, _) => "large",
            (true, None) => "one-shot",
            (true, Some(_)) => "two-shot",
        }
    }

    #[test]
    fn distinct_results_take_one_shot_while_the_scratch_has_room() {
        assert_eq!(
            [0, 4096, 4097].map(|bytes| algorithm::<Alltoall>(bytes, 8)),
            ["one-shot", "one-shot", "large"]
        );
        assert_eq!(
            [128, 129].map(|bytes| algorithm::<Alltoall>(bytes, 256)),
            ["one-shot", "large"]
        );
    }

    #[test]
    fn a_replicated_result_takes_two_shots_in_the_middle() {
        assert_eq!(
            [2047, 2048, 16384, 16385].map(|bytes| algorithm::<Broadcast>(bytes, 8)),
            ["one-shot", "two-shot", "two-shot", "large"]
        );
        assert_eq!(
            [16384, 16385].map(|bytes| algorithm::<Broadcast>(bytes, 2)),
            ["one-shot", "large"]
        );
    }
}
