//! What the host runtime and the macros share with kernels. Not part of the public interface.

mod layout;
mod note;
mod page;
mod report;
mod request;

pub use layout::*;
pub use note::*;
pub use page::*;
pub use report::*;
pub use request::*;

pub use crate::arch::Update;
#[cfg(not(target_arch = "nvptx64"))]
pub use crate::arch::emulated;
pub use crate::block_memory::{site_id, static_shared};
pub use crate::element::{Code, Kind};
pub use crate::kernel::{Image, Launch, enter};
pub use crate::task::{Fold, Gather, Meeting, Rows, Spread, Task, Wait, WordUpdate, Work};
pub use crate::word::perform;
