//! The device tests, at each number of PEs, as threads and as processes.

use libtest_mimic::Trial;

use super::{Finish, Pes, has_gpu, needs_gpu, sample, trial, trial_if};
use crate::programs::DEVICE_TESTS;
use crate::programs::calls::TYPES;

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial_if("device::compile", needs_gpu, compile),
        trial("device::contexts", || drop(Pes::Threads(1).job("contexts").finish().succeeded())),
        trial("device::early_leaver", || {
            drop(Pes::Processes(2).job("early_leaver").finish().succeeded())
        }),
        trial_if("device::adopt", needs_gpu, || {
            drop(Pes::Threads(1).job("adopt").finish().succeeded())
        }),
        trial_if("device::many_threads", needs_gpu, || {
            drop(Pes::Threads(1).job("many_threads").finish().succeeded())
        }),
        // More members than a thread has in flight, and than a short warp has lanes.
        trial("device::calls::19_threads_sampled", || {
            drop(sample(&mut Pes::Threads(19).job("calls"), "40").finish().succeeded())
        }),
    ];
    for (name, _) in DEVICE_TESTS {
        for (seed, pes) in [1, 2, 3, 8].into_iter().flat_map(Pes::both).enumerate() {
            trials.push(trial(format!("device::{name}::{}", pes.label()), move || {
                let mut job = pes.job(name);
                // Emulating every case again, after 1 and 3 threads have, would take minutes.
                let is_again = !matches!(pes, Pes::Threads(1 | 3));
                if name == "calls" && is_again && !has_gpu() {
                    sample(&mut job, "7");
                }
                // Some jobs take turns, some have their puts delivered late, and the rest run freely.
                match pes {
                    Pes::Threads(2) | Pes::Processes(3) => {
                        job.env("SYMHEAP_SEED", seed.to_string())
                    }
                    Pes::Threads(3) | Pes::Processes(2) if name != "heaps" => {
                        job.env("SYMHEAP_CHECK", "1")
                    }
                    _ => &mut job,
                };
                let outcome = job.finish().succeeded();
                outcome.said_times((!has_gpu()).into(), "emulated").said_times(0, "warning");
            }));
        }
    }
    trials
}

/// Has the driver compile the largest kernels side by side. The later tests find them in its cache.
fn compile() {
    std::thread::scope(|scope| {
        for kernel in 0..TYPES.len() {
            scope.spawn(move || Pes::Threads(kernel).job("compile").finish().succeeded());
        }
    });
}
