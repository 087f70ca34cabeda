//! The host's calls, on addresses and bytes. The Rust and C interfaces are typed layers over them.
//!
//! A symmetric address is this PE's own, in one of its slots, and a PE number is the world's.

mod collective;
mod copy;
mod far;
mod fold;
mod lane;
mod register;
mod signature;
mod vector;
mod wait;
mod word;

pub use collective::{Collective, Pattern, Via, for_kernel};
pub use copy::{host_copy, host_zero};
pub use fold::Folder;
pub use lane::Lane;
pub use signature::{Signature, mix};
pub use word::Word;
