//! One call into libsymheap: its call site, the GIL, signals and exceptions.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::{PyTypeInfo, import_exception};
use symheap_abi::{ByteSlice, ErrorCode, FunctionTable, Site};

use crate::dtype::DType;
use crate::library::library;
use crate::stream::Stream;

import_exception!(symheap._errors, Error);
import_exception!(symheap._errors, AbortedError);
import_exception!(symheap._errors, InvalidError);
import_exception!(symheap._errors, LimitError);
import_exception!(symheap._errors, OutOfMemoryError);
import_exception!(symheap._errors, UnavailableError);

/// This PE's number, for error messages. It is negative before the first `init`.
pub static PE: AtomicI32 = AtomicI32::new(-1);
/// Counts the calls that are running with the GIL released.
pub static BLOCKED: AtomicUsize = AtomicUsize::new(0);
/// Whether the job spans several nodes, in which case any call may block.
pub static IS_MULTI_NODE: AtomicBool = AtomicBool::new(false);
/// Whether this process is a forked child of a PE.
pub static IS_FORKED: AtomicBool = AtomicBool::new(false);
/// Set while `finalize` frees the state that other threads' calls would use.
pub static IS_ENDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The error that the library has reported for the current call.
    static ERROR: Cell<Option<(ErrorCode, String)>> = const { Cell::new(None) };
    /// The exception that a signal handler has raised during the current call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    /// Set during a call that must not take the GIL.
    pub static WITHOUT_PYTHON: Cell<bool> = const { Cell::new(false) };
    /// `Some` during a call without the GIL. It holds the time of the last check for signals.
    static SIGNALS_CHECKED: Cell<Option<Option<Instant>>> = const { Cell::new(None) };
}

extern "C" fn report(code: ErrorCode, text: ByteSlice) {
    ERROR.set(Some((code, text.string())));
}

/// Runs Python's signal handlers, and returns whether one raised. Sleeping waits poll this.
pub extern "C" fn is_interrupted() -> bool {
    const EVERY: Duration = Duration::from_millis(20);
    let Some(checked) = SIGNALS_CHECKED.get() else { return false };
    let mut raised = RAISED.take();
    if raised.is_none() && checked.is_none_or(|checked| checked.elapsed() > EVERY) {
        raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        SIGNALS_CHECKED.set(Some(Some(Instant::now())));
    }
    let answer = raised.is_some();
    RAISED.set(raised);
    answer
}

/// Writes the `file:line` of the program's call to `text`, for a hang report.
pub extern "C" fn locate(text: &mut [u8; 256]) -> usize {
    let find = |py: Python| py.import("symheap._sites")?.call_method0("describe")?.extract();
    let attached = (!WITHOUT_PYTHON.get()).then(|| Python::try_attach(|py| find(py).ok()));
    let site: String = attached.flatten().flatten().unwrap_or_default();
    let site = &site.as_bytes()[site.ceil_char_boundary(site.len().saturating_sub(text.len()))..];
    text[..site.len()].copy_from_slice(site);
    site.len()
}

/// The state of one Python call, which may call the library several times.
pub struct Call<'py> {
    pub py: Python<'py>,
    pub site: Site,
    pub name: &'py str,
    /// Whether other PEs wait for this call, so that the job must end if a signal interrupts it.
    pub has_waiting_peers: bool,
    /// Whether elements that do not fit are dropped, as in nvshmem4py, instead of raising.
    pub truncates: bool,
    /// The stream that the call has already synchronised with.
    pub awaited: Cell<Option<Stream>>,
}

/// The site of the call `name`, whose errors become exceptions.
#[inline(always)]
pub fn site_of(name: &str) -> Site {
    let mut site = Site {
        size: 1,
        dtype: u32::MAX,
        op: 0,
        call: 0,
        blocks: true,
        name: [0; _],
        combine: None,
        report: Some(report),
    };
    site.name[..name.len()].copy_from_slice(name.as_bytes());
    site
}

impl<'py> Call<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>, name: &'py str) -> Self {
        let site = site_of(name);
        Self { py, site, name, has_waiting_peers: true, truncates: false, awaited: Cell::new(None) }
    }

    pub fn set_type(&mut self, dtype: DType) {
        self.site.size = dtype.size as u32;
        self.site.dtype = dtype.native.map_or(u32::MAX, |kind| kind as u32);
    }

    /// Builds an exception whose message names the PE and the call.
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

    /// Runs a library function that returns at once, and keeps the GIL.
    #[inline(always)]
    pub fn with_gil<T>(&self, call: impl FnOnce(&FunctionTable, &Site) -> T) -> PyResult<T> {
        self.check_process()?;
        let value = call(library(), &self.site);
        self.outcome().map(|()| value)
    }

    /// Runs a library function that may block, with the GIL released.
    #[inline(always)]
    pub fn without_gil<T: Send>(
        &self,
        call: impl FnOnce(&FunctionTable, &Site) -> T + Send,
    ) -> PyResult<T> {
        self.check_process()?;
        // A signal handler may make a nested call, so the outer call's state is restored
        // afterwards.
        let (site, outer) = (&self.site, SIGNALS_CHECKED.replace(Some(None)));
        BLOCKED.fetch_add(1, Relaxed);
        let value = self.py.detach(|| call(library(), site));
        BLOCKED.fetch_sub(1, Relaxed);
        SIGNALS_CHECKED.set(outer);
        let outcome = self.outcome();
        RAISED.take().map_or(outcome, |raised| Err(self.interrupted(raised))).map(|()| value)
    }

    /// Keeps the GIL if the call `is_quick` and the job has one node. When other threads run,
    /// taking the GIL back can cost milliseconds.
    #[inline(always)]
    pub fn run<T: Send>(
        &self,
        is_quick: bool,
        call: impl FnOnce(&FunctionTable, &Site) -> T + Send,
    ) -> PyResult<T> {
        if is_quick && !IS_MULTI_NODE.load(Relaxed) {
            self.with_gil(call)
        } else {
            self.without_gil(call)
        }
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
        ERROR.take().map_or(Ok(()), |(code, text)| Err(Self::exception(code, text)))
    }

    #[cold]
    fn interrupted(&self, raised: PyErr) -> PyErr {
        if self.has_waiting_peers {
            let why = format!("was interrupted in {}", self.name);
            // SAFETY: `abort` only reads the site and the message, and both outlive the call.
            unsafe { (library().abort)(&self.site, ByteSlice::new(&why), 130, false) };
        }
        raised
    }

    #[cold]
    fn exception(code: ErrorCode, text: String) -> PyErr {
        match code {
            ErrorCode::Invalid => InvalidError::new_err(text),
            ErrorCode::OutOfMemory => OutOfMemoryError::new_err(text),
            ErrorCode::Limit => LimitError::new_err(text),
            ErrorCode::Unavailable => UnavailableError::new_err(text),
            ErrorCode::System => Error::new_err(text),
            ErrorCode::Aborted => AbortedError::new_err(text),
            ErrorCode::Exit(status) => PySystemExit::new_err(status),
        }
    }
}

/// Calls a function of the library, for a [`Call`] or for `(py, name)`. Local addresses among the
/// arguments must have been checked.
macro_rules! invoke {
    (($py:expr, $name:literal).$how:ident(), $($rest:tt)*) => {{
        let call = Call::new($py, $name);
        invoke!(call.$how(), $($rest)*)
    }};
    ($call:ident.$how:ident($($is_quick:expr)?), $function:ident($($argument:expr),*)) => {
        // SAFETY: the library checks handles, PE numbers and symmetric addresses. Every other
        // address is a local variable, or an operand whose length the caller has checked.
        $call.$how($($is_quick,)? |library, site| unsafe { (library.$function)(site, $($argument),*) })
    };
}
pub(crate) use invoke;
