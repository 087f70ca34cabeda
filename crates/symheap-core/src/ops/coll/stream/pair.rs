//! The launch of a send and a receive within a node. Each is an exchange in a team of two, on
//! channels that only this ordered pair of members uses.

use symheap_device::abi::{
    self, Bulk, Call, Channels, CollectiveArgs, Lengths, MAX_TEAMS, Ranks, Rows, SendRecv, Work,
};

use super::StreamCall;
use super::collective::{bulk_launch, of_unequal_parts};
use super::plan::Plan;
use crate::base::mix;
use crate::ops::Message;
use crate::pe::DeviceState;
use crate::{Result, device};

const ROOM: usize = abi::STREAM_BYTES - abi::STREAM_PAIRS;
/// The most blocks of a message.
const MOST_BLOCKS: usize = 16;
/// A block is worth this much of a message.
const BYTES_PER_BLOCK: usize = 16 << 10;

impl StreamCall<'_> {
    /// Queues a send, a receive, or both, in a team on one node.
    ///
    /// # Safety
    /// The messages are checked, the team is linked, and their buffers stay mapped until the stream has run the call.
    pub unsafe fn send_recv(&self, send: Option<Message>, recv: Option<Message>) -> Result<()> {
        let Self { pe, team, queue, .. } = *self;
        if let Some((send, recv)) =
            send.zip(recv).filter(|(send, _)| send.peer == team.channel.rank)
        {
            // SAFETY: both buffers have the message's size, and stay mapped.
            return unsafe {
                pe.gpu()?.run(queue, Work::Copy(Rows::contiguous(recv.at, send.at, send.bytes)))
            };
        }
        let gpu = pe.gpu()?;
        let limit = gpu.topology(team).expect("the team is linked").blocks;
        let halves = [self.message(gpu, limit, send, true), self.message(gpu, limit, recv, false)];
        let uses = halves.map(|(bulk, blocks)| (bulk.channels.own, blocks));
        let uses = &uses[usize::from(send.is_none())..1 + usize::from(recv.is_some())];
        let call = |is_counted, streams| {
            let messages = halves.map(|(bulk, _)| Bulk {
                channels: Channels { is_counted, ..bulk.channels },
                ..bulk
            });
            let launch =
                bulk_launch(halves[0].1 + halves[1].1, gpu.most_threads(limit, streams), 2);
            (launch, SendRecv { messages, blocks: halves.map(|(_, blocks)| blocks as u32) })
        };
        if uses.is_empty() {
            return Ok(());
        }
        // SAFETY: the team is linked, the launch has room for the table, and the buffers stay mapped.
        unsafe { self.launch(gpu, uses, true, &[], call) }
    }

    /// This member's side of a message and its number of blocks, in a team whose calls may have `limit`.
    /// If there is no message, it gets no blocks.
    fn message(
        &self,
        gpu: &DeviceState,
        limit: usize,
        message: Option<Message>,
        sends: bool,
    ) -> (Bulk, usize) {
        let Self { pe, team, .. } = *self;
        let (members, rank) = (team.members().size(), team.channel.rank);
        let Message { at, bytes, peer, is_symmetric } =
            message.unwrap_or(Message { at: 0, bytes: 0, peer: rank, is_symmetric: false });
        let lanes = (ROOM / (2 * members * 1024)).min(limit / 2).clamp(1, MOST_BLOCKS);
        let channel_bytes = ROOM / (2 * members * lanes) / 128 * 128;
        let first = |peer: usize, sends: bool| {
            (self.state()
                + abi::STREAM_PAIRS
                + (2 * peer + usize::from(sends)) * lanes * channel_bytes) as u32
        };
        let pes =
            if sends { [rank, peer] } else { [peer, rank] }.map(|rank| team.members().pes()[rank]);
        let [from, to] = pes.map(|member| pe.job.local_rank(member) as isize);
        let (own_rank, index) = (usize::from(!sends), MAX_TEAMS + team.index);
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, lanes);
        let channels = Channels {
            // SAFETY: both are PEs of this node, which have reset the team's state.
            team: unsafe { device::Team::new((pes[0], to - from), 2, own_rank, index, [false; 2]) },
            home: Channels::home(gpu.heap.segment),
            own: first(peer, sends),
            theirs: first(rank, !sends),
            bytes: channel_bytes as u32,
            is_counted: false,
            admits: false,
            call: Call::SendRecv,
            digest: (mix([bytes as u64]) >> 32) as u32,
            collective_args: CollectiveArgs::moving(bytes, 1, 0),
        };
        let (senders, owners) = (Ranks::only(0), Ranks::only(1));
        let plan = Plan {
            senders,
            owners,
            receivers: owners,
            ..Plan::among_all((2, own_rank), [at; 2], bytes)
        };
        // The kernel checks the sender's count against the sender's destination too, and never uses that.
        let (dst, src) = if sends { ([at, bytes], [at, bytes]) } else { ([at, bytes], [0, 0]) };
        let counts = abi::Counts { lengths: Lengths::Whole, dst, src, ..abi::Counts::EQUAL };
        let offset = if sends { Some(0) } else { self.offset(gpu, at, is_symmetric) };
        (
            of_unequal_parts(gpu, channels, &plan, counts, offset),
            if message.is_some() { blocks } else { 0 },
        )
    }
}
