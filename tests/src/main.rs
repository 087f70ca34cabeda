//! Tests that run whole jobs, on a GPU if there is one and otherwise on the emulator.
//!
//! `suite --program NAME PES` is one such job, and anything else is read as a test filter.

mod cases;
mod kernels;
mod programs;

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
    cases::run(libtest_mimic::Arguments::from_args())
}
