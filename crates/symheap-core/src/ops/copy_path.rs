//! Moving bytes: by the CPU, or through a GPU's queue if either side is in GPU memory.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::Rows;

use super::remote;
use super::remote::Far;
use crate::Result;
use crate::base::{host_copy, host_zero};
use crate::gpu::Queue;
use crate::pe::{DeviceState, Pe};
use crate::transport::RemoteAddr;

/// Where copies are made, in order.
pub enum CopyPath<'a> {
    /// By the calling thread.
    Cpu,
    /// In the PE's queue for transfers. Its copies wait for no kernel, and its atomics need room for a block.
    Transfers(&'a DeviceState, Arc<dyn Queue>),
    /// In one of the program's streams, by a kernel, which must reach both sides. The driver would
    /// make the host wait for a copy from host memory to host memory.
    Stream(&'a DeviceState, &'a dyn Queue),
    /// Over the network.
    Far(Far<'a>),
}

/// The contract of the copying methods: the ranges stay mapped, and the destination free of
/// references, until the copy is complete. The CPU's lane is given host memory only.
#[allow(clippy::missing_safety_doc)]
impl<'a> CopyPath<'a> {
    /// The lane of a call of the host, which may involve memory `on_gpu`.
    #[inline]
    pub fn new(pe: &'a Pe, on_gpu: bool) -> Result<Self> {
        if on_gpu { Self::transfers(pe) } else { Ok(Self::Cpu) }
    }

    /// The same for copies between two addresses, of which one may be a [`RemoteAddr`]. That one does
    /// not count as `on_gpu`.
    #[inline]
    pub fn between(pe: &'a Pe, [dst, src]: [usize; 2], on_gpu: bool) -> Result<Self> {
        match pe.net.as_ref().filter(|_| RemoteAddr::of(dst | src).is_some()) {
            Some(net) => Ok(Self::Far(Far::new(pe, net, on_gpu))),
            None => Self::new(pe, on_gpu),
        }
    }

    /// The same for a PE that has just waited for its streams. It takes no connection to the GPU.
    pub fn after_streams(pe: &'a Pe, on_gpu: bool) -> Result<Self> {
        let gpu = on_gpu.then(|| pe.gpu()).transpose()?;
        Ok(gpu.map_or(Self::Cpu, |gpu| Self::Transfers(gpu, Arc::clone(&gpu.streams.main))))
    }

    fn transfers(pe: &'a Pe) -> Result<Self> {
        let gpu = pe.gpu()?;
        Ok(Self::Transfers(gpu, gpu.streams.transfers(&*gpu.backend)?))
    }

    #[inline]
    pub(crate) fn queue(&self) -> Option<(&DeviceState, &dyn Queue)> {
        match self {
            Self::Cpu | Self::Far(_) => None,
            Self::Transfers(gpu, queue) => Some((gpu, &**queue)),
            Self::Stream(gpu, queue) => Some((gpu, *queue)),
        }
    }

    #[inline]
    pub unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                _ if bytes == 0 || dst == src => Ok(()),
                Self::Cpu => {
                    host_copy(dst, src, bytes);
                    Ok(())
                }
                Self::Transfers(_, queue) => queue.copy(dst, src, bytes),
                Self::Stream(gpu, queue) => {
                    gpu.run(*queue, remote::copy(Rows::contiguous(dst, src, bytes)))
                }
                Self::Far(far) => far.copy(dst, src, bytes),
            }
        }
    }

    pub unsafe fn copy_rows(&self, rows: Rows) -> Result<()> {
        let rows @ Rows { dst, src, bytes, count, .. } = rows.merged();
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                _ if count == 1 => self.copy(dst, src, bytes),
                Self::Cpu => {
                    rows.each().for_each(|(dst, src)| host_copy(dst, src, bytes));
                    Ok(())
                }
                Self::Transfers(_, queue) => queue.copy_rows(rows),
                Self::Stream(gpu, queue) => gpu.run(*queue, remote::copy(rows)),
                Self::Far(far) => rows.each().try_for_each(|(dst, src)| far.copy(dst, src, bytes)),
            }
        }
    }

    /// Has a stream store the low `bytes` of `value`, which are at most 8 and aligned.
    pub unsafe fn set(&self, at: usize, bytes: usize, value: u64) -> Result<()> {
        let (gpu, queue) = self.queue().expect("the lane is a stream");
        // SAFETY: the caller's contract.
        unsafe { gpu.run(queue, remote::set(at, bytes, value)) }
    }

    pub(crate) unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match self.queue() {
                _ if bytes == 0 => {}
                Some((_, queue)) => return queue.zero(dst, bytes),
                None => host_zero(dst, bytes),
            }
        }
        Ok(())
    }

    /// Completes the copies of a call of the host, or at least their local side.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        match self {
            Self::Transfers(_, queue) => queue.finish(),
            Self::Far(far) => far.finish(),
            _ => Ok(()),
        }
    }

    /// The same before a signal to the same PE, which a small copy can then travel with.
    #[inline]
    pub fn finish_for_signal(&self) -> Result<()> {
        if let Self::Far(far) = self { far.settle() } else { self.finish() }
    }

    /// Leaves that to the next [`Pe::quiet`].
    #[inline]
    pub fn finish_later(&self) {
        match self {
            Self::Transfers(gpu, _) => _ = gpu.started.fetch_add(1, Ordering::AcqRel),
            Self::Far(far) => far.finish_later(),
            _ => {}
        }
    }
}

impl Pe {
    /// Whether the local side of a transfer, which may be any memory, is in GPU memory.
    pub fn is_on_gpu(&self, at: usize) -> bool {
        self.gpu_if_open().is_some_and(|gpu| {
            gpu.heap.addresses().contains(&at) || self.is_device(at) && gpu.backend.holds(at)
        })
    }

    #[inline]
    fn complete_transfers(&self) -> Result<()> {
        let Some(gpu) = self.gpu_if_open() else { return Ok(()) };
        let started = gpu.started.load(Ordering::Acquire);
        if gpu.completed.load(Ordering::Acquire) < started {
            CopyPath::transfers(self)?.finish()?;
            gpu.completed.fetch_max(started, Ordering::AcqRel);
        }
        Ok(())
    }

    /// Delivers this PE's earlier puts, signals and atomics before its later ones to the same PE.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        fence(Ordering::Release);
        self.net.as_ref().map_or(Ok(()), |net| net.fence(self.me))?;
        self.complete_transfers()
    }

    /// Completes them for whoever sees this PE's next message.
    #[inline]
    pub(crate) fn complete(&self) -> Result<()> {
        fence(Ordering::Release);
        let sent = self.net.as_ref().map_or(Ok(()), |net| net.quiet(self.me));
        // Even if that failed, since the caller may now free what the GPU is copying.
        sent.and(self.complete_transfers())
    }

    /// Completes them.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        self.complete()
    }
}
