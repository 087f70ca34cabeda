//! Running PEs as threads of this process.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::bootstrap::{GRACE, abandon};
use crate::hang::Role;
use crate::pe::Process;
use crate::{Error, Result};

/// As much as a main thread usually has.
const STACK_BYTES: usize = 8 << 20;

/// Runs `pe_main` for each PE of this process, and returns their results in order.
///
/// These threads run the program's code, so they keep the caller's signal mask. A thread cannot be
/// killed, so if one keeps running after the job has failed, the process exits.
pub fn run<R: Send>(
    processes: &[Arc<Process>],
    pe_main: impl Fn(&Arc<Process>, usize) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    let job = &*processes[0].membership.job;
    thread::scope(|scope| {
        let (running, all_done) = mpsc::channel::<()>();
        let spawn = |(process, pe)| {
            let (running, pe_main) = (running.clone(), &pe_main);
            let builder = thread::Builder::new().name(format!("PE {pe}")).stack_size(STACK_BYTES);
            let main = move || {
                let _running = running;
                pe_main(process, pe)
            };
            builder
                .spawn_scoped(scope, main)
                .map_err(|cause| job.abort_for(&Error::system("start a thread")(cause).on(pe)))
        };
        let pes = processes
            .iter()
            .flat_map(|process| process.membership.pes.clone().map(move |pe| (process, pe)));
        let threads: Vec<_> = pes.map(spawn).collect();
        drop(running);

        let mut failed_at = None;
        Role::Helper.run_as(|| {
            while all_done.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout)
            {
                if job.has_failed() && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE
                {
                    abandon(job);
                }
            }
        });
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(|thread| join(thread?)).collect()
    })
}
