//! Splitting a parent team.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use symheap_device::abi::{CONTROL_BYTES, Call, MAX_TEAMS};

use crate::base::members::Members;
use crate::base::mix;
use crate::heap::GRANULE;
use crate::job::segment;
use crate::pe::Pe;
use crate::team::channel::Mailbox;
use crate::team::{Channel, RESERVED, TeamState, Use};
use crate::{Error, Result, ensure, error, lock};

/// A split is collective over `parent`, waits for this PE's streams, and fails on all members or on
/// none.
impl Pe {
    /// Creates the team of the `[start, stride, size]` in `request`, and returns `None` on the
    /// other PEs. PEs may ask for different teams if those are disjoint, so one call can create all
    /// the rails.
    pub fn split_strided(
        &self,
        parent: &TeamState,
        request: [isize; 3],
    ) -> Result<Option<Arc<TeamState>>> {
        let all = self.gather_requests(&parent.channel, request)?;
        let name = |&[start, stride, size]: &[isize; 3]| {
            format!("(start {start}, stride {stride}, size {size})")
        };
        let (ranks, mut checked) = ((0..all.len()).collect::<Members>(), HashSet::new());
        for (asker, asked @ &[start, stride, size]) in all.iter().enumerate() {
            if checked.insert(asked) {
                let named = ranks.strided(start, stride, size)?;
                let other = named.pes().iter().find(|&&rank| all[rank] != *asked);
                if let Some(&other) = other {
                    return Err(disagreement(&parent.channel, [asker, other], |rank| {
                        name(&all[rank])
                    }));
                }
            }
        }
        let [start, stride, size] = request;
        self.split(
            &parent.channel,
            parent.on_device,
            parent.members().strided(start, stride, size)?,
        )
    }

    /// Lays `parent` out in rows of `width`, and returns this PE's row and column.
    pub fn split_2d(&self, parent: &TeamState, width: isize) -> Result<[Arc<TeamState>; 2]> {
        let all = self.gather_requests(&parent.channel, [width])?;
        if let Some(other) = all.iter().position(|theirs| *theirs != all[0]) {
            return Err(disagreement(&parent.channel, [0, other], |rank| {
                format!("rows of {}", all[rank][0])
            }));
        }
        let [row, column] = parent.members().lines(parent.channel.rank, width)?;
        let make = |members| {
            Result::<_>::Ok(
                self.split(&parent.channel, parent.on_device, members)?
                    .expect("a PE is in its row and column"),
            )
        };
        Ok([make(row)?, make(column)?])
    }

    /// Gathers every member's arguments. Afterwards, teams that any member dropped before the call
    /// are seen to be dropped.
    pub(super) fn gather_requests<const N: usize>(
        &self,
        parent: &Channel,
        request: [isize; N],
    ) -> Result<Vec<[isize; N]>> {
        let mut exchange = parent.enter();
        // NVSHMEM synchronises the device here, and programs in C and Python count on that.
        let waited = self.synchronize().and_then(|()| match self.process.plan.follows_caller() {
            true => self.wait_for_gpu(),
            false => Ok(()),
        });
        exchange.agree(Call::Split, waited)?;
        let all = exchange.all_gather(Call::Split, &request.map(|n| n as u64))?;
        if let Some(other) = all.iter().position(|theirs| theirs.len() != all[0].len()) {
            let name = |rank: usize| if all[rank].len() == 1 { "2-D" } else { "strided" }.into();
            return Err(disagreement(parent, [0, other], name));
        }
        Ok(all.iter().map(|theirs| std::array::from_fn(|i| theirs[i] as isize)).collect())
    }

    /// Creates disjoint teams that share one team number. This PE joins the team of `members` if it
    /// is in it. They allocate in the device space if `on_device`.
    pub(super) fn split(
        &self,
        parent: &Channel,
        on_device: bool,
        members: Members,
    ) -> Result<Option<Arc<TeamState>>> {
        let (numbers, mut exchange) = (&self.teams.numbers, parent.enter());
        let is_member = members.set().contains(self.me);
        let mut attempt = 0;
        let (index, serial) = loop {
            let taken = if is_member { numbers.taken() } else { [0; _] };
            let state = [&[numbers.serial.load(Ordering::Relaxed)], &taken[..]].concat();
            let all = exchange.all_gather(Call::Split, &state)?;
            let is_free =
                |index: &usize| all.iter().all(|one| one[1 + index / 64] >> (index % 64) & 1 == 0);
            // Taking the lowest free number keeps the teams' states in few pages. After a
            // collision, splits of different parents choose from a wider range.
            let choices = if attempt == 0 { 1 } else { 8 * attempt };
            let free: Vec<_> = (RESERVED..MAX_TEAMS).filter(is_free).take(choices).collect();
            const MOST: usize = MAX_TEAMS - RESERVED;
            ensure!(
                !free.is_empty(),
                Limit,
                "too many teams: the PEs can have {MOST} at once, so drop one"
            );
            let hash = mix([parent.tag(), attempt as u64]) >> 40;
            let index = free[hash as usize % free.len()];
            // Another thread of a member may be taking the same number from another parent.
            let ours = is_member && {
                let used = &mut lock(&numbers.uses)[index];
                matches!(used, Use::Free).then(|| *used = Use::Taken).is_some()
            };
            let got = exchange.all_gather(Call::Split, &[(ours == is_member).into()])?;
            if got.iter().all(|got| got[0] == 1) {
                break (index, 1 + all.iter().map(|one| one[0]).max().unwrap_or(0));
            }
            if ours {
                lock(&numbers.uses)[index] = Use::Free;
            }
            attempt += 1;
        };
        numbers.serial.fetch_max(serial, Ordering::Relaxed);
        let prepared = if is_member { self.prepare_state(&members, index) } else { Ok(false) };
        let team = numbers.team(members, index, serial, on_device);
        let is_linked = exchange.agree(Call::Split, prepared)?;
        let connected = team.as_ref().map_or(Ok(()), |team| self.connect_state(team, is_linked));
        exchange.agree(Call::Split, connected.map(|()| team))
    }

    /// Maps and clears the new team's mailboxes. If this PE's GPU is open, it does the same for the
    /// team's state there, and otherwise opening the GPU will. Returns whether all GPUs are linked.
    fn prepare_state(&self, members: &Members, index: usize) -> Result<bool> {
        let numbers = &self.teams.numbers;
        let mut local = members.pes().iter().filter(|&&pe| !self.job.is_remote(pe));
        let end = segment::team(2 * MAX_TEAMS + index) + size_of::<Mailbox>();
        local.try_for_each(|&pe| {
            let start = numbers.address(pe, 0);
            numbers.window.open(start..start + end.next_multiple_of(GRANULE))
        })?;
        (0..3).for_each(|kind| numbers.mailbox(self.me, kind * MAX_TEAMS + index).clear());
        let _opening = lock(&self.opening);
        self.gpu_if_open()
            .map_or(Ok(false), |gpu| self.add_team(gpu, index).map(|()| self.is_linked()))
    }

    /// Collective over `team`. Maps the members' team states on each other's GPUs. Unless all GPUs
    /// are linked, the members' reach may be unknown, and this is left until they link.
    fn connect_state(&self, team: &TeamState, is_linked: bool) -> Result<()> {
        let mut exchange = team.channel.enter();
        let are_linked = !exchange.all_gather(Call::Split, &[is_linked.into()])?.contains(&vec![0]);
        match self.gpu_if_open().filter(|_| are_linked) {
            Some(gpu) => gpu.heap.connect(self, &mut exchange, Call::Split, 0..CONTROL_BYTES),
            None => Ok(()),
        }
    }
}

/// Builds the error for two `ranks` of `parent` that disagree. `name` describes a rank's arguments.
fn disagreement(parent: &Channel, mut ranks: [usize; 2], name: impl Fn(usize) -> String) -> Error {
    ranks.sort_unstable();
    let ([first, other], [ours, theirs]) =
        (ranks.map(|rank| parent.members.pes()[rank]), ranks.map(name));
    let both = format!("{ours} and {theirs}");
    error!(Invalid, "PE {first} and PE {other} split a team with different arguments: {both}")
}
