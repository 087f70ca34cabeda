//! What the PEs of this process share.

use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::base::settings::Settings;
use crate::base::{panic, stdio};
use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::{Membership, launchers, side_by_side};
use crate::gpu::{Choice, Plan, Platform};
use crate::hang::Watchdog;
use crate::job::Window;
use crate::transport::Net;

/// Fields are dropped in this order.
pub struct Process {
    /// Opened when a PE first needs it, so that a host-only program never loads the driver.
    pub platform: OnceLock<Result<Platform>>,
    pub plan: Plan,
    pub host_window: Arc<Window>,
    pub settings: Settings,
    pub membership: Arc<Membership>,
}

impl Process {
    /// Joins a job as [`Membership::all`] does.
    pub fn start(
        choice: Choice,
        pes: usize,
        rendezvous: Option<&Rendezvous>,
    ) -> Result<Vec<Arc<Self>>> {
        stdio::reserve_stdio();
        panic::install_hook();
        let all = Membership::all(pes, rendezvous)?
            .into_iter()
            .map(|membership| Self::prepare(&choice, membership));
        let all = all.collect::<Result<Vec<_>>>()?;
        match &all[..] {
            [only] => only.connect()?,
            _ => side_by_side(all.iter().collect(), |process| process.connect())
                .into_iter()
                .collect::<Result<()>>()?,
        }
        Ok(all)
    }

    /// Collective, if the job is on several machines.
    fn connect(&self) -> Result<()> {
        let Membership { job, pes, net, .. } = &*self.membership;
        if job.is_multi_node() && net.get().is_none() {
            let opened = Net::open(job, pes.clone(), self.plan.gpus.is_ok());
            let _ = net.set(opened.map_err(|error| self.membership.blame(error))?);
        }
        Ok(())
    }

    fn prepare(choice: &Choice, membership: Arc<Membership>) -> Result<Arc<Self>> {
        let prepare = || {
            let (settings, job) = (Settings::from_env()?, &membership.job);
            launchers::check_mpi(&membership)?;
            job.adopt(&settings);
            if membership.watchdog.get().is_none() {
                let watchdog = Watchdog::start(job, membership.pes.clone(), settings.patience)?;
                let _ = membership.watchdog.set(watchdog);
            }
            Ok(Arc::new(Self {
                platform: OnceLock::new(),
                plan: Plan::new(&membership, &settings, choice)?,
                host_window: Window::map(job, 0, crate::job::segment::ALWAYS_MAPPED)?,
                settings,
                membership: Arc::clone(&membership),
            }))
        };
        prepare().map_err(|error| membership.blame(error))
    }
}
