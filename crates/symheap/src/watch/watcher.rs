//! The thread that watches the PEs of a process.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::board::Waiting;
use super::census::{self, Doing, Thread};
use super::notes::Listener;
use super::report::report;
use super::verdict::{Deadlock, Snapshot};
use super::{Needs, Role, SECOND, activities, now, spawn};
use crate::Result;
use crate::gpu::Backend;
use crate::job::{Failure, Job, State};
use crate::settings::Patience;

const BEAT: Duration = Duration::from_millis(200);
/// Waits that are shorter than this get no census.
const SUSPICIOUS: u64 = SECOND / 3;
/// A deadlock is not reported sooner, so that the kernels in it have written their notes.
const CERTAIN: u64 = SECOND;
/// On a busy machine a proof may take this many beats.
const SNAPSHOTS: usize = 16;

/// Its thread ends when it is dropped.
pub struct Watcher(mpsc::Sender<Weak<dyn Backend>>);

impl Watcher {
    pub fn start(job: &Arc<Job>, pes: Range<usize>, patience: Patience) -> Result<Self> {
        let (sender, gpus) = mpsc::channel();
        let mut watch = Watch {
            job: Arc::clone(job),
            listeners: pes.clone().map(|_| Listener::default()).collect(),
            pes,
            patience,
            gpus: Vec::new(),
            probe: None,
            snapshots: VecDeque::new(),
            awake: now()..now(),
        };
        let main = move || {
            while !watch.job.has_failed() {
                match gpus.recv_timeout(BEAT) {
                    Ok(gpu) => watch.gpus.push(gpu),
                    Err(RecvTimeoutError::Timeout) => {
                        _ = watch.beat().map_err(|failure| watch.job.abort(failure))
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        spawn("symheap watcher", Role::Helper, main).map(|_| Self(sender))
    }

    /// Tells it of a real GPU, whose work only the driver knows.
    pub fn add_gpu(&self, gpu: &Arc<dyn Backend>) {
        let _ = self.0.send(Arc::downgrade(gpu));
    }
}

struct Watch {
    job: Arc<Job>,
    pes: Range<usize>,
    patience: Patience,
    listeners: Vec<Listener>,
    gpus: Vec<Weak<dyn Backend>>,
    /// A thread that waits for the GPUs, and the mark of the census that it was started in.
    probe: Option<(u64, JoinHandle<()>)>,
    snapshots: VecDeque<Snapshot>,
    /// From when the process was last stopped, until the latest beat.
    awake: Range<u64>,
}

/// Never 0.
fn mark(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value) | 1
}

impl Watch {
    fn beat(&mut self) -> Result<(), Failure> {
        let (job, now) = (Arc::clone(&self.job), now());
        // The time for which a job was suspended is not spent waiting.
        self.awake = if now - self.awake.end > 5 * SECOND { now } else { self.awake.start }..now;
        if job.uses_gpu() {
            let mut listeners = self.pes.clone().zip(&mut self.listeners);
            listeners.try_for_each(|(pe, listener)| listener.listen(&job, pe))?;
        }
        let longest = |pe| activities(&job, pe).iter().map(|wait| wait.waited).max().unwrap_or(0);
        let waits = self.pes.clone().map(|pe| (longest(pe), std::cmp::Reverse(pe)));
        let Some((waited, std::cmp::Reverse(pe))) = waits.max() else { return Ok(()) };

        self.take_census(waited >= SUSPICIOUS && self.patience.finds_deadlocks);
        if let Some(deadlock) = self.judge(waited) {
            let blamed =
                if let Deadlock::Cycle(pes) = &deadlock { pes.iter().next() } else { None };
            return Err(Failure::new(blamed.unwrap_or(pe), report(&job, &deadlock.headline())));
        }
        let waited = Duration::from_nanos(waited.min(now - self.awake.start));
        if let Some(limit) = self.patience.timeout.filter(|&limit| waited >= limit) {
            let headline = format!("has waited for {limit:?}, which is the SYMHEAP_TIMEOUT");
            return Err(Failure::new(pe, report(&job, &headline)));
        }
        if let Some(limit) = self.patience.warn_after.filter(|&limit| waited >= limit) {
            // One warning serves all waits until those that it showed have ended.
            let warned = job.board().warned.load(Relaxed);
            let is_new =
                || (0..job.pes()).all(|pe| longest(pe) + SECOND / 2 < now.saturating_sub(warned));
            if (warned == 0 || is_new())
                && job.board().warned.compare_exchange(warned, now, Relaxed, Relaxed).is_ok()
            {
                let headline = format!(
                    "has waited for {limit:?}, and goes on (SYMHEAP_TIMEOUT would end the job)"
                );
                crate::say(&format!("warning: PE {pe}: {}", report(&job, &headline)));
            }
        }
        Ok(())
    }

    fn judge(&mut self, waited: u64) -> Option<Deadlock> {
        if waited < SUSPICIOUS || !self.patience.finds_deadlocks {
            self.snapshots.clear();
            return None;
        }
        let snapshot = Snapshot::take(&self.job);
        let found = self.snapshots.iter().find_map(|earlier| snapshot.deadlock_since(earlier));
        self.snapshots.truncate(SNAPSHOTS - 1);
        self.snapshots.push_front(snapshot);
        found.filter(|_| waited >= CERTAIN)
    }

    /// Says on the desks of our PEs whether they can go on. Unless it is `worthwhile`, they can.
    fn take_census(&mut self, is_worthwhile: bool) {
        let job = Arc::clone(&self.job);
        let desks = &job.board().desks[self.pes.clone()];
        let mut cards: Vec<_> = desks.iter().map(|desk| desk.cards()).collect();
        let holders: Vec<_> = cards.iter().flatten().map(|card| card.holder).collect();
        let waiting: Vec<_> = cards.iter().flatten().map(Waiting::thread).collect();
        let threads = is_worthwhile.then(|| census::threads(&waiting)).flatten();

        let blocked = threads
            .as_ref()
            .filter(|threads| threads.iter().all(|thread| thread.doing != Doing::Busy));
        desks.iter().for_each(|desk| desk.is_blocked.store(blocked.is_some(), Relaxed));
        let still = blocked.map(|threads| (mark((&holders, threads)), threads));
        let still = still.filter(|&(mark, threads)| self.has_no_gpu_work(mark, threads));
        cards.iter_mut().for_each(|cards| cards.retain(|card| !census::is_stream(card.thread())));
        let mains: Vec<_> = desks.iter().map(|desk| desk.thread.load(Relaxed)).collect();
        for (i, desk) in desks.iter().enumerate() {
            let cornered =
                threads.as_ref().and_then(|threads| cornered(i, &cards, &mains, threads));
            desk.still.store(still.map_or(0, |(mark, _)| mark), SeqCst);
            desk.cornered.store(cornered.unwrap_or(0), SeqCst);
            desk.beats.fetch_add(1, SeqCst);
        }
    }

    /// Whether the GPUs have finished all that they were given before the census with this `mark`.
    fn has_no_gpu_work(&mut self, mark: u64, threads: &[Thread]) -> bool {
        self.gpus.retain(|gpu| gpu.strong_count() > 0);
        if self.gpus.is_empty() {
            // Another library's GPU may be about to copy into the host heap.
            return threads.iter().all(|thread| thread.doing != Doing::Driving);
        }
        match &self.probe {
            Some((_, probe)) if !probe.is_finished() => return false,
            Some((probed, _)) if *probed == mark => return true,
            _ => {}
        }
        // Waiting for a whole GPU spoils the capture of a graph, so it comes last.
        let (job, desks) = (&self.job, &self.job.board().desks);
        if (0..job.pes())
            .all(|pe| job.state(pe) != State::Joined || desks[pe].is_blocked.load(Relaxed))
        {
            let gpus: Vec<_> = self.gpus.iter().filter_map(Weak::upgrade).collect();
            let wait = move || gpus.iter().for_each(|gpu| _ = gpu.finish_all());
            self.probe = spawn("symheap probe", Role::Helper, wait).ok().map(|probe| (mark, probe));
        }
        false
    }
}

/// A mark if PE `own` of the process can only go on when one of its collectives ends. `cards` and
/// `mains` are those of each PE, and `threads` are all that have no card. Kernels and streams make no
/// collectives of the host, and a PE's main thread makes none of another PE.
fn cornered(own: usize, cards: &[Vec<Waiting>], mains: &[u32], threads: &[Thread]) -> Option<u64> {
    let is_anothers = |id: u32| mains.contains(&id) && id != mains[own];
    let is_ours = |thread: &&Thread| {
        !(thread.is_stream || thread.doing == Doing::Driving || is_anothers(thread.id))
    };
    let ours: Vec<_> = threads.iter().filter(is_ours).collect();
    let mut others = (0..cards.len()).filter(|&pe| pe != own).flat_map(|pe| &cards[pe]);
    let is_cornered = !cards[own].is_empty()
        && cards[own].iter().all(|card| matches!(card.needs, Needs::All(_)))
        && others.all(|card| is_anothers(card.thread()))
        // Another PE of the process could wake one.
        && ours.iter().all(|thread| thread.doing != Doing::Busy && mains.len() == 1);
    is_cornered.then(|| mark((cards[own].iter().map(|card| card.holder).collect::<Vec<_>>(), ours)))
}
