//! Waiting on the host: spin, then yield, then sleep, and give up when the job fails.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::Job;
use crate::Result;
use crate::error::ensure;

/// Says whether the calling thread is to stop waiting. Python sets it, to run its signal handlers.
pub static INTERRUPT: OnceLock<extern "C" fn() -> bool> = OnceLock::new();

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPT.get().is_some_and(|asks| asks()), Program, "it was interrupted");
    Ok(())
}

/// Paces a polling loop.
pub struct Backoff {
    spins_left: u32,
    yielding_since: Option<Instant>,
}

impl Backoff {
    /// A few microseconds: longer than a running peer takes to answer.
    const SPINS: u32 = 200;
    const YIELD_FOR: Duration = Duration::from_millis(2);
    const LONGEST_SLEEP: Duration = Duration::from_millis(1);

    /// Says whether it has slept.
    pub fn pause(&mut self) -> bool {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            std::hint::spin_loop();
            return false;
        }
        let waited = self.yielding_since.get_or_insert_with(Instant::now).elapsed();
        if waited < Self::YIELD_FOR {
            std::thread::yield_now();
        } else {
            // Oversleeping then costs a few percent at most.
            std::thread::sleep((waited / 32).min(Self::LONGEST_SLEEP));
        }
        waited >= Self::YIELD_FOR
    }
}

impl Job {
    pub(crate) fn backoff(&self) -> Backoff {
        // With more PEs than cores, spinning only keeps the awaited PE from running.
        Backoff { spins_left: if self.crowded { 0 } else { Backoff::SPINS }, yielding_since: None }
    }

    /// Polls for about as long as a running peer takes to answer, and says whether it has. It does
    /// not pause, which would add to the shortest waits.
    #[inline]
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        (0..if self.crowded { 1 } else { 2000 }).any(|_| ready())
    }

    /// For a call that users loop on, and that has found nothing yet.
    #[inline]
    pub(crate) fn look_up(&self) -> Result<()> {
        if self.crowded {
            std::thread::yield_now();
        }
        self.check()
    }

    /// Polls until `ready` gives a value or an error, or the job fails.
    pub(crate) fn wait<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut backoff = self.backoff();
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.check()?;
            if backoff.pause() {
                check_interrupt()?;
            }
        }
    }
}
