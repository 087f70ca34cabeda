//! Puts and gets.

use bytemuck::Pod;

use crate::abi::{AmoOp, Fault};
use crate::arch::{self, Global, Load, Posted, Store};
use crate::copy::{DEEP, One};
use crate::fault::require;
use crate::observe::Traffic;
use crate::peer::{Path, Peer, with_path};
use crate::proxy::Form;
use crate::{Array, Atomic, Group, Memory, Route, Scope, Signal, Sink, Slot, Source, View};

/// Source and destination have the same length and do not overlap. PE numbers are as for
/// [`Pe`](crate::Pe).
///
/// The `_nbi` forms may use their local side until the next [`quiet`](Self::quiet) or barrier, so
/// they take no Rust reference.
impl<R: Route> Group<R> {
    /// Copies `src` to `dst` on PE `pe`: `shmem_put`. On return `src` may be changed.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod, S: Source<T>>(self, dst: View<T>, src: S, pe: usize) {
        self.put_as(Form::new(true, true), DEEP, dst, src, pe);
    }

    /// A put with `depth` loads in flight in each thread. Returns whether it has updated its signal.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn put_as<T: Pod, S: Source<T>>(
        self,
        form: Form,
        depth: u32,
        dst: View<T>,
        src: S,
        pe: usize,
    ) -> bool {
        let sent = Traffic::sent(dst.len() * size_of::<T>());
        let ((there, room), (src, len)) = (self.remote(dst, pe, sent), self.local(src));
        require(room == len, Fault::Length, room, len);
        // SAFETY: both sides are ranges of `len` elements.
        with_path!(there, |path| unsafe { path.put::<T, S, R>(self, form, depth, src, len) })
    }

    /// Copies `src` on PE `pe` to `dst`: `shmem_get`.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod, D: Sink<T>>(self, dst: D, src: View<T>, pe: usize) {
        self.get_as(true, dst, src, pe);
    }

    /// A get that may return early unless it `blocks`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn get_as<T: Pod, D: Sink<T>>(self, blocks: bool, dst: D, src: View<T>, pe: usize) {
        let fetched = Traffic::fetched(src.len() * size_of::<T>());
        let (dst, (there, len)) = (self.local(dst), self.remote(src, pe, fetched));
        require(dst.1 == len, Fault::Length, dst.1, len);
        // SAFETY: both sides are ranges of `len` elements, and a `Sink` may be written.
        with_path!(there, |path| unsafe { path.get::<T, D, R>(self, blocks, dst.0, len) })
    }

    /// Copies `len` elements by loads and stores, between two joins of the group.
    ///
    /// # Safety
    /// Both ranges are mapped and aligned for `T`, and no live reference points at `dst`.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn contiguous<T, L: Load, S: Store>(
        self,
        depth: u32,
        dst: usize,
        src: usize,
        len: usize,
    ) {
        let (bytes, unit) = (len * size_of::<T>(), arch::unit::<T>());
        self.join();
        // SAFETY: both ranges have `bytes` of aligned `T`s, and each access is within them.
        unsafe {
            // Splitting a short range into wider units would take longer than copying it.
            if bytes > self.size() * unit {
                self.copy_at::<T, L>(depth, One::<S>::TARGET, dst, src, bytes);
            } else if self.rank() * unit < bytes {
                S::store::<T>(dst + self.rank() * unit, L::load::<T>(src + self.rank() * unit));
            }
        }
        self.join();
    }

    /// Starts a [`put`](Self::put): `shmem_put_nbi`.
    #[inline(always)]
    #[track_caller]
    pub fn put_nbi<T: Pod, M: Memory>(self, dst: View<T>, src: Array<T, M>, pe: usize) {
        self.put_as(Form::new(true, false), DEEP, dst, src, pe);
    }

    /// Starts a [`get`](Self::get): `shmem_get_nbi`.
    #[inline(always)]
    #[track_caller]
    pub fn get_nbi<T: Pod, M: Memory>(self, dst: Array<T, M>, src: View<T>, pe: usize) {
        self.get_as(false, dst, src, pe);
    }

    /// Does a [`put`](Self::put) and then updates `word` on the same PE: `shmem_put_signal`.
    /// Whoever sees the update through a wait, a test or a fetch also sees the data.
    #[inline(always)]
    #[track_caller]
    pub fn put_signal<T: Pod>(
        self,
        dst: View<T>,
        src: impl Source<T>,
        word: Slot<Atomic<u64>>,
        signal: Signal,
        pe: usize,
    ) {
        self.put_signal_as(true, dst, src, (word, signal), pe);
    }

    /// A put with a signal that may return before `src` is free unless it `blocks`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn put_signal_as<T: Pod>(
        self,
        blocks: bool,
        dst: View<T>,
        src: impl Source<T>,
        (word, signal): (Slot<Atomic<u64>>, Signal),
        pe: usize,
    ) {
        let (handle, (op, value)) = (self.pe.handle, signal.parts());
        let peer = self.pe.peer(word.at, pe, Traffic::sent(size_of::<u64>()).by(self.rank));
        // SAFETY: resolving the peer has checked `pe`.
        let peer = peer.or_proxied(
            #[inline(always)]
            || op == AmoOp::Add && unsafe { self.pe.lacks_atomics(word.at, pe) },
        );
        let form = Form { is_put: true, blocks, signal: Some((op, peer.at, value)) };
        // One load less in flight pays for the registers that the signal takes.
        if !self.put_as(form, DEEP - 1, dst, src, pe) && self.rank() == 0 {
            // SAFETY: a `Slot` is an aligned word on every PE.
            with_path!(peer, |path| unsafe { path.signal(handle, op, value) })
        }
    }

    /// Starts a [`put_signal`](Self::put_signal): `shmem_put_signal_nbi`.
    #[inline(always)]
    #[track_caller]
    pub fn put_signal_nbi<T: Pod, M: Memory>(
        self,
        dst: View<T>,
        src: Array<T, M>,
        word: Slot<Atomic<u64>>,
        signal: Signal,
        pe: usize,
    ) {
        self.put_signal_as(false, dst, src, (word, signal), pe);
    }

    /// Puts `count` elements, `src[i * src_stride]` to `dst[i * dst_stride]`: `shmem_iput`.
    #[inline(always)]
    #[track_caller]
    pub fn iput<T: Pod, S: Source<T>>(
        self,
        dst: View<T>,
        src: S,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
        pe: usize,
    ) {
        let sent = Traffic::sent(count.wrapping_mul(size_of::<T>()));
        let ((there, room), src) = (self.remote(dst, pe, sent), self.local(src));
        // SAFETY: `strided` passes only addresses of elements within the two ranges.
        self.strided::<T>(
            (there.at, room),
            src,
            [dst_stride, src_stride],
            count,
            #[inline(always)]
            |to, from| unsafe {
                let value = arch::read::<S::Access, T, T>(from);
                with_path!(there.at_address(to), |path| path
                    .write::<Posted<Global>, T>(self.pe.handle, value))
            },
        );
    }

    /// Gets `count` elements, `src[i * src_stride]` to `dst[i * dst_stride]`: `shmem_iget`.
    #[inline(always)]
    #[track_caller]
    pub fn iget<T: Pod, D: Sink<T>>(
        self,
        dst: D,
        src: View<T>,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
        pe: usize,
    ) {
        let fetched = Traffic::fetched(count.wrapping_mul(size_of::<T>()));
        let (dst, (there, len)) = (self.local(dst), self.remote(src, pe, fetched));
        // SAFETY: `strided` passes only addresses of elements within the two ranges, and a `Sink`
        // may be written.
        self.strided::<T>(
            dst,
            (there.at, len),
            [dst_stride, src_stride],
            count,
            #[inline(always)]
            |to, from| unsafe {
                let value = with_path!(there.at_address(from), |path| path.read(self.pe.handle));
                arch::write::<D::Access, T, T>(to, value)
            },
        );
    }

    /// Checks that `count` strided elements fit both ranges, and calls `copy` with the two
    /// addresses of each that falls to the calling thread.
    #[inline(always)]
    #[track_caller]
    fn strided<T: Pod>(
        self,
        (dst, dst_len): (usize, usize),
        (src, src_len): (usize, usize),
        [dst_stride, src_stride]: [usize; 2],
        count: usize,
        copy: impl Fn(usize, usize),
    ) {
        require(dst_stride != 0 && src_stride != 0, Fault::ZeroStride, 0, 0);
        if let Some(last) = count.checked_sub(1) {
            let (dst_last, src_last) =
                (last.saturating_mul(dst_stride), last.saturating_mul(src_stride));
            require(dst_last < dst_len, Fault::Index, dst_last, dst_len);
            require(src_last < src_len, Fault::Index, src_last, src_len);
        }
        self.join();
        self.share_runs(
            count,
            1,
            1,
            #[inline(always)]
            |i, _| {
                copy(dst + i * dst_stride * size_of::<T>(), src + i * src_stride * size_of::<T>())
            },
        );
        self.join();
    }

    /// The peer's side of a transfer, and its length.
    #[inline(always)]
    #[track_caller]
    fn remote<T: Pod>(self, view: View<T>, pe: usize, traffic: Traffic) -> (Peer, usize) {
        (self.pe.peer(view.at, pe, traffic.by(self.rank)), view.len())
    }

    /// The address and length of the local side of a transfer.
    #[inline(always)]
    #[track_caller]
    fn local<T, S: Source<T>>(self, side: S) -> (usize, usize) {
        require(!S::PRIVATE || self.scope == Scope::Thread, Fault::PrivateMemory, 0, 0);
        side.parts()
    }
}
