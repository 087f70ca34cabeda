//! The `symheap` command. Called by the names `oshrun`, `oshcc` and `oshc++`, it acts as those.

mod bench;
mod command;
mod compiler;
mod doctor;
mod oshrun;
mod output_file;
mod ps;
mod run;
mod trace;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use command::Command;

/// What the program was asked to do, under any of its names.
enum Request {
    /// The environment variable that names the compiler, the default compiler, and the arguments.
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
