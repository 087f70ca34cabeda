//! The built-in kernel's copies, made by a whole grid.

use super::{load, store};
use crate::Group;
use crate::arch::{Bits, Global, Streamed};
use crate::copy::One;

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
    #[inline(always)]
    pub fn each(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |i| self.row(i))
    }

    /// Whether all threads of a grid take part in each row. Otherwise each takes whole rows.
    #[inline(always)]
    pub fn shares_each_row(self) -> bool {
        self.count == 1 || self.bytes > size_of::<Bits>()
    }

    /// Copies the calling thread's share of the rows.
    ///
    /// # Safety
    /// All rows of both sides are in global memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn copy(self, group: Group) {
        let Self { dst, dst_step, src, src_step, bytes, count } = self;
        // SAFETY: all rows are in global memory, and `unit` divides every address and size.
        unsafe {
            if self.shares_each_row() {
                return self.each().for_each(
                    #[inline(always)]
                    |(to, from)| group.copy::<u8, Streamed>(One::<Global>::TARGET, to, from, bytes),
                );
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
