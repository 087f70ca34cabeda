//! `oshrun`: `symheap run`, with the flags of job scripts that were written for Open MPI.

mod count;

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use count::Layout;

use crate::command::Command;
use crate::run::Program;

/// The flags that hold for the whole job, whichever program they stand before.
#[derive(Default)]
struct JobFlags {
    /// The flags as `symheap run` spells them.
    translated: Vec<OsString>,
    layout: Layout,
}

/// Translates `args` to a `symheap run` command. A `:` separates programs, whose PEs are numbered in that order.
pub fn parse(args: &[OsString]) -> Result<Command> {
    let mut job = JobFlags::default();
    let parts = args.split(|arg| arg == ":").map(|part| job.read_program(part));
    let (counts, mut programs): (Vec<_>, Vec<_>) = parts.collect::<Result<_>>()?;
    ensure!(
        programs.iter().all(|program| !program.command.is_empty()),
        "oshrun needs a program to run{}; see `oshrun --help`",
        if programs.len() > 1 { " on each side of `:`" } else { "" }
    );
    for (program, pes) in programs.iter_mut().zip(job.layout.counts(&counts)?) {
        program.pes = pes;
    }
    // Clap checks the job's flags, with a placeholder for the programs.
    let words = ["symheap", "run", "-n1"].map(OsString::from).into_iter().chain(job.translated);
    let mut command = Command::parse_from(words.chain(["--".into(), "program".into()]));
    if let Command::Run(options) = &mut command {
        options.first = programs.remove(0);
        options.others = programs;
    }
    Ok(command)
}

impl JobFlags {
    /// Reads one program with the flags before it, and returns its `-np` too.
    fn read_program(&mut self, args: &[OsString]) -> Result<(Option<usize>, Program)> {
        let (mut args, mut pes, mut program) =
            (args.iter().cloned().peekable(), None, Program::default());
        while let Some(arg) = args.next_if(|arg| arg.as_encoded_bytes().starts_with(b"-")) {
            let arg = arg.to_string_lossy().into_owned();
            let word = arg.trim_start_matches('-');
            let letters = word.trim_end_matches(|digit: char| digit.is_ascii_digit());
            let (flag, mut attached) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(value.into())),
                None if letters != word && ["n", "np", "c", "N"].contains(&letters) => {
                    (letters, Some(word[letters.len()..].into()))
                }
                None => (word, None),
            };
            let mut next = || attached.take().or_else(|| args.next());
            let mut value = || next().with_context(|| format!("{arg} needs a value"));
            let mut text = || value().map(|value: OsString| value.to_string_lossy().into_owned());
            let name = arg.split('=').next().unwrap_or(&arg);
            match flag {
                "" => break,
                "n" | "np" | "c" | "pes" => pes = Some(count::parse(name, &text()?)?),
                "N" | "npernode" => self.layout.limit_per_node(name, &text()?)?,
                "ppn" => self.layout.per_node = Some(count::parse(name, &text()?)?),
                "map-by" => self.layout.map_by(&text()?)?,
                "mca" | "gmca" | "prtemca" | "pmixmca" => {
                    self.layout.parameter(&text()?, &text()?)?
                }
                "H" | "host" | "hosts" => self.layout.hosts(&text()?)?,
                "hostfile" | "machinefile" => {
                    let file = value()?;
                    let hosts = std::fs::read_to_string(&file)
                        .with_context(|| format!("cannot read {}", file.display()))?;
                    self.layout.hostfile(&hosts)?;
                }
                "x" => program.export.push(value()?),
                "wdir" | "wd" => program.wdir = Some(value()?.into()),
                "trace" | "timeout" | "output-filename" | "nodes" | "node-id" | "server" => {
                    self.translated.extend([format!("--{flag}").into(), value()?]);
                }
                "bind-to" => {
                    // Qualifiers after a colon only lift restrictions of Open MPI that we do not have.
                    let unit = text()?.split(':').next().unwrap_or("").to_lowercase();
                    self.translated.extend(["--bind-to".into(), unit.into()]);
                }
                "no-mps" | "tag-output" | "report-bindings" => {
                    self.translated.push(format!("--{flag}").into())
                }
                // Clap prints these, and exits.
                "h" | "help" => _ = Command::parse_from(["symheap", "run", "--help"]),
                "V" | "version" => _ = Command::parse_from(["symheap", "--version"]),
                // These tune what symheap does not have.
                "oversubscribe" | "allow-run-as-root" | "use-hwthread-cpus" => {}
                "display-map" | "quiet" | "q" => {}
                "rank-by" | "prefix" => _ = value()?,
                _ => bail!("oshrun does not know the flag {arg}; see `oshrun --help`"),
            }
        }
        program.command = args.collect();
        Ok((pes, program))
    }
}
