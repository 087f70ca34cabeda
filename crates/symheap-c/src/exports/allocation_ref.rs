//! References to the blocks of Python's arrays. Each PE releases its references independently.

use std::sync::Arc;

use symheap_abi::{Allocation, BlockRequest, SPACE_INVALID, Space, Team};
use symheap_core::heap::{Heap, Request};
use symheap_core::ops::memory::Fill;
use symheap_core::pe::Pe;
use symheap_core::team::TeamState;
use symheap_core::{Result, lock};
use symheap_device::abi::Call;

use crate::site::Site;
use crate::state::runtime::{Dropped, Runtime};

/// Keeps a block allocated. The fields are dropped in this order.
struct AllocationRef {
    heap: Arc<Heap>,
    at: usize,
    dropped: Arc<Dropped>,
    /// Keeps the PE alive for host memory. A real GPU's heap outlives its PE, whose streams the
    /// next job needs.
    _pe: Option<Arc<Pe>>,
}

impl Runtime {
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
    unsafe fn allocate_ref(
        &self,
        team: &TeamState,
        space: Space,
        &BlockRequest { count, size, align }: &BlockRequest,
        fill: Fill,
    ) -> Result<Allocation> {
        let Self { pe, dropped, .. } = self;
        self.retire_dropped()?;
        let heap = self.heap(team, space)?.into_owned();
        // SAFETY: what `fill` copies is readable, as this function requires.
        let at = unsafe { self.new_block(team, &heap, Request { count, size, align }, fill) }?;
        let on_device = heap.on_device;
        let is_on_gpu = on_device && self.gpu_ordinal().is_some();
        let _pe = (!is_on_gpu).then(|| Arc::clone(pe));
        let reference = AllocationRef { heap, at, dropped: Arc::clone(dropped), _pe };
        Ok(Allocation { at, reference: Box::into_raw(Box::new(reference)) as usize, on_device })
    }
}

/// Collective. Allocates a block that is freed once all members have released it. With
/// `SHMEM_SPACE_INVALID` it is in the team's own space.
pub extern "C" fn allocate_ref(
    site: &Site,
    team: Team,
    space: Space,
    shape: &BlockRequest,
    zeroed: bool,
) -> Allocation {
    let fill = if zeroed { Fill::Zeros } else { Fill::Nothing };
    site.run(|runtime| {
        let state = runtime.allocating_team(team, space)?;
        let space = if space == SPACE_INVALID { runtime.space_of(team, state) } else { space };
        // SAFETY: this `fill` reads no memory.
        unsafe { runtime.allocate_ref(state, space, shape, fill) }
    })
}

/// Collective. Allocates a block in the space of the block at `from`, and fills it with the first
/// `bytes` of that block and then zeros.
///
/// # Safety
/// The block at `from` has at least `bytes`.
pub unsafe extern "C" fn allocate_copy(
    site: &Site,
    team: Team,
    from: usize,
    bytes: usize,
    shape: &BlockRequest,
) -> Allocation {
    site.run(|runtime| {
        let (heap, space) = runtime.heap_at(from)?;
        let team = runtime.allocating_team(team, space)?;
        runtime.pe.wait_for_gpu()?;
        runtime.pe.barrier_on_block(team, Call::Realloc, &heap, from, 0)?;
        // SAFETY: `from` is readable for `bytes`, as this function requires.
        unsafe { runtime.allocate_ref(team, space, shape, Fill::Copy { from, bytes, zeros: true }) }
    })
}

/// Collective over all PEs. Releases the memory that no array uses, and returns its size.
pub extern "C" fn trim(site: &Site) -> usize {
    site.run(|runtime| runtime.retire_dropped().and_then(|()| runtime.pe.trim()))
}

/// Releases a reference to a block.
///
/// # Safety
/// `reference` came from this module, and has not been released before.
pub unsafe extern "C" fn release(reference: usize) {
    // SAFETY: the reference is a leaked box, and is released only once.
    let reference = unsafe { Box::from_raw(reference as *mut AllocationRef) };
    lock(&reference.dropped).push((Arc::clone(&reference.heap), reference.at));
}
