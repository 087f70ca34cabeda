//! The untyped half of libsymheap. Each function of the C interface is a generated one-liner that
//! calls a `symheap_` function here, with a `Site` that gives its name and type.
//!
//! As in OpenSHMEM, the program vouches for its local pointers. Symmetric addresses, PE numbers and
//! handles are checked. Each module imports only those before it in this list:
//!
//! 1. `state`: the process's PE, and its tables of handles and addresses.
//! 2. `exit`, `origin` and `site`: ending the process, and the call site with its error handling.
//! 3. `exports`: the functions that C and Python call.

#![allow(clippy::too_many_arguments)]

mod exit;
mod exports;
mod origin;
mod site;
mod state;

use symheap_core::{Error, ErrorKind};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
