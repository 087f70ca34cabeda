//! A PE's team blocks: blocks that only some of the PEs with their memory space have.
//!
//! On any other PE the same offset may belong to another team's block, so an access there must be
//! refused.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError, RwLock};

use symheap_device::abi::TEAM_BLOCK_BITS;

use crate::base::members::PeSet;
use crate::{Result, bail, lock};

/// A PE's team blocks, with the members of each.
#[derive(Default)]
pub struct TeamBlocks {
    /// The end and the members of each block, by its address.
    blocks: RwLock<BTreeMap<usize, (usize, PeSet)>>,
    /// Most jobs have no team block, and then take no lock.
    has_any: AtomicBool,
    is_stale: AtomicBool,
    /// The version of the kernels' copy of the table.
    version: Mutex<u64>,
}

impl TeamBlocks {
    /// Whether the PE has any team block.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Acquire)
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<usize, (usize, PeSet)>)) {
        let mut blocks = self.blocks.write().unwrap_or_else(PoisonError::into_inner);
        let before = blocks.len();
        change(&mut blocks);
        self.has_any.store(!blocks.is_empty(), Release);
        self.is_stale.fetch_or(blocks.len() != before, Release);
    }

    pub(crate) fn add(&self, block: &Range<usize>, members: &PeSet) {
        self.change(|blocks| _ = blocks.insert(block.start, (block.end, members.clone())));
    }

    /// Removes the blocks that start in `range`, which may be a whole memory space.
    #[inline]
    pub(super) fn remove(&self, range: &Range<usize>) {
        if self.has_any() {
            self.change(|blocks| blocks.extract_if(range.clone(), |_, _| true).for_each(drop));
        }
    }

    /// Fails if one of `pes` is outside the team that allocated the symmetric address `at`.
    #[inline]
    pub fn check(&self, at: usize, pes: &[usize]) -> Result<()> {
        if self.has_any() { self.check_members(at, pes) } else { Ok(()) }
    }

    #[inline(never)]
    fn check_members(&self, at: usize, pes: &[usize]) -> Result<()> {
        let blocks = self.blocks.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, (end, members))) = blocks.range(..=at).next_back()
            && let Some(pe) = pes.iter().find(|&&pe| at < *end && !members.contains(pe))
        {
            bail!(Invalid, "PE {pe} is not in the team that allocated {at:#x}");
        }
        Ok(())
    }

    /// Passes the kernels' copy of the table, for a job of `pes` PEs, to `write` if it has changed.
    pub(crate) fn publish(
        &self,
        pes: usize,
        write: impl FnOnce(&[u64]) -> Result<()>,
    ) -> Result<()> {
        let mut version = lock(&self.version);
        if !self.is_stale.swap(false, Acquire) {
            return Ok(());
        }
        *version += 1;
        let mut table = table(&self.blocks.read().unwrap_or_else(PoisonError::into_inner), pes);
        table[0] |= *version << 32;
        write(&table)
    }
}

/// The words at [`TEAM_BLOCKS`](symheap_device::abi::TEAM_BLOCKS), with as many blocks as fit.
fn table(blocks: &BTreeMap<usize, (usize, PeSet)>, pes: usize) -> Vec<u64> {
    let (mut rows, mut teams) = (Vec::<(usize, Option<usize>)>::new(), BTreeMap::new());
    let words = pes.div_ceil(64);
    for (&start, (end, members)) in blocks {
        if 3 + rows.len() + (teams.len() + 1) * words > 1 << TEAM_BLOCK_BITS {
            break;
        }
        let next = teams.len();
        let team = Some(*teams.entry(members).or_insert(next));
        // Adjacent blocks of one team share a row.
        rows.pop_if(|(end, _)| *end == start);
        if rows.last().is_none_or(|(_, last)| *last != team) {
            rows.push((start, team));
        }
        rows.push((*end, None));
    }
    let bitmap = |team: usize| 1 + rows.len() + team * words;
    let row = |&(at, team): &(usize, Option<usize>)| at << TEAM_BLOCK_BITS | team.map_or(0, bitmap);
    let mut table: Vec<_> =
        [rows.len()].into_iter().chain(rows.iter().map(row)).map(|word| word as u64).collect();
    table.resize(bitmap(teams.len()), 0);
    for (members, &team) in &teams {
        members.iter().for_each(|pe| table[bitmap(team) + pe / 64] |= 1 << (pe % 64));
    }
    table
}
