//! Filling in the page at a fixed GPU address, from which CUDA C++ and Python kernels read their PE
//! and its teams.

use std::ops::Range;

use symheap_device::abi::{self, PageHeader, PageTeam};

use super::DeviceState;
use crate::gpu::Pinned;
use crate::pe::Pe;
use crate::team::TeamState;
use crate::{Result, device};

/// The page's mapping. A process has only one such page, so it serves a PE that is alone in its
/// process. The emulator has none.
pub type Page = Option<Pinned>;

impl Pe {
    /// Maps the page if necessary, and writes this PE's identity to it.
    pub fn publish(&self) -> Result<()> {
        let gpu = self.gpu()?;
        let mut page = crate::lock(&gpu.page);
        if page.is_none() && !gpu.backend.info().is_emulated() {
            *page = Some(gpu.backend.map_page(abi::PAGE)?);
            let queue = gpu.streams.transfers(&*gpu.backend)?;
            // SAFETY: the page has just been mapped.
            unsafe { queue.zero(abi::PAGE, abi::PAGE_BYTES) }?;
        }
        drop(page);
        let Range { start: alias, end } = self.globals.alias;
        let header = PageHeader {
            handle: gpu.handle_for(0, false).0,
            host_segment: self.own_segment(),
            variables: self.globals.start,
            variable_bytes: end - alias,
            alias,
        };
        self.write_page(gpu, 0, &header)
    }

    /// Writes to the page which team the C `handle` stands for. It does nothing if the page is not
    /// mapped.
    pub fn publish_team(&self, handle: i32, team: Option<&TeamState>) -> Result<()> {
        let Some(gpu) = self.gpu_if_open() else { return Ok(()) };
        let team =
            team.map_or(Ok(device::Team::INVALID), |team| self.team_on_device(team, false))?;
        self.write_page(gpu, abi::page_team(handle), &PageTeam { team, handle, unused: 0 })
    }

    pub(super) fn write_page<T>(&self, gpu: &DeviceState, offset: usize, value: &T) -> Result<()> {
        if crate::lock(&gpu.page).is_none() {
            return Ok(());
        }
        let queue = gpu.streams.transfers(&*gpu.backend)?;
        // SAFETY: the page is mapped, `value` has no padding, and the copy is waited for.
        unsafe {
            queue.copy(abi::PAGE + offset, std::ptr::from_ref(value) as usize, size_of::<T>())
        }?;
        queue.finish()
    }
}
