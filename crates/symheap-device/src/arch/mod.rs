//! The only processor-specific code. The PTX and CPU back ends export the same names.
//!
//! Memory is accessed by address, never by reference, since a peer may write it at any time. A
//! racing access may tear between units, but is not undefined behaviour.

#[cfg_attr(target_arch = "nvptx64", path = "ptx/mod.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "cpu/mod.rs")]
mod backend;

pub use backend::*;

use core::mem::MaybeUninit;

use crate::Number;

/// Threads in a full warp.
pub const WARP: u32 = 32;

/// The data of the widest access, 16 bytes. A narrower access uses the low bytes, and the rest are
/// zero.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Bits(pub [u64; 2]);

impl Bits {
    /// Element `i`, when the bits are viewed as an array of `T`.
    #[inline(always)]
    pub fn lane<T: Number>(self, i: usize) -> T {
        T::from_word(self.0[i * size_of::<T>() / 8] >> (i * size_of::<T>() % 8 * 8))
    }

    /// Builds the bits whose element `i` is `lane(i)`.
    #[inline(always)]
    pub fn of<T: Number>(lane: impl Fn(usize) -> T) -> Self {
        Self::of_first(size_of::<Self>() / size_of::<T>(), lane)
    }

    /// Builds the bits from their first `lanes` elements, and zeros the rest.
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

/// The bytes in one access to a `U`: its alignment, up to 16.
pub const fn unit<U>() -> usize {
    if align_of::<U>() < 16 { align_of::<U>() } else { 16 }
}

/// A way to read memory.
pub trait Load {
    /// Reads [`unit::<U>()`] bytes.
    ///
    /// # Safety
    /// The bytes at `at` are mapped, aligned and in memory that this kind of access reaches.
    unsafe fn load<U>(at: usize) -> Bits;
}

/// A way to write memory.
pub trait Store {
    /// Writes [`unit::<U>()`] bytes.
    ///
    /// # Safety
    /// The bytes at `at` are mapped, aligned and in memory that this kind of access reaches. No
    /// live reference points at them.
    unsafe fn store<U>(at: usize, bits: Bits);
}

/// Plain access to any memory.
pub struct Generic;
/// Plain access to a heap.
pub struct Global;
/// Plain reads of a heap that are not repeated, and so bypass the L1 cache.
pub struct Streamed;
/// Reads of memory that does not change while a kernel runs, which the assembler may move or omit.
#[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
pub struct Settled;
/// Plain access to data that is not needed again soon, and so leaves the caches first.
pub struct Passing;
/// Plain access to a block's shared memory, from the address that [`shared_start`] gives.
pub struct Shared;
/// Relaxed access to shared memory at block scope, at an address that [`to_shared`] gives.
pub struct InBlock;
/// Reads of constant memory.
pub struct Const;
/// Relaxed access to a heap at system scope: it bypasses this processor's caches, and orders
/// nothing. Each 8 bytes are atomic.
pub struct Relaxed;
/// Like [`Relaxed`], but loads acquire and stores release, at system scope.
pub struct Ordered;

/// Fences, all at system scope.
#[derive(Clone, Copy)]
pub enum Fence {
    Acquire,
    Release,
    AcquireRelease,
    /// Also orders earlier stores before later loads.
    Sequential,
}

coded! {
    /// The operation of an atomic.
    AmoOp {
        /// Reads the word.
        Fetch = "fetch",
        /// Writes the word.
        Set = "set",
        /// Writes the word if it holds the expected value.
        CompareSwap = "compare_swap",
        /// Writes the word, and returns what it held.
        Swap = "swap",
        /// Adds to the word.
        Add = "add",
        /// Bitwise and.
        And = "and",
        /// Bitwise or.
        Or = "or",
        /// Bitwise exclusive or.
        Xor = "xor",
        /// Keeps the lesser value.
        Min = "min",
        /// Keeps the greater value.
        Max = "max",
    }
}

/// Reads a `T` in accesses of `U`'s unit.
///
/// # Safety
/// [`Load::load`] may read every unit of the `T` at `at`. The unit divides the size of `T`, and any
/// bit pattern is a valid `T`.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub unsafe fn read<L: Load, T, U>(at: usize) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let bytes = value.as_mut_ptr().cast::<u8>();
    // SAFETY: every unit at `at` is readable, the units cover `value` exactly, and any bits are a
    // `T`.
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
/// [`Store::store`] may write every unit of the `T` at `at`. The unit divides the size of `T`,
/// which has no padding.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub unsafe fn write<S: Store, T, U>(at: usize, value: T) {
    let bytes = (&raw const value).cast::<u8>();
    for i in 0..size_of::<T>() / unit::<U>() {
        let mut bits = Bits::default();
        // SAFETY: every unit at `at` is writable, and the units cover `value`, which has no
        // padding.
        unsafe {
            bytes.add(i * unit::<U>()).copy_to_nonoverlapping((&raw mut bits).cast(), unit::<U>());
            S::store::<U>(at + i * unit::<U>(), bits);
        }
    }
}
