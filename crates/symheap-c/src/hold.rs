//! The blocks of Python's arrays, which each PE lets go of in its own time.

use std::sync::{Arc, Mutex};

use crate::abi::{Held, Shape, Site, Space, Team};
use crate::runtime::Runtime;
use crate::{lock, space, team};
use symheap_core::Result;
use symheap_core::heap::{Heap, Request};
use symheap_core::ops::memory::Fill;
use symheap_core::pe::Pe;
use symheap_core::team::TeamState;
use symheap_device::abi::Call;

/// The blocks that the program has dropped. Its streams may still be using them.
pub type Dropped = Mutex<Vec<(Arc<Heap>, usize)>>;

/// Fields are dropped in this order.
struct AllocationRef {
    heap: Arc<Heap>,
    at: usize,
    dropped: Arc<Dropped>,
    /// A real GPU's heap keeps its memory without the PE, whose streams the next job needs.
    _pe: Option<Arc<Pe>>,
}

impl Runtime {
    /// The team that a call names, or for `SHMEM_TEAM_INVALID` that of `space`.
    pub fn holding_team(&self, team: Team, space: Space) -> Result<&Arc<TeamState>> {
        match team {
            team::INVALID => self.space_team(space)?.map_or_else(|| self.pe.device_team(), Ok),
            team => self.team(team),
        }
    }

    fn retire_dropped(&self) -> Result<()> {
        let done = std::mem::take(&mut *lock(&self.dropped));
        if !done.is_empty() {
            self.pe.wait_for_gpu()?;
            done.into_iter().for_each(|(heap, at)| heap.retire(at));
        }
        Ok(())
    }

    /// # Safety
    /// What `fill` copies is readable.
    unsafe fn hold(
        &self,
        team: &TeamState,
        space: Space,
        &Shape { count, size, align }: &Shape,
        fill: Fill,
    ) -> Result<Held> {
        let Self { pe, dropped, .. } = self;
        self.retire_dropped()?;
        let heap = self.heap(team, space)?.into_owned();
        // SAFETY: the caller's contract.
        let at = unsafe { self.new_block(team, &heap, Request { count, size, align }, fill) }?;
        let on_device = heap.on_device;
        let is_on_gpu = on_device && self.gpu_ordinal().is_some();
        let _pe = (!is_on_gpu).then(|| Arc::clone(pe));
        let hold = AllocationRef { heap, at, dropped: Arc::clone(dropped), _pe };
        Ok(Held { at, hold: Box::into_raw(Box::new(hold)) as usize, on_device })
    }
}

/// Collective. Allocates a block that is freed once all members have released it. With
/// `SHMEM_SPACE_INVALID` it is in the team's own space.
pub extern "C" fn hold(site: &Site, team: Team, space: Space, shape: &Shape, zeroed: bool) -> Held {
    let fill = if zeroed { Fill::Zeros } else { Fill::Nothing };
    site.run(|runtime| {
        let state = runtime.holding_team(team, space)?;
        let space = if space == space::INVALID { runtime.space_of(team, state) } else { space };
        // SAFETY: nothing is copied.
        unsafe { runtime.hold(state, space, shape, fill) }
    })
}

/// The same in the space of the block at `from`, with its first `bytes` and then zeros.
pub unsafe extern "C" fn hold_copy(
    site: &Site,
    team: Team,
    from: usize,
    bytes: usize,
    shape: &Shape,
) -> Held {
    site.run(|runtime| {
        let (heap, space) = runtime.holder(from)?;
        let team = runtime.holding_team(team, space)?;
        runtime.pe.wait_for_gpu()?;
        runtime.pe.meet_at(team, Call::Realloc, &heap, from, 0)?;
        // SAFETY: the caller's array has those bytes.
        unsafe { runtime.hold(team, space, shape, Fill::Copy { from, bytes, zeros: true }) }
    })
}

/// Collective over all PEs. Gives back the memory that no array uses, and returns its size.
pub extern "C" fn trim(site: &Site) -> usize {
    site.run(|runtime| runtime.retire_dropped().and_then(|()| runtime.pe.trim()))
}

pub unsafe extern "C" fn release(hold: usize) {
    // SAFETY: `Runtime::hold` made it, and it comes back once.
    let hold = unsafe { Box::from_raw(hold as *mut AllocationRef) };
    lock(&hold.dropped).push((Arc::clone(&hold.heap), hold.at));
}
