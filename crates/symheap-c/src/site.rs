//! What a generated function tells the core about itself.

use std::ffi::{CStr, c_int};

use symheap::device::abi::{Call, Code, Kind, Update};
use symheap::internal::{Combine, Folder};
use symheap::{Cmp, Error, Result, Signal};

use crate::runtime::Runtime;
use crate::{exit, invalid};

/// `struct site` of the generated source.
#[repr(C)]
pub struct Site {
    /// Of an element.
    pub size: u32,
    /// A [`Kind`], if the type is one.
    kind: u32,
    /// An [`Update`], a [`Code`], or for waits on several words: all, any or some.
    pub op: u32,
    call: u32,
    /// Whether the call blocks: it is not a test or an `_nbi` form.
    pub blocks: bool,
    name: [u8; 55],
    /// For `long double`.
    combine: Option<Combine>,
}

impl Site {
    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name)
            .ok()
            .and_then(|name| name.to_str().ok())
            .unwrap_or("?")
    }

    /// Runs a call that has no way to report an error, which therefore ends the job.
    #[inline(always)]
    pub fn run<T>(&self, call: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
        match Runtime::get().map(call) {
            Some(Ok(value)) => value,
            Some(Err(error)) => self.fail(error),
            None => exit::uninitialised(self),
        }
    }

    #[cold]
    pub fn fail(&self, error: Error) -> ! {
        exit::fail(self.name(), error)
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        Kind::from_code(self.kind).expect("the table gives the call a number type")
    }

    #[inline]
    pub fn update(&self) -> Update {
        Update::from_code(self.op).expect("the table gives the call an atomic operation")
    }

    #[inline]
    pub fn call(&self) -> Call {
        Call::from_code(self.call).expect("the table gives the call a collective")
    }

    #[inline]
    pub fn folder(&self) -> Folder {
        let code = Code::from_code(self.op).expect("the table gives the call an operator");
        match (Kind::from_code(self.kind), self.combine) {
            (Some(kind), _) => Folder::new(kind, code),
            (None, Some(combine)) => Folder::long_double(code, combine),
            (None, None) => Folder::complex(self.size == 16, code),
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
    let all = [Cmp::Eq, Cmp::Ne, Cmp::Gt, Cmp::Le, Cmp::Lt, Cmp::Ge];
    all.get(cmp as usize)
        .copied()
        .ok_or_else(|| invalid(format!("{cmp} is not a SHMEM_CMP_ constant")))
}

#[inline]
pub fn signal(op: c_int, value: u64) -> Result<Signal> {
    match op {
        9 => Ok(Signal::Set(value)),
        10 => Ok(Signal::Add(value)),
        _ => Err(invalid(format!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD"))),
    }
}
