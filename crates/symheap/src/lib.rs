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
//! Start at [`run`] and [`Context`] for the host, and at [`device`] for kernels. For the GPU,
//! kernels go in a module that `build.rs` gives to `symheap_build::kernels`.
//!
//! A call marked *collective* is made by every PE of the job, or of its team, in the same order.

mod bootstrap;
mod builder;
mod context;
mod error;
mod exchange;
mod gpu;
mod heap;
mod job;
mod kernel;
mod panic;
mod pe;
mod settings;
mod stream;
mod sym;
mod team;
mod transfer;

pub use builder::{Builder, Placement, ProgramResult, run};
pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use gpu::{Gpu, device_count};
pub use kernel::{
    Arg, Args, Foreign, FunctionAttribute, Kernel, Launch, LaunchAttribute, Listing, Resources,
    listing,
};
pub use stream::{Event, Stream};
pub use sym::{Device, Host, Slot, Space, Sym, View};
pub use symheap_device as device;
pub use symheap_device::Atomic;
pub use team::Team;
pub use transfer::Scope;

/// What the `symheap` command needs. Not part of the public interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::bootstrap::local::Server;
    pub use crate::gpu::cuda::{Survey, survey};
    pub use crate::job::{Failure, Job, State};
    pub use crate::kernel::find_tool;
    pub use crate::settings::{Settings, VARIABLES};
}

mod sealed {
    pub trait Sealed {}
}

/// Locks, even after a panic: that ends the job, and the clean-up must still get through.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
