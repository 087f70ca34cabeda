//! The host's operations, on addresses and bytes. Rust, C and Python are typed layers over them.
//!
//! A *symmetric address* is the calling PE's own address of an object, in one of its segments. PE
//! numbers are those of the world team. Each kind of operation has one entry, which checks its
//! operands through the front end's [`Resolver`]:
//!
//! | operation | entry |
//! |---|---|
//! | put, get, put with a signal | [`Pe::rma`](crate::pe::Pe::rma) |
//! | atomic, signal, lock, wait | [`Pe::resolve_words`](crate::pe::Pe::resolve_words), then [`Pe::amo`](crate::pe::Pe::amo) or its like |
//! | collective on data | [`Pe::checked_collective`](crate::pe::Pe::checked_collective), [`Pe::checked_alltoallv`](crate::pe::Pe::checked_alltoallv) |
//! | send, receive | [`Pe::message`](crate::pe::Pe::message), then [`Pe::send_recv`](crate::pe::Pe::send_recv) |

mod amo;
mod borrow;
mod coll;
mod collective;
mod copy_path;
mod kernel_copies;
mod links;
pub mod memory;
mod peer_request;
mod remote;
mod resolve;
mod rma;
mod settle;
pub mod teams;
mod wait;

pub use amo::Word;
pub use coll::{Alltoallv, Collective, Counts, Message, Pattern, Via};
pub(crate) use coll::{StreamWorker, damaged, for_kernel};
pub use collective::Operands;
pub use copy_path::CopyPath;
use kernel_copies::KernelCopies;
pub use resolve::{Located, Resolver, check_members};
pub use rma::{Completion, Direction, Strides, Transfer};
