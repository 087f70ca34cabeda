//! A PE's use of the [staging window](crate::job::staging), if some GPUs of its node lack peer access.
//!
//! The kernels of stream collectives find their channels and staging buffers from their handle. A team
//! that is staged gives them a handle into the window, so the same kernels serve it.

use std::ops::Range;
use std::sync::Mutex;

use symheap_device::abi::{self, Handle, MAX_TEAMS};

use super::{DeviceState, Pe};
use crate::base::members::PeSet;
use crate::base::{host_copy, host_zero};
use crate::job::staging::{PIECE, StagingWindow, TRANSFERS};
use crate::team::TeamState;
use crate::{Error, Result, lock};

/// A PE's part of the staging window.
pub struct Staging {
    /// The address of its segment.
    pub segment: usize,
    /// The handle for the built-in kernels of staged teams.
    pub handle: Handle,
    /// Held while a put or a get passes through the piece at [`TRANSFERS`].
    pub transfers: Mutex<()>,
    /// The PEs whose segments its kernels access.
    peers: Mutex<PeSet>,
}

impl Pe {
    pub(crate) fn staging_window(&self) -> Result<&StagingWindow> {
        let mapped = self.platform()?.staging.get_or_init(|| StagingWindow::map(&self.job));
        mapped.as_ref().map_err(|error| Error::new(error.kind(), error.message()))
    }

    /// Prepares to exchange data with the PEs `members` of this node, which include this one.
    pub(super) fn start_staging(&self, gpu: &DeviceState, members: &[usize]) -> Result<()> {
        // No team is added meanwhile.
        let _opening = lock(&self.opening);
        let teams = self.teams.numbers_in_use();
        for &pe in members {
            self.pin_staging(gpu, pe, 0..abi::teams_end(teams))?;
            self.pin_staging(gpu, pe, TRANSFERS..TRANSFERS + PIECE)?;
        }
        let (job, segment) = (&self.job, self.staging_window()?.segment(self.me));
        let staging = gpu.staging.get_or_init(|| {
            let header = self.control_header();
            // SAFETY: the segment is open as far as the teams' states, and no kernel uses it yet.
            unsafe {
                host_copy(segment, header.as_ptr() as usize, header.len());
                (0..teams).for_each(|index| reset_team(segment, index));
            }
            let (rank, pes) = (job.local_rank(self.me), job.local_pes().len());
            let handle = Handle::new(segment, rank, pes, StagingWindow::SHIFT, false);
            Staging { segment, handle, transfers: Mutex::default(), peers: Mutex::default() }
        });
        let mut peers = lock(&staging.peers);
        *peers = peers.iter().chain(members.iter().copied()).collect();
        Ok(())
    }

    /// Prepares the state of the new team `index`, if this PE uses the window.
    pub(super) fn add_staged_team(&self, gpu: &DeviceState, index: usize) -> Result<()> {
        let Some(Staging { segment, peers, .. }) = gpu.staging.get() else { return Ok(()) };
        let state = abi::teams_end(index)..abi::teams_end(index + 1);
        lock(peers).iter().try_for_each(|pe| self.pin_staging(gpu, pe, state.clone()))?;
        // SAFETY: the state has just been opened, and no kernel uses a team that is being made.
        unsafe { reset_team(*segment, index) };
        Ok(())
    }

    /// Returns the window's state for the stream collectives of `team`, which is linked and staged.
    pub(crate) fn staging_for<'a>(&self, gpu: &'a DeviceState, team: &TeamState) -> &'a Staging {
        let staging = gpu.staging.get().expect("linking a staged team has started the staging");
        team.listed_in_staging.get_or_init(|| {
            let at = staging.segment + abi::team_state(MAX_TEAMS + team.index) + abi::TEAM_SEGMENTS;
            let lists = self.member_lists(team);
            // SAFETY: the team's state is open and has room for the lists. No kernel has used it yet.
            unsafe {
                host_copy(at, lists.as_ptr() as usize, size_of_val(&lists[..]));
                used_flag(staging.segment, team.index).write(1);
            }
        });
        staging
    }

    /// Opens and pins the pieces that hold `offsets` in the segment of `pe`.
    fn pin_staging(&self, gpu: &DeviceState, pe: usize, offsets: Range<usize>) -> Result<()> {
        let (window, pins) = (self.staging_window()?, &self.platform()?.pins);
        (offsets.start / PIECE * PIECE..offsets.end)
            .step_by(PIECE)
            .try_for_each(|offset| pins.cover(&*gpu.backend, window.open(pe, offset)?))
    }
}

/// The flag in a `segment` that says whether the stream state of team `index` has been used. It takes
/// the place of the state of kernels' own collectives, which do not use the window.
fn used_flag(segment: usize, index: usize) -> *mut u8 {
    (segment + abi::team_state(index)) as *mut u8
}

/// Clears the stream state of team `index`, unless it is still clear.
///
/// # Safety
/// The state is open in the `segment`, and no kernel or other thread is using it.
unsafe fn reset_team(segment: usize, index: usize) {
    // SAFETY: the state is open and unused, as this function requires.
    unsafe {
        if used_flag(segment, index).replace(0) != 0 {
            host_zero(segment + abi::team_state(MAX_TEAMS + index), abi::STREAM_BYTES);
        }
    }
}
