//! Checks the kernels of `kernels::language` against the host's own computations.

use symheap::device::{AtomicInteger, AtomicNumber, Instantiated, Number};
use symheap::{Context, Launch, Op, ProgramResult, bf16, f16};

use crate::kernels::language::{self as kernels, Particle};

pub fn run(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, one) = (ctx.my_pe(), ctx.n_pes(), Launch::new(1, 1));
    let (particles, sent) =
        (ctx.alloc(1)?, Particle { position: [1.0, 2.0, 3.0], id: 9, mass: 0.5 });
    ctx.load(kernels::pass_on)?.launch(one, (&particles, sent))?;
    ctx.barrier_all()?;
    assert_eq!(particles.to_vec()?, [Particle { id: ((me + pes - 1) % pes) as u32, ..sent }]);

    let (results, x, y) = (ctx.alloc(1)?, 1.3 + me as f32, 2.7);
    ctx.load(kernels::floats)?.launch(one, (&results, x, y))?;
    for (i, (got, wanted)) in
        results.to_vec()?[0].into_iter().zip(kernels::methods(x, y)).enumerate()
    {
        let tolerance = if i < 7 { 2e-7 } else { 1e-15 };
        assert!(
            (got - wanted).abs() <= tolerance * wanted.abs(),
            "method {i}: {got}, not {wanted}"
        );
    }

    reductions::<i32, 1>(ctx, |n| n as i32)?;
    reductions::<u64, 3>(ctx, |n| n as u64)?;
    reductions::<f16, 3>(ctx, |n| f16::from_f32(n as f32))?;
    reductions::<bf16, 1>(ctx, |n| bf16::from_f32(n as f32))?;
    reductions::<f64, 3>(ctx, |n| n as f64)?;
    integer_atomics(ctx, |n| n as u32, i64::from)?;
    integer_atomics(ctx, |n| n - 40, |n| n)?;
    float_atomics(ctx, [0.5, 20.5].map(f16::from_f32))?;
    float_atomics(ctx, [0.5, 20.5].map(bf16::from_f32))?;
    float_atomics(ctx, [1, 41].map(f32::from_bits))?;
    float_atomics(ctx, [0.5f64, 20.5])?;
    histogram(ctx)
}

fn reductions<T: Number + PartialEq, const N: usize>(
    ctx: &Context,
    of: fn(usize) -> T,
) -> ProgramResult<()>
where
    kernels::reductions<T, N>: Instantiated,
{
    let kernel = ctx.load(kernels::reductions::<T, N>)?;
    for threads in [1, 21, 32, 77, 1024] {
        let numbers = Vec::from_iter((0..threads).map(|i| (i * 37 + 5) % 61));
        let values = ctx.alloc_from(&Vec::from_iter(numbers.iter().map(|&n| [of(n); N])))?;
        let results = ctx.alloc(threads)?;
        kernel.launch(Launch::new(1, threads), (&results, &values))?;
        let (sum, most) = (numbers.iter().sum(), numbers.iter().copied().max().unwrap_or(0));
        let warps = numbers.chunks(32).flat_map(|warp| warp.iter().map(|_| warp.iter().sum()));
        let expected = Vec::from_iter(warps.map(|of_warp| [of_warp, sum, most].map(of)));
        assert!(
            results.to_vec()? == expected,
            "{} on {threads} threads",
            std::any::type_name::<T>()
        );
    }
    Ok(())
}

fn integer_atomics<T: AtomicInteger>(
    ctx: &Context,
    of: fn(i64) -> T,
    wide: fn(T) -> i64,
) -> ProgramResult<()>
where
    kernels::integer_atomics<T>: Instantiated,
{
    let values = Vec::from_iter((0..70).map(|i| of((i * 37 + 5) % 61 * 4 + 1)));
    let (results, input) = (ctx.alloc(8)?, ctx.alloc_from(&values)?);
    ctx.load(kernels::integer_atomics::<T>)?.launch(Launch::new(1, 70), (&results, &input))?;
    let fold = |op: fn(i64, i64) -> i64| values.iter().copied().map(wide).fold(wide(values[0]), op);
    let ops: [fn(i64, i64) -> i64; 6] =
        [|a, b| a + b, |a, b| a & b, |a, b| a | b, |a, b| a ^ b, i64::min, i64::max];
    let expected = ops.map(fold).into_iter().chain([wide(values[9]); 2]);
    assert_eq!(Vec::from_iter(results.to_vec()?.into_iter().map(wide)), Vec::from_iter(expected));
    Ok(())
}

fn float_atomics<T: AtomicNumber + PartialEq>(
    ctx: &Context,
    [value, total]: [T; 2],
) -> ProgramResult<()>
where
    kernels::float_atomics<T>: Instantiated,
{
    let (result, kernel) = (ctx.alloc(1)?, ctx.load(kernels::float_atomics::<T>)?);
    kernel.launch(Launch::new(1, 40).shared_bytes(8), (&result, value))?;
    assert!(result.to_vec()? == [total], "{}", std::any::type_name::<T>());
    Ok(())
}

fn histogram(ctx: &Context) -> ProgramResult<()> {
    let bytes_of = |pe: usize| (0..5000).map(move |i| (i * i / 7 + pe * 31) as u8);
    let mut expected = [0; 16];
    (0..ctx.n_pes()).flat_map(bytes_of).for_each(|byte| expected[usize::from(byte / 16)] += 1);
    let (counts, bytes) = (ctx.alloc(16)?, ctx.alloc_from(&Vec::from_iter(bytes_of(ctx.my_pe())))?);
    ctx.load(kernels::histogram::<16>)?.launch_collective(Launch::new(3, 96), (&counts, &bytes))?;
    assert_eq!(counts.to_vec()?, expected);
    ctx.world().reduce(&counts, &counts, Op::Sum)?;
    assert_eq!(counts.to_vec()?, expected.map(|count| count * ctx.n_pes() as u32));
    Ok(())
}

/// The host prints the same lines as the kernel's first thread. With `FAILS`, every thread then panics.
pub fn print<const FAILS: bool>(ctx: &Context) -> ProgramResult<()> {
    if ctx.my_pe() == 0 {
        crate::lines!(println, 7);
    }
    let launch = if FAILS { Launch::new(1, 1) } else { Launch::new(4, 200) };
    ctx.load(kernels::print)?.launch(launch, (7, u32::from(FAILS)))?;
    Ok(ctx.synchronize()?)
}
