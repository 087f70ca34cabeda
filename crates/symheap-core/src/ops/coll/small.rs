//! Collectives whose data travels inside the messages of one step.

use std::mem::MaybeUninit;

use symheap_device::abi::Spread;

use super::{Collective, Pattern};
use crate::Result;
use crate::base::{ReduceOp, Signature, host_copy, host_zero};
use crate::team::Exchange;
use crate::team::channel::PAYLOAD;

#[inline]
pub fn is_small(call: &Collective, members: usize) -> bool {
    let is_dense = !matches!(call.pattern, Pattern::Collect { .. } | Pattern::Alltoalls(_));
    is_dense && fits_messages(call.extents(members)[1], members)
}

#[inline]
pub fn fits_messages(bytes: usize, members: usize) -> bool {
    /// Every member reads all messages, which beyond this costs more than a second step.
    const ALL_MESSAGES: usize = 16 << 10;
    bytes <= PAYLOAD && bytes * members <= ALL_MESSAGES
}

/// # Safety
/// As for [`Pe::collective`](crate::pe::Pe::collective).
#[inline]
pub unsafe fn small(
    exchange: &mut Exchange,
    call: &Collective,
    signature: Signature,
) -> Result<()> {
    let (members, rank) = (exchange.members().size(), exchange.channel.rank);
    let (dst, bytes) = (call.dst, call.count * call.size);
    let sent = match call.pattern {
        Pattern::Broadcast { root, .. } if root != rank => 0,
        _ => call.extents(members)[1],
    };
    // SAFETY: the caller's contract. The members agree on the call, so their messages are as long
    // as ours, and they stay until our next step.
    unsafe {
        let mut copy = MaybeUninit::<[u128; PAYLOAD / 16]>::uninit();
        let own = copy.as_mut_ptr() as usize;
        host_copy(own, call.src, sent);
        host_copy(exchange.outbox(), own, sent);
        exchange.step(signature, sent)?;
        let inbox = |member| if member == rank { own } else { exchange.inbox(member).0 };
        let fold = |reduce_op: &ReduceOp, members, skip| {
            // A frame of over a page would have to be probed.
            reduce_op.fold_by::<512>(
                (members, 0),
                Spread::Own,
                bytes,
                |k| inbox(k) + skip,
                |_| dst,
            );
        };
        match &call.pattern {
            Pattern::Broadcast { root, to_root } if *root == rank && !to_root => {}
            Pattern::Broadcast { root, .. } => host_copy(dst, inbox(*root), bytes),
            Pattern::Reduce(reduce_op) => fold(reduce_op, members, 0),
            Pattern::ReduceScatter(reduce_op) => fold(reduce_op, members, rank * bytes),
            Pattern::Inscan(reduce_op) => fold(reduce_op, rank + 1, 0),
            Pattern::Exscan(_) if rank == 0 && bytes > 0 => host_zero(dst, bytes),
            Pattern::Exscan(reduce_op) => fold(reduce_op, rank, 0),
            pattern => {
                let skip = if matches!(pattern, Pattern::Alltoall) { rank * bytes } else { 0 };
                (0..members).for_each(|member| {
                    host_copy(dst + member * bytes, inbox(member) + skip, bytes)
                });
            }
        }
    }
    Ok(())
}
