//! The array arguments of a call, from any library. Errors name the argument at fault.

use std::ops::Deref;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::foreign::{Elements, helper};
use crate::stream::Stream;

/// An array argument whose elements are contiguous.
pub struct Operand<'a, 'py> {
    name: &'static str,
    object: &'a Bound<'py, PyAny>,
    elements: Elements,
    /// Whether it is a `symheap.Array`.
    pub is_ours: bool,
}

impl Deref for Operand<'_, '_> {
    type Target = Elements;

    fn deref(&self) -> &Elements {
        &self.elements
    }
}

/// How a call accesses an operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
    /// The operand must be symmetric, and is only read.
    Share,
    /// The operand must be symmetric, and is written on this PE or on another.
    Modify,
}

impl<'py> Call<'py> {
    #[inline]
    pub fn operand<'a>(
        &self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        usage: Use,
    ) -> PyResult<Operand<'a, 'py>> {
        let ours = object.cast_exact::<Array>().ok().map(Bound::get);
        let elements = match ours {
            Some(array) => {
                Elements::plain(array.at, array.len, array.dtype, array.on_device, Some(Stream(0)))
            }
            None => self.foreign(name, object, usage)?,
        };
        let operand = Operand { name, object, elements, is_ours: ours.is_some() };
        if matches!(usage, Use::Share | Use::Modify) && operand.len > 0 {
            let (at, bytes) = (operand.at, operand.bytes());
            let ask = || invoke!(self.with_gil(), is_symmetric(at, bytes));
            if !ours.map_or_else(ask, |array| Ok(array.at == array.own))? {
                return Err(self.invalid(format!(
                    "`{name}` is not symmetric: it must be this PE's own array from \
                     `symheap.empty` or `zeros`, or a view of that"
                )));
            }
        } else if operand.on_gpu && ours.is_none() && self.gpu()?.is_none() {
            self.may_open_gpu()?;
            // Until the GPU is open, the library treats every local address as host memory.
            invoke!(self.without_gil(), open_gpu(-1))?;
        }
        Ok(operand)
    }

    fn foreign(&self, name: &str, object: &Bound<PyAny>, usage: Use) -> PyResult<Elements> {
        let Some(elements) = Elements::of(object)? else {
            let message =
                format!("`{name}` is not an array of plain data: it is a {}", object.get_type());
            return Err(self.error::<PyTypeError>(message));
        };
        if !elements.is_contiguous {
            return Err(self.invalid(format!("`{name}` is not contiguous in row-major order")));
        }
        if elements.is_read_only && matches!(usage, Use::Write | Use::Modify) {
            return Err(self.invalid(format!("`{name}` is read-only")));
        }
        Ok(elements)
    }

    /// Converts `dst` and `src`, which must have one type, and makes that the call's type.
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
        if dst.dtype.is_opaque() {
            let differ = helper(self.py, "differing_types")?.call1((dst.object, src.object))?;
            if let Some((wanted, given)) = differ.extract::<Option<(String, String)>>()? {
                let message =
                    format!("`src` has the type {given}, and needs {wanted}, as `dst` has");
                return Err(self.error::<PyTypeError>(message));
            }
        }
        self.set_type(dst.dtype);
        Ok((dst, src))
    }

    /// Returns the element count of a call that copies or reduces all of `src` into `dst`.
    #[inline]
    pub fn count(&self, dst: &Operand, src: &Operand) -> PyResult<usize> {
        if self.truncates {
            return Ok(dst.len.min(src.len));
        }
        dst.expect_len(self, src.len).map(|()| src.len)
    }

    /// Converts a symmetric operand whose first element is used, and makes its type the call's
    /// type.
    #[inline]
    pub fn element<'a>(
        &mut self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        (allows, wanted): Types,
        usage: Use,
    ) -> PyResult<Operand<'a, 'py>> {
        let operand = self.operand(name, object, usage)?;
        operand.expect_type(self, allows(operand.dtype), wanted)?;
        self.set_type(operand.dtype);
        operand.expect_len(self, 1).map(|()| operand)
    }

    /// Converts a signal or a lock, which is a 64-bit integer or an array of at least 8 bytes.
    #[inline]
    pub fn word<'a>(
        &self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        usage: Use,
    ) -> PyResult<Operand<'a, 'py>> {
        let word = self.operand(name, object, usage)?;
        let is_bytes = word.dtype == DType::BYTE;
        word.expect_type(
            self,
            is_bytes || word.dtype.is_integer() && word.dtype.size == 8,
            "uint64 or int64",
        )?;
        word.expect_len(self, if is_bytes { 8 } else { 1 }).map(|()| word)
    }
}

/// A predicate for the types that a call accepts, and their description for error messages.
pub type Types = (fn(DType) -> bool, &'static str);

impl Operand<'_, '_> {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size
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

    /// If the operand is on a GPU, waits for its library's stream. Calls without a stream need
    /// this.
    #[inline]
    pub fn await_producer(&self, call: &Call) -> PyResult<()> {
        if !self.on_gpu {
            return Ok(());
        }
        let ask = || helper(call.py, "stream_of")?.call1((self.object,))?.extract();
        call.wait_for(self.stream.map_or_else(ask, Ok)?)
    }
}

/// Converts a `dtype` argument of any library.
pub fn dtype_of(call: &Call, dtype: &Bound<PyAny>) -> PyResult<DType> {
    let name: String = helper(call.py, "dtype_name")?.call1((dtype,))?.extract()?;
    DType::named(&name)
        .ok_or_else(|| call.error::<PyTypeError>(format!("`dtype` cannot be {name}")))
}
