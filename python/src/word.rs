//! Atomics, signals and locks. Each works on the first element of a symmetric array.

use std::ffi::c_int;

use pyo3::prelude::*;
use symheap_device::abi::Update;

use crate::abi::Ctx;
use crate::call::{Call, DEFAULT, Stream, invoke};
use crate::dtype::DType;
use crate::operand::Types;

const INTEGERS: Types =
    (|dtype| dtype.is_integer() && dtype.size >= 4, "an integer of 32 or 64 bits");
const NUMBERS: Types = (
    |dtype| dtype.kind.is_some() && (!dtype.is_integer() || dtype.size >= 4),
    "a float, or an integer of 32 or 64 bits",
);

/// `operands` is the value, after what a compare-and-swap expects. With none the value is 1.
#[inline]
fn atomic<'py>(
    mut call: Call<'py>,
    (op, types): (Update, Types),
    (name, target): (&'static str, &Bound<'py, PyAny>),
    operands: &[&Bound<'py, PyAny>],
    pe: c_int,
    ctx: Option<Ctx>,
    fetches: bool,
) -> PyResult<Py<PyAny>> {
    let word = call.element(name, target, types)?;
    let bits = |operand: Option<&&Bound<PyAny>>| {
        operand.map_or(Ok(1), |operand| word.dtype.to_bits(operand))
    };
    let (at, value, expected) = (word.at, bits(operands.last())?, bits(operands.first())?);
    (call.site.op, call.site.blocks) = (op as u32, fetches);
    let old =
        invoke!(call.run(!word.on_gpu), atomic(ctx.unwrap_or(DEFAULT), at, value, expected, pe))?;
    if fetches { word.dtype.number(call.py, old) } else { Ok(call.py.None()) }
}

macro_rules! atomics {
    ($($name:ident($target:ident $(, $operand:ident)*): $op:ident $types:ident $fetches:literal, $doc:literal;)*) => {
        $(
            #[doc = $doc]
            #[pyfunction]
            #[pyo3(signature = ($target, $($operand,)* pe, *, ctx = None))]
            fn $name<'py>($target: &Bound<'py, PyAny>, $($operand: &Bound<'py, PyAny>,)* pe: c_int, ctx: Option<Ctx>) -> PyResult<Py<PyAny>> {
                let (call, target) = (Call::new($target.py(), stringify!($name)), (stringify!($target), $target));
                atomic(call, (Update::$op, $types), target, &[$($operand),*], pe, ctx, $fetches)
            }
        )*
        crate::functions!($($name)* signal_op signal_fetch set_lock test_lock clear_lock);
    };
}

atomics! {
    atomic_fetch(src): Fetch NUMBERS true, "Reads the word on PE `pe`.";
    atomic_set(dst, value): Set NUMBERS false, "Writes the word on PE `pe`.";
    atomic_swap(dst, value): Swap NUMBERS true, "Writes the word on PE `pe`, and returns what it held.";
    atomic_compare_swap(dst, cond, value): CompareSwap INTEGERS true, "Writes the word on PE `pe` if it is `cond`, and returns what it held.";
    atomic_inc(dst): Add INTEGERS false, "Adds 1 to the word on PE `pe`.";
    atomic_fetch_inc(dst): Add INTEGERS true, "Does `atomic_inc`, and returns what the word held.";
    atomic_add(dst, value): Add NUMBERS false, "Adds to the word on PE `pe`.";
    atomic_fetch_add(dst, value): Add NUMBERS true, "Does `atomic_add`, and returns what the word held.";
    atomic_and(dst, value): And INTEGERS false, "Clears the bits of the word on PE `pe` that `value` lacks.";
    atomic_fetch_and(dst, value): And INTEGERS true, "Does `atomic_and`, and returns what the word held.";
    atomic_or(dst, value): Or INTEGERS false, "Sets bits of the word on PE `pe`.";
    atomic_fetch_or(dst, value): Or INTEGERS true, "Does `atomic_or`, and returns what the word held.";
    atomic_xor(dst, value): Xor INTEGERS false, "Flips bits of the word on PE `pe`.";
    atomic_fetch_xor(dst, value): Xor INTEGERS true, "Does `atomic_xor`, and returns what the word held.";
    atomic_min(dst, value): Min INTEGERS false, "Lowers the word on PE `pe` to `value`.";
    atomic_fetch_min(dst, value): Min INTEGERS true, "Does `atomic_min`, and returns what the word held.";
    atomic_max(dst, value): Max INTEGERS false, "Raises the word on PE `pe` to `value`.";
    atomic_fetch_max(dst, value): Max INTEGERS true, "Does `atomic_max`, and returns what the word held.";
}

/// Sets or adds to the signal on PE `pe`.
#[pyfunction]
#[pyo3(signature = (signal_var, signal_val, signal_op, pe, *, stream = None, ctx = None))]
fn signal_op<'py>(
    signal_var: &Bound<'py, PyAny>,
    signal_val: &Bound<'py, PyAny>,
    signal_op: c_int,
    pe: c_int,
    stream: Option<Stream>,
    ctx: Option<Ctx>,
) -> PyResult<()> {
    let call = Call::new(signal_var.py(), "signal_op");
    let (word, value) = (call.word("signal_var", signal_var)?, DType::WORD.to_bits(signal_val)?);
    let at = word.at;
    match (stream, call.context(stream, ctx)?) {
        (Some(stream), _) => invoke!(
            call.slow(),
            transfer_on_stream(true, 0, 0, 0, Some(&at), value, signal_op, pe, stream.raw())
        ),
        (None, ctx) => invoke!(call.run(!word.on_gpu), signal(ctx, at, value, signal_op, pe)),
    }
}

/// Reads this PE's signal.
#[pyfunction]
fn signal_fetch(signal_var: &Bound<PyAny>) -> PyResult<u64> {
    let mut call = Call::new(signal_var.py(), "signal_fetch");
    let at = call.word("signal_var", signal_var)?.at;
    call.set_type(DType::WORD);
    invoke!(call.slow(), signal_fetch(at))
}

/// Takes a lock, which is a symmetric word that starts as 0. PEs get it in the order in which they ask.
#[pyfunction]
fn set_lock(lock: &Bound<PyAny>) -> PyResult<()> {
    let call = Call::new(lock.py(), "set_lock");
    let at = call.word("lock", lock)?.at;
    invoke!(call.slow(), set_lock(at))
}

/// Takes the lock if it is free. As in OpenSHMEM, it returns whether it was set already.
#[pyfunction]
fn test_lock(lock: &Bound<PyAny>) -> PyResult<bool> {
    let call = Call::new(lock.py(), "test_lock");
    let at = call.word("lock", lock)?.at;
    Ok(invoke!(call.slow(), test_lock(at))? != 0)
}

/// Completes this PE's transfers, and gives up the lock.
#[pyfunction]
fn clear_lock(lock: &Bound<PyAny>) -> PyResult<()> {
    let call = Call::new(lock.py(), "clear_lock");
    let at = call.word("lock", lock)?.at;
    invoke!(call.slow(), clear_lock(at))
}
