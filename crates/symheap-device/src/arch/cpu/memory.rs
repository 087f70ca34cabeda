//! Loads, stores, fences and atomics. Every access is atomic, so that a race is not undefined.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::emulated::{Put, current, deliver, holds_puts};
use crate::arch::{
    AmoOp, Bits, Const, Fence, Generic, Global, Load, Ordered, Relaxed, Store, Streamed, unit,
};
use crate::element::DataType;

/// Evaluates `$body` with `$word` as the atomic of `$bytes` bytes at `$at`.
macro_rules! with_word {
    ($bytes:expr, $at:expr, |$word:ident| $body:expr) => {
        with_word!($bytes, $at, $word, $body, 1 AtomicU8 2 AtomicU16 4 AtomicU32)
    };
    ($bytes:expr, $at:expr, $word:ident, $body:expr, $($size:literal $atomic:ident)*) => {
        match $bytes {
            $($size => { let $word = $atomic::from_ptr($at as *mut _); $body })*
            _ => { let $word = AtomicU64::from_ptr($at as *mut _); $body }
        }
    };
}

macro_rules! access {
    ($($way:ty => $load:expr $(, $store:expr)?;)*) => {$(
        impl Load for $way {
            #[inline]
            unsafe fn load<U>(at: usize) -> Bits {
                // SAFETY: the caller's contract.
                let word = |at| unsafe { with_word!(unit::<U>(), at, |word| word.load($load) as _) };
                Bits([word(at), if unit::<U>() == 16 { word(at + 8) } else { 0 }])
            }
        }

        $(impl Store for $way {
            #[inline]
            unsafe fn store<U>(at: usize, bits: Bits) {
                if $store == Release {
                    deliver();
                }
                for i in 0..unit::<U>().div_ceil(8) {
                    // SAFETY: the caller's contract.
                    unsafe { with_word!(unit::<U>(), at + 8 * i, |word| word.store(bits.0[i] as _, $store)) }
                }
            }
        })?
    )*};
}

access! {
    Generic => Ordering::Relaxed, Ordering::Relaxed;
    Global => Ordering::Relaxed, Ordering::Relaxed;
    Streamed => Ordering::Relaxed;
    Const => Ordering::Relaxed;
    Relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Ordered => Acquire, Release;
}

/// The stores of a put, which need not be seen before a release. If asked to, the emulator sees to
/// it that those to other PEs are not.
pub struct Posted<S>(PhantomData<S>);

impl<S: Store> Store for Posted<S> {
    #[inline]
    unsafe fn store<U>(at: usize, bits: Bits) {
        if !(holds_puts() && hold(Put::of::<U>(at, bits), at)) {
            // SAFETY: the caller's contract.
            unsafe { S::store::<U>(at, bits) }
        }
    }
}

#[inline(never)]
fn hold(put: Put, at: usize) -> bool {
    current(|thread| (!thread.place().handle.is_own(at)).then(|| thread.hold(put)).is_some())
}

#[inline]
pub fn fence(kind: Fence) {
    if !matches!(kind, Fence::Acquire) {
        deliver();
    }
    core::sync::atomic::fence(match kind {
        Fence::Acquire => Acquire,
        Fence::Release => Release,
        Fence::AcquireRelease => AcqRel,
        Fence::Sequential => SeqCst,
    });
}

#[inline]
pub fn after_used_loads() {
    core::sync::atomic::fence(Acquire);
}

/// Does `op` in one instruction, or returns `None` and leaves it to the caller's loop.
///
/// # Safety
/// As on the GPU.
#[inline(always)]
pub unsafe fn update(
    kind: DataType,
    op: AmoOp,
    _fetch: bool,
    at: usize,
    value: u64,
) -> Option<u64> {
    let bytes = kind.size();
    let is_float = matches!(kind, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64);
    // SAFETY: the caller's contract.
    Some(unsafe {
        with_word!(bytes, at, |word| match op {
            AmoOp::Swap => word.swap(value as _, AcqRel),
            AmoOp::Add if !is_float => word.fetch_add(value as _, AcqRel),
            AmoOp::And => word.fetch_and(value as _, AcqRel),
            AmoOp::Or => word.fetch_or(value as _, AcqRel),
            AmoOp::Xor => word.fetch_xor(value as _, AcqRel),
            _ => return None,
        } as _)
    })
}

/// The word at `at` if `wanted`, and otherwise 0.
///
/// # Safety
/// As on the GPU.
#[inline]
pub unsafe fn load_if(wanted: bool, at: usize) -> u32 {
    // SAFETY: the caller's contract.
    if wanted { unsafe { crate::arch::read::<Global, u32, u32>(at) } } else { 0 }
}

/// It reaches all, but saying so of the heaps only lets tests take both ways.
#[inline]
pub fn host_reaches(handle: crate::abi::Handle, at: usize) -> bool {
    handle.is_own(at)
}

/// If `wanted`, stores `value` at the address that `pointer` holds, and traps.
///
/// # Safety
/// As on the GPU.
#[inline]
pub unsafe fn store_and_trap_if(wanted: bool, pointer: usize, value: u32) {
    if wanted {
        // SAFETY: the caller's contract.
        unsafe {
            let at = Global::load::<usize>(pointer).0[0] as usize;
            Relaxed::store::<u32>(at, u64::from(value).into());
        }
        super::trap();
    }
}

/// # Safety
/// `at` is an aligned heap word of `T`'s size.
#[inline]
pub unsafe fn compare_swap<T>(at: usize, expected: u64, new: u64) -> u64 {
    // SAFETY: the caller's contract.
    unsafe {
        with_word!(size_of::<T>(), at, |word| {
            let (Ok(old) | Err(old)) =
                word.compare_exchange(expected as _, new as _, AcqRel, Acquire);
            old as _
        })
    }
}

/// # Safety
/// `at` is an aligned heap word of 8 bytes.
#[inline]
pub unsafe fn add_release(at: usize, value: u64) {
    deliver();
    // SAFETY: the caller's contract.
    unsafe { AtomicU64::from_ptr(at as *mut _) }.fetch_add(value, Release);
}

/// Operations on 4-byte words that only this PE's kernels use. The caller vouches for `at`.
pub mod own {
    use super::{Acquire, AtomicU32, AtomicU64, Ordering, Release, deliver};

    #[inline]
    pub unsafe fn swap(at: usize, value: u32) -> u32 {
        // SAFETY: the caller's contract.
        unsafe { AtomicU32::from_ptr(at as *mut _) }.swap(value, Ordering::Relaxed)
    }

    #[inline]
    pub unsafe fn lock(at: usize) -> bool {
        // SAFETY: the caller's contract.
        unsafe { AtomicU32::from_ptr(at as *mut _) }.swap(1, Acquire) == 0
    }

    #[inline]
    pub unsafe fn add_release(at: usize, value: u32) -> u32 {
        deliver();
        // SAFETY: the caller's contract.
        unsafe { AtomicU32::from_ptr(at as *mut _) }.fetch_add(value, Release)
    }

    #[inline]
    pub unsafe fn arrive(at: usize, count: u32) -> u32 {
        // SAFETY: the caller's contract.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        word.update(Ordering::AcqRel, Acquire, |old| (old + 1) % count)
    }

    /// The word has 8 bytes.
    #[inline]
    pub unsafe fn count(at: usize, value: u64) {
        // SAFETY: the caller's contract.
        unsafe { AtomicU64::from_ptr(at as *mut _) }.fetch_add(value, Ordering::Relaxed);
    }

    #[inline]
    pub unsafe fn load_acquire(at: usize) -> u32 {
        // SAFETY: the caller's contract.
        unsafe { AtomicU32::from_ptr(at as *mut _) }.load(Acquire)
    }
}
