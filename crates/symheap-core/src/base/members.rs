//! Ordered sets of PEs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// An ordered list of distinct PEs, indexed by rank. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Members {
    pes: Arc<[usize]>,
    set: PeSet,
}

/// An unordered set of PEs, as a bitmap.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeSet {
    /// PEs 0 to 63. Most sets have no others, and so need no allocation or reference count.
    low: u64,
    /// The remaining PEs. The last word is never 0, so equal sets have equal words.
    high: Option<Arc<[u64]>>,
}

impl PeSet {
    fn words(&self) -> impl Iterator<Item = u64> + Clone {
        [self.low].into_iter().chain(self.high().iter().copied())
    }

    #[inline]
    fn high(&self) -> &[u64] {
        self.high.as_deref().unwrap_or_default()
    }

    #[inline]
    fn word(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(self.low, |index| *self.high().get(index).unwrap_or(&0))
    }

    /// Whether `pe` is in the set.
    #[inline]
    pub fn contains(&self, pe: usize) -> bool {
        self.word(pe / 64) >> (pe % 64) & 1 != 0
    }

    /// Whether every PE of `other` is in this set.
    pub fn covers(&self, other: &Self) -> bool {
        other.words().enumerate().all(|(i, theirs)| theirs & !self.word(i) == 0)
    }

    /// The PEs in increasing order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        (0..64 * (1 + self.high().len())).filter(|&pe| self.contains(pe))
    }

    /// The lowest PE, or 0 if the set is empty.
    pub fn first(&self) -> usize {
        self.iter().next().unwrap_or(0)
    }

    /// The number of PEs.
    pub fn count(&self) -> usize {
        self.words().map(|word| word.count_ones() as usize).sum()
    }
}

impl FromIterator<usize> for PeSet {
    fn from_iter<I: IntoIterator<Item = usize>>(pes: I) -> Self {
        let mut words = vec![0];
        for pe in pes {
            words.resize(words.len().max(pe / 64 + 1), 0);
            words[pe / 64] |= 1 << (pe % 64);
        }
        Self { low: words[0], high: (words.len() > 1).then(|| words[1..].into()) }
    }
}

impl FromIterator<usize> for Members {
    fn from_iter<I: IntoIterator<Item = usize>>(pes: I) -> Self {
        let pes: Arc<[usize]> = pes.into_iter().collect();
        Self { set: pes.iter().copied().collect(), pes }
    }
}

impl Members {
    /// The PEs, by rank.
    #[inline]
    pub fn pes(&self) -> &[usize] {
        &self.pes
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.pes.len()
    }

    /// The same PEs as a set.
    #[inline]
    pub fn set(&self) -> &PeSet {
        &self.set
    }

    /// The rank of `pe`, if it is a member.
    pub fn rank_of(&self, pe: usize) -> Option<usize> {
        self.pes.iter().position(|&member| member == pe)
    }

    /// The rank in `other` of member `rank`.
    pub fn translate(&self, rank: usize, other: &Self) -> Option<usize> {
        other.rank_of(*self.pes.get(rank)?)
    }

    /// The first PE and the stride, if the PEs are evenly spaced.
    pub fn spacing(&self) -> Option<(usize, isize)> {
        let mut gaps = self.pes.windows(2).map(|pair| pair[1] as isize - pair[0] as isize);
        let stride = gaps.next().unwrap_or(1);
        gaps.all(|gap| gap == stride).then_some((self.pes[0], stride))
    }

    /// The members of ranks `start`, `start + stride` and so on.
    pub fn strided(&self, start: isize, stride: isize, size: isize) -> Result<Self> {
        let ranks = 0..self.size() as i128;
        let rank = |i: isize| start as i128 + i as i128 * stride as i128;
        ensure!(
            size > 0
                && (stride != 0 || size == 1)
                && ranks.contains(&rank(0))
                && ranks.contains(&rank(size - 1)),
            Invalid,
            "start {start}, stride {stride} and size {size} do not name distinct PEs of a team of {}",
            self.size()
        );
        Ok((0..size).map(|i| self.pes[rank(i) as usize]).collect())
    }

    /// With the members laid out in rows of `width`: the row and the column of member `rank`.
    pub fn lines(&self, rank: usize, width: isize) -> Result<[Self; 2]> {
        ensure!(width > 0, Invalid, "the rows of a 2-D split cannot have width {width}");
        let (width, pes) = (width as usize, self.pes.iter().copied());
        let row = pes.clone().skip(rank / width * width).take(width).collect();
        Ok([row, pes.skip(rank % width).step_by(width).collect()])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_members() -> impl Strategy<Value = Vec<usize>> {
        proptest::sample::subsequence((0..300).collect::<Vec<_>>(), 1..20).prop_shuffle()
    }

    fn edgy() -> impl Strategy<Value = isize> {
        prop_oneof![20 => -4..12isize, 1 => Just(isize::MAX), 1 => Just(isize::MIN)]
    }

    proptest! {
        #[test]
        fn strided_matches_a_walk(pes in any_members(), start in edgy(), stride in edgy(), size in edgy()) {
            let (mut walked, mut rank) = (Vec::new(), start as i128);
            while (walked.len() as isize) < size {
                match usize::try_from(rank).ok().and_then(|rank| pes.get(rank)) {
                    Some(pe) if !walked.contains(pe) => walked.push(*pe),
                    _ => break,
                }
                rank += stride as i128;
            }
            let parent: Members = pes.iter().copied().collect();
            let team = parent.strided(start, stride, size).ok();
            let expected = (size > 0 && walked.len() as isize == size).then_some(&walked[..]);
            prop_assert_eq!(team.as_ref().map(Members::pes), expected);
            if let Some(team) = team {
                prop_assert!(parent.set().covers(team.set()) && team.set().count() == walked.len());
                for (rank, pe) in pes.iter().enumerate() {
                    prop_assert_eq!(parent.translate(rank, &team), walked.iter().position(|p| p == pe));
                }
                let at = |(first, gap), rank| first as isize + gap * rank as isize;
                let spaced = |line| (0..walked.len()).all(|rank| at(line, rank) == walked[rank] as isize);
                let line = (walked[0], walked.get(1).map_or(1, |&pe| pe as isize - walked[0] as isize));
                prop_assert_eq!(team.spacing(), spaced(line).then_some(line));
            }
        }

        #[test]
        fn lines_match_coordinates(pes in any_members(), width in 1..25usize) {
            let parent: Members = pes.iter().copied().collect();
            for rank in 0..pes.len() {
                let those = |same: &dyn Fn(usize) -> bool| -> Members {
                    (0..pes.len()).filter(|&other| same(other)).map(|other| pes[other]).collect()
                };
                let row = those(&|other| other / width == rank / width);
                let column = those(&|other| other % width == rank % width);
                prop_assert_eq!(parent.lines(rank, width as isize).unwrap(), [row, column]);
            }
        }
    }
}
