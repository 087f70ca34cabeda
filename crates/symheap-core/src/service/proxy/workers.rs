//! The threads that run the collectives of kernels and streams, one for each state of a team.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use symheap_device::abi::{Call, MAX_TEAMS, Progress, RequestHeader};

use crate::hang::{Role, spawn};
use crate::job::CONCURRENT;
use crate::job::caller::Implicit;
use crate::ops::{StreamWorker, damaged, for_kernel};
use crate::pe::Pe;
use crate::team::ProxyTeam;
use crate::{Result, ensure};

/// A collective request, with its team.
type Work = (RequestHeader, [usize; 7], Arc<ProxyTeam>);

pub struct Workers<'a> {
    pe: &'a Arc<Pe>,
    /// By the index of the team's state on the GPU.
    threads: HashMap<usize, (mpsc::Sender<Work>, JoinHandle<()>)>,
}

impl<'a> Workers<'a> {
    pub fn new(pe: &'a Arc<Pe>) -> Self {
        Self { pe, threads: HashMap::new() }
    }

    /// Hands a collective to its team's worker, which runs them in this order.
    pub fn hand_over(&mut self, header: RequestHeader, words: [usize; 7]) -> Result<()> {
        let (pe, state) = (self.pe, header.state());
        let team = pe.teams.proxy_team(state).ok_or_else(damaged)?;
        let is_concurrent = header.blocks() && team.is_in_call.swap(true, AcqRel);
        ensure!(!is_concurrent, Invalid, "{CONCURRENT}");
        let (calls, _) = match self.threads.entry(state) {
            Entry::Occupied(worker) => worker.into_mut(),
            Entry::Vacant(entry) => {
                let ((calls, queued), own) = (mpsc::channel(), Arc::clone(pe));
                let main = move || work(&own, state >= MAX_TEAMS, &queued);
                entry.insert((
                    calls,
                    spawn(format!("PE {} collectives", pe.me), Role::Stream, main)?,
                ))
            }
        };
        // A worker ends early only if the job has failed.
        calls.send((header, words, team)).or_else(|_| pe.job.check())
    }

    /// Ends the threads. A collective that is still running ends when the job does.
    pub fn join(self) {
        self.threads.into_values().for_each(|(calls, thread)| _ = (drop(calls), thread.join()));
    }
}

fn work(pe: &Pe, is_for_streams: bool, queued: &mpsc::Receiver<Work>) {
    let (caller, mut worker) =
        (Implicit(if is_for_streams { "a stream" } else { "a kernel" }), StreamWorker::default());
    while let Some((header, words, team)) = pe.job.receive_promptly(queued) {
        pe.set_progress(header, Progress::Posted);
        let run = || {
            let call = Call::from_code(header.codes()[0]).ok_or_else(damaged)?;
            // SAFETY: `words` are the arguments that were checked for this collective, and the GPU
            // waits for the request before it lets go of their buffers.
            unsafe {
                match is_for_streams {
                    true => worker.run(pe, &team.channel, (call, header), words),
                    false => for_kernel(pe, &team.channel, call, words),
                }
            }
        };
        if let Err(error) = pe.within(&caller, run) {
            return drop(pe.job.abort_for(&error.on(pe.me)));
        }
        if header.blocks() {
            team.is_in_call.store(false, Release);
        }
        pe.set_progress(header, Progress::Done);
    }
}
