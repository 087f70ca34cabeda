//! Loads and stores at any alignment.
//!
//! A range is written in units of 16 bytes that are aligned in its destination. It is read in units
//! that are aligned in its source, and if the two differ, each lane takes the bytes that it lacks from
//! its neighbour. No access leaves the range.

use crate::arch::{self, Bits, Global, Load, Store, WARP};

/// The size of a unit.
pub const UNIT: u32 = 16;
/// The bytes of one access by a warp.
pub const ROW: u32 = WARP * UNIT;
/// The size of a cache line.
pub const LINE: u32 = 128;

/// A range split into a body of units, and the edges on either side of it.
#[derive(Clone, Copy)]
pub struct Split {
    /// The bytes before the body.
    pub head: u32,
    /// The bytes in the body.
    pub body: u32,
    /// The bytes before and after the body.
    pub edges: u32,
    /// The body's distance from the start of its cache line. Warps begin that far before it, so
    /// that they write whole lines.
    pub lead: u32,
    /// The source's distance from the alignment of the destination.
    pub skew: u32,
}

impl Split {
    /// The most bytes on each side of the body.
    pub const MAX_EDGE: u32 = 2 * UNIT;

    #[inline(always)]
    pub fn new(dst: usize, src: usize, bytes: u32) -> Self {
        let skew = (src as u32).wrapping_sub(dst as u32) % UNIT;
        // Both aligned loads around a skewed unit must stay within the source.
        let (first, extra) = ((src as u32).wrapping_neg() % UNIT, if skew == 0 { 0 } else { UNIT });
        let head = (first + skew).min(bytes);
        let body = bytes.saturating_sub(first + extra) / UNIT * UNIT;
        let lead = if body == 0 { 0 } else { (dst as u32).wrapping_add(head) % LINE };
        Self { head, body, edges: bytes - body, lead, skew }
    }

    /// The offset in the range of byte `i` of the edges.
    #[inline(always)]
    pub fn edge(self, i: u32) -> u32 {
        if i < self.head { i } else { i + self.body }
    }
}

/// The bytes that a warp writes with one access. With a `skew`, its last lanes only load.
#[inline(always)]
pub fn row_bytes(skew: u32) -> u32 {
    if skew == 0 { ROW } else { ROW - 2 * UNIT }
}

/// A lane's units in successive rows of a body.
#[derive(Clone, Copy)]
pub struct Rows {
    /// The offset of the first in the range. It may lie before the body.
    pub offset: i32,
    /// The bytes of the body from there on.
    left: i32,
    /// Whether the first is in the body.
    has_first: bool,
    pub skew: u32,
}

impl Rows {
    /// The calling lane's units from `start`, which counts from the body's cache line.
    #[inline(always)]
    pub fn new(split: Split, start: u32, lane: u32) -> Self {
        let first = (start + lane * UNIT) as i32 - split.lead as i32;
        Self {
            offset: first + split.head as i32,
            left: split.body as i32 - first,
            has_first: first >= 0,
            skew: split.skew,
        }
    }

    /// The address of the aligned unit that the lane loads in `row` of the source at `src`, if any.
    #[inline(always)]
    pub fn source(self, src: usize, row: u32) -> Option<usize> {
        // The last skewed unit reaches into one more aligned one.
        let left = self.left + if self.skew == 0 { 0 } else { UNIT as i32 };
        self.within(src.wrapping_add_signed((self.offset - self.skew as i32) as isize), row, left)
    }

    /// The address of the unit that `lane` stores in `row` of the destination at `dst`, if any.
    #[inline(always)]
    pub fn target(self, dst: usize, row: u32, lane: u32) -> Option<usize> {
        let left = if lane * UNIT < row_bytes(self.skew) { self.left } else { 0 };
        self.within(dst.wrapping_add_signed(self.offset as isize), row, left)
    }

    #[inline(always)]
    fn within(self, first: usize, row: u32, left: i32) -> Option<usize> {
        let distance = arch::opaque(row_bytes(self.skew)) * row;
        ((distance as i32) < left && (row != 0 || self.has_first))
            .then_some(first.wrapping_add(distance as usize))
    }
}

/// Turns the warp's units of the source into those of the destination. All lanes call this.
#[inline(always)]
pub fn realign(unit: Bits, skew: u32, lane: u32) -> Bits {
    let own = [0, 1, 2, 3].map(|i| unit.lane::<u32>(i));
    shifted(own, own.map(|word| arch::shuffle(word, (lane + 1) % WARP)), skew)
}

/// The 16 bytes that begin `skew` bytes into two units.
#[inline(always)]
fn shifted([a, b, c, d]: [u32; 4], [e, f, g, h]: [u32; 4], skew: u32) -> Bits {
    let [a, b, c, d, e, f] = if skew & 8 == 0 { [a, b, c, d, e, f] } else { [c, d, e, f, g, h] };
    let words = if skew & 4 == 0 { [a, b, c, d, e] } else { [b, c, d, e, f] };
    Bits::of(|i| ((u64::from(words[i + 1]) << 32 | u64::from(words[i])) >> (skew % 4 * 8)) as u32)
}

/// Reads up to 8 `bytes` at any address, into the low bytes of a word.
///
/// # Safety
/// They are in global memory.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn load_word(at: usize, bytes: u32) -> u64 {
    let (skew, mut pieces) = (at as u32 | bytes, [0; 8]);
    // SAFETY: each load is aligned, and within the bytes.
    unsafe {
        if skew.is_multiple_of(8) {
            return Global::load::<u64>(at).0[0];
        }
        if skew.is_multiple_of(2) {
            unroll!(k in [0 2 4 6] {
                if (k as u32) < bytes { pieces[k] = Global::load::<u16>(at + k).0[0] }
            });
        } else {
            unroll!(k in [0 1 2 3 4 5 6 7] {
                if (k as u32) < bytes { pieces[k] = Global::load::<u8>(at + k).0[0] }
            });
        }
    }
    let mut word = 0;
    unroll!(k in [0 1 2 3 4 5 6 7] { word |= pieces[k] << (8 * k) });
    word
}

/// Writes up to 8 low `bytes` of `word` at any address.
///
/// # Safety
/// They are in global memory, and no reference in use points at them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn store_word(at: usize, bytes: u32, word: u64) {
    let skew = at as u32 | bytes;
    // SAFETY: each store is aligned, and within the bytes.
    unsafe {
        if skew.is_multiple_of(8) {
            Global::store::<u64>(at, word.into());
        } else if skew.is_multiple_of(2) {
            unroll!(k in [0 2 4 6] {
                if (k as u32) < bytes { Global::store::<u16>(at + k, (word >> (8 * k)).into()) }
            });
        } else {
            unroll!(k in [0 1 2 3 4 5 6 7] {
                if (k as u32) < bytes { Global::store::<u8>(at + k, (word >> (8 * k)).into()) }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_load_of_a_body_leaves_its_source() {
        for (dst, src, bytes) in (0..32 * 16 * 100).map(|i| (i % 32, 64 + i / 32 % 16, i / 512)) {
            let Split { head, body, edges, skew, .. } = Split::new(dst, src, bytes as u32);
            assert!(body + edges == bytes as u32 && head.max(edges - head) <= Split::MAX_EDGE);
            let (first, extra) =
                (src + head as usize - skew as usize, if skew == 0 { 0 } else { 16 });
            let is_inside = first >= src && first + (body + extra) as usize <= src + bytes;
            assert!(body == 0 || is_inside && (first | (dst + head as usize)).is_multiple_of(16));
        }
    }

    #[test]
    fn a_shift_takes_sixteen_consecutive_bytes() {
        let words = |first: u8| [0, 1, 2, 3].map(|i| Bits::of(|i| first + i as u8).lane(i));
        for skew in 1..16 {
            assert_eq!(shifted(words(0), words(16), skew).0, Bits::of(|i| skew as u8 + i as u8).0);
        }
    }
}
