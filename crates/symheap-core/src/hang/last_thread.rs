//! Ending a process whose `main` has called `pthread_exit`.
//!
//! POSIX ends it, as by `exit(0)`, when its last thread does. Ours would keep it alive for ever.

use super::thread_scan;
use crate::base::signals::SignalMask;

/// Exits if all of the program's threads have ended. `mask` is for the exit handlers.
pub fn exit_if_last(mask: SignalMask) {
    if thread_scan::has_program_ended() {
        // The handlers are the program's, and may wait for other PEs. So they get an ordinary thread,
        // which the watcher goes on watching, and which keeps this from being done twice.
        let _ = std::thread::Builder::new().name("exit".into()).spawn(move || {
            mask.apply();
            // SAFETY: no thread of the program is left that could call `exit` too.
            unsafe { libc::exit(0) }
        });
    }
}
