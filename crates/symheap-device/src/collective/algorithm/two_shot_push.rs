//! The two-shot push, for a result that is the same on all members.
//!
//! In the first shot, each member receives the packets of one slice, and computes that slice of the
//! result. In the second, it pushes the slice to all members. A member therefore sends twice the
//! bytes of a part, however large the team is. Both shots use the packets and the
//! [`Step`](super::one_shot_push::Step) of the one-shot push.

use crate::abi::{PACKETS, PAYLOAD};

/// The slicing of a two-shot push. Each member owns one slice of the result.
#[derive(Clone, Copy)]
pub struct TwoShot {
    /// A slice has `1 << shift` bytes. The last members' slices may be empty.
    pub shift: u32,
}

impl TwoShot {
    /// The bytes of data that one shot has room for. A member that would send this much in a
    /// one-shot push takes as long as with two shots.
    pub const BYTES: u32 = (PACKETS * PAYLOAD / 2) as u32;

    /// The slicing of `bytes` among `members`, if it fits and is faster than a one-shot push.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slices_cover_the_part_and_fit_the_scratch() {
        let mut chosen = 0;
        for members in 1..=256 {
            for bytes in (0..20_000).step_by(61) {
                let Some(TwoShot { shift }) = TwoShot::of(bytes, members) else { continue };
                assert!(
                    (bytes..=TwoShot::BYTES).contains(&(members << shift)),
                    "{bytes} among {members}"
                );
                assert!(1 << shift >= PAYLOAD);
                chosen += 1;
            }
        }
        assert!(chosen > 0);
    }
}
