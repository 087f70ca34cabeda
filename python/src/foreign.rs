//! Finds the elements of another library's array, through the fastest protocol that it offers.

use dlpark::ffi::{DLDataTypeCode, DLDeviceType, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::tensor::TensorRef;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::dtype::DType;
use crate::stream::Stream;

/// Looks up a function of `symheap._foreign`.
pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("symheap._foreign")?.getattr(name)
}

/// The location, type and layout of an array's elements.
pub struct Elements {
    pub at: usize,
    pub len: usize,
    pub dtype: DType,
    pub on_gpu: bool,
    pub is_contiguous: bool,
    pub is_read_only: bool,
    /// The stream that the array's library is working on, if the protocol has told us.
    pub stream: Option<Stream>,
    /// Prevents the owner from moving or freeing the elements.
    pub _buffer: Option<PyUntypedBuffer>,
}

impl Elements {
    /// Describes contiguous, writable elements.
    #[inline]
    pub fn plain(
        at: usize,
        len: usize,
        dtype: DType,
        on_gpu: bool,
        stream: Option<Stream>,
    ) -> Self {
        Self {
            at,
            len,
            dtype,
            on_gpu,
            is_contiguous: true,
            is_read_only: false,
            stream,
            _buffer: None,
        }
    }

    /// Returns `None` if `object` is not an array of plain data.
    pub fn of(object: &Bound<PyAny>) -> PyResult<Option<Self>> {
        match Self::of_buffer(object).or_else(|| Self::of_exchange(object)) {
            None => Self::described(object),
            found => Ok(found),
        }
    }

    fn of_buffer(object: &Bound<PyAny>) -> Option<Self> {
        // SAFETY: a `Bound` is a live object, and proves that this thread holds the GIL.
        let has_buffer = unsafe { pyo3::ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        let buffer = has_buffer.then(|| PyUntypedBuffer::get(object).ok())??;
        let dtype = DType::of_buffer(buffer.format().to_bytes(), buffer.item_size())?;
        let plain = Self::plain(buffer.buf_ptr() as usize, buffer.item_count(), dtype, false, None);
        let (is_contiguous, is_read_only) = (buffer.is_c_contiguous(), buffer.readonly());
        Some(Self { is_contiguous, is_read_only, _buffer: Some(buffer), ..plain })
    }

    /// Uses DLPack's C exchange API. Returns `None` for any case that needs the slower path.
    fn of_exchange(object: &Bound<PyAny>) -> Option<Self> {
        let exchange = ExchangeApi::from_object(object.as_borrowed()).ok()??;
        let read = |tensor: &DLTensor, stream| {
            // SAFETY: DLPack keeps the producer's `DLTensor` valid until this callback returns.
            let tensor = unsafe { TensorRef::from_raw(tensor) }.ok()?;
            let (device, dtype) = (tensor.device().device_type, DType::of_dlpack(tensor.dtype())?);
            // A complex tensor may be lazily conjugated, which DLPack does not show.
            let is_ordinary = [DLDeviceType::CPU, DLDeviceType::CUDA].contains(&device)
                && dtype.dlpack != DLDataTypeCode::COMPLEX
                && tensor.is_compact().ok()?;
            let at = tensor.data_ptr() as usize + tensor.byte_offset() as usize;
            let (on_gpu, stream) = (device == DLDeviceType::CUDA, Some(Stream(stream as usize)));
            is_ordinary.then(|| Self::plain(at, tensor.num_elements(), dtype, on_gpu, stream))
        };
        exchange.with_tensor_view_no_sync(object.as_borrowed(), read).ok()?
    }

    fn described(object: &Bound<PyAny>) -> PyResult<Option<Self>> {
        static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        let describe =
            DESCRIBE.get_or_try_init(py, || helper(py, "describe").map(Bound::unbind))?;
        let found: Option<(_, _, Bound<PyString>, _, _, _, _)> =
            describe.bind(py).call1((object,))?.extract()?;
        let Some((at, len, dtype, size, on_gpu, is_contiguous, is_read_only)) = found else {
            return Ok(None);
        };
        let dtype = DType::named(dtype.to_str()?).unwrap_or(DType::opaque(size));
        Ok(Some(Self { is_contiguous, is_read_only, ..Self::plain(at, len, dtype, on_gpu, None) }))
    }
}
