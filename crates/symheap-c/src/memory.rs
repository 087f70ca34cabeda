//! Allocating and freeing, and addresses on other PEs.

use std::borrow::Cow;
use std::ffi::c_int;
use std::sync::{Arc, Once};

use crate::direct::HOST;
use crate::runtime::Runtime;
use crate::site::Site;
use crate::space::Space;
use crate::team::Team;
use crate::{exit, globals, invalid, space, team};
use symheap_core::heap::{Heap, Request};
use symheap_core::ops::memory::Fill;
use symheap_core::team::TeamState;
use symheap_core::transport::RemoteAddr;
use symheap_core::{Error, ErrorKind, Result};
use symheap_device::abi::Call;

impl Runtime {
    /// Collective over `team`. The address of a new block of `heap`.
    ///
    /// # Safety
    /// What `fill` copies is readable.
    pub unsafe fn new_block(
        &self,
        team: &TeamState,
        heap: &Heap,
        request: Request,
        fill: Fill,
    ) -> Result<usize> {
        // SAFETY: what `fill` copies is readable, as this function requires.
        let at = unsafe { self.pe.allocate(team, heap, request, fill) }?.addresses.start;
        if !heap.on_device && self.pe.is_partial(team, heap) {
            HOST.stop_at(at);
        }
        Ok(at)
    }

    /// Collective over `team`. Returns NULL if there is no memory.
    fn allocate(
        &self,
        site: &Site,
        team: &TeamState,
        space: Space,
        request: Request,
        fill: Fill,
    ) -> Result<usize> {
        let allocate = || {
            let heap = self.heap(team, space)?;
            // SAFETY: only `realloc` copies, from its old block.
            unsafe { self.new_block(team, &heap, request, fill) }
        };
        match allocate() {
            Ok(at) => Ok(at),
            Err(error) => self.null_for(site, team, error),
        }
    }

    /// NULL for an allocation that has failed on all members, unless its error ends the job.
    #[cold]
    fn null_for(&self, site: &Site, team: &TeamState, error: Error) -> Result<usize> {
        if [ErrorKind::Aborted, ErrorKind::Invalid].contains(&error.kind()) {
            return Err(error);
        }
        if team.channel.rank == 0 {
            exit::warn(site, self, &error);
        }
        Ok(0)
    }

    /// The space in which `team` allocates when the call names none.
    pub fn space_of(&self, team: Team, state: &TeamState) -> Space {
        let default = if state.on_device { space::DEVICE } else { space::DEFAULT };
        self.teams.get(team).and_then(|entry| entry.space).unwrap_or(default)
    }

    /// The team and the space of a call that names one of them. `None` if this PE is not in it.
    fn owner(
        &self,
        site: &Site,
        team: Team,
        space: Space,
    ) -> Result<Option<(&Arc<TeamState>, Space)>> {
        let owner = if space == space::INVALID {
            self.try_team(team)?.map(|state| (state, self.space_of(team, state)))
        } else {
            self.space_team(space)?.map(|state| (state, space))
        };
        // In a job that has GPUs, NULL on the PEs without one is how it is meant to be.
        let wants_gpu = space == space::DEVICE || (team::GPU..team::GPU + 3).contains(&team);
        if owner.is_none() && wants_gpu && !self.pe.job_has_gpu() {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                _ = self.pe.device_team().inspect_err(|error| exit::warn(site, self, error))
            });
        }
        Ok(owner)
    }

    /// The default or further space that holds `at`.
    pub fn holder(&self, at: usize) -> Result<(Cow<'_, Arc<Heap>>, Space)> {
        let device = self.pe.gpu_if_open().map(|gpu| (&gpu.heap, space::DEVICE));
        let mut defaults = [(&self.pe.host, space::DEFAULT)].into_iter().chain(device);
        let default = || {
            defaults
                .find(|(heap, _)| heap.addresses().contains(&at))
                .map(|(heap, space)| (Cow::Borrowed(heap), space))
        };
        self.further_space_at(at)
            .or_else(default)
            .ok_or_else(|| invalid(format!("{at:#x} is not in a symmetric heap")))
    }

    /// The team that frees a block of `space` when the call names none.
    fn whole_team(&self, space: Space) -> Result<&Arc<TeamState>> {
        self.space_team(space)?.ok_or_else(|| invalid("this PE does not have the space"))
    }
}

/// Allocates by `team` if `space` is `SHMEM_SPACE_INVALID`, and otherwise by the space's team.
#[unsafe(no_mangle)]
extern "C" fn symheap_allocate(
    site: &Site,
    team: Team,
    space: Space,
    count: usize,
    size: usize,
    align: usize,
    zeroed: bool,
) -> usize {
    site.run(|runtime| {
        if count == 0 || size == 0 {
            return Ok(0);
        }
        let Some((team, space)) = runtime.owner(site, team, space)? else { return Ok(0) };
        if !align.is_power_of_two() || align > 1 << 32 {
            // `Invalid` would end the other members' job, and they are to get NULL too.
            let why = format!("an alignment is a power of two up to 4 GiB, and {align} is not");
            let error =
                team.channel.enter().refuse(Call::Alloc, &Error::new(ErrorKind::Limit, why));
            return runtime.null_for(site, team, error);
        }
        let fill = if zeroed { Fill::Zeros } else { Fill::Nothing };
        runtime.allocate(site, team, space, Request { count, size, align }, fill)
    })
}

/// Frees by `team`, or if that is `SHMEM_TEAM_INVALID` by the team of the block's space. That is
/// `space`, unless it is `SHMEM_SPACE_INVALID`.
#[unsafe(no_mangle)]
extern "C" fn symheap_free(site: &Site, team: Team, space: Space, at: usize) {
    site.run(|runtime| {
        if at == 0 {
            return Ok(());
        }
        let (heap, holder) = runtime.holder(at)?;
        if ![space::INVALID, holder].contains(&space) {
            return Err(invalid(format!("{at:#x} is in another space")));
        }
        let team =
            if team == team::INVALID { runtime.whole_team(holder)? } else { runtime.team(team)? };
        runtime.pe.free(team, &heap, at)
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_realloc(site: &Site, at: usize, size: usize) -> usize {
    if at == 0 {
        return symheap_allocate(site, team::INVALID, space::DEFAULT, size, 1, 1, false);
    }
    if size == 0 {
        symheap_free(site, team::INVALID, space::INVALID, at);
        return 0;
    }
    site.run(|runtime| {
        let (heap, space) = runtime.holder(at)?;
        let team = runtime.whole_team(space)?;
        let bytes = runtime.pe.meet_at(team, Call::Realloc, &heap, at, size)?.addresses.len();
        // A checked job always moves it, which finds stale pointers.
        if (bytes / 2..=bytes).contains(&size) && runtime.pe.allocation_table.is_none() {
            return Ok(at);
        }
        let fill = Fill::Copy { from: at, bytes, zeros: false };
        match runtime.allocate(
            site,
            team,
            space,
            Request { count: size, size: 1, align: 1 },
            fill,
        )? {
            0 => Ok(if size < bytes { at } else { 0 }),
            moved => runtime.pe.free(team, &heap, at).map(|()| moved),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_ptr(site: &Site, team: Team, at: usize, pe: c_int) -> usize {
    Some(peer_address(site, team, at, pe)).filter(|&at| RemoteAddr::of(at).is_none()).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_addr_accessible(site: &Site, at: usize, pe: c_int) -> c_int {
    (peer_address(site, crate::team::WORLD, at, pe) != 0).into()
}

/// A [`RemoteAddr`] if the PE is on another machine, and 0 if it does not have the address.
fn peer_address(site: &Site, team: Team, at: usize, pe: c_int) -> usize {
    site.run(|runtime @ Runtime { pe: this, .. }| {
        let Some(&pe) =
            runtime.try_team(team)?.and_then(|team| team.members().pes().get(pe as usize))
        else {
            return Ok(0);
        };
        let Some(own) = runtime.find(at, 0) else {
            return Ok(if globals::is_constant(at, 0) && !this.globals.is_empty() {
                at
            } else {
                0
            });
        };
        let is_there =
            runtime.block_at(own).map_or(!this.is_device(own), |block| block.members.contains(pe));
        Ok(match is_there {
            true if pe == this.me => at,
            true => this.on(pe, own),
            false => 0,
        })
    })
}
