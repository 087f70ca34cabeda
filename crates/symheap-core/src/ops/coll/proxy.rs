//! Collectives of kernels across nodes, or among GPUs without peer access. The GPU sends its PE's proxy
//! thread one request, and the proxy threads run the collective as a host call.

use symheap_device::abi::Call;

use super::host::HostCall;
use super::{Collective, Pattern, Situation, pairwise, select};
use crate::base::{Signature, mix};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::Channel;
use crate::{Error, ErrorKind, Result};

/// Runs the collective of a proxy request, on the `channel` of the team's proxy threads.
///
/// # Safety
/// The words are those of a kernel's request. That kernel waits, so its buffers stay mapped.
pub unsafe fn for_kernel(pe: &Pe, channel: &Channel, call: Call, words: [usize; 7]) -> Result<()> {
    if matches!(call, Call::Sync | Call::Barrier | Call::Refused) {
        return channel.enter().barrier(call);
    }
    let [dst, src, bytes, size, _, _, src_offsets] = words;
    match Collective::decode(call, words) {
        Some(call) if matches!(call.pattern, Pattern::Alltoall | Pattern::Alltoalls(_)) => {
            // Peers access only the destination, which must then be the same on all.
            let buffers = if call.count > 0 { mix([pe.symmetric_offset(dst)]) } else { 0 };
            // SAFETY: the kernel has checked the call, and keeps its symmetric buffers mapped.
            unsafe { pairwise::run(&mut host_call(pe, channel, call.signature(buffers))?, &call) }
        }
        Some(call) => {
            // The algorithms for several nodes access no peer's buffer, and need not be told of an overlap.
            let (members, is_local) = (channel.members.size(), channel.nodes() == 1);
            let overlaps = is_local && call.check(members, channel.rank, false)?;
            let buffers = is_local.then(|| call.buffers(overlaps, |at| pe.symmetric_offset(at)));
            let mut host = host_call(pe, channel, call.signature(buffers.unwrap_or(0)))?;
            // SAFETY: the kernel has checked the call, and keeps its symmetric buffers mapped.
            unsafe { run_selected(&mut host, &call, true, overlaps) }
        }
        None if call == Call::Alltoallv => {
            let size = u64::from((size as u32).max(1));
            let buffers = mix([src, src_offsets].map(|at| pe.symmetric_offset(at)));
            let signature = Signature { call, arguments: [bytes as u64 / size, size, buffers] };
            // SAFETY: the words are the kernel's, which keeps its buffers mapped.
            unsafe { pairwise::alltoallv(&mut host_call(pe, channel, signature)?, words) }
        }
        None => Err(damaged()),
    }
}

/// The error for a proxy request that cannot be decoded.
pub fn damaged() -> Error {
    Error::new(ErrorKind::System, "a kernel's request is damaged")
}

/// Begins a kernel's call. The copy engine makes its copies, since the buffers may be in any memory.
fn host_call<'a>(pe: &'a Pe, channel: &'a Channel, signature: Signature) -> Result<HostCall<'a>> {
    Ok(HostCall::new(pe, channel, CopyPath::new(pe, true)?, signature))
}

/// Runs `call` with the algorithm that the table picks.
///
/// # Safety
/// The call is checked and its buffers stay mapped. `is_symmetric` is as [`Situation`] describes.
pub unsafe fn run_selected(
    host: &mut HostCall,
    call: &Collective,
    is_symmetric: bool,
    overlaps: bool,
) -> Result<()> {
    let (members, nodes) = (host.channel.members.size(), host.channel.nodes());
    let algorithm = select(call, Situation { members, nodes, on_gpu: true, is_symmetric });
    // SAFETY: the call is checked and its buffers stay mapped, as this function requires.
    unsafe { algorithm.run(host, call, overlaps) }
}
