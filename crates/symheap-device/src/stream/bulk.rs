//! The protocol for calls that are too large for packets.
//!
//! A block moves its range in chunks, by one of two [programs](Program). The first presumes that all
//! members have buffers like this one's: symmetric ones at the same offsets, or others with the same
//! alignment. In the opening step the members compare that, and tell each other which staging buffer
//! they have taken. If they differ, all use the second program, which stages all data.

use super::argument::{Argument, field};
use super::channel::{Channel, Channels, thread_rank, threads};
use super::counts::{Counts, Lengths};
use super::operator::Reduction;
use super::pool;
use super::program::{Column, Ending, Program, Schedule, wrap};
use super::table::{Opening, Table};
use super::unit::ROW;
use crate::abi::Handle;
use crate::arch::WARP;
use crate::{Param, Pe, arch, thread};

/// The argument of a launch of the kernel for large calls.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bulk {
    /// The channels, one for each block. If their size is 0, the members' hosts synchronize, and the
    /// first program is used with no step.
    pub channels: Channels,
    /// What all members must have in common for the first program: two numbers below 2^40. In a call
    /// of unequal parts, the second is instead the offset of the destination in this PE's segment.
    pub presumed: [u64; 2],
    /// The bytes of each part that one block handles, a multiple of 16.
    pub span: usize,
    /// In a strided all-to-all, the bytes between two elements of the destination and the source.
    pub gaps: [usize; 2],
    /// How many of the PE's staging buffers may be taken.
    pub buffers: u32,
    /// The second program's chunk if the channels' scratch has to serve as the staging buffers.
    pub scratch_chunk: u32,
    /// How sources are reduced.
    pub reduction: Reduction,
    /// The lengths of the parts, if the programs do not have them.
    pub counts: Counts,
    /// The two programs.
    pub programs: [Program; 2],
}

// SAFETY: it is `repr(C)`, and made of numbers, flags and `repr(u32)` enums.
unsafe impl Param for Bulk {}

/// How a block goes on after the opening step.
#[derive(Clone, Copy, PartialEq)]
pub struct Mode(u32);

impl Mode {
    /// The first program, where each member has the staging buffer of the block's number.
    const PRESUMED: Self = Self(0);
    /// The second program is used.
    const STAGES_ALL: u32 = 1;
    /// A member found no staging buffer, so the channels' scratch is used.
    const BORROWS_SCRATCH: u32 = 2;
    /// The addresses depend on what the opening steps have put in the table.
    const USES_TABLE: u32 = 4;

    #[inline(always)]
    pub fn is_presumed(self) -> bool {
        self == Self::PRESUMED
    }

    #[inline(always)]
    pub fn borrows_scratch(self) -> bool {
        self.0 & Self::BORROWS_SCRATCH != 0
    }
}

/// In a header's first number, the staging buffer lies above these bits.
const OFFSET_BITS: u32 = 40;

impl Bulk {
    /// The bytes of a part that each of `blocks` blocks handles, if the longest has `bytes`.
    #[inline(always)]
    pub fn span(bytes: usize, blocks: u32) -> usize {
        bytes.div_ceil(blocks.max(1) as usize).next_multiple_of(ROW as usize)
    }

    /// Runs the calling thread's share of the call.
    ///
    /// # Safety
    /// The programs' ranges and the counts are aligned and in global memory. All members have the
    /// channels, and the launch has [`table_bytes`](super::table_bytes) of shared memory. `self` is the
    /// kernel's argument.
    #[inline(always)]
    pub unsafe fn run(&self, pe: Pe) {
        let (index, blocks) = (arch::block_index().x as u32, arch::grid_dim().x as u32);
        // SAFETY: the requirements are this function's.
        unsafe { Argument::of(self).run_block::<true>(pe.handle, index, blocks) }
    }
}

impl Argument<Bulk> {
    #[inline(always)]
    pub(super) fn program(self, mode: Mode) -> Argument<Program> {
        field!(self, Bulk.programs).at(mode.0 & Mode::STAGES_ALL)
    }

    #[inline(always)]
    pub(super) fn schedule(self, mode: Mode) -> Schedule {
        let schedule = field!(self.program(mode), Program.schedule).get();
        let chunk = field!(self, Bulk.scratch_chunk).get();
        if mode.borrows_scratch() {
            Schedule { chunk, slot_bytes: chunk, ..schedule }
        } else {
            schedule
        }
    }

    /// # Safety
    /// As for [`Bulk::run`], where this block has channel `index` of `blocks`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn run_block<const REDUCE: bool>(
        self,
        handle: Handle,
        index: u32,
        blocks: u32,
    ) {
        let (syncs, is_equal) = (
            field!(self, Bulk.channels).get().bytes != 0,
            field!(self, Bulk.counts).get().lengths == Lengths::Equal,
        );
        let leads = || syncs && thread_rank() < WARP;
        // SAFETY: the members have the channel, the block has the table, and the programs list only
        // their own ranges on some member, and staging buffers that it has taken.
        unsafe {
            // Only the first warp uses the channel's epochs.
            let (mut channel, table) =
                (Channel::new(handle, field!(self, Bulk.channels), index), Table::new());
            let (mut mode, mut round) = (Mode::PRESUMED, 0);
            if leads() {
                self.open(&mut channel, table, blocks);
            }
            let mut is_opening = syncs;
            loop {
                // Other warps list a round's addresses while the first takes the step before it.
                let span = if is_equal || is_opening {
                    field!(self, Bulk.span).get()
                } else {
                    table.opening().span
                };
                let left = self.rounds_left(mode, round, span);
                let ending = self.schedule(mode).ending;
                let is_ending = left == Left::None && !mode.borrows_scratch();
                let steps = leads() && round != 0 && !(is_ending && ending == Ending::Nothing);
                if steps {
                    if is_ending && ending == Ending::Step {
                        arch::excuse_close_after_pull();
                    }
                    channel.send_headers(!is_ending || ending == Ending::FencedStep, |_| [0; 2]);
                }
                let mut stage = wrap(thread_rank() / WARP + threads() / WARP - 1, threads() / WARP);
                while stage < Program::STAGES && left == Left::Some && (is_equal || !is_opening) {
                    self.list(&channel, table, mode, [stage, round], [index as usize * span, span]);
                    stage += threads() / WARP;
                }
                if steps {
                    channel.await_headers::<true>(|_, _| {});
                    channel.end_step();
                }
                if round == 0 {
                    arch::await_earlier_grids();
                }
                thread::sync_block();
                if core::mem::take(&mut is_opening) {
                    field!(self, Bulk.channels).get().admit_later_grids();
                    mode = Mode(table.opening().mode);
                    if !mode.is_presumed() {
                        continue;
                    }
                }
                match left {
                    Left::None => break,
                    // Staged data could look like packets to a later call.
                    Left::Clearing => channel.clear(
                        Channels::overhead(channel.size()),
                        field!(self, Bulk.channels).get().scratch_bytes(),
                    ),
                    Left::Some => {
                        let mut stage = 0;
                        while stage < self.schedule(mode).depth {
                            self.move_data::<REDUCE>(table, stage);
                            stage = arch::opaque(stage + 1);
                        }
                    }
                }
                round += 1;
                thread::sync_block();
            }
            if leads() {
                pool::give_back(&channel, table.opening().buffer, self.schedule(mode).slots != 0);
                channel.close(false);
            }
        }
    }

    /// What remains to be done from `round` on. There is at least one round.
    #[inline(always)]
    fn rounds_left(self, mode: Mode, round: u32, span: usize) -> Left {
        let program = self.schedule(mode);
        // The chunks that have passed all stages before this round.
        let passed = (round + 1).saturating_sub(program.depth);
        let covers = |chunks: u32| chunks != 0 && chunks as usize * program.chunk as usize >= span;
        match covers(passed) {
            false => Left::Some,
            true if mode.borrows_scratch() && !covers(passed - 1) => Left::Clearing,
            true => Left::None,
        }
    }

    /// In the first warp, takes the opening steps, and puts what they find in the table.
    ///
    /// # Safety
    /// The counts are aligned and in global memory, and all members have the channel.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn open(self, channel: &mut Channel, table: Table, blocks: u32) {
        let (index, is_equal) =
            (channel.index, field!(self, Bulk.counts).get().lengths == Lengths::Equal);
        let mut span = 0;
        // SAFETY: all members have the channel.
        unsafe { channel.open() };
        // A receive may be posted long before its send, so a call of unequal parts takes its staging
        // buffer only once all members have come.
        let try_first =
            |channel: &Channel| pool::try_take(channel, index, field!(self, Bulk.buffers).get());
        let mut first_try = if is_equal { try_first(channel) } else { 0 };
        let claimed = channel.claim();
        if !is_equal {
            // SAFETY: the counts are aligned and in global memory.
            span = Bulk::span(
                unsafe { field!(self, Bulk.counts).get().exchange(channel, table) },
                blocks,
            );
            channel.end_step();
            first_try = try_first(channel);
        }
        let (buffer, has_acquired) =
            pool::take(channel, first_try, blocks, field!(self, Bulk.buffers).get());
        let [first, second] = field!(self, Bulk.presumed).get();
        channel.send_headers(has_acquired, |rank| {
            let place = if is_equal { 0 } else { table.get(Column::RecvOffset, rank) as u64 };
            [first | u64::from(buffer) << OFFSET_BITS, second + place]
        });
        let (mut differs, mut has_moved, mut lacks) = (false, false, false);
        channel.await_headers::<true>(|rank, theirs| {
            let their_buffer = (theirs[0] >> OFFSET_BITS) as u32;
            differs |= theirs[0] % (1 << OFFSET_BITS) != first || is_equal && theirs[1] != second;
            (has_moved, lacks) =
                (has_moved | (their_buffer != index), lacks | (their_buffer == pool::NONE));
            table.set(Column::Unused, rank, their_buffer as usize);
            table.set(Column::PeerOffset, rank, theirs[1] as usize);
        });
        channel.check_claim(claimed);
        channel.end_step();
        let stages = self.schedule(Mode::PRESUMED).slots != 0;
        let mut mode = 0;
        if arch::ballot(differs || stages && has_moved) != 0 || !is_equal {
            let lacks = arch::ballot(lacks) != 0;
            let stages_all = arch::ballot(differs) != 0 || stages && lacks;
            mode = Mode::USES_TABLE
                | (u32::from(stages_all) * Mode::STAGES_ALL)
                | (u32::from(stages_all && lacks) * Mode::BORROWS_SCRATCH);
        }
        table.set_opening(Opening { span, mode, buffer });
    }
}

/// The work that remains.
#[derive(Clone, Copy, PartialEq)]
enum Left {
    /// Data to move.
    Some,
    /// Only the clearing of borrowed scratch.
    Clearing,
    None,
}
