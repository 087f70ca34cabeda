//! The one copy routine: a group's threads share a range, in the widest units that it allows.

use core::marker::PhantomData;

use crate::arch::{self, Bits, Global, Load, Store, Streamed, WARP, unit};
use crate::{Group, Route, Scope};

/// This many loads in flight fill a multiprocessor's path to the cache.
pub const DEEP: u32 = 4;

/// Where a copy puts what it read.
pub trait Target: Copy {
    /// # Safety
    /// As for [`Store::store`], at every place that `at` stands for.
    unsafe fn store<U>(self, at: usize, bits: Bits);
}

/// Just the address itself, reached through `S`.
pub struct One<S>(PhantomData<S>);

impl<S> One<S> {
    pub const TARGET: Self = Self(PhantomData);
}

impl<S> Clone for One<S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<S> Copy for One<S> {}

impl<S: Store> Target for One<S> {
    #[inline(always)]
    unsafe fn store<U>(self, at: usize, bits: Bits) {
        // SAFETY: the caller's contract.
        unsafe { S::store::<U>(at, bits) }
    }
}

/// A range cut into a body of whole units and the edges on either side of it.
#[derive(Clone, Copy)]
pub struct Cut {
    pub head: usize,
    pub body: usize,
    /// Bytes in the head and the tail together.
    pub edges: usize,
}

impl Cut {
    /// Cuts `bytes` at `at` into units of `width`, a power of two.
    #[inline(always)]
    pub fn new(at: usize, bytes: usize, width: usize) -> Self {
        let head = (at.wrapping_neg() & (width - 1)).min(bytes);
        let body = (bytes - head) & !(width - 1);
        Self { head, body, edges: bytes - body }
    }

    /// The offset in the range of byte `i` of the edges.
    #[inline(always)]
    pub fn edge(self, i: usize) -> usize {
        if i < self.head { i } else { i + self.body }
    }
}

impl<R: Route> Group<R> {
    /// Calls `f` with the offset of each of the calling thread's steps through a few `bytes`.
    #[inline(always)]
    pub(crate) fn share(self, bytes: u32, step: u32, mut f: impl FnMut(u32)) {
        let mut offset = self.rank * step;
        while offset < bytes {
            f(offset);
            offset += self.size * step;
        }
    }

    /// Like [`share`](Self::share) for any size, with one call for each `run` of steps. `f` is
    /// also told how many bytes are left, as far as 32 bits count.
    #[inline(always)]
    pub(crate) fn share_runs(
        self,
        bytes: usize,
        step: u32,
        run: u32,
        mut f: impl FnMut(usize, u32),
    ) {
        let mut offset = (self.rank * step) as usize;
        while offset < bytes {
            f(offset, (bytes - offset).min(u32::MAX as usize) as u32);
            offset += (self.size * step * run) as usize;
        }
    }

    /// Copies the calling thread's share of `bytes` of `T`s. It does not join the group.
    ///
    /// # Safety
    /// Both ranges are mapped and aligned for `T`, and no reference in use points at `dst`.
    #[inline(always)]
    pub(crate) unsafe fn copy<T, L: Load>(
        self,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        // SAFETY: the caller's contract.
        unsafe { self.copy_at::<T, L>(DEEP, to, dst, src, bytes) }
    }

    /// The same with `depth` loads in flight in each thread, which is at most [`DEEP`].
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) unsafe fn copy_at<T, L: Load>(
        self,
        depth: u32,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        let (dst, src) = (arch::moved(dst, 0), arch::moved(src, 0));
        let skew = dst ^ src;
        let wide = skew.is_multiple_of(16);
        let words = const { unit::<T>() < 4 } && skew.is_multiple_of(4);
        let width = if wide {
            16
        } else if words {
            4
        } else {
            unit::<T>()
        };
        let cut = Cut::new(dst, bytes, width);
        let (body_dst, body_src) = (dst + cut.head, src + cut.head);
        // SAFETY: the caller's contract; both addresses are aligned alike up to `width`.
        unsafe {
            // First, so that the body has all registers to itself.
            self.share(cut.edges as u32, unit::<T>() as u32, |i| {
                let i = i as usize;
                to.store::<T>(dst + cut.edge(i), L::load::<T>(src + cut.edge(i)));
            });
            if wide {
                self.copy_units::<Bits, L>(depth, to, body_dst, body_src, cut.body);
            } else if words {
                self.copy_units::<u32, L>(depth, to, body_dst, body_src, cut.body);
            } else {
                self.copy_units::<T, L>(depth, to, body_dst, body_src, cut.body);
            }
        }
    }

    /// Exchanges the calling thread's share of `bytes` of `T`s in two heaps.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), in both directions.
    #[inline(always)]
    pub(crate) unsafe fn swap<T>(self, a: usize, b: usize, bytes: usize) {
        // SAFETY: the caller's contract, and wide units are aligned.
        unsafe {
            if (a | b | bytes).is_multiple_of(size_of::<Bits>()) {
                self.swap_units::<Bits>(a, b, bytes);
            } else {
                self.swap_units::<T>(a, b, bytes);
            }
        }
    }

    /// # Safety
    /// As for [`swap`](Self::swap), with `U` for `T`.
    #[inline(always)]
    unsafe fn swap_units<U>(self, a: usize, b: usize, bytes: usize) {
        // SAFETY: the caller's contract.
        self.share_runs(bytes, unit::<U>() as u32, 1, |i, _| unsafe {
            let (from_a, from_b) = (Streamed::load::<U>(a + i), Streamed::load::<U>(b + i));
            Global::store::<U>(a + i, from_b);
            Global::store::<U>(b + i, from_a);
        });
    }

    /// # Safety
    /// As for [`copy`](Self::copy), with `U` for `T`.
    #[inline(always)]
    unsafe fn copy_units<U, L: Load>(
        self,
        depth: u32,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        // A warp takes `depth` runs of neighbouring units: at constant distances, they need one address.
        let (lanes, unit) =
            (if self.scope == Scope::Thread { 1 } else { WARP }, unit::<U>() as u32);
        let (gap, whole) = (lanes * unit, self.size / lanes * lanes);
        // With less than a warp each thread takes one unit at a time, and of more only whole ones work.
        let (first, step) = if whole == 0 {
            (self.rank * unit, self.size * unit)
        } else {
            (self.rank / lanes * depth * gap + self.rank % lanes * unit, depth * whole * unit)
        };
        let (mut from, mut at) = (arch::advanced(src, first), arch::advanced(dst, first));
        let mut left =
            if whole == 0 || self.rank < whole { bytes as isize - first as isize } else { 0 };
        while left > 0 {
            let (mut units, near) = (
                [Bits::default(); DEEP as usize],
                if step < gap { 0 } else { left.min(u32::MAX as isize) as u32 },
            );
            let is_wanted = |k| k == 0 || k < depth && k * gap < near;
            // SAFETY: the caller's contract; each unit is checked against what is left.
            unsafe {
                unroll!(k in [0 1 2 3] {
                    if is_wanted(k as u32) {
                        units[k] = L::load::<U>(from + k * gap as usize);
                    }
                });
                unroll!(k in [0 1 2 3] {
                    if is_wanted(k as u32) {
                        to.store::<U>(at + k * gap as usize, units[k]);
                    }
                });
            }
            (from, at) = (arch::advanced(from, step), arch::advanced(at, step));
            left -= step as isize;
        }
    }
}
