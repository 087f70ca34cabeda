//! Creating, querying and destroying teams.

use std::ffi::{c_int, c_long};
use std::sync::Arc;

use symheap_abi::{NUM_CONTEXTS, TEAM_INVALID, Team, TeamConfig};
use symheap_core::team::TeamState;
use symheap_core::{ErrorKind, Result, bail};
use symheap_device::abi::Call;

use crate::invalid;
use crate::site::Site;
use crate::state::runtime::Runtime;
use crate::state::teams::predefined;

impl Runtime {
    /// Creates `N` teams, and stores each one's handle or `SHMEM_TEAM_INVALID`. Returns C's status.
    fn split<const N: usize>(
        &self,
        site: &Site,
        parent: Team,
        outputs: [(Option<&TeamConfig>, c_long, &mut Team); N],
        split: impl FnOnce(&TeamState) -> Result<[Option<Arc<TeamState>>; N]>,
    ) -> Result<c_int> {
        let space = self.teams.get(parent).and_then(|entry| entry.space);
        let made = match self.try_team(parent)?.map(|parent| split(parent)) {
            Some(Err(error)) if site.passes_on(&error) => return Err(error),
            // Running out of teams is for the program to handle, and needs no warning.
            Some(Err(error))
                if error.kind() != ErrorKind::Limit && self.team(parent)?.channel.rank == 0 =>
            {
                site.warn(self, &error);
                None
            }
            made => made.and_then(Result::ok),
        };
        let status = made.is_none().into();
        for ((config, mask, handle), team) in
            outputs.into_iter().zip(made.unwrap_or([const { None }; N]))
        {
            let contexts =
                config.filter(|_| mask & NUM_CONTEXTS != 0).map_or(0, |config| config.num_contexts);
            *handle = team.map_or(Ok(TEAM_INVALID), |team| self.add_team(team, contexts, space))?;
        }
        Ok(status)
    }

    /// Stores the handle of a team that its members have `made` alone, or `SHMEM_TEAM_INVALID`. Returns
    /// C's status.
    fn adopt_team(
        &self,
        site: &Site,
        made: Result<Arc<TeamState>>,
        contexts: c_int,
        handle: &mut Team,
    ) -> Result<c_int> {
        *handle = TEAM_INVALID;
        match made {
            Ok(team) => *handle = self.add_team(team, contexts, None)?,
            Err(error) if site.passes_on(&error) => return Err(error),
            Err(error) => site.warn(self, &error),
        }
        Ok((*handle == TEAM_INVALID).into())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_my_pe(site: &Site, team: Team) -> c_int {
    site.run(|runtime| Ok(runtime.try_team(team)?.map_or(-1, |team| team.channel.rank as c_int)))
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_n_pes(site: &Site, team: Team) -> c_int {
    site.run(|runtime| {
        Ok(runtime.try_team(team)?.map_or(-1, |team| team.members().size() as c_int))
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_team_is_valid(site: &Site, team: Team) -> c_int {
    site.run(|runtime| Ok(matches!(runtime.try_team(team), Ok(Some(_))).into()))
}

/// `shmem_team_get_config`.
///
/// # Safety
/// If `mask` selects a field, `config` is null or points at a writable configuration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_team_get_config(
    site: &Site,
    team: Team,
    mask: c_long,
    config: *mut TeamConfig,
) -> c_int {
    site.run(|runtime| {
        let is_valid = runtime.try_team(team)?.is_some();
        if is_valid && mask & NUM_CONTEXTS != 0 {
            // SAFETY: `mask` selects a field, so `config` is null or valid, as this function
            // requires.
            let config =
                unsafe { config.as_mut() }.ok_or_else(|| invalid("the configuration is NULL"))?;
            config.num_contexts = runtime.teams.get(team).map_or(0, |entry| entry.num_contexts);
        }
        Ok((!is_valid).into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_translate_pe(site: &Site, from: Team, pe: c_int, to: Team) -> c_int {
    site.run(|runtime| {
        let teams = runtime.try_team(from)?.zip(runtime.try_team(to)?);
        let rank = teams.and_then(|(from, to)| from.members().translate(pe as usize, to.members()));
        Ok(rank.map_or(-1, |rank| rank as c_int))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_split_strided(
    site: &Site,
    parent: Team,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: Option<&TeamConfig>,
    mask: c_long,
    team: &mut Team,
) -> c_int {
    site.run(|runtime| {
        let split = |parent: &_| {
            Ok([runtime.pe.split_strided(parent, [start, stride, size].map(|n| n as isize))?])
        };
        runtime.split(site, parent, [(config, mask, team)], split)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_split_2d(
    site: &Site,
    parent: Team,
    width: c_int,
    row_config: Option<&TeamConfig>,
    row_mask: c_long,
    row: &mut Team,
    column_config: Option<&TeamConfig>,
    column_mask: c_long,
    column: &mut Team,
) -> c_int {
    site.run(|runtime| {
        let outputs = [(row_config, row_mask, row), (column_config, column_mask, column)];
        runtime.split(site, parent, outputs, |parent| {
            Ok(runtime.pe.split_2d(parent, width as isize)?.map(Some))
        })
    })
}

/// `shmemx_team_create`.
///
/// # Safety
/// `pes` is null or points at `count` PE numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_team_create(
    site: &Site,
    pes: *const c_int,
    count: c_int,
    team: &mut Team,
) -> c_int {
    site.run(|runtime| {
        let count = if pes.is_null() { 0 } else { count.max(0) as usize };
        // SAFETY: the list has `count` numbers, as this function requires.
        let pes = Vec::from_iter((0..count).map(|rank| unsafe { *pes.add(rank) } as usize));
        runtime.adopt_team(site, runtime.pe.create_team(&pes), 0, team)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_get_uniqueid(site: &Site, id: Option<&mut u64>) -> c_int {
    site.run(|runtime| {
        *id.ok_or_else(|| invalid("the address of the id is NULL"))? = runtime.pe.new_team_id()?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_init(
    site: &Site,
    team: &mut Team,
    id: u64,
    contexts: c_int,
    size: c_int,
    rank: c_int,
) -> c_int {
    site.run(|runtime| {
        let made = runtime.pe.create_team_by_id(id, size as usize, rank as usize);
        runtime.adopt_team(site, made, contexts, team)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_destroy(site: &Site, team: Team) {
    site.run(|runtime| {
        if predefined(team).is_some() {
            bail!(Invalid, "a predefined team cannot be destroyed");
        }
        let Some(state) = runtime.try_team(team)? else { return Ok(()) };
        // The program's own streams may still be using the team's state.
        runtime.pe.wait_for_gpu()?;
        runtime.pe.quiet()?;
        state.channel.enter().barrier(Call::Destroy)?;
        runtime.contexts.remove_those_of(team);
        runtime.teams.remove(state.index);
        runtime.publish_team(team)
    })
}
