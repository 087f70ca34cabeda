//! `symheap run`: starts a process for each PE, and ends them all when one fails.

pub mod mps;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use mps::Mps;
use symheap::internal::{Failure, Job, Server, Settings, State};

/// How long the PEs of a failed job get to leave by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// What a terminal sends to the PEs as well as to us.
const FROM_TERMINAL: [i32; 3] = [SIGINT, SIGQUIT, SIGHUP];

#[derive(clap::Args)]
pub struct Options {
    /// PEs to start
    #[arg(short = 'n', long, value_name = "N")]
    pes: usize,
    /// Do not start an MPS daemon, even if processes share a GPU
    #[arg(long)]
    no_mps: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns the job's exit status.
pub fn main(options: &Options) -> Result<u8> {
    let emulated = Settings::from_env()?.forces_emulator();
    let server = Server::start(options.pes)?;
    let signal = Arc::new(AtomicUsize::new(0));
    for number in FROM_TERMINAL.into_iter().chain([SIGTERM]) {
        signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)?;
    }
    let mps = if emulated || options.no_mps { Mps::current() } else { Mps::for_job(options.pes) };

    let job = server.job();
    let mut running = Vec::new();
    for pe in 0..options.pes {
        match command(options, &server, mps.as_ref(), pe).spawn() {
            Ok(child) => running.push((pe, child)),
            Err(cause) => {
                // The statuses that a shell gives.
                let status = if cause.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
                let message = format!("cannot start `{}`: {cause}", options.command[0].display());
                job.abort(Failure { status, ..Failure::new(pe, message) });
                break;
            }
        }
    }
    supervise(job, &mut running, &signal);
    if let Some(mps) = &mps {
        mps.terminate(running.iter().map(|(_, child)| child.id()));
    }
    running.iter_mut().for_each(|(_, child)| drop(child.kill()));
    running.iter_mut().for_each(|(_, child)| drop(child.wait()));

    let Some(failure) = job.failure() else { return Ok(0) };
    if !failure.on_purpose || failure.status != 0 {
        eprintln!("symheap: {}", failure.error());
    }
    Ok(failure.status as u8)
}

fn command(options: &Options, server: &Server, mps: Option<&Mps>, pe: usize) -> Command {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).envs(server.environment(pe));
    if pe > 0 {
        command.stdin(Stdio::null());
    }
    let under_mps = mps.inspect(|mps| mps.admit(&mut command)).is_some();
    // SAFETY: both calls are async-signal-safe.
    unsafe {
        command.pre_exec(move || {
            if under_mps {
                // Killing a client while its kernel runs can wreck the server, so we end them in order.
                FROM_TERMINAL
                    .into_iter()
                    .for_each(|signal| _ = libc::signal(signal, libc::SIG_IGN));
            } else {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            }
            Ok(())
        });
    }
    command
}

/// Returns when all PEs have ended, or when the job has failed and its grace is over.
fn supervise(job: &Job, running: &mut Vec<(usize, Child)>, signal: &AtomicUsize) {
    let (began, mut failed_at) = (Instant::now(), None);
    while !running.is_empty() {
        // Brisk for a short job, and idle for a long one.
        std::thread::sleep((began.elapsed() / 20).min(Duration::from_millis(20)));
        if let number @ 1.. = signal.load(Ordering::Relaxed) as i32 {
            let message = format!("was stopped, since the launcher got {}", signal_name(number));
            job.abort(Failure { status: 128 + number, ..Failure::new(0, message) });
        }
        running.retain_mut(|(pe, child)| {
            let ended = child.try_wait().ok().flatten();
            if let Some(failure) = ended.and_then(|status| judge(job, *pe, status)) {
                job.abort(failure);
            }
            ended.is_none()
        });
        if job.failure().is_some() && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE {
            return;
        }
    }
}

/// What is wrong with the way that `pe` ended.
fn judge(job: &Job, pe: usize, ended: ExitStatus) -> Option<Failure> {
    let (status, message) = match (ended.code(), ended.signal().unwrap_or(0)) {
        (None, signal) => (128 + signal, format!("was killed by {}", signal_name(signal))),
        (Some(0), _) if job.state(pe) == State::Joined => {
            (1, "exited without finalising its context".into())
        }
        (Some(0), _) => {
            // So that peers that wait for it to join find out.
            job.advance(pe, State::Absent, State::Left);
            return None;
        }
        (Some(status), _) => (status, format!("exited with status {status}")),
    };
    Some(Failure { status, ..Failure::new(pe, message) })
}

fn signal_name(number: i32) -> String {
    signal_hook::low_level::signal_name(number)
        .map_or_else(|| format!("signal {number}"), String::from)
}
