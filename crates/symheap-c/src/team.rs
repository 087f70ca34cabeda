//! Team handles.

use std::ffi::{c_int, c_long};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use crate::abi::{NUM_CONTEXTS, TeamConfig as Config};
use crate::runtime::Runtime;
use crate::site::Site;
use crate::space::Space;
use crate::{exit, invalid, lock};
use symheap_core::base::Predefined;
use symheap_core::team::TeamState;
use symheap_core::{ErrorKind, Result};
use symheap_device::abi::{Call, MAX_TEAMS, TEAM_INDEX_BITS as INDEX_BITS};

pub use crate::abi::Team;

pub const WORLD: Team = 0;
pub const GPU: Team = 16;
pub const INVALID: Team = -1;

pub struct Entry {
    pub handle: Team,
    state: Arc<TeamState>,
    num_contexts: c_int,
    /// The further space that it allocates in.
    pub space: Option<Space>,
}

/// The teams that the program has made, by index.
pub struct Teams {
    entries: [AtomicPtr<Entry>; MAX_TEAMS],
    serial: AtomicI32,
    /// Held to free an entry, and to look at those of teams that the caller does not use.
    removal: Mutex<()>,
}

impl Default for Teams {
    fn default() -> Self {
        Self {
            entries: [const { AtomicPtr::new(null_mut()) }; _],
            serial: 0.into(),
            removal: Mutex::default(),
        }
    }
}

impl Teams {
    #[inline]
    fn at(&self, index: usize) -> Option<&Entry> {
        // SAFETY: an entry lives until its team is destroyed, beside which nothing may use the team.
        unsafe { self.entries.get(index)?.load(Ordering::Acquire).as_ref() }
    }

    #[inline]
    pub fn get(&self, team: Team) -> Option<&Entry> {
        self.at(team as usize % (1 << INDEX_BITS)).filter(|entry| entry.handle == team)
    }

    pub fn any_in(&self, space: Space) -> bool {
        self.all(|entry| entry.space).contains(&Some(space))
    }

    fn all<T>(&self, copy: impl Fn(&Entry) -> T) -> Vec<T> {
        let _removal = lock(&self.removal);
        (0..MAX_TEAMS).filter_map(|index| self.at(index)).map(copy).collect()
    }

    fn insert(&self, state: Arc<TeamState>, num_contexts: c_int, space: Option<Space>) -> Team {
        let serial =
            1 + self.serial.fetch_add(1, Ordering::Relaxed).rem_euclid(Team::MAX >> INDEX_BITS);
        let (index, handle) = (state.index, serial << INDEX_BITS | state.index as Team);
        let entry = Box::new(Entry { handle, state, num_contexts, space });
        self.entries[index].store(Box::into_raw(entry), Ordering::Release);
        handle
    }

    fn remove(&self, index: usize) {
        let _removal = lock(&self.removal);
        let entry = self.entries[index].swap(null_mut(), Ordering::AcqRel);
        if !entry.is_null() {
            // SAFETY: it came from a box, and see `at`.
            drop(unsafe { Box::from_raw(entry) });
        }
    }
}

impl Drop for Teams {
    fn drop(&mut self) {
        (0..MAX_TEAMS).for_each(|index| self.remove(index));
    }
}

fn predefined(team: Team) -> Option<Predefined> {
    use Predefined::*;
    let (first, gpu) =
        ([World, Shared, Node, SameMypeNode, SameGpu, GpuLeaders], [Gpu, GpuShared, GpuAtomic]);
    first.get(team as usize).or_else(|| gpu.get(team.wrapping_sub(GPU) as usize)).copied()
}

impl Runtime {
    /// `None` for `SHMEM_TEAM_INVALID`, and for a predefined team that this PE is not in.
    #[inline]
    pub fn try_team(&self, team: Team) -> Result<Option<&Arc<TeamState>>> {
        match (team, self.teams.get(team)) {
            (WORLD, _) => Ok(Some(&self.pe.teams.world)),
            (INVALID, _) => Ok(None),
            (_, Some(entry)) => Ok(Some(&entry.state)),
            _ => predefined(team).map(|which| self.pe.predefined(which)).ok_or_else(|| {
                invalid(format!("{team} is not a team, or is one that was destroyed"))
            }),
        }
    }

    #[inline]
    pub fn team(&self, team: Team) -> Result<&Arc<TeamState>> {
        self.try_team(team)?.ok_or_else(|| match predefined(team) {
            Some(which) => invalid(format!("this PE is not in the team {which:?}")),
            None => invalid("the team is SHMEM_TEAM_INVALID"),
        })
    }

    /// Tells the program's kernels who this PE is, and all its teams.
    pub fn publish(&self) -> Result<()> {
        self.pe.publish()?;
        let mut ours = (0..2 * GPU).filter(|&team| predefined(team).is_some());
        ours.try_for_each(|team| self.publish_team(team))?;
        let made = self.teams.all(|entry| (entry.handle, Arc::clone(&entry.state)));
        made.iter().try_for_each(|(team, state)| self.pe.publish_team(*team, Some(state)))
    }

    fn publish_team(&self, team: Team) -> Result<()> {
        self.pe.publish_team(team, self.try_team(team).ok().flatten().map(|state| &**state))
    }

    /// Gives a new team its handle.
    pub fn add_team(
        &self,
        state: Arc<TeamState>,
        num_contexts: c_int,
        space: Option<Space>,
    ) -> Result<Team> {
        let team = self.teams.insert(state, num_contexts, space);
        self.publish_team(team).map(|()| team)
    }

    /// Makes `N` teams, and gives each its handle or `SHMEM_TEAM_INVALID`. Returns C's status.
    fn split<const N: usize>(
        &self,
        site: &Site,
        parent: Team,
        outputs: [(Option<&Config>, c_long, &mut Team); N],
        split: impl FnOnce(&TeamState) -> Result<[Option<Arc<TeamState>>; N]>,
    ) -> Result<c_int> {
        let space = self.teams.get(parent).and_then(|entry| entry.space);
        let made = match self.try_team(parent)?.map(|parent| split(parent)) {
            Some(Err(error)) if site.passes_on(&error) => return Err(error),
            // Running out is for the program to handle.
            Some(Err(error))
                if error.kind() != ErrorKind::Limit && self.team(parent)?.channel.rank == 0 =>
            {
                exit::warn(site, self, &error);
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
            *handle = team.map_or(Ok(INVALID), |team| self.add_team(team, contexts, space))?;
        }
        Ok(status)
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_team_get_config(
    site: &Site,
    team: Team,
    mask: c_long,
    config: *mut Config,
) -> c_int {
    site.run(|runtime| {
        let is_valid = runtime.try_team(team)?.is_some();
        if is_valid && mask & NUM_CONTEXTS != 0 {
            // SAFETY: with a mask it is the program's structure, or null by mistake.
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
    config: Option<&Config>,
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
    row_config: Option<&Config>,
    row_mask: c_long,
    row: &mut Team,
    column_config: Option<&Config>,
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

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_destroy(site: &Site, team: Team) {
    site.run(|runtime| {
        if predefined(team).is_some() {
            return Err(invalid("a predefined team cannot be destroyed"));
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
