//! Tests that run whole jobs, on a GPU if there is one and otherwise on the emulator.
//!
//! `suite --program NAME PES` is one such job, and anything else is read as a test filter.

mod kernels;
mod programs;
mod trials;

use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().collect();
    if let [_, flag, name, pes] = &args[..]
        && flag == "--program"
    {
        let result = programs::main(name, pes.parse().expect("a number of PEs"));
        return result
            .inspect_err(|error| eprintln!("Error: {error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut arguments = libtest_mimic::Arguments::from_args();
    // Jobs that share the cores, or a GPU, only slow each other down.
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials::all()).exit_code()
}
