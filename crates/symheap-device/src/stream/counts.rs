//! Calls whose parts differ in length: in a first step, the members tell each other their counts.

use super::channel::{Channel, lane};
use super::program::Column;
use super::table::Table;
use crate::abi::Fault;
use crate::arch::{self, Global};
use crate::fault::require;

coded! {
    /// Where the lengths of a call's parts come from.
    Lengths {
        /// The programs have them.
        Equal,
        /// This member gives each other one its whole source.
        Whole,
        /// They are read from [`Counts::send`], and those that arrive are written to
        /// [`Counts::recv`].
        Written,
        /// They are read from [`Counts::send`], and those that arrive must equal [`Counts::recv`].
        Expected,
    }
}

/// The lengths of a call's parts, which are packed in rank order unless they are equal.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Counts {
    /// Where they come from.
    pub lengths: Lengths,
    /// The address of a 64-bit count of elements for each member.
    pub send: usize,
    /// The address of the counts from each member.
    pub recv: usize,
    /// The size of an element.
    pub size: usize,
    /// The address and the size in bytes of the destination.
    pub dst: [usize; 2],
    /// Those of the source.
    pub src: [usize; 2],
}

impl Counts {
    /// The counts of a call whose parts all have one size.
    pub const EQUAL: Self =
        Self { lengths: Lengths::Equal, send: 0, recv: 0, size: 1, dst: [0; 2], src: [0; 2] };

    /// In one warp, exchanges the counts, and fills in the table's sizes and offsets. Returns the size
    /// of the longest part of any member.
    ///
    /// # Safety
    /// The arrays that the lengths need are aligned, and in global memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn exchange(&self, channel: &Channel, table: Table) -> usize {
        let (Self { dst: [dst, room], src: [src, len], .. }, is_whole) =
            (*self, self.lengths == Lengths::Whole);
        // SAFETY: the array has a count for each member.
        let count = |array: usize, rank: u32| unsafe {
            arch::read::<Global, usize, usize>(array + 8 * rank as usize)
        };
        let (mut sent, mut longest) = (len, len);
        if !is_whole {
            // No valid size is near this limit, and no sum of such sizes overflows.
            let bytes = |rank| count(self.send, rank).saturating_mul(self.size).min(1 << 44);
            channel.each_rank(|rank| table.set(Column::SendBytes, rank, bytes(rank)));
            (sent, longest) = pack(channel, table, [Column::SendBytes, Column::SendOffset]);
            require(sent <= len, Fault::SendTotal, sent, len);
        }
        let bytes = |rank| if is_whole { len } else { table.get(Column::SendBytes, rank) };
        channel.send_headers(false, |rank| [bytes(rank) as u64, longest as u64]);
        channel.await_headers::<false>(|rank, [bytes, longest]| {
            table.set(Column::RecvBytes, rank, bytes as usize);
            table.set(Column::Unused, rank, longest as usize);
            let arrived = || bytes as usize / self.size.max(1);
            if self.lengths == Lengths::Expected {
                require(
                    count(self.recv, rank) == arrived(),
                    Fault::Counts,
                    rank as usize,
                    arrived(),
                );
            } else if self.lengths == Lengths::Written && channel.index == 0 {
                // SAFETY: the array has a count for each member.
                unsafe {
                    arch::write::<Global, usize, usize>(self.recv + 8 * rank as usize, arrived())
                }
            }
        });
        let (received, _) = pack(channel, table, [Column::RecvBytes, Column::RecvOffset]);
        require(received <= room, Fault::ReceiveTotal, received, room);
        let (_, longest) = pack(channel, table, [Column::Unused, Column::PeerOffset]);
        // A member's part of a collect may be in its place already.
        let is_placed = is_whole && src == dst + table.get(Column::RecvOffset, channel.rank());
        require(
            is_placed || dst.max(src) >= (dst + received).min(src + sent),
            Fault::Overlap,
            0,
            0,
        );
        longest
    }
}

/// Sets each member's `offsets` as if the parts of `sizes` were packed. Returns their total and their
/// maximum.
#[inline(always)]
fn pack(channel: &Channel, table: Table, [sizes, offsets]: [Column; 2]) -> (usize, usize) {
    arch::sync_warp();
    let (mut total, mut longest, mut rank) = (0, 0, 0);
    while rank < channel.size() {
        // The lane that handles this member elsewhere writes its entry.
        if rank % arch::WARP == lane() {
            table.set(offsets, rank, total);
        }
        let bytes = table.get(sizes, rank);
        (total, longest, rank) = (total + bytes, longest.max(bytes), arch::opaque(rank + 1));
    }
    (total, longest)
}
