//! Waiting for, and testing, this PE's words.

use core::marker::PhantomData;
use core::panic::Location;

use crate::abi::{Fault, Handle, Topic};
use crate::arch::{self, Generic, Ordered};
use crate::fault::require;
use crate::poll::{self, WaitSite};
use crate::{Atomic, AtomicInteger, Integer, Pe, Route, Sink, Slot, Source, View};

coded! {
    /// How a word is compared with a value. The word is on the left.
    Cmp {
        /// Equal: `SHMEM_CMP_EQ`.
        Eq,
        /// Not equal: `SHMEM_CMP_NE`.
        Ne,
        /// Greater than: `SHMEM_CMP_GT`.
        Gt,
        /// Less than or equal: `SHMEM_CMP_LE`.
        Le,
        /// Less than: `SHMEM_CMP_LT`.
        Lt,
        /// Greater than or equal: `SHMEM_CMP_GE`.
        Ge,
    }
}

impl Cmp {
    /// Whether `seen` satisfies this comparison against `value`.
    #[inline(always)]
    pub fn holds<T: Ord>(self, seen: T, value: T) -> bool {
        match self {
            Cmp::Eq => seen == value,
            Cmp::Ne => seen != value,
            Cmp::Gt => seen > value,
            Cmp::Le => seen <= value,
            Cmp::Lt => seen < value,
            Cmp::Ge => seen >= value,
        }
    }

    /// Reads the word at `at`, and returns it if it satisfies the comparison against `value`.
    ///
    /// # Safety
    /// `at` is a `T` in a heap.
    #[inline(always)]
    pub(crate) unsafe fn check<T: Integer>(self, at: usize, value: T) -> Option<T> {
        // SAFETY: `at` is an aligned `T` in a heap, and any bits are an integer.
        let seen = unsafe { arch::read::<Ordered, T, T>(at) };
        self.holds(seen, value).then_some(seen)
    }

    /// Waits until the word at `at` satisfies the comparison against `value`, and returns it.
    ///
    /// # Safety
    /// `at` is an aligned `T` in a heap.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn wait<T: Integer>(self, handle: Handle, at: usize, value: T) -> T {
        // SAFETY: `at` is one aligned `T` in a heap, which outlasts the wait.
        unsafe {
            let one = Condition::from_raw_parts((at, 1), self, value, None, None);
            one.watch(handle, Some(0), || self.check(at, value))
        }
    }
}

/// A comparison of several words, for the `_all`, `_any` and `_some` calls.
#[derive(Clone, Copy)]
pub struct Condition<'a, T> {
    /// The address of the words.
    at: usize,
    len: usize,
    cmp: Cmp,
    value: T,
    /// The address of a value for each word, which replaces `value`.
    values: Option<usize>,
    /// The address of an `i32` for each word, which excludes the word unless it is zero.
    status: Option<usize>,
    borrowed: PhantomData<&'a T>,
}

impl<'a, T: AtomicInteger> Condition<'a, T> {
    /// Compares each of `words` with `value`.
    #[inline(always)]
    pub fn new(words: View<Atomic<T>>, cmp: Cmp, value: T) -> Self {
        // SAFETY: a view has that many aligned words, which stay mapped while the kernel runs.
        unsafe { Self::from_raw_parts((words.at, words.len()), cmp, value, None, None) }
    }

    /// Compares each of `words` with its own one of `values`: the `_vector` calls.
    #[inline(always)]
    #[track_caller]
    pub fn vector(words: View<Atomic<T>>, cmp: Cmp, values: impl Source<T> + 'a) -> Self {
        let each = Self::new(words, cmp, T::zeroed());
        Self { values: Some(each.alongside(values)), ..each }
    }
}

impl<'a, T: Integer> Condition<'a, T> {
    /// Leaves out each word whose `status` is not zero.
    #[inline(always)]
    #[track_caller]
    pub fn except(self, status: impl Source<i32> + 'a) -> Self {
        Self { status: Some(self.alongside(status)), ..self }
    }

    /// The address of `array`, after checking that it has an element for each word.
    #[inline(always)]
    #[track_caller]
    fn alongside<U>(self, array: impl Source<U>) -> usize {
        let (at, len) = array.parts();
        require(len == self.len, Fault::Length, len, self.len);
        at
    }

    /// The indices of the words that are not excluded, starting at `first` and wrapping around.
    #[inline(always)]
    fn indices(self, first: usize) -> impl Iterator<Item = usize> {
        let len = self.len;
        let all = (first..first + len).map(move |i| if i < len { i } else { i - len });
        // SAFETY: `alongside` checked the length, and the status is borrowed.
        all.filter(move |i| self.status.is_none_or(|at| unsafe { element::<i32>(at, *i) == 0 }))
    }

    /// Makes a condition from addresses. Hosts use this, since they also wait on 16-bit words.
    ///
    /// # Safety
    /// Each address is that of `len` aligned elements, which outlast the condition.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn from_raw_parts(
        (at, len): (usize, usize),
        cmp: Cmp,
        value: T,
        values: Option<usize>,
        status: Option<usize>,
    ) -> Self {
        Self { at, len, cmp, value, values, status, borrowed: PhantomData }
    }

    /// The same condition on a copy of the words.
    ///
    /// # Safety
    /// `at` has an aligned element for each word, and outlasts the condition.
    #[doc(hidden)]
    pub unsafe fn on_copy(self, at: usize) -> Self {
        Self { at, ..self }
    }

    /// The address of the words, and their number.
    #[doc(hidden)]
    pub fn words(self) -> (usize, usize) {
        (self.at, self.len)
    }

    /// The first word from `first` on that is not excluded and does not satisfy the comparison.
    #[doc(hidden)]
    #[inline(always)]
    pub fn first_failing(self, first: usize) -> Option<usize> {
        self.indices(first).take_while(|&i| i >= first).find(|&i| !self.holds(i))
    }

    /// Whether every word is excluded.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.indices(0).next().is_none()
    }

    /// Whether word `i`, which comes from [`indices`](Self::indices), satisfies the comparison.
    #[inline(always)]
    fn holds(self, i: usize) -> bool {
        // SAFETY: `i` is the index of a word, and there are as many values.
        unsafe {
            let value = self.values.map_or(self.value, |at| element(at, i));
            self.cmp.check(self.at + i * size_of::<T>(), value).is_some()
        }
    }

    /// The first word that is not excluded, or the last word if all are.
    #[inline(always)]
    fn first_taking_part(self) -> usize {
        let mut i = 0;
        while let Some(status) = self.status
            && i + 1 < self.len
            // SAFETY: there is a status for each word.
            && unsafe { element::<i32>(status, i) } != 0
        {
            i += 1;
        }
        i
    }

    /// The topic and values of the wait record for word `only`, or for any word. At least one word
    /// must not be excluded.
    #[doc(hidden)]
    #[inline(always)]
    pub fn describe(self, only: Option<usize>) -> (Topic, [u64; 4]) {
        let i = match only {
            Some(i) => i,
            None => self.first_taking_part(),
        };
        // SAFETY: `i` is the index of a word, and there are as many values.
        let (value, seen) = unsafe {
            (self.values.map_or(self.value, |at| element(at, i)), element::<T>(self.at, i))
        };
        let (at, words) = (self.at + i * size_of::<T>(), if only.is_some() { 1 } else { self.len });
        (
            Topic::word(self.cmp, T::DTYPE),
            [at as u64, value.to_word(), seen.to_word(), words as u64],
        )
    }

    /// Polls until `ready` returns a value, with a wait record for word `only`, or for any word.
    #[inline(always)]
    #[track_caller]
    fn watch<R>(self, handle: Handle, only: Option<usize>, ready: impl FnMut() -> Option<R>) -> R {
        let (topic, site) = (Topic::word(self.cmp, T::DTYPE), Location::caller());
        let wait = WaitSite { topic, at: self.at, site };
        poll::watch_words(
            handle,
            wait,
            ready,
            #[inline(always)]
            |values| values.set_all(self.describe(only).1),
        )
    }

    /// The index of a word that satisfies the comparison. The search starts at a pseudo-random
    /// word, so that repeated calls eventually find each one.
    #[doc(hidden)]
    #[inline(always)]
    pub fn any(self) -> Option<usize> {
        let anywhere = u64::from(arch::ticks().wrapping_mul(0x9e37_79b9));
        let first = (anywhere * u64::from(self.len as u32)) >> 32;
        self.indices(first as usize).find(|&i| self.holds(i))
    }

    /// Writes the indices of the words that satisfy the comparison to `found`, and counts them.
    ///
    /// # Safety
    /// `found` is the address of an index for each word, and may be written.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn some(self, found: usize) -> usize {
        self.indices(0).filter(|&i| self.holds(i)).fold(0, |count, i| {
            // SAFETY: `found` has a writable index for each word, and `count` is below their
            // number.
            unsafe { arch::write::<Generic, usize, usize>(found + count * size_of::<usize>(), i) };
            count + 1
        })
    }
}

/// # Safety
/// `at` is an array of more than `i` elements of `U`, and any bits are a `U`.
#[inline(always)]
unsafe fn element<U>(at: usize, i: usize) -> U {
    // SAFETY: element `i` is within the array, and any bits are a `U`.
    unsafe { arch::read::<Generic, U, U>(at + i * size_of::<U>()) }
}

/// The `shmem_wait_until` and `shmem_test` calls. They read this PE's words, and acquire: once a
/// word satisfies its comparison, the caller sees all that its writer had fenced before it.
impl<R: Route> Pe<R> {
    /// Waits until `word` satisfies `cmp` against `value`, and returns what it saw.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until<T: AtomicInteger>(self, word: Slot<Atomic<T>>, cmp: Cmp, value: T) -> T {
        // SAFETY: a `Slot` is an aligned `T` in a heap.
        unsafe { cmp.wait(self.handle, word.at, value) }
    }

    /// Waits until each word has satisfied the condition at some point.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until_all<T: Integer>(self, condition: Condition<'_, T>) {
        for i in condition.indices(0) {
            condition.watch(self.handle, Some(i), || condition.holds(i).then_some(()));
        }
    }

    /// Waits until a word satisfies the condition, and returns its index. Returns `None` if all
    /// words are excluded.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until_any<T: Integer>(self, condition: Condition<'_, T>) -> Option<usize> {
        if condition.is_empty() {
            return None;
        }
        Some(condition.watch(self.handle, None, || condition.any()))
    }

    /// Waits until a word satisfies the condition, writes the indices of all that do to `found`,
    /// and returns how many. `found` has room for an index for each word. Returns 0 if all words
    /// are excluded.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until_some<T: Integer>(
        self,
        condition: Condition<'_, T>,
        found: impl Sink<usize>,
    ) -> usize {
        let found = condition.alongside(found);
        if condition.is_empty() {
            return 0;
        }
        condition.watch(self.handle, None, || {
            // SAFETY: `alongside` checked the length.
            Some(unsafe { condition.some(found) }).filter(|&count| count > 0)
        })
    }

    /// Whether `word` satisfies `cmp` against `value`.
    #[inline(always)]
    #[track_caller]
    pub fn test<T: AtomicInteger>(self, word: Slot<Atomic<T>>, cmp: Cmp, value: T) -> bool {
        self.test_all(Condition::new(word.view(), cmp, value))
    }

    /// Whether every word that is not excluded satisfies the condition.
    #[inline(always)]
    #[track_caller]
    pub fn test_all<T: Integer>(self, condition: Condition<'_, T>) -> bool {
        poll::checkpoint(self.handle);
        condition.first_failing(0).is_none()
    }

    /// The index of a word that satisfies the condition, if there is one.
    #[inline(always)]
    #[track_caller]
    pub fn test_any<T: Integer>(self, condition: Condition<'_, T>) -> Option<usize> {
        poll::checkpoint(self.handle);
        condition.any()
    }

    /// Like [`wait_until_some`](Self::wait_until_some), but returns 0 instead of waiting.
    #[inline(always)]
    #[track_caller]
    pub fn test_some<T: Integer>(
        self,
        condition: Condition<'_, T>,
        found: impl Sink<usize>,
    ) -> usize {
        poll::checkpoint(self.handle);
        // SAFETY: `alongside` checks the length.
        unsafe { condition.some(condition.alongside(found)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparisons_have_the_codes_of_c() {
        let results =
            |code| [-1, 0, 1].map(|seen| u8::from(Cmp::from_code(code).unwrap().holds(seen, 0)));
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(results),
            [[0, 1, 0], [1, 0, 1], [0, 0, 1], [1, 1, 0], [1, 0, 0], [0, 1, 1]]
        );
        assert_eq!(Cmp::from_code(6), None);
    }

    #[test]
    fn a_condition_skips_the_excluded_words() {
        let (words, status, mut found) = ([5u32, 1, 7, 2, 9], [1, 1, 0, 0, 0], [0usize; 5]);
        // SAFETY: the arrays have five elements each, and outlast the condition.
        let (condition, count) = unsafe {
            let all =
                Condition::from_raw_parts((words.as_ptr() as usize, 5), Cmp::Gt, 4u32, None, None);
            (all.except(&status), all.except(&status).some(found.as_mut_ptr() as usize))
        };
        assert_eq!(found[..count], [2, 4]);
        assert_eq!([0, 4].map(|first| condition.first_failing(first)), [Some(3), None]);
        assert!((0..20).all(|_| matches!(condition.any(), Some(2 | 4))));
    }
}
