//! Heat spreading through a plate: a 2-D Jacobi solver in one persistent kernel.

mod kernels;
mod plate;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use kernels::{BLOCK, band};
use plate::Plate;
use symheap::{Context, Host, Launch, ProgramResult, Slot};

/// Solves for the heat in a plate, checks the result and draws it
#[derive(Parser)]
struct Options {
    /// PEs, as threads. For processes: symheap run -n N heat
    #[arg(short = 'n', long, default_value_t = 4)]
    pes: usize,
    /// Cells across
    #[arg(long, default_value_t = 512)]
    width: usize,
    /// Cells down
    #[arg(long, default_value_t = 512)]
    height: usize,
    /// Most iterations
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..1 << 31))]
    iterations: u32,
    /// Iterations between looks at the residual
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    interval: u32,
    /// Stop once no cell changes by more than this
    #[arg(long, default_value_t = 1e-5)]
    tolerance: f32,
    /// The picture to write
    #[arg(long, default_value = "heat.png")]
    output: PathBuf,
    /// Skip the sequential solver that checks the result
    #[arg(long)]
    no_check: bool,
}

fn main() -> symheap::Result<()> {
    let options = Options::parse();
    symheap::run(options.pes, |ctx| heat(ctx, &options)).map(drop)
}

fn heat(ctx: &Context, options: &Options) -> ProgramResult<()> {
    let (me, pes, &Options { width, height, .. }) = (ctx.my_pe(), ctx.n_pes(), options);
    if width < 3 || height < pes + 2 {
        return Err(format!("{pes} PEs need a plate of at least 3 x {} cells", pes + 2).into());
    }
    // Every PE allocates for the tallest band, and its two halos.
    let (rows, stride) = ((height - 2).div_ceil(pes) + 2, width.next_multiple_of(kernels::LANES));
    let grids = [ctx.alloc::<f32>(rows.saturating_mul(stride))?, ctx.alloc(rows * stride)?];
    let ours =
        Plate::initial(options, band(height, me, pes).start - 1..band(height, me, pes).end + 1)
            .cells;
    grids.iter().try_for_each(|grid| grid.slice(..ours.len()).copy_from(&ours))?;
    let (arrived, largest, residual) = (ctx.alloc(2)?, ctx.alloc(1)?, ctx.alloc(1)?);
    let progress = ctx.alloc_in::<u64, Host>(1)?;

    let solve = ctx.load(kernels::solve)?;
    // A block with fewer than 64 rows of a strip would spend its time in the grid's barrier.
    let useful = (rows * stride).div_ceil(64 * BLOCK * kernels::LANES);
    let blocks = solve.max_collective_blocks(Launch::new(1, BLOCK))?.min(useful).max(1);
    let launch = |iterations| {
        let (words, limits) =
            ((&arrived, largest.at(0), residual.at(0)), (options.interval, options.tolerance));
        let args = (
            &grids[0],
            &grids[1],
            words.0,
            words.1,
            words.2,
            progress.at(0),
            [width, height],
            iterations,
            limits.0,
            limits.1,
        );
        solve.launch_collective(Launch::new(blocks, BLOCK), args)
    };
    // The first launch has set-up costs.
    launch(0)?;
    ctx.barrier_all()?;
    let start = ctx.stream()?.record()?;
    launch(options.iterations)?;
    let stop = ctx.stream()?.record()?;
    if me == 0 {
        show_progress(ctx, progress.at(0), options.iterations)?;
    }
    ctx.barrier_all()?;

    if me == 0 {
        let (iterations, residual) = read_progress(ctx, progress.at(0))?;
        let seconds = stop.since(&start)?.as_secs_f64();
        let bytes = 2.0 * (size_of::<f32>() * width * (height - 2)) as f64 * f64::from(iterations);
        println!(
            "{width} x {height} cells on {pes} PEs ({}): \
                 {iterations} iterations, residual {residual:.3e}",
            ctx.gpu()?.name
        );
        println!(
            "{:.1} us an iteration, {:.1} GB/s read plus written",
            seconds * 1e6 / f64::from(iterations),
            bytes / seconds / 1e9
        );

        let mut plate = Plate::initial(options, 0..height);
        let expected = (!options.no_check).then(|| (plate.solve(options), plate.cells.clone()));
        for pe in 0..pes {
            let band = &mut plate.cells
                [band(height, pe, pes).start * stride..band(height, pe, pes).end * stride];
            let theirs = grids[iterations as usize % 2].slice(stride..stride + band.len());
            ctx.get(band, theirs, pe)?;
        }
        if let Some((outcome, cells)) = expected {
            if outcome != (iterations, residual) || cells != plate.cells {
                return Err("the result differs from the sequential solver's".into());
            }
            println!("checked: every cell equals the sequential solver's");
        }
        plate.write_png(&options.output)?;
        println!("wrote {}", options.output.display());
    }
    Ok(())
}

/// The iteration and the residual that the kernel last wrote, in one word so that they match.
fn read_progress(ctx: &Context, progress: Slot<'_, u64, Host>) -> symheap::Result<(u32, f32)> {
    ctx.g(progress, ctx.my_pe()).map(|word| ((word >> 32) as u32, f32::from_bits(word as u32)))
}

fn show_progress(
    ctx: &Context,
    progress: Slot<'_, u64, Host>,
    iterations: u32,
) -> ProgramResult<()> {
    let bar = ProgressBar::new(iterations.into())
        .with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?);
    while !ctx.stream()?.is_idle()? {
        let (iteration, residual) = read_progress(ctx, progress)?;
        bar.set_position(iteration.into());
        bar.set_message(format!("residual {residual:.3e}"));
        std::thread::sleep(Duration::from_millis(20));
    }
    bar.finish_and_clear();
    Ok(())
}
