//! The signals that the launcher takes, to pass them on.

use std::mem::MaybeUninit;
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, sigset_t};

/// What a terminal sends to the PEs as well as to us.
pub const FROM_TERMINAL: [i32; 3] = [SIGINT, SIGQUIT, SIGHUP];

/// A signal that has arrived.
pub struct Signal {
    pub number: i32,
    /// Whether a terminal sent it to our whole group.
    pub from_terminal: bool,
}

impl Signal {
    /// Whether it asks the job to end.
    pub fn stops(&self) -> bool {
        ![SIGUSR1, SIGUSR2].contains(&self.number)
    }
}

/// Blocked signals, which wait until they are asked for.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: sigset_t,
    earlier: sigset_t,
}

impl Signals {
    /// Call it before any thread starts. A signal that is ignored, as under `nohup`, stays so.
    pub fn block() -> Self {
        // SAFETY: zeros are an empty set and an action, and each call writes only what it is given.
        unsafe {
            let mut signals: Self = std::mem::zeroed();
            libc::signal(SIGCHLD, libc::SIG_DFL);
            for number in FROM_TERMINAL.into_iter().chain([SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD]) {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(number, std::ptr::null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut signals.blocked, number);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals.blocked, &mut signals.earlier);
            signals
        }
    }

    /// For a child. It is async-signal-safe.
    pub fn unblock(&self) {
        // SAFETY: reads a set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.earlier, std::ptr::null_mut()) };
    }

    /// Waits for a signal, for a child to end, or for less than a second.
    pub fn next(&self, limit: Duration) -> Option<Signal> {
        let limit = libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        let mut info = MaybeUninit::zeroed();
        // SAFETY: reads the set and the time, and writes `info`, for which zeros are valid too.
        let (number, info) = unsafe {
            (libc::sigtimedwait(&self.blocked, info.as_mut_ptr(), &limit), info.assume_init())
        };
        (number > 0 && number != SIGCHLD)
            .then_some(Signal { number, from_terminal: info.si_code == libc::SI_KERNEL })
    }
}

pub fn name(number: i32) -> String {
    signal_hook::low_level::signal_name(number)
        .map_or_else(|| format!("signal {number}"), String::from)
}

/// Whether one that stops the job is waiting to be taken.
pub extern "C" fn is_stop_pending() -> bool {
    // SAFETY: zeros are a set, which the call fills in.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&mut pending);
        [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM]
            .iter()
            .any(|&signal| libc::sigismember(&pending, signal) == 1)
    }
}
