//! The programs that the PEs of test jobs run. The suite executes itself again for each job.

pub mod atomics;
pub mod basics;
pub mod calls;
mod checks;
pub mod faults;
mod hangs;
pub mod heaps;
pub mod interop;
pub mod limits;
mod links;
mod memory;
mod network;
mod outsiders;
mod parity;
pub mod schedules;
mod soak;
pub mod stand_in;
pub mod teams;
mod topology;
pub mod values;
pub mod waits;

use checks::{assert_error, sample};
use symheap::{Context, ProgramResult};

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

const OTHERS: [(&str, Program); 19] = [
    ("dropped", memory::dropped),
    ("forked", memory::forked),
    ("serving_leaver", memory::serving_leaver),
    ("members", outsiders::members),
    ("outsider_on_host", outsiders::outsider::<symheap::Host>),
    ("outsider_on_device", outsiders::outsider::<symheap::Device>),
    ("link_model", links::model::run),
    ("links_in_kernels", links::in_kernels::run),
    ("links_on_streams", links::on_streams::run),
    ("network_collectives", network::collectives),
    ("batches", network::batches),
    ("stopped_target", network::stopped_target),
    ("large_transfers", network::large_transfers),
    ("soak", soak::run),
    ("topology", topology::run),
    ("race", schedules::race),
    ("fenced", |ctx| schedules::pass_on(ctx, true)),
    ("unfenced", |ctx| schedules::pass_on(ctx, false)),
    ("traffic", schedules::traffic),
];

/// Runs the program `name` on `pes` PEs, unless a launcher sets the count. For `compile`, `pes`
/// instead selects the kernel to load.
pub fn main(name: &str, pes: usize) -> symheap::Result<()> {
    if let Some(fault) = name.strip_prefix("fault:") {
        return faults::main(fault, pes);
    }
    if let Some(case) = name.strip_prefix("hang:") {
        return symheap::run(pes, |ctx| hangs::run(ctx, case)).map(drop);
    }
    if let Some(case) = name.strip_prefix("limit:") {
        return limits::main(case.parse().expect("a number"), pes);
    }
    if let Some(case) = name.strip_prefix("stand_in:") {
        return stand_in::main(case, pes);
    }
    if name == "compile" {
        let kernel = calls::TYPES[pes].0;
        return Context::init()?.load(kernel).map(drop);
    }
    match DEVICE_TESTS.iter().chain(&OTHERS).find(|(known, _)| *known == name) {
        Some((_, program)) => symheap::run(pes, program).map(drop),
        None => interop::main(name),
    }
}

/// Whether the job spans several nodes.
fn is_multi_node(ctx: &Context) -> bool {
    ctx.predefined(symheap::Predefined::Node).is_none_or(|node| node.n_pes() < ctx.n_pes())
}
