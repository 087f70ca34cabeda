//! The arrays that a call is given, from any library, and the checks that name them.

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::array::{Array, helper};
use crate::call::{Call, Stream, invoke};
use crate::dtype::DType;

/// Contiguous elements.
pub struct Operand<'a, 'py> {
    name: &'static str,
    object: &'a Bound<'py, PyAny>,
    pub at: usize,
    pub len: usize,
    pub dtype: DType,
    pub on_gpu: bool,
    /// If that is known without asking.
    is_symmetric: Option<bool>,
    /// Keeps its owner from moving the memory.
    _buffer: Option<PyUntypedBuffer>,
}

/// What a call does with an operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
    /// Peers reach it.
    Share,
}

impl<'py> Call<'py> {
    #[inline]
    pub fn operand<'a>(
        &self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        usage: Use,
    ) -> PyResult<Operand<'a, 'py>> {
        let operand = match object.cast_exact::<Array>() {
            Ok(array) => {
                let &Array { at, own, len, dtype, on_device, .. } = array.get();
                Operand {
                    name,
                    object,
                    at,
                    len,
                    dtype,
                    on_gpu: on_device,
                    is_symmetric: Some(at == own),
                    _buffer: None,
                }
            }
            Err(_) => self.foreign(name, object, usage)?,
        };
        if usage == Use::Share && operand.len > 0 {
            let (at, bytes) = (operand.at, operand.bytes());
            if !operand
                .is_symmetric
                .map_or_else(|| invoke!(self.quick(), is_symmetric(at, bytes)), Ok)?
            {
                return Err(self.invalid(format!(
                    "`{name}` is not symmetric: it must be this PE's own array from `symheap.empty` or `zeros`, or a view of that"
                )));
            }
        } else if operand.on_gpu && operand.is_symmetric.is_none() {
            // Until then, the core takes any address for the host's.
            invoke!(self.slow(), open_gpu(-1))?;
        }
        Ok(operand)
    }

    fn foreign<'a>(
        &self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        usage: Use,
    ) -> PyResult<Operand<'a, 'py>> {
        static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let wrong =
            |what: &dyn std::fmt::Display| self.error::<PyTypeError>(format!("`{name}` {what}"));
        // SAFETY: the object is alive.
        let has_buffer = unsafe { pyo3::ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        let buffer = has_buffer.then(|| PyUntypedBuffer::get(object).ok()).flatten();
        let (at, len, dtype, on_gpu, is_contiguous, is_read_only) = if let Some(buffer) = &buffer {
            let dtype = DType::of_buffer(buffer.format().to_bytes(), buffer.item_size());
            let dtype = dtype.ok_or_else(|| wrong(&"holds Python objects"))?;
            (
                buffer.buf_ptr() as usize,
                buffer.item_count(),
                dtype,
                false,
                buffer.is_c_contiguous(),
                buffer.readonly(),
            )
        } else {
            let describe = DESCRIBE
                .get_or_try_init(self.py, || helper(self.py, "describe").map(Bound::unbind))?;
            let found: Option<(_, _, Bound<PyString>, _, _, _, _)> =
                describe.bind(self.py).call1((object,))?.extract()?;
            let (at, len, dtype, size, on_gpu, is_contiguous, is_read_only) =
                found.ok_or_else(|| {
                    wrong(&format_args!("is not an array of plain data, but {}", object.get_type()))
                })?;
            let dtype = DType::named(dtype.to_str()?).unwrap_or(DType::opaque(size));
            (at, len, dtype, on_gpu, is_contiguous, is_read_only)
        };
        if !is_contiguous {
            return Err(self.invalid(format!("`{name}` is not contiguous in row-major order")));
        }
        if is_read_only && usage == Use::Write {
            return Err(self.invalid(format!("`{name}` is read-only")));
        }
        Ok(Operand { name, object, at, len, dtype, on_gpu, is_symmetric: None, _buffer: buffer })
    }

    /// Two operands of one type, which becomes the call's.
    #[inline]
    pub fn pair<'a>(
        &mut self,
        [dst, src]: [&'a Bound<'py, PyAny>; 2],
        usage: [Use; 2],
    ) -> PyResult<(Operand<'a, 'py>, Operand<'a, 'py>)> {
        let (dst, src) = (self.operand("dst", dst, usage[0])?, self.operand("src", src, usage[1])?);
        src.expect_type(
            self,
            src.dtype == dst.dtype,
            format_args!("{}, as `dst` has", dst.dtype.name),
        )?;
        self.set_type(dst.dtype);
        Ok((dst, src))
    }

    /// A symmetric operand of which the call uses the first element, whose type becomes the call's.
    #[inline]
    pub fn element<'a>(
        &mut self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        (allows, wanted): Types,
    ) -> PyResult<Operand<'a, 'py>> {
        let operand = self.operand(name, object, Use::Share)?;
        operand.expect_type(self, allows(operand.dtype), wanted)?;
        self.set_type(operand.dtype);
        operand.expect_len(self, 1).map(|()| operand)
    }

    /// A signal or a lock. That may also be the bytes of one.
    #[inline]
    pub fn word<'a>(
        &self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
    ) -> PyResult<Operand<'a, 'py>> {
        let word = self.operand(name, object, Use::Share)?;
        let is_bytes = word.dtype == DType::BYTE;
        word.expect_type(
            self,
            is_bytes || word.dtype.is_integer() && word.dtype.size == 8,
            "uint64 or int64",
        )?;
        word.expect_len(self, if is_bytes { 8 } else { 1 }).map(|()| word)
    }
}

/// The types that a call takes, and their description.
pub type Types = (fn(DType) -> bool, &'static str);

impl Operand<'_, '_> {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size
    }

    pub fn is_ours(&self) -> bool {
        self.is_symmetric.is_some()
    }

    #[inline]
    pub fn expect_type(
        &self,
        call: &Call,
        holds: bool,
        wanted: impl std::fmt::Display,
    ) -> PyResult<()> {
        let message =
            || format!("`{}` has the type {}, and needs {wanted}", self.name, self.dtype.name);
        if holds { Ok(()) } else { Err(call.error::<PyTypeError>(message())) }
    }

    #[inline]
    pub fn expect_len(&self, call: &Call, needed: usize) -> PyResult<()> {
        let message = || {
            format!(
                "`{}` is too short: it has {} elements, and needs {needed}",
                self.name, self.len
            )
        };
        if self.len >= needed { Ok(()) } else { Err(call.invalid(message())) }
    }

    /// Before an eager call: waits for the stream on which its library works, if it is on a GPU.
    #[inline]
    pub fn await_producer(&self, call: &Call) -> PyResult<()> {
        if !self.on_gpu {
            return Ok(());
        }
        let stream = match self.is_ours() {
            true => Stream(0),
            false => helper(call.py, "stream_of")?.call1((self.object,))?.extract()?,
        };
        invoke!(call.slow(), synchronize(Some(&stream.raw())))
    }
}
