//! The relayed broadcast: a scatter and an all-gather, fused into one pass.
//!
//! Each member but the root reads one slice of the root's source, and stores it in the destinations
//! of all those members. The data thus crosses each link once, however large the team is.
//!
//! A destination need not be symmetric, so the members vote in the opening step. Unless all can and
//! want to relay, each pulls everything from the root.

use bytemuck::Pod;

use super::one_shot_push::payload;
use super::two_shot_reduce::slice_of;
use crate::arch::{Bits, Global, Load, Relaxed, Store, Streamed};
use crate::collective::plan::Operands;
use crate::collective::select::prefers_relay;
use crate::collective::{Members, Round};
use crate::copy::{One, Target};

/// The vote against relaying. It is no destination's offset, since the control block comes first.
const NO: u64 = 0;

/// A broadcast from the member `root`.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn broadcast<T: Pod>(mut round: Round, call: Operands<T>, root: u32, in_place: bool) {
    let (Operands { dst, src, .. }, Round { group, members, rank, .. }) = (call, round);
    let (bytes, is_root) = (src.len() * size_of::<T>(), rank == root);
    let relays = vote(&round, dst.at, is_root);
    let from = members.on(root, src.at);
    // SAFETY: the members agree on the digest, so all have `src`. If they relay, they have voted
    // for the same symmetric `dst`.
    unsafe {
        // A pair has nothing to gather, so its root pushes everything.
        if relays && is_root == (members.count == 2) {
            let slice = if is_root { 0 } else { rank - u32::from(rank > root) };
            let (start, len) = slice_of(bytes, slice as usize, (members.count as usize - 1).max(1));
            group.copy::<T, Streamed>(AllBut { members, root }, dst.at + start, from + start, len);
        }
        if if is_root { !in_place } else { !relays } {
            group.copy::<T, Streamed>(One::<Global>::TARGET, dst.at, from, bytes);
        }
    }
    round.finish();
    round.close(relays);
}

/// Begins the opening step, joins the group, and returns whether the members relay.
///
/// Each member sends each other a packet with the offset of its destination, or [`NO`]. They relay
/// if all those are the same offset, so all decide alike.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
fn vote(round: &Round, dst: usize, is_root: bool) -> bool {
    let (Round { group, members, .. }, handle) = (*round, round.group.pe.handle);
    // All members wait for the root's fence, so that begins before anything is loaded.
    let claimed = if is_root { round.send_header(true) } else { None };
    // If `dst` were in a team block, some members might not have it mapped.
    let is_willing = prefers_relay(handle) & !handle.is_host(dst) & !handle.has_team_blocks();
    let ours = if is_willing { dst.wrapping_sub(handle.control()) as u64 } else { NO };
    // The packet after the votes is flagged by any thread that finds a dissenting one.
    let veto = round.address(round.packet_at(members.count));
    // SAFETY: the scratch has a packet for each member and one more, and every member votes.
    unsafe {
        group.share(members.count, 1, |rank| round.send_packet(rank, round.rank, ours));
        round.await_peers::<true>(if is_root { claimed } else { round.send_header(is_willing) });
        // Even an unwilling member waits for the votes, or a late one could overwrite a newer packet.
        group.share(members.count, 1, |rank| {
            let [theirs, ..] = round.poll::<Bits, false>(round.packet_at(rank), 0, 1);
            if payload(theirs) != ours {
                Relaxed::store::<u64>(veto, round.flagged(0).into());
            }
        });
        group.join();
        is_willing && Global::load::<u64>(veto).0[0] != round.flagged(0)
    }
}

/// The target that is every member except the root.
#[derive(Clone, Copy)]
struct AllBut {
    members: Members,
    root: u32,
}

impl Target for AllBut {
    #[inline(always)]
    unsafe fn store<U>(self, at: usize, bits: Bits) {
        self.members.batches(|first, _| {
            self.members.each_on(first, at, |k, at| {
                if first + k as u32 != self.root {
                    // SAFETY: `Target::store` requires `at` to be writable on each of these members.
                    unsafe { Global::store::<U>(at, bits) }
                }
            })
        });
    }
}
