//! The `symheap` command. Called by the names `oshrun`, `oshcc`, `oshc++` and `oshinfo`, it acts as those.

mod bench;
mod command;
mod compiler;
mod doctor;
mod kernels;
mod manual_pages;
mod oshrun;
mod output_file;
mod ps;
mod run;
mod trace;

use std::process::ExitCode;

use clap::Parser;
use command::Command;

/// Acts on the program's name and arguments, and returns the exit status.
fn dispatch() -> anyhow::Result<u8> {
    let mut args = std::env::args_os();
    let program = std::path::PathBuf::from(args.next().unwrap_or_default());
    let args: Vec<_> = args.collect();
    let command = match program.file_name().and_then(|name| name.to_str()) {
        Some("oshcc") => return compiler::main("SYMHEAP_CC", "cc", args),
        Some("oshc++" | "oshcxx" | "oshCC") => return compiler::main("SYMHEAP_CXX", "c++", args),
        Some("oshinfo") => {
            symheap_core::base::settings::print_version(true);
            println!("installed in {}", compiler::prefix()?.display());
            return Ok(0);
        }
        Some("oshrun") => oshrun::parse(&args)?,
        _ => Command::parse_from(["symheap".into()].into_iter().chain(args)),
    };
    match command {
        Command::Run(options) => {
            for (name, value) in options.shared_variables() {
                // SAFETY: the process has one thread, since it has only parsed its arguments so far.
                unsafe { std::env::set_var(name, value) };
            }
            run::main(&options)
        }
        Command::Ps(options) => ps::main(&options),
        Command::Doctor(options) => Ok(doctor::main(&options)),
        Command::Bench(options) => bench::main(&options).map(|()| 0),
        Command::ManualPages { folder } => manual_pages::write(&folder).map(|()| 0),
        Command::KeepMps => run::mps::keep().map(|()| 0),
    }
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        symheap_core::say(&format!("{error:#}"));
        1
    }))
}
