//! `oshrun`: `symheap run`, with the flags of job scripts that were written for Open MPI.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};

/// Flags that tune what symheap does not have, with the number of values that each takes.
const IGNORED: [(&str, usize); 14] = [
    ("oversubscribe", 0),
    ("allow-run-as-root", 0),
    ("use-hwthread-cpus", 0),
    ("report-bindings", 0),
    ("display-map", 0),
    ("quiet", 0),
    ("q", 0),
    ("map-by", 1),
    ("rank-by", 1),
    ("prefix", 1),
    ("mca", 2),
    ("gmca", 2),
    ("prtemca", 2),
    ("pmixmca", 2),
];

/// The arguments for `symheap`. With no count there is a PE for each CPU.
pub fn translate(args: impl Iterator<Item = OsString>) -> Result<Vec<OsString>> {
    let (mut args, mut ours) = (args.peekable(), Vec::<OsString>::from(["run".into()]));
    let mut pes = std::thread::available_parallelism()?.to_string().into();
    while let Some(arg) = args.next_if(|arg| arg.as_encoded_bytes().starts_with(b"-")) {
        let arg = arg.to_string_lossy().into_owned();
        let (flag, mut attached) = match arg.trim_start_matches('-').split_once('=') {
            Some((flag, value)) => (flag, Some(value.into())),
            None => (arg.trim_start_matches('-'), None),
        };
        let mut value = || {
            attached.take().or_else(|| args.next()).with_context(|| format!("{arg} needs a value"))
        };
        match flag {
            "" => break,
            "n" | "np" | "c" | "N" | "npernode" | "ppn" | "pes" => pes = value()?,
            "x" => ours.extend(["-x".into(), value()?]),
            "trace" | "nodes" | "node-id" | "server" => {
                ours.extend([format!("--{flag}").into(), value()?]);
            }
            "wdir" | "wd" => ours.extend(["--wdir".into(), value()?]),
            "bind-to" => {
                // What follows a colon only allows more than Open MPI would.
                let unit =
                    value()?.to_string_lossy().split(':').next().unwrap_or("").to_lowercase();
                ours.extend(["--bind-to".into(), unit.into()]);
            }
            "no-mps" => ours.push("--no-mps".into()),
            "H" | "host" | "hosts" => check_hosts(value()?.to_string_lossy().split(','))?,
            "hostfile" | "machinefile" => {
                let file = value()?;
                let hosts = std::fs::read_to_string(&file)
                    .with_context(|| format!("cannot read {}", file.display()))?;
                check_hosts(
                    hosts
                        .lines()
                        .filter_map(|line| line.split('#').next()?.split_whitespace().next()),
                )?;
            }
            "h" | "help" => return Ok(["run".into(), "--help".into()].into()),
            "V" | "version" => return Ok(["--version".into()].into()),
            _ => {
                let Some((_, values)) = IGNORED.iter().find(|(known, _)| *known == flag) else {
                    bail!("oshrun does not know the flag {arg}; see `oshrun --help`");
                };
                (0..*values).try_for_each(|_| value().map(drop))?;
            }
        }
    }
    ours.extend(["-n".into(), pes, "--".into()]);
    ours.extend(args);
    Ok(ours)
}

fn check_hosts<'a>(hosts: impl Iterator<Item = &'a str>) -> Result<()> {
    let system = rustix::system::uname();
    let own = system.nodename().to_string_lossy();
    for host in hosts.filter_map(|host| host.split(':').next()) {
        let is_here =
            ["localhost", "127.0.0.1", &own, own.split('.').next().unwrap_or("")].contains(&host);
        ensure!(
            is_here,
            "oshrun starts PEs on this machine, and {host} is not this one: use mpirun, srun or `symheap run --nodes`"
        );
    }
    Ok(())
}
