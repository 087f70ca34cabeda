//! Jobs in which one PE fails while the others wait for it, on the host or in kernels.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use symheap::{Cmp, Context, Launch, Op, ProgramResult};

use crate::kernels::faults::{self as kernels, CULPRIT, FAULTS};

/// Starts the line that gives the time of the fault, in milliseconds.
pub const MARK: &str = "fault at ";
/// A PE prints this if it gets a result from a job that has failed.
pub const RESULT: &str = "got a result";

pub fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub fn mark() {
    println!("{MARK}{}", now().as_millis());
}

pub fn main(fault: &str, pes: usize) -> symheap::Result<()> {
    match fault.strip_prefix("init:") {
        // With `Context::init`, it is dropping the context that ends the job.
        Some(fault) => {
            let ctx = Context::init()?;
            commit(&ctx, fault).unwrap_or_else(|error| eprintln!("{error}"));
            ctx.finalize()
        }
        None => symheap::run(pes, |ctx| commit(ctx, fault)).map(drop),
    }
}

fn commit(ctx: &Context, fault: &str) -> ProgramResult<()> {
    let (data, word, offsets) = (ctx.alloc(16)?, ctx.alloc(1)?, ctx.alloc(2 * ctx.n_pes() + 2)?);
    let (block, is_culprit) = (Launch::new(1, 64), ctx.my_pe() == CULPRIT);
    macro_rules! launch {
        ($kernel:ident, $how:ident, $launch:expr, $args:expr) => {{
            let kernel = ctx.load(kernels::$kernel)?;
            mark();
            kernel.$how($launch, $args)?
        }};
    }
    match (fault, FAULTS.iter().position(|name| *name == fault)) {
        (_, Some(number)) => {
            launch!(fail, launch_collective, block, (number, &data, word.at(0), None))
        }
        ("concurrent", _) => launch!(all_threads_sync, launch_collective, block, ()),
        ("offsets", _) => launch!(bad_offsets, launch_collective, block, (&data, &offsets)),
        ("other_root", _) => launch!(disagree, launch_collective, block, (0, &data)),
        ("other_operator", _) => launch!(disagree, launch_collective, block, (1, &data)),
        ("other_buffer", _) => launch!(disagree, launch_collective, block, (2, &data)),
        ("other_length_on_stream", _) => {
            let part = data.slice(..if is_culprit { 5 } else { 9 });
            mark();
            ctx.world().on(ctx.stream()?).reduce(part, part, Op::Min)?
        }
        ("beside_a_slow_pe", _) => {
            mark();
            if ctx.my_pe() == 0 {
                std::thread::sleep(Duration::from_secs(30));
            }
            let part = data.slice(..ctx.my_pe());
            ctx.world().reduce(part, part, Op::Sum)?
        }
        ("check:past_the_end", _) => {
            launch!(raw_view, launch_collective, block, (data.as_ptr() as usize + 4, 16))
        }
        ("check:not_symmetric", _) => launch!(raw_view, launch_collective, block, (64, 1)),
        ("check:freed", _) => {
            let stale = ctx.alloc::<u32>(16)?.as_ptr() as usize;
            let _in_its_place = ctx.alloc::<u32>(16)?;
            launch!(raw_view, launch_collective, block, (stale, 1))
        }
        ("not_collective", _) => launch!(join_grid, launch, block, ()),
        ("after_the_first", _) => {
            data.slice(..1).copy_from(&[std::process::id()])?;
            ctx.barrier_all()?;
            let first = format!("/proc/{}/cmdline", ctx.g(data.at(0), 0)?);
            match ctx.my_pe() {
                0 => return Ok(()),
                CULPRIT => {
                    // The command line of a process that has exited is empty.
                    while std::fs::read(&first).is_ok_and(|line| !line.is_empty()) {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                    mark();
                    return on_host(ctx, "kill");
                }
                _ => _ = ctx.wait_until(word.at(0), Cmp::Ne, 0)?,
            }
        }
        _ => {
            let (wait, ignore) =
                (ctx.load(kernels::wait_forever)?, ctx.load(kernels::ignore_everything)?);
            let (fault, others) = fault.split_once('/').unwrap_or((fault, "kernel"));
            match others {
                "kernel" if !is_culprit => wait.launch(Launch::new(4, 64), (word.at(0),))?,
                "stuck" if !is_culprit => ignore.launch(block, ())?,
                "all_running" => wait.launch_collective(Launch::new(5, 32), (word.at(0),))?,
                _ => {}
            }
            if is_culprit {
                std::thread::sleep(Duration::from_millis(100));
                mark();
                return on_host(ctx, fault);
            }
            if others == "asleep" {
                std::thread::sleep(Duration::from_secs(30));
            }
        }
    }
    ctx.barrier_all()?;
    data.to_vec()?;
    println!("{RESULT}");
    Ok(())
}

fn on_host(ctx: &Context, fault: &str) -> ProgramResult<()> {
    match fault {
        "host_panic" => panic!("the input is upside down"),
        "error" => Err("the file has no header".into()),
        "return" => Ok(()),
        "other_host_call" => Ok(ctx.alloc::<u8>(1).map(drop)?),
        "host_exit" => ctx.global_exit(7),
        "status" => std::process::exit(9),
        "quit" => std::process::exit(0),
        "abort" => std::process::abort(),
        "sent_segv" => {
            // SAFETY: `kill` accesses no memory, and the target is this process.
            unsafe { libc::kill(libc::getpid(), libc::SIGSEGV) };
            Ok(ctx.barrier_all()?)
        }
        "kill" | "kill_launcher" | "stop_launcher" => {
            // Give the launcher time to forward the fault time.
            std::thread::sleep(Duration::from_millis(200));
            let signal = if fault == "stop_launcher" { libc::SIGTERM } else { libc::SIGKILL };
            // SAFETY: `kill` accesses no memory, and the target is this process or the test's own
            // launcher.
            unsafe {
                libc::kill(if fault == "kill" { libc::getpid() } else { libc::getppid() }, signal)
            };
            std::thread::sleep(Duration::from_secs(30));
            Ok(())
        }
        _ => unreachable!("there is no fault called {fault}"),
    }
}
