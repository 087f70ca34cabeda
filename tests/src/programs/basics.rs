//! Kernel launches and the CUDA intrinsics.

use symheap::device::Dim3;
use symheap::{
    Context, ErrorKind, FunctionAttribute, Host, Launch, LaunchAttribute, ProgramResult, Space, Sym,
};

use super::{assert_error, parity};
use crate::kernels::basics::{self as kernels, EXACT, TABLE, exact};

pub fn run(ctx: &Context) -> ProgramResult<()> {
    indices(ctx)?;
    shared_memory(ctx)?;
    shuffles(ctx)?;
    math(ctx)?;
    parameters(ctx)?;
    single_elements(ctx, &ctx.alloc(8)?)?;
    single_elements(ctx, &ctx.alloc_in::<_, Host>(8)?)?;
    // Compute Sanitizer may block all threads' CUDA calls until this test's waiting kernel has ended.
    if std::env::var_os("SUITE_SANITIZER").is_none() {
        streams(ctx)?;
    }
    collective_launch(ctx)?;
    refused_launches(ctx)
}

fn indices(ctx: &Context) -> ProgramResult<()> {
    let (grid, block, cluster) =
        ([2, 6, 2], [3, 5, 3], if ctx.gpu()?.clusters { [2, 2, 1] } else { [1; 3] });
    let dim = |[x, y, z]: [usize; 3]| Dim3 { x, y, z };
    let place = |rank: usize, [x, y, _]: [usize; 3]| [rank % x, rank / x % y, rank / x / y];
    let log = ctx.alloc(24 * 45 * 7)?;
    let launch = Launch::new(dim(grid), dim(block))
        .cluster(dim(cluster))
        .attribute(LaunchAttribute::SpreadClusters(true));
    parity::load(ctx, kernels::indices)?.launch(launch, (&log,))?;
    for (i, row) in log.to_vec()?.chunks(7).enumerate() {
        let (thread, [x, y, z]) = (i % 45, place(i / 45, grid));
        let warp = [thread % 32, thread / 32, if thread < 32 { 32 } else { 13 }];
        let in_cluster = [x % cluster[0] + cluster[0] * (y % cluster[1]), dim(cluster).count(), 0];
        assert_eq!(
            row,
            [
                place(thread, block),
                [x, y, z],
                block,
                grid,
                [thread, i / 45, 24 * 45],
                warp,
                in_cluster
            ]
        );
    }
    if ctx.gpu()?.clusters {
        let (cells, log) = (ctx.alloc(8)?, ctx.alloc(8)?);
        let kernel = parity::load(ctx, kernels::swap_in_cluster)?;
        kernel.set_attribute(FunctionAttribute::NonPortableClusterSize(true))?;
        kernel.launch_collective(Launch::new(8, 1).cluster(4), (&cells, &log))?;
        assert_eq!(log.to_vec()?, [101, 102, 103, 100, 105, 106, 107, 104]);
    }
    Ok(())
}

fn shared_memory(ctx: &Context) -> ProgramResult<()> {
    let (me, previous) =
        (ctx.my_pe() as u32, ((ctx.my_pe() + ctx.n_pes() - 1) % ctx.n_pes()) as u32);
    let (dst, src) = (
        ctx.alloc(3 * 96)?,
        ctx.alloc_from(&(0..3 * 96).map(|i| 1000 * me + i).collect::<Vec<_>>())?,
    );
    let kernel = parity::load(ctx, kernels::through_shared)?;
    let carve_out =
        |percent| kernel.set_attribute(FunctionAttribute::SharedMemoryCarveout(percent));
    assert_error(carve_out(101), ErrorKind::Invalid, &["101%"]);
    carve_out(100)?;
    // This is more shared memory than CUDA allows without an opt-in.
    kernel.launch(Launch::new(3, 96).shared_bytes(80_000), (&dst, &src))?;
    ctx.barrier_all()?;
    let expected: Vec<_> =
        (0..3 * 96).map(|i| 1000 * previous + i / 96 * 96 + 95 - i % 96 + 1_020_000).collect();
    assert_eq!(dst.to_vec()?, expected);
    Ok(())
}

fn shuffles(ctx: &Context) -> ProgramResult<()> {
    let log = ctx.alloc(45)?;
    parity::load(ctx, kernels::shuffles)?.launch(Launch::new(1, (9, 5)), (&log,))?;
    for (rank, row) in (0..).zip(log.to_vec()?) {
        let (first, lane, size) = (rank / 32 * 32, rank % 32, if rank < 32 { 32 } else { 13 });
        let of = |from: u64| if from < size { first + from } else { rank };
        let votes = (0..size).filter(|lane| (first + lane) % 3 == 0).map(|lane| 1 << lane).sum();
        assert_eq!(
            row,
            [
                of(rank * 3 % 32) << 40 | 7,
                of(lane.wrapping_sub(2)),
                of(lane + 3),
                of(lane ^ 5),
                of(lane ^ 5),
                votes
            ]
        );
    }
    Ok(())
}

fn math(ctx: &Context) -> ProgramResult<()> {
    let inputs: Vec<_> =
        (0..60).map(|i| 0.013 + f64::from(i) * 0.05).chain([2.5, 40.0, 1e9]).collect();
    let logs = (ctx.alloc(inputs.len())?, ctx.alloc(inputs.len())?, ctx.alloc(inputs.len())?);
    parity::load(ctx, kernels::functions)?.launch(
        Launch::new(1, inputs.len()),
        (&ctx.alloc_from(&inputs)?, &logs.0, &logs.1, &logs.2),
    )?;
    let near = |got: f64, expected: f64, within: f64| {
        got == expected || (got - expected).abs() <= within * expected.abs().max(1.0)
    };
    for (((x, single), double), fast) in
        inputs.into_iter().zip(logs.0.to_vec()?).zip(logs.1.to_vec()?).zip(logs.2.to_vec()?)
    {
        // The results equal the host's bit for bit, and are close to the standard library's.
        assert_eq!((single, double), (exact(x as f32, 1.7), exact(x, 1.7)), "at {x}");
        let expected: [f64; EXACT - 1] = [
            x.sqrt(),
            x.mul_add(1.7, x),
            x.floor(),
            x.ceil(),
            x.round(),
            x.exp(),
            x.exp2(),
            x.ln(),
            x.log2(),
            x.powf(1.7),
            x.sin(),
            x.cos(),
            x.tan(),
            1.7f64.atan2(x),
            x.tanh(),
        ];
        assert!(
            expected.iter().zip(double).all(|(&expected, got)| near(got, expected, 1e-14)),
            "at {x}: {double:?}"
        );
        if x < 3.0 {
            assert!(
                double.iter().zip(single).all(|(&expected, got)| near(got.into(), expected, 1e-4)),
                "at {x}: {single:?}"
            );
            let expected =
                [x.exp(), x.exp2(), x.log2(), x.sqrt().recip(), x.sin(), x.cos(), x.tanh()];
            assert!(
                expected.iter().zip(fast).all(|(&expected, got)| near(got.into(), expected, 1e-3)),
                "at {x}: {fast:?}"
            );
        }
        assert!(x != 2.5 || near(double[EXACT - 1], 0.999_593_047_982_555, 1e-14), "erf");
    }
    Ok(())
}

fn parameters(ctx: &Context) -> ProgramResult<()> {
    let (me, log, kernel) =
        (ctx.my_pe() as u16, ctx.alloc(13)?, parity::load(ctx, kernels::parameters)?);
    // PEs that are threads must not share constants.
    kernel.set_constant(TABLE, &[me, 1, 2, 3, u16::MAX])?;
    ctx.barrier_all()?;
    let launch = Launch::new(1, 1)
        .attribute(LaunchAttribute::Priority(-1))
        .attribute(LaunchAttribute::RemoteSyncDomain(true));
    kernel.launch(launch, (4, 5 << 64 | 6, [0, 0, 7], 8.5, &log, *b"abczabcde", -2))?;
    assert_eq!(log.to_vec()?, [4, 5, 6, 7, 8, -2i64 as u64, 1, 0, me.into(), 1, 2, 3, 65535]);
    Ok(())
}

fn single_elements<S: Space>(ctx: &Context, data: &Sym<[u16; 3], S>) -> ProgramResult<()>
where
    for<'a> &'a Sym<[u16; 3], S>: symheap::Arg<symheap::device::View<[u16; 3]>>,
{
    let [me, next, previous] =
        [0, 1, ctx.n_pes() - 1].map(|ahead| ((ctx.my_pe() + ahead) % ctx.n_pes()) as u16);
    data.copy_from(&std::array::from_fn::<_, 8, _>(|i| [me, i as u16, 0]))?;
    let log = ctx.alloc(4)?;
    parity::load(ctx, kernels::single_elements)?.launch(Launch::new(1, 1), (data, &log))?;
    ctx.barrier_all()?;
    assert_eq!(
        data.slice(..5).to_vec()?,
        [[previous, 0, 1], [previous, 1, 1], [previous, 2, 1], [previous, 3, 1], [me, 4, 0]]
    );
    assert_eq!(log.to_vec()?, [4, 5, 6, 7].map(|i| [next, i, 0]));
    Ok(())
}

/// A kernel waits for one that is launched later on another stream, while the host polls.
fn streams(ctx: &Context) -> ProgramResult<()> {
    let (flag, data) = (ctx.alloc(1)?, ctx.alloc_from(&[3, 4])?);
    let (wait, set) =
        (parity::load(ctx, kernels::double_when_set)?, parity::load(ctx, kernels::set_flag)?);
    let other = ctx.create_stream()?;
    let start = ctx.stream()?.record()?;
    wait.launch(Launch::new(1, 1), (flag.at(0), &data))?;
    assert!(!ctx.stream()?.is_idle()? && other.is_idle()?);
    ctx.p(data.at(0), ctx.g(data.at(1), ctx.my_pe())? + 1, ctx.my_pe())?;
    set.launch(Launch::new(1, 1).on(&other), (flag.at(0),))?;
    assert!(!ctx.stream()?.record()?.since(&start)?.is_zero());
    assert_eq!(data.to_vec()?, [10, 8]);

    // Dropped streams are reused.
    drop(other);
    for _ in 0..100 {
        ctx.create_stream()?.synchronize()?;
    }
    Ok(())
}

fn collective_launch(ctx: &Context) -> ProgramResult<()> {
    let (kernel, total, last) =
        (parity::load(ctx, kernels::count_threads)?, ctx.alloc(1)?, ctx.n_pes() - 1);
    let most = kernel.max_collective_blocks(Launch::new(1, 256))?;
    // A grid that is too large on one PE is refused on all, and no kernel runs.
    let refused = kernel.launch_collective(
        Launch::new(most + usize::from(ctx.my_pe() == last), 256),
        (total.at(0),),
    );
    assert_error(
        refused,
        ErrorKind::Limit,
        &[&format!("PE {last}: a grid of {} blocks", most + 1), &format!("fits is {most} blocks")],
    );

    // The emulator maps a stack for each thread, and older Linux kernels allow few mappings.
    let blocks = if ctx.gpu()?.is_emulated() { most / ctx.n_pes() } else { most };
    kernel.launch_collective(Launch::new(blocks, 256), (total.at(0),))?;
    assert_eq!(
        total.to_vec()?,
        [if ctx.my_pe() == 0 { (blocks * 256 * ctx.n_pes()) as u64 } else { 0 }]
    );
    Ok(())
}

fn refused_launches(ctx: &Context) -> ProgramResult<()> {
    let (kernel, data, me) =
        (parity::load(ctx, kernels::fill_late)?, ctx.alloc(4)?, format!("PE {}: ", ctx.my_pe()));
    assert_eq!(kernel.resources().max_threads, 64);
    for (launch, kind, words) in [
        (Launch::new(0, 1), ErrorKind::Invalid, "grid of [0, 1, 1]"),
        (Launch::new((1, 70_000), 1), ErrorKind::Invalid, "grid of [1, 70000, 1]"),
        (Launch::new(1, (1, 1, 65)), ErrorKind::Invalid, "block of [1, 1, 65]"),
        (Launch::new(1, 65), ErrorKind::Limit, "at most 64 threads"),
        (Launch::new(3, 1).cluster(2), ErrorKind::Invalid, "do not divide"),
        (
            Launch::new(1, 1).shared_bytes(1 << 20),
            ErrorKind::Limit,
            "1048576 bytes of shared memory",
        ),
    ] {
        assert_error(kernel.launch(launch, (&data, 1)), kind, &[&me, "fill_late", words]);
    }
    assert_eq!(data.to_vec()?, [0; 4]);
    Ok(())
}
