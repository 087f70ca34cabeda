//! Who sends what to whom in a stream collective, whichever protocol moves the data.

use symheap_device::abi::{Ranks, Reduction, Spread};

use crate::base::ReduceOp;
use crate::ops::{Collective, Pattern};

/// What an owner does with the parts that the senders give it.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// It places them side by side in its destination.
    Exchange,
    /// It reduces them into its destination.
    Combine,
    /// It reduces them, and gives the result to the receivers, which place the owners' results side by
    /// side. A single sender's part is passed on as it is.
    Relay,
}

/// One member's view of a collective: each sender gives each owner one part of its source.
#[derive(Clone, Copy)]
pub struct Plan {
    /// This member's rank, and the number of members.
    pub rank: u32,
    pub members: u32,
    pub dst: usize,
    /// The bytes from one part of the destination to the next.
    pub dst_step: usize,
    pub src: usize,
    /// The bytes from one part of the source to the next. It is 0 if all owners get the same part.
    pub src_step: usize,
    /// The size of a part.
    pub bytes: usize,
    /// In a relay, the size of the buffers, at whose end the last parts are cut short.
    pub total: usize,
    /// In a strided all-to-all, the bytes between two elements of the destination and the source.
    pub gaps: [usize; 2],
    pub shape: Shape,
    /// The members that have a source.
    pub senders: Ranks,
    /// The members that get a part from each sender.
    pub owners: Ranks,
    /// The members that have a destination.
    pub receivers: Ranks,
    pub reduction: Reduction,
}

/// The kernels' form of an operator that they have, in a team of `members`.
pub fn reduction(op: &ReduceOp, spread: Spread, members: usize) -> Reduction {
    let (kind, code) = op.native().expect("the call has been checked");
    Reduction::new(kind, code, spread, if op.averages() { members } else { 1 })
}

impl Plan {
    /// An exchange in which all members send `bytes` at `src` to all, who place them at `dst`.
    pub fn among_all(
        (members, rank): (usize, usize),
        [dst, src]: [usize; 2],
        bytes: usize,
    ) -> Self {
        let all = Ranks::all(members as u32);
        Self {
            rank: rank as u32,
            members: members as u32,
            dst,
            dst_step: 0,
            src,
            src_step: 0,
            bytes,
            total: usize::MAX,
            gaps: [0; 2],
            shape: Shape::Exchange,
            senders: all,
            owners: all,
            receivers: all,
            reduction: Reduction::NONE,
        }
    }

    /// The plan of `call` in which each member's data goes straight to all that need it.
    pub fn of(call: &Collective, team @ (members, _): (usize, usize)) -> Self {
        use Pattern::*;
        let mut plan = Self::among_all(team, [call.dst, call.src], call.bytes());
        if let Alltoalls(strides) = call.pattern {
            plan.gaps = strides.map(|stride| (stride - 1) * call.size);
        }
        if let Some((op, spread)) = call.pattern.reduction() {
            (plan.shape, plan.reduction) = (Shape::Combine, reduction(op, spread, members));
        }
        let [dst_step, src_step] = plan.gaps.map(|gap| plan.bytes + call.count * gap);
        let root = Ranks::only(call.pattern.root().unwrap_or(0) as u32);
        match call.pattern {
            Reduce(_) | Inscan(_) | Exscan(_) => plan,
            Broadcast { .. } => Self { senders: root, ..plan },
            Fcollect | Collect { .. } => Self { dst_step, ..plan },
            Alltoall | Alltoalls(_) => Self { dst_step, src_step, ..plan },
            Gather { .. } => Self { dst_step, owners: root, receivers: root, ..plan },
            Scatter { .. } => Self { src_step, senders: root, ..plan },
            ReduceTo { .. } => Self { owners: root, receivers: root, ..plan },
            ReduceScatter(_) => Self { src_step, ..plan },
        }
    }

    /// The same call with these distances between the parts of the destination and of the source.
    pub fn spaced(self, [dst, src]: [Option<usize>; 2]) -> Self {
        let step = |own: usize, new: Option<usize>| new.filter(|_| own != 0).unwrap_or(own);
        Self { dst_step: step(self.dst_step, dst), src_step: step(self.src_step, src), ..self }
    }

    /// The same call with an owner for each slice of the data. A `root` owns none, since its link
    /// carries all of the data once already.
    pub fn sliced(self, root: Option<usize>) -> Self {
        let owners =
            root.map_or(Ranks::all(self.members), |root| Ranks::except(root as u32, self.members));
        let slice = self.bytes.div_ceil(owners.count as usize);
        // Long slices begin on cache lines.
        let slice = slice.next_multiple_of(if slice > 4096 { 128 } else { 16 });
        let (shape, total) = (Shape::Relay, self.bytes);
        Self { dst_step: slice, src_step: slice, bytes: slice, total, shape, owners, ..self }
    }

    /// This member's index among `ranks`, if it is one of them.
    pub fn index(&self, ranks: Ranks) -> Option<u32> {
        ranks.index(self.rank, self.members)
    }

    /// The size of the part for the owner of this index.
    pub fn len(&self, owner: u32) -> usize {
        self.bytes.min(self.total.saturating_sub(owner as usize * self.src_step))
    }

    /// The members whose parts lie side by side in a destination.
    pub fn givers(&self) -> Ranks {
        if self.shape == Shape::Relay { self.owners } else { self.senders }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slices_of_the_members_but_the_root_tile_the_data() {
        let plan = Plan::among_all((5, 0), [0; 2], 70).sliced(Some(1));
        assert_eq!([0, 1, 2, 3].map(|owner| plan.len(owner)), [32, 32, 6, 0]);
        assert_eq!(plan.index(plan.owners), Some(3));
    }
}
