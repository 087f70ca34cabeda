//! The protocol for small calls, like NCCL's LL: each member pushes flagged packets from its source
//! to the peers' channels, and polls its own for theirs.
//!
//! Each 8-byte word of a packet has the epoch next to 4 bytes of data, so no fence is needed, and
//! the buffers may be any memory. The last warp exchanges the headers meanwhile, which checks the
//! call and keeps every member from getting two calls ahead.

use super::argument::{Argument, field};
use super::channel::{Channel, Channels, data_of, packet, staleness, thread_rank, threads};
use super::operator::{BATCH, Reduction};
use super::program::Ranks;
use super::unit::{load_word, store_word};
use crate::abi::{Awaited, PACKET_BYTES, PAYLOAD};
use crate::arch::{self, Bits, Global, Load, Relaxed, Store, WARP};
use crate::{Param, Pe, poll, thread};

/// Parts of a buffer, and the slots of a channel that their packets go to or come from.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Hop {
    /// The address of the first part.
    pub at: usize,
    /// The member of each part.
    pub ranks: Ranks,
    /// The bytes from one part to the next.
    pub step: u32,
    /// The size of a part.
    pub bytes: u32,
    /// The size of the buffer, at whose end the last parts are cut short.
    pub total: u32,
    /// The slot that a part is sent to, or that the first one arrives in.
    pub slot: u32,
}

impl Hop {
    /// A hop that moves nothing.
    pub const NONE: Self = Self { at: 0, ranks: Ranks::NONE, step: 0, bytes: 0, total: 0, slot: 0 };
}

/// The argument of a launch of the kernel for small calls. Its three hops come in this order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Packets {
    /// The channels, one for each block.
    pub channels: Channels,
    /// The bytes of each part that one block handles, a multiple of 16. A slot has room for them.
    pub span: u32,
    /// The offset in a channel of the slots for even epochs, and their distance from the others.
    pub slots: [u32; 2],
    /// The number of threads that move data, a power of two.
    pub workers: u32,
    /// They form rows of `1 << width_shift`, one row for each part.
    pub width_shift: u32,
    /// The number of slots, from the first, that are reduced.
    pub terms: u32,
    /// Whether the members see each other's earlier writes afterwards, as in a barrier.
    pub is_fenced: bool,
    /// Whether the whole source is read before anything is written.
    pub reads_first: bool,
    /// The parts of the source that go to each member.
    pub send: Hop,
    /// The result of the reduction, of which there is one. It goes to the members if there are any, and
    /// otherwise to the buffer.
    pub result: Hop,
    /// The parts of the destination that come from each member.
    pub place: Hop,
    /// How the slots are reduced.
    pub reduction: Reduction,
}

// SAFETY: it is `repr(C)`, and made of numbers, flags and `repr(u32)` enums.
unsafe impl Param for Packets {}

impl Packets {
    /// The longest span of which one of `channels` has room for `slots`.
    #[inline(always)]
    pub fn longest_span(channels: &Channels, slots: u32) -> usize {
        (channels.scratch_bytes() / 2 / slots) as usize / PACKET_BYTES * PAYLOAD / 16 * 16
    }

    /// Whether the kernel for simple calls can run this one. That has no loop and no rare case, and
    /// so takes less time. It sends the same packets, so the members need not all use it.
    #[cfg(not(target_arch = "nvptx64"))]
    pub fn is_simple(&self) -> bool {
        let (Self { send, result, place, span, workers, width_shift, .. }, team) =
            (*self, self.channels.team);
        let is_aligned = |hop: &Hop| {
            (hop.at as u32 | hop.step | hop.bytes | hop.total).is_multiple_of(PAYLOAD as u32)
        };
        let packets = span / PAYLOAD as u32;
        [send, result, place].iter().all(is_aligned)
            && team.stride != 0
            && team.size <= BATCH as u32
            && send.ranks.count.max(place.ranks.count) <= workers >> width_shift
            && packets <= (DEPTH as u32) << width_shift
            && (result.bytes == 0
                || packets <= workers && (self.terms == 1 || self.reduction.is_float_sum()))
    }

    /// Runs the calling thread's share of the call.
    ///
    /// # Safety
    /// The hops' buffers are in global memory, and all members have the channels. `self` is the
    /// kernel's argument, and [is simple](Self::is_simple) if `SIMPLE`.
    #[inline(always)]
    pub unsafe fn run<const SIMPLE: bool>(&self, pe: Pe) {
        // SAFETY: the requirements are this function's.
        unsafe {
            let call = Argument::of(self);
            let mut channel = Channel::new(
                pe.handle,
                field!(call, Packets.channels),
                arch::block_index().x as u32,
            );
            channel.is_simple = SIMPLE;
            Block::<SIMPLE> { call, channel }.run()
        }
    }
}

/// The packets of a part that a thread has in flight.
const DEPTH: usize = 2;

/// One block's part in a call.
struct Block<const SIMPLE: bool> {
    call: Argument<Packets>,
    channel: Channel,
}

/// Reads a field of the call.
macro_rules! of {
    ($block:ident.$field:ident) => {
        field!($block.call, Packets.$field).get()
    };
}

/// A thread's packets of one part.
#[derive(Clone, Copy)]
struct Share {
    part: u32,
    /// The offset of the first in the block's range of the part.
    offset: u32,
    /// The address of its data.
    at: usize,
    /// The bytes of the range from there on.
    left: u32,
    /// The bytes from one packet's data to the next.
    step: u32,
}

impl<const SIMPLE: bool> Block<SIMPLE> {
    /// # Safety
    /// As for [`Packets::run`].
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn run(mut self) {
        let leads = || thread_rank() + WARP >= threads();
        // SAFETY: all members have the channel, and the hops' buffers are in global memory.
        unsafe {
            // The work before the channel is opened can overlap with the stream's previous kernel.
            let first = self.first_share(of!(self.send));
            let to = if SIMPLE { self.on(of!(self.send), first) } else { 0 };
            self.channel.open();
            self.each_share(of!(self.send), first, |share| {
                self.send(share, if SIMPLE { to } else { self.on(of!(self.send), share) })
            });
            if leads() {
                let claimed = self.channel.claim();
                self.channel.send_headers(of!(self.is_fenced), |_| [0; 2]);
                self.channel.await_headers::<false>(|_, _| {});
                self.channel.check_claim(claimed);
                self.channel.end_step();
                if of!(self.is_fenced) {
                    arch::fence(arch::Fence::Acquire);
                }
            }
            if of!(self.reads_first) {
                thread::sync_block();
            }
            self.combine();
            self.each_share(of!(self.place), self.first_share(of!(self.place)), |share| {
                self.place(share)
            });
            thread::sync_block();
            of!(self.channels).admit_later_grids();
            if self.channel.packet_epoch() >= u32::MAX - 1 {
                core::hint::cold_path();
                // A packet that was never overwritten would look current after the epoch wraps. No
                // member writes to this half again before it has our next header.
                self.channel.clear(of!(self.slots)[0] + self.half(), of!(self.slots)[1]);
                thread::sync_block();
            }
            if leads() {
                self.channel.close(true);
            }
        }
    }

    /// The offset of this call's slots from those of the even epochs.
    #[inline(always)]
    fn half(&self) -> u32 {
        self.channel.packet_epoch() % 2 * of!(self.slots)[1]
    }

    /// The offset in a channel of the even epochs' packet for byte `offset` of `slot`.
    #[inline(always)]
    fn packet_at(&self, slot: u32, offset: u32) -> u32 {
        of!(self.slots)[0] + (slot * of!(self.span) + offset) * SPREAD
    }

    /// The address of that packet of a share, in the hop's slot on the member of its part.
    #[inline(always)]
    fn on(&self, hop: Hop, Share { part, offset, .. }: Share) -> usize {
        let at = self.channel.own(self.packet_at(hop.slot, offset));
        self.channel.members().on(hop.ranks.rank(part, self.channel.size()), at)
    }

    /// Stores `word` as a packet, given its address for the even epochs.
    #[inline(always)]
    fn push(&self, at: usize, word: u64) {
        let packet = packet(word, self.channel.packet_epoch());
        // SAFETY: every member's channel has the slots.
        unsafe { Relaxed::store::<Bits>(at + self.half() as usize, packet) }
    }

    /// The packets of `part` from `offset`, where the threads that share the part are `1 << shift`.
    #[inline(always)]
    fn share(&self, hop: Hop, part: u32, offset: u32, shift: u32) -> Share {
        let (span, start) = (of!(self.span), self.channel.index * of!(self.span));
        let bytes = hop.bytes.min(hop.total.saturating_sub(part * hop.step));
        let left = bytes.saturating_sub(start).min(span).saturating_sub(offset);
        let at = hop.at + (part * hop.step + start + offset) as usize;
        Share { part, offset, at, left, step: (PAYLOAD as u32) << shift }
    }

    /// The calling thread's first share of `hop`. Its part is out of range if the thread has none.
    #[inline(always)]
    fn first_share(&self, hop: Hop) -> Share {
        let (rank, shift) = (thread_rank(), of!(self.width_shift));
        let part = if rank < of!(self.workers) { rank >> shift } else { hop.ranks.count };
        self.share(hop, part, (rank & ((1 << shift) - 1)) * PAYLOAD as u32, shift)
    }

    /// Calls `f` with each of the calling thread's shares of `hop` that has data.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn each_share(&self, hop: Hop, first: Share, mut f: impl FnMut(Share)) {
        let (mut share, shift) = (first, of!(self.width_shift));
        while share.part < hop.ranks.count {
            if share.left != 0 {
                f(share);
            }
            if SIMPLE {
                return;
            }
            share = match share.left > DEPTH as u32 * share.step {
                true => {
                    self.share(hop, share.part, share.offset + DEPTH as u32 * share.step, shift)
                }
                false => {
                    self.share(hop, share.part + (of!(self.workers) >> shift), first.offset, shift)
                }
            };
        }
    }

    /// Sends a share of the source, whose first packet goes to `to`.
    ///
    /// # Safety
    /// The source is in global memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn send(&self, Share { at, left, step, .. }: Share, to: usize) {
        let mut words = [0; DEPTH];
        unroll!(k in [0 1] {
            let (done, at) = (k as u32 * step, at + k * step as usize);
            if k == 0 || done < left {
                // SAFETY: the bytes are within the source, and aligned if the call is simple.
                words[k] = unsafe {
                    if SIMPLE { Global::load::<u64>(at).0[0] } else { load_word(at, (left - done).min(PAYLOAD as u32)) }
                };
            }
        });
        unroll!(k in [0 1] {
            if k == 0 || (k as u32 * step) < left {
                self.push(to + (k as u32 * step * SPREAD) as usize, words[k]);
            }
        });
    }

    /// Waits for `count` packets that are `step` apart from `offset` among the even epochs', and returns
    /// their data. Beyond those, the result has `filler`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn receive<const N: usize>(&self, [offset, step, count]: [u32; 3], filler: u64) -> [u64; N] {
        let (flag, at) = (self.channel.packet_epoch(), self.channel.own(offset + self.half()));
        let mut packets = [packet(filler, flag); N];
        poll::spin(self.channel.handle, Awaited::Packets, || {
            let mut stale = 0;
            unroll!(k in [0 1 2 3 4 5 6 7] {
                if let Some(packet) = packets.get_mut(k).filter(|_| k == 0 || (k as u32) < count) {
                    // SAFETY: the channel has the slots.
                    *packet = unsafe { Relaxed::load::<Bits>(arch::add_offset(at, k as u32 * step)) };
                }
            });
            unroll!(k in [0 1 2 3 4 5 6 7] {
                stale |= packets.get(k).map_or(0, |&packet| staleness(packet, flag))
            });
            (stale == 0).then_some(())
        });
        packets.map(data_of)
    }

    /// Writes the first of `left` bytes at `at`.
    ///
    /// # Safety
    /// They are in global memory, and aligned if the call is simple.
    #[inline(always)]
    unsafe fn write(at: usize, left: u32, word: u64) {
        // SAFETY: the store is within those bytes.
        unsafe {
            if SIMPLE {
                Global::store::<u64>(at, word.into())
            } else {
                store_word(at, left.min(PAYLOAD as u32), word)
            }
        }
    }

    /// Waits for a share of the destination, and writes it.
    ///
    /// # Safety
    /// The destination is in global memory.
    #[inline(always)]
    unsafe fn place(&self, Share { part, offset, at, left, step }: Share) {
        let (first, count) =
            (self.packet_at(of!(self.place).slot + part, offset), 1 + u32::from(step < left));
        let words = self.receive::<DEPTH>([first, step * SPREAD, count], 0);
        unroll!(k in [0 1] {
            if (k as u32) < count {
                // SAFETY: the bytes are within the destination.
                unsafe { Self::write(at + k * step as usize, left - k as u32 * step, words[k]) }
            }
        });
    }

    /// Reduces the slots, and stores the result or sends it on. With no terms it is zero.
    ///
    /// # Safety
    /// The result's buffer is in global memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn combine(&self) {
        let mut offset = thread_rank() * PAYLOAD as u32;
        while thread_rank() < of!(self.workers)
            && self.share(of!(self.result), 0, offset, 0).left != 0
        {
            let (mut total, mut result, mut done) = (of!(self.reduction).start(), 0, 0);
            while done < of!(self.terms) {
                let batch =
                    [self.packet_at(done, offset), of!(self.span) * SPREAD, of!(self.terms) - done];
                let mut units = self
                    .receive::<BATCH>(batch, of!(self.reduction).neutral().0[0])
                    .map(Bits::from);
                match of!(self.terms) {
                    1 => units[BATCH - 1] = units[0],
                    _ if SIMPLE => of!(self.reduction).for_each_float(
                        #[inline(always)]
                        |op| op.sum(&mut units, &mut total, false),
                    ),
                    _ => of!(self.reduction).fold(&mut units, &mut total, false),
                }
                (result, done) =
                    (units[BATCH - 1].0[0], if SIMPLE { u32::MAX } else { done + BATCH as u32 });
            }
            let (hop, mut part) = (of!(self.result), 0);
            let share = self.share(hop, 0, offset, 0);
            while part < hop.ranks.count {
                self.push(self.on(hop, Share { part, ..share }), result);
                part = arch::opaque(part + 1);
            }
            if hop.ranks.count == 0 {
                // SAFETY: the bytes are within the buffer.
                unsafe { Self::write(share.at, share.left, result) };
            }
            if SIMPLE {
                return;
            }
            offset += of!(self.workers) * PAYLOAD as u32;
        }
    }
}

/// The bytes of packets for each byte of data.
const SPREAD: u32 = (PACKET_BYTES / PAYLOAD) as u32;
