//! The entry of collectives on data under Rust, C and Python. The algorithms are in `coll`.

use super::{Collective, Pattern, Resolver, Via};
use crate::pe::Pe;
use crate::{Result, ensure};

/// How a front end passes the destination and the source of a collective.
pub struct Operands<'a, D, S> {
    /// Resolves the destination.
    pub dst: &'a D,
    /// Resolves the source.
    pub src: &'a S,
    /// The lengths of the destination and the source in elements, if they must fit the call
    /// exactly.
    pub lens: Option<[usize; 2]>,
    /// Whether an error ends the job. If not, the other members have to be told of it.
    pub errors_are_fatal: bool,
}

impl Pe {
    /// Collective. Checks that all members have both operands of `call`, whose addresses are the
    /// program's, and runs it. A call that one member cannot make fails on all.
    ///
    /// # Safety
    /// Both operands are aligned, and stay allocated on all members until the collective is over.
    #[inline(always)]
    pub unsafe fn checked_collective<D: Resolver, S: Resolver>(
        &self,
        via: Via,
        call: &mut Collective,
        operands: Operands<D, S>,
    ) -> Result<()> {
        let pes = match via {
            Via::Host(channel) => channel.members.pes(),
            Via::Stream(team, _) => team.members().pes(),
        };
        match self.resolve_operands(call, &operands, pes) {
            // SAFETY: the extents are mapped on all members, and the caller keeps them so.
            Ok(()) => unsafe { self.collective(via, call) },
            Err(error) if operands.errors_are_fatal => Err(error),
            Err(error) => Err(self.refuse(via, call.call(), error)),
        }
    }

    /// Replaces the program's addresses in `call` with symmetric ones.
    #[inline(always)]
    fn resolve_operands<D: Resolver, S: Resolver>(
        &self,
        call: &mut Collective,
        operands: &Operands<D, S>,
        pes: &[usize],
    ) -> Result<()> {
        let count = call.count as isize;
        ensure!(count >= 0, Invalid, "the count {count} is negative");
        let extents @ [dst_bytes, src_bytes] = call.extents(pes.len());
        call.dst = operands.dst.resolve(self, call.dst, dst_bytes, pes)?;
        match operands.src.resolve(self, call.src, src_bytes, pes) {
            Ok(src) => call.src = src,
            Err(_) if operands.src.is_constant(call.src, src_bytes) => call.is_constant = true,
            Err(error) => return Err(error),
        }
        operands.lens.map_or(Ok(()), |lens| check_lens(call, lens, extents))
    }
}

/// Checks operands of `lens` elements against the `extents`, in bytes, that the call accesses.
#[inline]
fn check_lens(call: &Collective, lens: [usize; 2], extents: [usize; 2]) -> Result<()> {
    let (size, is_strided) = (call.size, matches!(call.pattern, Pattern::Alltoalls(_)));
    for (len, bytes) in lens.into_iter().zip(extents) {
        let fits = len * size == bytes || is_strided && len * size > bytes;
        ensure!(fits, Invalid, "a view has {len} elements where the call needs {}", bytes / size);
    }
    // A collect may fill all of its destination, so its source must lie outside that.
    if matches!(call.pattern, Pattern::Collect { .. }) && call.count > 0 {
        let is_apart = call.dst + extents[0] <= call.src || call.src + extents[1] <= call.dst;
        ensure!(is_apart, Invalid, "source and destination overlap");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether operands of `lens` suit a call of two 4-byte elements among three members.
    fn accepts(pattern: Pattern, src: usize, lens: [usize; 2]) -> bool {
        let call = Collective { pattern, dst: 64, src, count: 2, size: 4, is_constant: false };
        check_lens(&call, lens, call.extents(3)).is_ok()
    }

    #[test]
    fn lengths_are_exact_unless_the_call_is_strided() {
        assert!(accepts(Pattern::Fcollect, 0, [6, 2]));
        assert!(!accepts(Pattern::Fcollect, 0, [7, 2]));
        assert!(accepts(Pattern::Alltoalls([2, 1]), 0, [12, 6]));
        assert!(!accepts(Pattern::Alltoalls([2, 1]), 0, [10, 6]));
    }

    #[test]
    fn the_source_of_a_collect_lies_outside_its_destination() {
        assert!(accepts(Pattern::Collect { room: 40 }, 104, [10, 2]));
        assert!(!accepts(Pattern::Collect { room: 40 }, 100, [10, 2]));
    }
}
