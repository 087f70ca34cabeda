//! Allocating and freeing, and addresses on other PEs.

use std::ffi::c_int;
use std::sync::{Arc, Once};

use symheap_abi::{
    SPACE_DEFAULT, SPACE_DEVICE, SPACE_INVALID, Space, TEAM_GPU, TEAM_INVALID, TEAM_WORLD, Team,
};
use symheap_core::heap::{Heap, Request};
use symheap_core::ops::Resolver;
use symheap_core::ops::memory::Fill;
use symheap_core::team::TeamState;
use symheap_core::transport::RemoteAddr;
use symheap_core::{Error, ErrorKind, Result, bail, error};
use symheap_device::abi::Call;

use crate::invalid;
use crate::site::Site;
use crate::state::direct::DIRECT;
use crate::state::runtime::Runtime;

impl Runtime {
    /// Collective over `team`. Allocates a block of `heap`, and returns its address.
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
            DIRECT.stop_at(at);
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
            // SAFETY: only `realloc` passes a `fill` that copies, and its old block is still
            // allocated.
            unsafe { self.new_block(team, &heap, request, fill) }
        };
        allocate().or_else(|error| self.null_for(site, team, error))
    }

    /// Turns an allocation's error, which all members have, into NULL, unless it must end the job.
    #[cold]
    fn null_for(&self, site: &Site, team: &TeamState, error: Error) -> Result<usize> {
        if [ErrorKind::Aborted, ErrorKind::Invalid].contains(&error.kind()) {
            return Err(error);
        }
        if team.channel.rank == 0 {
            site.warn(self, &error);
        }
        Ok(0)
    }

    /// Completes the team and the space of a call that names one of them. Returns `None` if this PE
    /// is not a member.
    fn owner(
        &self,
        site: &Site,
        team: Team,
        space: Space,
    ) -> Result<Option<(&Arc<TeamState>, Space)>> {
        let owner = if space == SPACE_INVALID {
            self.try_team(team)?.map(|state| (state, self.space_of(team, state)))
        } else {
            self.space_team(space)?.map(|state| (state, space))
        };
        // If the job has GPUs, NULL is the expected result on PEs without one, and needs no
        // warning.
        let wants_gpu = space == SPACE_DEVICE || (TEAM_GPU..TEAM_GPU + 3).contains(&team);
        if owner.is_none() && wants_gpu && !self.pe.job_has_gpu() {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                _ = self.pe.device_team().inspect_err(|error| site.warn(self, error))
            });
        }
        Ok(owner)
    }

    /// Returns the team that frees a block of `space` when the call names none.
    fn whole_team(&self, space: Space) -> Result<&Arc<TeamState>> {
        self.space_team(space)?.ok_or_else(|| invalid("this PE does not have the space"))
    }
}

/// Allocates over `team` if `space` is `SHMEM_SPACE_INVALID`, and otherwise over the space's team.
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
            // `Invalid` would end the job on the other members, which must get NULL too.
            let why =
                error!(Limit, "an alignment is a power of two up to 4 GiB, and {align} is not");
            let error = team.channel.enter().refuse(Call::Alloc, &why);
            return runtime.null_for(site, team, error);
        }
        let fill = if zeroed { Fill::Zeros } else { Fill::Nothing };
        runtime.allocate(site, team, space, Request { count, size, align }, fill)
    })
}

/// Frees over `team`, or for `SHMEM_TEAM_INVALID` over the team of the block's space. If `space` is
/// not `SHMEM_SPACE_INVALID`, the block must be in it.
#[unsafe(no_mangle)]
extern "C" fn symheap_free(site: &Site, team: Team, space: Space, at: usize) {
    site.run(|runtime| {
        if at == 0 {
            return Ok(());
        }
        let (heap, its_space) = runtime.heap_at(at)?;
        if ![SPACE_INVALID, its_space].contains(&space) {
            bail!(Invalid, "{at:#x} is in another space");
        }
        let team = if team == TEAM_INVALID {
            runtime.whole_team(its_space)?
        } else {
            runtime.team(team)?
        };
        runtime.pe.free(team, &heap, at)
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_realloc(site: &Site, at: usize, size: usize) -> usize {
    if at == 0 {
        return symheap_allocate(site, TEAM_INVALID, SPACE_DEFAULT, size, 1, 1, false);
    }
    if size == 0 {
        symheap_free(site, TEAM_INVALID, SPACE_INVALID, at);
        return 0;
    }
    site.run(|runtime| {
        let (heap, space) = runtime.heap_at(at)?;
        let team = runtime.whole_team(space)?;
        let bytes =
            runtime.pe.barrier_on_block(team, Call::Realloc, &heap, at, size)?.addresses.len();
        // A checked job always moves the block, which exposes stale pointers.
        let is_checked = runtime.pe.allocation_table.is_some() || heap.red_zone() != 0;
        if (bytes / 2..=bytes).contains(&size) && !is_checked {
            return Ok(at);
        }
        heap.poison(at..at + bytes, false);
        let fill = Fill::Copy { from: at, bytes, zeros: false };
        let request = Request { count: size, size: 1, align: 1 };
        match runtime.allocate(site, team, space, request, fill)? {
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
    (peer_address(site, TEAM_WORLD, at, pe) != 0).into()
}

/// Returns the address of `at` on the team's PE `pe`, or 0 if that PE does not have it. For a PE on
/// another node the result is a [`RemoteAddr`].
fn peer_address(site: &Site, team: Team, at: usize, pe: c_int) -> usize {
    site.run(|runtime @ Runtime { pe: this, .. }| {
        let Some(&pe) =
            runtime.try_team(team)?.and_then(|team| team.members().pes().get(pe as usize))
        else {
            return Ok(0);
        };
        let Some(own) = runtime.find(at, 0) else {
            return Ok(if runtime.is_constant(at, 0) { at } else { 0 });
        };
        let is_there =
            runtime.block_at(own).map_or(!this.is_device(own), |block| block.members.contains(pe));
        Ok(match is_there {
            true if pe == this.me => at,
            true => this.globals.map_for(own, &[pe]).map(|()| this.on(pe, own))?,
            false => 0,
        })
    })
}
