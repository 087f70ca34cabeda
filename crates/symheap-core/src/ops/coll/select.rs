//! The table that picks the algorithm of a collective on the host, and the dispatch to that algorithm.

use super::host::HostCall;
use super::{
    Collective, Pattern, bruck, linear, one_shot, pairwise, rabenseifner, rendezvous, two_shot,
};
use crate::Result;

/// A reduction across nodes gathers all sources while they have at most this many bytes together.
/// That takes half the rounds of Rabenseifner's, and combines in rank order, as on one node.
pub const MAX_GATHERED: usize = 256 << 10;

/// Each has the module of its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    OneShot,
    Linear,
    TwoShot,
    Pairwise,
    Rendezvous,
    Bruck,
    Rabenseifner,
}

/// What the choice depends on besides the call. It is the same on all members.
#[derive(Clone, Copy)]
pub struct Situation {
    pub members: usize,
    /// The number of nodes that have members.
    pub nodes: usize,
    /// Whether either buffer is in the device space. It does not matter if only the root has one.
    pub on_gpu: bool,
    /// Whether all members pass the same symmetric destination.
    pub is_symmetric: bool,
}

/// Picks the algorithm. The first row that matches wins. The rows name their collectives, so a new one
/// does not compile until it has been given its algorithms.
#[inline(always)]
pub fn select(call: &Collective, situation: Situation) -> Algorithm {
    use Algorithm::*;
    use Pattern::*;
    let Situation { members, nodes, on_gpu, is_symmetric } = situation;
    let source = call.extents(members)[1];
    let is_tiny = !on_gpu && one_shot::fits(source, members);
    let is_large = source.saturating_mul(members) > MAX_GATHERED;
    match (&call.pattern, nodes) {
        (Broadcast { .. } | Fcollect | Alltoall, _) if is_tiny => OneShot,
        (Reduce(_) | ReduceScatter(_) | Inscan(_) | Exscan(_), _) if is_tiny => OneShot,
        (Broadcast { .. } | Collect { .. } | Fcollect | Alltoall | Alltoalls(_), ..=1) => Linear,
        (Gather { .. } | Scatter { .. }, ..=1) => Linear,
        (Reduce(_) | ReduceTo { .. } | ReduceScatter(_) | Inscan(_) | Exscan(_), ..=1) => TwoShot,
        (Alltoall | Alltoalls(_), _) if is_symmetric => Pairwise,
        (Alltoall, _) if !is_large => Bruck,
        (Alltoall | Alltoalls(_) | Gather { .. } | Scatter { .. }, _) => Rendezvous,
        (Broadcast { .. } | Collect { .. } | Fcollect, _) => Bruck,
        (Reduce(_) | ReduceTo { .. } | ReduceScatter(_), _) if is_large => Rabenseifner,
        (Reduce(_) | ReduceTo { .. } | ReduceScatter(_) | Inscan(_) | Exscan(_), _) => Bruck,
    }
}

impl Algorithm {
    /// Runs `call` on the calling thread. The one-shot algorithm does not come here, but is inlined.
    ///
    /// # Safety
    /// [`select`] chose `self` for `call`, which has passed its checks. Its buffers are as
    /// [`Pe::collective`](crate::pe::Pe::collective) requires.
    pub unsafe fn run(self, host: &mut HostCall, call: &Collective, overlaps: bool) -> Result<()> {
        // SAFETY: each algorithm requires a checked call with mapped buffers, for which it was chosen.
        unsafe {
            match self {
                Self::Linear => linear::run(host, call, overlaps),
                Self::TwoShot => two_shot::run(host, call, overlaps),
                Self::Pairwise => pairwise::run(host, call),
                Self::Rendezvous => rendezvous::run(host, call),
                Self::Bruck => bruck::run(host, call),
                Self::Rabenseifner => rabenseifner::run(host, call),
                Self::OneShot => unreachable!("{self:?} has no host call"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use symheap_device::abi::Call;

    use super::super::operation::tests::all_calls;
    use super::Algorithm::*;
    use super::*;

    const HOST: Situation = Situation { members: 4, nodes: 1, on_gpu: false, is_symmetric: true };
    const CALLS: [Call; 9] = [
        Call::Broadcast,
        Call::Collect,
        Call::Fcollect,
        Call::Alltoall,
        Call::Alltoalls,
        Call::Reduce,
        Call::ReduceScatter,
        Call::Inscan,
        Call::Exscan,
    ];

    fn pick(which: Call, bytes: usize, situation: Situation) -> Algorithm {
        select(&all_calls(bytes / 4).find(|call| call.call() == which).unwrap(), situation)
    }

    #[test]
    fn each_collective_has_its_algorithm_in_each_situation() {
        let row = |bytes, situation| CALLS.map(|call| pick(call, bytes, situation));
        let one_node = [Linear, Linear, Linear, Linear, Linear, TwoShot, TwoShot, TwoShot, TwoShot];
        let small = [Bruck, Bruck, Bruck, Pairwise, Pairwise, Bruck, Bruck, Bruck, Bruck];
        let large =
            [Bruck, Bruck, Bruck, Pairwise, Pairwise, Rabenseifner, Rabenseifner, Bruck, Bruck];
        let tiny = |collect, strided| {
            [OneShot, collect, OneShot, OneShot, strided, OneShot, OneShot, OneShot, OneShot]
        };
        assert_eq!(row(16, HOST), tiny(Linear, Linear));
        assert_eq!(row(1 << 20, HOST), one_node);
        assert_eq!(row(16, Situation { on_gpu: true, ..HOST }), one_node);
        for nodes in 2..=4 {
            let cluster = Situation { nodes, ..HOST };
            assert_eq!(row(16, cluster), tiny(Bruck, Pairwise));
            assert_eq!(row(4096, cluster), small);
            assert_eq!(row(16, Situation { on_gpu: true, ..cluster }), small);
            assert_eq!(row(1 << 20, cluster), large);
        }
    }

    #[test]
    fn no_peer_on_another_node_accesses_a_buffer_that_only_its_owner_knows() {
        let calls = [Call::ReduceTo, Call::Gather, Call::Scatter, Call::Alltoall, Call::Alltoalls];
        let row = |bytes, situation| calls.map(|call| pick(call, bytes, situation));
        assert_eq!(row(16, HOST)[..3], [TwoShot, Linear, Linear]);
        let cluster = Situation { nodes: 2, on_gpu: true, is_symmetric: false, ..HOST };
        assert_eq!(row(16, cluster), [Bruck, Rendezvous, Rendezvous, Bruck, Rendezvous]);
        assert_eq!(row(1 << 20, cluster)[..2], [Rabenseifner, Rendezvous]);
    }

    #[test]
    fn the_thresholds_are_on_the_whole_source() {
        let around =
            |call, bytes: usize, situation| [0, 4].map(|more| pick(call, bytes + more, situation));
        assert_eq!(around(Call::Reduce, 992, HOST), [OneShot, TwoShot]);
        assert_eq!(around(Call::Alltoall, 992 / 4, HOST), [OneShot, Linear]);
        assert_eq!(
            around(Call::Reduce, 256, Situation { members: 64, ..HOST }),
            [OneShot, TwoShot]
        );
        let cluster = Situation { nodes: 2, ..HOST };
        assert_eq!(around(Call::Reduce, 64 << 10, cluster), [Bruck, Rabenseifner]);
        assert_eq!(around(Call::ReduceScatter, 16 << 10, cluster), [Bruck, Rabenseifner]);
    }
}
