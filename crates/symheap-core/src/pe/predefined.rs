//! The predefined teams. Every PE works them out from what all said at the start, when it first
//! needs one, so that asking for one is not collective.

use std::sync::Arc;

use crate::base::members::Members;
use crate::base::predefined::{CORRECTED, Predefined};
use crate::pe::Pe;
use crate::team::TeamState;

impl Pe {
    /// `None` if this PE is not in the team.
    pub fn predefined(&self, which: Predefined) -> Option<&Arc<TeamState>> {
        use Predefined::*;
        let corrected = self.layout.corrected.get();
        let layout = corrected.unwrap_or(&self.layout.foreseen);
        let index = match (which, corrected) {
            (World, _) => return Some(&self.teams.world),
            (SameGpu, Some(_)) => CORRECTED,
            (GpuLeaders, Some(_)) => CORRECTED + 1,
            (GpuAtomic, Some(_)) => CORRECTED + 2,
            _ => which as usize,
        };
        let form = || {
            let (job, mut counts) = (&self.job, vec![0; self.job.pes()]);
            let mut has = |pe: usize| match which {
                World => true,
                Shared | Node => !job.is_remote(pe),
                SameMypeNode => {
                    counts[job.node_of(pe)] += 1;
                    counts[job.node_of(pe)] == job.local_rank(self.me) + 1
                }
                _ if layout[pe].is_none() => false,
                Gpu => true,
                GpuLeaders => layout[pe] == Some(pe),
                GpuShared => !job.is_remote(pe),
                GpuAtomic if self.layout.has_native_atomics() => !job.is_remote(pe),
                SameGpu | GpuAtomic => layout[pe] == layout[self.me],
            };
            let members: Members = (0..self.job.pes()).filter(|&pe| has(pe)).collect();
            self.teams.numbers.team(members, index, 0, matches!(which, Gpu | GpuShared | GpuAtomic))
        };
        self.teams.predefined[index].get_or_init(form).as_ref()
    }

    /// The team of calls that all PEs with a GPU make. If that is all PEs it is the world, so that
    /// one that makes a call of the world instead is found out.
    pub fn gpu_team(&self) -> Option<&Arc<TeamState>> {
        self.predefined(if self.layout.is_mixed() { Predefined::Gpu } else { Predefined::World })
    }
}
