//! The intrinsics of transfers, signals, atomics and ordering.

use bytemuck::Pod;

use super::{group, locate, this};
use crate::abi::{AmoOp, Fault, Handle};
use crate::copy::DEEP;
use crate::fault::require;
use crate::observe::{Traffic, check_allocated};
use crate::peer::Peer;
use crate::proxy::Form;
use crate::sealed::Sealed;
use crate::{
    Element, Group, Number, Pe, Route, Signal, Slot, Span, Team, View, World, arch, bf16, f16,
};

/// The world's route for addresses as a C or Python program has them, which may be global variables
/// or not symmetric at all.
#[derive(Clone, Copy)]
pub struct ForeignRoute<const N: usize> {
    /// Bytes in an element.
    size: usize,
    /// The elements that the call accesses on the peer. If there are none, any address will do.
    len: usize,
    /// The address and length of its local side, if it has one.
    local: [(usize, usize); N],
    /// The address of its signal, or 0.
    signal: usize,
}

impl<const N: usize> ForeignRoute<N> {
    #[inline(always)]
    pub fn new<T>(len: usize, local: [(usize, usize); N]) -> Self {
        Self { size: size_of::<T>(), len, local, signal: 0 }
    }

    #[inline(always)]
    fn group(self, handle: Handle, scope: u32) -> Group<Self> {
        this(handle).with(self).group(super::scope(scope))
    }
}

impl<const N: usize> Sealed for ForeignRoute<N> {}
impl<const N: usize> Route for ForeignRoute<N> {
    #[inline(always)]
    fn team(self, handle: Handle) -> Team {
        World.team(handle)
    }

    #[inline(always)]
    fn peer(self, handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Peer {
        if !handle.is_host(at) & handle.is_fast_peer(pe) {
            return Peer::in_segment(handle, at, pe as u32);
        }
        core::hint::cold_path();
        // `add_high` keeps these computations from being hoisted out of the cold branch.
        let (at, bytes_of) = (arch::add_high(at, 0), |len: usize| {
            if N == 0 { self.size } else { arch::add_high(len, 0).saturating_mul(self.size) }
        });
        let bytes = if self.signal != 0 && at == self.signal { 8 } else { bytes_of(self.len) };
        let (own, is_symmetric) = locate(handle, at);
        // NVSHMEM lets a PE reach any of its own global memory, so only a checked job refuses that.
        let is_own = (pe == handle.world()[0] as usize) & arch::host_reaches(handle, at);
        let is_allowed = is_symmetric | is_own & !handle.checks();
        require(is_allowed || bytes == 0, Fault::NotSymmetric, at, 0);
        check_allocated(handle, own, bytes);
        if let Some(&(local, len)) = self.local.first() {
            check_allocated(handle, local, bytes_of(len));
        }
        Peer::look_up(handle, own, pe, traffic)
    }

    #[inline(always)]
    fn mapped(self, handle: Handle, at: usize, pe: usize) -> Option<usize> {
        handle.is_fast_target(at, pe).then_some(handle.on(pe as u32, at))
    }

    #[inline(always)]
    fn direct(self, handle: Handle, at: usize, pe: usize) -> Option<usize> {
        World.direct(handle, at, pe)
    }

    #[inline(always)]
    fn is_in_host_space(self, handle: Handle, at: usize) -> bool {
        handle.is_host(at) && locate(handle, at).1
    }
}

/// The calling thread, for a call on a single `T`.
#[inline(always)]
fn thread<T>(handle: Handle) -> Pe<ForeignRoute<0>> {
    this(handle).with(ForeignRoute::new::<T>(1, []))
}

/// The route of a transfer between `local` and `on_peer` elements on a peer.
#[inline(always)]
fn moving<T: Pod>(on_peer: usize, local: Span<T>) -> ForeignRoute<1> {
    ForeignRoute::new::<T>(on_peer, [(local.at, local.len())])
}

/// The local side of a transfer, which may be a global variable.
///
/// # Safety
/// The program has `len` `T`s at `at`.
#[inline(always)]
unsafe fn local<T: Pod>(handle: Handle, at: usize, len: usize) -> Span<T> {
    // SAFETY: the program has `len` `T`s there, and `locate` returns an alias of the same memory.
    unsafe { Span::unchecked(locate(handle, at).0, len) }
}

/// The peer's side of a transfer, whose address the route checks later.
///
/// # Safety
/// The view is used only with a [`ForeignRoute`]. If the elements are symmetric, they are in one
/// buffer.
#[inline(always)]
unsafe fn view<T: Element>(at: usize, len: usize) -> View<T> {
    // SAFETY: the route translates the address, and checks that it is symmetric, before any access.
    unsafe { View::unchecked(at, len) }
}

/// A single element on a peer.
///
/// # Safety
/// The result is used only with a [`ForeignRoute`], and `at` is aligned for `T`.
#[inline(always)]
unsafe fn slot<T: Element>(at: usize) -> Slot<T> {
    // SAFETY: the element is aligned, and its route checks the address before any access.
    unsafe { view::<T>(at, 1) }.at(0)
}

#[inline(always)]
fn signal(op: i32, value: u64) -> Signal {
    let signal = Signal::from_code(op, value);
    require(signal.is_some(), Fault::NoSuchSignalOp, op as usize, 0);
    signal.unwrap_or(Signal::Add(value))
}

/// The length of the range that `count` elements span at `stride`.
#[inline(always)]
fn span(count: usize, stride: isize) -> usize {
    require(stride > 0, Fault::ZeroStride, 0, 0);
    count.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(stride as usize).saturating_add(1))
}

intrinsics! {
    for<T: Number> in [1 u8, 2 u16, 4 u32, 8 u64]

    fn p(handle: Handle, dst: usize, value: u64, pe: i32) {
        // SAFETY: the C call requires an aligned element at `dst`, and `thread` routes it.
        thread::<T>(handle).p(unsafe { slot(dst) }, T::from_word(value), pe as usize);
    }

    fn g(handle: Handle, src: usize, pe: i32) -> u64 {
        // SAFETY: the C call requires an aligned element at `src`, and `thread` routes it.
        thread::<T>(handle).g::<T>(unsafe { slot(src) }, pe as usize).to_word()
    }

    fn put(handle: Handle, scope: u32, blocks: u32, dst: usize, src: usize, len: usize, pe: i32) {
        // SAFETY: the C call requires `len` elements on both sides, and `moving` routes `dst`.
        let (dst, src) = unsafe { (view::<T>(dst, len), local(handle, src, len)) };
        moving(len, src).group(handle, scope).put_as(Form::new(true, blocks != 0), DEEP, dst, src, pe as usize);
    }

    fn get(handle: Handle, scope: u32, blocks: u32, dst: usize, src: usize, len: usize, pe: i32) {
        // SAFETY: the C call requires `len` elements on both sides, and `moving` routes `src`.
        let (dst, src) = unsafe { (local(handle, dst, len), view::<T>(src, len)) };
        moving(len, dst).group(handle, scope).get_as(blocks != 0, dst, src, pe as usize);
    }

    fn put_signal(handle: Handle, scope: u32, blocks: u32, dst: usize, src: usize, len: usize, word: usize, value: u64, op: i32, pe: i32) {
        // SAFETY: the C call requires `len` elements on both sides and an aligned signal, and
        // `moving` routes `dst` and `word`.
        let (dst, src, word) = unsafe { (view::<T>(dst, len), local(handle, src, len), slot(word)) };
        let movers = ForeignRoute { signal: word.at, ..moving(len, src) }.group(handle, scope);
        movers.put_signal_as(blocks != 0, dst, src, (word, signal(op, value)), pe as usize);
    }
}

intrinsics! {
    for<T: Pod> in [1 u8, 2 u16, 4 u32, 8 u64, 16 [u64; 2]]

    fn iput(handle: Handle, scope: u32, dst: usize, src: usize, dst_stride: isize, src_stride: isize, count: usize, pe: i32) {
        let (on_peer, on_self) = (span(count, dst_stride), span(count, src_stride));
        // SAFETY: the C call requires each side to span its strided elements, and `moving` routes
        // `dst`.
        let (dst, src) = unsafe { (view::<T>(dst, on_peer), local::<T>(handle, src, on_self)) };
        let movers = moving(on_peer, src).group(handle, scope);
        movers.iput(dst, src, dst_stride as usize, src_stride as usize, count, pe as usize);
    }

    fn iget(handle: Handle, scope: u32, dst: usize, src: usize, dst_stride: isize, src_stride: isize, count: usize, pe: i32) {
        let (on_self, on_peer) = (span(count, dst_stride), span(count, src_stride));
        // SAFETY: the C call requires each side to span its strided elements, and `moving` routes
        // `src`.
        let (dst, src) = unsafe { (local::<T>(handle, dst, on_self), view::<T>(src, on_peer)) };
        let movers = moving(on_peer, dst).group(handle, scope);
        movers.iget(dst, src, dst_stride as usize, src_stride as usize, count, pe as usize);
    }
}

intrinsics! {
    for<T: Number> in ["u32" u32, "i32" i32, "u64" u64, "i64" i64, "f16" f16, "bf16" bf16, "f32" f32, "f64" f64]

    /// `op` is an [`AmoOp`]. The result is the old value if `fetch` is not 0.
    fn atomic(handle: Handle, op: u32, fetch: u32, at: usize, value: u64, expected: u64, pe: i32) -> u64 {
        // SAFETY: the header passes a valid op, the C call requires an aligned word, and `thread`
        // routes it.
        let (op, word) = unsafe { (AmoOp::from_code(op).unwrap_unchecked(), slot::<T>(at)) };
        let operands = [T::from_word(value), T::from_word(expected)];
        thread::<T>(handle).update(op, fetch != 0, word.at, operands, pe as usize).to_word()
    }
}

intrinsics! {
    fn signal_op(handle: Handle, word: usize, value: u64, op: i32, pe: i32) {
        // SAFETY: the C call requires an aligned signal at `word`, and `thread` routes it.
        thread::<u64>(handle).signal_op(unsafe { slot(word) }, signal(op, value), pe as usize);
    }

    fn fence(handle: Handle, scope: u32) {
        group(handle, scope).fence();
    }

    fn quiet(handle: Handle, scope: u32) {
        group(handle, scope).quiet();
    }
}
