//! Converts Python numbers to the bits of an element. A number that the type cannot hold raises.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use symheap_device::abi::DataType;
use symheap_device::{Number, bf16, f16};

use crate::call::Call;
use crate::dtype::DType;
use crate::operand::dtype_of;

/// How a call uses a number, which decides the range of integers that it accepts.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The number is stored or compared, so it must be in the type's range.
    Value,
    /// The number is added. A negative one subtracts, even from an unsigned word.
    Addend,
    /// The number is a bit mask, so both `~1` and `0xfffffffe` are valid for 32 bits.
    Mask,
}

impl DType {
    /// Rounds `value` to this float type. Returns the bits, and whether the result is finite.
    fn round(self, value: f64) -> (u64, bool) {
        match self.native {
            Some(DataType::F16) => {
                (f16::from_f64(value).to_word(), f16::from_f64(value).is_finite())
            }
            Some(DataType::Bf16) => {
                (bf16::from_f64(value).to_word(), bf16::from_f64(value).is_finite())
            }
            Some(DataType::F32) => ((value as f32).to_word(), (value as f32).is_finite()),
            _ => (value.to_word(), value.is_finite()),
        }
    }

    fn wrap(self, whole: i128) -> u64 {
        whole as u64 & u64::MAX >> (64 - 8 * self.size)
    }

    fn holds(self, whole: i128, role: Role) -> bool {
        let (half, is_signed) = (1i128 << (8 * self.size - 1), self.letter == 'i');
        let least = if is_signed || role != Role::Value { -half } else { 0 };
        let end = if is_signed && role != Role::Mask { half } else { 2 * half };
        (least..end).contains(&whole)
    }
}

/// Returns `None` unless `value` equals an integer of up to 128 bits.
#[inline]
fn whole(value: &Bound<PyAny>) -> Option<i128> {
    value.extract::<i64>().map(i128::from).ok().or_else(|| {
        let whole = value.py().get_type::<PyInt>().call1((value,)).ok()?;
        value.eq(&whole).ok()?.then(|| whole.extract().ok())?
    })
}

/// Returns `None` unless `value` is real. NumPy's complex scalars would drop their imaginary part.
#[inline]
fn real(value: &Bound<PyAny>) -> Option<f64> {
    let is_plain = value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>();
    let is_complex =
        !is_plain && value.getattr("imag").and_then(|imag| imag.ne(0)).unwrap_or(false);
    if is_complex { None } else { value.extract().ok() }
}

impl Call<'_> {
    /// Converts the argument `name` to an element of `dtype`. Floats are rounded to nearest.
    #[inline]
    pub fn bits(
        &self,
        name: &str,
        value: &Bound<PyAny>,
        dtype: DType,
        role: Role,
    ) -> PyResult<u64> {
        let bits = if dtype.is_integer() {
            whole(value).filter(|&whole| dtype.holds(whole, role)).map(|whole| dtype.wrap(whole))
        } else {
            real(value).and_then(|real| {
                let (bits, is_finite) = dtype.round(real);
                (is_finite == real.is_finite()).then_some(bits)
            })
        };
        bits.ok_or_else(|| self.cannot_hold(name, value, dtype))
    }

    #[cold]
    fn cannot_hold(&self, name: &str, value: &Bound<PyAny>, dtype: DType) -> PyErr {
        match ["__float__", "__index__"].iter().any(|way| value.hasattr(way).unwrap_or(false)) {
            true => self.invalid(format!("`{name}` is {value}, which {} cannot hold", dtype.name)),
            false => self.error::<PyTypeError>(format!(
                "`{name}` is not a real number: it is a {}",
                value.get_type()
            )),
        }
    }
}

/// Casts `value` as a kernel would: integers wrap, fractions are dropped and floats overflow.
#[pyfunction]
fn cast(value: &Bound<PyAny>, dtype: &Bound<PyAny>) -> PyResult<Py<PyAny>> {
    let dtype = dtype_of(&Call::new(value.py(), "cast"), dtype)?;
    let bits = match dtype.native {
        // The call that receives the value rejects this type, with a better message.
        None => return Ok(value.clone().unbind()),
        _ if !dtype.is_integer() => dtype.round(value.extract()?).0,
        _ => {
            dtype.wrap(value.extract().or_else(|_| value.extract().map(|real: f64| real as i128))?)
        }
    };
    dtype.number(value.py(), bits)
}

crate::functions!(cast);
