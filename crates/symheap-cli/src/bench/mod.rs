//! `symheap bench`: one `name<TAB>value<TAB>unit` row for each case. Every row checks its result.

pub mod kernels;

use std::time::Instant;

use kernels::{COUNTER_STRIDE, COUNTERS};
use symheap::device::{KernelFn, View};
use symheap::{Atomic, Context, Kernel, Launch, ProgramResult, Sym};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
const BLOCK: usize = 512;
const SAMPLES: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// PEs, as threads. For processes: symheap run -n N symheap bench
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2)]
    pes: usize,
    /// Run each case once and with smaller buffers, as a test. The emulator always does
    #[arg(long)]
    quick: bool,
}

pub fn main(options: &Options) -> anyhow::Result<()> {
    let began = Instant::now();
    symheap::run(options.pes, |ctx| {
        if ctx.n_pes() < 2 {
            return Err("the benchmark needs at least 2 PEs".into());
        }
        let words = ctx.alloc(64)?;
        let init = began.elapsed();
        let bench = Bench::new(ctx, words, options.quick || ctx.gpu()?.is_emulated())?;
        bench.row("init", 0, init.as_secs_f64() * 1e3, "ms");
        bench.point_to_point()?;
        bench.collectives()?;
        bench.host_calls()
    })?;
    Ok(())
}

/// Small integers, so that float sums are exact.
fn pattern(pe: usize, i: usize) -> f32 {
    ((i * 7 + pe * 13) % 251 + 1) as f32
}

/// A kernel, the parts of its destination and of its source, and element `i` with parts of `n`.
type Collective<'a> =
    (KernelFn<(View<f32>, View<f32>, u32)>, usize, usize, &'a dyn Fn(usize, usize) -> f32);

struct Bench<'a> {
    ctx: &'a Context,
    quick: bool,
    barrier: Kernel<(u32,)>,
    words: Sym<Atomic<u64>>,
    src: Sym<f32>,
    dst: Sym<f32>,
}

impl<'a> Bench<'a> {
    fn new(ctx: &'a Context, words: Sym<Atomic<u64>>, quick: bool) -> ProgramResult<Self> {
        let bytes = if quick {
            (ctx.n_pes().next_power_of_two() * 256 * KIB).max(2 * MIB)
        } else {
            64 * MIB
        };
        let values: Vec<_> = (0..bytes / 4).map(|i| pattern(ctx.my_pe(), i)).collect();
        let (src, dst) = (ctx.alloc_from(&values)?, ctx.alloc(values.len())?);
        Ok(Self { ctx, quick, barrier: ctx.load(kernels::barrier_block)?, words, src, dst })
    }

    fn row(&self, name: &str, bytes: usize, value: f64, unit: &str) {
        let size = if bytes > 0 { format!("_{bytes}B") } else { String::new() };
        if self.ctx.my_pe() == 0 {
            println!("{name}{size}\t{value:.3}\t{unit}");
        }
    }

    /// The median microseconds of an iteration of one kernel, as PE 0 sees it.
    fn time(
        &self,
        iters: u32,
        enqueue: impl FnMut(u32) -> symheap::Result<()>,
    ) -> ProgramResult<f64> {
        // Long enough for every PE to have queued its kernel, so that no launch is timed.
        self.time_after(if self.quick { 1 } else { 500 }, iters, enqueue)
    }

    /// Like [`time`](Self::time), after so many `barriers`. The first run warms up.
    fn time_after(
        &self,
        barriers: u32,
        iters: u32,
        mut enqueue: impl FnMut(u32) -> symheap::Result<()>,
    ) -> ProgramResult<f64> {
        let (iters, runs) = if self.quick { (iters.min(2), 1) } else { (iters, SAMPLES) };
        // Events that wait behind kernels in three or more streams of a GPU double the time of
        // its system-scope fences, so only the PE that reports records any.
        let record = || (self.ctx.my_pe() == 0).then(|| self.ctx.stream()?.record()).transpose();
        let mut samples = Vec::new();
        for _ in 0..=runs {
            self.ctx.barrier_all()?;
            self.barrier.launch(Launch::new(1, 32), (barriers,))?;
            let start = record()?;
            enqueue(iters)?;
            let stop = record()?;
            self.ctx.barrier_all()?;
            let time = stop.zip(start).map(|(stop, start)| stop.since(&start)).transpose()?;
            samples.push(time.unwrap_or_default().as_secs_f64() * 1e6 / f64::from(iters));
        }
        samples[1..].sort_by(f64::total_cmp);
        Ok(samples[1 + runs / 2])
    }

    /// Runs `case` on a poisoned destination, whose first `len` elements must then be as `expected`.
    fn checked<R>(
        &self,
        name: &str,
        len: usize,
        expected: impl Fn(usize) -> f32,
        case: impl FnOnce() -> ProgramResult<R>,
    ) -> ProgramResult<R> {
        self.dst.slice(..len).copy_from(&vec![f32::NAN; len])?;
        let result = case()?;
        let got = self.dst.slice(..len).to_vec()?;
        match (0..len).find(|&i| got[i] != expected(i)) {
            Some(i) => Err(format!(
                "WRONG {name}: element {i} is {}, and should be {}",
                got[i],
                expected(i)
            )
            .into()),
            None => Ok(result),
        }
    }

    fn sum_at(&self, i: usize) -> f32 {
        (0..self.ctx.n_pes()).map(|pe| pattern(pe, i)).sum()
    }

    fn point_to_point(&self) -> ProgramResult<()> {
        let (ctx, me, one) = (self.ctx, self.ctx.my_pe(), Launch::new(1, 1));
        let mut next = 1;
        let mut advance = |iters| {
            next += u64::from(iters);
            next - u64::from(iters)
        };
        let kernel = ctx.load(kernels::ping_pong)?;
        let time =
            self.time(1000, |iters| kernel.launch(one, (self.words.at(0), advance(iters), iters)))?;
        if me < 2 && self.words.to_vec()?[0] != advance(0) - 1 {
            return Err("WRONG p_wait: the flag has not reached its last value".into());
        }
        self.row("p_wait_one_way", 0, time / 2.0, "us");

        let kernel = ctx.load(kernels::signal_ping_pong)?;
        for bytes in [16, 16 * KIB] {
            let (dst, src, flag) =
                (self.dst.slice(..bytes / 4), self.src.slice(..bytes / 4), self.words.at(16));
            let time = self.checked(
                "put_signal",
                if me < 2 { dst.len() } else { 0 },
                |i| pattern(1 - me, i),
                || {
                    self.time(500, |iters| {
                        kernel
                            .launch(Launch::new(1, BLOCK), (dst, src, flag, advance(iters), iters))
                    })
                },
            )?;
            self.row("put_signal_one_way", bytes, time / 2.0, "us");
        }

        let (kernel, counters) =
            (ctx.load(kernels::fetch_add)?, ctx.alloc::<Atomic<u64>>(COUNTERS * COUNTER_STRIDE)?);
        let mut launched = Vec::new();
        let time = self.time(4 * COUNTERS as u32, |iters| {
            launched.push(iters as usize);
            kernel.launch(one, (&counters, iters))
        })?;
        let mut expected = vec![0; counters.len()];
        for i in launched.into_iter().flat_map(|iters| 0..iters) {
            expected[i % COUNTERS * COUNTER_STRIDE] += u64::from(me == 1);
        }
        if counters.to_vec()? != expected {
            return Err("WRONG fetch_add: the counters are off".into());
        }
        self.row("fetch_add", 0, time, "us");
        Ok(())
    }

    fn collectives(&self) -> ProgramResult<()> {
        let (ctx, me, pes, block) =
            (self.ctx, self.ctx.my_pe(), self.ctx.n_pes(), Launch::new(1, BLOCK));
        let kernel = ctx.load(kernels::barrier_thread)?;
        self.row(
            "barrier_thread",
            0,
            self.time(500, |iters| kernel.launch(Launch::new(1, 1), (iters,)))?,
            "us",
        );
        self.row(
            "barrier_block",
            0,
            self.time(500, |iters| self.barrier.launch(block, (iters,)))?,
            "us",
        );

        let cases: [Collective<'_>; 5] = [
            (kernels::reduce, 1, 1, &|i, _| self.sum_at(i)),
            (kernels::reducescatter, 1, pes, &|i, n| self.sum_at(me * n + i)),
            (kernels::broadcast, 1, 1, &|i, _| pattern(0, i)),
            (kernels::fcollect, pes, 1, &|i, n| pattern(i / n, i % n)),
            (kernels::alltoall, pes, pes, &|i, n| pattern(i / n, me * n + i % n)),
        ];
        for (function, dst_parts, src_parts, expected) in cases {
            let (kernel, name) = (ctx.load(function)?, format!("{}_block", function().name()));
            for bytes in [16, 4 * KIB, 256 * KIB] {
                let (n, iters) = (bytes / 4, if bytes > 4 * KIB { 20 } else { 200 });
                let (dst, src) = (self.dst.slice(..n * dst_parts), self.src.slice(..n * src_parts));
                let case = || self.time(iters, |iters| kernel.launch(block, (dst, src, iters)));
                self.row(
                    &name,
                    bytes,
                    self.checked(&name, dst.len(), |i| expected(i, n), case)?,
                    "us",
                );
            }
        }

        let (kernel, blocks) = (
            ctx.load(kernels::ring_put)?,
            if self.quick { 2 } else { 256 / pes.next_power_of_two().min(8) },
        );
        let case = || {
            self.time(4, |iters| {
                kernel.launch(Launch::new(blocks, BLOCK), (&self.dst, &self.src, iters))?;
                // So that the time covers the slowest PE.
                self.barrier.launch(Launch::new(1, 32), (1,))
            })
        };
        let time =
            self.checked("ring_put", self.dst.len(), |i| pattern((me + pes - 1) % pes, i), case)?;
        self.row("ring_put", self.dst.len() * 4, time, "us");
        Ok(())
    }

    /// The rows that the host calls.
    fn host_calls(&self) -> ProgramResult<()> {
        let (ctx, world) = (self.ctx, self.ctx.world().on(self.ctx.stream()?));
        let time = self.time_after(1, 100, |iters| (0..iters).try_for_each(|_| world.barrier()))?;
        self.row("barrier_on_stream", 0, time, "us");

        for bytes in [4 * KIB, MIB, self.dst.len() * 4] {
            let (dst, src) = (self.dst.slice(..bytes / 4), self.src.slice(..bytes / 4));
            let call = |_| world.reduce(dst, src, symheap::Op::Sum);
            let case = || {
                self.time_after(1, if bytes > MIB { 1 } else { 20 }, |iters| {
                    (0..iters).try_for_each(call)
                })
            };
            self.row(
                "reduce_on_stream",
                bytes,
                self.checked("reduce_on_stream", bytes / 4, |i| self.sum_at(i), case)?,
                "us",
            );
        }

        ctx.barrier_all()?;
        let began = Instant::now();
        (0..50).try_for_each(|_| ctx.alloc::<u8>(4 * KIB).map(drop))?;
        self.row("device_malloc_free", 0, began.elapsed().as_secs_f64() * 1e6 / 50.0, "us");
        Ok(())
    }
}
