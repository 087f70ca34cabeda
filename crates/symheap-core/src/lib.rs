//! The untyped runtime under symheap's Rust, C and Python interfaces.

// `#[kernel]` expands to paths under `symheap::device`, and the built-in kernel uses it.
extern crate self as symheap;

pub mod base;
pub mod bootstrap;
pub mod gpu;
pub mod hang;
pub mod heap;
pub mod init;
pub mod job;
pub mod ops;
pub mod pe;
mod service;
pub mod team;
pub mod transport;

pub use base::error::{Error, ErrorKind, Result};
pub use base::lock;
pub use base::stdio::say;
use symheap_device as device;
