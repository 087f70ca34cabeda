//! The CUDA intrinsics and the queries.

use symheap::device::{
    Atomic, Cmp, Dim3, Op, Pe, Slot, Span, Team, View, abi, constant, dynamic_shared, kernel, math,
    shared, thread, warp,
};

pub const NONE: usize = usize::MAX;

/// Logs a row for each thread: its thread and block indices, both dimensions, and its flat ranks.
#[kernel]
pub fn indices(_: Pe, log: View<[usize; 3]>) {
    let row = log.row(thread::grid_rank(), 7);
    let dims = [thread::index(), thread::block_index(), thread::block_dim(), thread::grid_dim()];
    dims.iter().enumerate().for_each(|(i, &Dim3 { x, y, z })| row.set(i, [x, y, z]));
    row.set(4, [thread::rank(), thread::block_rank(), thread::grid_size()]);
    row.set(5, [warp::lane(), warp::rank(), warp::size()]);
    row.set(6, [thread::cluster_rank(), thread::cluster_size(), 0]);
}

/// Each block reads the value that the next block of its cluster wrote.
#[kernel]
pub fn swap_in_cluster(_: Pe, cells: View<usize>, log: View<usize>) {
    let (block, rank, size) =
        (thread::block_rank(), thread::cluster_rank(), thread::cluster_size());
    if rank == 1 {
        super::lag(30);
    }
    cells.set(block, block + 100);
    thread::sync_cluster();
    log.set(block, cells.get(block - rank + (rank + 1) % size));
}

/// Reverses each block's values through two static arrays and the end of the dynamic one, and
/// sends them from shared memory to the next PE.
#[kernel]
pub fn through_shared(pe: Pe, dst: View<u32>, src: View<u32>) {
    shared!(first: [u32; 96]);
    shared!(second: [u32; 96]);
    let (i, dynamic) = (thread::rank(), dynamic_shared::<u32>());
    let third = dynamic.slice(dynamic.len() - 96..);
    first.set(i, src.get(thread::grid_rank()));
    second.set(i, 1_000_000);
    thread::sync_block();
    third.set(i, first.get(95 - i) + second.get((i + 40) % 96) + dynamic.len() as u32);
    pe.block().put(dst.row(thread::block_rank(), 96), third, (pe.my_pe() + 1) % pe.n_pes());
}

#[kernel]
pub fn shuffles(_: Pe, log: View<[u64; 6]>) {
    let (rank, wide) = (thread::rank(), (thread::rank() as u64) << 40 | 7);
    let odd = warp::shuffle_xor([rank as u8; 7], 5);
    let row = [
        warp::shuffle(wide, rank * 3 % 32),
        warp::shuffle_up(rank as u16, 2).into(),
        warp::shuffle_down(rank as f32, 3) as u64,
        odd[0].into(),
        odd[6].into(),
        warp::ballot(rank % 3 == 0),
    ];
    log.set(rank, row);
}

pub const EXACT: usize = 16;

#[inline(always)]
pub fn exact<T: math::Real>(x: T, y: T) -> [T; EXACT] {
    use math::*;
    [
        sqrt(x),
        fma(x, y, x),
        floor(x),
        ceil(x),
        round(x),
        exp(x),
        exp2(x),
        ln(x),
        log2(x),
        pow(x, y),
        sin(x),
        cos(x),
        tan(x),
        atan2(y, x),
        tanh(x),
        erf(x),
    ]
}

#[kernel]
pub fn functions(
    _: Pe,
    inputs: View<f64>,
    single: View<[f32; EXACT]>,
    double: View<[f64; EXACT]>,
    fast: View<[f32; 7]>,
) {
    use math::fast::*;
    let (i, y) = (thread::rank(), 1.7);
    let x = inputs.get(i) as f32;
    single.set(i, exact(x, y as f32));
    double.set(i, exact(inputs.get(i), y));
    fast.set(i, [exp(x), exp2(x), log2(x), rsqrt(x), sin(x), cos(x), tanh(x)]);
}

constant!(pub TABLE: [u16; 5]);
constant!(pub UNSET: [u64; 2]);

/// Logs its parameters, its constants, and how two slices compare, which needs `memcmp`.
#[kernel]
pub fn parameters(
    _: Pe,
    a: u8,
    b: u128,
    c: [u16; 3],
    d: f32,
    log: View<u64>,
    text: [u8; 9],
    e: i8,
) {
    let (left, right) = text.split_at(a as usize);
    let values = [
        a.into(),
        (b >> 64) as u64,
        b as u64,
        c[2].into(),
        d as u64,
        e as u64,
        left.cmp(right) as u64,
        UNSET.get(1),
    ];
    values.iter().enumerate().for_each(|(i, &value)| log.set(i, value));
    (0..5).for_each(|i| log.set(values.len() + i, TABLE.get(i).into()));
}

/// Logs the queries, then each member's world number, then each PE's rank in the team.
#[kernel]
pub fn queries(pe: Pe, team: Team, log: View<usize>) {
    let (world, pes) = (pe.world(), pe.n_pes());
    log.set_vector(
        0,
        [
            pe.my_pe(),
            pes,
            world.my_pe(),
            world.n_pes(),
            team.is_member().into(),
            team.my_pe(),
            team.n_pes(),
            0,
        ],
    );
    for i in 0..=pes {
        log.set(8 + i, team.translate_pe(i, world).unwrap_or(NONE));
        log.set(9 + pes + i, world.translate_pe(i, team).unwrap_or(NONE));
    }
}

/// Writes elements 0 to 3 on the next PE and reads 4 to 7 from it, each in a different way.
#[kernel]
pub fn single_elements(pe: Pe, data: View<[u16; 3]>, log: View<[u16; 3]>) {
    let (me, next) = (pe.my_pe() as u16, (pe.my_pe() + 1) % pe.n_pes());
    let theirs = pe.ptr(data, next);
    pe.p(data.at(0), [me, 0, 1], next);
    match theirs {
        Some(theirs) => theirs.set(1, [me, 1, 1]),
        None => pe.thread().iput(data.slice(1..), &[[me, 1, 1]], 1, 1, 1, next),
    }
    let fifth = theirs.map_or_else(|| pe.g(data.at(5), next), |theirs| theirs.get(5));
    pe.thread().put(data.slice(2..4), &[[me, 2, 1], [me, 3, 1]], next);
    let mut private = [[0; 3]; 4];
    pe.thread().iget(&mut private, data.slice(6..), 3, 1, 2, next);
    log.set_vector(0, [pe.g(data.at(4), next), fifth, private[0], private[3]]);
}

/// Every block sums across its own team, all at once.
#[kernel]
pub fn two_teams(pe: Pe, row: Team, column: Team, data: View<u64>, rounds: u32) {
    let (team, ours) =
        if thread::block_rank() == 0 { (row, data.slice(..1)) } else { (column, data.slice(1..)) };
    for _ in 0..rounds {
        pe.block().reduce(team, ours, ours, Op::Sum);
    }
}

#[kernel]
pub fn set_flag(pe: Pe, flag: Slot<Atomic<u32>>) {
    pe.atomic_set(flag, 1, pe.my_pe());
}

/// Waits for `flag`, then doubles `data`.
#[kernel]
pub fn double_when_set(pe: Pe, flag: Slot<Atomic<u32>>, data: View<u32>) {
    pe.wait_until(flag, Cmp::Eq, 1);
    (0..data.len()).for_each(|i| data.set(i, 2 * data.get(i)));
}

#[kernel]
pub fn double_foreign(_: Pe, data: Span<u32>) {
    data.set(thread::rank(), 2 * data.get(thread::rank()));
}

/// Terminates only if every thread of the grid is resident at once.
#[kernel]
pub fn count_threads(pe: Pe, total: Slot<Atomic<u64>>) {
    if thread::rank() == 0 {
        pe.atomic_add(total, thread::block_size() as u64, 0);
    }
    pe.grid().barrier_all();
}

#[kernel(max_threads = 64)]
pub fn fill_late(_: Pe, data: View<u8>, value: u8) {
    super::lag(20_000);
    (0..data.len()).for_each(|i| data.set(i, value));
}

/// Fills a new team's packet buffers, and then runs until its epoch has wrapped. It logs how many
/// packet words were nonzero before and after the wrap.
#[kernel]
pub fn outlive_packets(pe: Pe, team: Team, data: View<u64>, log: View<usize>) {
    // SAFETY: `Team` consists of six `u32`s, with no padding. The fifth is the offset of its state.
    let state = unsafe { core::mem::transmute::<Team, [u32; 6]>(team) }[4] as usize;
    let scratch = (data.as_ptr() as usize & !(abi::SEGMENT_ALIGN - 1)) + state + abi::TEAM_SCRATCH;
    // SAFETY: the heap is small, so `data` is in the first 4 GiB of the segment, which begins with
    // the control block. `scratch` therefore points to the team's packet buffers.
    let scratch = unsafe {
        Span::<u64>::from_raw_parts(scratch as *mut u64, 2 * abi::PACKETS * abi::PACKET_BYTES / 8)
    };
    let count = || (0..scratch.len()).filter(|&i| scratch.get(i) != 0).count();
    (0..2).for_each(|_| pe.thread().reduce(team, data, data, Op::Max));
    log.set(0, count());
    (0..20).for_each(|_| pe.thread().sync(team));
    log.set(1, count());
}
