//! The description of a collective with equal parts, which is all that the algorithms need to know
//! of it.

use super::algorithm::one_shot_push::Receiver;
use super::algorithm::two_shot_push::TwoShot;
use super::fragment::Parts;
use super::select::select_push;
use super::{Digest, Round};
use crate::abi::Fault;
use crate::fault::require;
use crate::{Team, View};

/// A call's team and buffers.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub team: Team,
    pub dst: View<T>,
    pub src: View<T>,
}

impl<T> Operands<T> {
    /// Ends the job unless `ok`. If this PE is not a member, that is reported as the cause instead
    /// of `fault`.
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

/// A call's digest, and the parts that packets would carry.
#[derive(Clone, Copy)]
pub struct Plan {
    /// It covers every buffer that peers access, and includes the bytes of a part.
    pub digest: Digest,
    /// What this member sends, if anything.
    pub outgoing: Option<Parts>,
    /// Where its results go.
    pub results: Parts,
}

/// A collective on `T`s. The value holds the arguments that are not [`Operands`], such as the root.
pub trait Collective<T: Copy>: Receiver<T> {
    /// Whether all members get the same result, which allows a [`TwoShot`].
    const IS_REPLICATED: bool = false;

    /// Checks the lengths, and describes the call.
    #[track_caller]
    fn plan(self, call: Operands<T>) -> Plan;

    /// Whether the buffers overlap. It ends the job if they do so in a way that is not allowed.
    #[track_caller]
    fn in_place(self, call: Operands<T>) -> bool;

    /// Runs the collective's algorithm for parts that are too large for packets.
    ///
    /// # Safety
    /// `plan` and `in_place` have accepted the call, and `round` has the digest of that plan.
    #[track_caller]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool);

    /// [`select_push`] for this collective.
    #[inline(always)]
    fn select_push(bytes: u32, members: u32) -> (bool, Option<TwoShot>) {
        select_push(Self::IS_REPLICATED, bytes, members)
    }
}

/// Whether the `bytes` at `part` overlap the `parts * bytes` at `whole`. If so, they must be its
/// first part or part number `own`, or the job ends.
#[inline(always)]
#[track_caller]
pub fn in_place(whole: usize, parts: usize, part: usize, own: usize, bytes: usize) -> bool {
    let overlaps = part < whole + parts * bytes && whole < part + bytes;
    require(!overlaps || part == whole || part == whole + own * bytes, Fault::Overlap, 0, 0);
    overlaps
}
