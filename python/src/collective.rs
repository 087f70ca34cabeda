//! Collectives. Counts come from the arrays.

use pyo3::prelude::*;
use symheap_device::abi::{Call as Which, Code};

use crate::abi::{Data, Team};
use crate::call::{Call, Stream, invoke};
use crate::operand::{Operand, Use};

#[inline]
fn make(
    mut call: Call,
    which: Which,
    team: Team,
    data: Option<&Data>,
    stream: Option<Stream>,
) -> PyResult<()> {
    call.site.call = which as u32;
    match stream {
        Some(stream) => invoke!(call.slow(), on_stream(team, data, stream.raw())),
        None => invoke!(call.slow(), on_team(team, data)),
    }
    .map(drop)
}

macro_rules! meetings {
    ($($name:ident($($team:ident)?): $which:ident, $doc:literal;)*) => {$(
        #[doc = $doc]
        #[pyfunction]
        #[pyo3(signature = ($($team,)? *, stream = None))]
        fn $name(py: Python, $($team: Team,)? stream: Option<Stream>) -> PyResult<()> {
            make(Call::new(py, stringify!($name)), Which::$which, 0 $(| $team)?, None, stream)
        }
    )*};
}

meetings! {
    sync(team): Sync, "Waits for the team's other members.";
    sync_all(): Sync, "Waits for all other PEs.";
    barrier(team): Barrier, "Completes this PE's transfers, and waits for the team's other members.";
    barrier_all(): Barrier, "Completes this PE's transfers, and waits for all other PEs.";
}

/// What a collective has besides its arrays.
enum More<'a> {
    Nothing,
    Operator(&'a str),
    Root(isize),
    /// The two strides, and the count.
    Strides([isize; 2], usize),
}

fn operator(call: &Call, name: &str, dst: &Operand) -> PyResult<Code> {
    const NAMES: [&str; 7] = ["sum", "prod", "min", "max", "and", "or", "xor"];
    let code =
        NAMES.iter().position(|&known| known == name).and_then(|code| Code::from_code(code as u32));
    let code =
        code.ok_or_else(|| call.invalid(format!("`op` is {name:?}, and not one of {NAMES:?}")))?;
    let (holds, wanted) = match code {
        Code::Sum | Code::Prod => (dst.dtype.kind.is_some() || dst.dtype.letter == 'c', "a number"),
        Code::Min | Code::Max => (dst.dtype.kind.is_some(), "an integer or a float"),
        _ => (dst.dtype.is_integer(), "an integer"),
    };
    dst.expect_type(call, holds, format_args!("{wanted} for {name:?}")).map(|()| code)
}

#[inline]
fn on_data<'py>(
    mut call: Call<'py>,
    which: Which,
    team: Team,
    objects: [&Bound<'py, PyAny>; 2],
    more: More,
    stream: Option<Stream>,
) -> PyResult<()> {
    let (dst, src) = call.pair(objects, [Use::Share; 2])?;
    // The core refuses a team that this PE is not in.
    let members = invoke!(call.quick(), team_n_pes(team))?.max(1) as usize;
    let mut data = Data { dst: dst.at, src: src.at, count: dst.len.min(src.len), more: [0; 2] };
    match which {
        Which::ReduceScatter => {
            data.count = dst.len;
            src.expect_len(&call, members * dst.len)?;
        }
        Which::Fcollect => {
            data.count = src.len;
            dst.expect_len(&call, members * src.len)?;
        }
        Which::Alltoall => {
            data.count = src.len / members;
            dst.expect_len(&call, members * data.count)?;
        }
        // The core checks the total against this.
        Which::Collect => (data.count, data.more) = (src.len, [1, dst.bytes() as isize]),
        _ => {}
    }
    match more {
        More::Nothing => {}
        More::Operator(name) => call.site.op = operator(&call, name, &dst)? as u32,
        More::Root(root) => data.more[0] = root,
        More::Strides(strides, count) => {
            (data.count, data.more) = (count, strides);
            for (side, stride) in [&dst, &src].into_iter().zip(strides) {
                let span =
                    |last: usize| last.saturating_mul(stride.max(1) as usize).saturating_add(1);
                side.expect_len(
                    &call,
                    count.saturating_mul(members).checked_sub(1).map_or(0, span),
                )?;
            }
        }
    }
    if stream.is_none() {
        src.await_producer(&call)?;
        if dst.on_gpu != src.on_gpu || dst.stream.is_none() || dst.stream != src.stream {
            dst.await_producer(&call)?;
        }
    }
    make(call, which, team, Some(&data), stream)
}

macro_rules! on_data {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident: $ty:ty $(= $default:tt)?),*): $which:ident, $more:expr;)*) => {
        $(
            $(#[$doc])*
            #[pyfunction]
            #[pyo3(signature = (team, dst, src, $($parameter $(= $default)?,)* *, stream = None))]
            fn $name<'py>(team: Team, dst: &Bound<'py, PyAny>, src: &Bound<'py, PyAny>, $($parameter: $ty,)* stream: Option<Stream>) -> PyResult<()> {
                on_data(Call::new(dst.py(), stringify!($name)), Which::$which, team, [dst, src], $more, stream)
            }
        )*
        crate::functions!($($name)* sync sync_all barrier barrier_all);
    };
}

on_data! {
    /// Combines the members' `src` into each one's `dst`, as many elements as the shorter has.
    reduce(op: &str): Reduce, More::Operator(op);
    /// Combines the members' `src`, and gives each member one part of the size of `dst`.
    reducescatter(op: &str): ReduceScatter, More::Operator(op);
    /// Gives each member the total of the members up to it, itself included.
    inscan(op: &str = "sum"): Inscan, More::Operator(op);
    /// Gives each member the total of the members before it, and the first zeros.
    exscan(op: &str = "sum"): Exscan, More::Operator(op);
    /// Copies the `src` of member `root` to every member's `dst`.
    broadcast(root: isize = 0): Broadcast, More::Root(root);
    /// Joins the members' `src`, which are of one size, in each one's `dst`.
    fcollect(): Fcollect, More::Nothing;
    /// Joins the members' `src`, which may differ in size, in each one's `dst`.
    collect(): Collect, More::Nothing;
    /// Sends each member an equal part of `src`, and joins those that arrive in `dst`.
    alltoall(): Alltoall, More::Nothing;
    /// An `alltoall` of `count` elements for each member, which lie a stride apart.
    alltoalls(dst_stride: isize, src_stride: isize, count: usize): Alltoalls, More::Strides([dst_stride, src_stride], count);
}
