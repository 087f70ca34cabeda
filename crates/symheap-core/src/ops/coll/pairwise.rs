//! The pairwise exchange for all-to-all across nodes. Each pair of members has data of its own, so
//! they transfer it directly, between two steps, and the node leaders do not handle it.

use symheap_device::abi::Rows;

use super::Collective;
use super::host::HostCall;
use super::schedule::staggered;
use crate::ops::CopyPath;
use crate::transport::RemoteAddr;
use crate::{Result, ensure};

/// Starts a copy of which one side may be on another node.
///
/// # Safety
/// Both sides stay mapped until the PE has completed its transfers.
unsafe fn start_copy(host: &HostCall, rows: Rows) -> Result<()> {
    let is_on_gpu = |at| RemoteAddr::of(at).is_none() && matches!(host.path, CopyPath::Gpu(..));
    let sides = [rows.dst, rows.src];
    let path = CopyPath::between(host.pe, sides, sides.into_iter().any(is_on_gpu))?;
    // SAFETY: both sides outlive the copy, as this function requires.
    unsafe { path.copy_rows(rows) }.map(|()| path.finish_later())
}

/// Has each member put its blocks.
///
/// # Safety
/// `call` is a checked all-to-all with mapped buffers. Only its destination has to be symmetric.
pub unsafe fn run(host: &mut HostCall, call: &Collective) -> Result<()> {
    let (members, rank) = host.team();
    // In place, the peers' puts would overwrite blocks that we have not sent yet.
    let mut copy = vec![0u8; if call.dst == call.src { call.extents(members)[1] } else { 0 }];
    let src = if copy.is_empty() { call.src } else { copy.as_mut_ptr() as usize };
    // SAFETY: all copies are within the call's extents, and `copy` lives until they are complete.
    unsafe {
        host.path.copy(src, call.src, copy.len())?;
        host.sync()?;
        for member in staggered(members, rank).filter(|_| call.count > 0) {
            let rows = Collective { src, ..*call }.block_copy(rank, member);
            start_copy(host, Rows { dst: host.on(member, rows.dst), ..rows })?;
        }
    }
    host.pe.complete().and_then(|()| host.sync())
}

/// Runs a kernel's `alltoallv`, in which each member gets its offsets and then its data from each peer.
///
/// # Safety
/// The words are those of the kernel's request, and its buffers stay mapped until this returns.
pub unsafe fn alltoallv(
    host: &mut HostCall,
    [dst, src, bytes, size, room, dst_offsets, src_offsets]: [usize; 7],
) -> Result<()> {
    const WORD: usize = size_of::<usize>();
    let ((members, rank), size) = (host.team(), size.max(1));
    let (mut bounds, mut offsets) = (vec![[0usize; 2]; members], vec![0]);
    host.sync()?;
    // SAFETY: each range is checked against the buffers' lengths before it is copied, and the copies to
    // `bounds` and from `offsets` are complete before those are used or dropped.
    unsafe {
        let get = |to, member, at, bytes| {
            start_copy(host, Rows::contiguous(to, host.on(member, at), bytes))
        };
        let first = bounds.as_mut_ptr() as usize;
        let get_bounds = |k| get(first + 2 * WORD * k, k, src_offsets + rank * WORD, 2 * WORD);
        let started = (0..members).try_for_each(get_bounds);
        host.pe.complete().and(started)?;
        let (len, limit) = (bytes / size, room / size);
        for (member, &[start, end]) in bounds.iter().enumerate() {
            ensure!(
                start <= end && end <= len,
                Invalid,
                "the offsets of PE {member} of the team fall, or pass the source's length of {len}"
            );
            let (filled, next) = (offsets[member], offsets[member] + (end - start));
            ensure!(next <= limit, Invalid, "a range reaches {next}, past its limit of {limit}");
            offsets.push(next);
            if end > start {
                get(dst + filled * size, member, src + start * size, (end - start) * size)?;
            }
        }
        let copied = host.path.copy(dst_offsets, offsets.as_ptr() as usize, WORD * offsets.len());
        copied.and(host.path.finish())?;
    }
    host.pe.complete().and_then(|()| host.sync())
}
