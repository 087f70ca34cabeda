//! Puts and gets.

use bytemuck::Pod;

use crate::abi::{AmoOp, DataType, Fault};
use crate::arch::{self, Global, Load, Ordered, Posted, Relaxed, Store};
use crate::copy::{DEEP, One};
use crate::fault::require;
use crate::observe::Traffic;
use crate::route::Peer;
use crate::{Array, Atomic, Group, Memory, Route, Scope, Signal, Sink, Slot, Source, View, proxy};

/// Source and destination have the same length and do not overlap. PE numbers are as for [`Pe`](crate::Pe).
///
/// The `_nbi` forms may return before their local side is done with, until [`quiet`](Self::quiet)
/// or a barrier, so they take no reference.
impl<R: Route> Group<R> {
    /// Copies `src` to `dst` on PE `pe`: `shmem_put`. On return `src` may be changed.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod, S: Source<T>>(self, dst: View<T>, src: S, pe: usize) {
        self.put_at(DEEP, dst, src, pe);
    }

    #[inline(always)]
    #[track_caller]
    fn put_at<T: Pod, S: Source<T>>(self, depth: u32, dst: View<T>, src: S, pe: usize) {
        let sent = Traffic::sent(dst.len() * size_of::<T>());
        let ((there, room), (src, len)) = (self.remote(dst, pe, sent), self.local(src));
        require(room == len, Fault::Length, room, len);
        // SAFETY: both are ranges of `len` elements.
        unsafe {
            if there.is_remote {
                return self.transfer_remote::<T, S>(true, there.at, src, len);
            }
            self.contiguous::<T, S::Access, Posted<Global>>(depth, there.at, src, len)
        }
    }

    /// Copies `src` on PE `pe` to `dst`: `shmem_get`.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod, D: Sink<T>>(self, dst: D, src: View<T>, pe: usize) {
        let fetched = Traffic::fetched(src.len() * size_of::<T>());
        let (dst, (there, len)) = (self.local(dst), self.remote(src, pe, fetched));
        require(dst.1 == len, Fault::Length, dst.1, len);
        // SAFETY: both are ranges of `len` elements, and `dst` is ours to write.
        unsafe {
            if there.is_remote {
                return self.transfer_remote::<T, D>(false, there.at, dst.0, len);
            }
            self.contiguous::<T, Relaxed, D::Access>(DEEP, dst.0, there.at, len)
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline(always)]
    #[track_caller]
    unsafe fn contiguous<T, L: Load, S: Store>(
        self,
        depth: u32,
        dst: usize,
        src: usize,
        len: usize,
    ) {
        let (bytes, unit) = (len * size_of::<T>(), arch::unit::<T>());
        self.join();
        // SAFETY: the caller's contract.
        unsafe {
            // Cutting a short range into wider units would take longer than copying it.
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
        self.put(dst, src, pe);
    }

    /// Starts a [`get`](Self::get): `shmem_get_nbi`.
    #[inline(always)]
    #[track_caller]
    pub fn get_nbi<T: Pod, M: Memory>(self, dst: Array<T, M>, src: View<T>, pe: usize) {
        self.get(dst, src, pe);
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
        let (handle, (op, value)) = (self.pe.handle, signal.parts());
        let Peer { at, is_remote } =
            self.pe.peer(word.at, pe, Traffic::sent(size_of::<u64>()).by(self.rank));
        let by_host =
            is_remote || op == AmoOp::Add && self.pe.route.is_in_host_space(handle, word.at);
        // One load less in flight pays for the registers that the signal takes.
        self.put_at(DEEP - 1, dst, src, pe);
        if self.rank() == 0 {
            // SAFETY: a slot is a word on every PE.
            unsafe {
                if by_host {
                    proxy::update(handle, DataType::U64, op, at, [value; 2]);
                } else if op == AmoOp::Set {
                    Ordered::store::<u64>(at, value.into());
                } else {
                    self.pe.require_atomics(pe);
                    arch::add_release(at, value);
                }
            }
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
        self.put_signal(dst, src, word, signal, pe);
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
        // SAFETY: both are ranges of those lengths.
        self.strided::<T>(
            (there.at, room),
            src,
            [dst_stride, src_stride],
            count,
            #[inline(always)]
            |to, from| unsafe {
                let value = arch::read::<S::Access, T, T>(from);
                if there.is_remote {
                    return proxy::write(self.pe.handle, to, value);
                }
                arch::write::<Posted<Global>, T, T>(to, value)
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
        // SAFETY: both are ranges of those lengths, and `dst` is ours to write.
        self.strided::<T>(
            dst,
            (there.at, len),
            [dst_stride, src_stride],
            count,
            #[inline(always)]
            |to, from| unsafe {
                let value = match there.is_remote {
                    true => proxy::read(self.pe.handle, from),
                    false => arch::read::<Relaxed, T, T>(from),
                };
                arch::write::<D::Access, T, T>(to, value)
            },
        );
    }

    /// Gives `copy` the two addresses of each element, which are within the two lengths.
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

    #[inline(always)]
    #[track_caller]
    fn remote<T: Pod>(self, view: View<T>, pe: usize, traffic: Traffic) -> (Peer, usize) {
        (self.pe.peer(view.at, pe, traffic.by(self.rank)), view.len())
    }

    #[inline(always)]
    #[track_caller]
    fn local<T, S: Source<T>>(self, side: S) -> (usize, usize) {
        require(!S::PRIVATE || self.scope == Scope::Thread, Fault::PrivateMemory, 0, 0);
        side.parts()
    }
}
