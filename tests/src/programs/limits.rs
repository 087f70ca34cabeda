//! Calls that go past a limit.

use symheap::{Context, ErrorKind, Host, Launch, Result};

use crate::kernels::basics as kernels;

/// The expected kind of error, part of its message, and the calls that cause it.
type Case = (ErrorKind, &'static str, fn(&Context) -> Result<()>);

pub const OF_CALLS: [Case; 10] = [
    (ErrorKind::OutOfMemory, "a PE's heap ends at", |ctx| {
        ctx.alloc_in::<u8, Host>(512 << 30).map(drop)
    }),
    (ErrorKind::Invalid, "a power of two up to 4 GiB", |ctx| {
        one_too_many(1, |i| ctx.world().alloc_aligned::<u8, Host>(4 << 30 << i, 1))
    }),
    (ErrorKind::Limit, "too many teams", |ctx| {
        one_too_many(1008, |_| ctx.world().split_strided(0, 1, 2))
    }),
    // A PE starts with one stream.
    (ErrorKind::Limit, "too many streams", |ctx| one_too_many(31, |_| ctx.create_stream())),
    (ErrorKind::Invalid, "has a context already", |_| Context::init().map(drop)),
    (ErrorKind::Invalid, "its sides go from 1 to", |ctx| launch(ctx, Launch::new((1, 65536), 1))),
    (ErrorKind::Invalid, "its sides go from 1 to", |ctx| launch(ctx, Launch::new(1, 1025))),
    (ErrorKind::Limit, "threads in a block", |ctx| launch(ctx, Launch::new(1, (33, 32)))),
    (ErrorKind::Limit, "a cluster has at most 16 blocks", |ctx| {
        launch(ctx, Launch::new((9, 2), 1).cluster((9, 2)))
    }),
    (ErrorKind::Limit, "bytes of shared memory", |ctx| {
        launch(ctx, Launch::new(1, 1).shared_bytes((227 << 10) + 1))
    }),
];

/// Fails with the error of case `number`.
pub fn main(number: usize, pes: usize) -> Result<()> {
    let (kind, _, calls) = OF_CALLS[number];
    let check = |error: &symheap::Error| assert_eq!(error.kind(), kind, "{error}");
    symheap::run(pes, |ctx| Ok(calls(ctx).inspect_err(check)?)).map(drop)
}

fn one_too_many<T>(most: usize, make: impl Fn(usize) -> Result<T>) -> Result<()> {
    let _all: Vec<_> = (0..most).map(|i| make(i).expect("that many are allowed")).collect();
    make(most).map(drop)
}

fn launch(ctx: &Context, launch: Launch) -> Result<()> {
    ctx.load(kernels::set_flag)?.launch(launch, (ctx.alloc(1)?.at(0),))
}
