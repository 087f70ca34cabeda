//! The solver. Each PE has a band of rows, with a halo row above and below.

use symheap::device::{Atomic, Cmp, Op, Pe, Signal, Slot, View, kernel, thread, warp};

pub const BLOCK: usize = 256;
/// Cells in one 16-byte access. Rows are padded to a multiple of this.
pub const LANES: usize = 4;

/// The rows of the plate that `pe` updates. The plate's first and last rows never change.
pub fn band(height: usize, pe: usize, pes: usize) -> core::ops::Range<usize> {
    1 + (height - 2) * pe / pes..1 + (height - 2) * (pe + 1) / pes
}

/// Runs until no cell changes by more than `tolerance`, or for `iterations`. It checks every
/// `interval` iterations, and then writes the iteration and the change to `progress`.
#[kernel(max_threads = 256, min_blocks = 3)]
pub fn solve(
    pe: Pe,
    even: View<f32>,
    odd: View<f32>,
    arrived: View<Atomic<u64>>,
    largest: Slot<Atomic<u32>>,
    residual: Slot<f32>,
    progress: Slot<u64>,
    size: [usize; 2],
    iterations: u32,
    interval: u32,
    tolerance: f32,
) {
    let (me, pes, [width, height]) = (pe.my_pe(), pe.n_pes(), size);
    let (rows, stride) = (band(height, me, pes).len(), width.next_multiple_of(LANES));
    let (mut old, mut new) = (even, odd);
    for iteration in 1..iterations + 1 {
        let look = iteration % interval == 0 || iteration == iterations;
        let mut change = sweep(new, old, width, rows);
        if look {
            for bit in 0..warp::SIZE.ilog2() {
                change = change.max(warp::shuffle_xor(change, 1 << bit));
            }
            if warp::lane() == 0 {
                // Floats that are not negative sort as their bits do.
                pe.atomic_max(largest, change.to_bits(), me);
            }
        }
        pe.grid().join();

        // The neighbour has signalled since it read the halo that this overwrites.
        let done = Signal::Set(iteration.into());
        if me > 0 && thread::block_rank() == 0 {
            let halo = new.row(band(height, me - 1, pes).len() + 1, stride);
            pe.block().put_signal(halo, new.row(1, stride), arrived.at(1), done, me - 1);
        }
        if me + 1 < pes && thread::block_rank() == thread::blocks() - 1 {
            pe.block().put_signal(
                new.row(0, stride),
                new.row(rows, stride),
                arrived.at(0),
                done,
                me + 1,
            );
        }
        if thread::rank() == 0 && me > 0 || thread::rank() == 1 && me + 1 < pes {
            pe.signal_wait_until(arrived.at(thread::rank()), Cmp::Ge, iteration.into());
        }
        thread::sync_block();

        if look {
            if thread::grid_rank() == 0 {
                residual.set(f32::from_bits(pe.atomic_swap(largest, 0, me)));
                pe.thread().reduce(pe.world(), residual.view(), residual.view(), Op::Max);
                pe.p(
                    progress,
                    u64::from(iteration) << 32 | u64::from(residual.get().to_bits()),
                    me,
                );
            }
            pe.grid().join();
            if residual.get() <= tolerance {
                return;
            }
        }
        (old, new) = (new, old);
    }
}

/// One Jacobi step on this thread's cells. Returns their largest change.
///
/// The band is cut into strips a block wide. The strips' rows are shared out evenly, and each
/// thread walks down its part, so that a cell is loaded from memory once.
#[inline(always)]
fn sweep(new: View<f32>, old: View<f32>, width: usize, rows: usize) -> f32 {
    let vectors = width.div_ceil(LANES);
    let work = vectors.div_ceil(BLOCK) * rows;
    let share = work.div_ceil(thread::blocks());
    let (mut next, end) =
        (share * thread::block_rank(), work.min(share * (thread::block_rank() + 1)));
    let mut change = 0.0;
    while next < end {
        let (column, top) = (next / rows * BLOCK + thread::rank(), next % rows);
        let mut left = (rows - top).min(end - next);
        next += left;
        if column >= vectors {
            continue;
        }
        let at = (top + 1) * vectors + column;
        let fixed =
            core::array::from_fn(|lane| column + lane == 0 || column * LANES + lane >= width - 1);
        let mut walk = Walk {
            new,
            old,
            vectors,
            at,
            fixed,
            above: old.get_vector(at - vectors),
            here: old.get_vector(at),
        };
        while left >= 4 {
            walk.step::<4>(&mut change);
            left -= 4;
        }
        (0..left).for_each(|_| walk.step::<1>(&mut change));
    }
    change
}

/// One thread's walk down a column of vectors.
struct Walk {
    new: View<f32>,
    old: View<f32>,
    /// The vectors in a row.
    vectors: usize,
    /// The index of `here`, in vectors.
    at: usize,
    /// Which of the vector's cells are on the plate's edge, or past it.
    fixed: [bool; LANES],
    above: [f32; LANES],
    here: [f32; LANES],
}

impl Walk {
    /// Goes down `ROWS` rows, with all their loads in flight together.
    #[inline(always)]
    fn step<const ROWS: usize>(&mut self, change: &mut f32) {
        let mut loaded = [([0.0; LANES], 0.0, 0.0); ROWS];
        for (row, cells) in loaded.iter_mut().enumerate() {
            let at = self.at + row * self.vectors;
            *cells = (
                self.old.get_vector(at + self.vectors),
                self.old.get(at * LANES - 1),
                self.old.get((at + 1) * LANES),
            );
        }
        for &(below, left, right) in &loaded {
            let row = [left, self.here[0], self.here[1], self.here[2], self.here[3], right];
            let mut cells = self.here;
            for lane in 0..LANES {
                let mean = 0.25 * (self.above[lane] + below[lane] + row[lane] + row[lane + 2]);
                cells[lane] = if self.fixed[lane] { self.here[lane] } else { mean };
                *change = change.max((cells[lane] - self.here[lane]).abs());
            }
            self.new.set_vector(self.at, cells);
            (self.above, self.here, self.at) = (self.here, below, self.at + self.vectors);
        }
    }
}
