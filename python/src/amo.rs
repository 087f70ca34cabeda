//! Atomics, signals and locks. Each works on the first element of a symmetric array.

use std::ffi::c_int;

use pyo3::prelude::*;
use symheap_abi::{CTX_DEFAULT, Ctx};
use symheap_device::abi::AmoOp;

use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::operand::{Types, Use};
use crate::scalar::Role;
use crate::stream::Stream;

const INTEGERS: Types =
    (|dtype| dtype.is_integer() && dtype.size >= 4, "an integer of 32 or 64 bits");
const NUMBERS: Types = (
    |dtype| dtype.native.is_some() && (!dtype.is_integer() || dtype.size >= 4),
    "a float, or an integer of 32 or 64 bits",
);

/// What happens to the value that the word held before the atomic.
enum Old<'a, 'py> {
    Dropped,
    Returned,
    /// It is stored in the first element of this array.
    Stored(&'a Bound<'py, PyAny>),
}

/// Runs an atomic. `operands` is `[]` for a value of 1, `[value]`, or `[cond, value]`.
#[inline]
fn atomic<'py>(
    mut call: Call<'py>,
    (op, types): (AmoOp, Types),
    (name, target): (&'static str, &Bound<'py, PyAny>),
    operands: &[&Bound<'py, PyAny>],
    pe: c_int,
    ctx: Option<Ctx>,
    old: Old<'_, 'py>,
) -> PyResult<Py<PyAny>> {
    let usage = if op == AmoOp::Fetch { Use::Share } else { Use::Modify };
    let word = call.element(name, target, types, usage)?;
    let role = match op {
        AmoOp::Add => Role::Addend,
        AmoOp::And | AmoOp::Or | AmoOp::Xor => Role::Mask,
        _ => Role::Value,
    };
    let bits = |name, operand| call.bits(name, operand, word.dtype, role);
    let (at, value) = (word.at, operands.last().map_or(Ok(1), |value| bits("value", value))?);
    let expected = if let [cond, _] = operands { bits("cond", cond)? } else { value };
    call.order(None, word.on_gpu)?;
    (call.site.op, call.site.blocks) = (op as u32, !matches!(old, Old::Dropped));
    let ctx = ctx.unwrap_or(CTX_DEFAULT);
    let update = || invoke!(call.run(!word.on_gpu), atomic(ctx, at, value, expected, pe));
    match old {
        Old::Dropped => update().map(|_| call.py.None()),
        Old::Returned => word.dtype.number(call.py, update()?),
        Old::Stored(fetch) => {
            let fetch = call.operand("fetch", fetch, Use::Write)?;
            let wanted = format_args!("{}, as `{name}` has", word.dtype.name);
            fetch.expect_type(&call, fetch.dtype == word.dtype, wanted)?;
            fetch.expect_len(&call, 1)?;
            fetch.await_producer(&call)?;
            let (to, old) = (fetch.at, update()?);
            invoke!(call.run(!fetch.on_gpu), deliver(to, &raw const old as usize))?;
            Ok(call.py.None())
        }
    }
}

macro_rules! atomic {
    ($(#[$doc:meta])* $name:ident([$($fetch:ident)?] $target:ident $(, $operand:ident)*): $op:ident $types:ident, $old:expr) => {
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = ($($fetch,)? $target, $($operand,)* pe, *, ctx = None))]
        fn $name<'py>($($fetch: &Bound<'py, PyAny>,)? $target: &Bound<'py, PyAny>, $($operand: &Bound<'py, PyAny>,)* pe: c_int, ctx: Option<Ctx>) -> PyResult<Py<PyAny>> {
            let (call, target) = (Call::new($target.py(), stringify!($name)), (stringify!($target), $target));
            atomic(call, (AmoOp::$op, $types), target, &[$($operand),*], pe, ctx, $old)
        }
    };
}

/// Defines the atomics. A fetching one names its `_nbi` form after the `|`.
macro_rules! atomics {
    (@one $name:ident ($($parameters:tt)*) $op:ident $types:ident $doc:literal) => {
        atomic!(#[doc = $doc] $name([] $($parameters)*): $op $types, Old::Dropped);
    };
    (@one $name:ident $nbi:ident ($($parameters:tt)*) $op:ident $types:ident $doc:literal) => {
        atomic!(#[doc = $doc] $name([] $($parameters)*): $op $types, Old::Returned);
        atomic!(
            /// The non-blocking form. The old value is in `fetch[0]` after the next `quiet`.
            $nbi([fetch] $($parameters)*): $op $types, Old::Stored(fetch)
        );
    };
    ($($name:ident $(| $nbi:ident)? ($($parameters:tt)*): $op:ident $types:ident, $doc:literal;)*) => {
        $(atomics!(@one $name $($nbi)? ($($parameters)*) $op $types $doc);)*
        crate::functions!($($name $($nbi)?)* signal_op signal_fetch set_lock test_lock clear_lock);
    };
}

atomics! {
    atomic_fetch | atomic_fetch_nbi(src): Fetch NUMBERS, "Reads the word on PE `pe`.";
    atomic_set(dst, value): Set NUMBERS, "Writes the word on PE `pe`.";
    atomic_swap | atomic_swap_nbi(dst, value): Swap NUMBERS, "Writes the word on PE `pe`, and returns the previous value.";
    atomic_compare_swap | atomic_compare_swap_nbi(dst, cond, value): CompareSwap INTEGERS, "Writes the word on PE `pe` if it is `cond`, and returns the previous value.";
    atomic_inc(dst): Add INTEGERS, "Adds 1 to the word on PE `pe`.";
    atomic_fetch_inc | atomic_fetch_inc_nbi(dst): Add INTEGERS, "Does `atomic_inc`, and returns the previous value.";
    atomic_add(dst, value): Add NUMBERS, "Adds to the word on PE `pe`.";
    atomic_fetch_add | atomic_fetch_add_nbi(dst, value): Add NUMBERS, "Does `atomic_add`, and returns the previous value.";
    atomic_and(dst, value): And INTEGERS, "Clears the bits of the word on PE `pe` that `value` lacks.";
    atomic_fetch_and | atomic_fetch_and_nbi(dst, value): And INTEGERS, "Does `atomic_and`, and returns the previous value.";
    atomic_or(dst, value): Or INTEGERS, "Sets bits of the word on PE `pe`.";
    atomic_fetch_or | atomic_fetch_or_nbi(dst, value): Or INTEGERS, "Does `atomic_or`, and returns the previous value.";
    atomic_xor(dst, value): Xor INTEGERS, "Flips bits of the word on PE `pe`.";
    atomic_fetch_xor | atomic_fetch_xor_nbi(dst, value): Xor INTEGERS, "Does `atomic_xor`, and returns the previous value.";
    atomic_min(dst, value): Min INTEGERS, "Lowers the word on PE `pe` to `value`.";
    atomic_fetch_min | atomic_fetch_min_nbi(dst, value): Min INTEGERS, "Does `atomic_min`, and returns the previous value.";
    atomic_max(dst, value): Max INTEGERS, "Raises the word on PE `pe` to `value`.";
    atomic_fetch_max | atomic_fetch_max_nbi(dst, value): Max INTEGERS, "Does `atomic_max`, and returns the previous value.";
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
    let word = call.word("signal_var", signal_var, Use::Modify)?;
    let (at, value) = (word.at, call.signal_value(signal_val, signal_op)?);
    call.order(stream, word.on_gpu)?;
    match (stream, call.context(stream, ctx)?) {
        (Some(stream), _) => invoke!(
            call.without_gil(),
            transfer_on_stream(true, 0, 0, 0, Some(&at), value, signal_op, pe, stream.raw())
        ),
        (None, ctx) => invoke!(call.run(!word.on_gpu), signal(ctx, at, value, signal_op, pe)),
    }
}

impl<'py> Call<'py> {
    /// Returns the address of a signal or a lock, for a call that has no stream form.
    fn eager_word(
        &self,
        name: &'static str,
        word: &Bound<'py, PyAny>,
        usage: Use,
    ) -> PyResult<usize> {
        let word = self.word(name, word, usage)?;
        self.order(None, word.on_gpu).map(|()| word.at)
    }
}

/// Reads this PE's signal.
#[pyfunction]
fn signal_fetch(signal_var: &Bound<PyAny>) -> PyResult<u64> {
    let mut call = Call::new(signal_var.py(), "signal_fetch");
    let at = call.eager_word("signal_var", signal_var, Use::Share)?;
    call.set_type(DType::WORD);
    invoke!(call.without_gil(), signal_fetch(at))
}

/// Takes a lock, which is a symmetric word that starts as 0. PEs get it in the order in which they
/// ask.
#[pyfunction]
fn set_lock(lock: &Bound<PyAny>) -> PyResult<()> {
    let call = Call::new(lock.py(), "set_lock");
    let at = call.eager_word("lock", lock, Use::Modify)?;
    invoke!(call.without_gil(), set_lock(at))
}

/// Takes the lock if it is free. As in OpenSHMEM, it returns True if the lock was already held.
#[pyfunction]
fn test_lock(lock: &Bound<PyAny>) -> PyResult<bool> {
    let call = Call::new(lock.py(), "test_lock");
    let at = call.eager_word("lock", lock, Use::Modify)?;
    Ok(invoke!(call.without_gil(), test_lock(at))? != 0)
}

/// Completes this PE's transfers, and releases the lock.
#[pyfunction]
fn clear_lock(lock: &Bound<PyAny>) -> PyResult<()> {
    let call = Call::new(lock.py(), "clear_lock");
    let at = call.word("lock", lock, Use::Modify)?.at;
    // Releasing a lock includes a `quiet`, so it follows the current stream even for a host lock.
    call.order(None, true)?;
    invoke!(call.without_gil(), clear_lock(at))
}
