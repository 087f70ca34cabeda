//! One-sided calls on a stream. [`Team::on`](crate::Team::on) has the collectives.

use bytemuck::Pod;
use symheap_core::ops::Completion::OnStream;
use symheap_core::ops::CopyPath;
use symheap_core::ops::Direction::{Get, Put};
use symheap_device::abi::Wait;
use symheap_device::{Atomic, AtomicInteger, Cmp, Signal};

use super::rma::Form;
use crate::{Ctx, Lasting, Result, Slot, Space, Stream, Team, View};

/// The `_on_stream` calls. Each returns at once, runs after the stream's earlier work, and is
/// complete before its later work begins. PE numbers are those of the world team.
///
/// A CUDA graph can capture them, and their buffers must then outlive the graph.
impl Stream {
    #[track_caller]
    fn enqueue(
        &self,
        name: &'static str,
        call: impl FnOnce(&Ctx, &CopyPath) -> Result<()>,
    ) -> Result<()> {
        let ctx = Team::world(&self.pe).create_ctx();
        ctx.call(name, |this| call(&ctx, &CopyPath::Stream(this.gpu()?, self.queue())))
    }

    /// Copies `src` to `dst` on PE `pe`.
    #[track_caller]
    pub fn put<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Lasting<T>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: a dropped buffer is not reused before this PE's streams have been waited for.
        self.enqueue("put on a stream", |ctx, path| unsafe {
            ctx.rma(Put, dst.into(), src, pe, Form::Contiguous, OnStream(path))
        })
    }

    /// Copies `src` on PE `pe` to `dst`.
    #[track_caller]
    pub fn get<'a, T: Pod, S: Space>(
        &self,
        dst: impl Lasting<T>,
        src: impl Into<View<'a, T, S>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: a dropped buffer is not reused before this PE's streams have been waited for.
        self.enqueue("get on a stream", |ctx, path| unsafe {
            ctx.rma(Get, src.into(), dst, pe, Form::Contiguous, OnStream(path))
        })
    }

    /// Does a [`put`](Self::put) and then updates `word` on the same PE.
    #[track_caller]
    pub fn put_signal<'a, T: Pod, S: Space, W: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: impl Lasting<T>,
        word: Slot<'_, Atomic<u64>, W>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: a dropped buffer is not reused before this PE's streams have been waited for.
        self.enqueue("put_signal on a stream", |ctx, path| unsafe {
            let form = Form::Signalled(ctx.remote(word.view(), pe)?, signal);
            ctx.rma(Put, dst.into(), src, pe, form, OnStream(path))
        })
    }

    /// Updates the signal `word` on PE `pe`.
    #[track_caller]
    pub fn signal_op<S: Space>(
        &self,
        word: Slot<'_, Atomic<u64>, S>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: a dropped buffer is not reused before this PE's streams have been waited for.
        self.enqueue("signal_op on a stream", |ctx, path| unsafe {
            self.pe.signal(path, ctx.remote(word.view(), pe)?, signal)
        })
    }

    /// Completes the transfers that the stream's kernels have started, before its later work.
    #[track_caller]
    pub fn quiet(&self) -> Result<()> {
        self.enqueue("quiet on a stream", |_, _| self.pe.quiet_on_stream(self.queue()))
    }

    /// Blocks the stream until this PE's `word` satisfies `cmp` against `value`.
    #[track_caller]
    pub fn wait_until<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        cmp: Cmp,
        value: T,
    ) -> Result<()> {
        // SAFETY: a dropped buffer is not reused before this PE's streams have been waited for.
        self.enqueue("wait_until on a stream", |_, path| unsafe {
            let (at, value) = (word.view().on(&self.pe, self.pe.me)?.at, value.to_word());
            path.wait(Wait { kind: T::DTYPE, cmp, at, len: 1, value, values: 0, status: 0 })
        })
    }
}
