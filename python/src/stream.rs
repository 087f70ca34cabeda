//! CUDA streams, and their conversion from any library's stream object.

use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;

/// A CUDA stream.
#[derive(Clone, Copy, PartialEq)]
pub struct Stream(pub usize);

impl Stream {
    pub fn raw(self) -> *mut c_void {
        self.0 as _
    }
}

impl<'py> FromPyObject<'_, 'py> for Stream {
    type Error = PyErr;

    fn extract(stream: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = stream.py();
        if stream.is_instance_of::<pyo3::types::PyInt>() {
            return stream.extract().map(Self);
        }
        // Reading PyTorch's or CuPy's attribute is faster than the `__cuda_stream__` protocol.
        for name in [intern!(py, "cuda_stream"), intern!(py, "ptr")] {
            if let Some(handle) = stream.getattr_opt(name)? {
                return handle.extract().map(Self);
            }
        }
        match stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
            Some(ask) => ask.call0()?.get_item(1)?.extract().map(Self),
            None => py
                .import("symheap._streams")?
                .call_method1("handle_of", (stream,))?
                .extract()
                .map(Self),
        }
    }
}
