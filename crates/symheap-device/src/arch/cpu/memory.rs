//! Loads, stores, fences and atomics. Every access is atomic, so that a race is not undefined.

use core::marker::PhantomData;
use core::panic::Location;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::emulated::{
    Access, Effect, FINDS_RACES, Instruction, Put, Scope, current, deliver, holds_puts, tell,
};
use super::operation::{Opcode, is_watched};
use crate::arch::{
    AmoOp, Bits, Const, Fence, Generic, Global, InBlock, Load, Ordered, Passing, Relaxed, Shared,
    Store, Streamed, unit,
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

/// Each way has the scope and the ordering of its PTX instruction.
macro_rules! access {
    ($($way:ty, $scope:ident, $form:ident => $load:expr $(, $store:expr)?;)*) => {$(
        impl Load for $way {
            #[inline]
            #[track_caller]
            unsafe fn load<U>(at: usize) -> Bits {
                // SAFETY: `load` requires a mapped and aligned unit.
                unsafe {
                    if is_watched() {
                        load_watched(Opcode::$form(Instruction::Load, Scope::$scope), at, unit::<U>())
                    } else {
                        load_unit(at, unit::<U>(), $load)
                    }
                }
            }
        }

        $(impl Store for $way {
            #[inline]
            #[track_caller]
            unsafe fn store<U>(at: usize, bits: Bits) {
                if $store == Release {
                    deliver();
                }
                // SAFETY: `store` requires a mapped, aligned and unborrowed unit.
                unsafe {
                    if is_watched() {
                        store_watched(Self::STORE, at, unit::<U>(), bits.0[0], bits.0[1])
                    } else {
                        store_unit(at, unit::<U>(), bits, $store)
                    }
                }
            }
        }

        impl StoreOpcode for $way {
            const STORE: Opcode = Opcode::$form(Instruction::Store, Scope::$scope);
        })?
    )*};
}

trait StoreOpcode {
    const STORE: Opcode;
}

access! {
    Generic, Weak, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Global, Weak, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Streamed, Weak, relaxed => Ordering::Relaxed;
    Passing, Weak, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Shared, Weak, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    InBlock, Cta, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Const, Weak, relaxed => Ordering::Relaxed;
    Relaxed, Sys, relaxed => Ordering::Relaxed, Ordering::Relaxed;
    Ordered, Sys, ordered => Acquire, Release;
}

/// # Safety
/// `at` is a mapped and aligned unit of `bytes`.
#[inline(always)]
unsafe fn load_unit(at: usize, bytes: usize, order: Ordering) -> Bits {
    // SAFETY: each word is inside the unit.
    let word = |at| unsafe { with_word!(bytes, at, |word| word.load(order) as _) };
    Bits([word(at), if bytes == 16 { word(at + 8) } else { 0 }])
}

/// # Safety
/// `at` is a mapped, aligned and unborrowed unit of `bytes`.
#[inline(always)]
pub(super) unsafe fn store_unit(at: usize, bytes: usize, bits: Bits, order: Ordering) {
    for i in 0..bytes.div_ceil(8) {
        // SAFETY: each word is inside the unit.
        unsafe { with_word!(bytes, at + 8 * i, |word| word.store(bits.0[i] as _, order)) }
    }
}

/// All ways and widths share this function and the next, which keeps kernels quick to compile.
///
/// # Safety
/// As for [`load_unit`].
#[cold]
#[inline(never)]
#[track_caller]
unsafe fn load_watched(opcode: Opcode, at: usize, bytes: usize) -> Bits {
    // SAFETY: the unit is mapped and aligned, as this function requires.
    opcode.run_watched(at, bytes, || unsafe { load_unit(at, bytes, Acquire) })
}

/// # Safety
/// As for [`store_unit`].
#[cold]
#[inline(never)]
#[track_caller]
unsafe fn store_watched(opcode: Opcode, at: usize, bytes: usize, low: u64, high: u64) {
    // SAFETY: the unit is mapped, aligned and unborrowed, as this function requires.
    opcode.run_watched(at, bytes, || unsafe { store_unit(at, bytes, Bits([low, high]), Release) })
}

/// The stores of a put, which need not be visible before a release. If asked to, the emulator
/// delays those to other PEs until then.
pub struct Posted<S>(PhantomData<S>);

impl<S: Store + StoreOpcode> Store for Posted<S> {
    #[inline]
    #[track_caller]
    unsafe fn store<U>(at: usize, bits: Bits) {
        if !(holds_puts() && hold(S::STORE, at, unit::<U>(), bits)) {
            // SAFETY: `at` is a mapped, aligned and unborrowed unit, as `store` requires.
            unsafe { S::store::<U>(at, bits) }
        }
    }
}

/// Delays a store if it goes to another PE, and says whether it did.
#[inline(never)]
#[track_caller]
fn hold(opcode: Opcode, at: usize, bytes: usize, bits: Bits) -> bool {
    let operation = opcode.on(at, bytes);
    current(|thread| {
        let is_to_peer = !thread.place().handle.is_own(at);
        if is_to_peer {
            thread.hold(Put::new(at, bytes, bits), operation);
            thread.observe(Access { effect: Effect::Store, at, bytes, is_flag: true });
        }
        is_to_peer
    })
}

#[inline]
#[track_caller]
pub fn fence(order: Fence) {
    let (acquires, releases) = (!matches!(order, Fence::Release), !matches!(order, Fence::Acquire));
    if releases {
        deliver();
    }
    core::sync::atomic::fence(match order {
        Fence::Acquire => Acquire,
        Fence::Release => Release,
        Fence::AcquireRelease => AcqRel,
        Fence::Sequential => SeqCst,
    });
    Opcode { instruction: Instruction::Fence, scope: Scope::Sys, acquires, releases }.run(
        0,
        0,
        || (),
    );
}

/// Acquires from the word at `at`, which the thread has just read.
///
/// # Safety
/// `at` is an aligned 8-byte word of a heap.
#[inline(always)]
#[track_caller]
pub unsafe fn acquire_from(at: usize) {
    // SAFETY: the word is aligned and mapped.
    unsafe { Ordered::load::<u64>(at) };
}

/// Orders later stores after earlier loads.
#[inline]
pub fn after_used_loads() {
    core::sync::atomic::fence(Acquire);
}

#[inline]
pub fn excuse_close_after_pull() {
    tell(&FINDS_RACES, |thread| thread.excuse_close_after_pull());
}

#[inline]
pub fn note_call(line: &'static Location<'static>) {
    tell(&FINDS_RACES, move |thread| thread.note_call(line));
}

/// Does `op` in one instruction, or returns `None` if the caller must use a compare-and-swap loop.
///
/// # Safety
/// `at` is an aligned word of type `dtype`.
#[inline(always)]
#[track_caller]
pub unsafe fn update<const SHARED: bool>(
    dtype: DataType,
    op: AmoOp,
    fetch: bool,
    at: usize,
    value: u64,
) -> Option<u64> {
    let bytes = dtype.size();
    let is_float = matches!(dtype, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64);
    let is_bitwise = matches!(op, AmoOp::Swap | AmoOp::And | AmoOp::Or | AmoOp::Xor);
    // SAFETY: `at` is an aligned word of `bytes`, and heap words are only accessed atomically.
    let update = move || unsafe {
        with_word!(bytes, at, |word| match op {
            AmoOp::Swap => word.swap(value as _, AcqRel),
            AmoOp::And => word.fetch_and(value as _, AcqRel),
            AmoOp::Or => word.fetch_or(value as _, AcqRel),
            AmoOp::Xor => word.fetch_xor(value as _, AcqRel),
            _ => word.fetch_add(value as _, AcqRel),
        } as _)
    };
    let opcode =
        if fetch { fetching(SHARED) } else { Opcode::relaxed(Instruction::Reduction, Scope::Sys) };
    if is_bitwise || op == AmoOp::Add && !is_float {
        Some(opcode.run(at, bytes, update))
    } else {
        None
    }
}

const fn fetching(is_shared: bool) -> Opcode {
    match is_shared {
        true => Opcode::relaxed(Instruction::Atomic, Scope::Cta),
        false => Opcode::ordered(Instruction::Atomic, Scope::Sys),
    }
}

/// The emulator has one state space.
#[inline(always)]
pub fn to_shared(at: usize) -> usize {
    at
}

/// The word at `at` if `wanted`, and otherwise 0.
///
/// # Safety
/// If `wanted`, `at` is an aligned word of the control block.
#[inline]
pub unsafe fn load_if(wanted: bool, at: usize) -> u32 {
    // SAFETY: the word is read only if it is wanted, and then it is in the control block.
    if wanted { unsafe { crate::arch::read::<Global, u32, u32>(at) } } else { 0 }
}

/// Whether the host can copy from and to `at`. The emulator's host reaches all memory, but saying
/// so only of the heaps lets tests cover both paths.
#[inline]
pub fn host_reaches(handle: crate::abi::Handle, at: usize) -> bool {
    handle.is_own(at)
}

/// If `wanted`, stores `value` at the address that `pointer` holds, and traps.
///
/// # Safety
/// `pointer` is in the control block, and holds the address of a word that kernels may write.
#[inline]
pub unsafe fn store_and_trap_if(wanted: bool, pointer: usize, value: u32) {
    if wanted {
        // SAFETY: `pointer` is in the control block, and the word that it points to is writable.
        unsafe {
            let at = Global::load::<usize>(pointer).0[0] as usize;
            Relaxed::store::<u32>(at, u64::from(value).into());
        }
        super::exit();
    }
}

/// Stores `new` if the word holds `expected`, and returns what it held.
///
/// # Safety
/// `at` is an aligned word of `T`'s size.
#[inline]
#[track_caller]
pub unsafe fn compare_swap<T, const SHARED: bool>(at: usize, expected: u64, new: u64) -> u64 {
    // SAFETY: `at` is an aligned word of `T`'s size, and heap words are only accessed atomically.
    fetching(SHARED).run(at, size_of::<T>(), move || unsafe {
        with_word!(size_of::<T>(), at, |word| {
            let (Ok(old) | Err(old)) =
                word.compare_exchange(expected as _, new as _, AcqRel, Acquire);
            old as _
        })
    })
}

/// Adds to a signal, releasing what came before.
///
/// # Safety
/// `at` is an aligned heap word of 8 bytes.
#[inline]
#[track_caller]
pub unsafe fn add_release(at: usize, value: u64) {
    deliver();
    // SAFETY: `at` is an aligned 8-byte word, and heap words are only accessed atomically.
    let add = move || unsafe { AtomicU64::from_ptr(at as *mut _) }.fetch_add(value, Release);
    Opcode::ordered(Instruction::Reduction, Scope::Sys).run(at, 8, add);
}

/// Atomics on control block words that only this PE's kernels use.
pub mod own {
    use super::Instruction::{Atomic, Load, Reduction};
    use super::Scope::Gpu;
    use super::{Acquire, AtomicU32, AtomicU64, Opcode, Ordering, Release, deliver};

    /// Swaps, with no ordering.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline]
    #[track_caller]
    pub unsafe fn swap(at: usize, value: u32) -> u32 {
        // SAFETY: `at` is an aligned 4-byte word that is only accessed atomically.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        Opcode::relaxed(Atomic, Gpu).run(at, 4, move || word.swap(value, Ordering::Relaxed))
    }

    /// Adds, releasing what came before.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline]
    #[track_caller]
    pub unsafe fn add_release(at: usize, value: u32) -> u32 {
        deliver();
        // SAFETY: `at` is an aligned 4-byte word that is only accessed atomically.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        let opcode = Opcode { releases: true, ..Opcode::relaxed(Atomic, Gpu) };
        opcode.run(at, 4, move || word.fetch_add(value, Release))
    }

    /// Adds, with no ordering, and returns the old value.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline]
    #[track_caller]
    pub unsafe fn fetch_add(at: usize, value: u32) -> u32 {
        // SAFETY: `at` is an aligned 4-byte word that is only accessed atomically.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        Opcode::relaxed(Atomic, Gpu).run(at, 4, move || word.fetch_add(value, Ordering::Relaxed))
    }

    /// Adds, with no ordering, and without waiting for the word.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline]
    #[track_caller]
    pub unsafe fn add(at: usize, value: u32) {
        // SAFETY: `at` is an aligned 4-byte word that is only accessed atomically.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        Opcode::relaxed(Reduction, Gpu)
            .run(at, 4, move || word.fetch_add(value, Ordering::Relaxed));
    }

    /// Adds, with no ordering.
    ///
    /// # Safety
    /// `at` is an aligned 8-byte word of the control block.
    #[inline]
    pub unsafe fn count(at: usize, value: u64) {
        // SAFETY: `at` is an aligned 8-byte word that is only accessed atomically.
        unsafe { AtomicU64::from_ptr(at as *mut _) }.fetch_add(value, Ordering::Relaxed);
    }

    /// Loads and acquires.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline]
    #[track_caller]
    pub unsafe fn load_acquire(at: usize) -> u32 {
        // SAFETY: `at` is an aligned 4-byte word that is only accessed atomically.
        let word = unsafe { AtomicU32::from_ptr(at as *mut _) };
        Opcode::ordered(Load, Gpu).run(at, 4, move || word.load(Acquire))
    }
}
