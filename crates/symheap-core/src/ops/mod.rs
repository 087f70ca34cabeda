//! The host's calls, on addresses and bytes. The Rust and C interfaces are typed layers over them.
//!
//! A symmetric address is this PE's own, in one of its slots, and a PE number is the world's.

mod amo;
mod borrow;
mod coll;
mod copy_path;
pub mod memory;
mod remote;
mod settle;
pub mod teams;
mod wait;

pub use amo::Word;
pub(crate) use coll::for_kernel;
pub use coll::{Collective, Pattern, Via};
pub use copy_path::CopyPath;
