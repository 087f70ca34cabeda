//! The atomic operations on one word, which kernels and hosts share.

use crate::arch::{self, AmoOp, InBlock, Load, Ordered, Relaxed, Store};
use crate::element::{Code, Number};

/// Does `op` with `value`, and returns the word's old value if `fetch`. Only a compare-and-swap
/// uses `expected`. An op that has no instruction becomes a compare-and-swap loop.
///
/// # Safety
/// `at` is an aligned `T` in a heap, which no reference points at.
#[inline(always)]
pub unsafe fn perform<T: Number>(
    op: AmoOp,
    fetch: bool,
    at: usize,
    value: u64,
    expected: u64,
) -> u64 {
    // SAFETY: `at` is an aligned, unborrowed `T` in a heap.
    unsafe { perform_in::<T, false>(op, fetch, at, value, expected) }
}

/// Like [`perform`]. If `SHARED`, the operation is relaxed and has the block's scope.
///
/// # Safety
/// `at` is an aligned `T` that no reference points at: in a heap, or if `SHARED` an address that
/// [`arch::to_shared`] has given.
#[inline(always)]
pub unsafe fn perform_in<T: Number, const SHARED: bool>(
    op: AmoOp,
    fetch: bool,
    at: usize,
    value: u64,
    expected: u64,
) -> u64 {
    // SAFETY: `at` is an aligned, unborrowed `T` in that memory, and every access has the width of `T`.
    unsafe {
        let load = || if SHARED { InBlock::load::<T>(at) } else { Ordered::load::<T>(at) };
        let code = match op {
            AmoOp::Fetch => return load().0[0],
            AmoOp::Set => {
                match SHARED {
                    true => InBlock::store::<T>(at, value.into()),
                    false => Relaxed::store::<T>(at, value.into()),
                }
                return 0;
            }
            AmoOp::CompareSwap => return arch::compare_swap::<T, SHARED>(at, expected, value),
            AmoOp::Swap => None,
            AmoOp::Add => Some(Code::Sum),
            AmoOp::And => Some(Code::And),
            AmoOp::Or => Some(Code::Or),
            AmoOp::Xor => Some(Code::Xor),
            AmoOp::Min => Some(Code::Min),
            AmoOp::Max => Some(Code::Max),
        };
        if let Some(old) = arch::update::<SHARED>(T::DTYPE, op, fetch, at, value) {
            return old;
        }
        let wide = |word| T::from_word(word).widen();
        let mut old = load().0[0];
        loop {
            let new = code.map_or(value, |code| {
                T::narrow(T::combine(code, wide(old), wide(value))).to_word()
            });
            // An update that changes nothing, such as adding zero, takes effect at the load.
            let seen = if new == old { old } else { arch::compare_swap::<T, SHARED>(at, old, new) };
            if seen == old {
                return old;
            }
            old = seen;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The old and the new value.
    fn apply<T: Number>(op: AmoOp, mut word: T, value: T, expected: T) -> (T, T) {
        // SAFETY: `word` is an aligned `T` that nothing else refers to.
        let old = unsafe {
            perform::<T>(op, true, &raw mut word as usize, value.to_word(), expected.to_word())
        };
        (T::from_word(old), word)
    }

    #[test]
    fn an_atomic_returns_the_old_value() {
        assert_eq!(apply(AmoOp::Add, u32::MAX, 2, 0), (u32::MAX, 1));
        assert_eq!(apply(AmoOp::Add, 1.5f32, 2.0, 0.0), (1.5, 3.5));
        assert_eq!(apply(AmoOp::Min, 3i64, -4, 0), (3, -4));
        assert_eq!(
            [3, 4].map(|expected| apply(AmoOp::CompareSwap, 3u64, 9, expected)),
            [(3, 9), (3, 3)]
        );
    }
}
