//! What the PEs of a test's job run. The suite starts itself again for each job.

pub mod atomics;
pub mod basics;
pub mod calls;
pub mod faults;
pub mod heaps;
pub mod interop;
pub mod teams;
pub mod values;
pub mod waits;

use symheap::{Context, ErrorKind, ProgramResult};

pub type Program = fn(&Context) -> ProgramResult<()>;

/// The device tests: they pass at any number of PEs, as threads and as processes.
pub const DEVICE_TESTS: [(&str, Program); 6] = [
    ("basics", basics::run),
    ("heaps", heaps::run),
    ("teams", teams::run),
    ("atomics", atomics::run),
    ("waits", waits::run),
    ("calls", calls::run),
];

/// Runs the program `name` on `pes` PEs, unless a launcher says how many. For `compile`, the
/// number picks a kernel to load.
pub fn main(name: &str, pes: usize) -> symheap::Result<()> {
    if let Some(fault) = name.strip_prefix("fault:") {
        return faults::main(fault, pes);
    }
    if name == "compile" {
        let kernel = calls::TYPES[pes].0;
        return Context::init()?.load(kernel).map(drop);
    }
    match DEVICE_TESTS.iter().find(|(known, _)| *known == name) {
        Some((_, program)) => symheap::run(pes, program).map(drop),
        None => interop::main(name),
    }
}

/// One case in this many is run. `SUITE_SAMPLE` sets it, for runs where every wait is slow.
pub fn sample() -> usize {
    std::env::var("SUITE_SAMPLE").map_or(1, |text| text.parse().expect("SUITE_SAMPLE is a number"))
}

/// Checks that `result` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_error<T>(result: symheap::Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("the call succeeded, and should have said {words:?}") };
    let message = error.to_string();
    assert!(
        error.kind() == kind && words.iter().all(|word| message.contains(word)),
        "{:?} `{message}` is not {kind:?} {words:?}",
        error.kind()
    );
}
