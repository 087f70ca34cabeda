//! The synchronization of a stream collective, before and after a launch's work.
//!
//! Stream collectives outside a CUDA graph get a per-team sequence number, their turn. The team's
//! state counts the completed calls, and the host makes a call on another stream wait for that
//! count. Calls in a graph have no turn, and fail if they run at the same time as another.

use crate::abi::{self, Call, CollectiveArgs};
use crate::arch::{self, Relaxed, own};
use crate::collective::{Digest, Round};
use crate::{Pe, Team, thread, warp};

/// How a launch synchronizes with the other members of its collective.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollectiveSync {
    /// The team, which the work uses even if the launch does not synchronize.
    pub team: Team,
    /// Which collective it is.
    pub call: Call,
    /// The hash of its arguments.
    pub digest: u32,
    /// The arguments that an error message names.
    pub collective_args: CollectiveArgs,
    /// The call's sequence number: how many of the team's earlier calls had one.
    pub turn: u32,
    /// Whether this call has a sequence number.
    pub has_turn: bool,
    /// Whether the team synchronizes before the work.
    pub opens: bool,
    /// Whether it synchronizes after the work, which ends the call.
    pub closes: bool,
    /// The bytes that this PE contributes to a `collect`.
    pub share: usize,
}

impl CollectiveSync {
    /// No synchronization, for work that is not part of a stream collective.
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

    /// Runs `work` between the two barrier steps. The first warp of every block waits for the
    /// opening step. The first warp of the last block to finish makes the closing step.
    #[inline(always)]
    pub(super) fn around(self, pe: Pe, work: impl FnOnce()) {
        let state = pe.handle.control() + self.team.state as usize;
        let (syncs, blocks) =
            ((self.opens || self.closes) && warp::rank() == 0, thread::blocks() as u32);
        let digest = Digest::of(self.call).on(self.collective_args).with(self.digest as usize);
        let resume = |epoch| {
            warp::sync();
            Round::resume(pe.warp(), self.team, digest, epoch)
        };
        // SAFETY: the epoch, the share and the arrival counter are aligned words in the team's
        // state.
        unsafe {
            let mut epoch = 0;
            if syncs {
                epoch = arch::read::<Relaxed, u32, u32>(state);
            }
            if syncs && self.opens {
                let leads = thread::block_rank() == 0;
                if leads && warp::lane() == 0 {
                    arch::write::<Relaxed, usize, usize>(state + abi::TEAM_SHARE, self.share);
                }
                let mut round = resume(epoch);
                round.sync_if(leads, !self.closes);
                epoch = round.epoch();
            }
            if self.opens {
                thread::sync_block();
            }
            work();
            if self.closes {
                thread::sync_block();
            }
            if !(syncs && self.closes) {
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
            round.sync();
            if warp::lane() == warp::size() - 1 {
                self.end_turn(pe, round.epoch());
            }
        }
    }

    /// Lets the team's next call start, on whichever stream it is. The count of completed calls and
    /// the team's `epoch` are stored as one word, so that whoever sees the new count also sees the
    /// new epoch.
    #[inline(always)]
    pub(super) fn end_turn(self, pe: Pe, epoch: u32) {
        let word = u64::from(self.turn.wrapping_add(1)) << (8 * abi::TEAM_TURN) | u64::from(epoch);
        if self.has_turn {
            let state = pe.handle.control() + self.team.state as usize;
            // SAFETY: the word begins the team's state, and only the call that has the turn writes
            // it.
            unsafe { arch::write::<Relaxed, u64, u64>(state, word) }
        }
    }
}
