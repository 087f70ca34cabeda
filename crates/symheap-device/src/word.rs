//! Atomic operations on one word, for kernels and hosts alike.

use crate::arch::{self, AmoOp, Load, Ordered, Relaxed, Store};
use crate::element::{Code, Number};

/// Does `op` with `value`, and returns what the word held if `fetch`. Only a compare-and-swap
/// uses `expected`.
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
    // SAFETY: the caller's contract.
    unsafe {
        let code = match op {
            AmoOp::Fetch => return Ordered::load::<T>(at).0[0],
            AmoOp::Set => {
                Relaxed::store::<T>(at, value.into());
                return 0;
            }
            AmoOp::CompareSwap => return arch::compare_swap::<T>(at, expected, value),
            AmoOp::Swap => None,
            AmoOp::Add => Some(Code::Sum),
            AmoOp::And => Some(Code::And),
            AmoOp::Or => Some(Code::Or),
            AmoOp::Xor => Some(Code::Xor),
            AmoOp::Min => Some(Code::Min),
            AmoOp::Max => Some(Code::Max),
        };
        if let Some(old) = arch::update(T::DTYPE, op, fetch, at, value) {
            return old;
        }
        let wide = |word| T::from_word(word).widen();
        let mut old = Ordered::load::<T>(at).0[0];
        loop {
            let new = code.map_or(value, |code| {
                T::narrow(T::combine(code, wide(old), wide(value))).to_word()
            });
            // A change of nothing, such as adding zero, takes effect at the load.
            let seen = if new == old { old } else { arch::compare_swap::<T>(at, old, new) };
            if seen == old {
                return old;
            }
            old = seen;
        }
    }
}
