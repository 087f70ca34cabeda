//! The calls that a symheap kernel makes. Use them as `symheap::device`.
//!
//! The same source is compiled to PTX for GPUs and to native code for the emulator.
//!
//! - [`Pe`] is a kernel's first argument: queries, single elements, atomics, signals and waits.
//! - [`Group`] is the threads that make a call together: transfers, ordering and collectives.
//! - [`View`] and [`Slot`] address symmetric memory, [`Span`] any other.
//! - [`Ctx`] and [`SharedCtx`] number PEs as a team does.
//! - [`thread`], [`warp`], [`math`], [`shared!`], [`constant!`] and [`println!`] are what any kernel needs.
//!
//! A call that is used wrongly ends the job with the PE, the cause and the caller's line.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch, rustc_attrs, stdarch_nvptx))]
#![cfg_attr(target_arch = "nvptx64", allow(internal_features))]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

/// Repeats `$body` for each `$k`. An array that a loop indexes stays in registers only if the loop
/// is unrolled, which the optimizer does not guarantee.
macro_rules! unroll {
    ($k:ident in [$($n:literal)*] $body:block) => { $({ let $k: usize = $n; $body })* };
}

/// Declares an enum that passes between the host and kernels as a number, its code.
///
/// Variants may be given names. Messages and generated bindings use those, so renaming a variant
/// changes neither.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident = $text:literal,)* }) => {
        coded! { $(#[$doc])* $name { $($(#[$item_doc])* $item,)* } }

        impl $name {
            /// Its name in messages and in generated bindings.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$item => $text,)* }
            }
        }
    };
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name { $($(#[$item_doc])* $item,)* }

        impl $name {
            /// The variant whose number is `code`.
            #[doc(hidden)]
            #[inline(always)]
            pub fn from_code(code: u32) -> Option<Self> {
                let count = [$(Self::$item),*].len() as u32;
                // SAFETY: the enum is `repr(u32)`, and its variants are numbered from 0 to below
                // `count`. A table would cost a load on a GPU.
                (code < count).then(|| unsafe { core::mem::transmute::<u32, Self>(code) })
            }
        }
    };
}

#[doc(hidden)]
pub mod abi;
mod arch;
mod array;
mod atomic;
mod block_atomics;
mod block_memory;
mod collective;
mod copy;
mod element;
mod fault;
mod group;
#[cfg(all(feature = "_intrinsics", target_arch = "nvptx64"))]
mod intrinsics;
mod kernel;
pub mod math;
mod membership;
mod observe;
mod pe;
mod peer;
mod poll;
mod print;
mod proxy;
mod route;
mod stream;
mod task;
mod team;
pub mod thread;
mod transfer;
mod wait;
pub mod warp;
mod word;

pub use array::{Anywhere, Array, Memory, Sink, Slot, Source, Span, Symmetric, View};
pub use atomic::Signal;
pub use block_atomics::BlockAtomics;
pub use block_memory::{Constant, InShared, dynamic_shared};
pub use bytemuck::{Pod, Zeroable};
pub use element::{
    Atomic, AtomicInteger, AtomicNumber, BitOp, Element, Integer, Number, Op, Operator,
};
pub use group::{Group, Scope};
pub use half::{bf16, f16};
pub use kernel::{Instantiated, KernelCode, KernelFn, Param, Params};
pub use pe::Pe;
pub use route::{Ctx, Route, SharedCtx, World};
pub use symheap_macros::{Element, kernel, println};
pub use team::Team;
pub use thread::Dim3;
pub use wait::{Cmp, Condition};

mod sealed {
    pub trait Sealed {}
    /// Without this bound, another crate could make a shared slice of its own type a `Sink`.
    pub trait Writable {}
}
