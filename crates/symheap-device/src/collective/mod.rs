//! Collectives. Each is a few steps of a [`Round`].
//!
//! A small one is a single step that pushes flagged packets, with no fence. A large one moves the
//! data straight between the users' buffers, between two steps that order it. That of a team on several
//! machines is made by the members' hosts.

mod digest;
mod members;
pub(crate) mod movement;
mod packets;
pub(crate) mod pattern;
mod piece;
mod quick;
pub(crate) mod reduce;
mod round;

pub(crate) use digest::Digest;
pub(crate) use members::Members;
pub(crate) use round::Round;

use crate::abi::{Call, CollectiveArgs, Fault, ProxyOp, RequestHeader};
use crate::fault::require;
use crate::{Group, Team, proxy};

/// Every member of the team makes the same calls in the same order, each with one group at a
/// time. The groups may differ in scope and shape.
///
/// A member's buffers are used only while it is in the call, so no barrier is needed around one.
impl Group {
    /// Waits for the team's other members: `shmem_team_sync`. Each then sees the stores that the
    /// others' groups made before it.
    #[inline(always)]
    #[track_caller]
    pub fn sync(self, team: Team) {
        self.meet(team, Digest::of(Call::Sync));
    }

    /// [`sync`](Self::sync) of the world: `shmem_sync_all`.
    #[inline(always)]
    #[track_caller]
    pub fn sync_all(self) {
        self.sync(self.pe.world());
    }

    /// Completes the group's transfers, then does a [`sync`](Self::sync): `shmem_barrier`.
    #[inline(always)]
    #[track_caller]
    pub fn barrier(self, team: Team) {
        self.meet(team, Digest::of(Call::Barrier));
    }

    /// [`barrier`](Self::barrier) of the world: `shmem_barrier_all`.
    #[inline(always)]
    #[track_caller]
    pub fn barrier_all(self) {
        self.barrier(self.pe.world());
    }

    #[inline(always)]
    #[track_caller]
    fn meet(self, team: Team, digest: Digest) {
        if !self.by_hosts(team, digest, [0; 2], []) {
            Round::open(self, team, digest).meet();
        }
    }

    /// Has the host make the call if the team is on several machines, and says whether it is.
    /// The buffers have been checked.
    #[inline(always)]
    #[track_caller]
    fn by_hosts<const N: usize>(
        self,
        team: Team,
        digest: Digest,
        [dst, src]: [usize; 2],
        more: [usize; N],
    ) -> bool {
        if team.flags == 0 {
            return false;
        }
        core::hint::cold_path();
        require(team.flags == Team::MULTI_NODE, Fault::TeamWithoutGpu, 0, 0);
        let (handle, CollectiveArgs { bytes, detail }) = (self.pe.handle, digest.collective_args);
        let header = RequestHeader::new(ProxyOp::Collective, [digest.call as u32, 0], team.state);
        let element = ((detail >> 16) as usize) << 32 | detail as u16 as usize;
        self.join();
        if self.rank() == 0 {
            // SAFETY: the buffers have the sizes that the call needs.
            unsafe {
                match (digest.call, &more[..]) {
                    (Call::Sync | Call::Barrier, _) => proxy::ask(handle, header, []),
                    (_, &[a, b, c]) => {
                        proxy::ask(handle, header, [dst, src, bytes, element, a, b, c])
                    }
                    _ => proxy::ask(handle, header, [dst, src, bytes, element]),
                };
            }
        }
        self.join();
        true
    }
}
