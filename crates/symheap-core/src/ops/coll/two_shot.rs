//! The two-shot algorithm for reductions and scans on one node: a direct reduce-scatter and a direct
//! all-gather, fused. Between two steps, each member combines one slice of all sources in rank order,
//! and writes the results to all destinations. A reduce-scatter is only the first half, and a reduction
//! to a root writes to the root only.

use symheap_device::abi::{Ranks, Rows, Spread};

use super::host::HostCall;
use super::schedule::slice;
use super::stream::reduce_between_steps;
use super::{Collective, Pattern};
use crate::base::ReduceOp;
use crate::team::Channel;
use crate::{Result, device};

/// Returns the operator, who gets the results, and the range that this member of `team` combines.
fn part<'a>(call: &'a Collective, team: &Channel, overlaps: bool) -> (&'a ReduceOp, Spread, Rows) {
    let (Collective { dst, src, .. }, bytes) = (*call, call.bytes());
    let (members, rank) = (team.members.size(), team.rank);
    let (op, spread) = call.pattern.reduction().expect("the call is a reduction");
    if spread == Spread::Own {
        // In place, the others may still be reading `dst`. The result moves there after the last step.
        let own = src + rank * bytes;
        return (op, spread, Rows::contiguous(if overlaps { own } else { dst }, own, bytes));
    }
    let own = slice(bytes, members, rank);
    (op, spread, Rows::contiguous(dst + own.start, src + own.start, own.len()))
}

/// # Safety
/// `call` is a checked reduction or scan, and has its buffers mapped on all members.
pub unsafe fn run(host: &mut HostCall, call: &Collective, overlaps: bool) -> Result<()> {
    if let Pattern::ReduceTo { root, .. } = call.pattern {
        let dst = host.sync_with_root(root, call.dst)?;
        let call = Collective { dst, ..*call };
        let (op, _, part) = part(&call, host.channel, overlaps);
        // SAFETY: all members are in this call until the next step, and their parts are disjoint.
        // Each writes its own result only, to its slice of the root's destination.
        return unsafe { combine(host, op, Spread::Own, part) }.and_then(|()| host.sync());
    }
    let (op, spread, part) = part(call, host.channel, overlaps);
    host.sync()?;
    // SAFETY: all members are in this call until the next step, and their parts are disjoint.
    unsafe { combine(host, op, spread, part) }?;
    host.sync()?;
    if overlaps && spread == Spread::Own {
        // SAFETY: both blocks are in this member's own source, which the others have finished reading.
        unsafe { host.path.copy(call.dst, part.dst, part.bytes) }?;
        host.path.finish()?;
    }
    Ok(())
}

/// Combines the members' ranges at `part.src`, and writes the results at `part.dst` as `spread` says.
///
/// # Safety
/// Both ranges are aligned and mapped on all members, and no other member is using them.
unsafe fn combine(host: &HostCall, op: &ReduceOp, spread: Spread, part: Rows) -> Result<()> {
    let (team @ (members, rank), Rows { dst, src, bytes, .. }) = (host.team(), part);
    // SAFETY: every access is to those ranges, or to `copies`, which outlives the GPU's use of it.
    unsafe {
        let Some((gpu, queue)) = host.path.queue() else {
            op.fold(team, spread, bytes, |k| host.source(k, src), |k| host.on(k, dst));
            return Ok(());
        };
        // The kernel needs no team state if the members are evenly spaced.
        let reaches_all = !host.is_constant && gpu.reach.are_mapped(host.channel.members.pes());
        let spacing = host.pe.spacing(&host.channel.members).filter(|_| reaches_all);
        if let Some(spacing) = spacing.filter(|_| op.native().is_some()) {
            let team = device::Team::new(spacing, members, rank, 0, [false; 2]);
            let all = Ranks::all(members as u32);
            let receivers = if spread == Spread::Own { Ranks::only(rank as u32) } else { all };
            return reduce_between_steps((gpu, queue), team, op, (spread, receivers), part);
        }
        // Otherwise the CPU combines copies, a piece at a time.
        let step = (1 << 20).min(bytes.next_multiple_of(16)).max(16);
        let mut copies = vec![0u128; members * step / 16];
        let first = copies.as_mut_ptr() as usize;
        let copy = |member| first + member * step;
        let combine_piece = |offset| {
            let len = step.min(bytes - offset);
            (0..members)
                .try_for_each(|k| host.path.copy(copy(k), host.source(k, src) + offset, len))?;
            host.path.finish()?;
            op.fold(team, spread, len, copy, copy);
            let mut takers = (0..members).filter(|&k| spread != Spread::Own || k == rank);
            takers.try_for_each(|k| host.path.copy(host.on(k, dst) + offset, copy(k), len))?;
            host.path.finish()
        };
        (0..bytes).step_by(step).try_for_each(combine_piece).inspect_err(|_| _ = host.path.finish())
    }
}
