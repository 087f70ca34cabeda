//! The launches of the collectives that move data within a node.

use symheap_device::abi::{
    self, Bulk, Call, Channels, CollectiveArgs, Lengths, Packets, Program, Ranks, Rows, Spread,
    Work,
};

use super::plan::{self, Plan};
use super::program::{fit, spare_the_cache};
use super::select::{Choice, Situation, select};
use super::{Linked, StreamCall, packets};
use crate::base::settings::StreamAlgorithm::{Direct, OneShot, Staged, TwoShot};
use crate::base::{ReduceOp, mix};
use crate::gpu::{LaunchConfig, Queue};
use crate::ops::{Alltoallv, Collective, Counts, Pattern};
use crate::pe::DeviceState;
use crate::{Result, device};

/// A call that moves up to this many bytes on a member overlaps with its neighbours in the stream. A
/// longer one would gain little, and lose when its blocks go to multiprocessors that are in use.
const MAX_OVERLAPPED: usize = 4 << 20;
/// The part of its staging buffer that a block uses if a call has more than [`FEW_BLOCKS`] on one GPU.
/// The staged data of all members then stays in the L2 cache. The 4 KiB are for the margins of slots.
const SHORT_STAGING: usize = (192 + 4) << 10;
const FEW_BLOCKS: usize = 64;

impl StreamCall<'_> {
    /// The number of members on this node, and this one's rank among them.
    fn size_and_rank(&self) -> (usize, usize) {
        (self.team.channel.local().size(), self.team.channel.local_rank())
    }

    /// The offset in this PE's segment of the buffer at `at`, if the peers may access it. Host memory
    /// is staged instead, so that each byte crosses the bus once.
    pub(super) fn offset(&self, gpu: &DeviceState, at: usize, is_symmetric: bool) -> Option<u64> {
        let is_staged =
            self.pe.process.settings.algorithm == Some(Staged) || self.staging(gpu).is_some();
        (is_symmetric && self.pe.is_device(at) && !is_staged)
            .then(|| (at - gpu.heap.segment) as u64)
    }

    /// Queues a collective of the members on this node. `steps` are the distances between the blocks of
    /// the destination and of the source, if those have gaps.
    ///
    /// # Safety
    /// The call is checked, and its buffers stay mapped until the stream has run it.
    pub unsafe fn spaced_collective(
        &self,
        call: &Collective,
        steps: [Option<usize>; 2],
        overlaps: bool,
    ) -> Result<()> {
        let Linked { gpu, topology, channels } = self.link()?;
        let (team, wanted) = (self.size_and_rank(), self.pe.process.settings.algorithm);
        let Choice { algorithm, plan, blocks, span } =
            select(call, steps, Situation { team, topology, channels: &channels, wanted });
        // Members whose settings differ may have picked different protocols.
        let protocol = if algorithm == Staged { Direct } else { algorithm };
        let digest = (mix([channels.digest.into(), protocol as u64]) >> 32) as u32;
        let admits = plan.bytes.saturating_mul(team.0) <= MAX_OVERLAPPED;
        let channels = Channels { digest, admits, ..channels };
        if matches!(algorithm, OneShot | TwoShot) {
            let call = |is_counted, streams| {
                let most = gpu.most_threads(topology.blocks, streams);
                let call = packets::of(&plan, Channels { is_counted, ..channels }, span, most);
                // The headers get a warp of their own if there is room for it.
                let launch = LaunchConfig::new(blocks, most.min(call.workers as usize + 32));
                (launch, Packets { reads_first: overlaps, ..call })
            };
            // SAFETY: the hops are within the call's buffers, which stay mapped, and fit the channels.
            return unsafe { self.launch(gpu, &[(channels.own, blocks)], admits, &[], call) };
        }
        // With the short buffer at the start of the long one, the peers would overwrite a part that
        // this member still needs, or the other way round.
        let is_displaced = overlaps
            && call.dst == call.src
            && team.1 != 0
            && matches!(call.pattern, Pattern::Fcollect | Pattern::ReduceScatter(_));
        let offsets = [(call.dst, call.is_symmetric[0]), (call.src, call.is_symmetric[1])].map(
            |(at, is_symmetric)| {
                self.offset(gpu, at, is_symmetric && algorithm == Direct && !is_displaced)
            },
        );
        let bulk = match call.pattern {
            Pattern::Collect { room } => {
                let (dst, src) = ([call.dst, room], [call.src, plan.bytes]);
                let counts =
                    abi::Counts { lengths: Lengths::Whole, dst, src, ..abi::Counts::EQUAL };
                of_unequal_parts(gpu, channels, &Plan { dst_step: 0, ..plan }, counts, offsets[0])
            }
            _ => {
                let is_crowded = topology.is_shared && blocks * team.0 > FEW_BLOCKS;
                let most = if is_crowded { SHORT_STAGING } else { usize::MAX };
                let room = gpu.staging_buffers().1.min(most);
                let bulk = of_equal_parts(gpu, channels, &plan, [span, room], offsets);
                Bulk { counts: abi::Counts { size: call.size, ..bulk.counts }, ..bulk }
            }
        };
        // SAFETY: the programs are within the call's buffers, which stay mapped.
        unsafe { self.launch_bulk(gpu, bulk, [blocks, topology.blocks], &[]) }
    }

    /// Queues an all-to-all of unequal parts of a team on one node.
    ///
    /// # Safety
    /// As for [`spaced_collective`](Self::spaced_collective).
    pub unsafe fn alltoallv(&self, call: &Alltoallv) -> Result<()> {
        let Linked { gpu, topology, channels } = self.link()?;
        let (team, [room, len]) = (self.size_and_rank(), call.extents());
        let (lengths, send, recv, stores) = match call.counts {
            Counts::Device { send, recv } => (Lengths::Written, send, recv, Vec::new()),
            Counts::Host { send, recv } => {
                // They travel as the arguments of launches, which a graph keeps.
                let at = gpu.heap.segment + self.state() + abi::STREAM_COUNTS;
                let counts = [send, recv].concat();
                let store = |(i, piece): (usize, &[usize])| Work::Store {
                    at: at + 8 * Work::STORED_WORDS * i,
                    len: piece.len(),
                    words: std::array::from_fn(|k| piece.get(k).map_or(0, |&count| count as u64)),
                };
                let stores = counts.chunks(Work::STORED_WORDS).enumerate().map(store).collect();
                (Lengths::Expected, at, at + 8 * team.0, stores)
            }
        };
        let (dst, src) = ([call.dst, room], [call.src, len]);
        let counts = abi::Counts { lengths, send, recv, size: call.size, dst, src };
        let plan = Plan::among_all(team, [call.dst, call.src], 0);
        let channels = Channels { admits: room.max(len) <= MAX_OVERLAPPED, ..channels };
        let bulk = of_unequal_parts(
            gpu,
            channels,
            &plan,
            counts,
            self.offset(gpu, call.dst, call.is_symmetric[0]),
        );
        // SAFETY: the kernel checks the counts against both buffers, which stay mapped.
        unsafe { self.launch_bulk(gpu, bulk, [topology.blocks; 2], &stores) }
    }

    /// Launches `blocks` blocks, in a team whose calls may have `limit`.
    ///
    /// # Safety
    /// The ranges that `bulk` names stay mapped until the stream has run it.
    unsafe fn launch_bulk(
        &self,
        gpu: &DeviceState,
        mut bulk: Bulk,
        [blocks, limit]: [usize; 2],
        before: &[Work],
    ) -> Result<()> {
        if !bulk.channels.admits {
            bulk.programs = bulk.programs.map(spare_the_cache);
        }
        let call = |is_counted, streams| {
            let (threads, members) = (gpu.most_threads(limit, streams), self.size_and_rank().0);
            let channels = Channels { is_counted, ..bulk.channels };
            (bulk_launch(blocks, threads, members), Bulk { channels, ..bulk })
        };
        // SAFETY: the team is linked, the launch has room for the table, and the ranges stay mapped.
        unsafe {
            self.launch(gpu, &[(bulk.channels.own, blocks)], bulk.channels.admits, before, call)
        }
    }
}

/// A launch of the bulk protocol in a team of `members`.
pub fn bulk_launch(blocks: usize, threads: usize, members: usize) -> LaunchConfig {
    LaunchConfig { shared_bytes: abi::table_bytes(members), ..LaunchConfig::new(blocks, threads) }
}

/// The argument of a launch of two programs, whose blocks each handle up to `span` bytes of a part, and
/// use `room` bytes of a staging buffer. The first has a `margin` in each slot.
fn bulk(
    gpu: &DeviceState,
    channels: Channels,
    plan: &Plan,
    [first, second]: [Program; 2],
    [span, room, margin]: [usize; 3],
) -> Bulk {
    Bulk {
        channels,
        presumed: [0; 2],
        span,
        gaps: plan.gaps,
        buffers: gpu.staging_buffers().0 as u32,
        scratch_chunk: fit(second, usize::MAX, channels.scratch_bytes() as usize, 0).schedule.chunk,
        reduction: plan.reduction,
        counts: abi::Counts::EQUAL,
        programs: [fit(first, span, room, margin), fit(second, span, room, 0)],
    }
}

/// The launch of a plan whose buffers have these `offsets` in the segment, if they are symmetric.
fn of_equal_parts(
    gpu: &DeviceState,
    channels: Channels,
    plan: &Plan,
    [span, room]: [usize; 2],
    offsets: [Option<u64>; 2],
) -> Bulk {
    let (second, reaches) = (plan.staged([0; 2]), plan.reaches());
    let needed = [0, 1].map(|i| if reaches[i] { offsets[i] } else { Some(0) });
    // Staged data keeps the alignment of the buffers, if a slot has room to spare.
    let is_roomy = room >= 1024 * second.schedule.slots as usize && plan.gaps == [0; 2];
    let skews = [plan.dst, plan.src].map(|at| if is_roomy { at % 16 } else { 0 });
    let (first, presumed, margin) = match needed {
        // An offset in the segment is never as small as a skew.
        [Some(dst), Some(src)] => (plan.direct(), [dst, src], 0),
        _ if skews == [0; 2] => (second, [0; 2], 0),
        _ => (plan.staged(skews), skews.map(|skew| skew as u64), 128),
    };
    Bulk { presumed, ..bulk(gpu, channels, plan, [first, second], [span, room, margin]) }
}

/// The launch of an exchange of unequal parts, whose destination has this `offset` if it is symmetric.
pub fn of_unequal_parts(
    gpu: &DeviceState,
    channels: Channels,
    plan: &Plan,
    counts: abi::Counts,
    offset: Option<u64>,
) -> Bulk {
    let [direct, staged] = plan.unequal(counts.lengths != Lengths::Whole, gpu.heap.segment);
    // A member that receives nothing lets the others decide.
    let is_direct = offset.is_some() || counts.dst[1] == 0;
    let programs = [if is_direct { direct } else { staged }, staged];
    Bulk {
        presumed: [is_direct.into(), offset.unwrap_or(0)],
        counts,
        ..bulk(gpu, channels, plan, programs, [usize::MAX, gpu.staging_buffers().1, 0])
    }
}

/// Queues the reduction of `part` of the members of `team`, whose hosts synchronise before and after.
///
/// # Safety
/// Both ranges are aligned and mapped on all members until it has run, and kernels have `op`.
pub unsafe fn reduce_between_steps(
    (gpu, queue): (&DeviceState, &dyn Queue),
    team: device::Team,
    op: &ReduceOp,
    (spread, receivers): (Spread, Ranks),
    Rows { dst, src, bytes, .. }: Rows,
) -> Result<()> {
    let (info, members) = (gpu.backend.info(), team.n_pes());
    // No block waits for another PE, so the whole GPU can take part.
    let most = if info.is_emulated() { 3 } else { 2 * info.multiprocessors };
    let blocks = bytes.div_ceil(8 << 10).clamp(1, most);
    let plan = Plan {
        owners: Ranks::only(team.my_pe() as u32),
        receivers,
        reduction: plan::reduction(op, spread, members),
        ..Plan::among_all((members, team.my_pe()), [dst, src], bytes)
    };
    let channels = Channels {
        team,
        home: Channels::home(gpu.heap.segment),
        own: 0,
        theirs: 0,
        bytes: 0,
        is_counted: false,
        admits: false,
        call: Call::Reduce,
        digest: 0,
        collective_args: CollectiveArgs::NONE,
    };
    let bulk = bulk(
        gpu,
        channels,
        &plan,
        [plan.between_steps(); 2],
        [Bulk::span(bytes, blocks as u32), gpu.staging_buffers().1, 0],
    );
    // SAFETY: the ranges stay mapped, as this function requires, and the launch has room for the table.
    unsafe { gpu.start(queue, &bulk_launch(blocks, gpu.most_threads(0, 0), members), bulk) }
}
