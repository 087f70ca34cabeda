//! The rendezvous protocol, which moves data between the members of a multi-node team as messages.
//!
//! The receiver asks for one piece at a time, so neither side holds more than that. Only a buffer's
//! owner accesses it, so it may be any memory.

use symheap_device::abi::{Call, Rows};

use super::Collective;
use super::host::HostCall;
use crate::team::Tag;
use crate::{Result, ensure};

/// The size of a piece, unless an element is larger.
const PIECE: usize = 1 << 20;

/// This member's side of a send or of a receive.
#[derive(Clone, Copy)]
pub struct Half {
    pub at: usize,
    /// The size of the data, without the gaps.
    pub bytes: usize,
    /// The distance from one element to the next, in elements.
    pub stride: usize,
    /// The other side's rank.
    pub peer: usize,
}

impl Half {
    pub fn contiguous(at: usize, bytes: usize, peer: usize) -> Self {
        Self { at, bytes, stride: 1, peer }
    }

    /// The copy of `len` bytes of elements of `size`, from `offset` in the data on, to the
    /// contiguous piece at `dst`.
    fn packing(&self, size: usize, offset: usize, dst: usize, len: usize) -> Rows {
        let (src, src_step) = (self.at + offset * self.stride, (size * self.stride) as isize);
        Rows { dst, dst_step: size as isize, src, src_step, bytes: size, count: len / size }
    }
}

/// Makes a send and a receive of elements of `size` bytes, which progress together.
///
/// # Safety
/// The team has several nodes. Both buffers are accessible by the call's path, and the one that
/// receives is writable.
pub unsafe fn exchange(
    host: &HostCall,
    size: usize,
    mut send: Option<Half>,
    mut recv: Option<Half>,
) -> Result<()> {
    let (HostCall { pe, channel, path, signature, .. }, size) = (host, size.max(1));
    let net = pe.net.as_ref().expect("the team spans nodes");
    let [requests, pieces] = [Tag::Request, Tag::Piece].map(|kind| (pe.me, channel.tag_of(kind)));
    let peer = |half: Half| channel.members.pes()[half.peer];
    let ask = |half: Half| net.send_tagged(requests, peer(half), &half.bytes.to_le_bytes());
    let (mut sent, mut received, mut staged) = (0, 0, Vec::new());
    recv.into_iter().for_each(ask);
    while send.is_some() || recv.is_some() {
        let arrivals = || {
            let take = |tag, half| Some((half, net.take_tagged(tag, peer(half))?));
            let request = send.and_then(|half| take(requests, half));
            let piece = recv.and_then(|half| take(pieces, half));
            Ok((request.is_some() || piece.is_some()).then_some((request, piece)))
        };
        let peers = || send.into_iter().chain(recv).map(peer).collect();
        let (request, piece) =
            pe.job.wait(pe.me, arrivals, || Ok(channel.wait_for(signature.call, peers(), "")))?;
        if let Some((half @ Half { bytes, .. }, request)) = request {
            let expected = request.try_into().map_or(usize::MAX, usize::from_le_bytes);
            let other = peer(half);
            ensure!(
                expected == bytes,
                Invalid,
                "it sends {bytes} bytes where PE {other} receives {expected}"
            );
            staged.resize((bytes - sent).min((PIECE / size).max(1) * size), 0);
            let rows = half.packing(size, sent, staged.as_mut_ptr() as usize, staged.len());
            // SAFETY: the rows are within the buffer and `staged`, and the copy is completed here.
            unsafe { path.copy_to_host(rows) }.and(path.finish())?;
            net.send_tagged(pieces, other, &staged);
            sent += staged.len();
            send = send.filter(|_| sent < bytes);
        }
        if let Some((half, piece)) = piece {
            let len = piece.len();
            ensure!(len <= half.bytes - received, System, "a message is longer than its receive");
            let Rows { dst, dst_step, src, src_step, bytes, count } =
                half.packing(size, received, piece.as_ptr() as usize, len);
            received += len;
            recv = recv.filter(|_| received < half.bytes);
            recv.into_iter().for_each(ask);
            let rows =
                Rows { dst: src, dst_step: src_step, src: dst, src_step: dst_step, bytes, count };
            // SAFETY: the rows are within the buffer and `piece`, and the copy is completed here.
            unsafe { path.copy_from_host(rows) }.and(path.finish())?;
        }
    }
    Ok(())
}

/// Makes this member's `send` to each member and its `recv` from each, where those give one. In
/// round `k` it sends to the member `k` ranks above it, who then receives from it.
///
/// # Safety
/// As for [`exchange`], for each half.
pub unsafe fn with_each(
    host: &HostCall,
    size: usize,
    send: impl Fn(usize) -> Option<Half>,
    recv: impl Fn(usize) -> Option<Half>,
) -> Result<()> {
    let (members, rank) = host.team();
    (0..members).try_for_each(|k| {
        let halves = [send((rank + k) % members), recv((rank + members - k) % members)];
        let [send, recv] = halves.map(|half| half.filter(|half| half.bytes > 0));
        // SAFETY: the halves are valid, as this function requires.
        unsafe { exchange(host, size, send, recv) }
    })
}

/// # Safety
/// `call` is a checked all-to-all, gather or scatter of a multi-node team. Its buffers are mapped,
/// but need not be symmetric.
pub unsafe fn run(host: &mut HostCall, call: &Collective) -> Result<()> {
    let (rank, bytes, [dst_stride, src_stride]) = (host.channel.rank, call.bytes(), call.strides());
    let block = |at, stride, is_divided: bool, peer| Half {
        at: at + usize::from(is_divided) * peer * bytes * stride,
        bytes,
        stride,
        peer,
    };
    let (pattern, which) = (&call.pattern, call.call());
    let send = |to| {
        pattern.sends(rank, to).then(|| block(call.src, src_stride, which != Call::Gather, to))
    };
    let recv = |from| {
        pattern.sends(from, rank).then(|| block(call.dst, dst_stride, which != Call::Scatter, from))
    };
    host.sync()?;
    // SAFETY: the blocks are within the call's extents.
    unsafe { with_each(host, call.size, send, recv) }
}
