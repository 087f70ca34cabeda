//! Symmetric arrays.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySlice, PyTuple};

use crate::call::{Call, IS_FORKED, PE, invoke};
use crate::dtype::DType;
use crate::export;
use crate::foreign::helper;
use crate::library::core;

/// The live blocks that lie in the job's memory file, which joining the job again clears.
pub static BLOCKS: AtomicUsize = AtomicUsize::new(0);

/// What keeps an array's memory.
pub enum Owner {
    /// The core's hold of a block, and after `finalize` of the heap that it is in.
    AllocationRef {
        hold: usize,
        /// Whether it is one of the [`BLOCKS`].
        is_counted: bool,
    },
    Other {
        _array: Py<PyAny>,
    },
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let &mut Self::AllocationRef { hold, is_counted } = self
            && !IS_FORKED.load(Relaxed)
        {
            BLOCKS.fetch_sub(is_counted.into(), Relaxed);
            // SAFETY: the core gave the hold, and gets it back once.
            unsafe { (core().release)(hold) };
        }
    }
}

/// A C-contiguous array in symmetric memory, or a view of one.
///
/// NumPy, CuPy, PyTorch, Numba and CuTe see it without a copy. Its memory is used again once all
/// PEs have dropped it and its views, in any order.
#[pyclass(frozen, weakref, module = "symheap")]
#[derive(Clone)]
pub struct Array {
    /// `None` for memory that the program has registered.
    pub owner: Option<Arc<Owner>>,
    /// The address of the first element.
    #[pyo3(get, name = "address")]
    pub at: usize,
    /// That of this PE's, which differs in a view of a peer's.
    pub own: usize,
    /// The PE whose memory it is.
    #[pyo3(get)]
    pub pe: c_int,
    pub shape: Vec<usize>,
    /// The number of elements.
    #[pyo3(get, name = "size")]
    pub len: usize,
    pub dtype: DType,
    pub on_device: bool,
    /// The GPU that other libraries are told it is on.
    pub gpu: Option<c_int>,
}

pub fn dtype_of(call: &Call, dtype: &Bound<PyAny>) -> PyResult<DType> {
    let name: String = helper(call.py, "dtype_name")?.call1((dtype,))?.extract()?;
    DType::named(&name)
        .ok_or_else(|| call.error::<PyTypeError>(format!("`dtype` cannot be {name}")))
}

pub fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &side| product.saturating_mul(side))
}

#[pymethods]
impl Array {
    /// Its length along each axis.
    #[getter(shape)]
    fn sides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of its element type, such as `"float32"`.
    #[getter(dtype)]
    fn dtype_name(&self) -> &str {
        self.dtype.name
    }

    /// Its size in bytes.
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
        let (shape, space) = (self.sides(py)?, self.space());
        Ok(format!(
            "<symheap.Array {} {shape} in the {space} space of PE {}>",
            self.dtype.name, self.pe
        ))
    }

    fn __len__(&self) -> PyResult<usize> {
        self.shape.first().copied().ok_or_else(|| PyTypeError::new_err("the array has no axis"))
    }

    /// A view of one place, or of a slice with no step, of the first axis.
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

    /// A view with another shape, of which one side may be -1.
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

    /// A view of the same bytes as another type. The last axis changes its length to suit.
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

    /// A view of PE `pe`'s array, which loads and stores reach until `finalize`.
    fn peer(&self, py: Python, pe: c_int) -> PyResult<Self> {
        let call = Call::new(py, "peer");
        match invoke!(call.quick(), team_ptr(0, self.own, pe))? {
            0 if self.len > 0 => {
                Err(call
                    .invalid(format!("PE {pe} does not have the array, or is on another machine")))
            }
            at => Ok(Self { at, pe, ..self.clone() }),
        }
    }

    /// The same memory as kernels take it. A host array is then not copied for a launch.
    fn for_kernels(&self, py: Python) -> PyResult<Self> {
        let call = Call::new(py, "for_kernels");
        let gpu = invoke!(call.slow(), open_gpu(-1))?;
        Ok(Self { gpu: (gpu >= 0).then_some(gpu), ..self.clone() })
    }

    /// A copy in a new NumPy array, once this PE's GPU has done all its work.
    fn to_numpy<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, array) = (this.py(), this.get());
        if array.gpu.is_none() && !crate::job::is_initialized(py)? {
            return Self::__array__(this, None, Some(true));
        }
        let copy = helper(py, "new_numpy")?.call1((array.sides(py)?, array.dtype.name))?;
        crate::job::wait_for_gpu(py, "to_numpy", None)?;
        crate::transfer::get(&copy, array.own(py)?.as_any(), array.pe, None, None).map(|()| copy)
    }

    /// Overwrites it with `values`, broadcast as by NumPy, once this PE's GPU has done all its
    /// work. It raises for a value that the array's type cannot hold.
    fn copy_from(&self, values: &Bound<PyAny>) -> PyResult<()> {
        let py = values.py();
        let values = helper(py, "as_numpy")?.call1((
            "copy_from",
            values,
            self.sides(py)?,
            self.dtype.name,
        ))?;
        crate::job::wait_for_gpu(py, "copy_from", None)?;
        crate::transfer::put(self.own(py)?.as_any(), &values, self.pe, None, None)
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
            array.sides(this.py())?,
            array.dtype.name,
            dtype,
            copy,
        ))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        // Through `__array__`, NumPy gets the types that the interface has no name for.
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
    fn shaped(&self, shape: Vec<usize>, dtype: DType) -> Self {
        Self { len: product(&shape), shape, dtype, owner: self.owner.clone(), ..*self }
    }

    fn own<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Self>> {
        Bound::new(py, Self { at: self.own, ..self.clone() })
    }

    pub fn new(
        call: &Call,
        at: usize,
        shape: Vec<usize>,
        dtype: DType,
        on_device: bool,
    ) -> PyResult<Self> {
        let gpu = on_device.then(|| invoke!(call.slow(), open_gpu(-1))).transpose()?;
        let (len, pe, gpu) = (product(&shape), PE.load(Relaxed), gpu.filter(|&gpu| gpu >= 0));
        Ok(Self { owner: None, at, own: at, pe, shape, len, dtype, on_device, gpu })
    }
}
