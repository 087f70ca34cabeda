//! The intrinsics of waits and tests.

use super::{locate_all, this};
use crate::abi::{Fault, Handle};
use crate::fault::require;
use crate::{Cmp, Condition, Integer, Span};

#[inline(always)]
fn comparison(code: u32) -> Cmp {
    let cmp = Cmp::from_code(code);
    require(cmp.is_some(), Fault::NoSuchComparison, code as usize, 0);
    cmp.unwrap_or(Cmp::Eq)
}

/// The address by which kernels reach `len` words. NVSHMEM waits on any memory, so only a checked
/// job requires them to be symmetric.
#[inline(always)]
fn words<T>(handle: Handle, at: usize, len: usize) -> usize {
    let (own, is_symmetric) = locate_all::<T>(handle, at, len);
    require(is_symmetric || len == 0 || !handle.checks(), Fault::NotSymmetric, at, 0);
    own
}

intrinsics! {
    for<T: Integer> in ["u16" u16, "i16" i16, "u32" u32, "i32" i32, "u64" u64, "i64" i64]

    /// Waits for one word, and returns the value that ended the wait.
    fn wait_until(handle: Handle, at: usize, cmp: u32, value: u64) -> u64 {
        let (at, cmp) = (words::<T>(handle, at, 1), comparison(cmp));
        // SAFETY: the C call requires an aligned `T` at `at`.
        unsafe { cmp.wait(handle, at, T::from_word(value)) }.to_word()
    }

    /// Waits for all (`quantifier` 0), any (1) or some (2) of the words, or only tests them if
    /// `blocks` is 0. Each of `status` and `values` is an array or 0.
    fn watch(handle: Handle, quantifier: u32, blocks: u32, at: usize, len: usize, found: usize, status: usize, cmp: u32, value: u64, values: usize) -> usize {
        let (pe, words) = (this(handle), (words::<T>(handle, at, len), len));
        let [values, status] = [values, status].map(|at| (at != 0).then_some(at));
        // SAFETY: the C call requires `len` elements in each array that is not null, and `found` is
        // written only by the calls that have it.
        let (condition, found) = unsafe {
            let condition = Condition::from_raw_parts(words, comparison(cmp), T::from_word(value), values, status);
            (condition, Span::<usize>::from_raw_parts(found as _, len))
        };
        match (quantifier, blocks != 0) {
            (0, true) => {
                pe.wait_until_all(condition);
                1
            }
            (0, false) => pe.test_all(condition).into(),
            (1, true) => pe.wait_until_any(condition).unwrap_or(usize::MAX),
            (1, false) => pe.test_any(condition).unwrap_or(usize::MAX),
            (_, true) => pe.wait_until_some(condition, found),
            (_, false) => pe.test_some(condition, found),
        }
    }
}
