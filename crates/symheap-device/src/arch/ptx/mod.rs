//! NVIDIA GPUs, from sm_80 on.
//!
//! `core`'s atomics lose their ordering and scope on this target, so every shared access is
//! written out. A line of the form `a; // sm_90: b;` is valid as it stands, and the loader
//! takes `b` on GPUs that have it.

mod atomic;
mod float;
mod memory;
mod runtime;
mod threads;

pub use atomic::*;
pub use float::*;
pub use memory::*;
pub use threads::*;
