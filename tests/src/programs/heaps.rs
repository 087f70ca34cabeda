//! Allocation, growth, reuse and the host's transfers, in both spaces.

use symheap::{Context, Device, ErrorKind, Host, Launch, ProgramResult, Space};

use super::{assert_error, is_multi_node};
use crate::kernels::basics as kernels;

pub fn run(ctx: &Context) -> ProgramResult<()> {
    in_space::<Device>(ctx, "device")?;
    in_space::<Host>(ctx, "host")?;
    drop_in_flight(ctx)
}

fn in_space<S: Space>(ctx: &Context, name: &str) -> ProgramResult<()> {
    let kept = ctx.alloc_in::<u64, S>(3)?;
    kept.copy_from(&[1, 2, ctx.my_pe() as u64])?;
    refusals::<S>(ctx, name)?;
    growth::<S>(ctx)?;
    reuse::<S>(ctx)?;
    transfers::<S>(ctx)?;
    assert_eq!(kept.to_vec()?, [1, 2, ctx.my_pe() as u64]);
    Ok(())
}

fn refusals<S: Space>(ctx: &Context, name: &str) -> ProgramResult<()> {
    let heap = format!("the {name} heap cannot grow");
    // The device heap is smaller by its control block, and the host heap in a multi-node job.
    let end = format!(
        "a PE's heap ends at {}",
        match name {
            "device" => 509,
            _ if is_multi_node(ctx) => 493,
            _ => 51,
        }
    );
    // These sizes exceed the memory, the address space, and the range of `usize`.
    assert_error(
        ctx.alloc_in::<u8, S>(490 << 30),
        ErrorKind::OutOfMemory,
        &["PE ", &heap, "490.0 GiB", "in use", "free"],
    );
    assert_error(
        ctx.alloc_in::<u8, S>(1 << 50),
        ErrorKind::OutOfMemory,
        &["PE ", &heap, "1.0 PiB", &end],
    );
    assert_error(
        ctx.alloc_in::<u64, S>(usize::MAX),
        ErrorKind::OutOfMemory,
        &["PE ", &heap, "128.0 EiB"],
    );
    if name == "device" && ctx.n_pes() == 8 && symheap::device_count()? == 1 {
        // On a large GPU the first PEs succeed, and must release their memory again.
        assert_error(ctx.alloc_in::<u8, S>(60 << 30), ErrorKind::OutOfMemory, &[&heap, "60.0 GiB"]);
    }
    if ctx.n_pes() > 1 {
        let uneven = ctx.alloc_in::<u32, S>(if ctx.my_pe() == 1 { 6 } else { 5 });
        assert_error(
            uneven,
            ErrorKind::Invalid,
            &["PE 0 asks for 5 elements of 4 bytes", "PE 1 asks for 6"],
        );
    }
    Ok(())
}

/// Peers can access buffers that need new chunks or span several. The memory is then released.
fn growth<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, next) = (ctx.my_pe(), (ctx.my_pe() + 1) % ctx.n_pes());
    for _ in 0..2 {
        let buffers = [0, 1, 3 << 18, 5 << 18, 3 << 20].map(|len| ctx.alloc_in::<u32, S>(len));
        let buffers = buffers.into_iter().collect::<Result<Vec<_>, _>>()?;
        for (buffer, mark) in buffers.iter().zip(0..) {
            assert!(
                buffer.to_vec()?.iter().all(|&value| value == 0)
                    && (buffer.as_ptr() as usize).is_multiple_of(256)
            );
            ctx.barrier_all()?;
            ctx.put(buffer, &vec![100 * next as u32 + mark; buffer.len()], next)?;
        }
        ctx.barrier_all()?;
        for (buffer, mark) in buffers.iter().zip(0..) {
            assert!(buffer.to_vec()?.iter().all(|&value| value == 100 * me as u32 + mark));
        }
        // The first trim releases what the heap mapped in advance.
        assert!(ctx.trim()? < 16 << 20 && ctx.trim()? == 0);
        assert_eq!(ctx.g(buffers[4].at((3 << 20) - 1), next)?, 100 * next as u32 + 4);
        drop(buffers);
        assert!(ctx.trim()? >= 16 << 20);
    }
    Ok(())
}

/// A block is reused only after every PE has dropped it, in any order.
fn reuse<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let mut buffers =
        (0..40).map(|_| ctx.alloc_in::<u8, S>(1000)).collect::<Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = buffers.iter().map(|buffer| buffer.as_ptr()).collect();
    buffers.iter().try_for_each(|buffer| buffer.copy_from(&[9; 1000]))?;
    fastrand::Rng::with_seed(ctx.my_pe() as u64).shuffle(&mut buffers);
    if ctx.my_pe() > 0 {
        buffers.clear();
    }
    let meanwhile = ctx.alloc_in::<u8, S>(1000)?;
    assert!(!addresses.contains(&meanwhile.as_ptr()));
    drop(buffers);
    // The smallest holes are filled first.
    let again = (0..60).map(|_| ctx.alloc_in::<u8, S>(1000)).collect::<Result<Vec<_>, _>>()?;
    let reused = again.iter().find(|buffer| addresses.contains(&buffer.as_ptr()));
    assert_eq!(reused.map(|buffer| buffer.to_vec()).transpose()?, Some(vec![0; 1000]));
    Ok(())
}

fn transfers<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (me, pes) = (ctx.my_pe(), ctx.n_pes());
    let (buffer, ours) = (ctx.alloc_in::<usize, S>(2 * pes)?, [me, me * me]);
    ctx.scope(|scope| {
        (0..pes).try_for_each(|pe| scope.put(buffer.slice(2 * me..2 * me + 2), &ours, pe))
    })?;
    ctx.barrier_all()?;
    let mut copies = vec![vec![0; 2 * pes]; pes];
    ctx.scope(|scope| {
        copies.iter_mut().enumerate().try_for_each(|(pe, copy)| scope.get(copy, &buffer, pe))
    })?;
    assert_eq!(copies, vec![(0..pes).flat_map(|pe| [pe, pe * pe]).collect::<Vec<_>>(); pes]);

    let blamed = format!("PE {me}: ");
    assert_error(
        ctx.p(buffer.at(0), 1, pes),
        ErrorKind::Invalid,
        &[&blamed, &format!("PE {pes} is out of range for a job of {pes}")],
    );
    assert_error(
        ctx.get(&mut [0; 3], buffer.slice(..2), 0),
        ErrorKind::Invalid,
        &[&blamed, "has 2 elements and the destination has 3"],
    );
    assert_error(buffer.copy_from(&[]), ErrorKind::Invalid, &[&blamed, "has 0 elements"]);
    Ok(ctx.barrier_all()?)
}

/// A buffer that is dropped while a kernel uses it is not reallocated before that kernel ends.
fn drop_in_flight(ctx: &Context) -> ProgramResult<()> {
    let (kernel, first) = (ctx.load(kernels::fill_late)?, ctx.alloc(64)?);
    let address = first.as_ptr();
    kernel.launch(Launch::new(1, 1), (&first, 7))?;
    drop(first);
    let second = ctx.alloc::<u8>(64)?;
    assert_eq!((second.as_ptr(), second.to_vec()?), (address, vec![0; 64]));
    Ok(())
}
