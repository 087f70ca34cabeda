//! `symheap run`: starts a process for each PE, and ends them all when one fails.

mod binding;
pub mod mps;
mod node;
mod output;
pub mod processes;
mod signals;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mps::Mps;
use output::Outputs;
use processes::Orphans;
use rustix::thread::CpuSet;
use signals::{FROM_TERMINAL, Signals};
use symheap::device::abi::MAX_PES;
use symheap::internal::{Failure, INTERRUPT, Job, Server, Settings, State, find_tool, whereabouts};

use crate::trace;

/// How long the PEs of a failed job get to leave by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// How long their handlers get after a signal to stop, before the job counts as failed.
const FOR_HANDLERS: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// PEs to start on this machine
    #[arg(short = 'n', long, value_name = "N")]
    pes: usize,
    #[command(flatten)]
    node: node::Options,
    /// Set a variable for the PEs, which get all of this environment anyway
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    export: Vec<OsString>,
    /// Keep each PE on one of these, in turn
    #[arg(long, value_enum, default_value_t, value_name = "UNIT")]
    bind_to: binding::Unit,
    /// Start the PEs in this folder
    #[arg(long, value_name = "DIR")]
    wdir: Option<PathBuf>,
    /// Do not start an MPS daemon, even if processes share a GPU
    #[arg(long)]
    no_mps: bool,
    /// Write a timeline for Perfetto to FILE, and a picture of the traffic to FILE.svg
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns the job's exit status.
pub fn main(options: &Options) -> Result<u8> {
    for export in &options.export {
        if let [name, value] =
            export.as_bytes().splitn(2, |&byte| byte == b'=').collect::<Vec<_>>()[..]
        {
            ensure!(!name.is_empty(), "-x {} names no variable", export.display());
            // SAFETY: no other thread has started.
            unsafe { std::env::set_var(OsStr::from_bytes(name), OsStr::from_bytes(value)) };
        }
    }
    if let Some(folder) = &options.wdir {
        ensure!(folder.is_dir(), "--wdir {} is not a folder", folder.display());
    }
    let (no_gpu, cpus) = (Settings::from_env()?.shuns_gpu(), options.bind_to.groups()?);
    let node = options.node.rendezvous()?;
    let trace = options.trace.as_deref().map(trace::Files::create).transpose()?;
    let mps = if no_gpu || options.no_mps { Mps::current() } else { Mps::for_job(options.pes) };
    let signals = Signals::block();
    INTERRUPT.get_or_init(|| signals::is_stop_pending);
    let servers = Server::start(options.pes, node.as_ref())?;
    let jobs: Vec<_> = servers.iter().map(Server::job).collect();
    if trace.is_some() {
        if jobs[0].pes() > MAX_PES {
            let message =
                format!("a trace takes up to {MAX_PES} PEs, and the job has {}", jobs[0].pes());
            return Err(jobs[0].abort(Failure::new(jobs[0].here()[0], message)).into());
        }
        jobs.iter().for_each(|job| job.start_trace());
    }

    let (mut outputs, mut running, mut orphans) =
        (Outputs::default(), Vec::new(), Orphans::adopt());
    let pes =
        servers.iter().flat_map(|server| server.job().here().iter().map(move |&pe| (server, pe)));
    for (slot, (server, pe)) in pes.enumerate() {
        let mut command =
            command(options, signals, mps.as_ref(), cpus.iter().cycle().nth(slot).copied());
        command.envs(server.environment(pe)).stdin(if pe == 0 {
            Stdio::inherit()
        } else {
            Stdio::null()
        });
        let mut start =
            || command.stdout(outputs.open(pe, false)?).stderr(outputs.open(pe, true)?).spawn();
        match start() {
            Ok(child) => running.push((pe, child)),
            Err(cause) => {
                // The statuses that a shell gives.
                let status = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                let message = format!("cannot start `{}`: {cause}", options.command[0].display());
                server.job().abort(Failure { status, ..Failure::new(pe, message) });
                break;
            }
        }
    }
    let relay = outputs.pass_on()?;
    supervise(&servers, &mut running, &mut orphans, &signals, mps.is_some());
    if let Some(mps) = &mps {
        mps.terminate(running.iter().map(|(_, child)| child.id()));
    }
    running.iter_mut().for_each(|(_, child)| drop(child.kill()));
    running.iter_mut().for_each(|(_, child)| drop(child.wait()));
    let failure = jobs.iter().find_map(|job| job.failure());
    if failure.is_some() {
        // A script may have started the process that is the PE.
        mps.iter().for_each(|mps| mps.terminate(orphans.ids()));
        orphans.kill();
    }
    // A reader that has stalled must not keep a signal from ending us.
    signals.unblock();
    relay.finish();

    if let Some(failure) =
        failure.as_ref().filter(|failure| !failure.on_purpose || failure.status != 0)
    {
        let _ = writeln!(io::stderr(), "symheap: {}", failure.error());
    }
    let written = trace.map_or(Ok(()), |files| files.write(&jobs, &options.command));
    match (failure.map_or(0, |failure| failure.status as u8), written) {
        (status @ 1.., Err(error)) => {
            let _ = writeln!(io::stderr(), "symheap: {error:#}");
            Ok(status)
        }
        (status, written) => written.map(|()| status),
    }
}

fn command(
    options: &Options,
    signals: Signals,
    mps: Option<&Mps>,
    cpus: Option<CpuSet>,
) -> Command {
    let (program, folder) =
        (Path::new(&options.command[0]), options.wdir.as_deref().unwrap_or(Path::new(".")));
    // As under `mpirun`, a name that is not on the path may be in the working folder.
    let is_here = program.components().count() == 1
        && program.to_str().and_then(find_tool).is_none()
        && folder.join(program).is_file();
    let mut command =
        Command::new(if is_here { Path::new(".").join(program) } else { program.into() });
    command.args(&options.command[1..]);
    if let Some(folder) = &options.wdir {
        command.current_dir(folder);
    }
    command.envs(library_path().map(|path| ("LD_LIBRARY_PATH", path)));
    let under_mps = mps.inspect(|mps| mps.admit(&mut command)).is_some();
    let launcher = rustix::process::getpid();
    // SAFETY: all these calls are async-signal-safe.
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
            if rustix::process::getppid() != Some(launcher) {
                libc::_exit(1);
            }
            signals.unblock();
            cpus.iter().try_for_each(|cpus| Ok(rustix::thread::sched_setaffinity(None, cpus)?))
        });
    }
    command
}

/// The loader's path with the library that was installed with this command at its end, for programs
/// that were linked with a bare `-lsymheap`.
fn library_path() -> Option<OsString> {
    let lib = std::env::current_exe().ok()?.parent()?.with_file_name("lib");
    let given = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let given = given.iter().flat_map(std::env::split_paths);
    lib.join("libsymheap.so.0").exists().then(|| std::env::join_paths(given.chain([lib])).ok())?
}

/// Returns when all PEs have ended, on all machines, or when the job has failed and its grace is over.
fn supervise(
    servers: &[Server],
    running: &mut Vec<(usize, Child)>,
    orphans: &mut Orphans,
    signals: &Signals,
    under_mps: bool,
) {
    let (jobs, mut failed_at, mut stop) = (|| servers.iter().map(Server::job), None, None);
    let job_of = |pe| jobs().find(|job| job.is_here(pe)).expect("we started it");
    let stopped = |pe, number| {
        let message = format!("was stopped, since the launcher got {}", signals::name(number));
        Failure { status: 128 + number, ..Failure::new(pe, message) }
    };
    while !running.is_empty() || failed_at.is_none() && !jobs().all(Job::is_over) {
        let first = running.first().map_or(servers[0].job().here()[0], |(pe, _)| *pe);
        if let Some(signal) = signals.next(Duration::from_millis(20)) {
            // A second one is not kept waiting, and an MPS client must not die with its kernel running.
            if signal.stops()
                && (stop.is_some() || running.is_empty() || under_mps && jobs().any(Job::uses_gpu))
            {
                job_of(first).abort(stopped(first, signal.number));
            } else if !signal.from_terminal {
                for (_, child) in running.iter() {
                    // SAFETY: the child is ours, and has not been waited for.
                    unsafe { libc::kill(child.id() as i32, signal.number) };
                }
            }
            stop = stop.or(signal.stops().then(|| (signal.number, Instant::now())));
        }
        if let Some((number, _)) = stop.filter(|(_, at)| at.elapsed() > FOR_HANDLERS) {
            job_of(first).abort(stopped(first, number));
        }
        running.retain_mut(|(pe, child)| {
            let Ok(Some(ended)) = child.try_wait() else { return true };
            let by_our_signal = stop.filter(|(number, _)| ended.signal() == Some(*number));
            if let Some(failure) = by_our_signal
                .map(|(number, _)| stopped(*pe, number))
                .or_else(|| judge(job_of(*pe), *pe, child.id(), ended))
            {
                job_of(*pe).abort(failure);
            }
            false
        });
        orphans.reap(running.iter().map(|(_, child)| child.id()));
        if jobs().any(|job| job.failure().is_some()) {
            servers
                .iter()
                .filter(|server| server.job().failure().is_some())
                .for_each(Server::hang_up);
            if failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return;
            }
        }
    }
}

/// What is wrong with the way that `pe` ended.
fn judge(job: &Job, pe: usize, process: u32, ended: ExitStatus) -> Option<Failure> {
    let (status, message) = match (ended.code(), ended.signal().unwrap_or(0)) {
        (None, signal) => (128 + signal, format!("was killed by {}", signals::name(signal))),
        (Some(0), _) if job.state(pe) == State::Joined => {
            (1, "exited without finalising its context".into())
        }
        (Some(0), _) => {
            // So that peers that wait for it to join find out.
            job.advance(pe, job.state(pe), State::Gone);
            return None;
        }
        (Some(status), _) => (status, format!("exited with status {status}")),
    };
    Some(Failure { status, ..Failure::new(pe, format!("{message} {}", whereabouts(process))) })
}
