//! The copy routine of all transfers. A group's threads share a range, in the widest units that its
//! alignment allows.

use core::marker::PhantomData;

use crate::arch::{self, Bits, Global, Load, Store, Streamed, WARP, unit};
use crate::{Group, Route, Scope};

/// The loads in flight in each thread that saturate a multiprocessor's path to the L2 cache.
pub const DEEP: u32 = 4;
/// Those from each side of a swap. With one more, an all-to-all would spill registers.
pub const SWAP_DEPTH: u32 = DEEP - 1;

/// Where a copy stores what it read: at one address, or on every member of a team.
pub trait Target: Copy {
    /// Stores one unit.
    ///
    /// # Safety
    /// [`Store::store`] may write a `U` at every address that `at` stands for.
    unsafe fn store<U>(self, at: usize, bits: Bits);
}

/// The target that is just the given address, written through `S`.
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
        // SAFETY: `Target::store` requires `at` to be writable through `S`.
        unsafe { S::store::<U>(at, bits) }
    }
}

/// A range split into a body of whole aligned units, and the head and tail on either side of it.
#[derive(Clone, Copy)]
pub struct Split {
    pub head: usize,
    pub body: usize,
    /// Bytes in the head and the tail together.
    pub edges: usize,
}

impl Split {
    /// Splits the `bytes` at `at` for units of `width`, a power of two.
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
    /// A group-stride loop over a small range: calls `f` with each offset below `bytes` that falls
    /// to the calling thread, in units of `step`.
    #[inline(always)]
    pub(crate) fn share(self, bytes: u32, step: u32, mut f: impl FnMut(u32)) {
        let mut offset = self.rank * step;
        while offset < bytes {
            f(offset);
            offset += self.size * step;
        }
    }

    /// Like [`share`](Self::share) for a range of any size, with one call for each `run` of steps.
    /// `f` also gets the bytes that are left, capped at `u32::MAX`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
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
        // SAFETY: both ranges are mapped and aligned for `T`, and `dst` is not borrowed.
        unsafe { self.copy_at::<T, L>(DEEP, to, dst, src, bytes) }
    }

    /// Like [`copy`](Self::copy), with `depth` loads in flight in each thread, at most [`DEEP`].
    ///
    /// # Safety
    /// Both ranges are mapped and aligned for `T`, and no live reference points at `dst`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) unsafe fn copy_at<T, L: Load>(
        self,
        depth: u32,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        let (dst, src) = (arch::add_high(dst, 0), arch::add_high(src, 0));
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
        let split = Split::new(dst, bytes, width);
        let (body_dst, body_src) = (dst + split.head, src + split.head);
        // SAFETY: both ranges are mapped, `dst` is not borrowed, and both bodies are aligned to
        // `width`.
        unsafe {
            // The edges come first, so that the body's loop has all registers to itself.
            self.share(split.edges as u32, unit::<T>() as u32, |i| {
                let i = i as usize;
                to.store::<T>(dst + split.edge(i), L::load::<T>(src + split.edge(i)));
            });
            if wide {
                self.copy_units::<Bits, L>(depth, to, body_dst, body_src, split.body);
            } else if words {
                self.copy_units::<u32, L>(depth, to, body_dst, body_src, split.body);
            } else {
                self.copy_units::<T, L>(depth, to, body_dst, body_src, split.body);
            }
        }
    }

    /// Exchanges the calling thread's share of `bytes` of `T`s in two heaps.
    ///
    /// # Safety
    /// Both ranges are mapped and aligned for `T`, and no live reference points at either.
    #[inline(always)]
    pub(crate) unsafe fn swap<T>(self, a: usize, b: usize, bytes: usize) {
        // SAFETY: both ranges are mapped and unborrowed, and 16-byte units are used only if all is
        // aligned to them.
        unsafe {
            if (a | b | bytes).is_multiple_of(size_of::<Bits>()) {
                self.swap_units::<Bits>(a, b, bytes);
            } else {
                self.swap_units::<T>(a, b, bytes);
            }
        }
    }

    /// # Safety
    /// Both ranges are mapped, unborrowed and made of whole aligned `U`s.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn swap_units<U>(self, a: usize, b: usize, bytes: usize) {
        self.runs::<U>(
            SWAP_DEPTH,
            [a, b],
            bytes,
            // SAFETY: a run is made of whole aligned units in both ranges.
            #[inline(always)]
            |[a, b], run| unsafe {
                let (from_a, from_b) = (run.load::<U, Streamed>(a), run.load::<U, Streamed>(b));
                run.store::<U>(One::<Global>::TARGET, a, from_b);
                run.store::<U>(One::<Global>::TARGET, b, from_a);
            },
        );
    }

    /// # Safety
    /// Both ranges are mapped and made of whole aligned `U`s, and no live reference points at
    /// `dst`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn copy_units<U, L: Load>(
        self,
        depth: u32,
        to: impl Target,
        dst: usize,
        src: usize,
        bytes: usize,
    ) {
        self.runs::<U>(
            depth,
            [src, dst],
            bytes,
            // SAFETY: a run is made of whole aligned units in both ranges.
            #[inline(always)]
            |[from, at], run| unsafe { run.store::<U>(to, at, run.load::<U, L>(from)) },
        );
    }

    /// Calls `f` with each of the calling thread's [`Run`]s of `U`s, and its addresses in two ranges
    /// of `bytes`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn runs<U>(self, depth: u32, mut at: [usize; 2], bytes: usize, f: impl Fn([usize; 2], Run)) {
        let (lanes, unit) =
            (if self.scope == Scope::Thread { 1 } else { WARP }, unit::<U>() as u32);
        let (gap, whole) = (lanes * unit, self.size / lanes * lanes);
        // In a group smaller than a warp, each thread takes one unit at a time. In a larger group,
        // only the full warps work.
        let (first, step) = if whole == 0 {
            (self.rank * unit, self.size * unit)
        } else {
            (self.rank / lanes * depth * gap + self.rank % lanes * unit, depth * whole * unit)
        };
        at = [arch::add_offset(at[0], first), arch::add_offset(at[1], first)];
        let mut left =
            if whole == 0 || self.rank < whole { bytes as isize - first as isize } else { 0 };
        while left > 0 {
            let near = if step < gap { 0 } else { left.min(u32::MAX as isize) as u32 };
            f(at, Run { depth, gap, left: near });
            at = [arch::add_offset(at[0], step), arch::add_offset(at[1], step)];
            left -= step as isize;
        }
    }

    /// The group with its warps renumbered, so that the first is the one after those that have just
    /// moved `bytes` at `depth`. Several short copies then run side by side.
    #[inline(always)]
    pub(crate) fn after(self, depth: u32, bytes: usize) -> Self {
        let (whole, per_warp) = (self.size / WARP * WARP, WARP * depth * size_of::<Bits>() as u32);
        let warps = (bytes.min(u32::MAX as usize) as u32).div_ceil(per_warp);
        let used = (warps * WARP).min(whole);
        let rank = if self.rank < used { self.rank + whole - used } else { self.rank - used };
        Self { rank: if self.rank < whole { rank } else { self.rank }, ..self }
    }
}

/// The units that a thread has in flight at once. A warp takes `depth` rows of neighbouring units.
/// Their distances are constant, so one address register serves them all.
#[derive(Clone, Copy)]
struct Run {
    depth: u32,
    /// The distance from each unit to the next.
    gap: u32,
    /// The bytes from the first unit to the end of the range.
    left: u32,
}

impl Run {
    /// Calls `f` with the index and the offset of each unit.
    #[inline(always)]
    fn each(self, mut f: impl FnMut(usize, usize)) {
        unroll!(k in [0 1 2 3] {
            if k == 0 || (k as u32) < self.depth && k as u32 * self.gap < self.left {
                f(k, k * self.gap as usize);
            }
        });
    }

    /// # Safety
    /// `L` may read the run's `U`s from `at` on.
    #[inline(always)]
    unsafe fn load<U, L: Load>(self, at: usize) -> [Bits; DEEP as usize] {
        let mut units = [Bits::default(); DEEP as usize];
        // SAFETY: the offset is that of one of the run's units.
        self.each(|k, offset| units[k] = unsafe { L::load::<U>(at + offset) });
        units
    }

    /// # Safety
    /// `to` may write the run's `U`s from `at` on.
    #[inline(always)]
    unsafe fn store<U>(self, to: impl Target, at: usize, units: [Bits; DEEP as usize]) {
        // SAFETY: the offset is that of one of the run's units.
        self.each(|k, offset| unsafe { to.store::<U>(at + offset, units[k]) });
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::abi::Handle;
    use crate::{Pe, World};

    #[test]
    fn the_threads_of_a_group_copy_exactly_the_range() {
        let pe = Pe { handle: Handle(0), route: World, in_kernel: PhantomData };
        let src: Vec<u8> = (0..5000).map(|i| (i % 251 + 1) as u8).collect();
        for (scope, size) in [(Scope::Thread, 1), (Scope::Warp, 7), (Scope::Block, 70)] {
            for (to, from, bytes) in
                [(0, 0, 4096), (3, 3, 4999 - 3), (1, 5, 777), (2, 7, 100), (5, 5, 3)]
            {
                let mut dst = std::vec![0u8; 5000];
                let (dst_at, src_at) =
                    (dst.as_mut_ptr() as usize + to, src.as_ptr() as usize + from);
                for rank in 0..size {
                    let group = Group { pe, scope, rank, size };
                    // SAFETY: both ranges are within their vectors, and `dst` is not borrowed.
                    unsafe {
                        group.copy::<u8, Streamed>(One::<Global>::TARGET, dst_at, src_at, bytes)
                    };
                }
                assert_eq!(dst[to..to + bytes], src[from..from + bytes]);
                assert!(dst[..to].iter().chain(&dst[to + bytes..]).all(|&byte| byte == 0));
            }
        }
    }
}
