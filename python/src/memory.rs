//! Making symmetric arrays, and finding them on other PEs.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use crate::abi::{Held, Shape, Space, Team};
use crate::array::{Array, BLOCKS, Owner, dtype_of, product};
use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::operand::Use;

/// Even an empty array has a block, and so an address.
fn block_for(shape: &[usize], dtype: DType, align: usize) -> Shape {
    Shape { count: product(shape).max(1), size: dtype.size, align }
}

fn array_in(call: &Call, held: Held, shape: Vec<usize>, dtype: DType) -> PyResult<Array> {
    // Each job maps a real GPU's memory anew, at other addresses.
    let is_counted = !held.on_device || call.gpu()?.is_none();
    BLOCKS.fetch_add(is_counted.into(), Relaxed);
    let owner = Some(Arc::new(Owner::AllocationRef { hold: held.hold, is_counted }));
    Ok(Array { owner, ..Array::new(call, held.at, shape, dtype, held.on_device)? })
}

#[pyfunction]
fn allocate(
    shape: Vec<usize>,
    dtype: &Bound<PyAny>,
    space: Space,
    team: Team,
    align: usize,
    zeroed: bool,
) -> PyResult<Array> {
    let call = Call::new(dtype.py(), if zeroed { "zeros" } else { "empty" });
    let dtype = dtype_of(&call, dtype)?;
    let wanted = block_for(&shape, dtype, align);
    let mut name = [0; 16];
    name[..dtype.name.len()].copy_from_slice(dtype.name.as_bytes());
    invoke!(call.collective(), agree_on_dtype(team, space, &name))?;
    array_in(&call, invoke!(call.collective(), hold(team, space, &wanted, zeroed))?, shape, dtype)
}

#[pyfunction]
fn reallocate(
    array: &Bound<Array>,
    shape: Vec<usize>,
    team: Team,
    align: usize,
) -> PyResult<Array> {
    let call = Call::new(array.py(), "realloc");
    let old = call.operand("array", array.as_any(), Use::Share)?;
    let (at, bytes, wanted) = (old.at, old.bytes(), block_for(&shape, old.dtype, align));
    array_in(
        &call,
        invoke!(call.collective(), hold_copy(team, at, bytes, &wanted))?,
        shape,
        old.dtype,
    )
}

#[pyfunction]
fn trim(py: Python) -> PyResult<usize> {
    let call = Call::new(py, "trim");
    invoke!(call.collective(), trim())
}

/// The elements of another library's view of symmetric memory, in one row.
#[pyfunction]
fn adopt(array: &Bound<PyAny>) -> PyResult<Array> {
    let call = Call::new(array.py(), "asarray");
    let found = call.operand("array", array, Use::Share)?;
    found.expect_type(&call, DType::named(found.dtype.name).is_some(), "a number or bool")?;
    let owner = Some(Arc::new(Owner::Other { _array: array.clone().unbind() }));
    Ok(Array { owner, ..Array::new(&call, found.at, vec![found.len], found.dtype, found.on_gpu)? })
}

/// Maps the program's allocation at `at` into the device heap, at `wanted` if that is free.
#[pyfunction]
fn register_buffer(py: Python, at: usize, bytes: usize, wanted: usize) -> PyResult<Array> {
    let call = Call::new(py, "register_external_buffer");
    let at = invoke!(
        call.collective(),
        buffer_register_symmetric_at_preferred_address(at, bytes, wanted, 0)
    )?;
    Array::new(&call, at, vec![bytes], DType::BYTE, true)
}

#[pyfunction]
fn unregister_buffer(py: Python, at: usize, bytes: usize) -> PyResult<()> {
    let call = Call::new(py, "unregister_external_buffer");
    invoke!(call.collective(), buffer_unregister_symmetric(at, bytes)).map(drop)
}

fn address(call: &Call, team: Team, array: &Bound<PyAny>, pe: c_int) -> PyResult<usize> {
    let at = call.operand("array", array, Use::Share)?.at;
    invoke!(call.quick(), team_ptr(team, at, pe))
}

/// The address of a symmetric array on PE `pe`, or 0 if loads and stores do not reach it.
#[pyfunction]
fn ptr(array: &Bound<PyAny>, pe: c_int) -> PyResult<usize> {
    address(&Call::new(array.py(), "ptr"), 0, array, pe)
}

/// Like `ptr`, for member `pe` of `team`.
#[pyfunction]
fn team_ptr(team: Team, array: &Bound<PyAny>, pe: c_int) -> PyResult<usize> {
    address(&Call::new(array.py(), "team_ptr"), team, array, pe)
}

/// Whether PE `pe` has this symmetric array, be it on another machine.
#[pyfunction]
fn addr_accessible(array: &Bound<PyAny>, pe: c_int) -> PyResult<bool> {
    let call = Call::new(array.py(), "addr_accessible");
    let at = call.operand("array", array, Use::Share)?.at;
    Ok(invoke!(call.quick(), addr_accessible(at, pe))? != 0)
}

crate::functions!(
    allocate reallocate trim adopt register_buffer unregister_buffer ptr team_ptr addr_accessible
);
