//! Linking a team: its members' GPUs map each other's control blocks.

use std::sync::atomic::Ordering;

use symheap_device::abi::{self, Call};

use super::DeviceState;
use crate::base::Reach;
use crate::gpu::{Uuid, cuda, layout};
use crate::job::replay;
use crate::pe::Pe;
use crate::team::{Exchange, TeamState, Topology};
use crate::{Error, ErrorKind, Result, lock};

/// The default limit on the blocks of a stream-ordered call. It leaves three quarters of an H100 to
/// other kernels.
const DEFAULT_BLOCKS: usize = 32;

impl DeviceState {
    /// What the members of `team` have agreed on, if they are linked. It never changes afterwards.
    pub(crate) fn topology(&self, team: &TeamState) -> Option<Topology> {
        let of_part = |&all: &Topology| {
            let is_staged = || !self.reach.are_mapped(team.channel.local().pes());
            team.linked.get_or_init(|| Topology { is_staged: is_staged(), ..all })
        };
        team.linked.get().or_else(|| self.all_linked.get().map(of_part)).copied()
    }
}

impl Pe {
    /// This PE's GPU if `team` is linked already. It is an error if a member has no GPU.
    pub(crate) fn linked(&self, team: &TeamState) -> Result<Option<&DeviceState>> {
        let set = team.members().set();
        if let Some(pe) = set.iter().find(|&pe| !self.layout.has_gpu(pe)) {
            let why = format!("PE {pe} of the team has no GPU");
            return Err(if pe == self.me {
                self.process.plan.lack(pe)
            } else {
                Error::new(ErrorKind::Unavailable, why)
            });
        }
        Ok(self.gpu_if_open().filter(|gpu| gpu.topology(team).is_some()))
    }

    /// Collective the first time. Opens the members' GPUs, and maps their control blocks on each.
    pub fn link(&self, team: &TeamState, call: Call) -> Result<&DeviceState> {
        if let Some(gpu) = self.linked(team)? {
            return Ok(gpu);
        }
        let (set, mut exchange) = (team.members().set(), team.channel.enter());
        let gpu = exchange.agree(call, self.gpu())?;
        let uuids = exchange.all_gather(call, &gpu.backend.uuid())?;
        let peers: Vec<_> = team
            .members()
            .pes()
            .iter()
            .zip(uuids)
            .map(|(&pe, uuid)| (pe, [uuid[0], uuid[1]]))
            .collect();
        let local: Vec<_> =
            peers.iter().copied().filter(|&(pe, _)| !self.job.is_remote(pe)).collect();
        self.agree_on_reach(gpu, &mut exchange, call, &local)?;
        peers.iter().for_each(|&(pe, uuid)| lock(&gpu.uuids)[pe] = Some(uuid));
        let own = Some(gpu.backend.uuid());
        let sharers = lock(&gpu.uuids).iter().filter(|&&uuid| uuid == own).count();
        gpu.sharers.store(sharers, Ordering::Relaxed);
        let topology = self.agree_on_topology(gpu, &mut exchange, call, &peers)?;
        // Kernels read this word in every thread, so it must not change once one can use a team.
        let word = [u32::from(topology.is_shared && peers.len() > 1)];
        let mut has_linked = lock(&gpu.has_linked);
        let written = if *has_linked { Ok(()) } else { gpu.write(abi::SHARES_GPU, &word) };
        *has_linked = written.is_ok();
        drop(has_linked);
        exchange.agree(call, written.and_then(|()| gpu.builtin.share_gpu(sharers)))?;
        gpu.heap.connect(self, &mut exchange, call, 0..abi::CONTROL_BYTES)?;
        if set.count() == self.layout.foreseen.iter().flatten().count() {
            let found = layout::sharing(&self.job, lock(&gpu.uuids).iter().copied());
            if found != self.layout.foreseen {
                let _ = self.layout.corrected.set(found);
            }
            let _ = gpu.all_linked.set(topology);
            self.begin_turns(gpu, &mut exchange, call)?;
        }
        let _ = team.linked.set(topology);
        self.device_observer.after_open.get().map_or(Ok(()), |hook| hook()).map(|()| gpu)
    }

    /// Collective. Finds the fewest blocks that a member allows, and whether the `peers` have one GPU.
    fn agree_on_topology(
        &self,
        gpu: &DeviceState,
        exchange: &mut Exchange,
        call: Call,
        peers: &[(usize, Uuid)],
    ) -> Result<Topology> {
        let (settings, info) = (&self.process.settings, gpu.backend.info());
        // Blocks that wait for peers must leave room for those peers, and for other streams.
        let all = info.multiprocessors;
        let room = if info.is_emulated() { 3 } else { gpu.own_share(all).min(all / 2).max(1) };
        let blocks =
            settings.max_blocks.unwrap_or(DEFAULT_BLOCKS.min(all.div_ceil(4).max(4))).min(room);
        let is_shared =
            settings.shares_gpu.unwrap_or_else(|| peers.iter().all(|peer| peer.1 == peers[0].1));
        let answers = exchange.all_gather(call, &[blocks as u64, is_shared.into()])?;
        let least = |i: usize| answers.iter().map(|answer| answer[i]).min().unwrap_or(0);
        let is_staged = !gpu.reach.are_mapped(exchange.channel.local().pes());
        Ok(Topology {
            blocks: least(0) as usize,
            is_shared: least(1) == 1 && !is_staged,
            is_staged,
        })
    }

    /// Collective over all PEs that have a GPU. Starts the deterministic scheduler if the GPUs are
    /// emulated and there is a seed. It cannot schedule the threads that serve a lower reach.
    fn begin_turns(&self, gpu: &DeviceState, exchange: &mut Exchange, call: Call) -> Result<()> {
        let applies = gpu.backend.info().is_emulated() && gpu.reach.lowest() == Reach::Atomic;
        let Some(turns) = self.job.turns().filter(|_| applies) else {
            return Ok(());
        };
        if exchange.channel.rank == 0 {
            turns.give_first_turn(self.me);
        }
        exchange.barrier(call)?;
        turns.begin(self.me);
        lock(&gpu.proxy).iter().for_each(|_| turns.make_runnable(self.me, replay::PROXY));
        exchange.barrier(call)?;
        turns.bind_thread(self.me, replay::HOST);
        turns.await_turn();
        Ok(())
    }

    /// Whether all PEs that have a GPU have linked together.
    pub fn is_linked(&self) -> bool {
        self.gpu_if_open().is_some_and(|gpu| gpu.all_linked.get().is_some())
    }

    /// Collective over the PEs that have a GPU. Links them if each has a current CUDA context, and
    /// so has chosen its GPU.
    pub fn link_if_chosen(&self) -> Result<()> {
        let Some(team) = self.gpu_team().filter(|_| !self.is_linked()) else { return Ok(()) };
        let all = team.channel.enter().all_gather(Call::Init, &[cuda::is_chosen().into()])?;
        if all.iter().all(|chosen| chosen[0] == 1) {
            self.link(team, Call::Init).map(drop)
        } else {
            Ok(())
        }
    }
}
