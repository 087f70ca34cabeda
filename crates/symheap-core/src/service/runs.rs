//! Placing pieces of GPU memory in a bounce buffer, so that neighbours move in one copy.

use std::ops::Range;

use crate::pe::Pe;

/// Pieces of GPU memory, merged into runs that each have a place in a bounce buffer.
pub struct Runs {
    /// The addresses of each run, and its place.
    runs: Vec<(Range<usize>, usize)>,
    /// The place of each piece, in the order in which they were given.
    pub places: Vec<usize>,
    /// The end of the last run's place.
    pub end: usize,
}

impl Runs {
    /// Places `pieces`, which are addresses with their sizes, from `start` on. They take at most 15
    /// bytes more each, since each keeps its alignment.
    pub fn new(pe: &Pe, pieces: &[(usize, usize)], start: usize) -> Self {
        // The driver refuses a copy that spans two of its allocations.
        let heap = pe.gpu_if_open().filter(|_| pieces.len() > 1).map(|gpu| gpu.heap.addresses());
        Self::merging(heap.unwrap_or_default(), pieces, start)
    }

    /// Merges the pieces within `heap` that touch or overlap.
    fn merging(heap: Range<usize>, pieces: &[(usize, usize)], start: usize) -> Self {
        let mut order = Vec::from_iter(0..pieces.len());
        order.sort_unstable_by_key(|&i| pieces[i].0);
        let mut all = Self { runs: Vec::new(), places: vec![0; pieces.len()], end: start };
        for i in order {
            let (at, bytes) = pieces[i];
            let goes_on = |(run, _): &(Range<usize>, _)| at <= run.end && heap.contains(&run.start);
            if !all.runs.last().is_some_and(goes_on) {
                all.runs.push((at..at, all.end + at.wrapping_sub(all.end) % 16));
            }
            let (run, place) = all.runs.last_mut().expect("there is one now");
            run.end = run.end.max(at + bytes);
            (all.places[i], all.end) = (*place + (at - run.start), *place + run.len());
        }
        all
    }

    /// The address, the place and the size of each run.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.runs.iter().map(|(run, place)| (run.start, *place, run.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_the_heap_that_touch_share_a_run_and_keep_their_alignment() {
        let pieces = [(1016, 8), (1000, 16), (1004, 4), (1025, 3), (5000, 8), (5008, 8)];
        let runs = Runs::merging(1000..2000, &pieces, 64);
        let expected = [(1000, 72, 24), (1025, 97, 3), (5000, 104, 8), (5008, 112, 8)];
        assert_eq!(Vec::from_iter(runs.each()), expected);
        assert_eq!((runs.places, runs.end), (vec![88, 72, 76, 97, 104, 112], 120));
    }
}
