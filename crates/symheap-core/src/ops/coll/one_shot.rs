//! The one-shot (eager) algorithm for small collectives in host memory: each member posts its whole
//! source inside the message of one step, and computes its own result from all messages. In a large
//! team's all-reduce only the first member does, and posts the result in a second step.

use std::mem::MaybeUninit;

use symheap_device::abi::Spread;

use super::host::{HostCall, check_room};
use super::{Collective, Pattern};
use crate::Result;
use crate::base::{Signature, host_copy, host_zero};
use crate::ops::CopyPath;
use crate::team::Exchange;
use crate::team::channel::PAYLOAD;

/// Whether `members` sources of `bytes` each are small enough for this algorithm.
#[inline]
pub fn fits(bytes: usize, members: usize) -> bool {
    /// Every member reads all messages. Beyond this total, that costs more than a second step.
    const MAX_TOTAL: usize = 16 << 10;
    bytes <= PAYLOAD && bytes * members <= MAX_TOTAL
}

/// # Safety
/// `call` is checked, its source [`fits`], and its buffers are mapped host memory.
#[inline(always)]
pub unsafe fn run(exchange: &mut Exchange, call: &Collective, signature: Signature) -> Result<()> {
    let (members, rank) = (exchange.members().size(), exchange.channel.rank);
    let (dst, bytes) = (call.dst, call.bytes());
    let sent = match call.pattern {
        Pattern::Broadcast { root, .. } if root != rank => 0,
        _ => call.extents(members)[1],
    };
    // SAFETY: the source fits the copy and the outbox, and writes stay within the destination's extent.
    // The step checks that all members make the same call, so their payloads are as long as ours. They
    // stay until our next step.
    unsafe {
        // We read our own part from a copy, since other readers take the outbox's cache lines away.
        let mut copy = MaybeUninit::<[u128; PAYLOAD / 16]>::uninit();
        let own = copy.as_mut_ptr() as usize;
        host_copy(own, call.src, sent);
        host_copy(exchange.outbox(), own, sent);
        exchange.step(signature, sent)?;
        let inbox = |member| if member == rank { own } else { exchange.inbox(member).0 };
        let is_relayed = exchange.channel.has_tree() && matches!(call.pattern, Pattern::Reduce(_));
        match (&call.pattern, call.pattern.reduction()) {
            _ if is_relayed && rank > 0 => {}
            (_, Some((op, _))) => match call.operands(members, rank) {
                (0, _) if bytes > 0 => host_zero(dst, bytes),
                // The accumulators are small, because a stack frame of over a page has to be probed.
                (count, skip) => {
                    op.fold_by::<512>((count, 0), Spread::Own, bytes, |k| inbox(k) + skip, |_| dst)
                }
            },
            (&Pattern::Broadcast { root, to_root }, _) if root == rank && !to_root => {}
            (&Pattern::Broadcast { root, .. }, _) => host_copy(dst, inbox(root), bytes),
            (pattern, _) => {
                let skip = if matches!(pattern, Pattern::Alltoall) { rank * bytes } else { 0 };
                (0..members).for_each(|k| host_copy(dst + k * bytes, inbox(k) + skip, bytes));
            }
        }
        if is_relayed { relay(exchange, dst, bytes, signature) } else { Ok(()) }
    }
}

/// Copies the first member's `bytes` at `dst` to all others, in one step.
///
/// # Safety
/// The bytes fit a payload, are as many on all members, and are mapped host memory.
#[inline(never)]
unsafe fn relay(
    exchange: &mut Exchange,
    dst: usize,
    bytes: usize,
    signature: Signature,
) -> Result<()> {
    let [sent, received] = if exchange.channel.rank == 0 { [bytes, 0] } else { [0, bytes] };
    // SAFETY: both copies are between `dst` and a payload, which are valid as this function requires.
    unsafe {
        host_copy(exchange.outbox(), dst, sent);
        exchange.step(signature, sent)?;
        host_copy(dst, exchange.inbox(0).0, received);
    }
    Ok(())
}

/// Takes the first step of a collect, in which the members learn each other's sizes. A small source in
/// host memory goes along. If all do, this finishes the collect and returns true.
///
/// # Safety
/// The source is valid for `call`'s bytes, and the destination for `room` bytes.
pub unsafe fn try_collect(host: &mut HostCall, call: &Collective, room: usize) -> Result<bool> {
    const WORD: usize = size_of::<usize>();
    let ((members, _), bytes) = (host.team(), call.bytes());
    let (exchange, CopyPath::Cpu) = (&mut host.exchange, &host.path) else {
        return host.sync_with_share(bytes).map(|()| false);
    };
    let sent = if fits(WORD + bytes, members) { bytes } else { 0 };
    // SAFETY: each payload is a member's size followed by that many bytes or by none, and stays until
    // our next step. The total is checked against the destination before anything is written.
    unsafe {
        host_copy(exchange.outbox(), &raw const bytes as usize, WORD);
        host_copy(exchange.outbox() + WORD, call.src, sent);
        exchange.step(host.signature, WORD + sent)?;
        let messages = (0..members).map(|member| exchange.inbox(member));
        if messages.clone().any(|(at, len)| (at as *const usize).read_volatile() != len - WORD) {
            return Ok(false);
        }
        check_room(messages.clone().map(|(_, len)| len - WORD).sum(), room)?;
        messages.fold(call.dst, |to, (at, len)| {
            host_copy(to, at + WORD, len - WORD);
            to + len - WORD
        });
    }
    Ok(true)
}
