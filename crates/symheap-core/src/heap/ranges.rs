//! The free ranges of one PE's heap.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{ALIGN, GRANULE};

/// A search looks at this many ranges before it takes a short cut, so that holes do not slow it.
const FEW: usize = 16;

#[derive(Default)]
pub struct Ranges {
    /// The end of each free range, by its start. No two ranges touch.
    by_start: BTreeMap<usize, usize>,
    /// The length and start of each free range.
    by_length: BTreeSet<(usize, usize)>,
    /// Whether a block must lie within one granule or share none of its granules. CUDA refuses a
    /// copy that spans two registrations of host memory, and memory is registered by granules.
    by_granules: bool,
    /// The most recently freed block, which is in neither map. Programs often ask for the same size
    /// again.
    spare: Option<Range<usize>>,
}

impl Ranges {
    pub fn new(all: Range<usize>, by_granules: bool) -> Self {
        let mut ranges = Self { by_granules, ..Self::default() };
        ranges.insert(all);
        ranges
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: &Range<usize>) {
        self.by_start.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
    }

    /// Takes a block from one of the smallest ranges that hold it, or the first block at or after `from`.
    /// `bytes` and `align` are far below `usize::MAX`.
    pub fn take(
        &mut self,
        bytes: usize,
        align: usize,
        from: Option<usize>,
    ) -> Option<Range<usize>> {
        let unit = if self.by_granules && bytes > GRANULE { GRANULE } else { ALIGN };
        let (bytes, align) = (bytes.max(1).next_multiple_of(unit), align.max(unit));
        match self.spare.take() {
            Some(spare)
                if from.is_none() && spare.len() == bytes && spare.start & (align - 1) == 0 =>
            {
                return Some(spare);
            }
            Some(spare) => self.merge(spare),
            None => {}
        }
        let fit = |free: Range<usize>| {
            let mut start = free.start.max(from.unwrap_or(0)).next_multiple_of(align);
            if self.by_granules && start % GRANULE + bytes > GRANULE {
                start = start.next_multiple_of(GRANULE);
            }
            (start + bytes <= free.end).then_some((free, start..start + bytes))
        };
        let at_least = |bytes| self.by_length.range((bytes, 0)..).map(|&(len, at)| at..at + len);
        let (free, block) = match from {
            None => {
                // A range this long holds the block at any alignment.
                let ample = at_least(2 * bytes + align).take(1);
                at_least(bytes).take(FEW).chain(ample).chain(at_least(bytes)).find_map(fit)
            }
            Some(_) if at_least(bytes).nth(FEW).is_none() => {
                at_least(bytes).filter_map(fit).min_by_key(|(_, block)| block.start)
            }
            Some(from) => {
                let first = self.by_start.range(..=from).next_back().map_or(from, |(&at, _)| at);
                self.by_start.range(first..).find_map(|(&start, &end)| fit(start..end))
            }
        }?;
        self.carve(free, &block);
        Some(block)
    }

    /// Takes `block` itself, and says whether it was free.
    pub fn take_exactly(&mut self, block: &Range<usize>) -> bool {
        self.spare.take().into_iter().for_each(|spare| self.merge(spare));
        let around =
            self.by_start.range(..=block.start).next_back().map(|(&start, &end)| start..end);
        let Some(free) = around.filter(|free| block.end <= free.end) else { return false };
        self.carve(free, block);
        true
    }

    fn carve(&mut self, free: Range<usize>, block: &Range<usize>) {
        self.remove(&free);
        self.insert(free.start..block.start);
        self.insert(block.end..free.end);
    }

    pub fn give_back(&mut self, block: Range<usize>) {
        // A large block is merged at once, so that the next one lands as low as possible and a trim
        // finds more.
        let older = if block.len() < GRANULE { self.spare.replace(block) } else { Some(block) };
        older.into_iter().for_each(|older| self.merge(older));
    }

    fn merge(&mut self, mut block: Range<usize>) {
        if let Some((&start, &end)) = self.by_start.range(..block.start).next_back()
            && end == block.start
        {
            self.remove(&(start..end));
            block.start = start;
        }
        if let Some(&end) = self.by_start.get(&block.end) {
            self.remove(&(block.end..end));
            block.end = end;
        }
        self.insert(block);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ALL: Range<usize> = 3 * ALIGN..12 * GRANULE;

    fn step() -> impl Strategy<Value = (bool, usize, u32, Option<usize>)> {
        let bytes = prop_oneof![0..2000usize, 0..GRANULE + 1000, 0..5 * GRANULE];
        (any::<bool>(), bytes, 0..23u32, proptest::option::of(0..ALL.end))
    }

    #[test]
    fn many_useless_holes_hide_no_place() {
        const PAGE: usize = 16 * ALIGN;
        let end = 4 * FEW * PAGE;
        let mut ranges = Ranges::new(0..end, false);
        for at in (0..end).step_by(PAGE) {
            assert_eq!(ranges.take(1, PAGE, None), Some(at..at + ALIGN));
        }
        assert_eq!(ranges.take(1, PAGE, None), None);
        assert_eq!(ranges.take(1, ALIGN, Some(PAGE)), Some(PAGE + ALIGN..PAGE + 2 * ALIGN));
    }

    proptest! {
        /// The model is the list of blocks in use, and a search of every position.
        #[test]
        fn matches_a_search(steps in proptest::collection::vec(step(), 1..60), by_granules: bool) {
            let (mut ranges, mut used) = (Ranges::new(ALL, by_granules), Vec::<Range<usize>>::new());
            for (frees, bytes, log_align, from) in steps {
                if frees && !used.is_empty() {
                    ranges.give_back(used.swap_remove(bytes % used.len()));
                    continue;
                }
                let whole = by_granules && bytes > GRANULE;
                let len = bytes.max(1).next_multiple_of(if whole { GRANULE } else { ALIGN });
                let allowed = |&at: &usize| {
                    let within = at / GRANULE == (at + len - 1) / GRANULE;
                    at % (1 << log_align) == 0
                        && at >= from.unwrap_or(0)
                        && at + len <= ALL.end
                        && (!by_granules || if whole { at % GRANULE == 0 } else { within })
                        && used.iter().all(|block| block.end <= at || at + len <= block.start)
                };
                let first = ALL.step_by(ALIGN).find(allowed);
                let block = ranges.take(bytes, 1 << log_align, from);
                prop_assert_eq!(block.is_some(), first.is_some());
                if let Some(block) = block {
                    prop_assert!(block.len() == len && block.start >= ALL.start && allowed(&block.start));
                    prop_assert!(from.is_none() || Some(block.start) == first);
                    used.push(block);
                }
            }
            used.into_iter().for_each(|block| ranges.give_back(block));
            ranges.spare.take().into_iter().for_each(|spare| ranges.merge(spare));
            prop_assert_eq!(Vec::from_iter(ranges.by_start), [(ALL.start, ALL.end)]);
            prop_assert_eq!(ranges.by_length.len(), 1);
        }
    }
}
