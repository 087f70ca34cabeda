//! The kernel's side of the proxy: a host thread that does what a kernel cannot.
//!
//! Over PCIe, a GPU's atomics on host memory are not atomic against a CPU's or another GPU's, so
//! the side that owns a memory space performs them. And only the host can reach another node.
//!
//! A request to another node returns without waiting where its call allows that. One to this node is
//! complete when it returns, so that fences order it with the loads and stores to the same PE.

mod additions;
mod ring;
mod team;
mod transfer;

pub use additions::apply_additions;
pub use ring::{Place, submit};
pub use team::{
    await_progress, await_team, post_for_team, progress, set_progress, submit_for_team,
};
pub use transfer::{Form, read, write};

use crate::abi::{self, AmoOp, Awaits, DataType, Handle, ProxyOp, RequestHeader};

/// The remote address by which a request names this PE's symmetric address `at` on the remote PE
/// `pe`. For a PE of this node, a request uses the mapped address.
#[inline(always)]
pub fn remote_address(at: usize, pe: usize) -> usize {
    at | (pe + 1) << abi::REMOTE_PE_SHIFT
}

/// What a request for the mapped or remote address `target` waits for, if its call needs `at_least`.
#[inline(always)]
fn awaits(handle: Handle, target: usize, at_least: Awaits) -> Awaits {
    let pe = (target >> abi::REMOTE_PE_SHIFT) as u32;
    // SAFETY: a remote address names a PE of the world.
    let is_on_other_node = at_least != Awaits::Target
        && pe != 0
        && unsafe { handle.entry(pe as usize - 1) } & abi::IS_REMOTE != 0;
    if is_on_other_node { at_least } else { Awaits::Target }
}

/// Has the proxy do an atomic. Returns the old value if it `fetches`.
///
/// # Safety
/// `remote` is the mapped or remote address of an aligned word of type `dtype`.
#[inline(always)]
pub unsafe fn update(
    handle: Handle,
    (dtype, op): (DataType, AmoOp),
    fetches: bool,
    remote: usize,
    operands: [u64; 2],
) -> u64 {
    let awaits = awaits(handle, remote, if fetches { Awaits::Target } else { Awaits::Nothing });
    let header = RequestHeader::new(ProxyOp::Amo, awaits, [dtype as u32, op as u32]);
    // SAFETY: the request's only address is that of an aligned word of type `dtype`.
    unsafe { submit(handle, header, [remote, operands[0] as usize, operands[1] as usize]) }
}

/// In a multi-node job, orders the earlier requests before the later ones, or `completes` them.
#[inline(always)]
pub fn order(handle: Handle, completes: bool) {
    if handle.is_proxied() {
        core::hint::cold_path();
        let header = match completes {
            true => RequestHeader::new(ProxyOp::Quiet, Awaits::Target, [0; 2]),
            false => RequestHeader::new(ProxyOp::Fence, Awaits::Nothing, [0; 2]),
        };
        if handle.is_multi_node() {
            // SAFETY: the request has no address.
            unsafe { submit(handle, header, []) };
        }
    }
}
