//! Kernels that print, are generic, take structs, use float methods, and reduce within a block.

use symheap::device::{
    Atomic, AtomicInteger, AtomicNumber, Element, Number, Op, Pe, View, bf16, f16, kernel, println,
    shared, thread, warp,
};

/// Calls `$print` with every kind of value and of format.
#[macro_export]
macro_rules! lines {
    ($print:ident, $seven:expr) => {{
        let (n, x) = ($seven as i32, $seven as f32 / 3.0);
        let text = if n > 0 { "é \"a\"" } else { "" };
        $print!(
            "1 {{{}}} {1} {n} {last}, {0}",
            n as u8,
            -i64::from(n),
            last = usize::MAX - n as usize
        );
        $print!(
            "2 {n:5}|{n:<5}|{n:*^6}|{n:+05}|{n:#06x}|{:X}|{n:#b}|{n:o}|{n:e}|{n:>>3}",
            -n as i16
        );
        $print!(
            "3 {x} {x:?} {x:8.3} {x:+.0} {x:09.2e} {:E} {:?} {}",
            f64::from(x),
            x * 3.0,
            x / 0.0
        );
        $print!(
            "4 {:.2} {}",
            symheap::device::f16::from_f32(x),
            symheap::device::bf16::from_f32(x)
        );
        $print!("5 {:6}|{:>6}|{text}|{text:?}|{text:-^9.3}|{:?}|{:3}|", n > 0, n < 0, '\n', 'ß',);
        $print!("6 {n:300} {n:<300}{}", "a literal that needs more than one request: ");
    }};
}

#[kernel]
pub fn print(pe: Pe, seven: u32, fails: u32) {
    if thread::grid_rank() == 0 && pe.my_pe() == 0 {
        lines!(println, seven);
        println!();
    }
    let (pe, n) = (pe.my_pe(), thread::grid_rank());
    // This takes three requests, between which other threads make theirs.
    println!("{pe} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} {n} are all equal");
    assert!(fails == 0);
}

#[derive(Clone, Copy, Debug, PartialEq, Element)]
#[repr(C)]
pub struct Particle {
    pub position: [f32; 3],
    pub id: u32,
    pub mass: f64,
}

#[kernel]
pub fn pass_on(pe: Pe, particles: View<Particle>, particle: Particle) {
    let next = (pe.my_pe() + 1) % pe.n_pes();
    pe.p(particles.at(0), Particle { id: pe.my_pe() as u32, ..particle }, next);
}

pub fn methods(x: f32, y: f64) -> [f64; 14] {
    let single = [x.sqrt(), x.powi(-3), x.mul_add(x, 1.0), x.floor(), x.fract(), x.exp(), x.tanh()];
    let double =
        [y.sqrt(), y.powi(5), y.ln(), y.sin_cos().1, (-y).rem_euclid(2.0), y.powf(y), y.atan2(2.0)];
    core::array::from_fn(|i| if i < 7 { single[i].into() } else { double[i - 7] })
}

#[kernel]
pub fn floats(_: Pe, results: View<[f64; 14]>, x: f32, y: f64) {
    results.set(0, methods(x, y));
}

/// Each thread has `N` values. It writes its warp's sum, and its block's sum and maximum.
#[kernel(T = [i32, u64, f16, bf16, f64], N = [1, 3])]
pub fn reductions<T: Number, const N: usize>(_: Pe, results: View<[T; 3]>, values: View<[T; N]>) {
    let own = values.get(thread::rank())[N - 1];
    let (sum, most) = (thread::reduce_block(own, Op::Sum), thread::reduce_block(own, Op::Max));
    results.set(thread::rank(), [warp::reduce(own, Op::Sum), sum, most]);
}

/// Every thread updates the same words.
#[kernel(T = [u32, i64])]
pub fn integer_atomics<T>(_: Pe, results: View<T>, values: View<T>)
where
    T: AtomicInteger,
{
    shared!(words: [Atomic<T>; 8]);
    let (rank, own) = (thread::rank(), values.get(thread::rank()));
    if rank < words.len() {
        words.set(rank, values.get(0));
    }
    thread::sync_block();
    words.fetch_add(0, own);
    words.fetch_and(1, own);
    words.fetch_or(2, own);
    words.fetch_xor(3, own);
    words.fetch_min(4, own);
    words.fetch_max(5, own);
    if rank == 9 {
        words.compare_swap(6, words.swap(7, own), own);
    }
    thread::sync_block();
    if rank < words.len() {
        results.set(rank, words.get(rank));
    }
}

#[kernel(T = [f16, bf16, f32, f64])]
pub fn float_atomics<T: AtomicNumber>(_: Pe, result: View<T>, value: T) {
    let words = symheap::device::BlockAtomics::<T>::dynamic();
    if thread::rank() == 0 {
        words.set(0, value);
    }
    thread::sync_block();
    words.fetch_add(0, value);
    thread::sync_block();
    if thread::rank() == 0 {
        result.set(0, words.get(0));
    }
}

#[kernel(BINS = [16, 256])]
pub fn histogram<const BINS: usize>(pe: Pe, counts: View<Atomic<u32>>, bytes: View<u8>) {
    shared!(bins: [Atomic<u32>; BINS]);
    let own_bins = || (thread::rank()..BINS).step_by(thread::block_size());
    own_bins().for_each(|bin| bins.set(bin, 0));
    thread::sync_block();
    for i in (thread::grid_rank()..bytes.len()).step_by(thread::grid_size()) {
        bins.fetch_add(usize::from(bytes.get(i)) * BINS / 256, 1);
    }
    thread::sync_block();
    own_bins().for_each(|bin| pe.atomic_add(counts.at(bin), bins.get(bin), pe.my_pe()));
    pe.grid().reduce(pe.world(), counts, counts, Op::Sum);
}
