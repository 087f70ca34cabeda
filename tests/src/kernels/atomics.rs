//! Atomics: scripted sequences of operations, and words that all threads contend for.

use symheap::device::{
    Atomic, AtomicInteger, AtomicNumber, Ctx, Pe, Slot, View, bf16, f16, kernel, thread,
};

/// The operations for all types, then those for integers only. A script holds indices into this list.
pub const NAMES: [&str; 18] = [
    "fetch",
    "set",
    "swap",
    "add",
    "fetch_add",
    "compare_swap",
    "inc",
    "fetch_inc",
    "and",
    "fetch_and",
    "or",
    "fetch_or",
    "xor",
    "fetch_xor",
    "min",
    "fetch_min",
    "max",
    "fetch_max",
];
pub const FLOAT_OPERATIONS: usize = 5;

/// One operation on a word of a target PE, with `[value, expected]`. It returns what it fetched.
type Step<T> = fn(Pe, u8, Slot<Atomic<T>>, [T; 2], usize) -> Option<T>;

#[inline(always)]
fn float_step<T: AtomicNumber>(
    pe: Pe,
    op: u8,
    word: Slot<Atomic<T>>,
    [value, _]: [T; 2],
    to: usize,
) -> Option<T> {
    match op {
        0 => return Some(pe.atomic_fetch(word, to)),
        1 => pe.atomic_set(word, value, to),
        2 => return Some(pe.atomic_swap(word, value, to)),
        3 => pe.atomic_add(word, value, to),
        _ => return Some(pe.atomic_fetch_add(word, value, to)),
    }
    None
}

#[inline(always)]
fn integer_step<T: AtomicInteger>(
    pe: Pe,
    op: u8,
    word: Slot<Atomic<T>>,
    [value, expected]: [T; 2],
    to: usize,
) -> Option<T> {
    match op {
        5 => return Some(pe.atomic_compare_swap(word, expected, value, to)),
        6 => pe.atomic_inc(word, to),
        7 => return Some(pe.atomic_fetch_inc(word, to)),
        8 => pe.atomic_and(word, value, to),
        9 => return Some(pe.atomic_fetch_and(word, value, to)),
        10 => pe.atomic_or(word, value, to),
        11 => return Some(pe.atomic_fetch_or(word, value, to)),
        12 => pe.atomic_xor(word, value, to),
        13 => return Some(pe.atomic_fetch_xor(word, value, to)),
        14 => pe.atomic_min(word, value, to),
        15 => return Some(pe.atomic_fetch_min(word, value, to)),
        16 => pe.atomic_max(word, value, to),
        17 => return Some(pe.atomic_fetch_max(word, value, to)),
        _ => return float_step(pe, op, word, [value, expected], to),
    }
    None
}

macro_rules! scripts {
    ($($name:ident: $ty:ty => $step:ident,)*) => {$(
        /// Step `i` works on word `i * stride % words.len()` of PE `to`, and threads share the steps.
        #[kernel]
        pub fn $name(
            pe: Pe,
            words: View<Atomic<$ty>>,
            stride: usize,
            ops: View<u8>,
            operands: View<[$ty; 2]>,
            fetched: View<$ty>,
            to: usize,
        ) {
            let step: Step<$ty> = $step;
            for i in (thread::grid_rank()..ops.len()).step_by(thread::grid_size()) {
                let word = words.at(i * stride % words.len());
                if let Some(value) = step(pe, ops.get(i), word, operands.get(i), to) {
                    fetched.set(i, value);
                }
            }
        }
    )*};
}

scripts! {
    atomics_u32: u32 => integer_step,
    atomics_i32: i32 => integer_step,
    atomics_u64: u64 => integer_step,
    atomics_i64: i64 => integer_step,
    atomics_f16: f16 => float_step,
    atomics_bf16: bf16 => float_step,
    atomics_f32: f32 => float_step,
    atomics_f64: f64 => float_step,
}

/// Each block adds to PE 0's plain `counter` under a lock, `rounds` times.
#[kernel]
pub fn locked_count(pe: Pe, lock: Slot<Atomic<u32>>, counter: Slot<u64>, rounds: u32) {
    for _ in 0..rounds {
        while pe.atomic_compare_swap(lock, 0, 1, 0) != 0 {}
        let mut value = [0];
        pe.thread().get(&mut value, counter.view(), 0);
        pe.thread().put(counter.view(), &[value[0] + 1], 0);
        pe.thread().fence();
        pe.atomic_set(lock, 0, 0);
    }
}

/// Adds to the word of every PE of a context, addressed by its rank in the context's team.
#[kernel]
pub fn add_in_context(pe: Pe, ctx: Ctx, word: Slot<Atomic<u64>>) {
    let pe = pe.with(ctx);
    (0..pe.n_pes()).for_each(|to| pe.atomic_add(word, 1 + to as u64, to));
}
