use symheap::device::{Atomic, Element, Op, Pe, View, kernel, println, thread};

/// The depth of a vertex that the search has not reached.
pub const UNREACHED: u32 = u32::MAX;

/// PE `v % pes` owns vertex `v` and the edges from it, and has its depth at index `v / pes`.
#[derive(Clone, Copy, Element)]
#[repr(C)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
}

/// Searches level by level, from the vertices of depth 0. `found` has a zero for each level.
#[kernel(max_threads = 256)]
pub fn search(pe: Pe, depths: View<Atomic<u32>>, edges: View<Edge>, found: View<Atomic<u32>>) {
    let (me, pes) = (pe.my_pe(), pe.n_pes());
    let depth_of = |vertex: u32| depths.at(vertex as usize / pes);
    for level in 0..found.len() {
        let (depth, mut own) = (level as u32, 0);
        for i in (thread::grid_rank()..edges.len()).step_by(thread::grid_size()) {
            let Edge { from, to } = edges.get(i);
            if pe.atomic_fetch(depth_of(from), me) == depth {
                let before = pe.atomic_fetch_min(depth_of(to), depth + 1, to as usize % pes);
                own += u32::from(before == UNREACHED);
            }
        }
        let (count, of_block) = (found.slice(level..=level), thread::reduce_block(own, Op::Sum));
        if thread::rank() == 0 {
            pe.atomic_add(count.at(0), of_block, me);
        }
        pe.grid().barrier_all();
        pe.grid().reduce(pe.world(), count, count, Op::Sum);
        let total = pe.atomic_fetch(count.at(0), me);
        if total == 0 {
            return;
        }
        if me == 0 && thread::grid_rank() == 0 {
            println!("{total:6} vertices are at depth {}", depth + 1);
        }
    }
}
