//! Stream-ordered calls of a multi-node team: how the host encodes each as proxy requests, and how
//! the proxy thread runs those. A request has all of its call's arguments, so a graph can replay it.

use symheap_device::abi::{Awaits, Call, MAX_TEAMS, RequestHeader, Rows, SlotCall, Work};

use super::host::HostCall;
use super::proxy::{damaged, run_selected};
use super::rail::Piece;
use super::rendezvous::{self, Half};
use super::stream::Rails;
use super::{
    Alltoallv, Collective, Counts, Message, Pattern, StreamCall, eager, for_kernel, rail, uneven,
};
use crate::Result;
use crate::base::Signature;
use crate::ops::{CopyPath, KernelCopies};
use crate::pe::{DeviceState, Pe, TeamBuffers};
use crate::team::Channel;

/// The peer of a send or a receive that is not made.
const NONE: usize = usize::MAX;
/// The arguments of an `alltoallv` that one request carries. Its first word says if more follow.
const CARRIED: usize = 6;

/// Up to this size, one block fills and empties a slot in less time than two more launches take.
const ONE_BLOCK_BYTES: usize = 32 << 10;

/// How the proxy runs a collective on data. It is the request's last word.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// As a host collective, whose copies the waiting kernel makes.
    OnBuffers,
    /// As a host collective on the team's slots, which kernels fill and empty.
    OnSlots,
    /// It opens a call by rails, whose arguments the members compare.
    Opening,
    /// A piece of a call by [rails](rail).
    OnRail(Piece),
}

impl Mode {
    const ALL: [Self; 5] = [
        Self::OnBuffers,
        Self::OnSlots,
        Self::Opening,
        Self::OnRail(Piece::Combined),
        Self::OnRail(Piece::Uncombined),
    ];

    /// The words of the request for `call`.
    pub fn encode(self, call: &Collective) -> [usize; 7] {
        let [a, b, c, d, e, f] = call.encode();
        let code = Self::ALL.iter().position(|&mode| mode == self).expect("all are listed");
        [a, b, c, d, e, f, code]
    }
}

/// The size of the sources of all members together.
pub fn total_bytes(call: &Collective, members: usize) -> usize {
    let senders = if matches!(call.pattern, Pattern::Broadcast { .. }) { 1 } else { members };
    call.extents(members)[1].saturating_mul(senders)
}

/// # Safety
/// The call is checked, and its buffers stay mapped until the stream has run it.
pub unsafe fn queue_collective(stream: &StreamCall, call: &Collective) -> Result<()> {
    // SAFETY: both parts lie within the call's buffers, which stay mapped, as this function requires.
    stream.in_order(|gpu, counter| unsafe {
        let buffers = stream.pe.team_buffers(stream.team.index);
        let Some(rails) = Rails::new(stream, gpu, call) else {
            return queue_whole(stream, (gpu, buffers), call, counter);
        };
        rails.queue(gpu, buffers)?;
        let (dst, src) = (call.dst + rails.bytes, call.src + rails.bytes);
        match call.count - rails.bytes / call.size {
            0 => Ok(()),
            count => queue_whole(
                stream,
                (gpu, buffers),
                &Collective { dst, src, count, ..*call },
                counter,
            ),
        }
    })
}

/// Queues a call as a single request. Kernels pass its data through the slots if it fits, which takes
/// less time than the proxy's calls to the driver.
///
/// # Safety
/// As for [`queue_collective`], and the stream has its turn.
unsafe fn queue_whole(
    stream: &StreamCall,
    (gpu, buffers): (&DeviceState, TeamBuffers),
    call: &Collective,
    counter: &mut Option<usize>,
) -> Result<()> {
    let (channel, [input, output]) = (&stream.team.channel, buffers.slots(0));
    let [to, from] = call.extents_on(channel.members.size(), channel.rank);
    let is_dense = !matches!(call.pattern, Pattern::Collect { .. } | Pattern::Alltoalls(_));
    let has_source =
        !matches!(call.pattern, Pattern::Broadcast { root, .. } if root != channel.rank);
    // SAFETY: each copy is within a buffer of the call and a slot, which no earlier call still uses.
    unsafe {
        let header = stream.request(Awaits::Target, 0);
        let request = |words| gpu.run(stream.queue, Work::ProxyRequest(header, words));
        let copy = |dst, src, bytes| match bytes {
            0 => Ok(()),
            _ => gpu.run(stream.queue, Work::Copy(Rows::contiguous(dst, src, bytes))),
        };
        if !is_dense || to.max(from) > TeamBuffers::SLOT {
            return queue_on_buffers(stream, gpu, Mode::OnBuffers.encode(call), counter);
        }
        let on_slots = Collective::new(call.pattern, [output, input], call.count, call.size);
        let (words, from) = (Mode::OnSlots.encode(&on_slots), if has_source { from } else { 0 });
        if to.max(from) <= ONE_BLOCK_BYTES {
            let (copies, count) =
                ([[input, call.src, from], [call.dst, output, to]], counter.take());
            let call = SlotCall { header, words, copies, asked: 0, count: count.unwrap_or(0) };
            return gpu.run_slot_call(stream.queue, call);
        }
        copy(input, call.src, from)?;
        request(words)?;
        copy(call.dst, output, to)
    }
}

/// Queues a request whose kernel makes the proxy's [copies](KernelCopies).
///
/// # Safety
/// The buffers that `words` name stay mapped until the stream has run it, and the stream has its turn.
unsafe fn queue_on_buffers(
    stream: &StreamCall,
    gpu: &DeviceState,
    words: [usize; 7],
    counter: &mut Option<usize>,
) -> Result<()> {
    let call = SlotCall {
        header: stream.request(Awaits::Target, 0),
        words,
        copies: [[0; 3]; 2],
        asked: stream.pe.team_buffers(stream.team.index).asked_copy(),
        count: counter.take().unwrap_or(0),
    };
    // SAFETY: the request's buffers stay mapped, as this function requires.
    unsafe { gpu.run_slot_call(stream.queue, call) }
}

/// # Safety
/// As for [`queue_collective`].
pub unsafe fn queue_alltoallv(stream: &StreamCall, call: &Alltoallv) -> Result<()> {
    let mut list = vec![call.dst, call.room, call.src, call.len, call.size];
    match call.counts {
        Counts::Host { send, recv } => list.extend([&[0], send, recv].concat()),
        Counts::Device { send, recv } => list.extend([1, send, recv]),
    }
    let last = list.len().div_ceil(CARRIED) - 1;
    list.chunks(CARRIED).enumerate().try_for_each(|(index, chunk)| {
        let mut words = [usize::from(index < last), 0, 0, 0, 0, 0, 0];
        words[1..=chunk.len()].copy_from_slice(chunk);
        // SAFETY: the operands stay mapped, as this function requires.
        stream.in_order(|gpu, counter| unsafe { queue_on_buffers(stream, gpu, words, counter) })
    })
}

/// # Safety
/// As for [`queue_collective`].
pub unsafe fn queue_messages(
    stream: &StreamCall,
    send: Option<Message>,
    recv: Option<Message>,
) -> Result<()> {
    let [[a, b, c], [d, e, f]] =
        [send, recv].map(|half| half.map_or([0, 0, NONE], |half| [half.at, half.bytes, half.peer]));
    let words = [a, b, c, d, e, f, 0];
    // SAFETY: the buffers stay mapped, as this function requires.
    stream.in_order(|gpu, counter| unsafe { queue_on_buffers(stream, gpu, words, counter) })
}

impl Pe {
    /// Has the other nodes check that they make the call with this `signature` too.
    pub(super) fn begin_comparison(&self, channel: &Channel, signature: Signature) -> Result<()> {
        let net = self.net.as_ref().expect("the team spans nodes");
        self.teams.comparisons.begin(net, channel, signature)
    }
}

/// What the thread that runs a team's requests keeps from one to the next.
#[derive(Default)]
pub struct StreamWorker {
    /// The arguments of an `alltoallv` so far.
    list: Vec<usize>,
    /// The latest call by rails.
    opened: Option<Signature>,
}

impl StreamWorker {
    /// Runs a stream's request, on the `channel` of the team's proxy threads.
    ///
    /// # Safety
    /// The words are those of a request that this module has queued. The stream waits for it, so its
    /// buffers stay mapped.
    pub unsafe fn run(
        &mut self,
        pe: &Pe,
        channel: &Channel,
        (call, header): (Call, RequestHeader),
        words: [usize; 7],
    ) -> Result<()> {
        let buffers = pe.team_buffers(header.state() - MAX_TEAMS);
        let path = CopyPath::Kernel(KernelCopies { pe, header, buffers });
        // SAFETY: the host has checked each call, and its buffers stay mapped, as this function requires.
        unsafe {
            match call {
                Call::Sync | Call::Barrier | Call::Refused => {
                    pe.begin_comparison(channel, call.into())?;
                    for_kernel(pe, channel, call, words)
                }
                Call::SendRecv => {
                    let [send, recv] = [0, 3].map(|k| {
                        (words[k + 2] != NONE)
                            .then(|| Half::contiguous(words[k], words[k + 1], words[k + 2]))
                    });
                    rendezvous::exchange(
                        &HostCall::new(pe, channel, path, call.into()),
                        1,
                        send,
                        recv,
                    )
                }
                Call::Alltoallv => {
                    self.list.extend(&words[1..=CARRIED]);
                    if words[0] != 0 {
                        return Ok(());
                    }
                    let list = std::mem::take(&mut self.list);
                    let call =
                        decode_alltoallv(&list, channel.members.size()).ok_or_else(damaged)?;
                    pe.begin_comparison(channel, call.signature())?;
                    uneven::run(&mut HostCall::new(pe, channel, path, call.signature()), &call)
                }
                _ => self.run_on_data(pe, channel, path, call, words),
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_on_data(
        &mut self,
        pe: &Pe,
        channel: &Channel,
        path: CopyPath,
        call: Call,
        words: [usize; 7],
    ) -> Result<()> {
        let members = channel.members.size();
        let call = Collective::decode(call, words).ok_or_else(damaged)?;
        let (mode, signature) = (*Mode::ALL.get(words[6]).ok_or_else(damaged)?, call.signature(0));
        // SAFETY: the host has checked the call, and has chosen the mode for its buffers.
        unsafe {
            match mode {
                Mode::OnRail(piece) => {
                    return rail::run(
                        pe,
                        channel,
                        self.opened.ok_or_else(damaged)?,
                        (&call, piece),
                    );
                }
                Mode::OnSlots if eager::suits(&call, members) => {
                    return eager::run(pe, channel, &call);
                }
                _ => pe.begin_comparison(channel, signature)?,
            }
            if mode == Mode::Opening {
                self.opened = Some(signature);
                return channel
                    .inter_node
                    .as_ref()
                    .ok_or_else(damaged)?
                    .local
                    .enter()
                    .barrier(signature);
            }
            let path = if mode == Mode::OnSlots { CopyPath::Cpu } else { path };
            // A peer's puts would need the driver, so the destination counts as private.
            run_selected(&mut HostCall::new(pe, channel, path, signature), &call, false, false)
        }
    }
}

fn decode_alltoallv(list: &[usize], members: usize) -> Option<Alltoallv<'_>> {
    let (&[dst, room, src, len, size, on_device], rest) = list.split_first_chunk()?;
    let counts = match on_device {
        0 => Counts::Host { send: rest.get(..members)?, recv: rest.get(members..2 * members)? },
        _ => Counts::Device { send: *rest.first()?, recv: *rest.get(1)? },
    };
    Some(Alltoallv { dst, room, src, len, size, is_symmetric: [false; 2], counts })
}
