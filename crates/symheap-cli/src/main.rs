//! The `symheap` command.

mod bench;
mod doctor;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// OpenSHMEM for CPUs and GPUs
#[derive(Parser)]
#[command(name = "symheap", version)]
enum Command {
    /// Run a program as several PEs on this machine
    Run(run::Options),
    /// Show what was found, what is missing, and how to mend it
    Doctor,
    /// Time calls from kernels, and check their results
    Bench(bench::Options),
    /// Keep an MPS daemon until standard input ends
    #[command(hide = true)]
    KeepMps,
}

fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(options) => run::main(&options),
        Command::Doctor => Ok(doctor::main()),
        Command::Bench(options) => bench::main(&options).map(|()| 0),
        Command::KeepMps => run::mps::keep().map(|()| 0),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        eprintln!("symheap: {error:#}");
        1
    }))
}
