//! Registering the program's own memory with the GPU.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::gpu::Pinned;
use crate::pe::Pe;
use crate::{Result, bail, ensure, lock};

/// The end of each registered range and what keeps it pinned, by its start.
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

    /// Undoes [`register`](Self::register) for the range that starts at `at`, or with `None` for
    /// all ranges.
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
}
