//! OpenSHMEM for CPUs and GPUs.
//!
//! The processes or threads of a job (PEs) share symmetric heaps in host and GPU memory, and
//! read, write, signal and reduce across them from inside kernels. With no GPU the same program
//! runs on an emulator.
//!
//! ```
//! use symheap::Launch;
//! use symheap::device::{Op, Pe, View, kernel};
//!
//! #[kernel]
//! fn total(pe: Pe, data: View<u32>) {
//!     pe.block().reduce(pe.world(), data, data, Op::Sum);
//! }
//!
//! # // SAFETY: no other thread runs yet.
//! # unsafe { std::env::set_var("SYMHEAP_DEVICE", "cpu") };
//! let sums = symheap::run(4, |ctx| {
//!     let data = ctx.alloc_from(&[ctx.my_pe() as u32, 1])?;
//!     ctx.load(total)?.launch_collective(Launch::new(1, 64), (&data,))?;
//!     Ok(data.to_vec()?)
//! })?;
//! assert_eq!(sums, [[6, 4]; 4]);
//! # Ok::<(), symheap::Error>(())
//! ```
//!
//! For the host, start at [`run`], [`Context`], [`Ctx`] and [`Team`]. For kernels, start at
//! [`device`]. To run on a GPU, kernels go in a module that `build.rs` passes to
//! `symheap_build::kernels`.
//!
//! A call marked *collective* is made by every PE of the job, or of its team, in the same order.

mod api;
mod kernel;

pub use api::*;
pub use kernel::{Arg, Args, Kernel, Launch, LaunchAttribute};
pub use num_complex::Complex;
#[doc(inline)]
pub use symheap_core::{
    Error, ErrorKind, Result,
    base::{Predefined, Reach},
    bootstrap::{id::UniqueId, tcp::Tcp},
    gpu::listing::{Listing, listing},
    gpu::{FunctionAttribute, Gpu, Placement, Resources, device_count},
    job::links::LinkUsage,
    ops::memory::Capabilities,
};
pub use symheap_device as device;
pub use symheap_device::{Atomic, BitOp, Cmp, Op, Signal, bf16, f16};

/// The manual's Rust code, as documentation tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../docs/first-program.md")]
    mod first_program {}
    #[doc = include_str!("../../../docs/memory-model.md")]
    mod memory_model {}
    #[doc = include_str!("../../../docs/host.md")]
    mod host {}
    #[doc = include_str!("../../../docs/kernels.md")]
    mod kernels {}
    #[doc = include_str!("../../../docs/clusters.md")]
    mod clusters {}
}

mod sealed {
    pub trait Sealed {}
    /// Without these two, another crate could implement `Sink` or `Lasting` for a slice of its own
    /// type.
    pub trait Writable {}
    pub trait Mapped {}
}
