//! Ending a process whose `main` has called `pthread_exit`.
//!
//! POSIX ends such a process, as by `exit(0)`, when its last thread ends. The library's own threads
//! would keep it alive for ever.

use super::thread_scan;
use crate::base::signals::SignalMask;

/// Exits if all of the program's threads have ended. The exit handlers run with the signal mask
/// `mask`.
pub fn exit_if_last(mask: SignalMask) {
    if thread_scan::has_program_ended() {
        // The exit handlers are the program's, and may wait for other PEs. So they run on an
        // ordinary thread, which the watchdog keeps watching, and whose existence stops this from
        // happening twice.
        let _ = std::thread::Builder::new().name("exit".into()).spawn(move || {
            mask.apply();
            // SAFETY: no thread of the program is left that could call `exit` too.
            unsafe { libc::exit(0) }
        });
    }
}
