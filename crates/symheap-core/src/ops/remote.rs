//! Copies to and from other nodes. Memory that the NIC does not reach goes through a bounce buffer.

use std::cell::Cell;

use symheap_device::abi::{AmoOp, Awaits, DataType, ProxyOp, RequestHeader, Rows, Work};

use super::CopyPath;
use crate::Result;
use crate::pe::{Pe, bounce};
use crate::transport::{Local, Net, Pending, RemoteAddr};

/// The size of the pieces in which memory is bounced.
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
        let in_heap = match self.on_gpu {
            true => pe.device_name(local),
            false => pe.host_name(local),
        };
        let side = Local { at: local, bytes, in_heap };
        // SAFETY: the local side is valid, as this function requires.
        unsafe {
            if !self.on_gpu && (in_heap.is_some() || !net.needs_registration(remote, bytes)) {
                return net.transfer(pe.me, is_put, remote, side).map(note);
            }
            let direct = in_heap.map(|_| net.transfer_directly(pe.me, is_put, remote, side));
            let (done, pending) = direct.transpose()?.unwrap_or_default();
            note(pending);
            if done < bytes {
                self.bounce(is_put, remote.plus(done), local + done, bytes - done)?;
            }
        }
        Ok(())
    }

    /// Transfers memory through the halves of a bounce buffer in turn, so that one piece is copied
    /// while the network moves another.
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
        let (path, buffer) = (CopyPath::new(pe, self.on_gpu)?, pe.take_bounce_buffer()?);
        let piece = |k: usize| (buffer.at + k % 2 * PIECE, k * PIECE, PIECE.min(bytes - k * PIECE));
        for round in 0..=count {
            let [first, second] = [Some(round).filter(|&k| k < count), round.checked_sub(1)];
            let [to_copy, to_move] = if is_put { [first, second] } else { [second, first] };
            // SAFETY: each piece is within `local` and its half, and complete by the end of the round.
            unsafe {
                let started = to_move.map(piece).map_or(Ok(0), |(at, done, bytes)| {
                    let local = Local { at, bytes, in_heap: pe.host_name(at) };
                    net.transfer(pe.me, is_put, remote.plus(done), local)
                });
                let copied = to_copy.map(piece).map_or(Ok(()), |(half, done, len)| match is_put {
                    true => path.copy(half, local + done, len),
                    false => path.copy(local + done, half, len),
                });
                // A provider sends a long message only while it is polled.
                pe.job.make_progress(true);
                let moved = started.and_then(|pending| net.await_tickets(pe.me, pending));
                to_copy.map_or(Ok(()), |_| path.finish()).and(copied).and(moved)?;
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

    /// Calls `signal`, which sends a record, so that the peer serves that after the copies. Then waits
    /// until their local side is complete.
    #[inline(never)]
    pub(super) fn finish_with(&self, signal: impl FnOnce() -> Result<()>) -> Result<()> {
        let (me, pending) = (self.pe.me, self.pending.get());
        let sent = self.net.order_after(me, pending).and_then(|()| signal());
        self.net.await_tickets(me, pending).and(sent)
    }

    /// Leaves the queued copies to be sent later.
    #[inline(never)]
    pub(super) fn finish_later(&self) {
        self.net.send_later();
    }
}

impl Pe {
    /// How other nodes name the address `at`, if it is in this PE's host segment.
    pub(crate) fn host_name(&self, at: usize) -> Option<RemoteAddr> {
        let offset = at.wrapping_sub(self.own_segment());
        (offset >> self.job.segment_shift() == 0).then(|| RemoteAddr::new(self.me, false, offset))
    }

    /// The same for its device heap.
    fn device_name(&self, at: usize) -> Option<RemoteAddr> {
        let heap = &self.gpu_if_open().filter(|gpu| gpu.heap.addresses().contains(&at))?.heap;
        Some(RemoteAddr::new(self.me, true, at - heap.segment))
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
