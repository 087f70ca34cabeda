//! A valid program of random steps, in which PEs keep each other waiting in every legal way.

use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use symheap::{Atomic, Cmp, Context, Host, Launch, Op, ProgramResult, Signal};

use crate::kernels::hangs as kernels;

/// `SUITE_SOAK` holds the seed, and the number of seconds after which no further step starts.
pub fn run(ctx: &Context) -> ProgramResult<()> {
    let setting = std::env::var("SUITE_SOAK")?;
    let (seed, seconds) = setting.split_once(' ').ok_or("SUITE_SOAK has two numbers")?;
    let (mut random, limit) = (fastrand::Rng::with_seed(seed.parse()?), seconds.parse()?);
    let (me, pes, began) = (ctx.my_pe(), ctx.n_pes(), Instant::now());
    let (words, sum) = (ctx.alloc_in::<Atomic<u64>, Host>(2)?, ctx.alloc_in::<u64, Host>(1)?);
    let (on_device, word) = (ctx.alloc::<Atomic<i64>>(1)?, words.at(0));
    let (late, meet) = (ctx.load(kernels::signal_late)?, ctx.load(kernels::meet_without)?);
    let (row, column) = ctx.world().split_2d(random.usize(1..=pes))?;
    let mut signals = 0;
    loop {
        for _ in 0..8 {
            let (slow, other) = (random.usize(..pes), random.usize(..pes));
            // The delay is often longer than it takes to detect a deadlock.
            let delay = Duration::from_millis(if random.u8(..8) == 0 {
                random.u64(900..2200)
            } else {
                random.u64(..3)
            });
            let dawdle = || sleep(if me == slow { delay } else { Duration::ZERO });
            let signal = || ctx.signal_op(word, Signal::Add(1), other);
            let mut await_signal = || {
                signals += u64::from(me == other);
                ctx.wait_until(word, Cmp::Ge, signals)
            };
            match random.u8(..8) {
                0 => {
                    dawdle();
                    row.barrier()?;
                    column.barrier()?;
                }
                // Each PE's threads call the collectives of two teams, in an order that depends on
                // the PE.
                1 => thread::scope(|scope| {
                    let [first, second] =
                        if me % 2 == 0 { [&row, &column] } else { [&column, &row] };
                    let helper = scope.spawn(|| {
                        dawdle();
                        second.sync()
                    });
                    first.sync().and(helper.join().expect("no panic"))
                })?,
                2 => {
                    dawdle();
                    (me == slow).then(signal).transpose()?;
                    await_signal()?;
                }
                // A sleeping thread wakes a parked one.
                3 => thread::scope(|scope| {
                    let (go, told) = mpsc::channel();
                    scope.spawn(move || told.recv().map(|()| (me == slow).then(signal)));
                    scope.spawn(move || {
                        dawdle();
                        go.send(())
                    });
                    await_signal().and_then(|_| ctx.barrier_all())
                })?,
                4 => {
                    if me == slow {
                        late.launch(Launch::new(1, 1), (delay.as_micros() as u64, word, other))?;
                    }
                    await_signal()?;
                }
                5 => {
                    let _held = ctx.lock(words.at(1))?;
                    dawdle();
                }
                6 => {
                    if me == slow {
                        late.launch(Launch::new(1, 1), (delay.as_micros() as u64, word, other))?;
                    }
                    meet.launch_collective(Launch::new(2, 32), (pes, 0, on_device.at(0)))?;
                    ctx.world().on(ctx.stream()?).barrier()?;
                    await_signal()?;
                }
                _ => {
                    dawdle();
                    drop(row.alloc_in::<u8, Host>(1 + random.usize(..5000))?);
                }
            }
        }
        let is_over = me == 0 && began.elapsed().as_secs() >= limit;
        sum.copy_from(&[1 + 1000 * u64::from(is_over)])?;
        ctx.world().reduce(&sum, &sum, Op::Sum)?;
        let total = sum.to_vec()?[0];
        assert_eq!(total % 1000, pes as u64);
        if total > 1000 {
            // Waiting for the last PE to leave must not be reported as a deadlock either.
            sleep(Duration::from_millis(if me == random.usize(..pes) { 1200 } else { 0 }));
            println!("PE {me} is done");
            return Ok(());
        }
    }
}
