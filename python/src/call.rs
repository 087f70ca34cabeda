//! One call of the core: its site, the GIL, signals and errors.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::{PyTypeInfo, import_exception};

use crate::abi::{Core, Site, Text, Trouble};
use crate::dtype::DType;
use crate::library::core;
use crate::stream::Stream;

import_exception!(symheap._errors, Error);
import_exception!(symheap._errors, AbortedError);
import_exception!(symheap._errors, InvalidError);
import_exception!(symheap._errors, LimitError);
import_exception!(symheap._errors, OutOfMemoryError);
import_exception!(symheap._errors, UnavailableError);

/// `SHMEM_CTX_DEFAULT`.
pub const DEFAULT: usize = 1;

/// For messages. It is negative before the first `init`.
pub static PE: AtomicI32 = AtomicI32::new(-1);
/// Calls that are under way without the GIL.
pub static BLOCKED: AtomicUsize = AtomicUsize::new(0);
/// Whether the job is on several machines, so that any call may wait.
pub static IS_MULTI_NODE: AtomicBool = AtomicBool::new(false);
pub static IS_FORKED: AtomicBool = AtomicBool::new(false);
/// Set while a thread frees what the others' calls would use.
pub static IS_ENDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TROUBLE: Cell<Option<(Trouble, String)>> = const { Cell::new(None) };
    /// What a signal's handler has raised during the call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    /// In a call without the GIL: when signals were last looked at, if they were.
    static LOOKED: Cell<Option<Option<Instant>>> = const { Cell::new(None) };
}

extern "C" fn report(trouble: Trouble, text: Text) {
    TROUBLE.set(Some((trouble, text.string())));
}

/// Asked by a wait that has gone to sleep. It runs Python's signal handlers.
pub extern "C" fn is_interrupted() -> bool {
    const EVERY: Duration = Duration::from_millis(20);
    let Some(looked) = LOOKED.get() else { return false };
    let mut raised = RAISED.take();
    if raised.is_none() && looked.is_none_or(|looked| looked.elapsed() > EVERY) {
        raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        LOOKED.set(Some(Some(Instant::now())));
    }
    let answer = raised.is_some();
    RAISED.set(raised);
    answer
}

/// Asked by a wait that is being reported: the innermost line that is not of this package.
pub extern "C" fn locate(text: &mut [u8; 256]) -> usize {
    let find = |py: Python| {
        let package = py.import("symheap")?.getattr("__path__")?.get_item(0)?.to_string() + "/";
        let mut frame = py.import("sys")?.call_method0("_getframe")?;
        loop {
            let file = frame.getattr("f_code")?.getattr("co_filename")?.to_string();
            if !file.starts_with(&package) {
                return PyResult::Ok(format!("{file}:{}", frame.getattr("f_lineno")?));
            }
            frame = frame.getattr("f_back")?;
        }
    };
    let site = Python::try_attach(|py| find(py).ok()).flatten().unwrap_or_default();
    let site = &site.as_bytes()[site.ceil_char_boundary(site.len().saturating_sub(text.len()))..];
    text[..site.len()].copy_from_slice(site);
    site.len()
}

pub struct Call<'py> {
    pub py: Python<'py>,
    pub site: Site,
    pub name: &'py str,
    /// Whether peers depend on it, so that the job ends if a signal cuts it short.
    pub is_binding: bool,
    /// Whether it follows nvshmem4py in leaving out the elements that do not fit.
    pub truncates: bool,
    /// A stream that it has waited for.
    pub awaited: Cell<Option<Stream>>,
}

impl<'py> Call<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>, name: &'py str) -> Self {
        let mut site = Site {
            size: 1,
            kind: u32::MAX,
            op: 0,
            call: 0,
            blocks: true,
            name: [0; _],
            combine: None,
            report: Some(report),
        };
        site.name[..name.len()].copy_from_slice(name.as_bytes());
        Self { py, site, name, is_binding: true, truncates: false, awaited: Cell::new(None) }
    }

    pub fn set_type(&mut self, dtype: DType) {
        self.site.size = dtype.size as u32;
        self.site.kind = dtype.kind.map_or(u32::MAX, |kind| kind as u32);
    }

    /// An error that names the PE and the call.
    #[cold]
    pub fn error<E: PyTypeInfo>(&self, message: impl Display) -> PyErr {
        PyErr::new::<E, _>(match PE.load(Relaxed) {
            ..0 => format!("{}: {message}", self.name),
            pe => format!("PE {pe}: {}: {message}", self.name),
        })
    }

    #[cold]
    pub fn invalid(&self, message: impl Display) -> PyErr {
        self.error::<InvalidError>(message)
    }

    /// Makes a call that is over at once.
    #[inline(always)]
    pub fn quick<T>(&self, call: impl FnOnce(&Core, &Site) -> T) -> PyResult<T> {
        self.check_process()?;
        let value = call(core(), &self.site);
        self.outcome().map(|()| value)
    }

    /// Makes a call that may wait, without the GIL.
    #[inline(always)]
    pub fn slow<T: Send>(&self, call: impl FnOnce(&Core, &Site) -> T + Send) -> PyResult<T> {
        self.check_process()?;
        // A signal's handler may make a call inside a call.
        let (site, outer) = (&self.site, LOOKED.replace(Some(None)));
        BLOCKED.fetch_add(1, Relaxed);
        let value = self.py.detach(|| call(core(), site));
        BLOCKED.fetch_sub(1, Relaxed);
        LOOKED.set(outer);
        let outcome = self.outcome();
        RAISED.take().map_or(outcome, |raised| Err(self.interrupted(raised))).map(|()| value)
    }

    /// The one or the other. Beside other threads, taking the GIL again may cost milliseconds.
    #[inline(always)]
    pub fn run<T: Send>(
        &self,
        is_quick: bool,
        call: impl FnOnce(&Core, &Site) -> T + Send,
    ) -> PyResult<T> {
        if is_quick && !IS_MULTI_NODE.load(Relaxed) { self.quick(call) } else { self.slow(call) }
    }

    #[inline(always)]
    fn check_process(&self) -> PyResult<()> {
        match (IS_FORKED.load(Relaxed), IS_ENDING.load(Relaxed)) {
            (true, _) => Err(self.invalid("a forked child is not a PE")),
            (_, true) if self.name != "finalize" => Err(self.invalid("`finalize` is under way")),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn outcome(&self) -> PyResult<()> {
        TROUBLE.take().map_or(Ok(()), |(trouble, text)| Err(Self::exception(trouble, text)))
    }

    #[cold]
    fn interrupted(&self, raised: PyErr) -> PyErr {
        if self.is_binding {
            let why = format!("was interrupted in {}", self.name);
            // SAFETY: it has no precondition.
            unsafe { (core().abort)(&self.site, Text::new(&why), 130, false) };
        }
        raised
    }

    #[cold]
    fn exception(trouble: Trouble, text: String) -> PyErr {
        match trouble {
            Trouble::Invalid => InvalidError::new_err(text),
            Trouble::OutOfMemory => OutOfMemoryError::new_err(text),
            Trouble::Limit => LimitError::new_err(text),
            Trouble::Unavailable => UnavailableError::new_err(text),
            Trouble::System => Error::new_err(text),
            Trouble::Aborted => AbortedError::new_err(text),
            Trouble::Exit(status) => PySystemExit::new_err(status),
        }
    }
}

/// Calls a function of the core whose arguments are valid whatever they are, or have been checked.
macro_rules! invoke {
    ($call:ident.$how:ident($($is_quick:expr)?), $function:ident($($argument:expr),*)) => {
        // SAFETY: the core checks handles, PE numbers and symmetric addresses. Any other address
        // is that of an operand, which was checked for its length, or of a variable.
        $call.$how($($is_quick,)? |core, site| unsafe { (core.$function)(site, $($argument),*) })
    };
}
pub(crate) use invoke;
