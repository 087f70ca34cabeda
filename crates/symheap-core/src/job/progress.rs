//! Network progress from inside the job's waits.

use std::sync::{Arc, Weak};

use super::Job;

/// Work that waiting threads do between polls, so that what they wait for can arrive.
pub(crate) trait Progress: Send + Sync {
    /// Does what can be done without blocking. `keeps_polling` says whether the calling thread is about
    /// to call again, in which case a background thread need not.
    fn progress(self: Arc<Self>, keeps_polling: bool);
}

impl Job {
    /// Has all waits of this process drive `progress`, for as long as that exists.
    pub(crate) fn set_progress(&self, progress: Weak<dyn Progress>) {
        self.net.get_or_init(|| progress);
    }

    /// Calls [`Progress::progress`], if the job is on several nodes.
    #[inline]
    pub(crate) fn make_progress(&self, keeps_polling: bool) {
        if let Some(net) = self.net.get().and_then(Weak::upgrade) {
            net.progress(keeps_polling);
        }
    }
}
