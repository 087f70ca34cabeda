//! Leaving the program's signals to the program's own threads.

use std::marker::PhantomData;
use std::ptr::null_mut;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, sigset_t};

/// Raised by a thread's own instructions. Blocking them would only bypass the program's crash handler.
const SYNCHRONOUS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

/// Blocks all asynchronous signals on this thread until it is dropped.
///
/// A new thread inherits its creator's mask, so hold this around any call that may start one. It also
/// keeps `EINTR` from libraries that do not retry. It costs two system calls.
#[must_use = "the signals are unblocked when it is dropped"]
pub struct BlockedSignals {
    earlier: sigset_t,
    /// A mask belongs to one thread.
    not_send: PhantomData<*const ()>,
}

impl BlockedSignals {
    /// Starts blocking.
    pub fn enter() -> Self {
        // SAFETY: zeros are a valid set, and each call writes only the set that it is given.
        unsafe {
            let (mut blocked, mut earlier) = std::mem::zeroed();
            libc::sigfillset(&mut blocked);
            SYNCHRONOUS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut earlier);
            Self { earlier, not_send: PhantomData }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: `earlier` is the set that `pthread_sigmask` filled in.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.earlier, null_mut()) };
    }
}
