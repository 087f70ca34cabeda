//! The extension module: Python's objects and errors over the core of libsymheap. It loads that
//! library, so that C and C++ extensions of the process are in the same job.

#![allow(clippy::too_many_arguments)]

#[path = "../../crates/symheap-c/src/abi.rs"]
mod abi;
mod array;
mod call;
mod collective;
mod dtype;
mod export;
mod foreign;
mod job;
mod library;
mod memory;
mod operand;
mod refusal;
mod scalar;
mod stream;
mod team;
mod transfer;
mod wait;
mod word;

use pyo3::prelude::*;

/// Defines `register`, which adds these functions to the module.
macro_rules! functions {
    ($($function:ident)*) => {
        pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($function, module)?)?;)*
            Ok(())
        }
    };
}
use functions;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Array>()?;
    let parts = [
        collective::register,
        job::register,
        library::register,
        memory::register,
        refusal::register,
        scalar::register,
        stream::register,
        team::register,
        transfer::register,
        wait::register,
        word::register,
    ];
    parts.into_iter().try_for_each(|register| register(module))
}
