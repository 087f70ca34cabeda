//! Kernels that make one call each, so that the tests can inspect its generated code.

use symheap::device::{Atomic, Cmp, Op, Pe, SharedCtx, Signal, Slot, View, bf16, kernel, thread};

macro_rules! probes {
    (|$pe:ident, $dst:ident, $src:ident, $words:ident| $($name:ident => $body:expr,)*) => {$(
        #[kernel]
        #[allow(unused_variables)]
        pub fn $name($pe: Pe, $dst: View<f32>, $src: View<f32>, $words: View<Atomic<u64>>) {
            $body;
        }
    )*};
}

probes! {
    |pe, dst, src, words|
    formatted_assert => assert_eq!(dst.len(), src.len(), "lengths of {:?}", src.get(0)),
    put => pe.block().put(dst, src, 1),
    put_signal_set => pe.block().put_signal(dst, src, words.at(0), Signal::Set(1), 1),
    put_signal_add => pe.warp().put_signal(dst, src, words.at(0), Signal::Add(1), 1),
    get => pe.block().get(dst, src, 1),
    element => pe.p(dst.at(0), pe.g(src.at(0), 1), 1),
    wait => pe.wait_until(words.at(0), Cmp::Ge, 1),
    add => pe.atomic_add(words.at(0), 1, 1),
    fetch_add => dst.set(0, pe.atomic_fetch_add(words.at(0), 1, 1) as f32),
    fence => pe.thread().fence(),
    quiet => pe.thread().quiet(),
    barrier_thread => pe.thread().barrier_all(),
    barrier_block => pe.block().barrier_all(),
    barrier_grid => pe.grid().barrier_all(),
    reduce => pe.block().reduce(pe.world(), dst, src, Op::Sum),
    reduce_bf16 => pe.warp().reduce(pe.world(), dst.cast::<bf16>(), src.cast(), Op::Max),
    reducescatter => pe.block().reducescatter(pe.world(), dst, src, Op::Sum),
    broadcast => pe.block().broadcast(pe.world(), dst, src, 0),
    fcollect => pe.block().fcollect(pe.world(), dst, src),
    alltoall => pe.block().alltoall(pe.world(), dst, src),
    barrier_between_branches => branch_around_barrier(dst),
}

#[kernel]
pub fn put_on_shared_context(
    pe: Pe,
    ctx: SharedCtx,
    dst: Slot<[u32; 4]>,
    value: [u32; 4],
    target: usize,
) {
    pe.with(ctx).p(dst, value, target);
}

/// Without the right flags, the compiler would give each branch its own copy of the barrier.
fn branch_around_barrier(data: View<f32>) {
    let first = if thread::rank() == 0 { Some(data.get(0)) } else { None };
    meet();
    if let Some(value) = first {
        data.set(0, value + 1.0);
    }
}

fn meet() {
    thread::sync_block();
}
