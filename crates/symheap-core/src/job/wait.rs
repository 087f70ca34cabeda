//! Waiting on the host: spin, then yield, then sleep, and give up when the job fails.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::Job;
use crate::job::{Wait, WaitGuard};
use crate::{Result, ensure};

/// Says whether the calling thread is to stop waiting. Python sets it, to run its signal handlers.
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
}

impl Backoff<'_> {
    /// A few microseconds: longer than a running peer takes to answer.
    const SPINS: u32 = 200;
    const YIELD_FOR: Duration = Duration::from_millis(2);
    const LONGEST_SLEEP: Duration = Duration::from_millis(1);

    /// Says whether the wait is no longer a short one.
    pub fn pause(&mut self) -> bool {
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
        if waited < Self::YIELD_FOR {
            std::thread::yield_now();
            self.job.make_progress(true);
        } else {
            self.job.make_progress(false);
            // Oversleeping then costs a few percent at most.
            crate::base::signals::nap((waited / 32).min(Self::LONGEST_SLEEP));
        }
        waited >= Self::YIELD_FOR
    }
}

impl Job {
    pub(crate) fn backoff(&self) -> Backoff<'_> {
        // With more PEs than cores, spinning only keeps the awaited PE from running.
        let spins_left = if self.crowded { 0 } else { Backoff::SPINS };
        Backoff { job: self, spins_left, yielding_since: None }
    }

    /// Lets another thread run if the calling one takes turns, and says whether it does.
    #[inline]
    pub(crate) fn pass_turn(&self) -> bool {
        self.turns().is_some_and(|turns| turns.pass())
    }

    /// Polls for about as long as a running peer takes to answer, and says whether it has. It does
    /// not pause, which would add to the shortest waits.
    #[inline]
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        (0..if self.crowded || self.is_multi_node { 1 } else { 2000 }).any(|_| ready())
    }

    /// For a call that users loop on, and that has found nothing yet.
    #[inline]
    pub(crate) fn look_up(&self) -> Result<()> {
        if self.crowded {
            std::thread::yield_now();
        }
        self.make_progress(true);
        self.check()
    }

    /// Has a thread of `pe` poll until `ready` gives a value or an error, or the job fails. A wait
    /// that is not short calls `describe` now and then.
    pub(crate) fn wait<T>(
        &self,
        pe: usize,
        mut ready: impl FnMut() -> Result<Option<T>>,
        mut describe: impl FnMut() -> Result<Wait>,
    ) -> Result<T> {
        let (mut backoff, mut wait_guard) = (self.backoff(), None);
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.check()?;
            if backoff.pause() {
                check_interrupt()?;
                wait_guard.get_or_insert_with(|| WaitGuard::new(self, pe)).keep(&mut describe)?;
            }
        }
    }
}
