//! Direct push: after a barrier step, each member stores its part in every member's destination.

use bytemuck::Pod;

use crate::arch::{Global, Streamed};
use crate::collective::Round;
use crate::collective::plan::Operands;
use crate::copy::One;

/// An all-gather of equal parts.
///
/// # Safety
/// The collective's checks have accepted `call`, and `round` has the digest of its plan.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn all_gather<T: Pod>(mut round: Round, call: Operands<T>, in_place: bool) {
    let (Operands { team, dst, src }, group) = (call, round.group);
    let bytes = src.len() * size_of::<T>();
    let own = dst.at + team.my_pe() * bytes;
    // Peers write the other parts once the call has begun, so an in-place source first moves to
    // its own part.
    let from = if in_place { own } else { src.at };
    // SAFETY: the members agree on the digest, so all have `dst`.
    unsafe {
        if from != src.at {
            group.copy::<T, Streamed>(One::<Global>::TARGET, from, src.at, bytes);
            group.join();
        }
        round.sync();
        group.copy::<T, Streamed>(round.members, own, from, bytes);
    }
    group.join();
    round.sync();
}
