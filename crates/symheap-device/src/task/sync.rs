//! The steps of a stream's collective, before and after a launch's work.
//!
//! The team's state counts the calls that are complete, and the host has a call on another stream
//! wait for that count. Those in a graph have no turn in this order, and fail if they meet another.

use crate::abi::{self, Call, CollectiveArgs};
use crate::arch::{self, Relaxed, own};
use crate::collective::{Digest, Round};
use crate::{Pe, Team, thread, warp};

/// A launch's part in a collective.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollectiveSync {
    /// The team, which the work uses even if it does not meet.
    pub team: Team,
    /// Which collective it is.
    pub call: Call,
    /// Of its arguments.
    pub digest: u32,
    /// Those that a message names.
    pub collective_args: CollectiveArgs,
    /// The number of the team's earlier calls that had a turn.
    pub turn: u32,
    /// Whether this call has one.
    pub has_turn: bool,
    /// Whether the team meets before the work.
    pub opens: bool,
    /// Whether it meets after the work, which ends the call.
    pub closes: bool,
    /// The bytes that this PE gives to a collect.
    pub share: usize,
}

impl CollectiveSync {
    /// For work that is no part of a stream's collective.
    pub const NONE: Self = Self {
        team: Team::INVALID,
        call: Call::Sync,
        digest: 0,
        collective_args: CollectiveArgs::NONE,
        turn: 0,
        has_turn: false,
        opens: false,
        closes: false,
        share: 0,
    };

    /// Does `work` between the steps. Each block's first warp awaits the first step, and that of
    /// the last block to finish makes the second.
    #[inline(always)]
    pub(super) fn around(self, pe: Pe, work: impl FnOnce()) {
        let state = pe.handle.control() + self.team.state as usize;
        let (meets, blocks) =
            ((self.opens || self.closes) && warp::rank() == 0, thread::blocks() as u32);
        let digest = Digest::of(self.call).on(self.collective_args).with(self.digest as usize);
        let resume = |epoch| {
            warp::sync();
            Round::resume(pe.warp(), self.team, digest, epoch)
        };
        // SAFETY: these words are in the team's state.
        unsafe {
            let mut epoch = 0;
            if meets {
                epoch = arch::read::<Relaxed, u32, u32>(state);
            }
            if meets && self.opens {
                let leads = thread::block_rank() == 0;
                if leads && warp::lane() == 0 {
                    arch::write::<Relaxed, usize, usize>(state + abi::TEAM_SHARE, self.share);
                }
                let mut round = resume(epoch);
                round.meet_if(leads, !self.closes);
                epoch = round.epoch();
            }
            if self.opens {
                thread::sync_block();
            }
            work();
            if self.closes {
                thread::sync_block();
            }
            if !(meets && self.closes) {
                return;
            }
            if blocks > 1 {
                let before =
                    (warp::lane() == 0).then(|| own::arrive(state + abi::TEAM_ARRIVALS, blocks));
                if warp::shuffle(before.unwrap_or(0), 0) != blocks - 1 {
                    return;
                }
            }
            let mut round = resume(epoch);
            round.meet();
            if warp::lane() == warp::size() - 1 {
                self.end_turn(pe, round.epoch());
            }
        }
    }

    /// Lets the team's next call start, on whichever stream it is. The count and the team's `epoch` are
    /// one word, so that whoever sees the first has the second too.
    #[inline(always)]
    pub(super) fn end_turn(self, pe: Pe, epoch: u32) {
        let word = u64::from(self.turn.wrapping_add(1)) << (8 * abi::TEAM_TURN) | u64::from(epoch);
        if self.has_turn {
            let state = pe.handle.control() + self.team.state as usize;
            // SAFETY: the word begins the team's state, and only the call that has the turn writes it.
            unsafe { arch::write::<Relaxed, u64, u64>(state, word) }
        }
    }
}
