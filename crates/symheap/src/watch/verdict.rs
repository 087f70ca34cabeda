//! Proving a deadlock from two snapshots of the board.
//!
//! Say that a PE looks the same in both, and that between them its process took a whole census and
//! each of its waits made a whole poll. Then its threads were stuck all the while, and the polls saw
//! all that was done before the first. So one of them can go on only after a PE that is not so.

use std::sync::atomic::Ordering::SeqCst;

use super::board::Desk;
use super::{Needs, name_pes};
use crate::job::{Job, State};
use crate::members::PeSet;

type Pulses = Vec<(u64, u32)>;

/// One PE.
struct Seen {
    state: State,
    still: u64,
    cornered: u64,
    /// By holder.
    cards: Vec<(u64, Needs)>,
}

/// All PEs. Reading them takes time, so the counts are read both before and after.
pub struct Snapshot {
    before: Vec<Pulses>,
    pes: Vec<Seen>,
    after: Vec<Pulses>,
}

pub enum Deadlock {
    /// Nothing in the job can go on.
    Total,
    /// These PEs' collectives wait for each other.
    Cycle(PeSet),
}

impl Deadlock {
    pub fn headline(&self) -> String {
        match self {
            Self::Total => "deadlock: every thread of every PE waits, and no GPU can act".into(),
            Self::Cycle(pes) => {
                format!("deadlock: the collectives of {} wait for each other", name_pes(pes))
            }
        }
    }
}

impl Snapshot {
    pub fn take(job: &Job) -> Self {
        let desks = &job.board().desks[..job.pes()];
        let see = |(pe, desk): (usize, &Desk)| Seen {
            state: job.state(pe),
            still: desk.still.load(SeqCst),
            cornered: desk.cornered.load(SeqCst),
            cards: desk.cards().iter().map(|card| (card.holder, card.needs)).collect(),
        };
        Self {
            before: desks.iter().map(Desk::pulses).collect(),
            pes: desks.iter().enumerate().map(see).collect(),
            after: desks.iter().map(Desk::pulses).collect(),
        }
    }

    /// Whether `pe` has had the same waits since `earlier`, and `mark` of its censuses the same too.
    fn is_stuck(&self, earlier: &Self, pe: usize, mark: fn(&Seen) -> u64) -> bool {
        let (then, now) = (&earlier.pes[pe], &self.pes[pe]);
        let (from, to) = (&earlier.after[pe], &self.before[pe]);
        // The first step of a count may end what began before `earlier`.
        let has_gone_on = |(from, to): (&(u64, u32), &(u64, u32))| {
            from.0 == to.0 && to.1.wrapping_sub(from.1) >= 2
        };
        (now.state, mark(now), &now.cards) == (State::Joined, mark(then), &then.cards)
            && mark(now) != 0
            && [from.len(), to.len()] == [1 + now.cards.len(); 2]
            && from.iter().zip(to).all(has_gone_on)
    }

    pub fn deadlock_since(&self, earlier: &Self) -> Option<Deadlock> {
        let all = 0..self.pes.len();
        let needs = |pe: usize| self.pes[pe].cards.iter().map(|&(_, needs)| needs);
        // One that has left may join again, but only with all the others.
        let is_out = |pe: usize| matches!(earlier.pes[pe].state, State::Left | State::Gone);
        let is_still = |pe| {
            (is_out(pe) || self.is_stuck(earlier, pe, |seen| seen.still))
                && needs(pe).all(|needs| needs != Needs::Outside)
        };
        if all.clone().all(is_still) && !all.clone().all(is_out) {
            return Some(Deadlock::Total);
        }

        let mut stuck: PeSet =
            all.filter(|&pe| self.is_stuck(earlier, pe, |seen| seen.cornered)).collect();
        loop {
            let is_hopeless = |needs| match needs {
                Needs::All(missing) => missing.iter().any(|pe| stuck.contains(pe)),
                // In a cornered PE that is an emulated stream's.
                _ => true,
            };
            let fewer: PeSet = stuck.iter().filter(|&pe| needs(pe).all(is_hopeless)).collect();
            if fewer == stuck {
                return (stuck.count() > 0).then_some(Deadlock::Cycle(stuck));
            }
            stuck = fewer;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// PEs with one wait each, whose counts stand at `pulse`. A wait for nobody is one for a word.
    fn snapshot(waits: &[Option<&[usize]>], pulse: u32) -> Snapshot {
        let see = |wait: &Option<&[usize]>| {
            let needs = wait.map(|pes| match pes {
                [] => Needs::Anyone,
                pes => Needs::All(pes.iter().copied().collect()),
            });
            Seen {
                state: State::Joined,
                still: needs.is_some().into(),
                cornered: matches!(needs, Some(Needs::All(_))).into(),
                cards: needs.map(|needs| (7, needs)).into_iter().collect(),
            }
        };
        let pulses =
            |wait: &Option<_>| [(0, pulse), (7, pulse)][..1 + usize::from(wait.is_some())].to_vec();
        let pulses: Vec<_> = waits.iter().map(pulses).collect();
        Snapshot { before: pulses.clone(), pes: waits.iter().map(see).collect(), after: pulses }
    }

    fn verdict(waits: &[Option<&[usize]>], pulses: u32) -> Option<String> {
        let later = snapshot(waits, u32::MAX.wrapping_add(pulses));
        later.deadlock_since(&snapshot(waits, u32::MAX)).map(|deadlock| deadlock.headline())
    }

    #[test]
    fn a_proof_needs_whole_polls() {
        let waits: [Option<&[usize]>; 2] = [Some(&[1]), Some(&[])];
        assert_eq!(verdict(&waits, 1), None);
        assert!(verdict(&waits, 2).is_some_and(|words| words.contains("every thread")));
    }

    #[test]
    fn a_cycle_is_found_beside_a_busy_pe() {
        let found = verdict(&[Some(&[1, 3]), Some(&[0]), Some(&[3]), None], 2);
        assert!(found.is_some_and(|words| words.contains("of PE 0 and PE 1 wait")));
    }

    #[test]
    fn a_chain_to_a_busy_pe_is_no_deadlock() {
        assert_eq!(verdict(&[Some(&[1]), Some(&[2]), None], 9), None);
        assert_eq!(verdict(&[Some(&[1]), Some(&[]), None], 9), None);
    }
}
