//! The built-in kernel's copies and gathers, made by a whole grid.

use super::{Work, load, store};
use crate::abi::{self, Fault};
use crate::arch::{self, Global, Relaxed, Streamed, WARP};
use crate::collective::Members;
use crate::copy::One;
use crate::fault::require;
use crate::{Group, Team};

/// A strided copy of `count` rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rows {
    /// The address of the destination's first row.
    pub dst: usize,
    /// The bytes from one row of the destination to the next.
    pub dst_step: isize,
    /// The address of the source's first row.
    pub src: usize,
    /// The bytes from one row of the source to the next.
    pub src_step: isize,
    /// The bytes in a row.
    pub bytes: usize,
    /// The number of rows.
    pub count: usize,
}

impl Rows {
    /// A copy of a single row.
    #[inline(always)]
    pub fn contiguous(dst: usize, src: usize, bytes: usize) -> Self {
        Self { dst, dst_step: 0, src, src_step: 0, bytes, count: 1 }
    }

    /// The same copy as a single row, if neither side has gaps.
    #[inline]
    pub fn merged(self) -> Self {
        let is_dense = [self.dst_step, self.src_step] == [self.bytes as isize; 2];
        if is_dense || self.count <= 1 || self.bytes == 0 {
            return Self::contiguous(self.dst, self.src, self.bytes * self.count);
        }
        self
    }

    /// The destination and the source of row `i`.
    #[inline(always)]
    pub fn row(self, i: usize) -> (usize, usize) {
        let on = |at: usize, step: isize| at.wrapping_add_signed(step.wrapping_mul(i as isize));
        (on(self.dst, self.dst_step), on(self.src, self.src_step))
    }

    /// The destination and the source of each row.
    #[inline]
    pub fn each(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |i| self.row(i))
    }

    /// Copies the calling thread's share of the rows.
    ///
    /// # Safety
    /// All rows of both sides are in global memory.
    #[inline(always)]
    unsafe fn copy(self, group: Group) {
        let Self { dst, dst_step, src, src_step, bytes, count } = self;
        // SAFETY: all rows are in global memory, and `unit` divides every address and size.
        unsafe {
            if count == 1 {
                return group.copy::<u8, Streamed>(One::<Global>::TARGET, dst, src, bytes);
            }
            // The rows are single elements.
            let all = dst | src | bytes | (dst_step | src_step) as usize | size_of::<u64>();
            let unit = all & all.wrapping_neg();
            group.share_runs(count, 1, 1, |row, _| {
                let ((to, from), mut done) = (self.row(row), 0);
                while done < bytes {
                    store::<Global>(to + done, unit, load::<Streamed>(from + done, unit));
                    done += unit;
                }
            });
        }
    }
}

/// A direct pull from each member to this PE.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gather {
    /// The copy from the first member, with the source given as this PE's symmetric address.
    pub rows: Rows,
    /// What each further member adds to the destination and to the source.
    pub apart: [usize; 2],
    /// Whether each member contributes its own [number of bytes](super::CollectiveSync::share)
    /// instead. The contributions are then packed, and `rows` gives the room for them.
    pub by_shares: bool,
}

/// Does a [`Work::Copy`] or a [`Work::Gather`].
///
/// # Safety
/// The ranges of `work` are mapped on the PEs that it names.
#[inline(always)]
pub(super) unsafe fn run(grid: Group, team: Team, work: Work) {
    let handle = grid.pe.handle;
    let (Gather { rows, apart, by_shares }, sources) = match work {
        Work::Gather(gather) => (gather, team.size),
        Work::Copy(rows) => (Gather { rows, apart: [0; 2], by_shares: false }, 1),
        _ => return,
    };
    // The grid is split into crews of whole warps. They take the members in turn, so that the
    // copies overlap.
    let warps = (grid.size / WARP).max(1);
    let crews = sources.clamp(1, warps);
    let size = (warps / crews).max(1) * WARP;
    let (crew, group) = (grid.rank / size, Group { rank: grid.rank % size, size, ..grid });
    let (members, mut filled) = (Members::of(team, handle), 0);
    for member in 0..sources {
        let mut rows = rows;
        if matches!(work, Work::Gather(_)) {
            rows.dst += member as usize * apart[0];
            rows.src = members.on(member, rows.src + member as usize * apart[1]);
        }
        if by_shares {
            let share =
                members.on(member, handle.control() + team.state as usize + abi::TEAM_SHARE);
            // SAFETY: every member has this word in the team's state, at the same offset.
            let bytes = unsafe { arch::read::<Relaxed, usize, usize>(share) };
            require(filled + bytes <= rows.bytes, Fault::Range, filled + bytes, rows.bytes);
            rows = Rows::contiguous(rows.dst + filled, rows.src, bytes);
            filled += bytes;
        }
        if member % crews == crew && rows.dst != rows.src {
            // SAFETY: the task's ranges are mapped, and a `collect` was just checked against its
            // room.
            unsafe { rows.copy(group) };
        }
    }
}
