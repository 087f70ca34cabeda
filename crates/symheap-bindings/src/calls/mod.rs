//! The one table of calls.
//!
//! A row is a signature and a body. In them `@` is a type's name and `T` the type, `#` is where a
//! sized form has its size, and `$` is the element's size in bytes. `SITE` describes the function to
//! the core, and `CTX` is its context. `BITS` and `VALUE` turn a `T` into a word and back.
//!
//! A row that kernels have also has a body for them, which calls leaves. There `...` is the PE's
//! handle, `SCOPE` says which threads call, `PE` is the world's number for `pe`, `^` is the type as
//! Rust names it, and `~` is the size of the units in which it is copied.

mod collective;
mod nvshmem;
mod one_sided;
mod untyped;

use collective::{movement, reductions};
use nvshmem::{extensions, nvshmem};
use one_sided::{atomics, transfers, waits};
use symheap_device::abi::Call;
use untyped::{memory, untyped};

/// Functions that differ only in their type or context.
#[derive(Clone, Default)]
pub struct Family {
    pub signature: String,
    pub body: String,
    /// With none, and no `sizes`, it is one function.
    pub classes: u32,
    /// A type must be in one of these too, if there is any.
    pub within: u32,
    pub sizes: &'static [&'static str],
    /// Whether each function has a twin that takes a context.
    pub has_ctx: bool,
    /// Whether C11 and C++ have it under its name without the type.
    pub is_generic: bool,
    pub op: u32,
    pub call: u32,
    pub returns_at_once: bool,
    /// For the headers, on the default context: an expression that is `there` unless the library
    /// must be called, and what to do then.
    pub inline: Option<(String, String)>,
    /// What it does in a kernel.
    pub device: Option<String>,
    pub is_device_only: bool,
    /// Whether a warp or a block can make the call too.
    pub has_scopes: bool,
    /// Whether the draft specification has such forms, in which one thread acts for the others.
    pub is_led: bool,
    /// Whether NVSHMEM's interface has it, with `nv` before its name. It has all that kernels have.
    pub in_nvshmem: bool,
    /// Whether it is no extension there, though it is one here.
    pub is_standard_in_nvshmem: bool,
    /// Whether the draft specification has another call of its name.
    pub is_redefined_by_draft: bool,
    /// Whether in NVSHMEM's interface it first readies the GPUs, if the PEs have chosen them.
    pub readies: bool,
}

fn row(signature: impl Into<String>, body: impl Into<String>) -> Family {
    Family { signature: signature.into(), body: body.into(), ..Family::default() }
}

impl Family {
    fn of(self, classes: u32) -> Self {
        Self { classes, is_generic: true, ..self }
    }

    fn typed_only(self) -> Self {
        Self { is_generic: false, ..self }
    }

    fn sized(self, sizes: &'static [&'static str]) -> Self {
        Self { sizes, ..self }
    }

    fn ctx(self) -> Self {
        Self { has_ctx: true, ..self }
    }

    fn op(self, op: u32) -> Self {
        Self { op, ..self }
    }

    fn call(self, call: Call) -> Self {
        Self { call: call as u32, ..self }
    }

    fn inline(self, there: impl Into<String>, body: impl Into<String>) -> Self {
        Self { inline: Some((there.into(), body.into())), ..self }
    }

    fn device(self, body: impl Into<String>) -> Self {
        let body = body.into();
        Self { has_scopes: body.contains("SCOPE"), device: Some(body), in_nvshmem: true, ..self }
    }

    fn device_only(self) -> Self {
        Self { is_device_only: true, ..self }
    }

    fn led(self) -> Self {
        Self { is_led: true, ..self }
    }

    fn in_nvshmem(self) -> Self {
        Self { in_nvshmem: true, ..self }
    }

    fn standard_in_nvshmem(self, is_standard_in_nvshmem: bool) -> Self {
        Self { is_standard_in_nvshmem, ..self }
    }

    fn readies(self) -> Self {
        Self { readies: true, ..self }
    }

    fn at_once(self, returns_at_once: bool) -> Self {
        Self { returns_at_once, ..self }
    }
}

const BITS: &[&str] = &["8", "16", "32", "64", "128"];
const BITS_AND_MEM: &[&str] = &["8", "16", "32", "64", "128", "mem"];
const STREAM: &str = "shmemx_stream_t stream";

pub fn all() -> Vec<Family> {
    [
        untyped(),
        memory(),
        transfers(),
        atomics(),
        waits(),
        movement(),
        reductions(),
        extensions(),
        nvshmem(),
    ]
    .concat()
}
