//! `symheap run`: starts a process for each PE, and ends them all when one fails.

pub mod binding;
pub mod mps;
mod node;
mod output;
pub mod processes;
mod program;
mod pytorch;
mod signals;

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use mps::Mps;
use output::Outputs;
use processes::Orphans;
pub use program::Program;
use signals::Signals;
use symheap::device::abi::MAX_PES;
use symheap_core::base::settings::{Settings, parse_time};
use symheap_core::base::system::whereabouts;
use symheap_core::bootstrap::local::Server;
use symheap_core::job::{Failure, INTERRUPT, Job, State};
use symheap_core::{hang, say};

use crate::trace;

/// How long the PEs of a failed job get to exit by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// How long the PEs' signal handlers get after a signal to stop, before the job counts as failed.
const HANDLER_GRACE: Duration = Duration::from_secs(3);
/// How long filters behind the PEs' output, such as `tee`, get to finish after a job that has failed.
const FILTER_GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub first: Program,
    /// The programs that follow a `:` on `oshrun`'s command line.
    #[arg(skip)]
    pub others: Vec<Program>,
    #[command(flatten)]
    node: node::Options,
    /// Bind each PE to one such unit of CPUs, round-robin
    #[arg(long, value_enum, default_value_t, value_name = "UNIT")]
    bind_to: binding::Unit,
    /// Print the CPUs that each PE may run on
    #[arg(long)]
    report_bindings: bool,
    #[command(flatten)]
    output: output::Options,
    /// End the job after this time, such as 90 or 10m, with a report of what its PEs wait for
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,
    /// Do not start an MPS daemon, even if processes share a GPU
    #[arg(long)]
    no_mps: bool,
    /// Write a timeline for Perfetto to FILE, and a picture of the traffic to FILE.svg
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    parse_time(text).ok_or("give seconds, or a time such as 30s or 10m")
}

impl Options {
    fn programs(&self) -> impl Iterator<Item = &Program> {
        std::iter::once(&self.first).chain(&self.others)
    }

    /// The `-x` variables that hold for all PEs. The launcher needs them too, since they may choose
    /// GPUs or the job's settings.
    pub fn shared_variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        let is_shared = |variable: &_| {
            self.others.iter().all(|other| other.variables().any(|own| own == *variable))
        };
        self.first.variables().filter(is_shared)
    }
}

/// Returns the job's exit status.
pub fn main(options: &Options) -> Result<u8> {
    options.programs().try_for_each(Program::check)?;
    let count =
        options.programs().fold(0, |count: usize, program| count.saturating_add(program.pes));
    let (no_gpu, cpus) = (Settings::from_env()?.shuns_gpu(), options.bind_to.groups()?);
    let node = options.node.rendezvous()?;
    options.output.prepare()?;
    let mut trace = options.trace.as_deref().map(trace::Files::create).transpose()?;
    let mps = if no_gpu || options.no_mps { Mps::current() } else { Mps::for_job(count) };
    let signals = Signals::block();
    INTERRUPT.get_or_init(|| signals::is_stop_pending);
    let servers = Server::start(count, node.as_ref())?;
    let jobs: Vec<_> = servers.iter().map(Server::job).collect();
    if trace.is_some() {
        if jobs[0].pes() > MAX_PES {
            let message =
                format!("a trace takes up to {MAX_PES} PEs, and the job has {}", jobs[0].pes());
            return Err(jobs[0].abort(Failure::new(jobs[0].local_pes()[0], message)).into());
        }
        jobs.iter().for_each(|job| job.start_trace());
    }

    let (mut outputs, mut running, mut orphans) =
        (Outputs::new(&options.output), Vec::new(), Orphans::adopt());
    let pes = servers
        .iter()
        .flat_map(|server| server.job().local_pes().iter().map(move |&pe| (server, pe)));
    let master = pytorch::master(options.node.server().filter(|_| node.is_some()).as_deref());
    let programs = options.programs().flat_map(|program| std::iter::repeat_n(program, program.pes));
    for (local_rank, ((server, pe), program)) in pes.zip(programs).enumerate() {
        let bound = cpus.iter().cycle().nth(local_rank).copied();
        if options.report_bindings {
            say(&format!("PE {pe} {}", binding::describe(bound)));
        }
        let mut command = program.command(signals, mps.as_ref(), bound);
        let input = if pe == 0 { Stdio::inherit() } else { Stdio::null() };
        command.envs(server.environment(pe)).stdin(input);
        let ranks = pytorch::ranks([pe, server.job().pes()], [local_rank, count]);
        for (name, value) in ranks.chain(master.iter().cloned()) {
            if program.variables().all(|(given, _)| given != name) {
                command.env(name, value);
            }
        }
        let mut start = || {
            let _marker = server.marker(pe)?;
            command.stdout(outputs.open(pe, false)?).stderr(outputs.open(pe, true)?).spawn()
        };
        match start() {
            Ok(child) => running.push((pe, child)),
            Err(cause) => {
                // A shell gives the same statuses.
                let status = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                let message = format!("cannot start `{}`: {cause}", program.command[0].display());
                // Do not replace an earlier trace with that of a job that never ran.
                trace = None;
                server.job().abort(Failure { status, ..Failure::new(pe, message) });
                break;
            }
        }
    }
    let relay = outputs.forward()?;
    supervise(&servers, &mut running, &mut orphans, &signals, mps.is_some(), options.timeout);
    if let Some(mps) = &mps {
        mps.terminate(running.iter().map(|(_, child)| child.id()));
    }
    running.iter_mut().for_each(|(_, child)| drop(child.kill()));
    running.iter_mut().for_each(|(_, child)| drop(child.wait()));
    let failure = jobs.iter().find_map(|job| job.failure());
    if failure.is_some() {
        // If the program is a wrapper script, the real PE may now be an orphan.
        mps.iter().for_each(|mps| mps.terminate(orphans.ids()));
        relay.wait(FILTER_GRACE);
        orphans.kill();
        mps.iter().for_each(Mps::report_failure);
    }
    // If the reader of our output has stalled, a signal must still be able to end us.
    signals.unblock();
    let relayed = relay.finish();

    if let Some(failure) =
        failure.as_ref().filter(|failure| !failure.on_purpose || failure.status != 0)
    {
        say(&failure.error().to_string());
    }
    let traced = trace.map_or(Ok(()), |files| files.write(&jobs, &options.first.command));
    let mut status = failure.map_or(0, |failure| failure.status as u8);
    for error in [relayed, traced].into_iter().filter_map(Result::err) {
        say(&format!("{error:#}"));
        status = status.max(1);
    }
    Ok(status)
}

/// Forwards signals and collects exit statuses. Returns when all PEs on all nodes have ended, or when
/// the job has failed and its grace period is over.
fn supervise(
    servers: &[Server],
    running: &mut Vec<(usize, Child)>,
    orphans: &mut Orphans,
    signals: &Signals,
    under_mps: bool,
    timeout: Option<Duration>,
) {
    let began = Instant::now();
    let (jobs, mut failed_at, mut stop) = (|| servers.iter().map(Server::job), None, None);
    let job_of = |pe| jobs().find(|job| !job.is_remote(pe)).expect("we started it");
    let stopped = |pe, number| {
        let message = format!("was stopped, since the launcher got {}", signals::name(number));
        Failure { status: 128 + number, ..Failure::new(pe, message) }
    };
    while !running.is_empty() || failed_at.is_none() && !jobs().all(Job::is_over) {
        let first = running.first().map_or(servers[0].job().local_pes()[0], |(pe, _)| *pe);
        if let Some(signal) = signals.next(Duration::from_millis(20)) {
            // A second signal to stop fails the job at once. So does the first under MPS, whose clients
            // must not die while a kernel is running.
            if signal.stops()
                && (stop.is_some() || running.is_empty() || under_mps && jobs().any(Job::uses_gpu))
            {
                job_of(first).abort(stopped(first, signal.number));
            } else if !signal.from_terminal {
                for (_, child) in running.iter() {
                    // SAFETY: the child has not been waited for, so its process id is still its own.
                    unsafe { libc::kill(child.id() as i32, signal.number) };
                }
            }
            stop = stop.or(signal.stops().then(|| (signal.number, Instant::now())));
        }
        if let Some((number, _)) = stop.filter(|(_, at)| at.elapsed() > HANDLER_GRACE) {
            job_of(first).abort(stopped(first, number));
        }
        if let Some(limit) = timeout.filter(|limit| !limit.is_zero() && began.elapsed() > *limit) {
            hang::time_out(
                job_of(first),
                first,
                &format!("the job has passed its --timeout of {limit:?}"),
            );
        }
        running.retain_mut(|(pe, child)| {
            let Ok(Some(ended)) = child.try_wait() else { return true };
            let by_our_signal = stop.filter(|(number, _)| ended.signal() == Some(*number));
            if let Some(failure) = by_our_signal
                .map(|(number, _)| stopped(*pe, number))
                .or_else(|| exit_failure(job_of(*pe), *pe, child.id(), ended))
            {
                job_of(*pe).abort(failure);
            }
            false
        });
        orphans.reap(running.iter().map(|(_, child)| child.id()));
        if jobs().any(|job| job.failure().is_some()) {
            let failed = servers.iter().filter(|server| server.job().failure().is_some());
            failed.for_each(Server::hang_up);
            if failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return;
            }
        }
    }
}

/// Returns the failure that the exit of PE `pe` means, if it did not end cleanly.
fn exit_failure(job: &Job, pe: usize, process: u32, ended: ExitStatus) -> Option<Failure> {
    let (status, message) = match (ended.code(), ended.signal().unwrap_or(0)) {
        (None, signal) => (128 + signal, format!("was killed by {}", signals::name(signal))),
        (Some(0), _) if job.state(pe) == State::Joined => {
            (1, "exited without finalising its context".into())
        }
        (Some(0), _) => {
            // This tells any peers that are waiting for it to join.
            job.advance(pe, job.state(pe), State::Gone);
            return None;
        }
        (Some(status), _) => (status, format!("exited with status {status}")),
    };
    Some(Failure { status, ..Failure::new(pe, format!("{message} {}", whereabouts(process))) })
}
