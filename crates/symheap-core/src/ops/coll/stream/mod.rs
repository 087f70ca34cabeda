//! Queueing collectives on streams. Within a node each is one launch of a built-in kernel, whose
//! blocks synchronise with those of the other members.

mod collective;
mod packets;
mod pair;
mod plan;
mod program;
mod rails;
mod select;

use std::collections::BTreeMap;

pub(super) use collective::reduce_between_steps;
pub(super) use rails::Rails;
use symheap_device::abi::{
    self, Awaits, Channels, MAX_TEAMS, Packets, ProxyOp, RequestHeader, Task, Work, team_state,
};

use crate::base::Signature;
use crate::gpu::{LaunchConfig, Queue};
use crate::pe::{Argument, DeviceState, Pe, Staging};
use crate::team::{StreamOrder, TeamState, Topology};
use crate::{Result, lock};

/// One member's state while it queues a collective on a stream.
pub struct StreamCall<'a> {
    pub pe: &'a Pe,
    pub team: &'a TeamState,
    pub queue: &'a dyn Queue,
    pub signature: Signature,
}

/// A linked team's GPU, and its channels for collectives.
struct Linked<'a> {
    gpu: &'a DeviceState,
    /// Its limit of blocks is the number of channels.
    topology: Topology,
    channels: Channels,
}

impl StreamCall<'_> {
    /// The offset of the team's stream state in the control block.
    fn state(&self) -> usize {
        team_state(MAX_TEAMS + self.team.index)
    }

    /// The staging window, if the team's channels are there. The team is linked.
    fn staging<'a>(&self, gpu: &'a DeviceState) -> Option<&'a Staging> {
        gpu.topology(self.team)?.is_staged.then(|| self.pe.staging_for(gpu, self.team))
    }

    fn link(&self) -> Result<Linked<'_>> {
        let Self { pe, team, signature, .. } = *self;
        // A multi-node team's list of members may run into the room for its channels.
        let skipped = if team.channel.nodes() > 1 { 4 * abi::MAX_WORLD } else { 0 };
        let room = abi::STREAM_PAIRS - abi::STREAM_CHANNELS - skipped;
        let gpu = pe.link(team, signature.call)?;
        let topology = gpu.topology(team).expect("the team is linked");
        // A channel needs this much for the headers, and to stage the shortest chunks.
        let blocks = topology.blocks.min(room / (256 * team.channel.local().size())).max(1);
        let first = (self.state() + abi::STREAM_CHANNELS + skipped) as u32;
        let channels = Channels {
            team: pe.team_on_device(team, true)?,
            home: Channels::home(gpu.heap.segment),
            own: first,
            theirs: first,
            bytes: (room / blocks / 256 * 256) as u32,
            is_counted: false,
            admits: true,
            call: signature.call,
            digest: signature.digest(),
            collective_args: signature.collective_args(),
        };
        Ok(Linked { gpu, topology: Topology { blocks, ..topology }, channels })
    }

    /// Queues a collective that has no data.
    pub fn step(&self) -> Result<()> {
        if self.team.channel.nodes() > 1 {
            let work = Work::ProxyRequest(self.request(Awaits::Target, 0), [0; 7]);
            // SAFETY: the request names no buffer.
            return self.in_order(|gpu, _| unsafe { gpu.run(self.queue, work) });
        }
        let Linked { gpu, channels, .. } = self.link()?;
        let call = |is_counted, _| {
            let packets = packets::without_data(Channels { is_counted, ..channels });
            (LaunchConfig::new(1, 32), Packets { is_fenced: true, ..packets })
        };
        // SAFETY: the team is linked, and the call names no buffer.
        unsafe { self.launch(gpu, &[(channels.own, 1)], true, &[], call) }
    }

    /// The header of the team's proxy request `number` for this call.
    pub fn request(&self, awaits: Awaits, number: u32) -> RequestHeader {
        let (call, state) = (self.signature.call as u32, self.state() as u32);
        RequestHeader::of_team(ProxyOp::Collective, awaits, call, [state, number])
    }

    /// Has `enqueue` queue the work of a multi-node team's call, behind the team's earlier calls. It is
    /// given the address of a count, if the call must add 1 to that at its end, and may take it to do so.
    pub fn in_order(
        &self,
        enqueue: impl FnOnce(&DeviceState, &mut Option<usize>) -> Result<()>,
    ) -> Result<()> {
        let (&Self { pe, team, queue, .. }, Linked { gpu, .. }) = (self, self.link()?);
        // Such a team does not use the channels of its pairs.
        let order = (self.state() + abi::STREAM_PAIRS) as u32;
        let count = gpu.heap.segment + order as usize + Channels::FINISHED;
        let stream = self.uncaptured_stream()?;
        // SAFETY: the team is linked, so the count is mapped.
        let all = || unsafe {
            pe.pin_team_buffers(gpu, team.index)?;
            if self.take_turn(gpu, &mut lock(&team.stream_orders), stream, &[(order, 1)])? {
                // The call's first launch could otherwise start early, ahead of the wait.
                let work = Work::Store { at: 0, len: 0, words: [0; _] };
                gpu.start(queue, &LaunchConfig::new(1, 1), Task { work })?;
            }
            let mut count = stream.map(|_| count);
            enqueue(gpu, &mut count)?;
            count.map_or(Ok(()), |count| gpu.run(queue, Work::Count(count)))
        };
        // The other members would wait for this one for ever.
        all().map_err(|error| pe.job.abort_for(&error.on(pe.me)))
    }

    /// The id of the call's stream, unless a graph is capturing that.
    fn uncaptured_stream(&self) -> Result<Option<u64>> {
        (!self.queue.is_capturing()?).then(|| self.queue.id()).transpose()
    }

    /// Has the `stream` wait for the calls on other streams that had the channels in `uses` before.
    /// Returns whether there are any.
    ///
    /// # Safety
    /// The team is linked.
    unsafe fn take_turn(
        &self,
        gpu: &DeviceState,
        orders: &mut BTreeMap<u32, StreamOrder>,
        stream: Option<u64>,
        uses: &[(u32, usize)],
    ) -> Result<bool> {
        let mut waits = false;
        for &(first, blocks) in uses {
            let order = orders.entry(first).or_default();
            if order.last_use.replace(stream) != Some(stream) {
                self.pe.teams.numbers.streams.note(self.team.index, first, stream);
            }
            if stream.is_none() {
                continue;
            }
            if order.last_stream.is_some_and(|last| Some(last) != stream) {
                let count = gpu.heap.segment + first as usize + Channels::FINISHED;
                // SAFETY: the team is linked, so the count is mapped, and launches that are already
                // queued bring it to the value awaited.
                unsafe { self.queue.wait_for_word(count, order.blocks) }?;
                waits = true;
            }
            order.blocks = order.blocks.wrapping_add(blocks as u32);
            order.last_stream = stream;
        }
        Ok(waits)
    }

    /// Queues a launch behind the earlier ones that use the same channels, even if those are on other
    /// streams. `uses` has the offset of each first channel and the number of blocks on it. The work
    /// `before` comes just ahead of the launch. `call` is told whether the launch is counted, and on
    /// how many streams this PE may have calls at once.
    ///
    /// Outside a CUDA graph, each block adds itself to a count when it ends, and a launch on another
    /// stream than the last waits for that count. The stream itself waits: blocks that spun could hold
    /// the multiprocessors that the earlier stream needs, and an event after each call would slow a
    /// team that has one stream.
    ///
    /// # Safety
    /// The team is linked, and the kernel's requirements hold until the stream has run it.
    unsafe fn launch<A: Argument>(
        &self,
        gpu: &DeviceState,
        uses: &[(u32, usize)],
        mut starts_early: bool,
        before: &[Work],
        call: impl FnOnce(bool, usize) -> (LaunchConfig, A),
    ) -> Result<()> {
        let Self { pe, team, queue, .. } = *self;
        let stream = self.uncaptured_stream()?;
        let (mut orders, streams) = (lock(&team.stream_orders), &pe.teams.numbers.streams);
        let handle = self.staging(gpu).map_or(gpu.builtin_handle(), |staging| staging.handle);
        // SAFETY: the requirements are this function's.
        let enqueue = || unsafe {
            starts_early &= !self.take_turn(gpu, &mut orders, stream, uses)?;
            before.iter().try_for_each(|&work| gpu.run(queue, work))?;
            let (launch, argument) = call(stream.is_some(), streams.count());
            // It may begin while the stream's previous kernel is ending, which halves the time from
            // launch to launch on a shared GPU.
            gpu.start_as(handle, queue, &LaunchConfig { starts_early, ..launch }, argument)
        };
        // The other members would wait for this one for ever.
        enqueue().map_err(|error| pe.job.abort_for(&error.on(pe.me)))
    }
}
