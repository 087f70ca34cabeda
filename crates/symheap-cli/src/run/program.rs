//! One program of a job, and how the process of each of its PEs is set up.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::thread::CpuSet;
use symheap_core::gpu::listing::find_tool;

use super::mps::Mps;
use super::signals::{FROM_TERMINAL, Signals};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

#[derive(Default, clap::Args)]
pub struct Program {
    /// PEs to start on this node
    #[arg(short = 'n', long, value_name = "N")]
    pub pes: usize,
    /// Set a variable for the PEs, which get all of this environment anyway
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub export: Vec<OsString>,
    /// Start the PEs in this folder
    #[arg(long, value_name = "DIR")]
    pub wdir: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

impl Program {
    pub fn check(&self) -> Result<()> {
        for export in &self.export {
            let has_name = !export.as_bytes().starts_with(b"=");
            ensure!(has_name, "-x {} names no variable", export.display());
        }
        if let Some(folder) = &self.wdir {
            ensure!(folder.is_dir(), "--wdir {} is not a folder", folder.display());
        }
        Ok(())
    }

    /// The names and values that `-x` gives.
    pub fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.export.iter().filter_map(|export| {
            let at =
                export.as_bytes().iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
            let (name, value) = export.as_bytes().split_at(at);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        })
    }

    /// Builds the command for one PE, which is bound to `cpus`.
    pub fn command(&self, signals: Signals, mps: Option<&Mps>, cpus: Option<CpuSet>) -> Command {
        let (program, folder) =
            (Path::new(&self.command[0]), self.wdir.as_deref().unwrap_or(Path::new(".")));
        // As under `mpirun`, a name that is not on the path may be in the working folder.
        let is_here = program.components().count() == 1
            && program.to_str().and_then(find_tool).is_none()
            && folder.join(program).is_file();
        let mut command =
            Command::new(if is_here { Path::new(".").join(program) } else { program.into() });
        command.args(&self.command[1..]);
        if let Some(folder) = &self.wdir {
            command.current_dir(folder);
        }
        command.envs(self.variables());
        let own = self.variables().filter(|(name, _)| *name == LIBRARY_PATH).last();
        let given = own.map(|(_, path)| path.into()).or_else(|| std::env::var_os(LIBRARY_PATH));
        command.envs(library_path(given).map(|path| (LIBRARY_PATH, path)));
        let under_mps = mps.inspect(|mps| mps.configure_client(&mut command)).is_some();
        let launcher = rustix::process::getpid();
        // SAFETY: the closure runs between fork and exec, and makes only async-signal-safe calls.
        unsafe {
            command.pre_exec(move || {
                if under_mps {
                    // Killing a client while its kernel runs can break the MPS server, so only we end it.
                    FROM_TERMINAL
                        .into_iter()
                        .for_each(|signal| _ = libc::signal(signal, libc::SIG_IGN));
                } else {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                }
                // The launcher may have died before the death signal was set up.
                if rustix::process::getppid() != Some(launcher) {
                    libc::_exit(1);
                }
                signals.unblock();
                cpus.iter().try_for_each(|cpus| Ok(rustix::thread::sched_setaffinity(None, cpus)?))
            });
        }
        command
    }
}

/// Appends the folder of the library that was installed with this command to the loader's `given` path,
/// for programs that were linked with a bare `-lsymheap`.
fn library_path(given: Option<OsString>) -> Option<OsString> {
    let lib = std::env::current_exe().ok()?.parent()?.with_file_name("lib");
    let given = given.filter(|path| !path.is_empty());
    let given = given.iter().flat_map(std::env::split_paths);
    lib.join("libsymheap.so.0").exists().then(|| std::env::join_paths(given.chain([lib])).ok())?
}
