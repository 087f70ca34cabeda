//! The only place that knows the processor. Both back ends offer the same names.
//!
//! Memory is reached by address, never by reference, since a peer may write it at any time.
//! A racing access may tear between units, but is not undefined behaviour.

#[cfg_attr(target_arch = "nvptx64", path = "ptx/mod.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "cpu/mod.rs")]
mod backend;

pub use backend::*;

use core::mem::MaybeUninit;

use crate::Number;

/// Threads in a full warp.
pub const WARP: u32 = 32;

/// The widest access. A narrower one uses the low bytes, and the rest are zero.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Bits(pub [u64; 2]);

impl Bits {
    /// Element `i` of the `T`s that fill it.
    #[inline(always)]
    pub fn lane<T: Number>(self, i: usize) -> T {
        T::from_word(self.0[i * size_of::<T>() / 8] >> (i * size_of::<T>() % 8 * 8))
    }

    /// The unit whose element `i` is `lane(i)`.
    #[inline(always)]
    pub fn of<T: Number>(lane: impl Fn(usize) -> T) -> Self {
        Self::of_first(size_of::<Self>() / size_of::<T>(), lane)
    }

    /// The same for the first `lanes`, with zeros after them.
    #[inline(always)]
    pub fn of_first<T: Number>(lanes: usize, lane: impl Fn(usize) -> T) -> Self {
        let mut bits = Self::default();
        for i in 0..lanes {
            bits.0[i * size_of::<T>() / 8] |= lane(i).to_word() << (i * size_of::<T>() % 8 * 8);
        }
        bits
    }
}

impl From<u64> for Bits {
    #[inline(always)]
    fn from(word: u64) -> Self {
        Self([word, 0])
    }
}

/// Bytes in one access to a `U`: its alignment, up to the widest.
pub const fn unit<U>() -> usize {
    if align_of::<U>() < 16 { align_of::<U>() } else { 16 }
}

/// A way to read memory.
pub trait Load {
    /// Reads [`unit::<U>()`] bytes.
    ///
    /// # Safety
    /// They are mapped, aligned and in memory that this kind of access reaches.
    unsafe fn load<U>(at: usize) -> Bits;
}

/// A way to write memory.
pub trait Store {
    /// Writes [`unit::<U>()`] bytes.
    ///
    /// # Safety
    /// As for [`Load::load`], and no reference that is in use points at them.
    unsafe fn store<U>(at: usize, bits: Bits);
}

/// Plain access to any memory.
pub struct Generic;
/// Plain access to a heap.
pub struct Global;
/// Plain reads of a heap that will not be repeated, and so need no room in the first cache.
pub struct Streamed;
/// Reads of memory that no running kernel sees change, which the assembler may move or leave out.
#[cfg(all(feature = "_leaves", target_arch = "nvptx64"))]
pub struct Settled;
/// Reads of constant memory.
pub struct Const;
/// Access to a heap that all PEs see, past any cache of this processor, and that orders nothing.
/// Each 8 bytes are atomic.
pub struct Relaxed;
/// Like [`Relaxed`], but loads acquire and stores release, at system scope.
pub struct Ordered;

/// Fences, all at system scope.
#[derive(Clone, Copy)]
pub enum Fence {
    Acquire,
    Release,
    AcquireRelease,
    /// Also keeps earlier stores ahead of later loads.
    Sequential,
}

coded! {
    /// Atomic operations.
    AmoOp { Fetch, Set, CompareSwap, Swap, Add, And, Or, Xor, Min, Max, }
}

/// Reads a `T` in accesses of `U`'s unit.
///
/// # Safety
/// As for [`Load::load`] over all of the `T`, whose size the unit divides. Any bits are a `T`.
#[inline(always)]
pub unsafe fn read<L: Load, T, U>(at: usize) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let bytes = value.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's contract; the units cover the value exactly.
    unsafe {
        for i in 0..size_of::<T>() / unit::<U>() {
            let bits = L::load::<U>(at + i * unit::<U>());
            bytes
                .add(i * unit::<U>())
                .copy_from_nonoverlapping((&raw const bits).cast(), unit::<U>());
        }
        value.assume_init()
    }
}

/// Writes a `T` in accesses of `U`'s unit.
///
/// # Safety
/// As for [`Store::store`] over all of the `T`, whose size the unit divides. `T` has no padding.
#[inline(always)]
pub unsafe fn write<S: Store, T, U>(at: usize, value: T) {
    let bytes = (&raw const value).cast::<u8>();
    for i in 0..size_of::<T>() / unit::<U>() {
        let mut bits = Bits::default();
        // SAFETY: the caller's contract; the units cover the value exactly.
        unsafe {
            bytes.add(i * unit::<U>()).copy_to_nonoverlapping((&raw mut bits).cast(), unit::<U>());
            S::store::<U>(at + i * unit::<U>(), bits);
        }
    }
}
