//! Teams, as a kernel sees them.

use crate::abi::{self, Handle};

/// An ordered set of PEs that run collectives together: [`Pe::world`](crate::Pe::world), or a
/// team that the host passed as an argument.
///
/// On a PE that is outside the team the host passes `None`, which arrives as a team of no PEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    /// World number of the member of rank 0.
    start: u32,
    /// Never zero.
    pub(crate) stride: i32,
    pub(crate) size: u32,
    pub(crate) rank: u32,
    /// Offset of the team's state in the control block.
    pub(crate) state: u32,
}

impl Team {
    #[doc(hidden)]
    pub const INVALID: Self = Self { start: 0, stride: 1, size: 0, rank: 0, state: 0 };

    /// # Safety
    /// The members are PEs of the job, the caller has that rank, and all have reset state `index`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(start: usize, stride: isize, size: usize, rank: usize, index: usize) -> Self {
        let state = abi::team_state(index) as u32;
        Self {
            start: start as u32,
            stride: stride as i32,
            size: size as u32,
            rank: rank as u32,
            state,
        }
    }

    #[inline(always)]
    pub(crate) fn world(handle: Handle) -> Self {
        // SAFETY: the runtime sets up state 0 for all PEs.
        unsafe { Self::new(0, 1, handle.pes() as usize, handle.pe() as usize, 0) }
    }

    /// Whether this PE is in the team.
    #[inline(always)]
    pub fn is_member(self) -> bool {
        self.size != 0
    }

    /// This PE's number in the team: `shmem_team_my_pe`. It is 0 if the PE is not a member.
    #[inline(always)]
    pub fn my_pe(self) -> usize {
        self.rank as usize
    }

    /// PEs in the team: `shmem_team_n_pes`. It is 0 if this PE is not a member.
    #[inline(always)]
    pub fn n_pes(self) -> usize {
        self.size as usize
    }

    /// The number in `other` of this team's PE `pe`, if both have it: `shmem_team_translate_pe`.
    #[inline(always)]
    pub fn translate_pe(self, pe: usize, other: Team) -> Option<usize> {
        if pe >= self.n_pes() {
            return None;
        }
        let apart = self.start as i32 + pe as i32 * self.stride - other.start as i32;
        let rank = apart.checked_div(other.stride)?;
        (rank * other.stride == apart && (rank as u32) < other.size).then_some(rank as usize)
    }
}
