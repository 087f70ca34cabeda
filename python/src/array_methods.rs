//! The Python methods of [`Array`].

use std::ffi::c_int;

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySlice, PyTuple};
use symheap_abi::TEAM_WORLD;

use crate::array::{Array, product};
use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::foreign::helper;
use crate::operand::dtype_of;
use crate::{export, job, rma};

#[pymethods]
impl Array {
    /// The array's length along each axis.
    #[getter(shape)]
    fn shape_tuple<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the element type, such as `"float32"`.
    #[getter(dtype)]
    fn dtype_name(&self) -> &str {
        self.dtype.name
    }

    /// The array's size in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.len * self.dtype.size
    }

    /// `"host"` or `"device"`.
    #[getter]
    fn space(&self) -> &str {
        if self.on_device { "device" } else { "host" }
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let (shape, space) = (self.shape_tuple(py)?, self.space());
        Ok(format!(
            "<symheap.Array {} {shape} in the {space} space of PE {}>",
            self.dtype.name, self.pe
        ))
    }

    fn __len__(&self) -> PyResult<usize> {
        self.shape.first().copied().ok_or_else(|| PyTypeError::new_err("the array has no axis"))
    }

    /// Returns a view of one index of the first axis, or of a slice of it that has no step.
    fn __getitem__(&self, index: &Bound<PyAny>) -> PyResult<Self> {
        let (rows, mut shape) = (self.__len__()? as isize, self.shape.clone());
        let first = if let Ok(slice) = index.cast::<PySlice>() {
            let slice = slice.indices(rows)?;
            if slice.step != 1 {
                return Err(PyIndexError::new_err("a view with a step would not be contiguous"));
            }
            shape[0] = slice.slicelength;
            slice.start
        } else {
            let index: isize = index.extract()?;
            if !(-rows..rows).contains(&index) {
                return Err(PyIndexError::new_err(format!(
                    "index {index} is out of range for length {rows}"
                )));
            }
            shape.remove(0);
            index.rem_euclid(rows)
        };
        let offset = first as usize * product(&self.shape[1..]) * self.dtype.size;
        Ok(Self { at: self.at + offset, own: self.own + offset, ..self.shaped(shape, self.dtype) })
    }

    /// Returns a view with another shape. One axis may be -1, and its length is then inferred.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, py: Python, shape: &Bound<PyTuple>) -> PyResult<Self> {
        let sides: Vec<isize> = shape.extract().or_else(|_| shape.get_item(0)?.extract())?;
        let given = sides.iter().filter(|&&side| side != -1).map(|&side| side as usize);
        let rest = self.len.checked_div(product(&given.collect::<Vec<_>>())).unwrap_or(0);
        let shape: Vec<_> =
            sides.iter().map(|&side| if side == -1 { rest } else { side as usize }).collect();
        if product(&shape) != self.len || sides.iter().any(|&side| side < -1) {
            let message = format!("{} elements cannot have the shape {sides:?}", self.len);
            return Err(Call::new(py, "reshape").invalid(message));
        }
        Ok(self.shaped(shape, self.dtype))
    }

    /// Returns a view of the same bytes as another type. The length of the last axis is adjusted.
    fn view(&self, dtype: &Bound<PyAny>) -> PyResult<Self> {
        let (call, mut shape) = (Call::new(dtype.py(), "view"), self.shape.clone());
        let dtype = dtype_of(&call, dtype)?;
        let row = shape.last().unwrap_or(&1) * self.dtype.size;
        if let Some(last) = shape.last_mut() {
            *last = row / dtype.size;
        }
        let view = self.shaped(shape, dtype);
        if view.nbytes() != self.nbytes() || !self.at.is_multiple_of(dtype.size) {
            return Err(call.invalid(format!(
                "{row} bytes at {:#x} are not whole elements of {}",
                self.at, dtype.name
            )));
        }
        Ok(view)
    }

    /// Returns a view of PE `pe`'s array, which is valid for loads and stores until `finalize`.
    fn peer(&self, py: Python, pe: c_int) -> PyResult<Self> {
        let call = Call::new(py, "peer");
        match invoke!(call.with_gil(), team_ptr(TEAM_WORLD, self.own, pe))? {
            0 if self.len > 0 => {
                Err(call.invalid(format!("PE {pe} does not have the array, or is on another node")))
            }
            at => Ok(Self { at, pe, ..self.clone() }),
        }
    }

    /// Returns a view that kernels take as GPU memory, so that a launch does not copy a host array.
    fn for_kernels(&self, py: Python) -> PyResult<Self> {
        let call = Call::new(py, "for_kernels");
        let gpu = invoke!(call.without_gil(), open_gpu(-1))?;
        Ok(Self { gpu: (gpu >= 0).then_some(gpu), ..self.clone() })
    }

    /// Waits until this PE's GPU is idle, and copies the array into a new NumPy array.
    fn to_numpy<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, array) = (this.py(), this.get());
        if array.gpu.is_none() && !job::is_initialized(py)? {
            return Self::__array__(this, None, Some(true));
        }
        let copy = helper(py, "new_numpy")?.call1((array.shape_tuple(py)?, array.dtype.name))?;
        job::wait_for_gpu(py, "to_numpy", None)?;
        rma::get(&copy, array.as_own(py)?.as_any(), array.pe, None, None).map(|()| copy)
    }

    /// Waits until this PE's GPU is idle, and overwrites the array with `values`, which are
    /// broadcast as in NumPy. Raises for a value that the array's type cannot hold.
    fn copy_from(&self, values: &Bound<PyAny>) -> PyResult<()> {
        let py = values.py();
        let values = helper(py, "as_numpy")?.call1((
            "copy_from",
            values,
            self.shape_tuple(py)?,
            self.dtype.name,
        ))?;
        job::wait_for_gpu(py, "copy_from", None)?;
        rma::put(self.as_own(py)?.as_any(), &values, self.pe, None, None)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = this.get();
        if array.gpu.is_some() {
            return Err(PyTypeError::new_err(
                "NumPy cannot see GPU memory: `to_numpy` makes a copy",
            ));
        }
        let bytes = Self {
            shape: vec![array.nbytes()],
            len: array.nbytes(),
            dtype: DType::BYTE,
            ..array.clone()
        };
        helper(this.py(), "numpy_view")?.call1((
            bytes,
            array.shape_tuple(this.py())?,
            array.dtype.name,
            dtype,
            copy,
        ))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        // NumPy falls back to `__array__` for the types that this interface cannot name.
        export::interface(py, self, self.gpu.is_none() && self.dtype.letter != 'V')
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        export::interface(py, self, self.gpu.is_some() && self.dtype.letter != 'V')
    }

    #[pyo3(signature = (stream = None, *, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request =
            dlpark::python::ExportRequest::parse(stream.as_ref(), max_version, dl_device, copy)?;
        dlpark::python::export_dlpack(self, py, request)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpark::python::DlpackExporter::device(self);
        (device.device_type.0, device.device_id)
    }
}

impl Array {
    /// Returns the calling PE's own array, which is how a transfer names a peer's.
    fn as_own<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Self>> {
        Bound::new(py, Self { at: self.own, ..self.clone() })
    }
}
