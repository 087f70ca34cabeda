//! Queueing collectives on streams. Each is one piece of work for the built-in kernel, which takes
//! the steps before and after it on the GPU.

use symheap_device::abi::{Call, CollectiveSync, MAX_TEAMS, TEAM_TURN, Work, team_state};

use crate::base::Signature;
use crate::gpu::Queue;
use crate::pe::Pe;
use crate::team::TeamState;
use crate::{Result, lock};

/// A team, and this member's stream.
pub type OnStream<'a> = (&'a TeamState, &'a dyn Queue);

impl Pe {
    /// Queues a collective that has no data.
    pub(super) fn step_on_stream(&self, on @ (team, _): OnStream, call: Call) -> Result<()> {
        // SAFETY: the call reads and writes no buffer.
        unsafe {
            match team.channel.nodes() {
                1 => self.queue_between_steps(on, call.into(), Work::Nothing, 0),
                _ => self.queue_proxy_request(on, call, [0; 6]),
            }
        }
    }

    /// Queues `work` between two steps, or a single step if there is no work. In a collect, this member
    /// gives `share` bytes.
    ///
    /// # Safety
    /// The work's ranges stay mapped on all members until the stream has run it.
    pub(super) unsafe fn queue_between_steps(
        &self,
        on: OnStream,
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
        unsafe { self.queue_in_order(on, sync, work) }
    }

    /// Queues a collective behind the team's previous one, even if that is on another stream. Outside a
    /// CUDA graph, each gets a per-team sequence number, and they run in that order.
    ///
    /// The stream itself waits for that number. Blocks that spun on it could hold the multiprocessors
    /// that the earlier stream needs, and an event after each call would slow a team that has one stream.
    ///
    /// # Safety
    /// The work's ranges stay mapped on all members until the stream has run it.
    pub(super) unsafe fn queue_in_order(
        &self,
        (team, queue): OnStream,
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
        // SAFETY: the team is linked, so its state is mapped. Its previous call, which is already queued,
        // writes the word at `completed`. The work's ranges stay mapped, as this function requires.
        let enqueue = || unsafe {
            if has_moved {
                queue.wait_for_word(completed, sync.turn)?;
            }
            gpu.run_collective(queue, sync, work, sync.has_turn && !has_moved)
        };
        // The other members would wait for this one for ever.
        enqueue().map_err(|error| self.job.abort_for(&error.on(self.me)))
    }
}
