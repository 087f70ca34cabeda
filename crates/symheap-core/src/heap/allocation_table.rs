//! The table for `SYMHEAP_CHECK=1`: a PE's live blocks at their requested sizes, and recently freed
//! ones.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;

use symheap_device::abi::ALLOCATION_TABLE_ROWS;

use crate::{Result, bail, lock};

/// How many freed blocks are remembered for error messages.
const REMEMBERED: usize = 4096;
/// A row that contains no address, and does not end the table.
const VACANT: [usize; 2] = [1, 1];

/// A PE's live and recently freed blocks, against which addresses are checked.
#[derive(Default)]
pub struct AllocationTable(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// The row of each block, by its start.
    live: BTreeMap<usize, usize>,
    /// The start and end of each block. A block never changes its row, since kernels may be reading
    /// the table.
    rows: Vec<[usize; 2]>,
    vacant: Vec<usize>,
    freed: VecDeque<Range<usize>>,
    is_published: bool,
}

impl Entries {
    fn below(&self, at: usize) -> Option<Range<usize>> {
        let [start, end] = self.rows[*self.live.range(..=at).next_back()?.1];
        Some(start..end)
    }
}

impl AllocationTable {
    pub(crate) fn add(&self, block: Range<usize>) {
        let Entries { live, rows, vacant, is_published, .. } = &mut *lock(&self.0);
        let row = vacant.pop().unwrap_or_else(|| {
            rows.push(VACANT);
            rows.len() - 1
        });
        (rows[row], *is_published) = ([block.start, block.end], false);
        live.insert(block.start, row);
    }

    /// Removes the blocks that start in `range`. If `are_freed`, later errors say that they were
    /// freed.
    pub(crate) fn remove(&self, range: Range<usize>, are_freed: bool) {
        let Entries { live, rows, vacant, freed, is_published } = &mut *lock(&self.0);
        for (_, row) in live.extract_if(range, |_, _| true) {
            let [start, end] = std::mem::replace(&mut rows[row], VACANT);
            vacant.push(row);
            *is_published = false;
            if are_freed {
                freed.truncate(REMEMBERED - 1);
                freed.push_front(start..end);
            }
        }
    }

    /// The end of the block that holds `at`.
    pub fn end_of(&self, at: usize) -> Option<usize> {
        lock(&self.0).below(at).map(|block| block.end).filter(|&end| at < end)
    }

    /// Fails unless the `bytes` at the symmetric address `at` are in one live block.
    pub fn check(&self, at: usize, bytes: usize) -> Result<()> {
        let entries = lock(&self.0);
        let range = || format!("{bytes} bytes at {at:#x}");
        let name =
            |block: &Range<usize>| format!("block of {} bytes at {:#x}", block.len(), block.start);
        let below = entries.below(at);
        if bytes == 0
            || below.as_ref().is_some_and(|block| at < block.end && bytes <= block.end - at)
        {
            return Ok(());
        }
        match (below, entries.freed.iter().find(|block| block.contains(&at))) {
            (Some(block), freed) if at < block.end || freed.is_none() && at - block.end < 4096 => {
                let past = at.saturating_add(bytes) - block.end;
                bail!(Invalid, "{} end {past} bytes past the end of the {}", range(), name(&block))
            }
            (_, Some(block)) => {
                bail!(Invalid, "{} are in a {} that was freed", range(), name(block))
            }
            _ => bail!(Invalid, "{} are in no block that is allocated", range()),
        }
    }

    /// Passes the kernels' copy of the table to `write`, if it has changed.
    pub(crate) fn publish(&self, write: impl FnOnce(&[[usize; 2]]) -> Result<()>) -> Result<()> {
        let mut entries = lock(&self.0);
        if std::mem::replace(&mut entries.is_published, true) {
            return Ok(());
        }
        const ROOM: usize = ALLOCATION_TABLE_ROWS - 2;
        let mut table = entries.rows[..entries.rows.len().min(ROOM)].to_vec();
        if entries.rows.len() > ROOM {
            // If some blocks do not fit, a last row that covers all addresses turns the kernels'
            // check off.
            let has_more = entries.rows[ROOM..].iter().any(|&row| row != VACANT);
            table.push(if has_more { [1, usize::MAX] } else { VACANT });
        }
        write(&table)
    }
}
