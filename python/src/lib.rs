//! The extension module, which maps Python's objects and exceptions onto libsymheap. It loads that
//! shared library instead of linking the runtime, so the process's C and C++ extensions are in the
//! same job.

#![allow(clippy::too_many_arguments)]

mod alltoallv;
mod amo;
mod array;
mod array_methods;
mod call;
mod collective;
mod dtype;
mod export;
mod foreign;
mod job;
mod library;
mod memory;
mod message;
mod operand;
mod order;
mod pool;
mod refusal;
mod rma;
mod rooted;
mod scalar;
mod stream;
mod team;

mod wait;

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
        rooted::register,
        alltoallv::register,
        message::register,
        job::register,
        library::register,
        memory::register,
        pool::register,
        refusal::register,
        scalar::register,
        order::register,
        team::register,
        rma::register,
        wait::register,
        amo::register,
    ];
    parts.into_iter().try_for_each(|register| register(module))
}
