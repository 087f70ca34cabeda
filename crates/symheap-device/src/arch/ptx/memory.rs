//! Loads, stores, fences, and the addresses of shared and constant memory.

use core::arch::asm;

use crate::abi::Handle;
use crate::arch::{
    Bits, Const, Fence, Generic, Global, InBlock, Load, Ordered, Passing, Relaxed, Shared, Store,
    Streamed, unit,
};

macro_rules! load {
    ($($way:ty => $op:literal,)*) => {$(
        impl Load for $way {
            #[inline(always)]
            unsafe fn load<U>(at: usize) -> Bits {
                let low: u64;
                let mut high = 0;
                // SAFETY: `load` requires a mapped and aligned unit in this state space. A narrow
                // load zero-extends, so all of `low` is set.
                unsafe {
                    match const { unit::<U>() } {
                        1 => asm!(concat!($op, ".u8 {}, [{}];"), out(reg64) low, in(reg64) at),
                        2 => asm!(concat!($op, ".u16 {}, [{}];"), out(reg64) low, in(reg64) at),
                        4 => asm!(concat!($op, ".u32 {}, [{}];"), out(reg64) low, in(reg64) at),
                        8 => asm!(concat!($op, ".u64 {}, [{}];"), out(reg64) low, in(reg64) at),
                        _ => asm!(
                            concat!($op, ".v2.u64 {{{}, {}}}, [{}];"),
                            out(reg64) low, out(reg64) high, in(reg64) at,
                        ),
                    }
                }
                Bits([low, high])
            }
        }
    )*};
}

macro_rules! store {
    ($($way:ty => $op:literal,)*) => {$(
        impl Store for $way {
            #[inline(always)]
            unsafe fn store<U>(at: usize, Bits([low, high]): Bits) {
                let narrow = low as u32;
                // SAFETY: `store` requires a mapped, aligned and unborrowed unit in this state
                // space.
                unsafe {
                    match const { unit::<U>() } {
                        1 => asm!(concat!($op, ".u8 [{}], {};"), in(reg64) at, in(reg32) narrow),
                        2 => asm!(concat!($op, ".u16 [{}], {};"), in(reg64) at, in(reg32) narrow),
                        4 => asm!(concat!($op, ".u32 [{}], {};"), in(reg64) at, in(reg32) narrow),
                        8 => asm!(concat!($op, ".u64 [{}], {};"), in(reg64) at, in(reg64) low),
                        _ => asm!(
                            concat!($op, ".v2.u64 [{}], {{{}, {}}};"),
                            in(reg64) at, in(reg64) low, in(reg64) high,
                        ),
                    }
                }
            }
        }
    )*};
}

load! {
    Generic => "ld",
    Global => "ld.global",
    Streamed => "ld.global.cg",
    Passing => "ld.global.cs",
    Shared => "ld.shared",
    InBlock => "ld.relaxed.cta.shared",
    Const => "ld.const",
    Relaxed => "ld.relaxed.sys.global",
    Ordered => "ld.acquire.sys.global",
}

#[cfg(feature = "_intrinsics")]
load! {
    crate::arch::Settled => "ld.global.nc",
}

store! {
    Generic => "st",
    Global => "st.global",
    Passing => "st.global.cs",
    Shared => "st.shared",
    InBlock => "st.relaxed.cta.shared",
    Relaxed => "st.relaxed.sys.global",
    Ordered => "st.release.sys.global",
}

/// The stores of a put, which need not be visible before a release. On a GPU they are ordinary
/// stores.
pub type Posted<S> = S;

#[inline(always)]
pub fn fence(order: Fence) {
    // SAFETY: a fence has no operands, and accesses no memory.
    unsafe {
        match order {
            Fence::Acquire => asm!("fence.acq_rel.sys; // sm_90: fence.acquire.sys;"),
            Fence::Release => asm!("fence.acq_rel.sys; // sm_90: fence.release.sys;"),
            Fence::AcquireRelease => asm!("fence.acq_rel.sys;"),
            Fence::Sequential => asm!("fence.sc.sys;"),
        }
    }
}

/// Acquires from the word at `at`, which the thread has just read. Loading it again costs less than
/// a fence before sm_90.
///
/// # Safety
/// `at` is an aligned 8-byte word in global memory.
#[inline(always)]
pub unsafe fn acquire_from(at: usize) {
    // SAFETY: the word is aligned and in global memory.
    unsafe {
        asm!(
            "ld.acquire.sys.global.u64 {}, [{}]; // sm_90: fence.acquire.sys;",
            out(reg64) _, in(reg64) at,
        );
    }
}

/// Tells the emulator's race detector that the next flag closes a collective whose members have only
/// read from each other. It has no fence, since they have used what they read. That is the library's one
/// race by PTX's definition.
#[inline(always)]
pub fn excuse_close_after_pull() {}

/// Tells the emulator's race detector the line of the kernel's current call.
#[inline(always)]
pub fn note_call(_line: crate::fault::Site) {}

/// Orders later stores after the loads whose values have been used. This needs no instruction,
/// since a GPU issues a thread's instructions in order and does not speculate on values.
#[inline(always)]
pub fn after_used_loads() {}

/// The word at `at` if `wanted`, and otherwise 0. There is no branch.
///
/// # Safety
/// If `wanted`, `at` is a word of the control block that no running kernel changes.
#[inline(always)]
pub unsafe fn load_if(wanted: bool, at: usize) -> u32 {
    let word;
    // SAFETY: the load is predicated on `wanted`, and then reads a mapped word that does not
    // change.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; mov.b32 {0}, 0; @p ld.global.nc.u32 {0}, [{2}]; }}",
            out(reg32) word, in(reg32) u32::from(wanted), in(reg64) at, options(pure, nomem),
        );
    }
    word
}

/// Whether the host can copy from and to the address `at`. It cannot in shared or local memory.
#[inline(always)]
pub fn host_reaches(_: Handle, at: usize) -> bool {
    let is_global: u32;
    // SAFETY: the instruction classifies the address without accessing it.
    unsafe {
        asm!(
            "{{ .reg .pred p; isspacep.global p, {1}; selp.u32 {0}, 1, 0, p; }}",
            out(reg32) is_global, in(reg64) at, options(nomem),
        );
    }
    is_global != 0
}

/// If `wanted`, stores `value` at the address that `pointer` holds, and traps as
/// [`trap_if`](super::trap_if) does. There is no branch.
///
/// # Safety
/// `pointer` is in the control block, and holds the address of a word that kernels may write.
#[inline(always)]
pub unsafe fn store_and_trap_if(wanted: bool, pointer: usize, value: u32) {
    // SAFETY: `pointer` is in the control block, and the word that it points to is writable.
    unsafe {
        asm!(
            "{{ .reg .pred p; .reg .b64 a; setp.ne.u32 p, {}, 0; @p ld.global.u64 a, [{}];",
            "@p st.relaxed.sys.global.u32 [a], {};",
            "@p fence.sc.sys; @p ld.volatile.global.u64 a, [a+1]; @p fence.sc.sys; }}",
            in(reg32) u32::from(wanted), in(reg64) pointer, in(reg32) value,
        );
    }
}

// `symheap-build` declares each `symheap_{shared,const}_ID_BYTES` that a kernel names.

/// The address of the block's shared array `ID`, which has `N` elements of `T`.
#[inline(always)]
pub fn static_shared<T, const N: usize, const ID: u64>() -> usize {
    let at;
    // SAFETY: the instruction takes a variable's address, and accesses no memory.
    unsafe {
        asm!(
            "cvta.shared.u64 {}, symheap_shared_{}_{};",
            out(reg64) at, const ID, const N * size_of::<T>(), options(pure, nomem),
        );
    }
    at
}

/// Converts a generic address in shared memory to one in that state space.
#[inline(always)]
pub fn to_shared(at: usize) -> usize {
    let shared;
    // SAFETY: the instruction converts an address, and accesses no memory.
    unsafe {
        asm!("cvta.to.shared.u64 {}, {};", out(reg64) shared, in(reg64) at, options(pure, nomem))
    };
    shared
}

/// The address and size of the block's dynamic shared memory.
#[inline(always)]
pub fn dynamic_shared() -> (usize, usize) {
    let (at, bytes): (usize, u32);
    // SAFETY: the instructions take an address and read a special register, and access no memory.
    unsafe {
        asm!(
            "cvta.shared.u64 {}, symheap_dynamic_shared;",
            "mov.u32 {}, %dynamic_smem_size;",
            out(reg64) at, out(reg32) bytes, options(pure, nomem),
        );
    }
    (at, bytes as usize)
}

/// The address of the block's dynamic shared memory for [`Shared`], which is a constant.
#[inline(always)]
pub fn shared_start() -> usize {
    let at;
    // SAFETY: the instruction takes a variable's address, and accesses no memory.
    unsafe { asm!("mov.u64 {}, symheap_dynamic_shared;", out(reg64) at, options(pure, nomem)) };
    at
}

/// The address in the parameter space of the kernel's first argument after the `Pe`.
#[inline(always)]
pub fn argument_address<T>(_: &T) -> usize {
    let launch: usize;
    // SAFETY: the instruction takes the address of the parameter, whose name `symheap-build` fills in.
    unsafe { asm!("mov.u64 {}, symheap_parameter;", out(reg64) launch, options(pure, nomem)) };
    launch + size_of::<Handle>()
}

/// Reads a `T` of the parameter space. Like [`opaque`](super::opaque), this is never hoisted.
///
/// # Safety
/// There is a `T` at `at`.
#[inline(always)]
pub unsafe fn read_argument<T>(at: usize) -> T {
    struct Parameter;
    impl Load for Parameter {
        #[inline(always)]
        unsafe fn load<U>(at: usize) -> Bits {
            let word;
            // SAFETY: `load` requires an aligned unit, and a kernel's parameters never change.
            unsafe {
                match const { unit::<U>() } {
                    1 => {
                        asm!("ld.param.u8 {}, [{}];", out(reg64) word, in(reg64) at, options(pure, nomem))
                    }
                    4 => {
                        asm!("ld.param.u32 {}, [{}];", out(reg64) word, in(reg64) at, options(pure, nomem))
                    }
                    _ => {
                        asm!("ld.param.u64 {}, [{}];", out(reg64) word, in(reg64) at, options(pure, nomem))
                    }
                }
            }
            Bits([word, 0])
        }
    }
    const { assert!(matches!(unit::<T>(), 1 | 4 | 8)) };
    let pinned;
    // SAFETY: the instruction only copies a register, and the units at `at` make up a `T`.
    unsafe {
        asm!("mov.u64 {}, {};", out(reg64) pinned, in(reg64) at, options(nomem));
        crate::arch::read::<Parameter, T, T>(pinned)
    }
}

/// The address of the constant array `ID`, which has `N` elements of `T`. Read it through
/// [`Const`].
#[inline(always)]
pub fn constant<T, const N: usize, const ID: u64>() -> usize {
    let at;
    // SAFETY: the instruction takes a variable's address, and accesses no memory.
    unsafe {
        asm!(
            "mov.u64 {}, symheap_const_{}_{};",
            out(reg64) at, const ID, const N * size_of::<T>(), options(pure, nomem),
        );
    }
    at
}

/// The handle of the PE that loaded this module, for code that was not passed one.
#[inline(always)]
pub fn module_handle() -> Handle {
    let word;
    // SAFETY: `symheap-build` declares the variable, and the loader sets it before any launch.
    #[cfg(not(feature = "_intrinsics"))]
    unsafe {
        asm!("ld.const.u64 {}, [symheap_pe];", out(reg64) word, options(pure, nomem));
    }
    // SAFETY: the page is mapped, and begins with the handle, before any launch.
    #[cfg(feature = "_intrinsics")]
    unsafe {
        asm!("ld.global.nc.u64 {}, [{}];", out(reg64) word, in(reg64) crate::abi::PAGE, options(pure, nomem));
    }
    Handle(word)
}

/// The module's handle, for code that the host runs too. On a GPU there always is one.
#[inline(always)]
pub fn handle_if_in_kernel() -> Option<Handle> {
    Some(module_handle())
}

/// Whether this code is the library's built-in kernel.
#[inline(always)]
pub fn is_builtin() -> bool {
    cfg!(feature = "_builtin")
}
