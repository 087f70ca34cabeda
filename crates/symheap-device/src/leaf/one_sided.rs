//! Transfers, signals, atomics and ordering.

use bytemuck::Pod;

use super::{group, locate, this};
use crate::abi::{Fault, Handle, Update};
use crate::fault::{self, require};
use crate::sealed::Sealed;
use crate::{Element, Group, Number, Pe, Route, Signal, Slot, Span, Team, View, World, bf16, f16};

/// The world, for addresses as a C program has them.
#[derive(Clone, Copy)]
pub struct Program {
    /// With nothing to move, programs pass any address.
    is_empty: bool,
}

impl Program {
    pub const FULL: Self = Self { is_empty: false };
}

impl Sealed for Program {}
impl Route for Program {
    #[inline(always)]
    fn team(self, handle: Handle) -> Team {
        World.team(handle)
    }

    #[inline(always)]
    fn peer(self, handle: Handle, mut at: usize, pe: usize) -> usize {
        if !self.is_direct(handle, at, pe) {
            core::hint::cold_path();
            let (own, is_symmetric) = locate(handle, at);
            require(is_symmetric || self.is_empty, Fault::NotSymmetric, at, 0);
            require(handle.reaches(own, pe), Fault::NoSuchPe, pe, handle.pes() as usize);
            at = own;
        }
        handle.on(pe as u32, at)
    }

    #[inline(always)]
    fn is_direct(self, handle: Handle, at: usize, pe: usize) -> bool {
        World.is_direct(handle, at, pe)
    }
}

#[inline(always)]
fn thread(handle: Handle) -> Pe<Program> {
    this(handle).with(Program::FULL)
}

/// The group that moves `len` elements.
#[inline(always)]
fn movers(handle: Handle, scope: u32, len: usize) -> Group<Program> {
    this(handle).with(Program { is_empty: len == 0 }).group(super::scope(scope))
}

/// # Safety
/// It is used with a [`Program`] only. If the elements are symmetric, they are in one buffer.
#[inline(always)]
unsafe fn view<T: Element>(at: usize, len: usize) -> View<T> {
    // SAFETY: the caller's contract.
    unsafe { View::from_raw_parts(at as _, len) }
}

/// # Safety
/// As for [`view`].
#[inline(always)]
unsafe fn slot<T: Element>(at: usize) -> Slot<T> {
    // SAFETY: the caller's contract.
    unsafe { view::<T>(at, 1) }.at(0)
}

#[inline(always)]
fn signal(op: i32, value: u64) -> Signal {
    require(op == 9 || op == 10, Fault::NoSuchSignalOp, op as usize, 0);
    if op == 9 { Signal::Set(value) } else { Signal::Add(value) }
}

/// The elements that `count` of them span at `stride`.
#[inline(always)]
fn span(count: usize, stride: isize) -> usize {
    require(stride > 0, Fault::ZeroStride, 0, 0);
    count.saturating_mul(stride as usize)
}

leaves! {
    for<T: Number> in [1 u8, 2 u16, 4 u32, 8 u64]

    fn p(handle: Handle, dst: usize, value: u64, pe: i32) {
        // SAFETY: the contract of the C call.
        thread(handle).p(unsafe { slot(dst) }, T::from_word(value), pe as usize);
    }

    fn g(handle: Handle, src: usize, pe: i32) -> u64 {
        // C programs loop on this.
        fault::checkpoint(handle);
        // SAFETY: the contract of the C call.
        thread(handle).g::<T>(unsafe { slot(src) }, pe as usize).to_word()
    }

    fn put(handle: Handle, scope: u32, dst: usize, src: *mut (), len: usize, pe: i32) {
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (view::<T>(dst, len), Span::from_raw_parts(src.cast(), len)) };
        movers(handle, scope, len).put_nbi(dst, src, pe as usize);
    }

    fn get(handle: Handle, scope: u32, dst: *mut (), src: usize, len: usize, pe: i32) {
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (Span::from_raw_parts(dst.cast(), len), view::<T>(src, len)) };
        movers(handle, scope, len).get_nbi(dst, src, pe as usize);
    }

    fn put_signal(handle: Handle, scope: u32, dst: usize, src: *mut (), len: usize, word: usize, value: u64, op: i32, pe: i32) {
        // SAFETY: the contract of the C call.
        let (dst, src, word) = unsafe {
            (view::<T>(dst, len), Span::from_raw_parts(src.cast(), len), slot(word))
        };
        movers(handle, scope, len).put_signal_nbi(dst, src, word, signal(op, value), pe as usize);
    }
}

leaves! {
    for<T: Pod> in [1 u8, 2 u16, 4 u32, 8 u64, 16 [u64; 2]]

    fn iput(handle: Handle, scope: u32, dst: usize, src: *mut (), dst_stride: isize, src_stride: isize, count: usize, pe: i32) {
        // SAFETY: the contract of the C call. Nothing behind the last element is touched.
        let (dst, src) = unsafe {
            (view::<T>(dst, span(count, dst_stride)), Span::<T>::from_raw_parts(src.cast(), span(count, src_stride)))
        };
        movers(handle, scope, count).iput(dst, src, dst_stride as usize, src_stride as usize, count, pe as usize);
    }

    fn iget(handle: Handle, scope: u32, dst: *mut (), src: usize, dst_stride: isize, src_stride: isize, count: usize, pe: i32) {
        // SAFETY: as for `iput`.
        let (dst, src) = unsafe {
            (Span::<T>::from_raw_parts(dst.cast(), span(count, dst_stride)), view::<T>(src, span(count, src_stride)))
        };
        movers(handle, scope, count).iget(dst, src, dst_stride as usize, src_stride as usize, count, pe as usize);
    }
}

leaves! {
    for<T: Number> in ["u32" u32, "i32" i32, "u64" u64, "i64" i64, "f16" f16, "bf16" bf16, "f32" f32, "f64" f64]

    /// `op` is an [`Update`]. The result is the old value if `fetch` is not 0.
    fn atomic(handle: Handle, op: u32, fetch: u32, at: usize, value: u64, expected: u64, pe: i32) -> u64 {
        // SAFETY: the contract of the C call.
        let (op, word) = unsafe { (Update::from_code(op).unwrap_unchecked(), slot::<T>(at)) };
        if matches!(op, Update::Fetch | Update::Swap | Update::CompareSwap) {
            fault::checkpoint(handle);
        }
        let operands = [T::from_word(value), T::from_word(expected)];
        thread(handle).update(op, fetch != 0, word.at, operands, pe as usize).to_word()
    }
}

leaves! {
    fn signal_op(handle: Handle, word: usize, value: u64, op: i32, pe: i32) {
        // SAFETY: the contract of the C call.
        thread(handle).signal_op(unsafe { slot(word) }, signal(op, value), pe as usize);
    }

    fn fence(handle: Handle, scope: u32) {
        group(handle, scope).fence();
    }

    fn quiet(handle: Handle, scope: u32) {
        group(handle, scope).quiet();
    }
}
