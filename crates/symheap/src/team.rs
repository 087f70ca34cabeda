//! Teams: ordered sets of PEs with collective state of their own.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use symheap_device::abi::MAX_TEAMS;

use crate::error::{bail, ensure};
use crate::exchange::{Call, Exchange};
use crate::pe::Pe;
use crate::{Result, device, lock};

/// PEs at equal distances. Splitting such a set gives another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Members {
    start: usize,
    /// Never zero.
    stride: isize,
    pub size: usize,
}

impl Members {
    pub fn world(pes: usize) -> Self {
        Self { start: 0, stride: 1, size: pes }
    }

    pub fn pe(self, rank: usize) -> usize {
        self.start.wrapping_add_signed(rank as isize * self.stride)
    }

    fn rank_of(self, pe: usize) -> Option<usize> {
        (0..self.size).find(|&rank| self.pe(rank) == pe)
    }

    /// The members of ranks `start`, `start + stride` and so on.
    fn split(self, start: usize, stride: isize, size: usize) -> Result<Self> {
        let stride = if size == 1 { 1 } else { stride };
        let last = start as i128 + (size as i128 - 1) * stride as i128;
        ensure!(
            size > 0 && stride != 0 && start < self.size && (0..self.size as i128).contains(&last),
            Invalid,
            "start {start}, stride {stride} and size {size} do \
                 not name distinct PEs of a team of {}",
            self.size
        );
        Ok(Self { start: self.pe(start), stride: stride * self.stride, size })
    }
}

/// An ordered set of PEs that this PE is in. Pass `&team` to a kernel to run collectives on it.
///
/// Dropping a team does not wait for its other members.
pub struct Team {
    pub(crate) pe: Arc<Pe>,
    members: Members,
    rank: usize,
    index: usize,
    /// The world's is the PE's own.
    exchange: Option<Mutex<Exchange>>,
}

impl Team {
    pub(crate) fn world(pe: Arc<Pe>) -> Self {
        Self { members: Members::world(pe.job.pes()), rank: pe.me, index: 0, exchange: None, pe }
    }

    fn exchange(&self) -> &Mutex<Exchange> {
        self.exchange.as_ref().unwrap_or(&self.pe.world)
    }

    pub(crate) fn on_device(&self) -> device::Team {
        let Members { start, stride, size } = self.members;
        // SAFETY: `split` made the members, and had all of them reset the state.
        unsafe { device::Team::new(start, stride, size, self.rank, self.index) }
    }

    /// This PE's number in the team: `shmem_team_my_pe`.
    pub fn my_pe(&self) -> usize {
        self.rank
    }

    /// PEs in the team: `shmem_team_n_pes`.
    pub fn n_pes(&self) -> usize {
        self.members.size
    }

    /// The number in `other` of this team's PE `pe`, if both have it: `shmem_team_translate_pe`.
    pub fn translate_pe(&self, pe: usize, other: &Team) -> Option<usize> {
        self.on_device().translate_pe(pe, other.on_device())
    }

    /// Collective. Waits for the other members' hosts, but not for kernels: `shmem_team_sync`.
    pub fn sync(&self) -> Result<()> {
        self.pe.call(|| lock(self.exchange()).barrier(Call::Barrier))
    }

    /// Collective. The team of this one's `size` PEs `start`, `start + stride` and so on, or
    /// `None` on the other PEs: `shmem_team_split_strided`. It waits for this PE's streams.
    pub fn split_strided(&self, start: usize, stride: isize, size: usize) -> Result<Option<Team>> {
        self.split([start as u64, stride as u64, size as u64], || {
            self.members.split(start, stride, size)
        })
    }

    /// Collective. Lays the team out in rows of `width`, and returns this PE's row and column:
    /// `shmem_team_split_2d`. It waits for this PE's streams.
    pub fn split_2d(&self, width: usize) -> Result<(Team, Team)> {
        let (size, width) = (self.n_pes(), width.min(self.n_pes()));
        let line = |is_row: bool| {
            let team = self.split([width as u64, is_row.into(), 0], || {
                ensure!(width > 0, Invalid, "the rows of a 2-D split cannot have width 0");
                let (x, first) = (self.rank % width, self.rank / width * width);
                match is_row {
                    true => self.members.split(first, 1, width.min(size - first)),
                    false => self.members.split(x, width as isize, (size - x).div_ceil(width)),
                }
            });
            team.map(|team| team.expect("a PE is in its own row and column"))
        };
        Ok((line(true)?, line(false)?))
    }

    /// Makes disjoint teams, of which `members` gives this PE's, if all PEs have the same `request`.
    fn split(
        &self,
        request: [u64; 3],
        members: impl FnOnce() -> Result<Members>,
    ) -> Result<Option<Team>> {
        let pe = &self.pe;
        pe.call(|| {
            let mut parent = lock(self.exchange());
            // A kernel may still be using the state of a team that was dropped.
            pe.synchronize()?;
            let taken = pe.teams.load(Ordering::Acquire);
            let all = parent.all_gather(Call::Split, &[&request[..], &[taken]].concat())?;
            if let Some(other) = all.iter().position(|theirs| theirs[..3] != all[0][..3]) {
                let (first, other) = (self.members.pe(0), self.members.pe(other));
                bail!(Invalid, "PE {first} and PE {other} split a team with different arguments");
            }
            let members = members()?;
            let index =
                all.iter().fold(0, |taken, theirs| taken | theirs[3]).trailing_ones() as usize;
            ensure!(
                index < MAX_TEAMS,
                Limit,
                "too many teams: the PEs can have {MAX_TEAMS} at once, so drop one"
            );
            let team = members
                .rank_of(pe.me)
                .map(|rank| Self::create(pe, members, rank, index))
                .transpose();
            parent.agree(Call::Split, team)
        })
    }

    fn create(pe: &Arc<Pe>, members: Members, rank: usize, index: usize) -> Result<Self> {
        let was_free = pe.teams.fetch_or(1 << index, Ordering::AcqRel) & 1 << index == 0;
        ensure!(was_free, Invalid, "two threads of one PE split teams at the same time");
        // SAFETY: the team keeps the PE alive, and with it the window.
        let exchange =
            unsafe { Exchange::new(Arc::clone(&pe.job), pe.host.window, members, rank, index) };
        exchange.clear();
        let team =
            Self { pe: Arc::clone(pe), members, rank, index, exchange: Some(Mutex::new(exchange)) };
        pe.reset_team(index)?;
        Ok(team)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.exchange.is_some() {
            self.pe.teams.fetch_and(!(1 << self.index), Ordering::AcqRel);
        }
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pes: Vec<_> = (0..self.n_pes()).map(|rank| self.members.pe(rank)).collect();
        f.debug_struct("Team").field("pes", &pes).field("my_pe", &self.rank).finish()
    }
}
