//! Each PE's life cycle: joining the job, leaving it, and exiting.

use std::fmt;
use std::sync::atomic::Ordering;

use super::{Job, Progress, Record};

/// Where a PE is in its life cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum State {
    /// It has not made a context.
    Absent,
    /// It has a context.
    Joined,
    /// It has finalised, and may join again.
    Left,
    /// Its process has ended.
    Gone,
}

/// Describes a PE that is not waiting in symheap.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "not initialised yet",
            Self::Joined => "running, or blocked outside symheap",
            Self::Left => "left the job",
            Self::Gone => "left the job and exited",
        })
    }
}

impl Job {
    /// The state of `pe`, which is on this node.
    pub fn state(&self, pe: usize) -> State {
        [State::Absent, State::Joined, State::Left, State::Gone]
            [self.record(pe).state.load(Ordering::Acquire) as usize]
    }

    /// Changes the state of `pe` to `to` if it is `from`, and returns whether it was.
    pub fn advance(&self, pe: usize, from: State, to: State) -> bool {
        let Record { state, joins, leaves, .. } = self.record(pe);
        let was = state
            .compare_exchange(from as u32, to as u32, Ordering::AcqRel, Ordering::Acquire)
            .is_ok();
        match to {
            State::Joined if was => _ = joins.fetch_add(1, Ordering::AcqRel),
            State::Left if was => _ = leaves.fetch_add(1, Ordering::AcqRel),
            State::Gone if was => leaves.store(Progress::GONE, Ordering::Release),
            _ => {}
        }
        was
    }

    /// The combined counts of this node's PEs.
    pub(crate) fn progress(&self) -> Progress {
        Progress::of_all(self.here.iter().map(|&pe| self.progress_of(pe)))
    }

    pub(crate) fn progress_of(&self, pe: usize) -> Progress {
        let Record { joins, leaves, .. } = self.record(pe);
        Progress { joined: joins.load(Ordering::Acquire), left: leaves.load(Ordering::Acquire) }
    }

    /// Whether the processes of all PEs have ended, on all nodes.
    pub fn is_over(&self) -> bool {
        Progress::GONE
            == if self.is_multi_node { self.cluster().released() } else { self.progress().left }
    }
}
