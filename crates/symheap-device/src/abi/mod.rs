//! What the host runtime and the macros share with kernels. Not part of the public interface.

mod kernel_wait;
mod layout;
mod page;
mod report;
mod request;

pub use kernel_wait::*;
pub use layout::*;
pub use page::*;
pub use report::*;
pub use request::*;

pub use crate::arch::AmoOp;
#[cfg(not(target_arch = "nvptx64"))]
pub use crate::arch::emulated;
pub use crate::block_memory::{site_id, static_shared};
pub use crate::collective::Call;
pub use crate::element::{Code, DataType, size_of_field};
pub use crate::kernel::{Generic, Image, Launch, enter};
pub use crate::print::{Line, PrintedHeader, PrintedKind};
pub use crate::stream::{
    Addresses, Bulk, Channels, Column, Counts, Ending, Hop, Lengths, Memory, Packets, Program,
    Ranks, Reduction, Schedule, SendRecv, Spread, Stage, table_bytes,
};
pub use crate::task::{Amo, Rows, SlotCall, Task, Wait, Work};
pub use crate::word::perform;
