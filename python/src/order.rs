//! Orders a call against the current streams of PyTorch and CuPy, and against graph capture.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::{Call, invoke};
use crate::stream::Stream;

/// Returns PyTorch's or CuPy's current stream, if a CUDA graph is capturing it.
fn capturing(py: Python, gpu: Option<c_int>) -> PyResult<Option<usize>> {
    static CAPTURING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CAPTURING.import(py, "symheap._streams", "capturing")?.call1((gpu,))?.extract()
}

/// Returns the current streams of PyTorch and CuPy, or else the default stream.
fn current(py: Python, gpu: c_int) -> PyResult<Vec<Stream>> {
    static CURRENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CURRENT.import(py, "symheap._streams", "current")?.call1((gpu,))?.extract()
}

impl Call<'_> {
    /// Returns the CUDA device number of this PE's GPU, if that is open and not emulated.
    #[inline]
    pub fn gpu(&self) -> PyResult<Option<c_int>> {
        Ok(Some(invoke!(self.with_gil(), gpu_ordinal())?).filter(|&gpu| gpu >= 0))
    }

    /// Prepares a call that is queued on `stream`, or that runs at once if there is none. A call
    /// that runs at once raises during a graph capture, and if `waits` is set it first waits for
    /// the current streams.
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

    /// Raises during a graph capture, because the call would run now and be missing from the graph.
    pub fn outside_capture(&self) -> PyResult<()> {
        self.unless_capturing("the call would not be part of it: make the call outside the capture, or pass `stream=` if it takes one")
    }

    /// Raises during a graph capture, because opening the GPU would invalidate the capture.
    pub fn may_open_gpu(&self) -> PyResult<()> {
        self.unless_capturing("this PE has yet to open its GPU: pass `device=` to `init`")
    }

    fn unless_capturing(&self, why: &str) -> PyResult<()> {
        match capturing(self.py, self.gpu()?)? {
            Some(_) => Err(self.invalid(format!("a CUDA graph is being captured, and {why}"))),
            None => Ok(()),
        }
    }

    /// Waits for `stream`, unless this call has just done so.
    pub fn wait_for(&self, stream: Stream) -> PyResult<()> {
        match self.awaited.replace(Some(stream)) == Some(stream) {
            true => Ok(()),
            false => invoke!(self.without_gil(), synchronize(Some(&stream.raw()))),
        }
    }
}

/// Returns the handle of the current stream if a CUDA graph is capturing it, and otherwise None.
#[pyfunction]
fn capturing_stream(py: Python) -> PyResult<Option<usize>> {
    capturing(py, Call::new(py, "capturing_stream").gpu()?)
}

/// Returns the handle of any library's stream, or of the current stream if given None.
#[pyfunction]
#[pyo3(signature = (stream))]
fn stream_handle(py: Python, stream: Option<Stream>) -> PyResult<usize> {
    Ok(match (stream, Call::new(py, "stream_handle").gpu()?) {
        (Some(stream), _) => stream.0,
        // If only one library has left the default stream (handle 0), its stream is the current
        // one.
        (None, Some(gpu)) => current(py, gpu)?.iter().map(|each| each.0).max().unwrap_or(0),
        (None, None) => 0,
    })
}

crate::functions!(capturing_stream stream_handle);
