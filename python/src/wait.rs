//! Point-to-point synchronisation: waits and tests on this PE's symmetric words.

use std::ffi::c_int;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::operand::{Operand, Types, Use};
use crate::scalar::Role;
use crate::stream::Stream;

const INTEGERS: Types =
    (|dtype| dtype.is_integer() && dtype.size >= 2, "an integer of 16 to 64 bits");

fn begin<'py>(py: Python<'py>, name: &'static str, blocks: bool) -> Call<'py> {
    let mut call = Call::new(py, name);
    (call.site.blocks, call.has_waiting_peers) = (blocks, false);
    call
}

/// Returns the value that a host wait saw, 1 or 0 for a test, and `None` for a wait on a stream.
#[inline]
fn wait(
    call: &Call,
    word: &Operand,
    cmp: c_int,
    value: u64,
    stream: Option<Stream>,
) -> PyResult<Option<u64>> {
    call.order(stream, word.on_gpu)?;
    let at = word.at;
    match stream {
        Some(stream) => {
            invoke!(call.without_gil(), wait_on_stream(at, 1, 0, cmp, value, 0, stream.raw()))
                .map(|()| None)
        }
        None => invoke!(call.without_gil(), wait(at, cmp, value)).map(Some),
    }
}

/// Waits until this PE's signal satisfies `cmp` against `signal_val`. Without a stream, it returns
/// the value that it saw.
#[pyfunction]
#[pyo3(signature = (signal_var, cmp, signal_val, *, stream = None))]
fn signal_wait_until<'py>(
    signal_var: &Bound<'py, PyAny>,
    cmp: c_int,
    signal_val: &Bound<'py, PyAny>,
    stream: Option<Stream>,
) -> PyResult<Option<u64>> {
    let mut call = begin(signal_var.py(), "signal_wait_until", true);
    call.set_type(DType::WORD);
    let word = call.word("signal_var", signal_var, Use::Share)?;
    wait(&call, &word, cmp, call.bits("signal_val", signal_val, DType::WORD, Role::Value)?, stream)
}

/// Waits until the first element of the symmetric `ivar` satisfies `cmp` against `value`.
#[pyfunction]
#[pyo3(signature = (ivar, cmp, value, *, stream = None))]
fn wait_until<'py>(
    ivar: &Bound<'py, PyAny>,
    cmp: c_int,
    value: &Bound<'py, PyAny>,
    stream: Option<Stream>,
) -> PyResult<()> {
    let mut call = begin(ivar.py(), "wait_until", true);
    let word = call.element("ivar", ivar, INTEGERS, Use::Share)?;
    wait(&call, &word, cmp, call.bits("value", value, word.dtype, Role::Value)?, stream).map(drop)
}

/// Whether the first element of the symmetric `ivar` satisfies `cmp` against `value`.
#[pyfunction]
fn test<'py>(ivar: &Bound<'py, PyAny>, cmp: c_int, value: &Bound<'py, PyAny>) -> PyResult<bool> {
    let mut call = begin(ivar.py(), "test", false);
    let word = call.element("ivar", ivar, INTEGERS, Use::Share)?;
    let value = call.bits("value", value, word.dtype, Role::Value)?;
    Ok(wait(&call, &word, cmp, value, None)? == Some(1))
}

/// The `Site::op` of a wait on several words.
#[derive(Clone, Copy)]
enum Quantifier {
    All,
    Any,
    Some,
}

fn wait_many<'py>(
    mut call: Call<'py>,
    quantifier: Quantifier,
    ivars: &Bound<'py, PyAny>,
    cmp: c_int,
    value: &Bound<'py, PyAny>,
    status: Option<Vec<c_int>>,
) -> PyResult<Py<PyAny>> {
    let (py, words) = (call.py, call.operand("ivars", ivars, Use::Share)?);
    words.expect_type(&call, INTEGERS.0(words.dtype), INTEGERS.1)?;
    call.set_type(words.dtype);
    call.site.op = quantifier as u32;
    let (at, len, is_vector) = (words.at, words.len, value.len().is_ok());
    let values: Vec<Bound<PyAny>> =
        if is_vector { value.try_iter()?.collect::<PyResult<_>>()? } else { vec![value.clone()] };
    for (name, given) in
        [("value", is_vector.then_some(values.len())), ("status", status.as_ref().map(Vec::len))]
    {
        if let Some(given) = given.filter(|&given| given != len) {
            let fault = if given < len { "short" } else { "long" };
            return Err(call.invalid(format!(
                "`{name}` is too {fault}: it has {given} elements, and needs {len}"
            )));
        }
    }
    // The values are packed like a C array. `u64` storage aligns them for every type.
    let (size, mut packed) = (words.dtype.size, vec![0u64; values.len()]);
    for (i, value) in values.iter().enumerate() {
        let bits = call.bits("value", value, words.dtype, Role::Value)?;
        packed[i * size / 8] |= bits << (i * size % 8 * 8);
    }
    call.order(None, words.on_gpu)?;
    let mut found = vec![0; len];
    let status = status.as_ref().map_or(0, |status| status.as_ptr() as usize);
    let result = invoke!(
        call.without_gil(),
        wait_many(at, len, found.as_mut_ptr(), status, cmp, packed.as_ptr() as usize, is_vector)
    )?;
    match quantifier {
        Quantifier::All if call.site.blocks => Ok(py.None()),
        Quantifier::All => (result != 0).into_py_any(py),
        Quantifier::Any => (result != usize::MAX).then_some(result).into_py_any(py),
        Quantifier::Some => found[..result].into_py_any(py),
    }
}

macro_rules! on_many {
    ($($name:ident: $quantifier:ident $blocks:literal, $doc:literal;)*) => {
        $(
            #[doc = $doc]
            ///
            /// `value` is one number for all words, or a sequence. Words whose `status` is not 0
            /// are ignored.
            #[pyfunction]
            #[pyo3(signature = (ivars, cmp, value, status = None))]
            fn $name<'py>(ivars: &Bound<'py, PyAny>, cmp: c_int, value: &Bound<'py, PyAny>, status: Option<Vec<c_int>>) -> PyResult<Py<PyAny>> {
                wait_many(begin(ivars.py(), stringify!($name), $blocks), Quantifier::$quantifier, ivars, cmp, value, status)
            }
        )*
        crate::functions!($($name)* signal_wait_until wait_until test);
    };
}

on_many! {
    wait_until_all: All true, "Waits until each word has satisfied `cmp`.";
    wait_until_any: Any true, "Waits for a word that satisfies `cmp`, and returns its index, or None if all are ignored.";
    wait_until_some: Some true, "Waits for words that satisfy `cmp`, and returns their indices.";
    test_all: All false, "Whether all words satisfy `cmp`.";
    test_any: Any false, "The index of a word that satisfies `cmp`, or None.";
    test_some: Some false, "The indices of the words that satisfy `cmp`.";
}
