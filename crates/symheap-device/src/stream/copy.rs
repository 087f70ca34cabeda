//! The copies of a block, whose warps share several parts at once.

use super::channel::{lane, thread_rank, threads};
use super::stage::Listed;
use super::table::{List, Table};
use super::unit::{LINE, ROW, Rows, Split, UNIT, load_word, realign, row_bytes, store_word};
use crate::arch::{self, Bits, Global, Load, Passing, Store, Streamed, WARP};

/// The rows that a warp has in flight, which make a tile.
const DEPTH: u32 = 8;

/// Calls `f` with the calling warp's share of the first `tiles` tiles of each source of `stage`. The
/// warps go through all sources side by side, and so keep all links busy.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn each_tile(table: Table, stage: u32, tiles: impl Fn(u32) -> u32, mut f: impl FnMut(u32, u32)) {
    let (mut part, mut tile) = (thread_rank() / WARP, 0);
    loop {
        let Listed { bytes, sources, .. } = table.stage(stage);
        if sources == 1 {
            (part, tile) = (0, tile + part);
        }
        while part >= sources {
            (part, tile) = (arch::opaque(part - sources), tile + 1);
        }
        if tile >= tiles(bytes) {
            return;
        }
        f(part, tile);
        part += threads() / WARP;
    }
}

/// Calls `f` with each target of source `part`, which is at `src`.
#[inline(always)]
fn each_target(table: Table, stage: u32, (part, src): (u32, usize), mut f: impl FnMut(usize)) {
    let (mut entry, end) = (part, part + table.stage(stage).copies);
    while entry < end {
        let dst = table.entry(stage, List::To, entry);
        if dst != src {
            f(dst);
        }
        entry = arch::opaque(entry + 1);
    }
}

/// Copies each source of `stage` to its targets. All addresses and sizes are multiples of 16.
///
/// # Safety
/// All ranges are in global memory. Each target is either its source, or apart from all sources.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn aligned(table: Table, stage: u32) {
    each_tile(
        table,
        stage,
        |bytes| bytes.div_ceil(DEPTH * ROW),
        |part, tile| {
            let (src, start) = (table.entry(stage, List::From, part), tile * DEPTH * ROW);
            let (offset, mut units) = (start + lane() * UNIT, [Bits::default(); DEPTH as usize]);
            let left = table.entry(stage, List::Bytes, part) as i32 - offset as i32;
            let has = |flag| table.stage(stage).flags & flag != 0;
            // SAFETY: the rows are aligned, and within the source and the targets as far as is `left`.
            unsafe {
                match has(Listed::SOURCES_PASS) {
                    true => load_rows::<Passing>(src + offset as usize, left, &mut units),
                    false => load_rows::<Streamed>(src + offset as usize, left, &mut units),
                }
                each_target(table, stage, (part, src), |dst| match has(Listed::TARGETS_PASS) {
                    true => store_rows::<Passing>(dst + offset as usize, left, &units),
                    false => store_rows::<Global>(dst + offset as usize, left, &units),
                });
            }
        },
    );
}

/// # Safety
/// The lane's units within the bytes that are `left` from `at` are aligned, and in global memory.
#[inline(always)]
unsafe fn load_rows<L: Load>(at: usize, left: i32, units: &mut [Bits; DEPTH as usize]) {
    unroll!(k in [0 1 2 3 4 5 6 7] {
        if left > (k as u32 * ROW) as i32 {
            // SAFETY: the unit is within those bytes.
            units[k] = unsafe { L::load::<Bits>(at + k * ROW as usize) };
        }
    });
}

/// # Safety
/// As for [`load_rows`].
#[inline(always)]
unsafe fn store_rows<S: Store>(at: usize, left: i32, units: &[Bits; DEPTH as usize]) {
    unroll!(k in [0 1 2 3 4 5 6 7] {
        if left > (k as u32 * ROW) as i32 {
            // SAFETY: the unit is within those bytes.
            unsafe { S::store::<Bits>(at + k * ROW as usize, units[k]) }
        }
    });
}

/// Like [`aligned`], for any addresses and sizes.
///
/// # Safety
/// As for [`aligned`], and the targets of one source have the same alignment.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn ragged(table: Table, stage: u32) {
    // The first tile of each part stands for its edges.
    let tiles = |bytes: u32| 1 + (bytes + LINE).div_ceil(DEPTH * row_bytes(1));
    each_tile(table, stage, tiles, |part, tile| {
        let (src, len) =
            (table.entry(stage, List::From, part), table.entry(stage, List::Bytes, part));
        let split = Split::new(table.entry(stage, List::To, part), src, len as u32);
        let Some(tile) = tile.checked_sub(1) else {
            let mut i = lane();
            while i < split.edges {
                let offset = split.edge(i) as usize;
                // SAFETY: the byte is within the part.
                unsafe {
                    let byte = Global::load::<u8>(src + offset);
                    each_target(table, stage, (part, src), |dst| {
                        Global::store::<u8>(dst + offset, byte)
                    });
                }
                i += WARP;
            }
            return;
        };
        let start = tile * DEPTH * row_bytes(split.skew);
        if start >= split.lead + split.body {
            return;
        }
        let (rows, mut units) =
            (Rows::new(split, start, lane()), [Bits::default(); DEPTH as usize]);
        unroll!(k in [0 1 2 3 4 5 6 7] {
            if let Some(at) = rows.source(src, k as u32) {
                // SAFETY: the unit is aligned, and within the source.
                units[k] = unsafe { Streamed::load::<Bits>(at) };
            }
        });
        if split.skew != 0 {
            let lane = lane();
            unroll!(k in [0 1 2 3 4 5 6 7] { units[k] = realign(units[k], split.skew, lane) });
        }
        each_target(table, stage, (part, src), |dst| {
            let lane = lane();
            unroll!(k in [0 1 2 3 4 5 6 7] {
                if let Some(at) = rows.target(dst, k as u32, lane) {
                    // SAFETY: the unit is in the body, which is aligned in every target.
                    unsafe { Global::store::<Bits>(at, units[k]) }
                }
            });
        });
    });
}

/// A copy between the elements of a strided all-to-all and their packed form.
#[derive(Clone, Copy)]
pub struct Strided {
    /// The size of an element.
    pub size: usize,
    /// The bytes from the end of an element to the start of the next.
    pub gap: usize,
    /// Whether the elements are the source.
    pub packs: bool,
}

impl Strided {
    /// Copies each source of `stage` to its target. The strided side is listed by its first element.
    ///
    /// # Safety
    /// The elements and the packed bytes are in global memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn copy(self, table: Table, stage: u32) {
        let (Listed { offset, sources, .. }, piece) =
            (table.stage(stage), 1 << (self.size as u32 | 8).trailing_zeros());
        for part in 0..sources {
            let [from, to, len] =
                [List::From, List::To, List::Bytes].map(|list| table.entry(stage, list, part));
            let mut done = (thread_rank() * piece) as usize;
            while done < len {
                let spread = offset + done + (offset + done) / self.size.max(1) * self.gap;
                let (to, from) = if self.packs {
                    (to + done, from + spread)
                } else {
                    (to + spread, from + done)
                };
                // SAFETY: the piece lies within one element, and within the packed bytes.
                unsafe { store_word(to, piece, load_word(from, piece)) };
                done += (threads() * piece) as usize;
            }
        }
    }
}
