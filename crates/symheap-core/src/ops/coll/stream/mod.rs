//! Queueing collectives on streams. Within a node each is one launch of a built-in kernel, whose
//! blocks synchronise with those of the other members.

mod collective;
mod packets;
mod pair;
mod plan;
mod program;
mod select;

pub(super) use collective::reduce_between_steps;
use symheap_device::abi::{
    self, Channels, MAX_TEAMS, Packets, ProxyOp, RequestHeader, Task, Work, team_state,
};

use crate::base::Signature;
use crate::gpu::{LaunchConfig, Queue};
use crate::pe::{Argument, DeviceState, Pe, Staging};
use crate::team::{TeamState, Topology};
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
        let is_staged = self.team.channel.nodes() == 1 && gpu.topology(self.team)?.is_staged;
        is_staged.then(|| self.pe.staging_for(gpu, self.team))
    }

    fn link(&self) -> Result<Linked<'_>> {
        const ROOM: usize = abi::STREAM_PAIRS - abi::STREAM_CHANNELS;
        let Self { pe, team, signature, .. } = *self;
        let gpu = pe.link(team, signature.call)?;
        let topology = gpu.topology(team).expect("the team is linked");
        // A channel needs this much for the headers, and to stage the shortest chunks.
        let blocks = topology.blocks.min(ROOM / (256 * team.members().size())).max(1);
        let first = (self.state() + abi::STREAM_CHANNELS) as u32;
        let channels = Channels {
            team: pe.team_on_device(team, true)?,
            home: Channels::home(gpu.heap.segment),
            own: first,
            theirs: first,
            bytes: (ROOM / blocks / 256 * 256) as u32,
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
            // SAFETY: the request names no buffer.
            return unsafe { self.by_proxy([0; 6]) };
        }
        let Linked { gpu, channels, .. } = self.link()?;
        let call = |is_counted, _| {
            let packets = packets::without_data(Channels { is_counted, ..channels });
            (LaunchConfig::new(1, 32), Packets { is_fenced: true, ..packets })
        };
        // SAFETY: the team is linked, and the call names no buffer.
        unsafe { self.launch(gpu, &[(channels.own, 1)], true, &[], call) }
    }

    /// Queues a request for the proxy thread to make the call, with
    /// [encoded](super::Collective::encode) arguments.
    ///
    /// # Safety
    /// The buffers that the arguments name stay mapped until the stream has run the request.
    pub unsafe fn by_proxy(&self, [a, b, c, d, e, f]: [usize; 6]) -> Result<()> {
        let Linked { gpu, channels, .. } = self.link()?;
        let (call, state) = (self.signature.call as u32, self.state() as u32);
        let request = RequestHeader::new(ProxyOp::Collective, [call, 0], state);
        let work = Work::ProxyRequest(request, [a, b, c, d, e, f, 0]);
        // A multi-node team's list of members may run into its channels, but not into its pairs'.
        let order = channels.own + (abi::STREAM_PAIRS - abi::STREAM_CHANNELS) as u32;
        let count = gpu.heap.segment + order as usize + Channels::FINISHED;
        let task = |is_counted, _| {
            (LaunchConfig::new(1, 1), Task { work, finished: if is_counted { count } else { 0 } })
        };
        // SAFETY: the team is linked, and the request's buffers stay mapped, as this function
        // requires.
        unsafe { self.launch(gpu, &[(order, 1)], true, &[], task) }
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
        let stream = (!queue.is_capturing()?).then(|| queue.id()).transpose()?;
        let (mut orders, streams) = (lock(&team.stream_orders), &pe.teams.numbers.streams);
        let handle = self.staging(gpu).map_or(gpu.builtin_handle(), |staging| staging.handle);
        // SAFETY: the team is linked, so the counts are mapped, and launches that are already queued
        // bring them to the values awaited. The rest is this function's requirement.
        let enqueue = || unsafe {
            for &(first, blocks) in uses {
                let order = orders.entry(first).or_default();
                if order.last_use.replace(stream) != Some(stream) {
                    streams.note(team.index, first, stream);
                }
                if stream.is_none() {
                    continue;
                }
                if order.last_stream.is_some_and(|last| Some(last) != stream) {
                    queue.wait_for_word(
                        gpu.heap.segment + first as usize + Channels::FINISHED,
                        order.blocks,
                    )?;
                    starts_early = false;
                }
                order.blocks = order.blocks.wrapping_add(blocks as u32);
                order.last_stream = stream;
            }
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
