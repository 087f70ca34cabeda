//! Space handles.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use crate::abi::{NODE_SHIFT, SpaceConfig as Config};
use crate::runtime::Runtime;
use crate::site::Site;
use crate::team::Team;
use crate::{exit, invalid, lock, team};
use symheap_core::Result;
use symheap_core::heap::Heap;
use symheap_core::ops::memory::Location;
use symheap_core::team::TeamState;
use symheap_device::abi::Call;

pub use crate::abi::Space;

pub const INVALID: Space = -1;
pub const DEFAULT: Space = 0;
pub const DEVICE: Space = 1;

/// `shmem_device_type_t`.
const CPU: c_int = 0;
const GPU: c_int = 1;

/// The further spaces, each with the handle of the team that came with it.
#[derive(Default)]
pub struct Spaces {
    entries: Mutex<BTreeMap<Space, (Arc<Heap>, Team)>>,
    made: AtomicI32,
}

impl Runtime {
    fn further(&self, space: Space) -> Result<(Arc<Heap>, Team)> {
        let entry = lock(&self.spaces.entries).get(&space).cloned();
        entry
            .ok_or_else(|| invalid(format!("{space} is not a space, or is one that was destroyed")))
    }

    pub fn further_space_at(&self, at: usize) -> Option<(Cow<'_, Arc<Heap>>, Space)> {
        // Every free comes here, and most programs make no space.
        let has_any = self.spaces.made.load(Ordering::Relaxed) > 0;
        let entries = has_any.then(|| lock(&self.spaces.entries))?;
        let (&space, (heap, _)) =
            entries.iter().find(|(_, (heap, _))| heap.addresses().contains(&at))?;
        Some((Cow::Owned(Arc::clone(heap)), space))
    }

    /// Collective the first time that `team` uses the device.
    pub fn heap(&self, team: &TeamState, space: Space) -> Result<Cow<'_, Arc<Heap>>> {
        match space {
            DEFAULT | DEVICE => self.pe.heap(team, space == DEVICE).map(Cow::Borrowed),
            _ => Ok(Cow::Owned(self.further(space)?.0)),
        }
    }

    fn is_on_device(&self, space: Space) -> Result<bool> {
        Ok(space == DEVICE || space != DEFAULT && self.further(space)?.0.on_device)
    }

    fn team_having(&self, on_device: bool) -> Option<&Arc<TeamState>> {
        if on_device { self.pe.gpu_team() } else { Some(&self.pe.teams.world) }
    }

    /// All PEs that have `space`, if this is one.
    pub fn space_team(&self, space: Space) -> Result<Option<&Arc<TeamState>>> {
        let own = (space > DEVICE).then(|| self.further(space)).transpose()?;
        match own.and_then(|(_, team)| self.try_team(team).ok().flatten()) {
            Some(team) => Ok(Some(team)),
            None => Ok(self.team_having(self.is_on_device(space)?)),
        }
    }

    /// Collective over all PEs. Where the space is to be, if every PE's `config` is valid.
    fn agree_on_location(&self, config: &Config) -> Result<Location> {
        let (node, others) =
            (config.flags as usize >> NODE_SHIFT, config.flags % (1 << NODE_SHIFT));
        let location = match config.device_type {
            CPU if others == 0 => Ok(Location::Host { numa_node: node.checked_sub(1) }),
            GPU if config.flags == 0 => Ok(Location::Device),
            kind => Err(invalid(format!(
                "device type {kind} with flags {:#x} is not a space",
                config.flags
            ))),
        };
        self.pe.teams.world.channel.enter().agree(Call::Alloc, location)
    }

    /// Collective over the PEs that can have it. `None` on the others.
    fn create(&self, location: Location, size: usize) -> Result<Option<(Space, Team)>> {
        let Some(parent) = self.team_having(location == Location::Device) else {
            return if self.pe.job_has_gpu() {
                Ok(None)
            } else {
                self.pe.device_team().map(|_| None)
            };
        };
        let team = self
            .pe
            .split_strided(parent, [0, 1, parent.members().size() as isize])?
            .expect("all are in it");
        let heap = self.pe.create_space(&team, location, size)?;
        let space = DEVICE + 1 + self.spaces.made.fetch_add(1, Ordering::Relaxed);
        let team = self.add_team(team, 0, Some(space))?;
        lock(&self.spaces.entries).insert(space, (heap, team));
        Ok(Some((space, team)))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_space_create(
    site: &Site,
    config: &Config,
    space: &mut Space,
    team: &mut Team,
) -> c_int {
    site.run(|runtime| {
        let made = runtime.agree_on_location(config).and_then(|location| {
            let made = runtime.create(location, config.size);
            // All return the same status, those that cannot have the space too.
            runtime.pe.teams.world.channel.enter().agree(Call::Alloc, made)
        });
        (*space, *team) = made.as_ref().ok().copied().flatten().unwrap_or((INVALID, team::INVALID));
        match made {
            Ok(_) => Ok(0),
            Err(error) if site.passes_on(&error) => Err(error),
            Err(error) => {
                if runtime.pe.me == 0 {
                    exit::warn(site, runtime, &error);
                }
                Ok(1)
            }
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_space_destroy(site: &Site, space: Space) -> c_int {
    site.run(|runtime| {
        if space == INVALID {
            return Ok(0);
        }
        let Some(all) = (space > DEVICE)
            .then(|| runtime.is_on_device(space))
            .transpose()?
            .and_then(|on_device| runtime.team_having(on_device))
        else {
            return Err(invalid("a default space cannot be destroyed"));
        };
        runtime.pe.quiet()?;
        let in_use =
            all.channel.enter().all_gather(Call::Destroy, &[runtime.teams.any_in(space).into()])?;
        if in_use.iter().any(|in_use| in_use[0] == 1) {
            return Ok(1);
        }
        // Its block is free again at the next allocation of them all.
        lock(&runtime.spaces.entries).remove(&space);
        Ok(0)
    })
}

/// Answers a query about a space, or returns 1 for `SHMEM_SPACE_INVALID`.
fn query<T: Default>(
    site: &Site,
    space: Space,
    answer: &mut T,
    ask: impl FnOnce(&Runtime) -> Result<T>,
) -> c_int {
    if space != INVALID {
        *answer = site.run(ask);
    }
    (space == INVALID).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_space_get_team(site: &Site, space: Space, team: &mut Team) -> c_int {
    *team = team::INVALID;
    query(site, space, team, |runtime| {
        let handle = match space {
            DEFAULT => team::WORLD,
            DEVICE => team::GPU,
            _ => runtime.further(space)?.1,
        };
        Ok(if matches!(runtime.try_team(handle), Ok(Some(_))) { handle } else { team::INVALID })
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_space_get_device_type(site: &Site, space: Space, kind: &mut c_int) -> c_int {
    query(site, space, kind, |runtime| Ok(if runtime.is_on_device(space)? { GPU } else { CPU }))
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_space_get_caps(site: &Site, space: Space, caps: &mut u64) -> c_int {
    query(site, space, caps, |runtime| {
        Ok(runtime.pe.capabilities(runtime.is_on_device(space)?).bits())
    })
}
