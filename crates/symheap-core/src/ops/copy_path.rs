//! Copy paths, which move bytes by the CPU, the GPU or the network, and the calls that order them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::{Awaits, ProxyOp, RequestHeader, Rows, Work};

use super::remote::RemoteCopies;
use super::{KernelCopies, remote};
use crate::Result;
use crate::base::{host_copy, host_zero};
use crate::gpu::Queue;
use crate::pe::{DeviceState, Pe};
use crate::transport::{Pending, RemoteAddr};

/// What makes a call's copies. The copies on one path run in order.
pub enum CopyPath<'a> {
    /// The calling thread copies. Both sides must be in this node's host memory.
    Cpu,
    /// The PE's transfer queue on the GPU. Its copies wait for no kernel, and its atomics need room
    /// for one block. A copy to or from a GPU without peer access is staged, and complete at once.
    Gpu(&'a Pe, &'a DeviceState, Arc<dyn Queue>),
    /// A kernel on one of the program's streams, which must reach both sides. The driver is not
    /// used, because it blocks the host during a copy from host memory to host memory.
    Stream(&'a DeviceState, &'a dyn Queue),
    /// The network copies to or from another node.
    Remote(RemoteCopies<'a>),
    /// The kernel that waits for a stream's proxy request. It copies only between the call's buffers
    /// and host memory, and must be told the direction.
    Kernel(KernelCopies<'a>),
}

const NO_DIRECTION: &str = "a kernel must be told which side of a copy it does not reach";

/// The side of a copy that this PE does not map, if there is one.
#[inline]
fn remote_side(dst: usize, src: usize) -> Option<RemoteAddr> {
    RemoteAddr::of(dst).or(RemoteAddr::of(src))
}

impl<'a> CopyPath<'a> {
    /// Chooses the path of a host call on this node, which involves GPU memory if `on_gpu` is set.
    #[inline]
    pub fn new(pe: &'a Pe, on_gpu: bool) -> Result<Self> {
        if on_gpu { Self::transfers(pe) } else { Ok(Self::Cpu) }
    }

    /// Chooses the path between two addresses, one of which may be a [`RemoteAddr`]. Memory on
    /// another node does not count as `on_gpu`.
    #[inline]
    pub fn between(pe: &'a Pe, [dst, src]: [usize; 2], on_gpu: bool) -> Result<Self> {
        let Some(remote) = remote_side(dst, src) else { return Self::new(pe, on_gpu) };
        match pe.over_network(remote.0) {
            Some((net, _)) => Ok(Self::Remote(RemoteCopies::new(pe, net, on_gpu))),
            None => Self::transfers(pe),
        }
    }

    /// Like [`new`](Self::new), for a PE that has just waited for its streams. It uses the main
    /// stream, and so does not take another of the GPU's hardware queues.
    pub fn after_streams(pe: &'a Pe, on_gpu: bool) -> Result<Self> {
        let gpu = on_gpu.then(|| pe.gpu()).transpose()?;
        Ok(gpu.map_or(Self::Cpu, |gpu| Self::Gpu(pe, gpu, Arc::clone(&gpu.streams.main))))
    }

    fn transfers(pe: &'a Pe) -> Result<Self> {
        let gpu = pe.gpu()?;
        Ok(Self::Gpu(pe, gpu, gpu.streams.transfers(&*gpu.backend)?))
    }

    #[inline]
    pub(crate) fn queue(&self) -> Option<(&DeviceState, &dyn Queue)> {
        match self {
            Self::Cpu | Self::Remote(_) | Self::Kernel(_) => None,
            Self::Gpu(_, gpu, queue) => Some((gpu, &**queue)),
            Self::Stream(gpu, queue) => Some((gpu, *queue)),
        }
    }

    /// Starts a copy of `bytes`.
    ///
    /// # Safety
    /// Both ranges are reachable by this path. They stay mapped, and no reference that is in use
    /// points at the destination, until the copy is complete.
    #[inline]
    pub unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        // SAFETY: this path reaches the memory, which stays mapped, as this function requires.
        unsafe {
            match self {
                _ if bytes == 0 || dst == src => Ok(()),
                Self::Cpu => {
                    host_copy(dst, src, bytes);
                    Ok(())
                }
                Self::Gpu(pe, _, queue) => match remote_side(dst, src) {
                    Some(remote) => {
                        pe.copy_staged(&**queue, Rows::contiguous(dst, src, bytes), remote)
                    }
                    None => queue.copy(dst, src, bytes),
                },
                Self::Stream(gpu, queue) => {
                    gpu.run(*queue, remote::copy(Rows::contiguous(dst, src, bytes), Awaits::Target))
                }
                Self::Remote(copies) => copies.copy(dst, src, bytes),
                Self::Kernel(_) => unreachable!("{NO_DIRECTION}"),
            }
        }
    }

    /// Starts a strided copy.
    ///
    /// # Safety
    /// Each row meets the requirements of [`copy`](Self::copy).
    pub unsafe fn copy_rows(&self, rows: Rows) -> Result<()> {
        let rows @ Rows { dst, src, bytes, count, .. } = rows.merged();
        // SAFETY: this path reaches the memory, which stays mapped, as this function requires.
        unsafe {
            match self {
                _ if count == 1 => self.copy(dst, src, bytes),
                Self::Cpu => {
                    rows.each().for_each(|(dst, src)| host_copy(dst, src, bytes));
                    Ok(())
                }
                Self::Gpu(pe, _, queue) => match remote_side(dst, src) {
                    Some(remote) => pe.copy_staged(&**queue, rows, remote),
                    None => queue.copy_rows(rows),
                },
                Self::Stream(gpu, queue) => gpu.run(*queue, remote::copy(rows, Awaits::Target)),
                Self::Remote(copies) => {
                    rows.each().try_for_each(|(dst, src)| copies.copy(dst, src, bytes))
                }
                Self::Kernel(_) => unreachable!("{NO_DIRECTION}"),
            }
        }
    }

    /// Starts a copy from a buffer of the call to host memory of any kind.
    ///
    /// # Safety
    /// As for [`copy_rows`](Self::copy_rows).
    pub(crate) unsafe fn copy_to_host(&self, rows: Rows) -> Result<()> {
        // SAFETY: the requirements are this function's.
        unsafe {
            if let Self::Kernel(copies) = self {
                copies.copy(rows, true)
            } else {
                self.copy_rows(rows)
            }
        }
    }

    /// Starts a copy from host memory of any kind to a buffer of the call.
    ///
    /// # Safety
    /// As for [`copy_rows`](Self::copy_rows).
    pub(crate) unsafe fn copy_from_host(&self, rows: Rows) -> Result<()> {
        // SAFETY: the requirements are this function's.
        unsafe {
            if let Self::Kernel(copies) = self {
                copies.copy(rows, false)
            } else {
                self.copy_rows(rows)
            }
        }
    }

    /// Queues a store of the low `bytes` of `value`, at most 8. The path must be a stream.
    ///
    /// # Safety
    /// `at` is aligned, and stays mapped until the stream has passed the store.
    pub unsafe fn set(&self, at: usize, bytes: usize, value: u64) -> Result<()> {
        let (gpu, queue) = self.queue().expect("the copy path is a stream");
        // SAFETY: this path reaches the memory, which stays mapped, as this function requires.
        unsafe { gpu.run(queue, remote::set(at, bytes, value)) }
    }

    /// Starts to fill `bytes` with zeros.
    ///
    /// # Safety
    /// The range meets the requirements of a destination of [`copy`](Self::copy).
    pub(crate) unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // SAFETY: this path reaches the memory, which stays mapped, as this function requires.
        unsafe {
            match self.queue() {
                _ if bytes == 0 => {}
                Some((_, queue)) => return queue.zero(dst, bytes),
                None => host_zero(dst, bytes),
            }
        }
        Ok(())
    }

    /// Completes a host call's copies, at least on the local side.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        match self {
            Self::Gpu(.., queue) => queue.finish(),
            Self::Remote(copies) => copies.finish(),
            _ => Ok(()),
        }
    }

    /// Like [`finish`](Self::finish), with a `signal` to the same PE that follows the copies. One to
    /// another node is sent right behind them.
    #[inline]
    pub fn finish_with(&self, signal: impl FnOnce() -> Result<()>) -> Result<()> {
        match self {
            Self::Remote(copies) => copies.finish_with(signal),
            _ => self.finish().and_then(|()| signal()),
        }
    }

    /// The network's ticket for the local side of the copies so far.
    pub(crate) fn pending(&self) -> Pending {
        if let Self::Remote(copies) = self { copies.pending.get() } else { 0 }
    }

    /// Leaves the completion of the copies to the next [`Pe::quiet`].
    #[inline]
    pub fn finish_later(&self) {
        match self {
            Self::Gpu(_, gpu, _) => _ = gpu.started.fetch_add(1, Ordering::AcqRel),
            Self::Remote(copies) => copies.finish_later(),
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

    /// Completes this PE's puts, signals and atomics, as seen by any PE that receives its next
    /// message.
    #[inline]
    pub(crate) fn complete(&self) -> Result<()> {
        fence(Ordering::Release);
        let sent = self.net.as_ref().map_or(Ok(()), |net| match self.gpu_if_open() {
            Some(_) => self.complete_proxied(),
            None => net.quiet(self.me),
        });
        // The GPU's copies are waited for even after an error, since the caller may now free their
        // memory.
        sent.and(self.complete_transfers())
    }

    /// Has `queue` complete the transfers that its kernels and its non-blocking calls have started.
    pub fn quiet_on_stream(&self, queue: &dyn Queue) -> Result<()> {
        let header = RequestHeader::new(ProxyOp::Quiet, Awaits::Target, [0; 2]);
        match self.job.is_multi_node() {
            // SAFETY: the request has no address.
            true => unsafe { self.gpu()?.run(queue, Work::ProxyRequest(header, [0; 7])) },
            false => Ok(()),
        }
    }

    /// Completes this PE's earlier transfers, signals and atomics.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        self.complete()
    }
}
