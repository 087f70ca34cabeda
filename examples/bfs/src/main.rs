//! A breadth-first search of a random graph, in one kernel: `bfs`, or `symheap run -n 8 bfs`.

mod kernels;

use std::collections::VecDeque;

use kernels::{Edge, UNREACHED};
use symheap::{Atomic, Context, Launch, ProgramResult};

const VERTICES_PER_PE: usize = 5000;
const DEGREE: usize = 3;

/// The vertices that `vertex` has edges to, among `all`.
fn neighbours(vertex: usize, all: usize) -> [usize; DEGREE] {
    let mix = |n: usize| (n as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    std::array::from_fn(|k| mix(DEGREE * vertex + k) as usize % all)
}

fn sequential_depths(all: usize) -> Vec<u32> {
    let (mut depths, mut queue) = (vec![UNREACHED; all], VecDeque::from([0]));
    depths[0] = 0;
    while let Some(from) = queue.pop_front() {
        for to in neighbours(from, all) {
            if depths[to] == UNREACHED {
                depths[to] = depths[from] + 1;
                queue.push_back(to);
            }
        }
    }
    depths
}

fn search(ctx: &Context) -> ProgramResult<()> {
    let (me, all) = (ctx.my_pe(), VERTICES_PER_PE * ctx.n_pes());
    let own = || (me..all).step_by(ctx.n_pes());
    let edges_from =
        |from: usize| neighbours(from, all).map(|to| Edge { from: from as u32, to: to as u32 });
    let edges = ctx.alloc_from(&Vec::from_iter(own().flat_map(edges_from)))?;
    let depths = ctx.alloc::<Atomic<u32>>(VERTICES_PER_PE)?;
    depths.copy_from(&Vec::from_iter(own().map(|v| if v == 0 { 0 } else { UNREACHED })))?;
    // This also keeps a PE from starting before all have set their depths.
    let found = ctx.alloc(all)?;

    let kernel = ctx.load(kernels::search)?;
    let blocks = kernel.max_collective_blocks(Launch::new(1, 256))?.min(4);
    kernel.launch_collective(Launch::new(blocks, 256), (&depths, &edges, &found))?;

    let expected = sequential_depths(all);
    assert_eq!(depths.to_vec()?, Vec::from_iter(own().map(|vertex| expected[vertex])));
    println!("PE {me} checked: every depth equals the sequential search's");
    Ok(())
}

fn main() -> symheap::Result<()> {
    symheap::run(4, search).map(drop)
}
