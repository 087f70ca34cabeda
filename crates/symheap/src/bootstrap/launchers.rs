//! Finding the job that another launcher, or the environment, has started this process in.

use std::env;

use super::id::UniqueId;
use super::interfaces::{hash, machine};
use super::rendezvous::Rendezvous;
use super::tcp::Tcp;
use super::{mpi, pmi, pmix};
use crate::error::bail;
use crate::{Error, Result};

/// What a launcher offers its processes: values under keys, which the others see after a barrier.
pub trait Store {
    /// This process's, and how many there are.
    fn rank(&self) -> [usize; 2];
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    fn barrier(&mut self) -> Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String>;
}

/// Collective. The first process learns whether all are on its machine, and gives them an id.
fn through(store: &mut dyn Store) -> Result<Rendezvous> {
    let ([rank, size], own) = (store.rank(), format!("{:x}", machine()));
    let mut meet = || {
        store.put(&format!("symheap-machine-{rank}"), &own)?;
        store.barrier()?;
        if rank == 0 {
            let mut machines =
                (1..size).map(|rank| store.get(rank, &format!("symheap-machine-{rank}")));
            let other =
                machines.find(|machine| !machine.as_ref().is_ok_and(|machine| *machine == own));
            let bytes =
                [UniqueId::new()?.as_bytes(), &[other.transpose()?.is_some().into()]].concat();
            store.put(
                "symheap-id",
                &bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
            )?;
        }
        store.barrier()?;
        let text = store.get(0, "symheap-id")?;
        let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let mut bytes: Vec<_> = (0..text.len()).step_by(2).map_while(byte).collect();
        let is_spread = bytes.pop() == Some(1);
        Ok(Rendezvous::new(&UniqueId::from_bytes(&bytes)?, rank as isize, size as isize)?
            .knowing(is_spread))
    };
    meet().map_err(|error: Error| error.on(rank))
}

/// The variables that a launcher sets.
struct Launcher {
    name: &'static str,
    /// One that no other sets.
    mark: &'static str,
    /// The process's rank, the job's size, and its size on this machine.
    numbers: [&'static str; 3],
    /// Together they tell the job from all others that are running.
    job: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    mark: "TORCHELASTIC_RUN_ID",
    numbers: ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
};
const MPIRUN: Launcher = Launcher {
    name: "mpirun",
    mark: "OMPI_COMM_WORLD_RANK",
    numbers: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    job: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_URI21", "PMIX_SERVER_TMPDIR"],
};

impl Launcher {
    /// By its variables alone, which for several machines takes a server.
    fn rendezvous(&self) -> Result<Option<Rendezvous>> {
        let [rank, size, here] =
            self.numbers.map(|name| env::var(name).ok()?.parse::<usize>().ok());
        let Some((rank, size)) = rank.zip(size).filter(|_| env::var_os(self.mark).is_some()) else {
            return Ok(None);
        };
        if here.is_some_and(|here| here != size) {
            let why = format!("{} has started a job on several machines", self.name);
            return Tcp::new()
                .of_ranks([rank, size], &why)
                .map(Some)
                .map_err(|error| error.on(rank));
        }
        // Only this user reaches the hub, so it needs no more of a secret.
        let job: Vec<_> = self.job.iter().map(env::var_os).collect();
        let id = UniqueId::on_this_machine(bytemuck::cast([hash(self.name), hash(job)]));
        Ok(Some(Rendezvous::new(&id, rank as isize, size as isize)?.knowing(false)))
    }
}

/// The first that fits counts: `srun` or `mpirun` may have started `torchrun`.
pub fn find() -> Result<Option<Rendezvous>> {
    if let Some(found) = TORCHRUN.rendezvous()? {
        return Ok(Some(found));
    }
    if Tcp::is_asked_for()? {
        return Tcp::new().rendezvous().map(Some);
    }
    let [has_pmix, has_pmi] = [pmix::is_offered(), pmi::is_offered()];
    // A launcher's store has one client in a process, and MPI may be that or be about to.
    if (has_pmix || has_pmi) && mpi::is_running() {
        return mpi::of_world().map(Some);
    }
    let by_variables = MPIRUN.rendezvous();
    let is_enough = matches!(by_variables, Ok(Some(_)));
    if has_pmix && !(is_enough && mpi::is_loaded()) {
        match pmix::connect() {
            Ok(mut store) => return through(&mut store).map(Some),
            Err(error) if !is_enough => return Err(error),
            Err(_) => {}
        }
    } else if has_pmi && !is_enough {
        return through(&mut pmi::connect()?).map(Some);
    }
    let tasks = env::var("SLURM_STEP_NUM_TASKS").ok().and_then(|tasks| tasks.parse().ok());
    if let (Ok(None), Some(tasks @ 2usize..)) = (&by_variables, tasks) {
        bail!(
            Unavailable,
            "srun has started {tasks} tasks with no way for them to meet: use `srun --mpi=pmix`"
        );
    }
    by_variables
}
