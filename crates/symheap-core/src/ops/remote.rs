//! Copies to and from other machines. GPU memory goes through a stage, unless the network reaches it.

use std::cell::Cell;

use symheap_device::abi::{AmoOp, DataType, ProxyOp, RequestHeader, Rows, Work};

use super::CopyPath;
use crate::Result;
use crate::pe::{Pe, bounce};
use crate::transport::{Net, Pending, RemoteAddr};

/// The copies of one call of the host.
pub struct Far<'a> {
    pe: &'a Pe,
    net: &'a Net,
    /// Whether their local side is GPU memory.
    on_gpu: bool,
    pending: Cell<Pending>,
}

impl<'a> Far<'a> {
    pub fn new(pe: &'a Pe, net: &'a Net, on_gpu: bool) -> Self {
        Self { pe, net, on_gpu, pending: Cell::new(0) }
    }

    /// # Safety
    /// As for [`CopyPath::copy`].
    #[inline(never)]
    pub unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        let (&Self { pe, net, .. }, is_put) = (self, RemoteAddr::of(dst).is_some());
        let (place, local) = if is_put { (RemoteAddr(dst), src) } else { (RemoteAddr(src), dst) };
        let note = |pending: Pending| self.pending.set(self.pending.get().max(pending));
        // SAFETY: the caller's contract, and a piece fits the stage, which is waited for.
        unsafe {
            if !self.on_gpu {
                return net.transfer(pe.me, is_put, place, local, bytes).map(note);
            }
            // Only the heap is known to be fit for a network card.
            let gpu = pe.gpu()?;
            let device = gpu
                .backend
                .info()
                .ordinal
                .filter(|_| net.reaches_gpus && gpu.heap.is_backed(local));
            let direct = device.map(|device| {
                net.transfer_directly(pe.me, is_put, place, (local, bytes, Some(device)))
            });
            let (done, pending) = direct.transpose()?.unwrap_or_default();
            note(pending);
            let (path, stage) = (CopyPath::new(pe, true)?, pe.take_bounce_buffer()?);
            for done in (done..bytes).step_by(bounce::BYTES) {
                let len = bounce::BYTES.min(bytes - done);
                if is_put {
                    path.copy(stage.at, local + done, len).and(path.finish())?;
                }
                net.complete(pe.me, net.transfer(pe.me, is_put, place.plus(done), stage.at, len)?)?;
                if !is_put {
                    path.copy(local + done, stage.at, len).and(path.finish())?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub fn finish(&self) -> Result<()> {
        self.net.complete(self.pe.me, self.pending.get())
    }

    /// The same, but what is queued stays so.
    #[inline(never)]
    pub fn settle(&self) -> Result<()> {
        self.net.await_tickets(self.pe.me, self.pending.get())
    }

    #[inline(never)]
    pub fn finish_later(&self) {
        self.net.send_later();
    }
}

/// A stream's work for `rows`, of which one side may be a [`RemoteAddr`].
pub fn copy(rows: Rows) -> Work {
    let Rows { dst, dst_step, src, src_step, bytes, count } = rows;
    let (proxy_op, [far, near], [remote_step, near_step]) =
        match (RemoteAddr::of(dst), RemoteAddr::of(src)) {
            (Some(_), _) => (ProxyOp::Put, [dst, src], [dst_step, src_step]),
            (_, Some(_)) => (ProxyOp::Get, [src, dst], [src_step, dst_step]),
            _ => return Work::Copy(rows),
        };
    Work::ProxyRequest(
        RequestHeader::new(proxy_op, [0; 2], 0),
        [far, near, bytes, count - 1, remote_step as usize, near_step as usize, 0],
    )
}

/// The same for a store of the low `bytes` of `value`.
pub fn set(at: usize, bytes: usize, value: u64) -> Work {
    if RemoteAddr::of(at).is_none() {
        return Work::Set { at, bytes, value };
    }
    let kind = [DataType::U8, DataType::U16, DataType::U32, DataType::U64][bytes.ilog2() as usize];
    Work::ProxyRequest(
        RequestHeader::new(ProxyOp::Amo, [kind as u32, AmoOp::Set as u32], 0),
        [at, value as usize, 0, 0, 0, 0, 0],
    )
}
