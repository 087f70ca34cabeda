//! The `symheap` command, which under other names is `oshrun`, `oshcc` and `oshc++`.

mod bench;
mod compiler;
mod destination;
mod doctor;
mod oshrun;
mod ps;
mod run;
mod trace;

use std::ffi::OsString;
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

/// What the program was asked to do, under any of its names.
enum Request {
    /// The variable that names the compiler, its default, and the arguments.
    Compile(&'static str, &'static str, Vec<OsString>),
    Command(Box<Command>),
}

fn parse() -> anyhow::Result<Request> {
    let mut args = std::env::args_os();
    let program = std::path::PathBuf::from(args.next().unwrap_or_default());
    let args: Vec<_> = args.collect();
    Ok(match program.file_name().and_then(|name| name.to_str()) {
        Some("oshcc") => Request::Compile("SYMHEAP_CC", "cc", args),
        Some("oshc++" | "oshcxx") => Request::Compile("SYMHEAP_CXX", "c++", args),
        Some("oshrun") => Request::Command(oshrun::parse(&args)?.into()),
        _ => {
            Request::Command(Command::parse_from(["symheap".into()].into_iter().chain(args)).into())
        }
    })
}

fn dispatch(request: Request) -> anyhow::Result<u8> {
    match request {
        Request::Compile(variable, default, args) => compiler::main(variable, default, args),
        Request::Command(command) => match *command {
            Command::Run(options) => run::main(&options),
            Command::Ps(options) => ps::main(&options),
            Command::Doctor => Ok(doctor::main()),
            Command::Bench(options) => bench::main(&options).map(|()| 0),
            Command::KeepMps => run::mps::keep().map(|()| 0),
        },
    }
}

fn main() -> ExitCode {
    let request = parse();
    if let Ok(Request::Command(command)) = &request
        && let Command::Run(options) = &**command
    {
        for (name, value) in options.shared_variables() {
            // SAFETY: the process has one thread, since all that has run is the parsing of its arguments.
            unsafe { std::env::set_var(name, value) };
        }
    }
    ExitCode::from(request.and_then(dispatch).unwrap_or_else(|error| {
        symheap_core::say(&format!("{error:#}"));
        1
    }))
}
