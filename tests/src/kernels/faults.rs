//! Kernels that fail, while the other PEs wait for them.

use symheap::device::{Atomic, Cmp, Op, Pe, Slot, Team, View, kernel, thread};

/// The PE that fails.
pub const CULPRIT: usize = 1;

/// The faults of [`fail`], in order. There, each fault's line ends in a comment with its name.
pub const FAULTS: [&str; 19] = [
    "pe",
    "negative_pe",
    "index",
    "range",
    "core_index",
    "panic",
    "formatted_panic",
    "length",
    "root",
    "overlap",
    "private",
    "stride",
    "misaligned",
    "not_member",
    "other_call",
    "other_length",
    "parts",
    "exit",
    "exit_zero",
];

/// The culprit's block commits fault number `fault`. The others reduce `data`, which has 16 elements.
#[rustfmt::skip]
#[kernel]
pub fn fail(pe: Pe, fault: usize, data: View<u32>, word: Slot<Atomic<u64>>, no_team: Team) {
    let (block, world, last) = (pe.block(), pe.world(), thread::rank() == 40);
    match fault {
        // An overlap is found after the header has left, so a peer could report a mismatch first.
        9 if pe.my_pe() != CULPRIT => {}
        _ if pe.my_pe() != CULPRIT => block.reduce(world, data, data, Op::Sum),
        0 => block.put(data, data, pe.n_pes()), // pe
        1 if last => pe.atomic_inc(word, 0usize.wrapping_sub(pe.my_pe())), // negative_pe
        2 => data.set(thread::rank() / 40 * 16, 1), // index
        3 => data.slice(8..data.len() + 1).set(0, 1), // range
        4 if last => data.set(0, [1, 2, 3][data.len()]), // core_index
        5 if last => panic!("the mesh is torn"), // panic
        6 => assert_eq!(data.len(), 3, "of {}", pe.my_pe()), // formatted_panic
        7 => block.get(data.slice(..5), data.slice(..4), 0), // length
        8 => block.broadcast(world, data, data, 3), // root
        9 => block.reduce(world, data.slice(1..), data.slice(..15), Op::Sum), // overlap
        10 => block.put(data.slice(..2), &[1, 2], 0), // private
        11 => block.iput(data, data, 0, 1, 2, 0), // stride
        12 => data.slice(1..).set_vector(0, [1; 4]), // misaligned
        13 => block.barrier(no_team), // not_member
        14 => block.barrier_all(), // other_call
        15 => block.reduce(world, data.slice(..9), data.slice(..9), Op::Sum), // other_length
        16 => block.fcollect(world, data, data.slice(..5)), // parts
        17 if last => pe.global_exit(7), // exit
        18 if last => pe.global_exit(0), // exit_zero
        _ => {}
    }
    // Any thread that gets here waits for ever.
    pe.signal_wait_until(word, Cmp::Eq, u64::MAX);
}

/// Each block waits in a different way for something that never happens.
#[kernel]
pub fn wait_forever(pe: Pe, word: Slot<Atomic<u64>>) {
    match thread::block_rank() {
        // Only one warp of the block polls, but the others must exit too.
        0 if thread::block_size() > 32 => loop {
            pe.block().barrier_all();
        },
        0 => pe.block().barrier_all(),
        1 => while !pe.test(word, Cmp::Eq, 1) {},
        2 => while pe.signal_fetch(word) == 0 {},
        3 => while pe.atomic_compare_swap(word, 1, 2, 0) == 0 {},
        _ => pe.grid().join(),
    }
}

/// A loop that never checks for an abort. It ends by itself, well after the job's deadline.
#[kernel]
pub fn ignore_everything(_: Pe) {
    super::lag(12_000_000);
}

/// Every thread makes a thread-scoped collective call that only one thread may make.
#[kernel]
pub fn all_threads_sync(pe: Pe) {
    if pe.my_pe() == CULPRIT {
        pe.warp().barrier_all();
    } else {
        super::lag(2000);
        pe.block().barrier_all();
    }
}

#[kernel]
pub fn join_grid(pe: Pe) {
    if pe.my_pe() == CULPRIT {
        pe.grid().join();
    }
}

/// Calls `alltoallv` with offsets that, on the culprit, lie past the end of the source.
#[kernel]
pub fn bad_offsets(pe: Pe, data: View<u32>, offsets: View<usize>) {
    let lists = pe.n_pes() + 1;
    offsets.set(pe.n_pes(), if pe.my_pe() == CULPRIT { 9 } else { 0 });
    pe.block().alltoallv(
        pe.world(),
        data.slice(8..),
        offsets.row(1, lists),
        data.slice(..8),
        offsets.row(0, lists),
    );
}

/// The culprit passes a different argument to a collective. `which` selects the argument.
#[kernel]
pub fn disagree(pe: Pe, which: usize, data: View<u32>) {
    let (block, world, odd) = (pe.block(), pe.world(), pe.my_pe() == CULPRIT);
    let part = data.row(usize::from(odd && which == 2), 4);
    match which {
        0 => block.broadcast(world, part, part, odd.into()),
        1 if odd => block.reduce(world, part.cast::<f32>(), part.cast(), Op::Max),
        _ => block.reduce(world, part, part, Op::Sum),
    }
}

/// Makes a view of `len` elements at `at`.
#[kernel]
pub fn raw_view(pe: Pe, at: usize, len: usize) {
    if pe.my_pe() == CULPRIT {
        // SAFETY: the range is deliberately invalid, for `SYMHEAP_CHECK` to reject. The view is
        // never accessed.
        let _ = unsafe { View::<u32>::from_raw_parts(at as _, len) };
    }
    pe.block().barrier_all();
}
