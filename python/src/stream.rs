//! CUDA streams, and the order of a call that is given none.

use std::ffi::{c_int, c_void};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::{Call, invoke};

fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("symheap._streams")?.getattr(name)
}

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
        // The attributes of PyTorch and CuPy are quicker than the protocol.
        for name in [intern!(py, "cuda_stream"), intern!(py, "ptr")] {
            if let Some(handle) = stream.getattr_opt(name)? {
                return handle.extract().map(Self);
            }
        }
        match stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
            Some(ask) => ask.call0()?.get_item(1)?.extract().map(Self),
            None => helper(py, "handle_of")?.call1((stream,))?.extract().map(Self),
        }
    }
}

/// PyTorch's or CuPy's current stream, if it is being captured.
fn capturing(py: Python, gpu: Option<c_int>) -> PyResult<Option<usize>> {
    static CAPTURING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CAPTURING.import(py, "symheap._streams", "capturing")?.call1((gpu,))?.extract()
}

/// The current streams of PyTorch and CuPy, or else the default stream.
fn current(py: Python, gpu: c_int) -> PyResult<Vec<Stream>> {
    static CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CURRENT.import(py, "symheap._streams", "current")?.call1((gpu,))?.extract()
}

impl Call<'_> {
    /// The number of this PE's GPU, if that is open and not emulated.
    #[inline]
    pub fn gpu(&self) -> PyResult<Option<c_int>> {
        Ok(Some(invoke!(self.quick(), gpu_ordinal())?).filter(|&gpu| gpu >= 0))
    }

    /// Prepares a call that is made on `stream`, or with none at once. In that case it raises
    /// during a capture, and if it `waits` it comes after the work on the current stream.
    #[inline]
    pub fn order(&self, stream: Option<Stream>, waits: bool) -> PyResult<()> {
        match (self.gpu()?, stream) {
            (None, None) | (Some(_), Some(_)) => Ok(()),
            (None, Some(_)) => self.may_open_gpu(),
            (Some(gpu), None) => {
                self.outside_capture()?;
                let streams = if waits { current(self.py, gpu)? } else { Vec::new() };
                streams.into_iter().try_for_each(|stream| self.wait_for(stream))
            }
        }
    }

    /// Raises during a capture: the call would run now, and be missing from the graph.
    pub fn outside_capture(&self) -> PyResult<()> {
        self.unless_capturing("the call would not be part of it: make the call outside the capture, or pass `stream=` if it takes one")
    }

    /// Raises during a capture, which opening the GPU would invalidate.
    pub fn may_open_gpu(&self) -> PyResult<()> {
        self.unless_capturing("this PE has yet to open its GPU: pass `device=` to `init`")
    }

    fn unless_capturing(&self, why: &str) -> PyResult<()> {
        match capturing(self.py, self.gpu()?)? {
            Some(_) => Err(self.invalid(format!("a CUDA graph is being captured, and {why}"))),
            None => Ok(()),
        }
    }

    pub fn wait_for(&self, stream: Stream) -> PyResult<()> {
        match self.awaited.replace(Some(stream)) == Some(stream) {
            true => Ok(()),
            false => invoke!(self.slow(), synchronize(Some(&stream.raw()))),
        }
    }
}

/// The handle of the current stream if a CUDA graph is capturing it, and otherwise None.
#[pyfunction]
fn capturing_stream(py: Python) -> PyResult<Option<usize>> {
    capturing(py, Call::new(py, "capturing_stream").gpu()?)
}

/// The handle of any library's stream, or for None that of the current one.
#[pyfunction]
#[pyo3(signature = (stream))]
fn stream_handle(py: Python, stream: Option<Stream>) -> PyResult<usize> {
    Ok(match (stream, Call::new(py, "stream_handle").gpu()?) {
        (Some(stream), _) => stream.0,
        // One library that is on a stream of its own outweighs the other's default stream.
        (None, Some(gpu)) => current(py, gpu)?.iter().map(|each| each.0).max().unwrap_or(0),
        (None, None) => 0,
    })
}

crate::functions!(capturing_stream stream_handle);
