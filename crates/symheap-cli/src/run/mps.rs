//! NVIDIA's Multi-Process Service, without which processes on one GPU are time-sliced.
//!
//! A second process, the keeper, owns the private daemon and stops it when its standard input
//! ends. That happens however the launcher ends, even by SIGKILL.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use symheap_core::gpu::cuda::mps::{CONTROL, PIPES, running_daemon};
use symheap_core::gpu::listing::find_tool;
use symheap_core::gpu::visible_gpus;

use super::processes::Orphans;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// A GPU's server has room for 48 clients with the default of 2 connections each.
const CONNECTIONS_PER_GPU: usize = 96;
/// A server takes two seconds to terminate a client that is still alive after a kernel's fault.
const TERMINATE_LIMIT: Duration = Duration::from_millis(2500);
/// How long the daemon gets to quit. If the launcher was killed, its PEs take a few seconds to exit.
const QUIT_LIMIT: Duration = Duration::from_secs(10);
/// The limit after a failed job, which has no clients left and must end within five seconds.
const QUIT_LIMIT_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// What the launcher writes to the keeper to select that limit.
const FAILED: &[u8] = b"failed";

/// A running daemon.
pub struct Mps {
    pipes: PathBuf,
    /// For a daemon that we started: its keeper process, and how many PEs share a GPU.
    private: Option<(Child, usize)>,
}

impl Mps {
    /// Finds the daemon that CUDA programs started from here would use anyway.
    pub fn current() -> Option<Self> {
        running_daemon().map(|pipes| Self { pipes, private: None })
    }

    /// Finds the current daemon, or starts one if `pes` processes have to share GPUs. The PEs warn if they
    /// end up without one.
    pub fn for_job(pes: usize) -> Option<Self> {
        Self::current().or_else(|| {
            let sharers =
                pes.div_ceil(Some(visible_gpus().len()).filter(|gpus| (1..pes).contains(gpus))?);
            Self::start(sharers)
                .inspect_err(|error| eprintln!("symheap: warning: cannot start MPS: {error:#}"))
                .ok()
        })
    }

    fn start(sharers: usize) -> Result<Self> {
        let mut keeper = Command::new(env::current_exe()?);
        // In its own process group, the keeper does not get the terminal's signals.
        keeper.arg("keep-mps").process_group(0);
        let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answer = keeper.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
        let mps =
            Self { pipes: answer.unwrap_or_default().into(), private: Some((keeper, sharers)) };
        ensure!(mps.pipes.is_dir(), "see the message above");
        Ok(mps)
    }

    /// Sets the variables that make the process of `command` a client of our daemon.
    pub fn configure_client(&self, command: &mut Command) {
        let Some((_, sharers)) = self.private else { return };
        // The daemon took the visible GPUs, and its clients see just those, numbered from 0.
        let numbers: Vec<_> = (0..visible_gpus().len()).map(|number| number.to_string()).collect();
        command.env(PIPES, &self.pipes).env(VISIBLE, numbers.join(","));
        if env::var_os(CONNECTIONS).is_none() {
            command.env(CONNECTIONS, (CONNECTIONS_PER_GPU / sharers).clamp(2, 8).to_string());
        }
    }

    /// Ends the GPU work of these clients, after which they can be killed safely.
    pub fn terminate(&self, clients: impl Iterator<Item = u32>) {
        let clients: Vec<_> = clients.collect();
        if clients.is_empty() {
            return;
        }
        let servers =
            ask(&self.pipes, "get_server_list\n", Duration::from_millis(500)).unwrap_or_default();
        let each = |server| {
            clients.iter().map(move |client| format!("terminate_client {server} {client}\n"))
        };
        let commands: String = servers.split_whitespace().flat_map(each).collect();
        let _ = ask(&self.pipes, &commands, TERMINATE_LIMIT);
    }

    /// Tells the keeper that the job has failed, and that all its processes have ended.
    pub fn report_failure(&self) {
        if let Some((Child { stdin: Some(input), .. }, _)) = &self.private {
            let _ = (&*input).write_all(FAILED);
        }
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        if let Some((keeper, _)) = &mut self.private {
            // This closes its standard input first.
            let _ = keeper.wait();
        }
    }
}

fn control(pipes: &Path) -> Result<Command> {
    let mut command =
        Command::new(find_tool(CONTROL).with_context(|| format!("{CONTROL} was not found"))?);
    command.env(PIPES, pipes).stderr(Stdio::null());
    Ok(command)
}

/// Sends `commands` to the daemon, and returns what it has answered within `limit`.
fn ask(pipes: &Path, commands: &str, limit: Duration) -> Result<String> {
    let mut child = control(pipes)?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let _ = child.stdin.take().map(|mut input| input.write_all(commands.as_bytes()));
    wait_until(limit, || !matches!(child.try_wait(), Ok(None)));
    let _ = child.kill();
    Ok(String::from_utf8_lossy(&child.wait_with_output()?.stdout).into())
}

fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() && began.elapsed() < limit {
        thread::sleep(Duration::from_millis(5));
    }
}

/// The keeper: starts a daemon, prints its folder, and stops it when standard input ends.
pub fn keep() -> Result<()> {
    // A batch system signals every process of a job, and the daemon must still be stopped.
    signal_hook::flag::register(libc::SIGTERM, Default::default())?;
    let folder = tempfile::Builder::new().prefix("symheap-mps-").tempdir()?;
    let pipes = folder.path();
    let orphans = Orphans::adopt();
    let mut daemon = control(pipes)?;
    daemon.arg("-d").env("CUDA_MPS_LOG_DIRECTORY", pipes);
    let started = daemon.stdin(Stdio::null()).stdout(Stdio::null()).status()?;
    ensure!(started.success(), "{CONTROL} -d ended with {started}");
    let mut report = Vec::new();
    if writeln!(io::stdout(), "{}", pipes.display()).is_ok() {
        let _ = io::stdin().read_to_end(&mut report);
    }
    let limit = if report == FAILED { QUIT_LIMIT_AFTER_FAILURE } else { QUIT_LIMIT };
    let began = Instant::now();
    let stopped = ask(pipes, "quit -t 5\n", limit);
    wait_until(limit.saturating_sub(began.elapsed()), || orphans.have_ended());
    // Without its folder, nobody could stop a daemon or a server that has not quit.
    orphans.kill();
    stopped.map(drop)
}
