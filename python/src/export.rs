//! Exports an array to other libraries, through the array interfaces and DLPack.

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Array;

/// Builds `__array_interface__` or `__cuda_array_interface__`, which have the same form.
pub fn interface<'py>(
    py: Python<'py>,
    array: &Array,
    applies: bool,
) -> PyResult<Bound<'py, PyDict>> {
    if !applies {
        return Err(PyAttributeError::new_err("the interface is not for this memory or this type"));
    }
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, &array.shape)?)?;
    interface.set_item("typestr", format!("<{}{}", array.dtype.letter, array.dtype.size))?;
    interface.set_item("data", (array.at, false))?;
    Ok(interface)
}

impl Array {
    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let mut tensor = Dynamic::compact(self.shape.as_slice())
            .initialize_as::<M>(Arc::new(self.owner.clone()))
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let dtype =
            DLDataType { code: self.dtype.dlpack, bits: 8 * self.dtype.size as u8, lanes: 1 };
        tensor.set_data(self.at as _).set_device(self.device()).set_dtype(dtype);
        // SAFETY: the tensor's context keeps the block alive, and the block covers the shape.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for Array {
    fn device(&self) -> DLDevice {
        self.gpu.map_or(DLDevice::CPU, DLDevice::cuda)
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// An array has no stream of its own, so there is nothing to synchronise.
    fn prepare_export(&self, _: Python, _: &ExportRequest) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _: Python) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _: Python) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}
