//! The watchdog: one thread in each process, which looks for hangs of its PEs five times a second.

use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::kernel_waits::KernelWaitReader;
use super::last_thread::exit_if_last;
use super::stall::{self, StallProbe};
use super::thread_scan::{self, Thread, ThreadState};
use super::{DeadlockDetector, Role, Snapshot, WaitClock, groups, render, spawn};
use crate::Result;
use crate::base::settings::WaitLimits;
use crate::base::signals::SignalMask;
use crate::base::system::{SECOND, hash, now};
use crate::job::wait_table::WaitInfo;
use crate::job::{Failure, Job, Needs, State};

const PERIOD: Duration = Duration::from_millis(200);

/// What the watchdog asks of a real GPU. Both calls may block.
pub trait GpuProbe: Send + Sync {
    /// Waits for all work on the GPU, whoever launched it.
    fn finish_all(&self) -> Result<()>;
    /// If the PE's main queue is idle, records an event there and waits for it.
    fn run_empty_work(&self) -> Result<()>;
}

/// A handle to the watchdog thread, which ends when the handle is dropped.
pub struct Watchdog(mpsc::Sender<StallProbe>);

impl Watchdog {
    pub fn start(job: &Arc<Job>, pes: Range<usize>, wait_limits: WaitLimits) -> Result<Self> {
        let (sender, gpus) = mpsc::channel::<StallProbe>();
        let mut watch = WatchdogLoop {
            job: Arc::clone(job),
            readers: pes.clone().map(|_| KernelWaitReader::default()).collect(),
            pes,
            detector: DeadlockDetector::new(wait_limits),
            gpus: Vec::new(),
            stalls: Vec::new(),
            probe: None,
            idle_at: 0,
            clock: WaitClock::new(),
        };
        let mask = SignalMask::current();
        let main = move || {
            while !watch.job.has_failed() {
                match gpus.recv_timeout(PERIOD) {
                    Ok(probe) => {
                        watch.gpus.push(probe.gpu.clone());
                        watch.stalls.retain(|earlier| earlier.pe != probe.pe);
                        watch.stalls.push(probe);
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        exit_if_last(mask);
                        _ = watch.tick().map_err(|failure| watch.job.abort(failure))
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            // Kernels trap once a host has read the failure, and the program may be waiting for them.
            watch.job.failure();
        };
        spawn("symheap watch", Role::Helper, main).map(|_| Self(sender))
    }

    /// Registers the real GPU of `pe`. Only the driver knows whether it still has work.
    pub fn add_gpu(&self, pe: usize, gpu: &Arc<dyn GpuProbe>) {
        let _ = self.0.send(StallProbe::new(pe, Arc::downgrade(gpu)));
    }
}

struct WatchdogLoop {
    job: Arc<Job>,
    pes: Range<usize>,
    detector: DeadlockDetector,
    readers: Vec<KernelWaitReader>,
    gpus: Vec<Weak<dyn GpuProbe>>,
    stalls: Vec<StallProbe>,
    /// A thread that waits for the GPUs, with the hash of the thread scan that started it.
    probe: Option<(u64, JoinHandle<bool>)>,
    /// The hash of the last thread scan whose probe found the GPUs idle.
    idle_at: u64,
    clock: WaitClock,
}

/// A hash that is never 0.
fn state_hash(value: impl Hash) -> u64 {
    hash(value) | 1
}

impl WatchdogLoop {
    fn tick(&mut self) -> Result<(), Failure> {
        let job = Arc::clone(&self.job);
        if job.uses_gpu() {
            let mut readers = self.pes.clone().zip(&mut self.readers);
            readers.try_for_each(|(pe, reader)| reader.poll(&job, pe))?;
        }
        for probe in &mut self.stalls {
            if probe.finds_stall(&job) {
                let report = render(stall::HEADLINE, groups(&job));
                crate::say(&format!("warning: PE {}: {report}", probe.pe));
            }
        }
        let own = self.clock.longest(&job, self.pes.clone());
        let suspects = self.detector.suspects(own.0);
        self.scan_threads(suspects);
        if job.is_multi_node() {
            return Ok(());
        }
        let (warned, now) = (job.wait_table().warned.load(Relaxed), now());
        let proves = self.becomes_prover(suspects, now);
        let proven = proves.then(|| self.detector.prove(Snapshot::take(&job), own)).flatten();
        let longest = || self.clock.longest(&job, 0..job.pes()).0;
        let since_warning = (warned != 0).then(|| now.saturating_sub(warned));
        let diagnosis = proven.or_else(|| self.detector.time(own, longest, since_warning));
        let is_first =
            || job.wait_table().warned.compare_exchange(warned, now, Relaxed, Relaxed).is_ok();
        let diagnosis = diagnosis.filter(|diagnosis| diagnosis.is_fatal || is_first());
        diagnosis
            .map_or(Ok(()), |diagnosis| diagnosis.apply(|headline| render(headline, groups(&job))))
    }

    /// Decides whether this process takes the next snapshot. One is enough for the job, since each
    /// reads all PEs' waits. It gives the role up unless it `suspects` a deadlock, and loses it if it
    /// has been stopped.
    fn becomes_prover(&self, suspects: bool, now: u64) -> bool {
        let own = now >> 16 << 16 | self.pes.start as u64;
        let update = |prover: u64| {
            let is_ours = prover as u16 == own as u16 && prover != 0;
            match suspects {
                true => (is_ours || now.saturating_sub(prover) > SECOND).then_some(own),
                false => is_ours.then_some(0),
            }
        };
        self.job.wait_table().prover.try_update(Relaxed, Relaxed, update).is_ok() && suspects
    }

    /// Scans the threads, and publishes whether each of this process's PEs can make progress.
    /// Unless the scan `is_worthwhile`, they are assumed to.
    fn scan_threads(&mut self, is_worthwhile: bool) {
        let job = Arc::clone(&self.job);
        let all_waits: Vec<_> = self.pes.clone().map(|pe| job.pe_waits(pe)).collect();
        let mut records: Vec<_> = all_waits.iter().map(|pe_waits| pe_waits.records()).collect();
        let holders: Vec<_> = records.iter().flatten().map(|record| record.holder).collect();
        let waiting: Vec<_> = records.iter().flatten().map(WaitInfo::thread).collect();
        let threads = is_worthwhile.then(|| thread_scan::threads(&waiting)).flatten();

        let blocked = threads
            .as_ref()
            .filter(|threads| threads.iter().all(|thread| thread.state != ThreadState::Busy));
        all_waits.iter().for_each(|pe_waits| pe_waits.is_blocked.store(blocked.is_some(), Relaxed));
        let stuck_hash = blocked.map(|threads| (state_hash((&holders, threads)), threads));
        let stuck_hash = stuck_hash.filter(|&(hash, threads)| self.has_no_gpu_work(hash, threads));
        records
            .iter_mut()
            .for_each(|records| records.retain(|record| !thread_scan::is_stream(record.thread())));
        let mains: Vec<_> =
            all_waits.iter().map(|pe_waits| pe_waits.thread.load(Relaxed)).collect();
        for (i, pe_waits) in all_waits.iter().enumerate() {
            let collective_hash =
                threads.as_ref().and_then(|threads| collective_hash(i, &records, &mains, threads));
            pe_waits.stuck_hash.store(stuck_hash.map_or(0, |(hash, _)| hash), SeqCst);
            pe_waits.collective_hash.store(collective_hash.unwrap_or(0), SeqCst);
            pe_waits.scans.fetch_add(1, SeqCst);
        }
    }

    /// Whether the GPUs have finished all work that was queued before the thread scan with this
    /// `hash`.
    fn has_no_gpu_work(&mut self, hash: u64, threads: &[Thread]) -> bool {
        self.gpus.retain(|gpu| gpu.strong_count() > 0);
        if self.gpus.is_empty() {
            // Another library may be using a GPU, which could be about to copy into the host heap.
            return threads.iter().all(|thread| thread.state != ThreadState::Driver);
        }
        if let Some((probed, probe)) = self.probe.take_if(|(_, probe)| probe.is_finished())
            && probe.join().unwrap_or(false)
        {
            self.idle_at = probed;
        }
        if self.probe.is_some() || self.idle_at == hash {
            return self.probe.is_none();
        }
        // Waiting for a whole GPU invalidates a graph capture, so do it only when all local PEs are
        // blocked.
        let job = &self.job;
        let mut joined = job.local_pes().iter().filter(|&&pe| job.state(pe) == State::Joined);
        if joined.all(|&pe| job.pe_waits(pe).is_blocked.load(Relaxed)) {
            let gpus: Vec<_> = self.gpus.iter().filter_map(Weak::upgrade).collect();
            let wait = move || gpus.iter().all(|gpu| gpu.finish_all().is_ok());
            self.probe = spawn("symheap probe", Role::Helper, wait).ok().map(|probe| (hash, probe));
        }
        false
    }
}

/// Returns a hash if only the end of one of its collectives can wake PE `own` of this process.
/// `records` and `mains` give each PE's waits and main thread, and `threads` are those with no wait
/// record. Kernels and streams make no host collectives, and a PE's main thread makes none for
/// another PE.
fn collective_hash(
    own: usize,
    records: &[Vec<WaitInfo>],
    mains: &[u32],
    threads: &[Thread],
) -> Option<u64> {
    let is_anothers = |id: u32| mains.contains(&id) && id != mains[own];
    let is_ours = |thread: &&Thread| {
        !(thread.is_stream || thread.state == ThreadState::Driver || is_anothers(thread.id))
    };
    let ours: Vec<_> = threads.iter().filter(is_ours).collect();
    let mut others = (0..records.len()).filter(|&pe| pe != own).flat_map(|pe| &records[pe]);
    let needs_collective = !records[own].is_empty()
        && records[own].iter().all(|record| matches!(record.needs, Needs::All(_)))
        && others.all(|record| is_anothers(record.thread()))
        // A parked thread could be woken by another PE of this process.
        && ours.iter().all(|thread| thread.state != ThreadState::Busy && mains.len() == 1);
    needs_collective.then(|| {
        state_hash((records[own].iter().map(|record| record.holder).collect::<Vec<_>>(), ours))
    })
}
