//! The program's own memory, made known to the GPU or made symmetric.

use std::collections::BTreeMap;
use std::ops::Range;

use symheap_device::abi::Call;

use super::Pinned;
use crate::Result;
use crate::error::{Bytes, bail, ensure};
use crate::heap::GRANULE;
use crate::lock;
use crate::pe::Pe;

/// By their start: registered ranges' ends, and what keeps them within reach.
pub type Registry = BTreeMap<usize, (usize, Option<Pinned>)>;

impl Pe {
    /// Lets kernels use `range` as the local side of transfers. Host memory is pinned for that.
    pub fn register(&self, range: Range<usize>) -> Result<()> {
        let gpu = self.gpu()?;
        ensure!(range.start != 0 && !range.is_empty(), Invalid, "the buffer is NULL or empty");
        let mut registry = lock(&gpu.registry);
        if let Some((start, _)) =
            registry.range(..range.end).next_back().filter(|(_, (end, _))| *end > range.start)
        {
            bail!(Invalid, "{range:#x?} overlaps the buffer that was registered at {start:#x}");
        }
        let pin = (!gpu.backend.knows(range.start)).then(|| gpu.backend.pin(range.clone()));
        registry.insert(range.start, (range.end, pin.transpose()?));
        Ok(())
    }

    /// Undoes that for the range at `at`, or for all.
    pub fn unregister(&self, at: Option<usize>) -> Result<()> {
        let mut registry = self.gpu_if_open().map(|gpu| lock(&gpu.registry));
        let Some(at) = at else {
            registry.iter_mut().for_each(|registry| registry.clear());
            return Ok(());
        };
        let found = registry.and_then(|mut registry| registry.remove(&at));
        ensure!(found.is_some(), Invalid, "no buffer was registered at {at:#x}");
        Ok(())
    }

    /// Collective over the PEs that have a GPU. Maps each one's allocation of `bytes` at `from`
    /// into the device heap, at `wanted` if that is free, and returns the address.
    pub fn borrow(&self, from: usize, bytes: usize, wanted: usize) -> Result<usize> {
        let team = self.device_team()?;
        let heap = &self.link(team, Call::Borrow)?.heap;
        let mut exchange = team.channel.enter();
        let ready = self.complete_all().and_then(|()| {
            ensure!(
                bytes > 0 && bytes.is_multiple_of(GRANULE),
                Invalid,
                "a registered buffer's size is a multiple of {}, and {bytes} is not",
                Bytes(GRANULE as u128)
            );
            Ok(())
        });
        exchange.agree(Call::Borrow, ready)?;
        let at = heap.borrow(&mut exchange, from, bytes, wanted)?;
        self.publish_ledger().map(|()| at)
    }

    /// Collective likewise. Unmaps the `bytes` at `at` that [`borrow`](Self::borrow) gave.
    pub fn give_back(&self, at: usize, bytes: usize) -> Result<()> {
        let team = self.device_team()?;
        let heap = &self.link(team, Call::Return)?.heap;
        let is_borrowed =
            |block: crate::heap::Block| block.is_borrowed && block.addresses == (at..at + bytes);
        let found = heap.block_at(at).is_some_and(is_borrowed).then_some(()).ok_or_else(|| {
            let message = format!("no buffer of {bytes} bytes was made symmetric at {at:#x}");
            crate::Error::new(crate::ErrorKind::Invalid, message)
        });
        team.channel.enter().agree(Call::Return, found)?;
        self.free(team, heap, at)
    }
}
