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
//! Start at [`run`], [`Context`], [`Ctx`] and [`Team`] for the host, and at [`device`] for kernels. For the GPU,
//! kernels go in a module that `build.rs` gives to `symheap_build::kernels`.
//!
//! A call marked *collective* is made by every PE of the job, or of its team, in the same order.

// For `#[kernel]`, on the library's own kernel.
extern crate self as symheap;

mod api;
#[allow(missing_docs)]
mod bootstrap;
#[allow(missing_docs)]
mod channel;
mod environment;
mod error;
mod globals;
#[allow(missing_docs)]
mod gpu;
#[allow(missing_docs)]
mod heap;
mod job;
mod joining;
mod kernel;
mod members;
#[allow(missing_docs)]
mod memory;
#[allow(missing_docs)]
mod net;
#[allow(missing_docs)]
mod ops;
mod panic;
#[allow(missing_docs)]
mod pe;
mod process;
mod settings;
mod signals;
mod slot;
mod stage;
mod stdio;
#[allow(missing_docs)]
mod teams;
#[allow(missing_docs)]
mod trace;
#[allow(missing_docs)]
mod watch;

pub use api::*;
pub use bootstrap::id::UniqueId;
pub use bootstrap::tcp::Tcp;
pub use error::{Error, ErrorKind, Result};
pub use gpu::{Gpu, device_count};
use internal::{lock, say};
pub use kernel::{
    Arg, Args, Foreign, FunctionAttribute, Kernel, Launch, LaunchAttribute, Listing, Resources,
    listing,
};
pub use memory::Capabilities;
pub use num_complex::Complex;
pub use symheap_device as device;
pub use symheap_device::{Atomic, BitOp, Cmp, Op, Signal, bf16, f16};
pub use teams::Predefined;

/// What the `symheap` command, the C library and the tests need. Not part of the public interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::bootstrap::launchers::is_launched;
    pub use crate::bootstrap::local::Server;
    pub use crate::bootstrap::rendezvous::Rendezvous;
    pub use crate::bootstrap::{foreign, mpi};
    pub use crate::channel::Channel;
    pub use crate::error::Bytes;
    pub use crate::globals::Globals;
    pub use crate::gpu::cuda::code::portable_ptx;
    pub use crate::gpu::cuda::{Survey, choose_gpu, survey};
    pub use crate::gpu::{Choice, Queue, library_image, visible_gpus};
    pub use crate::heap::{Block, Heap, Request};
    pub use crate::job::{Failure, INTERRUPT, Job, State, copy_data};
    pub use crate::kernel::{find_tool, render};
    pub use crate::memory::{Fill, Location};
    pub use crate::net::Place;
    pub use crate::ops::{Collective, Folder, Lane, Pattern, Via, Word, host_copy};
    pub use crate::pe::Pe;
    pub use crate::settings::{Settings, VARIABLES};
    pub use crate::signals::BlockedSignals;
    pub use crate::stdio::{fill_closed_stdio, say, write_all};
    pub use crate::teams::TeamState;
    pub use crate::trace::{Event, Flow, Trace, Track};
    pub use crate::watch::{Caller, activities, caller, whereabouts};

    pub fn pe_of(context: &crate::Context) -> &Pe {
        &context.pe
    }

    pub fn state_of(team: &crate::Team) -> &TeamState {
        &team.state
    }

    /// Locks, even after a panic: that ends the job, and the clean-up must still get through.
    pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// The manual's Rust code, as documentation tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../docs/first-program.md")]
    mod first_program {}
    #[doc = include_str!("../../../docs/memory-model.md")]
    mod memory_model {}
    #[doc = include_str!("../../../docs/host.md")]
    mod host {}
    #[doc = include_str!("../../../docs/clusters.md")]
    mod clusters {}
}

mod sealed {
    pub trait Sealed {}
    /// Without these, another crate could make a `Sink` or a `Lasting` of any slice of its own type.
    pub trait Writable {}
    pub trait Mapped {}
}
