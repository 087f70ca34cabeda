//! Atomic read-modify-write operations on heap words, or if `SHARED` on words of shared memory.
//! Values are passed as their bits.

use core::arch::asm;

use crate::arch::AmoOp;
use crate::element::DataType;

/// One operation on a word of type `$word`: `atom` if the old value is wanted, else `red`.
macro_rules! update {
    ($op:literal, $class:ident, $word:ty, $fetch:expr, $at:expr, $value:expr) => {{
        let mut old: $word = 0;
        if SHARED {
            asm!(
                concat!("atom.relaxed.cta.shared.", $op, " {}, [{}], {};"),
                out($class) old, in(reg64) $at, in($class) $value as $word,
            );
        } else if $fetch {
            asm!(
                concat!("atom.acquire.sys.global.", $op, " {}, [{}], {};"),
                out($class) old, in(reg64) $at, in($class) $value as $word,
            );
        } else {
            asm!(
                concat!("red.relaxed.sys.global.", $op, " [{}], {};"),
                in(reg64) $at, in($class) $value as $word,
            );
        }
        old as u64
    }};
}

macro_rules! swap {
    ($op:literal, $class:ident, $word:ty, $at:expr, $($value:expr),+) => {{
        let old: $word;
        if SHARED {
            asm!(
                concat!("atom.relaxed.cta.shared.", $op),
                out($class) old, in(reg64) $at, $(in($class) $value as $word),+
            );
        } else {
            asm!(
                concat!("atom.acquire.sys.global.", $op),
                out($class) old, in(reg64) $at, $(in($class) $value as $word),+
            );
        }
        old as u64
    }};
}

/// Does `op` in one instruction, and returns the old value if `fetch`. A fetching operation
/// acquires. If no instruction gives the exact result, it does nothing and returns `None`.
///
/// # Safety
/// `at` is an aligned word of type `dtype`.
#[inline(always)]
pub unsafe fn update<const SHARED: bool>(
    dtype: DataType,
    op: AmoOp,
    fetch: bool,
    at: usize,
    value: u64,
) -> Option<u64> {
    use {AmoOp::*, DataType::*};
    // In global memory, f32 adds flush subnormals. With an operand of 2^-100 or more, a subnormal old value
    // is lost in rounding anyway, and the sum is zero or normal.
    let flush_is_harmless = || (value as u32 >> 23) & 0xff >= 127 - 100;
    // SAFETY: `at` is an aligned word in that state space, and each instruction has the width of
    // `dtype`.
    Some(unsafe {
        match (op, dtype) {
            (Swap, U32 | I32 | F32) => swap!("exch.b32 {}, [{}], {};", reg32, u32, at, value),
            (Swap, U64 | I64 | F64) => swap!("exch.b64 {}, [{}], {};", reg64, u64, at, value),
            (Add, U32 | I32) => update!("add.u32", reg32, u32, fetch, at, value),
            (Add, U64 | I64) => update!("add.u64", reg64, u64, fetch, at, value),
            (Add, F16) => update!("add.noftz.f16", reg16, u16, fetch, at, value),
            (Add, Bf16) if !SHARED && is_sm_90() => add_bf16(fetch, at, value as u16).into(),
            (Add, F32) if SHARED || flush_is_harmless() => {
                update!("add.f32", reg32, u32, fetch, at, value)
            }
            (Add, F64) => update!("add.f64", reg64, u64, fetch, at, value),
            (And, U32 | I32) => update!("and.b32", reg32, u32, fetch, at, value),
            (And, U64 | I64) => update!("and.b64", reg64, u64, fetch, at, value),
            (Or, U32 | I32) => update!("or.b32", reg32, u32, fetch, at, value),
            (Or, U64 | I64) => update!("or.b64", reg64, u64, fetch, at, value),
            (Xor, U32 | I32) => update!("xor.b32", reg32, u32, fetch, at, value),
            (Xor, U64 | I64) => update!("xor.b64", reg64, u64, fetch, at, value),
            (Min, U32) => update!("min.u32", reg32, u32, fetch, at, value),
            (Min, I32) => update!("min.s32", reg32, u32, fetch, at, value),
            (Min, U64) => update!("min.u64", reg64, u64, fetch, at, value),
            (Min, I64) => update!("min.s64", reg64, u64, fetch, at, value),
            (Max, U32) => update!("max.u32", reg32, u32, fetch, at, value),
            (Max, I32) => update!("max.s32", reg32, u32, fetch, at, value),
            (Max, U64) => update!("max.u64", reg64, u64, fetch, at, value),
            (Max, I64) => update!("max.s64", reg64, u64, fetch, at, value),
            _ => return None,
        }
    })
}

#[inline(always)]
fn is_sm_90() -> bool {
    let yes: u32;
    // SAFETY: the instruction only sets its output register.
    unsafe {
        asm!("mov.u32 {0}, 0; // sm_90: mov.u32 {0}, 1;", out(reg32) yes, options(pure, nomem))
    };
    yes != 0
}

/// # Safety
/// `at` is an aligned `bf16` in a heap, and [`is_sm_90`] holds.
#[inline(always)]
unsafe fn add_bf16(fetch: bool, at: usize, value: u16) -> u16 {
    let mut old = 0;
    // SAFETY: `at` is an aligned `bf16` in global memory, and the GPU has the sm_90 instruction.
    unsafe {
        if fetch {
            asm!(
                "mov.b16 {0}, 0; // sm_90: atom.acquire.sys.global.add.noftz.bf16 {0}, [{1}], {2};",
                out(reg16) old, in(reg64) at, in(reg16) value,
            );
        } else {
            asm!(
                "// sm_90: red.relaxed.sys.global.add.noftz.bf16 [{}], {};",
                in(reg64) at, in(reg16) value,
            );
        }
    }
    old
}

/// Stores `new` if the word holds `expected`, and returns what it held. Acquires.
///
/// # Safety
/// `at` is an aligned word of `T`'s size, which is 2, 4 or 8.
#[inline(always)]
pub unsafe fn compare_swap<T, const SHARED: bool>(at: usize, expected: u64, new: u64) -> u64 {
    // SAFETY: `at` is an aligned word in that state space, and the instruction has the width of `T`.
    unsafe {
        match const { size_of::<T>() } {
            2 => swap!("cas.b16 {}, [{}], {}, {};", reg16, u16, at, expected, new),
            4 => swap!("cas.b32 {}, [{}], {}, {};", reg32, u32, at, expected, new),
            _ => swap!("cas.b64 {}, [{}], {}, {};", reg64, u64, at, expected, new),
        }
    }
}

/// Adds to a signal, releasing what came before.
///
/// # Safety
/// `at` is an aligned heap word of 8 bytes.
#[inline(always)]
pub unsafe fn add_release(at: usize, value: u64) {
    // SAFETY: `at` is an aligned 8-byte word in global memory.
    unsafe { asm!("red.release.sys.global.add.u64 [{}], {};", in(reg64) at, in(reg64) value) }
}

/// Atomics at GPU scope, on control block words that only this PE's kernels use.
pub mod own {
    use super::asm;

    /// Swaps, with no ordering.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline(always)]
    pub unsafe fn swap(at: usize, value: u32) -> u32 {
        let old;
        // SAFETY: `at` is an aligned 4-byte word in global memory.
        unsafe {
            asm!(
                "atom.relaxed.gpu.global.exch.b32 {}, [{}], {}; // own",
                out(reg32) old, in(reg64) at, in(reg32) value,
            );
        }
        old
    }

    /// Adds, releasing what came before.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline(always)]
    pub unsafe fn add_release(at: usize, value: u32) -> u32 {
        let old;
        // SAFETY: `at` is an aligned 4-byte word in global memory.
        unsafe {
            asm!(
                "atom.release.gpu.global.add.u32 {}, [{}], {}; // own",
                out(reg32) old, in(reg64) at, in(reg32) value,
            );
        }
        old
    }

    /// Adds, with no ordering, and returns the old value.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline(always)]
    pub unsafe fn fetch_add(at: usize, value: u32) -> u32 {
        let old;
        // SAFETY: `at` is an aligned 4-byte word in global memory.
        unsafe {
            asm!(
                "atom.relaxed.gpu.global.add.u32 {}, [{}], {}; // own",
                out(reg32) old, in(reg64) at, in(reg32) value,
            );
        }
        old
    }

    /// Adds, with no ordering, and without waiting for the word.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline(always)]
    pub unsafe fn add(at: usize, value: u32) {
        // SAFETY: `at` is an aligned 4-byte word in global memory.
        unsafe {
            asm!("red.relaxed.gpu.global.add.u32 [{}], {}; // own", in(reg64) at, in(reg32) value)
        }
    }

    /// Adds, with no ordering.
    ///
    /// # Safety
    /// `at` is an aligned 8-byte word of the control block.
    #[inline(always)]
    pub unsafe fn count(at: usize, value: u64) {
        // SAFETY: `at` is an aligned 8-byte word in global memory.
        unsafe {
            asm!("red.relaxed.gpu.global.add.u64 [{}], {}; // own", in(reg64) at, in(reg64) value)
        }
    }

    /// Loads and acquires.
    ///
    /// # Safety
    /// `at` is an aligned 4-byte word of the control block.
    #[inline(always)]
    pub unsafe fn load_acquire(at: usize) -> u32 {
        let value;
        // SAFETY: `at` is an aligned 4-byte word in global memory.
        unsafe {
            asm!("ld.acquire.gpu.global.u32 {}, [{}]; // own", out(reg32) value, in(reg64) at);
        }
        value
    }
}
