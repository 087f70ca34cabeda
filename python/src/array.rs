//! The data of a symmetric array. Its Python methods are in `array_methods`.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use crate::call::IS_FORKED;
use crate::dtype::DType;
use crate::library::library;

/// Counts the live blocks in the job's memory file. Joining the job again would clear them.
pub static BLOCKS: AtomicUsize = AtomicUsize::new(0);

/// Keeps an array's memory alive.
pub enum Owner {
    /// A reference to a block of the library. It keeps the block's heap mapped after `finalize`.
    AllocationRef {
        reference: usize,
        /// Whether the block is counted in [`BLOCKS`].
        is_counted: bool,
    },
    Other {
        _array: Py<PyAny>,
    },
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let &mut Self::AllocationRef { reference, is_counted } = self
            && !IS_FORKED.load(Relaxed)
        {
            BLOCKS.fetch_sub(is_counted.into(), Relaxed);
            // SAFETY: the library made this reference, and `drop` releases it only once.
            unsafe { (library().release)(reference) };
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
    /// The address of the same element on the calling PE. It differs from `at` in a peer's view.
    pub own: usize,
    /// The PE that owns the memory.
    #[pyo3(get)]
    pub pe: c_int,
    pub shape: Vec<usize>,
    /// The number of elements.
    #[pyo3(get, name = "size")]
    pub len: usize,
    pub dtype: DType,
    pub on_device: bool,
    /// The CUDA device that the array interfaces and DLPack report, if any.
    pub gpu: Option<c_int>,
}

/// Returns the number of elements of `shape`. It saturates.
pub fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &side| product.saturating_mul(side))
}

impl Array {
    /// Returns a view of the same memory with another shape and type.
    pub fn shaped(&self, shape: Vec<usize>, dtype: DType) -> Self {
        Self { len: product(&shape), shape, dtype, owner: self.owner.clone(), ..*self }
    }
}
