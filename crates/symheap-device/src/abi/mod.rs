//! What the host runtime and the macros share with kernels. Not part of the public interface.

mod layout;
mod report;

pub use layout::*;
pub use report::*;

#[cfg(not(target_arch = "nvptx64"))]
pub use crate::arch::emulated;
pub use crate::block_memory::{site_id, static_shared};
pub use crate::kernel::{Image, Launch, enter};
