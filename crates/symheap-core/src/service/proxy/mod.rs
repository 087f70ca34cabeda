//! The GPU proxy: a host thread that carries out the [requests](ProxyOp) of a PE's kernels and streams.
//!
//! In each pass it takes the requests that have been posted, in their order, and runs them as one
//! batch. A collective waits for other PEs, so it goes to a worker thread.

mod batch;
mod print;
mod workers;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use batch::Batch;
use print::Lines;
use symheap_device::abi::{FIRST_TICKET, Progress, ProxyOp, REQUESTS};
use workers::Workers;

use crate::Result;
use crate::hang::{Role, spawn};
use crate::job::replay::PROXY;
use crate::pe::Pe;

/// How often an idle proxy compares its streams' collectives with another node's.
const POLLS_PER_COMPARISON: usize = 64;

/// A handle to the proxy thread. The thread holds a reference to the PE, and ends when the handle
/// is dropped.
pub struct Proxy {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub fn start(pe: &Pe) -> Result<Self> {
        let (pe, stop) =
            (pe.this.upgrade().expect("it is in use"), Arc::new(AtomicBool::new(false)));
        let (name, stopped) = (format!("PE {} proxy", pe.me), Arc::clone(&stop));
        let is_emulated = pe.gpu_if_open().is_none_or(|gpu| gpu.backend.info().is_emulated());
        pe.reset_ring();
        pe.job.turns().into_iter().for_each(|turns| turns.make_runnable(pe.me, PROXY));
        let main = move || {
            if let Some(turns) = pe.job.turns() {
                turns.bind_thread(pe.me, PROXY);
                turns.await_turn();
            }
            // Between nodes every call of a kernel comes here, and nothing tells when one is running.
            let fresh = || pe.job.backoff().attentive(pe.job.is_multi_node() && !is_emulated);
            let (mut workers, mut ticket, mut backoff) = (Workers::new(&pe), FIRST_TICKET, fresh());
            let (mut polls, mut lines) = (0usize, Lines::default());
            while !stopped.load(Relaxed) {
                let served = match pe.posted(ticket) {
                    Some(_) => serve(&pe, ticket, &mut workers, &mut lines)
                        .map(|count| (ticket, backoff) = (ticket.wrapping_add(count), fresh())),
                    None => {
                        polls += 1;
                        let is_due = backoff.pause() || polls.is_multiple_of(POLLS_PER_COMPARISON);
                        let net = pe.net.as_ref().filter(|_| is_due);
                        net.map_or(Ok(()), |net| pe.teams.comparisons.check(&pe.job, net, pe.me))
                    }
                };
                if let Err(error) = served {
                    return drop(pe.job.abort_for(&error.on(pe.me)));
                }
            }
            workers.join();
        };
        Ok(Self { stop, thread: Some(spawn(name, Role::Helper, main)?) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Serves one batch of requests from ticket `first` on, and returns their number.
fn serve(pe: &Pe, first: u32, workers: &mut Workers, lines: &mut Lines) -> Result<u32> {
    let batch =
        Batch::take(pe, (0..REQUESTS as u32).map_while(|i| pe.posted(first.wrapping_add(i))))?;
    // SAFETY: a kernel or a stream has checked each request's addresses. Its program keeps them mapped
    // until the request is released, or else until a later quiet.
    unsafe { batch.run() }?;
    for request in batch.requests() {
        let header = request.header;
        match header.proxy_op() {
            Some(ProxyOp::Collective) => workers.hand_over(header, request.words)?,
            Some(ProxyOp::TeamQuiet) => pe.set_progress(header, Progress::Done),
            op => {
                if op == Some(ProxyOp::Print) {
                    lines.add(request);
                }
                request.release(header.blocks());
                continue;
            }
        }
        request.release(false);
    }
    // A provider sends a long message only while it is polled, and the ring may never be empty.
    if batch.has_transfers() {
        pe.job.make_progress(true);
    }
    Ok(batch.requests().len() as u32)
}
