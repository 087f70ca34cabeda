//! Waiting on the host: spin, then yield, then sleep, and give up when the job fails.

use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use super::wait_guard::REFRESH;
use super::{Job, Wait, WaitGuard};
use crate::base::signals::nap;
use crate::{Result, ensure};

/// A hook that says whether the calling thread must stop waiting. Python sets it, to run its signal
/// handlers.
pub static INTERRUPT: OnceLock<extern "C" fn() -> bool> = OnceLock::new();

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPT.get().is_some_and(|asks| asks()), Program, "it was interrupted");
    Ok(())
}

/// Paces a polling loop.
pub struct Backoff<'a> {
    job: &'a Job,
    spins_left: u32,
    yielding_since: Option<Instant>,
    /// The PE whose thread this is, if that is known.
    pe: Option<usize>,
    /// How long it yields, and its longest sleep after that.
    limits: [Duration; 2],
}

impl Backoff<'_> {
    /// This takes a few microseconds, which is longer than a running peer needs to answer.
    const SPINS: u32 = 200;
    const YIELD_FOR: Duration = Duration::from_millis(2);
    const LONGEST_SLEEP: Duration = Duration::from_millis(1);

    /// If `wanted` and there is a core for each PE, makes it respond quickly even after a long wait.
    pub fn attentive(mut self, wanted: bool) -> Self {
        if wanted && !self.job.is_oversubscribed {
            self.limits = [Duration::from_millis(100), Duration::from_micros(50)];
        }
        self
    }

    /// Spins, yields or sleeps once. Returns whether the wait has become a long one.
    pub fn pause(&mut self) -> bool {
        self.pause_with(nap)
    }

    fn pause_with(&mut self, sleep: impl FnOnce(Duration)) -> bool {
        if self.spins_left > 0 {
            self.job.make_progress(true);
            self.spins_left -= 1;
            std::hint::spin_loop();
            return false;
        }
        let waited = self.yielding_since.get_or_insert_with(Instant::now).elapsed();
        if self.job.pass_turn() {
            return waited >= Self::YIELD_FOR;
        }
        if waited < self.limits[0] {
            self.pe.take().into_iter().for_each(|pe| self.job.leave_shared_cpu(pe));
            std::thread::yield_now();
            self.job.make_progress(true);
        } else {
            self.job.make_progress(false);
            // Sleeping for a fraction of the time waited so far adds a few percent to the wait at
            // most.
            sleep((waited / 32).min(self.limits[1]));
        }
        waited >= Self::YIELD_FOR
    }
}

impl Job {
    pub(crate) fn backoff(&self) -> Backoff<'_> {
        // With more PEs than cores, spinning only keeps the awaited PE from running.
        let spins_left = if self.is_oversubscribed { 0 } else { Backoff::SPINS };
        let limits = [Backoff::YIELD_FOR, Backoff::LONGEST_SLEEP];
        Backoff { job: self, spins_left, yielding_since: None, pe: None, limits }
    }

    /// Takes a worker thread's next item, or returns `None` once the sender is gone. It polls before
    /// it blocks, because items come in bursts and waking a thread takes longer than most of them.
    pub(crate) fn receive_promptly<T>(&self, queue: &mpsc::Receiver<T>) -> Option<T> {
        let began = Instant::now();
        while !self.is_oversubscribed && began.elapsed() < Backoff::YIELD_FOR {
            match queue.try_recv() {
                Err(mpsc::TryRecvError::Empty) => std::thread::yield_now(),
                result => return result.ok(),
            }
        }
        queue.recv().ok()
    }

    /// Under a seed, lets another thread run. Returns whether the calling thread is being
    /// scheduled.
    #[inline]
    pub(crate) fn pass_turn(&self) -> bool {
        self.turns().is_some_and(|turns| turns.pass())
    }

    /// Polls `ready` for about as long as a running peer takes to answer, and returns whether it
    /// became true. It has no `pause` instruction, which would add latency to the shortest waits.
    #[inline]
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        (0..if self.is_oversubscribed || self.is_multi_node { 1 } else { 2000 }).any(|_| ready())
    }

    /// Polls `ready` for about as long as a system call takes, unless the node is oversubscribed.
    pub(crate) fn spin_briefly(&self, mut ready: impl FnMut() -> bool) {
        for _ in 0..if self.is_oversubscribed { 0 } else { 1000 } {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Lets this many `pause` instructions pass, unless the node is oversubscribed.
    pub(crate) fn delay(&self, pauses: usize) {
        (0..if self.is_oversubscribed { 0 } else { pauses }).for_each(|_| std::hint::spin_loop());
    }

    /// Call this when a test that programs poll in a loop has found nothing. It yields if the node
    /// is oversubscribed, makes network progress, and fails if the job has.
    #[inline]
    pub(crate) fn after_failed_test(&self) -> Result<()> {
        if self.is_oversubscribed {
            std::thread::yield_now();
        }
        self.make_progress(true);
        self.check()
    }

    /// Polls on a thread of `pe` until `ready` returns a value or an error, or the job fails. A
    /// long wait calls `describe` periodically, and publishes the result for the deadlock detector.
    pub(crate) fn wait<T>(
        &self,
        pe: usize,
        ready: impl FnMut() -> Result<Option<T>>,
        describe: impl FnMut() -> Result<Wait>,
    ) -> Result<T> {
        self.poll(pe, ready, nap, describe)
    }

    /// Like [`wait`](Self::wait), for an event that ends a call of `sleep` early. The thread then
    /// wakes by itself only to keep its wait record fresh.
    pub(crate) fn wait_until_woken<T>(
        &self,
        pe: usize,
        ready: impl FnMut() -> Result<Option<T>>,
        sleep: impl Fn(Duration),
        describe: impl FnMut() -> Result<Wait>,
    ) -> Result<T> {
        self.poll(pe, ready, |_| sleep(Duration::from_nanos(REFRESH)), describe)
    }

    #[inline]
    fn poll<T>(
        &self,
        pe: usize,
        mut ready: impl FnMut() -> Result<Option<T>>,
        sleep: impl Fn(Duration),
        mut describe: impl FnMut() -> Result<Wait>,
    ) -> Result<T> {
        let (mut backoff, mut wait_guard) = (Backoff { pe: Some(pe), ..self.backoff() }, None);
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.check()?;
            if backoff.pause_with(&sleep) {
                check_interrupt()?;
                wait_guard
                    .get_or_insert_with(|| WaitGuard::new(self, pe))
                    .refresh(&mut describe)?;
            }
        }
    }
}
