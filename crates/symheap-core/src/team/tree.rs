//! The combining tree through which the members of a large team complete a step.
//!
//! Reading every other member's message would move N x N cache lines. Instead, members count
//! themselves in groups. The last to arrive in a group compares the group's messages, and goes on to
//! the next level for all of them. The last at the top publishes the result in one word.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;
use symheap_device::abi::MAX_PES;

use super::channel::{BARE, Channel};

/// Up to this many members read each other's messages directly, which takes one cache-line transfer
/// and not several in a row.
const MOST_FLAT: usize = 32;
const RADIX: usize = 8;

/// A group's counter is in the mailbox of its member number `level`, so that no two share a cache
/// line. The result is in that of a rank that has no counter.
const RESULT_RANK: usize = RADIX - 1;
const _: () = assert!(MAX_PES <= RADIX.pow(RESULT_RANK as u32) && RESULT_RANK < MOST_FLAT);

/// The result word has the step's number from this bit on, above a [`Likeness`].
const STEP_SHIFT: u32 = 3;
/// Set in the result word while a member may be asleep on it.
const HAS_SLEEPERS: u32 = 4;

/// How much the members' messages of a step have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    /// They have the same call, words and length. Their payloads may differ.
    Same,
    /// They have the same call and words.
    OtherLengths,
    /// Nothing is known.
    Different,
}

impl Likeness {
    const ALL: [Self; 3] = [Self::Same, Self::OtherLengths, Self::Different];

    /// What an arrival adds to a counter, which has a byte for each likeness.
    fn count(self) -> u32 {
        1 << (8 * self as u32)
    }
}

impl Channel {
    /// Whether steps go through the tree. Those between nodes read local copies instead.
    #[inline]
    pub(crate) fn has_tree(&self) -> bool {
        self.members.size() > MOST_FLAT && self.inter_node.is_none()
    }

    fn result(&self) -> &AtomicU32 {
        &self.mailbox(RESULT_RANK).tree
    }

    /// Counts this member, which has posted its message for `step` with these `words`.
    pub(super) fn arrive(&self, step: u32, words: &[u64]) {
        let own = self.message_of(self.rank, step).header.load(Relaxed);
        let compare = |rank| {
            let theirs = self.message_of(rank, step);
            let same = theirs.words.iter().zip(words).all(|(word, &our)| word.load(Relaxed) == our);
            match theirs.header.load(Relaxed) ^ own {
                0 if same => Likeness::Same,
                ..BARE if same => Likeness::OtherLengths,
                _ => Likeness::Different,
            }
        };
        let (size, mut likeness) = (self.members.size(), Likeness::Same);
        for (level, span) in (0..).map(|level| RADIX.pow(level)).enumerate() {
            if span >= size {
                break;
            }
            // Each of the group's children is represented by its first member.
            let first = self.rank - self.rank % (span * RADIX);
            let children = (first..size.min(first + span * RADIX)).step_by(span);
            if children.len() == 1 {
                continue;
            }
            let (counter, count) = (&self.mailbox(first + level).tree, likeness.count());
            let counts = (counter.fetch_add(count, AcqRel) + count).to_le_bytes();
            if usize::from(counts.iter().sum::<u8>()) < children.len() {
                return;
            }
            // No member arrives again until it has seen this step's result.
            counter.store(0, Relaxed);
            let counted = Likeness::ALL.into_iter().filter(|&it| counts[it as usize] > 0);
            likeness = children.map(compare).chain(counted).fold(likeness, Ord::max);
        }
        if self.result().swap(step << STEP_SHIFT | likeness as u32, Release) & HAS_SLEEPERS != 0 {
            let _ = futex::wake(self.result(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// The likeness of the messages of `step`, once all members have arrived.
    #[inline]
    pub(super) fn likeness(&self, step: u32) -> Option<Likeness> {
        let word = self.result().load(Acquire);
        is_result_of(word, step).then(|| Likeness::ALL[(word % HAS_SLEEPERS) as usize])
    }

    /// Sleeps until all members have arrived in `step`, or for `limit` at most.
    pub(super) fn sleep_in(&self, step: u32, limit: Duration) {
        let word = self.result().fetch_or(HAS_SLEEPERS, Relaxed) | HAS_SLEEPERS;
        if !is_result_of(word, step) {
            let limit = limit.try_into().unwrap_or_default();
            let _ = futex::wait(self.result(), futex::Flags::empty(), word, Some(&limit));
        }
    }
}

#[inline]
fn is_result_of(word: u32, step: u32) -> bool {
    (word ^ step << STEP_SHIFT) >> STEP_SHIFT == 0
}
