//! The `symheap` command, which under other names is `oshrun`, `oshcc` and `oshc++`.

mod bench;
mod compiler;
mod destination;
mod doctor;
mod oshrun;
mod ps;
mod run;
mod trace;

use std::process::ExitCode;

use clap::Parser;

/// OpenSHMEM for CPUs and GPUs
#[derive(Parser)]
#[command(name = "symheap", version)]
enum Command {
    /// Run a program as several PEs on this machine
    Run(run::Options),
    /// Show what each PE of the running jobs is in
    Ps(ps::Options),
    /// Show what was found, what is missing, and how to mend it
    Doctor,
    /// Time calls, and check their results
    Bench(bench::Options),
    /// Keep an MPS daemon until standard input ends
    #[command(hide = true)]
    KeepMps,
}

fn dispatch() -> anyhow::Result<u8> {
    let mut args = std::env::args_os();
    let program = std::path::PathBuf::from(args.next().unwrap_or_default());
    let args = match program.file_name().and_then(|name| name.to_str()) {
        Some("oshcc") => return compiler::main("SYMHEAP_CC", "cc", args.collect()),
        Some("oshc++" | "oshcxx") => return compiler::main("SYMHEAP_CXX", "c++", args.collect()),
        Some("oshrun") => oshrun::translate(args)?,
        _ => args.collect(),
    };
    match Command::parse_from(["symheap".into()].into_iter().chain(args)) {
        Command::Run(options) => run::main(&options),
        Command::Ps(options) => ps::main(&options),
        Command::Doctor => Ok(doctor::main()),
        Command::Bench(options) => bench::main(&options).map(|()| 0),
        Command::KeepMps => run::mps::keep().map(|()| 0),
    }
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        eprintln!("symheap: {error:#}");
        1
    }))
}
