//! Collectives in a stream's order. Each is one piece of work for the library's kernel, between
//! two steps.

use symheap_device::abi::{
    Call, CollectiveSync, Gather, MAX_TEAMS, Reduce, Rows, TEAM_TURN, Work, team_state,
};

use super::{Collective, Pattern};
use crate::base::Signature;
use crate::gpu::Queue;
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::TeamState;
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
        if team.channel.inter_node.is_some() {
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
                let (reduce_op, spread, rows) = call.part_to_fold(members.size(), rank, overlaps);
                let (kind, code) = reduce_op.native.expect("the call has been checked");
                let Rows { dst, src, bytes, .. } = rows;
                Work::Reduce(Reduce { kind, code, spread, dst, src, bytes })
            }
        };
        let path = CopyPath::Stream(self.link(team, signature.call)?, queue);
        // SAFETY: the caller's contract.
        unsafe {
            if overlaps && matches!(call.pattern, Pattern::Fcollect) {
                path.copy(dst + own, src, bytes)?;
            }
            self.meet_on_stream((team, queue), signature, work, bytes)?;
            if overlaps && matches!(call.pattern, Pattern::ReduceScatter(_)) {
                path.copy(dst, src + own, bytes)?;
            }
        }
        Ok(())
    }

    /// Queues a request for the host to make the call, whose team is on several machines.
    ///
    /// # Safety
    /// As for [`DeviceState::run`](crate::pe::DeviceState::run).
    pub(super) unsafe fn ask_on_stream(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        call: Call,
        words: [usize; 6],
    ) -> Result<()> {
        let work = super::agent::proxy_op(call, MAX_TEAMS + team.index, words);
        // SAFETY: the request names buffers that stay mapped, as this function requires.
        unsafe {
            self.queue_in_order(
                (team, queue),
                CollectiveSync { call, ..CollectiveSync::NONE },
                work,
            )
        }
    }

    /// Queues `work` between two steps, or one step if it is nothing. A collect gives `share` bytes.
    ///
    /// # Safety
    /// As for [`DeviceState::run`](crate::pe::DeviceState::run).
    pub(super) unsafe fn meet_on_stream(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        signature: Signature,
        work: Work,
        share: usize,
    ) -> Result<()> {
        let sync = CollectiveSync {
            call: signature.call,
            digest: signature.digest(),
            collective_args: signature.collective_args(),
            opens: !matches!(work, Work::Nothing),
            closes: true,
            share,
            ..CollectiveSync::NONE
        };
        // SAFETY: the work's ranges stay mapped, as this function requires.
        unsafe { self.queue_in_order((team, queue), sync, work) }
    }

    /// Queues a collective behind the team's previous one, even if that is on another stream.
    ///
    /// The stream itself waits for it. Blocks that spun for their turn could hold the multiprocessors
    /// that the earlier stream needs, and an event after each call would slow a team that has one stream.
    ///
    /// # Safety
    /// As for [`DeviceState::run`](crate::pe::DeviceState::run).
    unsafe fn queue_in_order(
        &self,
        (team, queue): (&TeamState, &dyn Queue),
        sync: CollectiveSync,
        work: Work,
    ) -> Result<()> {
        let (gpu, on_device) = (self.link(team, sync.call)?, self.team_on_device(team, true)?);
        let stream = (!queue.is_capturing()?).then(|| queue.id()).transpose()?;
        let mut order = lock(&team.stream_order);
        let sync = CollectiveSync {
            team: on_device,
            turn: order.next,
            has_turn: stream.is_some(),
            ..sync
        };
        let has_moved = stream.zip(order.last_stream).is_some_and(|(new, old)| new != old);
        order.next = order.next.wrapping_add(sync.has_turn.into());
        order.last_stream = stream.or(order.last_stream);
        let completed = gpu.heap.segment + team_state(MAX_TEAMS + team.index) + TEAM_TURN;
        // SAFETY: the team is linked, and its previous call, which is queued, writes that word.
        let enqueue = || unsafe {
            if has_moved {
                queue.wait_for_word(completed, sync.turn)?;
            }
            gpu.run_collective(queue, sync, work, sync.has_turn && !has_moved)
        };
        // The others would wait for this member.
        enqueue().map_err(|error| self.job.abort_for(&error.on(self.me)))
    }
}
