//! The collectives of a team that spans nodes or GPUs without peer access. The members' hosts run
//! them at the kernels' request.

use crate::abi::{Awaits, Call, CollectiveArgs, Fault, ProxyOp, RequestHeader};
use crate::collective::Digest;
use crate::fault::require;
use crate::{Group, Team, proxy};

impl Group {
    /// If the team is such a one, has the proxy make the call and returns true. The caller has
    /// checked the buffers. The barrier of any other team still completes the requests to other nodes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub(crate) fn try_proxied<const N: usize>(
        self,
        team: Team,
        digest: Digest,
        [dst, src]: [usize; 2],
        more: [usize; N],
    ) -> bool {
        let (handle, is_barrier) = (self.pe.handle, digest.call == Call::Barrier);
        if team.flags == 0 && !(is_barrier && handle.is_proxied()) {
            return false;
        }
        core::hint::cold_path();
        let is_local = is_barrier && team.flags == 0;
        require(is_local || team.flags == Team::PROXIED, Fault::TeamWithoutGpu, 0, 0);
        let CollectiveArgs { bytes, detail } = digest.collective_args;
        let op = if is_local { ProxyOp::TeamQuiet } else { ProxyOp::Collective };
        let request =
            RequestHeader::of_team(op, Awaits::Target, digest.call as u32, [team.state, 0]);
        let element = ((detail >> 16) as usize) << 32 | detail as u16 as usize;
        self.join();
        if self.rank() == 0 && (!is_local || handle.is_multi_node()) {
            // SAFETY: the caller has checked that the buffers have the sizes that the call needs.
            unsafe {
                match (digest.call, &more[..]) {
                    (Call::Sync | Call::Barrier, _) => proxy::submit_for_team(handle, request, []),
                    (_, &[a, b, c]) => {
                        proxy::submit_for_team(handle, request, [dst, src, bytes, element, a, b, c])
                    }
                    _ => proxy::submit_for_team(handle, request, [dst, src, bytes, element]),
                };
            }
        }
        self.join();
        !is_local
    }
}
