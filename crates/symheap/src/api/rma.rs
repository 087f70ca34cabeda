//! Remote memory access: puts and gets.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use symheap_core::ensure;
use symheap_core::ops::Completion::{self, Blocking, NonBlocking};
use symheap_core::ops::Direction::{self, Get, Put};
use symheap_core::ops::{Strides, Transfer, Word};
use symheap_device::abi::Rows;
use symheap_device::{Atomic, Signal};

use crate::{Ctx, Result, Sink, Slot, Source, Space, View};

/// What a transfer does besides copying one range.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Contiguous,
    Strided(Strides),
    Signalled(Word, Signal),
}

impl Form {
    fn strided(dst_stride: usize, src_stride: usize, block: usize, count: usize) -> Self {
        Self::Strided(Strides { strides: [dst_stride as isize, src_stride as isize], block, count })
    }
}

/// Source and destination have the same length, unless the call is strided.
impl Ctx {
    /// Checks the lengths of a transfer between `local` and `view` on PE `pe`, and passes it to the
    /// core.
    ///
    /// # Safety
    /// For a get, `local` is a [`Sink`]. Unless the transfer blocks, both operands stay borrowed or
    /// allocated until it is complete.
    #[inline(always)]
    pub(super) unsafe fn rma<T: Pod, S: Space>(
        &self,
        direction: Direction,
        view: View<'_, T, S>,
        local: impl Source<T>,
        pe: usize,
        form: Form,
        completion: Completion,
    ) -> Result<()> {
        let (this, peer) = (&*self.team().pe, self.world_number(pe)?);
        let local = local.locate(this)?;
        let sides = [(view.as_ptr() as usize, view.len()), (local.at, local.len)];
        let [(dst, dst_len), (src, src_len)] =
            if direction == Put { sides } else { [sides[1], sides[0]] };
        let rows = if let Form::Strided(strides) = form {
            strides.check_bounds([dst_len, src_len])?;
            strides.rows([dst, src], size_of::<T>())?
        } else {
            ensure!(
                dst_len == src_len,
                Invalid,
                "the source has {src_len} elements and the destination has {dst_len}"
            );
            Rows::contiguous(dst, src, src_len * size_of::<T>())
        };
        let signal =
            if let Form::Signalled(word, signal) = form { Some((word, signal)) } else { None };
        let transfer = Transfer { direction, rows, peer, local_on_gpu: Some(local.on_gpu), signal };
        // SAFETY: the rows lie inside both operands, which are writable where they are written and
        // last until the transfer is complete, as this function requires.
        unsafe { this.rma(&view, transfer, completion) }
    }

    /// Copies `src` to `dst` on PE `pe`: `shmem_put`. When it returns, `src` may be reused.
    #[inline]
    #[track_caller]
    pub fn put<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the put blocks, so its operands stay borrowed until it is complete.
        self.call("put", |_| unsafe {
            self.rma(Put, dst.into(), src, pe, Form::Contiguous, Blocking)
        })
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
        // SAFETY: `dst` is a sink, and stays borrowed until this blocking get is complete.
        self.call("get", |_| unsafe {
            self.rma(Get, src.into(), dst, pe, Form::Contiguous, Blocking)
        })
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
        let form = Form::strided(dst_stride, src_stride, 1, count);
        // SAFETY: the put blocks, so its operands stay borrowed until it is complete.
        self.call("iput", |_| unsafe { self.rma(Put, dst.into(), src, pe, form, Blocking) })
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
        let form = Form::strided(dst_stride, src_stride, 1, count);
        // SAFETY: `dst` is a sink, and stays borrowed until this blocking get is complete.
        self.call("iget", |_| unsafe { self.rma(Get, src.into(), dst, pe, form, Blocking) })
    }

    /// Like [`iput`](Self::iput), with a block of `block` elements at each stride: `shmem_ibput`.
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
        let form = Form::strided(dst_stride, src_stride, block, count);
        // SAFETY: the put blocks, so its operands stay borrowed until it is complete.
        self.call("ibput", |_| unsafe { self.rma(Put, dst.into(), src, pe, form, Blocking) })
    }

    /// Like [`iget`](Self::iget), with a block of `block` elements at each stride: `shmem_ibget`.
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
        let form = Form::strided(dst_stride, src_stride, block, count);
        // SAFETY: `dst` is a sink, and stays borrowed until this blocking get is complete.
        self.call("ibget", |_| unsafe { self.rma(Get, src.into(), dst, pe, form, Blocking) })
    }

    /// Does a [`put`](Self::put), and then updates the signal `word` on the same PE:
    /// `shmem_put_signal`. A PE that sees the update also sees the data.
    #[track_caller]
    pub fn put_signal<'a, T: Pod, S: Space, W: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Source<T>,
        word: Slot<'_, Atomic<u64>, W>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        self.call("put_signal", |_| {
            let form = Form::Signalled(self.remote(word.view(), pe)?, signal);
            // SAFETY: the put blocks, so its operands stay borrowed until it is complete.
            unsafe { self.rma(Put, dst.into(), src, pe, form, Blocking) }
        })
    }

    /// Runs `start`, which issues non-blocking operations, and completes them all before it returns
    /// or unwinds.
    #[track_caller]
    pub fn scope<'env, R>(
        &'env self,
        start: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { ctx: self, scope: PhantomData, env: PhantomData };
        let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| start(&scope)));
        // This runs even in a failed job, because the borrows end here.
        let completed = self.team().pe.quiet();
        let result = started.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.call("scope", |_| completed.and(result))
    }
}

/// The non-blocking (`_nbi`) calls. They are all complete when [`Ctx::scope`] returns, and their
/// operands stay borrowed until then.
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
        // SAFETY: both operands are borrowed for the scope, which ends with a quiet.
        self.ctx.call("put_nbi", |_| unsafe {
            self.ctx.rma(Put, dst.into(), src, pe, Form::Contiguous, NonBlocking)
        })
    }

    /// Starts to copy `src` on PE `pe` to `dst`: `shmem_get_nbi`.
    #[track_caller]
    pub fn get<T: Pod, S: Space>(
        &'scope self,
        dst: impl Sink<T> + 'scope,
        src: impl Into<View<'scope, T, S>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `dst` is a sink. Both operands are borrowed for the scope, which ends with a
        // quiet.
        self.ctx.call("get_nbi", |_| unsafe {
            self.ctx.rma(Get, src.into(), dst, pe, Form::Contiguous, NonBlocking)
        })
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
}
