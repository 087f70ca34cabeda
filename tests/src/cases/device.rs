//! The device tests, at each number of PEs, as threads and as processes.

use libtest_mimic::Trial;

use super::{Finish, Pes, has_gpu, needs_gpu, sample, test_case, test_case_if};
use crate::programs::DEVICE_TESTS;
use crate::programs::calls::TYPES;

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case_if("device::compile", needs_gpu, compile),
        test_case("device::contexts", || {
            drop(Pes::Threads(1).job("contexts").finish().succeeded())
        }),
        test_case("device::early_leaver", || {
            drop(Pes::Processes(2).job("early_leaver").finish().succeeded())
        }),
        test_case_if("device::adopt", needs_gpu, || {
            drop(Pes::Threads(1).job("adopt").finish().succeeded())
        }),
        test_case_if("device::many_threads", needs_gpu, || {
            drop(Pes::Threads(1).job("many_threads").finish().succeeded())
        }),
        // The team has more members than a thread has accesses in flight, or a partial warp has lanes.
        test_case("device::calls::19_threads_sampled", || {
            drop(sample(&mut Pes::Threads(19).job("calls"), "100").finish().succeeded())
        }),
    ];
    for (name, _) in DEVICE_TESTS {
        for (seed, pes) in [1, 2, 3, 8].into_iter().flat_map(Pes::both).enumerate() {
            cases.push(test_case(format!("device::{name}::{}", pes.label()), move || {
                let mut job = pes.job(name);
                // The job of 3 threads runs every case. Emulating them all again would take minutes.
                if name == "calls" && pes != Pes::Threads(3) && !has_gpu() {
                    sample(&mut job, "15");
                }
                // Some jobs use a seeded schedule, some run under the race detector, and the rest run
                // freely. The detector is too slow for `calls`, of which `races` runs a sample.
                match pes {
                    Pes::Threads(2) | Pes::Processes(3) => {
                        job.env("SYMHEAP_SEED", seed.to_string())
                    }
                    Pes::Threads(3) | Pes::Processes(2) if !["heaps", "calls"].contains(&name) => {
                        job.env("SYMHEAP_CHECK", "1")
                    }
                    _ => &mut job,
                };
                // Some collectives have a form for each topology, and any machine can run both.
                if name == "calls" {
                    let is_threads = matches!(pes, Pes::Threads(_));
                    job.env("SYMHEAP_TOPOLOGY", if is_threads { "separate" } else { "shared" });
                }
                let outcome = job.finish().succeeded();
                outcome.said_times((!has_gpu()).into(), "emulated").said_times(0, "warning");
            }));
        }
    }
    cases
}

/// Makes the driver compile the largest kernels in parallel, so that later tests find them cached.
fn compile() {
    std::thread::scope(|scope| {
        for kernel in 0..TYPES.len() {
            scope.spawn(move || Pes::Threads(kernel).job("compile").finish().succeeded());
        }
    });
}
