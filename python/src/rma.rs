//! Puts and gets, and their ordering.

use std::ffi::c_int;

use pyo3::prelude::*;
use symheap_abi::{CTX_DEFAULT, Ctx};
use symheap_device::Signal;

use crate::call::{Call, invoke};
use crate::dtype::DType;
use crate::operand::{Operand, Types, Use};
use crate::scalar::Role;
use crate::stream::Stream;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// Copies up to this size keep the GIL, since releasing it takes about as long as they do.
const QUICK_BYTES: usize = 8 << 10;
const NUMBERS: Types = (|dtype| dtype.native.is_some(), "an integer or a float");

impl Call<'_> {
    /// Returns the context of a one-sided call. Calls on a stream can only use the default context.
    #[inline]
    pub fn context(&self, stream: Option<Stream>, ctx: Option<Ctx>) -> PyResult<Ctx> {
        match (stream, ctx) {
            (Some(_), Some(_)) => Err(self.invalid("a call has a `stream` or a `ctx`, not both")),
            _ => Ok(ctx.unwrap_or(CTX_DEFAULT)),
        }
    }

    /// Converts the value of the signal operation `op`.
    #[inline]
    pub fn signal_value(&self, value: &Bound<PyAny>, op: c_int) -> PyResult<u64> {
        let adds = matches!(Signal::from_code(op, 0), Some(Signal::Add(_)));
        self.bits("signal_val", value, DType::WORD, if adds { Role::Addend } else { Role::Value })
    }
}

/// Converts the operands of a put or a get. Without a `stream`, it waits until they are ready.
#[inline]
fn operands<'a, 'py>(
    call: &mut Call<'py>,
    is_put: bool,
    objects: [Object<'a, 'py>; 2],
    stream: Option<Stream>,
) -> PyResult<(Operand<'a, 'py>, Operand<'a, 'py>)> {
    let usage = if is_put { [Use::Modify, Use::Read] } else { [Use::Write, Use::Share] };
    let (dst, src) = call.pair(objects, usage)?;
    let local = if is_put { &src } else { &dst };
    // Another library may free its array as soon as we return, so such a transfer must block.
    call.site.blocks |= !local.is_ours;
    call.order(stream, dst.on_gpu || src.on_gpu)?;
    if stream.is_none() {
        local.await_producer(call)?;
    }
    Ok((dst, src))
}

#[inline]
fn transfer<'py>(
    mut call: Call<'py>,
    is_put: bool,
    objects: [Object<'_, 'py>; 2],
    signal: Option<(Object<'_, 'py>, Object<'_, 'py>, c_int)>,
    pe: c_int,
    stream: Option<Stream>,
    ctx: Option<Ctx>,
) -> PyResult<()> {
    let ctx = call.context(stream, ctx)?;
    let (dst, src) = operands(&mut call, is_put, objects, stream)?;
    let (to, from, len) = (dst.at, src.at, call.count(&dst, &src)?);
    let mut is_quick = !dst.on_gpu && !src.on_gpu && len * dst.dtype.size <= QUICK_BYTES;
    let (mut word, mut value, mut op) = (None, 0, 0);
    if let Some((signal_var, signal_val, signal_op)) = signal {
        let found = call.word("signal_var", signal_var, Use::Modify)?;
        if found.on_gpu && !dst.on_gpu && !src.on_gpu {
            call.order(stream, true)?;
        }
        is_quick &= !found.on_gpu;
        (word, value, op) = (Some(found.at), call.signal_value(signal_val, signal_op)?, signal_op);
    }
    match (stream, word) {
        (Some(stream), _) => invoke!(
            call.without_gil(),
            transfer_on_stream(is_put, to, from, len, word.as_ref(), value, op, pe, stream.raw())
        ),
        (None, Some(word)) => {
            invoke!(call.run(is_quick), put_signal(ctx, to, from, len, word, value, op, pe))
        }
        (None, None) if is_put => invoke!(call.run(is_quick), put(ctx, to, from, len, pe)),
        (None, None) => invoke!(call.run(is_quick), get(ctx, to, from, len, pe)),
    }
}

macro_rules! contiguous {
    ($($(#[$doc:meta])* $name:ident: $is_put:literal, $blocks:literal $(, $var:ident $val:ident $op:ident)?;)*) => {$(
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = (dst, src, $($var, $val, $op,)? pe, *, stream = None, ctx = None))]
        pub fn $name<'py>(
            dst: &Bound<'py, PyAny>,
            src: &Bound<'py, PyAny>,
            $($var: &Bound<'py, PyAny>, $val: &Bound<'py, PyAny>, $op: c_int,)?
            pe: c_int,
            stream: Option<Stream>,
            ctx: Option<Ctx>,
        ) -> PyResult<()> {
            let mut call = Call::new(dst.py(), stringify!($name));
            call.site.blocks = $blocks;
            transfer(call, $is_put, [dst, src], None$(.or(Some(($var, $val, $op))))?, pe, stream, ctx)
        }
    )*};
}

contiguous! {
    /// Copies `src` to the symmetric `dst` on PE `pe`, which has room for all of it.
    put: true, true;
    /// Starts a `put`, which `quiet` or a barrier completes.
    put_nbi: true, false;
    /// Copies the symmetric `src` on PE `pe` to `dst`, which has room for all of it.
    get: false, true;
    /// Starts a `get`, which `quiet` or a barrier completes.
    get_nbi: false, false;
    /// Does a `put`, and then sets or adds to `signal_var` on the same PE.
    put_signal: true, true, signal_var signal_val signal_op;
    /// Starts a `put_signal`.
    put_signal_nbi: true, false, signal_var signal_val signal_op;
}

/// The transfers of `symheap.core`, which copy as many elements as the shorter array has.
#[pyfunction]
fn truncating_transfer<'py>(
    is_put: bool,
    dst: &Bound<'py, PyAny>,
    src: &Bound<'py, PyAny>,
    signal: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>, c_int)>,
    pe: c_int,
    stream: Option<Stream>,
) -> PyResult<()> {
    let name = match signal {
        Some(_) => "put_signal",
        None if is_put => "put",
        None => "get",
    };
    let call = Call { truncates: true, ..Call::new(dst.py(), name) };
    let signal = signal.as_ref().map(|(word, value, op)| (word, value, *op));
    transfer(call, is_put, [dst, src], signal, pe, stream, None)
}

macro_rules! strided {
    ($($(#[$doc:meta])* $name:ident: $is_put:literal;)*) => {$(
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = (dst, src, dst_stride, src_stride, count, pe, *, block = 1, stream = None, ctx = None))]
        fn $name<'py>(
            dst: &Bound<'py, PyAny>,
            src: &Bound<'py, PyAny>,
            dst_stride: isize,
            src_stride: isize,
            count: usize,
            pe: c_int,
            block: usize,
            stream: Option<Stream>,
            ctx: Option<Ctx>,
        ) -> PyResult<()> {
            let call = Call::new(dst.py(), stringify!($name));
            strided(call, $is_put, [dst, src], [dst_stride, src_stride], [count, block], pe, stream, ctx)
        }
    )*};
}

strided! {
    /// Strided put of `count` blocks of `block` elements. The strides are in elements, start to
    /// start.
    iput: true;
    /// Strided get of `count` blocks of `block` elements. The strides are in elements, start to
    /// start.
    iget: false;
}

fn strided<'py>(
    mut call: Call<'py>,
    is_put: bool,
    objects: [Object<'_, 'py>; 2],
    [dst_stride, src_stride]: [isize; 2],
    [count, block]: [usize; 2],
    pe: c_int,
    stream: Option<Stream>,
    ctx: Option<Ctx>,
) -> PyResult<()> {
    let ctx = call.context(stream, ctx)?;
    let (dst, src) = operands(&mut call, is_put, objects, stream)?;
    for (name, side, stride) in [("dst_stride", &dst, dst_stride), ("src_stride", &src, src_stride)]
    {
        if stride < 1 || (stride as usize) < block {
            return Err(
                call.invalid(format!("`{name}` is {stride}, which is below 1 or below `block`"))
            );
        }
        let span = |last: usize| last.saturating_mul(stride as usize).saturating_add(block);
        side.expect_len(&call, count.checked_sub(1).map_or(0, span))?;
    }
    let (to, from) = (dst.at, src.at);
    match stream {
        Some(_) if block != 1 => Err(call.invalid("on a stream, `block` is 1")),
        Some(stream) => invoke!(
            call.without_gil(),
            strided_on_stream(is_put, to, from, dst_stride, src_stride, count, pe, stream.raw())
        ),
        None => invoke!(
            call.without_gil(),
            strided(ctx, is_put, to, from, dst_stride, src_stride, block, count, pe)
        ),
    }
}

/// Stores `value` in the first element of the symmetric `dst` on PE `pe`.
#[pyfunction]
#[pyo3(signature = (dst, value, pe, *, stream = None, ctx = None))]
fn p<'py>(
    dst: &Bound<'py, PyAny>,
    value: &Bound<'py, PyAny>,
    pe: c_int,
    stream: Option<Stream>,
    ctx: Option<Ctx>,
) -> PyResult<()> {
    let mut call = Call::new(dst.py(), "p");
    let (ctx, dst) = (call.context(stream, ctx)?, call.element("dst", dst, NUMBERS, Use::Modify)?);
    let (at, bits) = (dst.at, call.bits("value", value, dst.dtype, Role::Value)?);
    call.order(stream, dst.on_gpu)?;
    match stream {
        Some(stream) => invoke!(call.without_gil(), p_on_stream(at, bits, pe, stream.raw())),
        None => invoke!(call.run(!dst.on_gpu), p(ctx, at, bits, pe)),
    }
}

/// Returns the first element of the symmetric `src` on PE `pe`.
#[pyfunction]
#[pyo3(signature = (src, pe, *, ctx = None))]
fn g(src: &Bound<PyAny>, pe: c_int, ctx: Option<Ctx>) -> PyResult<Py<PyAny>> {
    let mut call = Call::new(src.py(), "g");
    let src = call.element("src", src, NUMBERS, Use::Share)?;
    call.order(None, src.on_gpu)?;
    let at = src.at;
    src.dtype
        .number(call.py, invoke!(call.run(!src.on_gpu), g(ctx.unwrap_or(CTX_DEFAULT), at, pe))?)
}

/// Delivers this PE's earlier puts, signals and atomics before its later ones.
#[pyfunction]
#[pyo3(signature = (*, ctx = None))]
fn fence(py: Python, ctx: Option<Ctx>) -> PyResult<()> {
    let call = Call::new(py, "fence");
    call.order(None, true)?;
    invoke!(call.without_gil(), fence(ctx.unwrap_or(CTX_DEFAULT)))
}

/// Completes this PE's earlier transfers, signals and atomics.
#[pyfunction]
#[pyo3(signature = (*, stream = None, ctx = None))]
fn quiet(py: Python, stream: Option<Stream>, ctx: Option<Ctx>) -> PyResult<()> {
    let call = Call::new(py, "quiet");
    call.order(stream, true)?;
    match (stream, call.context(stream, ctx)?) {
        (Some(stream), _) => invoke!(call.without_gil(), quiet_on_stream(stream.raw())),
        (None, ctx) => invoke!(call.without_gil(), quiet(ctx)),
    }
}

/// Completes at least this PE's transfers, signals and atomics to the PEs in `pes`.
#[pyfunction]
#[pyo3(signature = (pes, *, ctx = None))]
fn pe_quiet(py: Python, pes: Vec<c_int>, ctx: Option<Ctx>) -> PyResult<()> {
    let call = Call::new(py, "pe_quiet");
    call.order(None, true)?;
    invoke!(call.without_gil(), pe_quiet(ctx.unwrap_or(CTX_DEFAULT), pes.as_ptr(), pes.len()))
}

crate::functions!(
    put put_nbi get get_nbi put_signal put_signal_nbi iput iget p g fence quiet pe_quiet
    truncating_transfer
);
