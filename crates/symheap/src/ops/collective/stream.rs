//! Collectives in a stream's order. Each is one piece of work for the library's kernel, between
//! two steps.

use symheap_device::abi::{Call, Fold, Gather, MAX_TEAMS, Meeting, Rows, Work};

use super::{Collective, Pattern};
use crate::gpu::Queue;
use crate::ops::{Lane, Signature};
use crate::pe::Pe;
use crate::teams::TeamState;
use crate::{Result, lock};

impl Pe {
    /// # Safety
    /// As for [`collective`](Self::collective). The call has been checked.
    pub(super) unsafe fn collective_on_stream(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        call: &Collective,
        signature: Signature,
        overlaps: bool,
    ) -> Result<()> {
        if team.channel.circle.is_some() {
            // SAFETY: the caller's contract.
            return unsafe { self.ask_on_stream((team, queue), signature.call, call.words()) };
        }
        let (members, rank) = (team.members(), team.channel.rank);
        let Collective { dst, src, count, size, .. } = *call;
        let (bytes, own) = (count * size, rank * count * size);
        let gather = |rows, apart| Work::Gather(Gather { rows, apart, by_shares: false });
        let work = match call.pattern {
            Pattern::Broadcast { root, .. } => {
                Work::Copy(Rows::contiguous(dst, self.on(members.pes()[root], src), bytes))
            }
            Pattern::Collect { room } => {
                let rows = Rows::contiguous(dst, src, room);
                Work::Gather(Gather { rows, apart: [0; 2], by_shares: true })
            }
            Pattern::Fcollect if overlaps => gather(Rows::contiguous(dst, dst, bytes), [bytes; 2]),
            Pattern::Fcollect => gather(Rows::contiguous(dst, src, bytes), [bytes, 0]),
            Pattern::Alltoall | Pattern::Alltoalls(_) => {
                let rows = call.rows_from_first(rank);
                gather(rows.merged(), [count * rows.dst_step as usize, 0])
            }
            _ => {
                let (folder, spread, rows) = call.part_to_fold(members.size(), rank, overlaps);
                let (kind, code) = folder.native.expect("the call has been checked");
                let Rows { dst, src, bytes, .. } = rows;
                Work::Fold(Fold { kind, code, spread, dst, src, bytes })
            }
        };
        let lane = Lane::Stream(self.link(team, signature.call)?, queue);
        // SAFETY: the caller's contract.
        unsafe {
            if overlaps && matches!(call.pattern, Pattern::Fcollect) {
                lane.copy(dst + own, src, bytes)?;
            }
            self.meet_on_stream((team, queue), signature, work, bytes)?;
            if overlaps && matches!(call.pattern, Pattern::ReduceScatter(_)) {
                lane.copy(dst, src + own, bytes)?;
            }
        }
        Ok(())
    }

    /// Queues a request for the host to make the call, whose team is on several machines.
    ///
    /// # Safety
    /// As for [`GpuSide::run`](crate::gpu::GpuSide::run).
    pub(super) unsafe fn ask_on_stream(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        call: Call,
        words: [usize; 6],
    ) -> Result<()> {
        let gpu = self.link(team, call)?;
        let (has_turn, mut turns) = (!queue.is_capturing()?, lock(&team.turns));
        let work =
            super::agent::errand(call, MAX_TEAMS + team.index, words, has_turn.then_some(*turns));
        *turns = turns.wrapping_add(has_turn.into());
        // SAFETY: the caller's contract. The others would wait for this member.
        unsafe { gpu.run(queue, work) }.map_err(|error| self.job.abort_for(&error.on(self.me)))
    }

    /// Queues `work` between two steps, or one step if it is nothing. A collect gives `share` bytes.
    ///
    /// # Safety
    /// As for [`GpuSide::run`](crate::gpu::GpuSide::run).
    pub(super) unsafe fn meet_on_stream(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        signature: Signature,
        work: Work,
        share: usize,
    ) -> Result<()> {
        let gpu = self.link(team, signature.call)?;
        let (has_turn, mut turns) = (!queue.is_capturing()?, lock(&team.turns));
        let meeting = Meeting {
            team: self.team_on_device(team, true)?,
            call: signature.call,
            digest: signature.digest(),
            terms: signature.terms(),
            turn: *turns,
            has_turn,
            opens: !matches!(work, Work::Nothing),
            closes: true,
            share,
        };
        *turns = turns.wrapping_add(has_turn.into());
        // SAFETY: the caller's contract, and the team is linked.
        let queued = unsafe { gpu.run_collective(queue, meeting, work) };
        // The others would wait for this member.
        queued.map_err(|error| self.job.abort_for(&error.on(self.me)))
    }
}
