//! Jobs of three PEs that hang, and jobs that only seem to. Trailing comments name the source lines
//! that the reports must cite.

use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Duration;

use symheap::{Atomic, Cmp, Condition, Context, Host, Launch, ProgramResult, Signal};

use super::faults::{RESULT, mark};
use crate::kernels::faults::CULPRIT;
use crate::kernels::hangs as kernels;

const FOR_GOOD: Duration = Duration::from_secs(30);
/// Longer than it takes to detect a deadlock.
const A_WHILE: Duration = Duration::from_millis(2200);

pub fn run(ctx: &Context, case: &str) -> ProgramResult<()> {
    let (me, words) = (ctx.my_pe(), ctx.alloc_in::<Atomic<u64>, Host>(4)?);
    let (word, is_culprit) = (words.at(0), me == CULPRIT);
    let wait = || ctx.wait_until(word, Cmp::Ge, 5).map(drop); // wait
    words.copy_from(&[2, 0, 0, 0])?;
    ctx.barrier_all()?;
    match case.split_once(':') {
        Some(("gpu", case)) => on_gpu(ctx, case)?,
        _ => mark(),
    }
    match case {
        "skip" if is_culprit => wait()?,
        "leave" if is_culprit => return Ok(()),
        "leave" => wait()?,
        "any" if is_culprit => _ = ctx.wait_until_any(Condition::new(&words, Cmp::Eq, 9))?,
        "lock" => {
            let held = is_culprit.then(|| ctx.lock(words.at(1))).transpose()?;
            ctx.barrier_all()?;
            let _held = held.map_or_else(|| ctx.lock(words.at(1)), Ok)?; // lock
            ctx.world().sync()?;
        }
        "threads" if is_culprit => thread::scope(|scope| {
            let (done, heard) = mpsc::channel::<()>();
            scope.spawn(move || heard.recv());
            let waited = scope.spawn(wait).join().expect("no panic");
            drop(done);
            waited
        })?,
        "cycle" => {
            let teams = [ctx.world().split_strided(0, 1, 2)?, ctx.world().split_strided(0, 1, 2)?];
            match teams.get(me) {
                Some(team) => team.as_ref().expect("a member").barrier()?, // cycle
                None => sleep(FOR_GOOD),
            }
        }
        "asleep" if is_culprit => sleep(FOR_GOOD),
        "slow" if is_culprit => sleep(A_WHILE),
        "slow_twice" => {
            for _ in 0..2 {
                sleep(if is_culprit { A_WHILE } else { Duration::ZERO });
                ctx.barrier_all()?;
            }
        }
        "helper" if is_culprit => thread::scope(|scope| {
            let (go, told) = mpsc::channel();
            scope.spawn(move || told.recv().map(|()| ctx.signal_op(word, Signal::Add(3), me)));
            scope.spawn(move || {
                sleep(A_WHILE);
                go.send(())
            });
            wait()
        })?,
        "gpu:late_kernel" => {
            let late = ctx.load(kernels::signal_late)?;
            if is_culprit {
                late.launch(Launch::new(1, 1), (A_WHILE.as_micros() as u64, word, me))?;
                ctx.wait_until(word, Cmp::Eq, 3)?;
            }
        }
        "gpu:finalize" if is_culprit => return Ok(ctx.as_core().finalize()?),
        "gpu:return" if is_culprit => return Ok(()),
        _ => {}
    }
    ctx.barrier_all()?; // barrier
    println!("{RESULT}");
    Ok(())
}

fn on_gpu(ctx: &Context, case: &str) -> ProgramResult<()> {
    let (word, meet) = (ctx.alloc::<Atomic<i64>>(1)?, ctx.load(kernels::meet_without)?);
    let (is_culprit, stream) = (ctx.my_pe() == CULPRIT, ctx.stream()?);
    mark();
    match case {
        "kernel" | "finalize" | "return" => {
            let args = (CULPRIT, u32::from(case == "kernel"), word.at(0));
            meet.launch_collective(Launch::new(2, 64), args)?
        }
        "stream" if is_culprit => stream.wait_until(word.at(0), Cmp::Ne, 0)?,
        "stream" => ctx.world().on(stream).barrier()?,
        "word" if is_culprit => _ = ctx.wait_until(word.at(0), Cmp::Gt, 6)?,
        _ => {}
    }
    Ok(())
}
