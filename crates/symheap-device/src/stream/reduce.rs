//! The reductions and scans of a block.

use super::channel::{lane, thread_rank, threads};
use super::operator::{BATCH, Reduction, Spread};
use super::stage::Listed;
use super::table::{List, Table};
use super::unit::{LINE, Split, UNIT, load_word, realign, row_bytes, store_word};
use crate::arch::{self, Bits, Global, Load, Store, Streamed, WARP};

/// The fast path of [`general`], for sums of floats. Unless it is `RAGGED`, all addresses and the size
/// are multiples of 16.
///
/// # Safety
/// As for [`general`].
#[inline(always)]
pub unsafe fn sums<const RAGGED: bool>(op: Reduction, table: Table, stage: u32) {
    op.for_each_float(
        #[inline(always)]
        // SAFETY: the requirements are this function's.
        |op| unsafe {
            match table.stage(stage).sources {
                2 => sum_tiles::<RAGGED, 4>(op, table, stage),
                _ => sum_tiles::<RAGGED, 1>(op, table, stage),
            }
        },
    )
}

/// A batch of loads is `ROWS` rows of `BATCH / ROWS` sources.
///
/// # Safety
/// As for [`general`]. With more than one row, there are two sources.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn sum_tiles<const RAGGED: bool, const ROWS: usize>(
    op: Reduction,
    table: Table,
    stage: u32,
) {
    let (entry, width) = (|list, entry| table.entry(stage, list, entry), (BATCH / ROWS) as u32);
    let skew = if RAGGED { skew(table, stage) } else { 0 };
    let (Listed { bytes, sources, .. }, row) = (table.stage(stage), row_bytes(skew));
    let lead = if RAGGED { entry(List::To, 0) as u32 % LINE } else { 0 };
    // The offset in the range of the warp's tile. It wraps around if that begins before the range.
    let mut start = (thread_rank() / WARP * ROWS as u32 * row).wrapping_sub(lead);
    while (start as i32) < bytes as i32 {
        let offset = start.wrapping_add(lane() * UNIT);
        let at = |list, index, offset: u32| {
            entry(list, index).wrapping_add_signed(offset as i32 as isize)
        };
        let (mut total, mut done, first) = (op.start(), 0, offset.wrapping_sub(skew));
        let units = loop {
            let mut units = [op.neutral(); BATCH];
            unroll!(k in [0 1 2 3 4 5 6 7] {
                let (source, distance) = (done + k as u32 % width, k as u32 / width * row);
                if is_within(first.wrapping_add(distance), bytes) && (ROWS > 1 || source < sources) {
                    let at = at(List::From, source, first).wrapping_add(distance as usize);
                    // SAFETY: the unit is aligned, and within its source.
                    units[k] = unsafe { Streamed::load::<Bits>(at) };
                }
            });
            op.sum(&mut units, &mut total, ROWS > 1);
            done = arch::opaque(done + width);
            if ROWS > 1 || done >= sources {
                break units;
            }
        };
        let mut results: [Bits; ROWS] =
            core::array::from_fn(|k| units[(k + 1) * width as usize - 1]);
        if skew != 0 {
            results = results.map(|result| realign(result, skew, lane()));
        }
        let (writes, mut target) = (lane() * UNIT < row, 0);
        let is_whole =
            |k: usize| writes && is_in_body(first.wrapping_add(k as u32 * row), skew, bytes);
        while target < table.stage(stage).copies {
            let to = at(List::To, target, offset);
            unroll!(k in [0 1 2 3] {
                if let Some(&result) = results.get(k).filter(|_| is_whole(k)) {
                    // SAFETY: the unit is aligned, and within the target.
                    unsafe { Global::store::<Bits>(to.wrapping_add(k * row as usize), result) }
                }
            });
            target = arch::opaque(target + 1);
        }
        start = start.wrapping_add(threads() / WARP * ROWS as u32 * row);
    }
}

/// The distance of the sources of `stage` from the alignment of its targets.
#[inline(always)]
fn skew(table: Table, stage: u32) -> u32 {
    (table.entry(stage, List::From, 0) as u32).wrapping_sub(table.entry(stage, List::To, 0) as u32)
        % UNIT
}

/// Whether the unit at `offset`, which may have wrapped around, lies within the first `bytes`.
#[inline(always)]
fn is_within(offset: u32, bytes: u32) -> bool {
    offset < bytes.saturating_sub(UNIT - 1)
}

/// Whether the result that begins `skew` bytes into the sources' unit at `offset` is in the body of
/// their [`Split`]. With a skew, it needs the next unit too.
#[inline(always)]
fn is_in_body(offset: u32, skew: u32, bytes: u32) -> bool {
    is_within(offset, if skew == 0 { bytes } else { bytes.saturating_sub(UNIT) })
}

/// Reduces the sources of `stage`, in their order, into each of its targets. A scan has a target for
/// each source. It leaves out the [`edges`].
///
/// One thread handles an offset of all of them, so a source may be a target. A thread has a batch of
/// loads in flight: one row of eight sources, or four rows if there are only two.
///
/// # Safety
/// All ranges are in global memory, and aligned for the dtype. The sources have the same alignment,
/// and so have the targets.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn general(op: Reduction, table: Table, stage: u32) {
    let listed = |list, index| table.entry(stage, list, index);
    // The table is read again wherever that saves a register while the loads are in flight.
    let skew = || skew(table, stage);
    let is_pair = || table.stage(stage).sources == 2 && !op.is_scan();
    // A scan has a result for each source, and there are registers for four.
    let batch = || if op.is_scan() { BATCH as u32 / 2 } else { BATCH as u32 };
    let tile = || row_bytes(skew()) * if is_pair() { BATCH as u32 / 2 } else { 1 };
    // The offset in the range of this lane's first unit. Warps begin on the targets' cache lines.
    let mut offset = (thread_rank() / WARP * tile() + lane() * UNIT) as i32
        - (listed(List::To, 0) as u32 % LINE) as i32;
    while offset - ((lane() * UNIT) as i32) < table.stage(stage).bytes as i32 {
        let (mut total, mut before, mut done) = (op.start(), Bits::default(), 0);
        loop {
            let (Listed { bytes, sources, .. }, skew) = (table.stage(stage), skew());
            let (first, row) = (arch::opaque(offset as u32).wrapping_sub(skew), row_bytes(skew));
            let is_wanted = |at: u32| is_within(at, bytes);
            let at =
                |index, at: u32| listed(List::From, index).wrapping_add_signed(at as i32 as isize);
            let mut units = [op.neutral(); BATCH];
            // SAFETY: each unit is aligned, and within its source.
            unsafe {
                if is_pair() {
                    unroll!(k in [0 2 4 6] {
                        let offset = first.wrapping_add(k as u32 / 2 * row);
                        if is_wanted(offset) {
                            units[k] = Streamed::load::<Bits>(at(0, offset));
                            units[k + 1] = Streamed::load::<Bits>(at(1, offset));
                        }
                    });
                } else {
                    let count = if is_wanted(first) { batch().min(sources - done) } else { 0 };
                    unroll!(k in [0 1 2 3 4 5 6 7] {
                        if (k as u32) < count {
                            units[k] = Streamed::load::<Bits>(at(done + k as u32, first));
                        }
                    });
                }
            }
            op.fold_any(&mut units, &mut total, is_pair());

            // The results are written one after another.
            let ([a, b, c, d, _, f, _, h], left) = (units, table.stage(stage).sources - done);
            let (mut units, results) = match is_pair() {
                true => ([b, d, f, h], 4),
                false if op.is_scan() => ([a, b, c, d], left.min(batch())),
                false => ([h, b, c, d], u32::from(left <= batch())),
            };
            let mut k = 0;
            while k < results {
                let mut result = units[0];
                if op.spread == Spread::Exclusive {
                    core::mem::swap(&mut result, &mut before);
                }
                let (targets, row) = match op.is_scan() {
                    true => (done + k..done + k + 1, 0),
                    false => (0..table.stage(stage).copies, k),
                };
                // SAFETY: the targets are in global memory, and have the same alignment.
                unsafe { write(table, stage, targets, [offset, row as i32], result) };
                k = arch::opaque(k + 1);
                units = [units[1], units[2], units[3], units[3]];
            }
            done += batch();
            if done >= table.stage(stage).sources {
                break;
            }
        }
        offset += (threads() / WARP * tile()) as i32;
    }
}

/// Writes what lies in the body of the `targets` of the warp's results in a `row` from this lane's `offset`.
/// All lanes call this.
///
/// # Safety
/// The targets are in global memory, and aligned at `offset`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn write(
    table: Table,
    stage: u32,
    targets: core::ops::Range<u32>,
    [offset, row]: [i32; 2],
    mut result: Bits,
) {
    let skew = skew(table, stage);
    let (lane, offset) = (lane(), offset + row * row_bytes(skew) as i32);
    if skew != 0 {
        result = realign(result, skew, lane);
    }
    let first = (offset as u32).wrapping_sub(skew);
    if lane * UNIT < row_bytes(skew) && is_in_body(first, skew, table.stage(stage).bytes) {
        let at = |target| table.entry(stage, List::To, target) + offset as usize;
        // SAFETY: the unit is aligned, and within each target.
        targets.for_each(|target| unsafe { Global::store::<Bits>(at(target), result) });
    }
}

/// Reduces the bytes before and after the body, for which an aligned load would leave the sources.
/// A warp takes each word of them. The last warps go first, since they have the fewest tiles.
///
/// # Safety
/// As for [`general`].
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn edges(op: Reduction, table: Table, stage: u32) {
    let mut word = (threads() - 1 - thread_rank()) / WARP;
    while word < 2 * Split::MAX_EDGE / 8 {
        let [to, from] = [List::To, List::From].map(|list| table.entry(stage, list, 0));
        let bytes = table.stage(stage).bytes;
        let Split { head, body, .. } = Split::new(to, from, bytes);
        let (start, end) = if word.is_multiple_of(2) { (0, head) } else { (head + body, bytes) };
        let offset = start + word / 2 * 8;
        if offset < end {
            // SAFETY: these bytes are within all sources and targets.
            unsafe { reduce_word(op, table, stage, offset as usize, (end - offset).min(8)) }
        }
        word += threads() / WARP;
    }
}

/// Reduces up to 8 `bytes` at `offset`, with a lane for each source and each target. All lanes call this.
///
/// # Safety
/// They are whole elements within all sources and targets, which are in global memory.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn reduce_word(op: Reduction, table: Table, stage: u32, offset: usize, bytes: u32) {
    let at = |list, entry| table.entry(stage, list, entry) + offset;
    let Listed { sources, copies, .. } = table.stage(stage);
    let (mut total, mut word, mut result, mut source) = (op.start(), 0, 0, 0);
    // SAFETY: the bytes are within each source and target.
    unsafe {
        while source < sources {
            if source % WARP == 0 {
                if source + lane() < sources {
                    word = load_word(at(List::From, source + lane()), bytes);
                }
                // A target may be another lane's source.
                arch::sync_warp();
            }
            let [low, high] = [word as u32, (word >> 32) as u32]
                .map(|half| u64::from(arch::shuffle(half, source % WARP)));
            op.add_word(&mut total, high << 32 | low);
            let next = if op.is_scan() || source + 1 == sources { op.word_of(total) } else { 0 };
            if op.is_scan() && lane() == source % WARP {
                let prefix = if op.spread == Spread::Exclusive { result } else { next };
                store_word(at(List::To, source), bytes, prefix);
            }
            (result, source) = (next, arch::opaque(source + 1));
        }
        let mut target = lane();
        while target < copies && !op.is_scan() {
            store_word(at(List::To, target), bytes, result);
            target += WARP;
        }
    }
}
