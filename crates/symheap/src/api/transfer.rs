//! Puts and gets.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use symheap_device::abi::Rows;
use symheap_device::{Atomic, Signal};

use super::side::Side;
use crate::{Ctx, Result, Sink, Slot, Source, Space, View};
use symheap_core::ensure;
use symheap_core::job::trace::Flow;
use symheap_core::ops::CopyPath;
use symheap_core::pe::Pe;

/// Which elements a strided transfer copies: `count` runs of `block`, which start a stride apart.
#[derive(Clone, Copy)]
struct Strides {
    dst: usize,
    src: usize,
    block: usize,
    count: usize,
}

impl Strides {
    /// The rows of `T`s between two sides, which hold them all.
    fn rows<T>(self, dst: &Side, src: &Side) -> Result<Rows> {
        let Self { block, count, .. } = self;
        for (side, stride) in [(dst, self.dst), (src, self.src)] {
            ensure!(
                stride >= block.max(1),
                Invalid,
                "a stride of {stride} is less than a block of {}",
                block.max(1)
            );
            let end = count
                .checked_sub(1)
                .map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(block));
            ensure!(
                end <= side.len,
                Invalid,
                "a strided transfer reaches {end}, past its limit of {}",
                side.len
            );
        }
        let [dst_step, src_step] =
            [self.dst, self.src].map(|stride| stride.wrapping_mul(size_of::<T>()) as isize);
        Ok(Rows {
            dst: dst.at,
            dst_step,
            src: src.at,
            src_step,
            bytes: block.wrapping_mul(size_of::<T>()),
            count,
        })
    }
}

/// The two sides of a transfer, which is checked but for their lengths.
pub(super) struct Transfer<T> {
    dst: Side,
    src: Side,
    flow: Flow,
    /// The world's number of the other PE.
    peer: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Transfer<T> {
    #[inline]
    fn path<'a>(&self, pe: &'a Pe) -> Result<CopyPath<'a>> {
        CopyPath::between(pe, [self.dst.at, self.src.at], self.dst.on_gpu || self.src.on_gpu)
    }

    /// # Safety
    /// Both sides last until the copy is complete.
    #[inline]
    pub unsafe fn start(&self, pe: &Pe, path: &CopyPath) -> Result<()> {
        let (dst, src) = (&self.dst, &self.src);
        ensure!(
            dst.len == src.len,
            Invalid,
            "the source has {} elements and the destination has {}",
            src.len,
            dst.len
        );
        pe.count(self.flow, self.peer, src.len * size_of::<T>());
        // SAFETY: both have this size, and the caller's contract.
        unsafe { path.copy(dst.at, src.at, src.len * size_of::<T>()) }
    }

    #[inline]
    fn complete(&self, pe: &Pe, strides: Option<Strides>) -> Result<()> {
        let path = self.path(pe)?;
        // SAFETY: the sides are borrowed until this returns, and `rows` checks the bounds.
        let started = unsafe {
            match strides {
                Some(strides) => {
                    let rows = strides.rows::<T>(&self.dst, &self.src)?;
                    pe.count(self.flow, self.peer, rows.bytes * rows.count);
                    path.copy_rows(rows)
                }
                None => self.start(pe, &path),
            }
        };
        path.finish().and(started)
    }
}

/// Source and destination have the same length, unless the call is strided.
impl Ctx {
    #[inline]
    fn remote_side<T: Pod, S: Space>(&self, view: View<'_, T, S>, pe: usize) -> Result<Side> {
        let (word, this) = (self.remote(view, pe)?, &self.team().pe);
        let on_gpu = S::IS_DEVICE && !this.job.is_remote(word.pe);
        Ok(Side { at: this.on(word.pe, word.at), len: view.len(), on_gpu })
    }

    #[inline]
    pub(super) fn outward<T: Pod, S: Space>(
        &self,
        dst: View<'_, T, S>,
        src: impl Source<T>,
        pe: usize,
    ) -> Result<Transfer<T>> {
        Ok(Transfer {
            dst: self.remote_side(dst, pe)?,
            src: src.side(&self.team().pe)?,
            flow: Flow::Sent,
            peer: self.world_number(pe)?,
            element: PhantomData,
        })
    }

    #[inline]
    pub(super) fn inward<T: Pod, S: Space>(
        &self,
        dst: impl Sink<T>,
        src: View<'_, T, S>,
        pe: usize,
    ) -> Result<Transfer<T>> {
        Ok(Transfer {
            dst: dst.side(&self.team().pe)?,
            src: self.remote_side(src, pe)?,
            flow: Flow::Fetched,
            peer: self.world_number(pe)?,
            element: PhantomData,
        })
    }

    /// Copies `src` to `dst` on PE `pe`: `shmem_put`. On return `src` may be changed.
    #[inline]
    #[track_caller]
    pub fn put<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        pe: usize,
    ) -> Result<()> {
        self.call("put", |this| self.outward(dst.into(), src, pe)?.complete(this, None))
    }

    /// Copies `src` on PE `pe` to `dst`: `shmem_get`.
    #[inline]
    #[track_caller]
    pub fn get<'a, T: Pod, S: Space>(
        &self,
        dst: impl Sink<T>,
        src: impl Into<View<'a, T, S>>,
        pe: usize,
    ) -> Result<()> {
        self.call("get", |this| self.inward(dst, src.into(), pe)?.complete(this, None))
    }

    /// Writes one element on PE `pe`: `shmem_p`.
    #[inline]
    #[track_caller]
    pub fn p<T: Pod, S: Space>(&self, dst: Slot<'_, T, S>, value: T, pe: usize) -> Result<()> {
        self.put(dst.view(), &[value], pe)
    }

    /// Reads one element on PE `pe`: `shmem_g`.
    #[inline]
    #[track_caller]
    pub fn g<T: Pod, S: Space>(&self, src: Slot<'_, T, S>, pe: usize) -> Result<T> {
        let mut value = [Zeroable::zeroed()];
        self.get(&mut value, src.view(), pe).map(|()| value[0])
    }

    /// Puts `count` elements, `src[i * src_stride]` to `dst[i * dst_stride]`: `shmem_iput`.
    #[track_caller]
    pub fn iput<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let strides = Strides { dst: dst_stride, src: src_stride, block: 1, count };
        self.call("iput", |this| self.outward(dst.into(), src, pe)?.complete(this, Some(strides)))
    }

    /// Gets `count` elements, `src[i * src_stride]` to `dst[i * dst_stride]`: `shmem_iget`.
    #[track_caller]
    pub fn iget<'a, T: Pod, S: Space>(
        &self,
        dst: impl Sink<T>,
        src: impl Into<View<'a, T, S>>,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let strides = Strides { dst: dst_stride, src: src_stride, block: 1, count };
        self.call("iget", |this| self.inward(dst, src.into(), pe)?.complete(this, Some(strides)))
    }

    /// An [`iput`](Self::iput) of a run of `block` elements from each place: `shmem_ibput`.
    #[track_caller]
    #[allow(clippy::too_many_arguments)]
    pub fn ibput<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        dst_stride: usize,
        src_stride: usize,
        block: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let strides = Strides { dst: dst_stride, src: src_stride, block, count };
        self.call("ibput", |this| self.outward(dst.into(), src, pe)?.complete(this, Some(strides)))
    }

    /// An [`iget`](Self::iget) of a run of `block` elements from each place: `shmem_ibget`.
    #[track_caller]
    #[allow(clippy::too_many_arguments)]
    pub fn ibget<'a, T: Pod, S: Space>(
        &self,
        dst: impl Sink<T>,
        src: impl Into<View<'a, T, S>>,
        dst_stride: usize,
        src_stride: usize,
        block: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let strides = Strides { dst: dst_stride, src: src_stride, block, count };
        self.call("ibget", |this| self.inward(dst, src.into(), pe)?.complete(this, Some(strides)))
    }

    /// Does a [`put`](Self::put) and then updates `word` on the same PE: `shmem_put_signal`.
    /// Whoever sees the update also sees the data.
    #[track_caller]
    pub fn put_signal<'a, T: Pod, S: Space, W: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        word: Slot<'_, Atomic<u64>, W>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        self.call("put_signal", |this| {
            let word = self.remote(word.view(), pe)?;
            let transfer = self.outward(dst.into(), src, pe)?;
            let path = transfer.path(this)?;
            // SAFETY: the signal waits for the copy, and a slot is a word on the PEs that have its buffer.
            unsafe { transfer.start(this, &path).and_then(|()| this.signal(&path, word, signal)) }
        })
    }

    /// Runs `start`, which starts operations, and completes them all before it returns or unwinds.
    #[track_caller]
    pub fn scope<'env, R>(
        &'env self,
        start: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { ctx: self, scope: PhantomData, env: PhantomData };
        let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| start(&scope)));
        // Even in a failed job, since the borrows end here.
        let completed = self.team().pe.quiet();
        let result = started.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.call("scope", |_| completed.and(result))
    }
}

/// The `_nbi` calls. They are all complete when [`Ctx::scope`] returns, and what they use stays
/// borrowed until then.
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) ctx: &'env Ctx,
    // Invariant, as in `std::thread::Scope`, so that neither lifetime can be shortened.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts to copy `src` to `dst` on PE `pe`: `shmem_put_nbi`.
    #[track_caller]
    pub fn put<T: Pod, S: Space>(
        &'scope self,
        dst: impl Into<View<'scope, T, S>>,
        src: impl Source<T> + 'scope,
        pe: usize,
    ) -> Result<()> {
        self.start(|| self.ctx.outward(dst.into(), src, pe))
    }

    /// Starts to copy `src` on PE `pe` to `dst`: `shmem_get_nbi`.
    #[track_caller]
    pub fn get<T: Pod, S: Space>(
        &'scope self,
        dst: impl Sink<T> + 'scope,
        src: impl Into<View<'scope, T, S>>,
        pe: usize,
    ) -> Result<()> {
        self.start(|| self.ctx.inward(dst, src.into(), pe))
    }

    /// Starts a [`Ctx::put_signal`]: `shmem_put_signal_nbi`.
    #[track_caller]
    pub fn put_signal<T: Pod, S: Space, W: Space>(
        &'scope self,
        dst: impl Into<View<'scope, T, S>>,
        src: impl Source<T> + 'scope,
        word: Slot<'scope, Atomic<u64>, W>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        self.ctx.put_signal(dst, src, word, signal, pe)
    }

    #[track_caller]
    fn start<T: Pod>(&self, transfer: impl FnOnce() -> Result<Transfer<T>>) -> Result<()> {
        self.ctx.call("a started transfer", |this| {
            let transfer = transfer()?;
            let path = transfer.path(this)?;
            // SAFETY: both sides are borrowed until the scope has completed.
            unsafe { transfer.start(this, &path) }.map(|()| path.finish_later())
        })
    }
}
