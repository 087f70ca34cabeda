//! Loading libsymheap.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use symheap_abi::{FunctionTable, LAYOUT};

static TABLE: OnceLock<&FunctionTable> = OnceLock::new();

/// Returns the function table of the loaded library.
#[inline]
pub fn library() -> &'static FunctionTable {
    TABLE.get().expect("the package loads the library first")
}

/// Uses the libsymheap that the process has, or else the one at `path`.
#[pyfunction]
fn load(path: Vec<u8>) -> PyResult<()> {
    let path = CString::new(path)?;
    // SAFETY: the names are C strings, and the library is never unloaded. Every version exports the
    // function, and its table begins with the version and one more word.
    let (table, version) = unsafe {
        let mut library =
            libc::dlopen(c"libsymheap.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
        }
        let found = (!library.is_null()).then(|| libc::dlsym(library, c"symheap_core".as_ptr()));
        let Some(function) = found.filter(|function| !function.is_null()) else {
            let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            return Err(PyImportError::new_err(format!("cannot load libsymheap: {why}")));
        };
        let table =
            std::mem::transmute::<*mut _, extern "C" fn() -> &'static FunctionTable>(function)();
        (table, CStr::from_ptr(table.version).to_string_lossy())
    };
    if version != env!("CARGO_PKG_VERSION") {
        return Err(PyImportError::new_err(format!(
            "the process has loaded libsymheap {version}, and this package is {}: import symheap first",
            env!("CARGO_PKG_VERSION")
        )));
    }
    if table.layout != LAYOUT {
        return Err(PyImportError::new_err(format!(
            "the process has loaded another build of libsymheap {version}, whose interface differs from this package's: import symheap first"
        )));
    }
    TABLE.get_or_init(|| table);
    Ok(())
}

crate::functions!(load);
