//! The back end for NVIDIA GPUs, from sm_80 on.
//!
//! The atomics of `core` lose their ordering and scope on this target, so every shared access is
//! inline PTX. A line of the form `a; // sm_90: b;` is valid as it stands, and the loader replaces
//! it by `b` on sm_90 and later. In a device intrinsic, a line `// ptx_9: b;` becomes `b` from
//! PTX 9.0 on.

mod atomic;
mod float;
mod float_methods;
mod memory;
mod runtime;
mod threads;

pub use atomic::*;
pub use float::*;
pub use memory::*;
pub use threads::*;
