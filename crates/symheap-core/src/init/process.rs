//! Joining a job as a process, before any of its PEs does.

use std::sync::{Arc, Mutex, OnceLock};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::base::settings::Settings;
use crate::base::{panic, stdio};
use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::{Membership, concurrently, launchers};
use crate::gpu::{Choice, Plan};
use crate::hang::Watchdog;
use crate::job::{Window, segment};
use crate::pe::{JobServices, Process};
use crate::transport::{Net, Wishes};
use crate::{Result, lock};

type Joined = (Arc<Membership>, Arc<JobServices>);

/// Finds or creates the job, as [`Process::start`] describes.
fn find_job(pes: usize, rendezvous: Option<&Rendezvous>) -> Result<Vec<Joined>> {
    /// A process stays in its job, so that its PEs can join again.
    static LATEST: Mutex<Option<Joined>> = Mutex::new(None);
    let mut latest = lock(&LATEST);
    let is_same =
        |(known, _): &Joined| rendezvous.is_none() || known.rendezvous.as_ref() == rendezvous;
    let new = |membership| (Arc::new(membership), Arc::default());
    if !latest.as_ref().is_some_and(is_same) {
        *latest = Membership::join(pes, rendezvous)?.map(new);
    }
    if let Some(known) = latest.clone() {
        return Ok(vec![known]);
    }
    drop(latest);
    Ok(Membership::create(pes)?.map(new).collect())
}

impl Process {
    /// Joins the job that meets at `rendezvous`, with `pes` PEs in this process. With no rendezvous, it
    /// is the job that this process was launched in or has last been in, or else a new one.
    ///
    /// Returns one `Process` for each node that this process simulates, which is normally one.
    pub fn start(
        choice: Choice,
        pes: usize,
        rendezvous: Option<&Rendezvous>,
    ) -> Result<Vec<Arc<Self>>> {
        stdio::reserve_stdio();
        panic::install_hook();
        let all =
            find_job(pes, rendezvous)?.into_iter().map(|joined| Self::prepare(&choice, joined));
        let all = all.collect::<Result<Vec<_>>>()?;
        match &all[..] {
            [only] => only.connect()?,
            _ => concurrently(all.iter().collect(), |process| process.connect())
                .into_iter()
                .collect::<Result<()>>()?,
        }
        Ok(all)
    }

    /// Opens the network, if the job has several nodes. It is collective over the job's processes.
    fn connect(&self) -> Result<()> {
        let (Membership { job, pes, .. }, net) = (&*self.membership, &self.services.net);
        if job.is_multi_node() && net.get().is_none() {
            let allowed = sched_getaffinity(None).unwrap_or_default();
            let wishes = Wishes {
                address: job.cluster().address(),
                hmem: self.plan.gpus.is_ok(),
                gpu: self.plan.pci_address(),
                cores: (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect(),
                turn: job.host_rank(pes.start) / pes.len(),
                allowed: self.settings.nics.clone(),
                sysfs: "/sys".into(),
            };
            let opened = Net::open(job, pes.clone(), &wishes);
            let _ = net.set(opened.map_err(|error| self.membership.blame(error))?);
        }
        Ok(())
    }

    fn prepare(choice: &Choice, (membership, services): Joined) -> Result<Arc<Self>> {
        let prepare = || {
            let (settings, job) = (Settings::from_env()?, &membership.job);
            launchers::check_mpi(&membership)?;
            job.adopt(&settings);
            if services.watchdog.get().is_none() {
                let watchdog = Watchdog::start(job, membership.pes.clone(), settings.wait_limits)?;
                let _ = services.watchdog.set(watchdog);
            }
            Ok(Arc::new(Self {
                platform: OnceLock::new(),
                plan: Plan::new(&membership, &settings, choice)?,
                host_window: Window::map(job, 0, segment::CONTROL_END)?,
                settings,
                membership: Arc::clone(&membership),
                services,
            }))
        };
        prepare().map_err(|error| membership.blame(error))
    }
}
