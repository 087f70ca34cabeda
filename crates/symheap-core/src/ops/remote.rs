//! Copies to and from other nodes. GPU memory goes through a bounce buffer, unless the NIC reaches
//! it.

use std::cell::Cell;

use symheap_device::abi::{AmoOp, Awaits, DataType, ProxyOp, RequestHeader, Rows, Work};

use super::CopyPath;
use crate::Result;
use crate::heap::Heap;
use crate::pe::{Pe, bounce};
use crate::transport::{Local, Net, Pending, RemoteAddr};

/// The size of the pieces in which GPU memory is bounced.
const PIECE: usize = bounce::BYTES / 4;

/// The inter-node copies of one host call.
pub struct RemoteCopies<'a> {
    pe: &'a Pe,
    net: &'a Net,
    /// Whether their local side is GPU memory.
    on_gpu: bool,
    pub(super) pending: Cell<Pending>,
}

impl<'a> RemoteCopies<'a> {
    pub(super) fn new(pe: &'a Pe, net: &'a Net, on_gpu: bool) -> Self {
        Self { pe, net, on_gpu, pending: Cell::new(0) }
    }

    /// # Safety
    /// One address is a [`RemoteAddr`]. The other is valid for `bytes` until the copy is complete.
    #[inline(never)]
    pub(super) unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        let (&Self { pe, net, .. }, is_put) = (self, RemoteAddr::of(dst).is_some());
        let (remote, local) = if is_put { (RemoteAddr(dst), src) } else { (RemoteAddr(src), dst) };
        let note = |pending: Pending| self.pending.set(self.pending.get().max(pending));
        // SAFETY: the local side is valid, as this function requires.
        unsafe {
            let in_heap = |heap: &Heap| {
                let own = || RemoteAddr::new(pe.me, heap.on_device, local - heap.segment);
                heap.addresses().contains(&local).then(own)
            };
            if !self.on_gpu {
                let local = Local { in_heap: in_heap(&pe.host), ..Local::plain(local, bytes) };
                return net.transfer(pe.me, is_put, remote, local).map(note);
            }
            // Only the heap is known to be GPU memory that a NIC can register.
            let gpu = pe.gpu()?;
            let (device, in_heap) = (gpu.backend.info().ordinal, in_heap(&gpu.heap));
            let direct = (device.is_some() && in_heap.is_some()).then(|| {
                net.transfer_directly(
                    pe.me,
                    is_put,
                    remote,
                    Local { at: local, bytes, gpu: device, in_heap },
                )
            });
            let (done, pending) = direct.transpose()?.unwrap_or_default();
            note(pending);
            if done < bytes {
                self.bounce(is_put, remote.plus(done), local + done, bytes - done)?;
            }
        }
        Ok(())
    }

    /// Transfers GPU memory through the halves of a bounce buffer in turn, so that the GPU copies one
    /// piece while the network moves another.
    ///
    /// # Safety
    /// `local` is valid for `bytes`.
    unsafe fn bounce(
        &self,
        is_put: bool,
        remote: RemoteAddr,
        local: usize,
        bytes: usize,
    ) -> Result<()> {
        let (&Self { pe, net, .. }, count) = (self, bytes.div_ceil(PIECE));
        let (path, buffer) = (CopyPath::new(pe, true)?, pe.take_bounce_buffer()?);
        let piece = |k: usize| (buffer.at + k % 2 * PIECE, k * PIECE, PIECE.min(bytes - k * PIECE));
        for round in 0..=count {
            let [first, second] = [Some(round).filter(|&k| k < count), round.checked_sub(1)];
            let [on_gpu, on_network] = if is_put { [first, second] } else { [second, first] };
            // SAFETY: each piece is within `local` and its half, and complete by the end of the round.
            unsafe {
                let copied = on_gpu.map(piece).map_or(Ok(()), |(half, done, len)| match is_put {
                    true => path.copy(half, local + done, len),
                    false => path.copy(local + done, half, len),
                });
                let moved = on_network.map(piece).map_or(Ok(()), |(half, done, len)| {
                    let local = Local::plain(half, len);
                    net.await_tickets(pe.me, net.transfer(pe.me, is_put, remote.plus(done), local)?)
                });
                on_gpu.map_or(Ok(()), |_| path.finish()).and(copied).and(moved)?;
            }
        }
        Ok(())
    }

    /// Has the queued copies sent, and waits until their local side is complete.
    #[inline(never)]
    pub(super) fn finish(&self) -> Result<()> {
        match self.pending.get() {
            0 => self.net.send_soon(),
            ticket => self.net.complete(self.pe.me, ticket)?,
        }
        Ok(())
    }

    /// Waits until the local side is complete, but leaves small copies queued for the next message.
    #[inline(never)]
    pub(super) fn finish_for_signal(&self) -> Result<()> {
        self.net.await_tickets(self.pe.me, self.pending.get())
    }

    /// Leaves the queued copies to be sent later.
    #[inline(never)]
    pub(super) fn finish_later(&self) {
        self.net.send_later();
    }
}

/// Returns the stream work that copies `rows`. If one side is remote, that is a proxy request, of which
/// the stream `awaits` so much.
pub fn copy(rows: Rows, awaits: Awaits) -> Work {
    let Rows { dst, dst_step, src, src_step, bytes, count } = rows;
    let (proxy_op, [remote, local], [remote_step, local_step]) =
        match (RemoteAddr::of(dst), RemoteAddr::of(src)) {
            (Some(_), _) => (ProxyOp::Put, [dst, src], [dst_step, src_step]),
            (_, Some(_)) => (ProxyOp::Get, [src, dst], [src_step, dst_step]),
            _ => return Work::Copy(rows),
        };
    Work::ProxyRequest(
        RequestHeader::new(proxy_op, awaits, [0; 2]),
        [remote, local, bytes, count - 1, remote_step as usize, local_step as usize, 0],
    )
}

/// Returns the stream work that stores the low `bytes` of `value` at `at`, which may be remote.
pub fn set(at: usize, bytes: usize, value: u64) -> Work {
    if RemoteAddr::of(at).is_none() {
        return Work::Set { at, bytes, value };
    }
    let kind = [DataType::U8, DataType::U16, DataType::U32, DataType::U64][bytes.ilog2() as usize];
    Work::ProxyRequest(
        RequestHeader::new(ProxyOp::Amo, Awaits::Target, [kind as u32, AmoOp::Set as u32]),
        [at, value as usize, 0, 0, 0, 0, 0],
    )
}
