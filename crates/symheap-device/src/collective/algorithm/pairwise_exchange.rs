//! Pairwise exchange: in turn `k`, the member of rank `r` sends to rank `r + k`, wrapping around.

use bytemuck::Pod;

use crate::arch::{Bits, Global, Streamed};
use crate::collective::Round;
use crate::collective::plan::Operands;
use crate::copy::{One, SWAP_DEPTH};

/// An all-to-all of parts of `len` elements.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn all_to_all<T: Pod>(mut round: Round, call: Operands<T>, len: usize, in_place: bool) {
    let (Operands { team, dst, src }, group) = (call, round.group);
    let bytes = len * size_of::<T>();
    let mut movers = group;
    round.sync();
    // SAFETY: the members agree on the digest, so all have `dst`, and all or none work in place.
    round.each_in_turn(
        #[inline(always)]
        |rank| unsafe {
            let theirs = round.members.on(rank, dst.at + team.my_pe() * bytes);
            let ours = src.at + rank as usize * bytes;
            if !in_place {
                return group.copy::<T, Streamed>(One::<Global>::TARGET, theirs, ours, bytes);
            }
            // In place, two members swap these parts, and each does one half of the swap.
            let half = (bytes / 2).next_multiple_of(size_of::<Bits>()).min(bytes);
            let (start, len) = if round.rank < rank { (0, half) } else { (half, bytes - half) };
            if round.rank != rank {
                movers.swap::<T>(ours + start, theirs + start, len);
                movers = movers.after(SWAP_DEPTH, len);
            }
        },
    );
    group.join();
    round.sync();
}

impl Round {
    /// Calls `f` with every rank, starting after our own, so that the members do not all use one
    /// link at once.
    #[inline(always)]
    pub(super) fn each_in_turn(&self, mut f: impl FnMut(u32)) {
        let mut rank = self.rank;
        loop {
            rank = if rank + 1 == self.members.count { 0 } else { rank + 1 };
            f(rank);
            if rank == self.rank {
                return;
            }
        }
    }
}
