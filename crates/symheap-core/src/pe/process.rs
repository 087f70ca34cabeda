//! What the PEs of this process share.

use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::base::settings::Settings;
use crate::bootstrap::Membership;
use crate::gpu::{Plan, Platform};
use crate::hang::Watchdog;
use crate::job::Window;
use crate::transport::Net;

/// What the PEs of one process and node share. Fields are dropped in this order.
pub struct Process {
    /// Opened when a PE first needs it, so that a host-only program never loads the driver.
    pub(crate) platform: OnceLock<Result<Platform>>,
    /// Which GPU each of its PEs gets.
    pub(crate) plan: Plan,
    pub(crate) host_window: Arc<Window>,
    /// The environment variables, as they were when the process joined.
    pub settings: Settings,
    /// The job, and this process's PEs in it.
    pub membership: Arc<Membership>,
    pub(crate) services: Arc<JobServices>,
}

/// What a process starts once for a job, and keeps when its PEs leave and join again.
#[derive(Default)]
pub(crate) struct JobServices {
    pub watchdog: OnceLock<Watchdog>,
    /// Opened only in a multi-node job.
    pub net: OnceLock<Arc<Net>>,
}
