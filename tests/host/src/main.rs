//! `host-tests NAME PES` runs one job that tests the host's calls, in both spaces.

mod allocation;
#[path = "../../src/programs/checks.rs"]
mod checks;
mod cluster;
mod collectives;
mod communicator;
mod kernels;
mod language;
mod mixed;
mod model;
mod streams;
mod together;
mod transfers;
#[path = "../../src/programs/values.rs"]
#[allow(dead_code)]
mod values;
mod words;

use symheap::{Context, Device, Host, ProgramResult};

type Program = fn(&Context) -> ProgramResult<()>;

fn main() -> symheap::Result<()> {
    let [_, name, pes] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: host-tests NAME PES")
    };
    let pes = pes.parse().expect("a number of PEs");
    let programs: &[Program] = match name.as_str() {
        "host_only" => &[transfers::run::<Host>, words::run::<Host>, together::has_no_driver],
        "calls" => &[
            transfers::run::<Host>,
            transfers::run::<Device>,
            words::run::<Host>,
            words::run::<Device>,
            collectives::run,
            allocation::run::<Host>,
            allocation::run::<Device>,
            together::run,
        ],
        "language" => &[language::run],
        "print" => &[language::print::<false>],
        "print_and_fail" => &[language::print::<true>],
        "streams" => &[streams::run],
        "cluster" => &[
            cluster::layout,
            cluster::large::<Host>,
            cluster::large::<Device>,
            cluster::unattended,
        ],
        way @ ("mpi" | "tcp" | "id") => return cluster::start(way, pes),
        "communicator" => return communicator::main(pes),
        name if let Some(name) = name.strip_prefix("mistake_") => {
            return symheap::run(pes, |ctx| streams::mistake(ctx, name)).map(drop);
        }
        "again" => return allocation::again(pes),
        name => return mixed::main(name, pes),
    };
    symheap::run(pes, |ctx| {
        programs.iter().enumerate().try_for_each(|(part, program)| {
            // This shows where a job hung.
            println!("PE {} begins part {part}", ctx.my_pe());
            program(ctx)
        })
    })
    .map(drop)
}
