//! PMI-1, as MPICH's Hydra and `srun --mpi=pmi2` speak it: lines of `key=value` on an inherited socket.

use std::env;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use super::launchers::Store;
use super::mpi;
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Our copy of the socket, and the process that is to say goodbye on it.
static SOCKET: OnceLock<(File, u32)> = OnceLock::new();

pub struct Pmi {
    rank: [usize; 2],
    /// Of the job's store.
    name: String,
}

pub fn is_offered() -> bool {
    env::var_os("PMI_FD").is_some()
}

/// Sends a command, and returns the value of `wanted` in its answer.
fn ask(command: &str, wanted: &str) -> Result<String> {
    let (mut socket, mut answer) = (&SOCKET.wait().0, String::new());
    let asked = socket.write_all(format!("cmd={command}\n").as_bytes());
    // Nothing follows an answer, so nothing is lost with the buffer.
    asked
        .and_then(|()| BufReader::new(socket).read_line(&mut answer))
        .map_err(Error::system("talk to the launcher"))?;
    let field = |name: &str| {
        answer.split_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    };
    let value =
        field(wanted).filter(|_| field("rc").is_none_or(|code| code == "0")).map(String::from);
    let name = command.split(' ').next().unwrap_or(command);
    value.ok_or_else(|| {
        Error::new(
            ErrorKind::System,
            format!("the launcher answers `{name}` with `{}`", answer.trim()),
        )
    })
}

/// A launcher takes an exit without this for a failure.
extern "C" fn finalize() {
    if SOCKET.wait().1 == std::process::id() && !mpi::has_started() {
        let _ = ask("finalize", "cmd");
    }
}

pub fn connect() -> Result<Pmi> {
    let numbers =
        ["PMI_FD", "PMI_RANK", "PMI_SIZE"].map(|name| env::var(name).ok()?.parse::<u16>().ok());
    let [socket, rank, size] = numbers.map(|number| usize::from(number.unwrap_or(0)));
    ensure!(
        !numbers.contains(&None) && rank < size,
        Invalid,
        "PMI_FD, PMI_RANK and PMI_SIZE are not a launcher's"
    );
    let start = || {
        // SAFETY: the launcher has left that file open. If it has not, copying it fails.
        let socket = unsafe { BorrowedFd::borrow_raw(socket as i32) }.try_clone_to_owned();
        let socket = socket.map_err(Error::system("use the launcher's PMI_FD"))?;
        if SOCKET.set((socket.into(), std::process::id())).is_ok() {
            ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
            // SAFETY: the function lasts as long as the process.
            unsafe { libc::atexit(finalize) };
        }
        ask("get_my_kvsname", "kvsname")
    };
    Ok(Pmi { rank: [rank, size], name: start().map_err(|error| error.on(rank))? })
}

impl Store for Pmi {
    fn rank(&self) -> [usize; 2] {
        self.rank
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        ask(&format!("put kvsname={} key={key} value={value}", self.name), "cmd").map(drop)
    }

    fn barrier(&mut self) -> Result<()> {
        ask("barrier_in", "cmd").map(drop)
    }

    fn get(&mut self, _: usize, key: &str) -> Result<String> {
        ask(&format!("get kvsname={} key={key}", self.name), "value")
    }
}
