//! The fast paths of the pushes, for a warp or a block in a team of at most [`BATCH`] members.
//!
//! A block's warps share four schedulers, so the time of a small call is mostly that of issuing its
//! instructions. These paths have a third as many as the general one. They send the same packets,
//! so the members need not take the same path.

use super::one_shot_push::{Incoming, Step, payload};
use super::two_shot_push::TwoShot;
use crate::abi::PAYLOAD;
use crate::arch::{self, Bits, Relaxed, WARP};
use crate::collective::Round;
use crate::collective::fragment::{Alignment, Fragment, Parts};
use crate::collective::members::BATCH;
use crate::collective::plan::{Collective, Operands, Plan};
use crate::warp;

/// The neighbouring lanes that share a fragment, one for each member.
pub const LANES: u32 = BATCH as u32;
const LARGEST_BLOCK: u32 = 1024;

// A fragment's byte offset is then also the rank of its first lane, and no call that has a lane for
// each packet is large enough for two shots.
const _: () = assert!(BATCH == PAYLOAD && LARGEST_BLOCK * LANES < TwoShot::BYTES);

impl Round {
    /// Waits for the headers. That comes before any packet, since a member that disagrees may never
    /// send those. The overlap check is hidden in the wait: it can be this late because a forbidden
    /// overlap still keeps all accesses within the buffers.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    fn await_and_check<T: Copy>(
        &self,
        claimed: Option<u32>,
        collective: impl Collective<T>,
        call: Operands<T>,
    ) {
        if claimed.is_some() {
            let [mut dst, mut src] = [call.dst, call.src];
            [dst.at, src.at] = [arch::add_high(dst.at, 0), arch::add_high(src.at, 0)];
            collective.in_place(Operands { dst, src, ..call });
        }
        self.await_peers::<false>(claimed);
    }

    /// A push in which each thread sends one packet and receives one.
    ///
    /// # Safety
    /// `plan` belongs to `call`, and the group has a lane for each member and fragment, of which
    /// there is at least one.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn push_by_lanes<T: Copy>(
        mut self,
        collective: impl Collective<T>,
        call: Operands<T>,
        plan: Plan,
    ) {
        self.has_thread_per_member = true;
        let bytes = arch::opaque(plan.digest.collective_args.bytes as u32);
        let has_data = self.group.rank / WARP * WARP < bytes;
        // This is computed both before and after the headers, so that warps without data skip it.
        let lane = || {
            let thread = arch::opaque(self.group.rank);
            let (rank, offset) = (thread % LANES, thread / LANES * LANES);
            let ours =
                Incoming::direct(&self, Fragment::at(offset, bytes, Alignment::Halves), bytes);
            (ours, ((rank < self.members.count) & (offset < bytes)).then_some(rank))
        };
        // SAFETY: the plan has checked the buffers, and only a lane that has a member and a
        // fragment accesses them.
        unsafe {
            if let Some(parts) = plan.outgoing.filter(|_| has_data)
                && let (ours, Some(rank)) = lane()
            {
                ours.send(rank, ours.fragment.load::<T>(Parts::one(parts.from(rank).at), 1)[0]);
            }
            self.await_and_check(self.send_header(false), collective, call);
            if has_data {
                warp::sync();
                let (ours, rank) = lane();
                let sender = rank.filter(|&rank| collective.receives_from(rank));
                let packet = self.poll_in_warp::<Relaxed, Bits, false>(
                    sender.map(|rank| ours.packet_offset(rank)),
                );
                collective.lane(ours, plan.results, sender, payload(packet));
            }
        }
        self.finish();
    }

    /// A push in which each thread exchanges whole words with every member.
    ///
    /// # Safety
    /// `plan` and `two_shot` belong to `call`, whose parts are whole aligned words that fit the
    /// scratch. The team has 2 to 8 members.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn push_by_words<T: Copy>(
        mut self,
        collective: impl Collective<T>,
        call: Operands<T>,
        plan: Plan,
        two_shot: Option<TwoShot>,
    ) {
        let (bytes, claimed) = (plan.digest.collective_args.bytes as u32, self.send_header(false));
        let step = Step { round: self, bytes, two_shot, alignment: Alignment::Word };
        // SAFETY: the plan has checked the buffers, the parts are words that fit, and the headers
        // are awaited before any packet.
        unsafe {
            if let Some(parts) = plan.outgoing {
                step.specialized(
                    #[inline(always)]
                    |step| step.send::<T>(parts),
                );
            }
            self.await_and_check(claimed, collective, call);
            step.specialized(
                #[inline(always)]
                |step| step.receive(collective, plan.results),
            );
        }
        self.finish();
    }
}

impl Step {
    /// Calls `f` in a branch for 2, for 3 to 4, or for 5 to 8 members, so that the compiler
    /// specializes it.
    #[inline(always)]
    fn specialized(self, f: impl Fn(Self)) {
        let of = |fewest, most| {
            let mut step = self;
            step.round.members = self.round.members.between(fewest, most);
            step
        };
        match self.round.members.count {
            5.. => f(of(5, 8)),
            3.. => f(of(3, 4)),
            _ => f(Self { two_shot: None, ..of(2, 2) }),
        }
    }
}
