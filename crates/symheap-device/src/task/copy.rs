//! Copies by a whole grid.

use super::{Work, load, store};
use crate::abi::{self, Fault};
use crate::arch::{self, Global, Relaxed, Streamed, WARP};
use crate::collective::Members;
use crate::copy::One;
use crate::fault::require;
use crate::{Group, Team};

/// `count` rows of `bytes` each, a step apart on each side.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Rows {
    pub dst: usize,
    pub dst_step: isize,
    pub src: usize,
    pub src_step: isize,
    pub bytes: usize,
    pub count: usize,
}

impl Rows {
    /// One row.
    #[inline(always)]
    pub fn contiguous(dst: usize, src: usize, bytes: usize) -> Self {
        Self { dst, dst_step: 0, src, src_step: 0, bytes, count: 1 }
    }

    /// The same bytes as one row, if there is no gap on either side.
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

    /// Each row's.
    #[inline]
    pub fn each(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |i| self.row(i))
    }

    /// # Safety
    /// Both sides are in global memory.
    #[inline(always)]
    unsafe fn copy(self, group: Group) {
        let Self { dst, dst_step, src, src_step, bytes, count } = self;
        // SAFETY: the caller's contract, and the unit divides all addresses.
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

/// A copy from each member to this PE.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gather {
    /// That from the first member, with this PE's address of the source.
    pub rows: Rows,
    /// From one member's destination to the next, and the same for the source.
    pub apart: [usize; 2],
    /// Whether each member gives its [share](super::CollectiveSync::share) instead. Those are lined up,
    /// and `rows` has the room for them.
    pub by_shares: bool,
}

/// Does a [`Work::Copy`] or a [`Work::Gather`].
///
/// # Safety
/// As for [`Task::run`](super::Task::run).
#[inline(always)]
pub(super) unsafe fn run(grid: Group, team: Team, work: Work) {
    let handle = grid.pe.handle;
    let (Gather { rows, apart, by_shares }, sources) = match work {
        Work::Gather(gather) => (gather, team.size),
        Work::Copy(rows) => (Gather { rows, apart: [0; 2], by_shares: false }, 1),
        _ => return,
    };
    // Crews of whole warps take the members in turn, so that their copies overlap.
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
            // SAFETY: a word of the member's state.
            let bytes = unsafe { arch::read::<Relaxed, usize, usize>(share) };
            require(filled + bytes <= rows.bytes, Fault::Range, filled + bytes, rows.bytes);
            rows = Rows::contiguous(rows.dst + filled, rows.src, bytes);
            filled += bytes;
        }
        if member % crews == crew && rows.dst != rows.src {
            // SAFETY: the caller's contract.
            unsafe { rows.copy(group) };
        }
    }
}
