//! Rabenseifner's algorithm for large reductions across nodes.
//!
//! Each leader combines its node's sources. The leaders then run a reduce-scatter and an all-gather,
//! both on Bruck's schedule. Each element's total is computed on one node only, so all members get the
//! same bits. 16-bit floats travel and accumulate as `f32`.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use symheap_device::abi::{Rows, Spread};

use super::Collective;
use super::hierarchy::{Hierarchy, check_size, piece};
use super::host::HostCall;
use crate::Result;
use crate::base::ReduceOp;
use crate::team::bruck::{self, Round};

/// # Safety
/// `call` is a checked reduction, and no scan. Its buffers are mapped, but need not be symmetric.
pub unsafe fn run(host: &mut HostCall, call: &Collective) -> Result<()> {
    let (op, spread) = call.pattern.reduction().expect("the call is a reduction");
    // A reduce-scatter reduces a piece of every member's block at once, and each keeps its own.
    let ((count, own), bytes) =
        (if spread == Spread::Own { host.team() } else { (1, 0) }, call.bytes());
    let (members, rank) = host.team();
    host.sync()?;
    let mut node = Hierarchy::open(host)?;
    // A node's block then has exactly the parts of its members.
    let keeps_own = spread == Spread::Own && node.inter_node.is_regular();
    for offset in (0..bytes).step_by(piece(count)) {
        let len = piece(count).min(bytes - offset);
        let (dst, dst_step) = (node.own.at, len as isize);
        let (src, src_step) = (call.src + offset, bytes as isize);
        // SAFETY: the pieces are within the call's extents, and together fit half a bounce buffer.
        unsafe {
            node.path.copy_to_host(Rows { dst, dst_step, src, src_step, bytes: len, count })?;
            node.on_leader(|node| reduce(node, op, members, count * len / op.size, keeps_own))?;
            if call.pattern.has_buffers(rank)[0] {
                let result = node.result() + own * len;
                node.path.copy_from_host(Rows::contiguous(call.dst + offset, result, len))?;
            }
        }
    }
    node.sync()
}

/// The leader's part: reduces the `len` elements in all members' bounce buffers into the result. If it
/// `keeps_own`, only this node's block of that is valid.
///
/// # Safety
/// `len` elements fit half a bounce buffer.
unsafe fn reduce(
    node: &Hierarchy,
    op: &ReduceOp,
    members: usize,
    len: usize,
    keeps_own: bool,
) -> Result<()> {
    let (wide, me, nodes) = (op.wide(), node.inter_node.node, node.inter_node.nodes());
    let block = len.div_ceil(nodes) * wide.size;
    let blocks = |range: &Range<usize>| range.start * block..range.end * block;
    // As `u128`s, these are aligned for any element.
    let [mut totals, mut more] = [(); 2].map(|()| vec![0u128; (nodes * block).div_ceil(16)]);
    let [totals, more] =
        [&mut totals, &mut more].map(|all| &mut cast_slice_mut(all)[..nodes * block]);
    let at = |bytes: &mut [u8]| bytes.as_mut_ptr() as usize;
    let exchange = |round: &Round, totals: &[u8]| {
        let received =
            node.inter_node.send_receive(node.call, round, &totals[blocks(&round.send)])?;
        check_size(received.len(), blocks(&round.receive).len()).map(|()| received)
    };
    // SAFETY: `totals` and `more` are aligned, and have room for `len` wide elements and for all blocks.
    // The bounce buffers are mapped, and have room for `len` elements, as this function requires.
    unsafe {
        let add = |both: [usize; 2], bytes| {
            wide.fold((2, 0), Spread::Own, bytes, |k| both[k], |_| both[0])
        };
        op.convert(false, at(totals), node.inputs[0], len);
        for &input in &node.inputs[1..] {
            op.convert(false, at(more), input, len);
            add([at(totals), at(more)], len * wide.size);
        }
        // The schedule has this node's block first.
        totals.rotate_left(me * block);
        for round in bruck::reduce_scatter(me, nodes) {
            let received = exchange(&round, totals)?;
            more[..received.len()].copy_from_slice(&received);
            add([at(&mut totals[blocks(&round.receive)]), at(more)], received.len());
        }
        for round in bruck::all_gather(me, nodes).filter(|_| !keeps_own) {
            let received = exchange(&round, totals)?;
            totals[blocks(&round.receive)].copy_from_slice(&received);
        }
        totals.rotate_right(me * block);
        op.finish(at(totals), len, members);
        op.convert(true, node.result(), at(totals), len);
    }
    Ok(())
}
