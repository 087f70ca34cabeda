//! The communication of a mixture-of-experts layer whose experts are spread over the PEs.

mod kernels;

use clap::Parser;
use kernels::{BLOCK, LANES, TOP};
use symheap::device::bf16;
use symheap::{Context, Launch, Predefined, ProgramResult};

/// Dispatches tokens to their top 8 experts, combines the results, checks and times both
#[derive(Parser)]
struct Options {
    /// PEs, as threads. For processes: symheap run -n N moe
    #[arg(short = 'n', long, default_value_t = 8)]
    pes: usize,
    /// Tokens on each PE
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// Values in a token, a multiple of 8
    #[arg(long, default_value_t = 7168)]
    hidden: usize,
    /// Experts on all PEs together
    #[arg(long, default_value_t = 256)]
    experts: usize,
    /// Timed launches of each kernel
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Seed of the tokens and their routing
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> symheap::Result<()> {
    let options = Options::parse();
    symheap::run(options.pes, |ctx| layer(ctx, &options)).map(drop)
}

/// Picks `TOP` different experts for each of `pe`'s tokens. Their popularity follows Zipf's law.
fn route(options: &Options, pe: usize) -> Vec<u32> {
    let mut by_popularity: Vec<_> = (0..options.experts as u32).collect();
    fastrand::Rng::with_seed(options.seed).shuffle(&mut by_popularity);
    let mut random = fastrand::Rng::with_seed(options.seed ^ (pe as u64 + 1) << 32);
    let mut choices = Vec::new();
    while choices.len() < options.tokens * TOP {
        let expert = by_popularity[(options.experts as f64 + 1.0).powf(random.f64()) as usize - 1];
        if !choices[choices.len() / TOP * TOP..].contains(&expert) {
            choices.push(expert);
        }
    }
    choices
}

fn layer(ctx: &Context, options: &Options) -> ProgramResult<()> {
    let (me, pes, &Options { hidden, experts, .. }) = (ctx.my_pe(), ctx.n_pes(), options);
    if hidden == 0 || !hidden.is_multiple_of(LANES) || experts < TOP {
        return Err(format!(
            "--hidden must be a positive multiple of {LANES}, and --experts at least {TOP}"
        )
        .into());
    }
    let output = ctx.alloc::<bf16>(options.tokens.saturating_mul(hidden))?;
    let mut random = fastrand::Rng::with_seed(!options.seed ^ (me as u64) << 32);
    let values: Vec<_> =
        (0..output.len()).map(|_| bf16::from_f32(random.f32() * 2.0 - 1.0)).collect();
    let gates: Vec<_> = (0..options.tokens * TOP).map(|_| random.f32() / 4.0).collect();
    let routing = route(options, me);
    // A model would size the inboxes by a capacity factor. Here the routing is known.
    let mut load = vec![0; pes];
    (0..pes)
        .flat_map(|pe| route(options, pe))
        .for_each(|expert| load[expert as usize / experts.div_ceil(pes)] += 1);
    let (least, most) = (load.iter().min().unwrap_or(&0), load.iter().max().unwrap_or(&0));

    let (tokens, choices, weights) =
        (ctx.alloc_from(&values)?, ctx.alloc_from(&routing)?, ctx.alloc_from(&gates)?);
    let (inbox, rows, ends) =
        (ctx.alloc(most * hidden)?, ctx.alloc(routing.len())?, ctx.alloc(experts)?);
    let (tally, counts, starts) =
        (ctx.alloc(experts)?, ctx.alloc(pes * experts)?, ctx.alloc(experts)?);
    let (dispatch, run_experts) = (ctx.load(kernels::dispatch)?, ctx.load(kernels::run_experts)?);

    let one = Launch::new(1, BLOCK);
    // The emulator gains nothing from more blocks. On a GPU, equal shares keep every block busy.
    let is_emulated = ctx.gpu()?.is_emulated();
    let blocks = |fit: usize, work: usize| {
        let fit = if is_emulated { 2 } else { fit.max(1) };
        work.max(1).div_ceil(work.max(1).div_ceil(fit))
    };
    let grid = |fit, work| Launch::new(blocks(fit, work), BLOCK);
    let for_dispatch =
        grid(dispatch.max_collective_blocks(one)?, routing.len().div_ceil(BLOCK / 32));
    let args = (&inbox, &tokens, &choices, &rows, &ends, &tally, &counts, &starts, hidden);
    let dispatch_us = time(ctx, options.rounds, || dispatch.launch_collective(for_dispatch, args))?;
    run_experts.launch(grid(4 * ctx.gpu()?.multiprocessors, *most), (&inbox, &ends, hidden))?;
    let is_near = ctx.predefined(Predefined::GpuShared).is_some_and(|near| near.n_pes() == pes);
    let combine_us = if is_near {
        let combine = ctx.load(kernels::combine)?;
        let launch = grid(combine.max_collective_blocks(one)?, options.tokens);
        let args = (&output, &inbox, &choices, &rows, &weights, experts, hidden);
        time(ctx, options.rounds, || combine.launch_collective(launch, args))?
    } else {
        let combine = ctx.load(kernels::combine_across)?;
        let blocks = blocks(combine.max_collective_blocks(one)?, options.tokens);
        let fetched = ctx.alloc(most_blocks(ctx, blocks)? * TOP * hidden)?;
        let args = (&output, &inbox, &fetched, &choices, &rows, &weights, experts, hidden);
        time(ctx, options.rounds, || combine.launch_collective(Launch::new(blocks, BLOCK), args))?
    };

    check(&output.to_vec()?, &values, &routing, &gates, hidden)?;
    ctx.barrier_all()?;
    if me == 0 {
        println!(
            "{} tokens of {hidden} on each of {pes} PEs ({}), top {TOP} of {experts} experts",
            options.tokens,
            ctx.gpu()?.name
        );
        println!("inboxes have {least} to {most} rows");
        // In each direction a token's row is accessed once at home and `TOP` times in inboxes.
        let bytes = (pes * (1 + TOP) * size_of_val(&values[..])) as f64;
        for (name, bytes, us) in [
            ("dispatch", bytes, dispatch_us),
            ("combine", bytes, combine_us),
            ("both", 2.0 * bytes, dispatch_us + combine_us),
        ] {
            println!("{name:<8} {us:10.1} us {:8.1} GB/s read plus written", bytes / us / 1e3);
        }
        println!("checked: every value equals the sequential computation's");
    }
    Ok(())
}

/// The largest `own` of any PE. Their GPUs may differ.
fn most_blocks(ctx: &Context, own: usize) -> symheap::Result<usize> {
    let most = ctx.alloc_from(&[own as u64])?;
    ctx.world().reduce(&most, &most, symheap::Op::Max)?;
    Ok(most.to_vec()?[0] as usize)
}

/// The mean microseconds of a launch, after one to warm up.
fn time(
    ctx: &Context,
    rounds: u32,
    launch: impl Fn() -> symheap::Result<()>,
) -> symheap::Result<f64> {
    ctx.barrier_all()?;
    launch()?;
    let start = ctx.stream()?.record()?;
    (0..rounds).try_for_each(|_| launch())?;
    Ok(ctx.stream()?.record()?.since(&start)?.as_secs_f64() * 1e6 / f64::from(rounds))
}

/// Compares with the layer computed one value at a time, with no communication.
fn check(
    output: &[bf16],
    values: &[bf16],
    routing: &[u32],
    gates: &[f32],
    hidden: usize,
) -> ProgramResult<()> {
    for (i, (&got, &x)) in output.iter().zip(values).enumerate() {
        let term = |sum, k: usize| {
            gates[k].mul_add(kernels::apply_expert(routing[k] as usize, x).to_f32(), sum)
        };
        let expected = bf16::from_f32((i / hidden * TOP..(i / hidden + 1) * TOP).fold(0.0, term));
        if got != expected {
            return Err(format!(
                "value {} of token {} is {got}, and should be {expected}",
                i % hidden,
                i / hidden
            )
            .into());
        }
    }
    Ok(())
}
