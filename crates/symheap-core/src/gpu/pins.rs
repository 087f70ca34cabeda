//! The ranges of the host window that this process's kernels reach.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use super::{Backend, Pinned};
use crate::{Result, lock};

/// The pinned ranges, by start. Pinning is slow, so a range stays pinned after its blocks are
/// freed, until another overlaps it. A block shares either all or none of its granules with its
/// neighbours, so a replaced range holds no live block.
#[derive(Default)]
pub struct Pins(Mutex<BTreeMap<usize, (usize, Pinned)>>);

impl Pins {
    pub fn cover(&self, backend: &dyn Backend, range: Range<usize>) -> Result<()> {
        let mut pins = lock(&self.0);
        if pins.get(&range.start).is_none_or(|(end, _)| *end != range.end) {
            remove(&mut pins, &range);
            pins.insert(range.start, (range.end, backend.pin(range)?));
        }
        Ok(())
    }

    pub fn uncover(&self, range: Range<usize>) {
        remove(&mut lock(&self.0), &range);
    }
}

fn remove(pins: &mut BTreeMap<usize, (usize, Pinned)>, range: &Range<usize>) {
    while let Some((&start, &(end, _))) = pins.range(..range.end).next_back()
        && end > range.start
    {
        pins.remove(&start);
    }
}
