//! What a generated function tells the core about itself.

use std::ffi::{CStr, c_int};

use crate::abi::{Text, Trouble};
use crate::runtime::Runtime;
use crate::{exit, invalid, origin};
use symheap_core::base::ReduceOp;
use symheap_core::job::Caller;
use symheap_core::{Error, ErrorKind, Result};
use symheap_device::abi::{AmoOp, Call, Code, DataType};
use symheap_device::{Cmp, Signal};

pub use crate::abi::Site;

impl Caller for Site {
    fn name(&self) -> &str {
        Site::name(self)
    }

    fn site(&self) -> Option<String> {
        if self.takes_errors() { origin::in_python() } else { origin::in_c() }
    }
}

impl Site {
    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name)
            .ok()
            .and_then(|name| name.to_str().ok())
            .unwrap_or("?")
    }

    /// Runs a call. Unless the site takes errors, one ends the job.
    #[inline(always)]
    pub fn run<T: Default>(&self, call: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
        self.run_unseen(|runtime| runtime.pe.within(self, || call(runtime)))
    }

    /// The same for a call that never waits for a peer, and takes less time than noting its name.
    #[inline(always)]
    pub fn run_quick<T: Default>(&self, call: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
        #[cold]
        #[inline(never)]
        fn observed<T: Default>(
            site: &Site,
            call: impl FnOnce(&'static Runtime) -> Result<T>,
        ) -> T {
            site.run(call)
        }
        match Runtime::get() {
            Some(runtime) if runtime.pe.is_observed => observed(self, call),
            _ => self.run_unseen(call),
        }
    }

    /// The same for a query, which is in no trace either.
    #[inline(always)]
    pub fn run_unseen<T: Default>(&self, call: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
        match Runtime::get().map(call) {
            Some(Ok(value)) => return value,
            Some(Err(error)) => self.fail(error),
            None if self.takes_errors() => {
                self.fail(invalid("the process is in no job: call `symheap.init` first"))
            }
            None => exit::uninitialised(self),
        }
        T::default()
    }

    #[inline]
    pub fn takes_errors(&self) -> bool {
        self.report.is_some()
    }

    /// Gives the site `error` if it takes errors, and otherwise ends the job.
    #[cold]
    pub fn fail(&self, error: Error) {
        let Some(report) = self.report else { exit::fail(self.name(), error) };
        let pe = Runtime::get().map(|runtime| &runtime.pe);
        let error = if let Some(pe) = pe { pe.job.cause_of(error) } else { error };
        let trouble = match (error.kind(), pe.and_then(|pe| pe.job.failure())) {
            (ErrorKind::Invalid, _) => Trouble::Invalid,
            (ErrorKind::OutOfMemory, _) => Trouble::OutOfMemory,
            (ErrorKind::Limit, _) => Trouble::Limit,
            (ErrorKind::Unavailable, _) => Trouble::Unavailable,
            (ErrorKind::Aborted, Some(failure)) if failure.on_purpose => {
                Trouble::Exit(failure.status)
            }
            (ErrorKind::Aborted, _) => Trouble::Aborted,
            _ => Trouble::System,
        };
        let text = match (trouble, error.pe().or(pe.map(|pe| pe.me))) {
            (Trouble::Aborted, _) => format!("the job has ended: {error}"),
            (_, Some(pe)) => format!("PE {pe}: {}: {}", self.name(), error.message()),
            (_, None) => format!("{}: {error}", self.name()),
        };
        report(trouble, Text::new(&text));
    }

    /// Whether a call that has a status for `error` must pass it on all the same.
    pub fn passes_on(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Aborted || self.takes_errors()
    }

    #[inline]
    pub fn kind(&self) -> DataType {
        DataType::from_code(self.kind).expect("the table gives the call a number type")
    }

    #[inline]
    pub fn update(&self) -> AmoOp {
        AmoOp::from_code(self.op).expect("the table gives the call an atomic operation")
    }

    #[inline]
    pub fn call(&self) -> Call {
        Call::from_code(self.call).expect("the table gives the call a collective")
    }

    #[inline(always)]
    pub fn reduce_op(&self) -> ReduceOp {
        let code = Code::from_code(self.op).expect("the table gives the call an operator");
        match (DataType::from_code(self.kind), self.combine) {
            (Some(kind), _) => ReduceOp::new(kind, code),
            (None, Some(combine)) => ReduceOp::long_double(code, combine),
            (None, None) => ReduceOp::complex(self.size == 16, code),
        }
    }

    /// The size of `count` elements. One that overflows fits no buffer.
    #[inline]
    pub fn bytes(&self, count: usize) -> usize {
        count.saturating_mul(self.size as usize)
    }
}

#[inline]
pub fn comparison(cmp: c_int) -> Result<Cmp> {
    Cmp::from_code(cmp as u32).ok_or_else(|| invalid(format!("{cmp} is not a SHMEM_CMP_ constant")))
}

#[inline]
pub fn signal(op: c_int, value: u64) -> Result<Signal> {
    Signal::from_code(op, value)
        .ok_or_else(|| invalid(format!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")))
}
