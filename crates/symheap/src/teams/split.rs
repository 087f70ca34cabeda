//! Making teams from a parent.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use symheap_device::abi::{Call, MAX_TEAMS};

use super::{RESERVED, TeamState, Use};
use crate::error::bail;
use crate::members::Members;
use crate::ops::mix;
use crate::pe::Pe;
use crate::{Result, lock};

/// Each is collective over `parent`, waits for this PE's streams, and fails on all or on none.
impl Pe {
    /// `None` on the PEs that are left out.
    pub fn split_strided(
        &self,
        parent: &TeamState,
        [start, stride, size]: [isize; 3],
    ) -> Result<Option<Arc<TeamState>>> {
        let members = parent.members().strided(start, stride, size);
        self.split(parent, [start, stride, size], members)
    }

    /// This PE's row and column.
    pub fn split_2d(&self, parent: &TeamState, width: isize) -> Result<[Arc<TeamState>; 2]> {
        let line = |axis: usize| {
            let lines = parent.members().lines(parent.channel.rank, width);
            let members = lines.map(|lines| lines[axis].clone());
            let team = self.split(parent, [width, axis as isize, -1], members)?;
            Result::<_>::Ok(team.expect("a PE is in its own row and column"))
        };
        Ok([line(0)?, line(1)?])
    }

    /// Makes disjoint teams, of which `members` is this PE's, if all PEs have the same `request`.
    fn split(
        &self,
        parent: &TeamState,
        request: [isize; 3],
        members: Result<Members>,
    ) -> Result<Option<Arc<TeamState>>> {
        let (numbers, mut exchange) = (&self.teams.numbers, parent.channel.enter());
        // After this, all that the members dropped before the call is seen to be dropped.
        exchange.agree(Call::Split, self.synchronize())?;
        let is_member = members.as_ref().is_ok_and(|members| members.set().contains(self.me));
        let mut attempt = 0;
        let (members, index, serial) = loop {
            let taken = if is_member { numbers.taken() } else { 0 };
            let state =
                [taken as u64, (taken >> 64) as u64, numbers.serial.load(Ordering::Relaxed)];
            let all =
                exchange.all_gather(Call::Split, &[state, request.map(|n| n as u64)].concat())?;
            if let Some(other) = all.iter().position(|theirs| theirs[3..] != all[0][3..]) {
                let [ours, theirs] =
                    [0, other].map(|rank| match [3, 4, 5].map(|i| all[rank][i] as isize) {
                        [width, 0 | 1, -1] => format!("rows of {width}"),
                        [start, stride, size] => {
                            format!("(start {start}, stride {stride}, size {size})")
                        }
                    });
                let [first, other] = [0, other].map(|rank| parent.members().pes()[rank]);
                bail!(
                    Invalid,
                    "PE {first} and PE {other} split a team with different arguments: {ours} and {theirs}"
                );
            }
            let Ok(members) = &members else { return members.map(|_| None) };
            let taken =
                all.iter().fold(0, |all, one| all | u128::from(one[1]) << 64 | u128::from(one[0]));
            // Splits of different parents look in different places, so that they seldom collide.
            const NUMBERS: usize = MAX_TEAMS - RESERVED;
            let first = (mix([parent.index as u64, attempt]) >> 40) as usize;
            let mut numbers_from_first = (first..first + NUMBERS).map(|i| RESERVED + i % NUMBERS);
            let Some(index) = numbers_from_first.find(|index| taken >> index & 1 == 0) else {
                bail!(Limit, "too many teams: the PEs can have {NUMBERS} at once, so drop one");
            };
            // Another thread of a member may be taking the same number from another parent.
            let ours = is_member && {
                let used = &mut lock(&numbers.uses)[index];
                matches!(used, Use::Free).then(|| *used = Use::Taken).is_some()
            };
            let got = exchange.all_gather(Call::Split, &[(ours == is_member).into()])?;
            if got.iter().all(|got| got[0] == 1) {
                break (members, index, 1 + all.iter().map(|one| one[2]).max().unwrap_or(0));
            }
            if ours {
                lock(&numbers.uses)[index] = Use::Free;
            }
            attempt += 1;
        };
        numbers.serial.fetch_max(serial, Ordering::Relaxed);
        let mut reset = Ok(());
        if is_member {
            (0..3).for_each(|kind| numbers.mailbox(self.me, kind * MAX_TEAMS + index).clear());
            reset = self.gpu_if_open().map_or(Ok(()), |gpu| gpu.reset_team(index));
        }
        let team = numbers.team(members.clone(), index, serial, parent.on_device);
        exchange.agree(Call::Split, reset.map(|()| team))
    }
}
