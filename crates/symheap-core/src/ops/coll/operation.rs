//! What each collective is, apart from the algorithms that carry it out: its arguments, the extents
//! of its buffers, its checks, and what its members must agree on.

use symheap_device::abi::{Call, Rows, Spread};

use crate::base::{ReduceOp, Signature, mix};
use crate::{Result, bail, ensure};

/// A collective, with the arguments that only it has.
#[derive(Clone, Copy)]
pub enum Pattern {
    /// Copies the root's source to every member.
    Broadcast {
        /// The root's rank in the team.
        root: usize,
        /// Whether the root's own destination is written too.
        to_root: bool,
    },
    /// Concatenates sources of different lengths on every member (`MPI_Allgatherv`).
    Collect {
        /// The size of the destination in bytes.
        room: usize,
    },
    /// Concatenates sources of one length on every member (`MPI_Allgather`).
    Fcollect,
    /// Sends block `k` of each source to member `k`.
    Alltoall,
    /// An all-to-all with the element strides of the destination and of the source.
    Alltoalls([usize; 2]),
    /// Gives every member the reduction of all sources (`MPI_Allreduce`).
    Reduce(ReduceOp),
    /// Gives member `k` block `k` of that reduction.
    ReduceScatter(ReduceOp),
    /// Gives member `k` the reduction of the sources of members 0 to `k`.
    Inscan(ReduceOp),
    /// Gives member `k` the reduction of the sources of the members before it, and member 0 zeros.
    Exscan(ReduceOp),
    /// Gives the root the reduction of all sources (`MPI_Reduce`). Only the root has a destination.
    ReduceTo {
        /// The operator.
        op: ReduceOp,
        /// The root's rank in the team.
        root: usize,
    },
    /// Concatenates sources of one length on the root. Only the root has a destination.
    Gather {
        /// The root's rank in the team.
        root: usize,
    },
    /// Gives member `k` block `k` of the root's source. Only the root has a source.
    Scatter {
        /// The root's rank in the team.
        root: usize,
    },
}

impl Pattern {
    /// Builds the pattern of `call`, or returns `None` if that is no collective on data.
    ///
    /// The arguments are the root and whether a broadcast writes the root's destination, a collect's
    /// room, or the two strides. `op` is called only for a reduction or a scan.
    #[inline(always)]
    pub fn new(
        call: Call,
        [a, b]: [usize; 2],
        op: impl FnOnce() -> Option<ReduceOp>,
    ) -> Option<Self> {
        Some(match call {
            Call::Broadcast => Self::Broadcast { root: a, to_root: b != 0 },
            Call::Collect => Self::Collect { room: a },
            Call::Fcollect => Self::Fcollect,
            Call::Alltoall => Self::Alltoall,
            Call::Alltoalls => Self::Alltoalls([a, b]),
            Call::Reduce => Self::Reduce(op()?),
            Call::ReduceScatter => Self::ReduceScatter(op()?),
            Call::Inscan => Self::Inscan(op()?),
            Call::Exscan => Self::Exscan(op()?),
            Call::ReduceTo => Self::ReduceTo { op: op()?, root: a },
            Call::Gather => Self::Gather { root: a },
            Call::Scatter => Self::Scatter { root: a },
            _ => return None,
        })
    }

    /// The code by which messages and kernels name this collective.
    #[inline]
    pub fn call(&self) -> Call {
        match self {
            Self::Broadcast { .. } => Call::Broadcast,
            Self::Collect { .. } => Call::Collect,
            Self::Fcollect => Call::Fcollect,
            Self::Alltoall => Call::Alltoall,
            Self::Alltoalls(_) => Call::Alltoalls,
            Self::Reduce(_) => Call::Reduce,
            Self::ReduceScatter(_) => Call::ReduceScatter,
            Self::Inscan(_) => Call::Inscan,
            Self::Exscan(_) => Call::Exscan,
            Self::ReduceTo { .. } => Call::ReduceTo,
            Self::Gather { .. } => Call::Gather,
            Self::Scatter { .. } => Call::Scatter,
        }
    }

    /// The root's rank, if the collective has a root.
    #[inline]
    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root, .. }
            | Self::ReduceTo { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// Whether member `rank` has a destination, and whether it has a source.
    #[inline]
    pub fn has_buffers(&self, rank: usize) -> [bool; 2] {
        match *self {
            Self::ReduceTo { root, .. } | Self::Gather { root } => [rank == root, true],
            Self::Scatter { root } => [true, rank == root],
            _ => [true; 2],
        }
    }

    /// For a reduction or a scan: its operator, and which members get which results. A reduction to
    /// a root counts as [`Spread::All`].
    #[inline]
    pub(super) fn reduction(&self) -> Option<(&ReduceOp, Spread)> {
        match self {
            Self::Reduce(op) | Self::ReduceTo { op, .. } => Some((op, Spread::All)),
            Self::ReduceScatter(op) => Some((op, Spread::Own)),
            Self::Inscan(op) => Some((op, Spread::Inclusive)),
            Self::Exscan(op) => Some((op, Spread::Exclusive)),
            _ => None,
        }
    }

    /// Whether the result of member `to` depends on the source of member `from`.
    #[inline]
    pub(super) fn sends(&self, from: usize, to: usize) -> bool {
        match *self {
            Self::Broadcast { root, .. } | Self::Scatter { root } => from == root,
            Self::ReduceTo { root, .. } | Self::Gather { root } => to == root,
            Self::Inscan(_) => from <= to,
            Self::Exscan(_) => from < to,
            _ => true,
        }
    }
}

/// One member's arguments to a collective.
#[derive(Clone, Copy)]
pub struct Collective {
    /// Which collective it is.
    pub pattern: Pattern,
    /// This PE's address of the destination, or 0 if it [has none](Pattern::has_buffers).
    pub dst: usize,
    /// This PE's address of the source, or 0 if it has none.
    pub src: usize,
    /// The number of elements in a block, which is what one member gives to one other.
    pub count: usize,
    /// The size of an element in bytes.
    pub size: usize,
    /// Whether the source is not symmetric, but host memory with the same contents on all members.
    pub is_constant: bool,
    /// For the destination and the source: whether all members have that buffer in a heap. Its
    /// address is then the symmetric one. Other members may still pass other buffers on a stream.
    pub is_symmetric: [bool; 2],
}

impl Collective {
    /// The `room` of a collect whose destination is ordinary memory of unknown size.
    pub const UNKNOWN_ROOM: usize = 1 << 62;

    /// A call whose addresses are the program's, and have not been resolved yet.
    #[inline]
    pub fn new(pattern: Pattern, [dst, src]: [usize; 2], count: usize, size: usize) -> Self {
        Self { pattern, dst, src, count, size, is_constant: false, is_symmetric: [false; 2] }
    }

    /// See [`Pattern::call`].
    #[inline]
    pub fn call(&self) -> Call {
        self.pattern.call()
    }

    /// The size of a block.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.count * self.size
    }

    /// Whether no member has data. In a collect, the others may have some although this one has none.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 && !matches!(self.pattern, Pattern::Collect { .. })
    }

    /// The bytes that the call spans at the destination and at the source, in a team of `members`.
    /// If only the root has one of the buffers, they are the root's.
    #[inline(always)]
    pub fn extents(&self, members: usize) -> [usize; 2] {
        let one = self.count.saturating_mul(self.size);
        let all = one.saturating_mul(members);
        match self.pattern {
            Pattern::Collect { room } => [room, one],
            Pattern::Fcollect | Pattern::Gather { .. } => [all, one],
            Pattern::Alltoall => [all, all],
            Pattern::Alltoalls(strides) => strides.map(|stride| {
                all.checked_sub(self.size)
                    .map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(self.size))
            }),
            Pattern::ReduceScatter(_) | Pattern::Scatter { .. } => [one, all],
            _ => [one, one],
        }
    }

    /// The [`extents`](Self::extents) on member `rank`, with 0 for a buffer that it does not have.
    #[inline]
    pub fn extents_on(&self, members: usize, rank: usize) -> [usize; 2] {
        let ([dst, src], [has_dst, has_src]) =
            (self.extents(members), self.pattern.has_buffers(rank));
        [if has_dst { dst } else { 0 }, if has_src { src } else { 0 }]
    }

    /// Checks the root and the operator, which decide what the buffers must be.
    #[inline(always)]
    pub(crate) fn check_pattern(&self, members: usize) -> Result<()> {
        if let Some(root) = self.pattern.root().filter(|&root| root >= members) {
            bail!(Invalid, "root {} is out of range for a team of {members} PEs", root as isize);
        }
        if let Some((op, spread)) = self.pattern.reduction().filter(|(op, _)| op.averages()) {
            ensure!(op.is_of_floats(), Invalid, "an average needs a floating-point type");
            ensure!(matches!(spread, Spread::All | Spread::Own), Invalid, "a scan cannot average");
        }
        Ok(())
    }

    /// Checks the buffers, and returns whether the source and the destination overlap.
    #[inline(always)]
    pub(super) fn check(&self, members: usize, rank: usize, is_one_shot: bool) -> Result<bool> {
        let ([to, from], Self { dst, src, .. }) = (self.extents_on(members, rank), *self);
        let overlaps =
            to > 0 && from > 0 && dst < src.saturating_add(from) && src < dst.saturating_add(to);
        let may_overlap = match self.pattern {
            // The size of the result is not known until the first step.
            Pattern::Collect { .. } => return Ok(overlaps),
            Pattern::Fcollect => dst == src || src == dst + rank * from,
            Pattern::ReduceScatter(_) => dst == src || dst == src + rank * to,
            Pattern::Alltoalls(strides) => {
                let are_positive = strides.iter().all(|&stride| stride as isize > 0);
                ensure!(are_positive, Invalid, "a stride is below 1");
                // The elements of the two buffers may interleave.
                dst != src || members == 1 && strides[0] == strides[1]
            }
            Pattern::Gather { .. } => src == dst + rank * from,
            Pattern::Scatter { .. } => dst == src + rank * to,
            Pattern::Alltoall => members == 1 && dst == src,
            _ => dst == src,
        };
        // A one-shot call reads all its input before it writes, and existing programs rely on that.
        ensure!(
            !overlaps || may_overlap || is_one_shot,
            Invalid,
            "source and destination overlap in a way that the call does not allow"
        );
        Ok(overlaps)
    }

    pub(super) fn check_for_stream(&self) -> Result<()> {
        let is_native = self.pattern.reduction().is_none_or(|(op, _)| op.native().is_some());
        ensure!(is_native, Invalid, "a stream cannot reduce this type");
        Ok(())
    }

    /// For a reduction or a scan: the number of leading members whose sources make the result of
    /// member `rank`, and the offset of the operand in each of those sources.
    #[inline]
    pub(super) fn operands(&self, members: usize, rank: usize) -> (usize, usize) {
        match self.pattern {
            Pattern::ReduceScatter(_) => (members, rank * self.bytes()),
            Pattern::Inscan(_) => (rank + 1, 0),
            Pattern::Exscan(_) => (rank, 0),
            _ => (members, 0),
        }
    }

    /// The element strides of the destination and of the source.
    pub(super) fn strides(&self) -> [usize; 2] {
        if let Pattern::Alltoalls(strides) = self.pattern { strides } else { [1; 2] }
    }

    /// For an all-to-all: the copy of block `src_block` of the source to block `dst_block` of the
    /// destination, both at this PE's addresses.
    pub(super) fn block_copy(&self, dst_block: usize, src_block: usize) -> Rows {
        let [dst_step, src_step] = self.strides().map(|stride| (stride * self.size) as isize);
        let dst = self.dst + dst_block * self.count * dst_step as usize;
        let src = self.src + src_block * self.count * src_step as usize;
        Rows { dst, dst_step, src, src_step, bytes: self.size, count: self.count }
    }

    /// The element's size, or the number of the reduce op.
    #[inline]
    fn element(&self) -> u32 {
        self.pattern.reduction().map_or(self.size as u32, |(op, _)| op.number)
    }

    /// A hash of the buffers that is the same on all members. `locate` turns an address into its space
    /// and offset.
    #[inline(always)]
    pub(super) fn buffers(&self, overlaps: bool, locate: impl Fn(usize) -> u64) -> u64 {
        // In place, one buffer may be the member's own block of the other, and so differ by rank.
        let [dst, src] = match self.pattern {
            _ if self.is_empty() => return 0,
            // The root tells the others where its buffer is, and nobody else accesses theirs.
            Pattern::Gather { .. } | Pattern::Scatter { .. } => return 0,
            Pattern::ReduceTo { .. } if self.is_constant => [1, 2],
            Pattern::ReduceTo { .. } => [1, locate(self.src)],
            _ if self.is_constant => [locate(self.dst), 2],
            Pattern::Fcollect if overlaps => [locate(self.dst), 1],
            Pattern::ReduceScatter(_) if overlaps => [1, locate(self.src)],
            _ => [locate(self.dst), locate(self.src)],
        };
        mix([dst, src])
    }

    /// What all members must agree on, including a hash of the `buffers`.
    #[inline(always)]
    pub(super) fn signature(&self, buffers: u64) -> Signature {
        let (count, extra) = match self.pattern {
            Pattern::Alltoalls([dst, src]) => (self.count, ((dst as u64) << 16) ^ src as u64),
            Pattern::Collect { .. } => (0, 0),
            _ => (self.count, self.pattern.root().unwrap_or(0) as u64),
        };
        let arguments = [count as u64, extra << 32 | u64::from(self.element()), buffers];
        Signature { call: self.call(), arguments }
    }

    /// Encodes the call as the words of a proxy request, in the form that kernels use too.
    pub(super) fn encode(&self) -> [usize; 6] {
        let [a, b] = match self.pattern {
            Pattern::Collect { room } => [room, 0],
            Pattern::Alltoalls(strides) => strides,
            _ => [0; 2],
        };
        let root = self.pattern.root().unwrap_or(0);
        [self.dst, self.src, self.bytes(), root << 32 | self.element() as usize, a, b]
    }

    /// The inverse of [`encode`](Self::encode).
    pub(super) fn decode(
        call: Call,
        [dst, src, bytes, detail, a, b, _]: [usize; 7],
    ) -> Option<Self> {
        let element = detail as u32;
        let has_two = matches!(call, Call::Collect | Call::Alltoalls);
        let arguments = if has_two { [a, b] } else { [detail >> 32, 1] };
        let pattern = Pattern::new(call, arguments, || ReduceOp::from_number(element))?;
        let size = pattern.reduction().map_or(element.max(1) as usize, |(op, _)| op.size);
        Some(Self::new(pattern, [dst, src], bytes / size, size))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use symheap_device::abi::{Code, DataType};

    use super::*;

    /// A call of each pattern, on blocks of `count` floats.
    pub fn all_calls(count: usize) -> impl Iterator<Item = Collective> {
        let op = || Some(ReduceOp::new(DataType::F32, Code::Sum));
        let patterns =
            (0..256).filter_map(move |code| Pattern::new(Call::from_code(code)?, [2, 3], op));
        patterns.map(move |pattern| Collective::new(pattern, [1 << 40, 2 << 40], count, 4))
    }

    #[test]
    fn a_proxy_request_gives_the_call_back() {
        assert_eq!(all_calls(5).count(), 12);
        for call in all_calls(5) {
            let [a, b, c, d, e, f] = call.encode();
            let decoded = Collective::decode(call.call(), [a, b, c, d, e, f, 0]).unwrap();
            assert!(decoded.signature(0) == call.signature(0), "{}", call.signature(0));
            assert_eq!([decoded.dst, decoded.src], [call.dst, call.src]);
            assert_eq!(decoded.extents(7), call.extents(7));
        }
    }

    #[test]
    fn a_reduction_combines_the_members_that_send_to_it() {
        for call in all_calls(5).filter(|call| call.pattern.reduction().is_some()) {
            for (members, rank) in (1..=9).flat_map(|n| (0..n).map(move |rank| (n, rank))) {
                if !call.pattern.has_buffers(rank)[0] {
                    continue;
                }
                let (count, offset) = call.operands(members, rank);
                assert!((0..members).filter(|&from| call.pattern.sends(from, rank)).eq(0..count));
                assert!(offset + call.bytes() <= call.extents(members)[1]);
            }
        }
    }
}
