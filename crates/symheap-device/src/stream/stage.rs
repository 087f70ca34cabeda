//! A stage in one round of the bulk protocol: listing its addresses, and moving its data.

use super::argument::{Argument, field};
use super::bulk::{Bulk, Mode};
use super::channel::{Channel, Channels, lane};
use super::copy::{self, Strided};
use super::program::{Addresses, Column, Memory, Program, wrap};
use super::table::{List, Table};
use super::unit::UNIT;
use super::{pool, reduce};
use crate::arch::{self, WARP};

/// The work of one stage in one round. The table has its addresses.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Listed {
    /// The chunk's size in the longest part, or 0 if the stage has no work.
    pub bytes: u32,
    /// The number of sources.
    pub sources: u32,
    /// The number of targets that get each source, or the result.
    pub copies: u32,
    /// The constants below.
    pub flags: u32,
    /// The chunk's offset in each part.
    pub offset: usize,
}

impl Listed {
    const REDUCES: u32 = 1;
    /// An address or a size is not a multiple of 16.
    const IS_RAGGED: u32 = 2;
    /// These two are those of [`Stage::are_passing`](super::Stage::are_passing).
    pub const SOURCES_PASS: u32 = 4;
    pub const TARGETS_PASS: u32 = 8;
}

impl Argument<Bulk> {
    /// Lists the addresses of `stage` in `round`, for the block's `span` bytes from `start` of each
    /// part. One warp calls this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn list(
        self,
        channel: &Channel,
        table: Table,
        mode: Mode,
        [stage, round]: [u32; 2],
        [start, span]: [usize; 2],
    ) {
        let (program, work) =
            (self.schedule(mode), field!(self.program(mode), Program.stages).at(stage).get());
        let (chunk, slot_bytes) = (program.chunk, program.slot_bytes);
        let index = round.wrapping_sub(stage);
        let done = if round >= stage { index as usize * chunk as usize } else { span };
        let (offset, size) = (start + done, channel.size());
        let mut bytes = span.saturating_sub(done).min(chunk as usize) as u32;
        if work.from.entries == 0 || stage >= program.depth {
            bytes = 0;
        }
        let locate = |list: &Addresses, entry: u32| {
            let part = wrap(list.first_part + entry, list.ranks.count);
            let rank = list.ranks.rank(part, size);
            let is_local = matches!(list.memory, Memory::Local | Memory::LocalStaging);
            let holder = if is_local { channel.rank() } else { rank };
            let at = if entry == list.own_entry {
                return (list.own + offset, part, rank);
            } else if matches!(list.memory, Memory::Local | Memory::Peer) {
                let within = if list.offsets == Column::Unused {
                    part as usize * list.step
                } else {
                    table.get(list.offsets, rank)
                };
                // The offset of a chunk among strided elements is no constant.
                list.base
                    + within
                    + if field!(self, Bulk.gaps).get() == [0; 2] { offset } else { 0 }
            } else {
                let slot = index % 2 * program.slots + list.slot + part * list.step as u32;
                let buffer = match mode.is_presumed() {
                    true => pool::address(channel.handle, channel.index),
                    false if mode.borrows_scratch() => {
                        channel.as_on(holder, Channels::overhead(size))
                    }
                    false => {
                        pool::address(channel.handle, table.get(Column::Unused, holder) as u32)
                    }
                };
                buffer + (slot * slot_bytes) as usize + list.base
            };
            (channel.members().on(holder, at), part, rank)
        };
        let (mut entry, mut low_bits, mut longest) = (lane(), 0, 0);
        while bytes != 0 && entry < work.from.entries.max(work.to.entries) {
            if entry < work.to.entries {
                let (to, ..) = locate(&work.to, entry);
                table.set_entry(stage, List::To, entry, to);
                low_bits |= to as u32;
            }
            if entry < work.from.entries {
                let (from, part, rank) = locate(&work.from, entry);
                let whole = match work.sizes {
                    Column::Unused => {
                        work.bytes.min(work.total.saturating_sub(part as usize * work.bytes))
                    }
                    column => table.get(column, rank),
                };
                let len = if entry == work.skipped {
                    0
                } else {
                    whole.saturating_sub(offset).min(bytes as usize)
                };
                table.set_entry(stage, List::From, entry, from);
                table.set_entry(stage, List::Bytes, entry, len);
                (low_bits, longest) = (low_bits | (from | len) as u32, len as u32);
            }
            entry += WARP;
        }
        let (sources, is_ragged) =
            (work.from.entries, arch::ballot(!low_bits.is_multiple_of(UNIT)) != 0);
        let listed = Listed {
            // The sources of a reduction have one size, which the first lane knows.
            bytes: if work.reduces { longest } else { bytes },
            sources,
            copies: if work.reduces || sources == 1 { work.to.entries } else { 1 },
            flags: u32::from(work.reduces) * Listed::REDUCES
                + u32::from(is_ragged) * Listed::IS_RAGGED
                + u32::from(work.are_passing[0]) * Listed::SOURCES_PASS
                + u32::from(work.are_passing[1]) * Listed::TARGETS_PASS,
            offset,
        };
        table.set_stage(stage, listed);
    }

    /// Does the calling thread's share of a `stage` that the table lists. Only a kernel that may
    /// `REDUCE` has the code for that, and for strides.
    ///
    /// # Safety
    /// The listed sources have their data, and the listed targets are ready for it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn move_data<const REDUCE: bool>(self, table: Table, stage: u32) {
        const HAS_EDGES: u32 = Listed::REDUCES | Listed::IS_RAGGED;
        if REDUCE && table.stage(stage).flags & HAS_EDGES == HAS_EDGES {
            core::hint::cold_path();
            // SAFETY: the lists are valid, and the host has made their alignments agree.
            unsafe { reduce::edges(field!(self, Bulk.reduction).get(), table, stage) }
        }
        let (Listed { bytes, flags, .. }, op) =
            (table.stage(stage), field!(self, Bulk.reduction).get());
        let is_ragged = flags & Listed::IS_RAGGED != 0;
        // SAFETY: the lists are valid, and the host has made their alignments agree.
        unsafe {
            if bytes == 0 {
            } else if REDUCE && field!(self, Bulk.gaps).get() != [0; 2] {
                let gap = if stage == 0 {
                    field!(self, Bulk.gaps).get()[1]
                } else {
                    field!(self, Bulk.gaps).get()[0]
                };
                Strided { size: field!(self, Bulk.counts).get().size, gap, packs: stage == 0 }
                    .copy(table, stage);
            } else if !REDUCE || flags & Listed::REDUCES == 0 {
                if is_ragged { copy::ragged(table, stage) } else { copy::aligned(table, stage) }
            } else if !op.is_float_sum() {
                reduce::general(op, table, stage);
            } else if is_ragged {
                reduce::sums::<true>(op, table, stage);
            } else {
                reduce::sums::<false>(op, table, stage);
            }
        }
    }
}
