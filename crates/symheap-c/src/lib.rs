//! The core of libsymheap. Each function of the C interface is a generated one-liner that calls one
//! of the `symheap_` functions here, with a `Site` that gives its name and type.
//!
//! The contract of them all is that of the OpenSHMEM call: local pointers are valid for what it reads
//! and writes. Symmetric addresses, PE numbers and handles are checked.

#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

mod abi;
mod collective;
mod context;
mod direct;
mod embed;
mod exit;
mod foreign;
mod globals;
mod hold;
mod memory;
mod nvshmem;
mod origin;
mod refusal;
mod runtime;
mod setup;
mod site;
mod space;
mod stream;
mod team;
mod transfer;
mod wait;
mod word;

use symheap_core::{Error, ErrorKind, lock, say};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
