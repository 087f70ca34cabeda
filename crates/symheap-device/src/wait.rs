//! Waiting for, and testing, this PE's words.

use core::marker::PhantomData;
use core::panic::Location;

use crate::abi::{Fault, Handle, Topic};
use crate::arch::{self, Generic, Ordered};
use crate::fault::require;
use crate::poll::{self, Subject};
use crate::{Atomic, AtomicInteger, Integer, Pe, Route, Sink, Slot, Source, View};

coded! {
    /// How a word is compared with a value. The word is on the left.
    Cmp { Eq, Ne, Gt, Le, Lt, Ge, }
}

impl Cmp {
    /// Whether `seen` compares so with `value`.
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

    /// What the word at `at` holds, if that compares so with `value`.
    ///
    /// # Safety
    /// `at` is a `T` in a heap.
    #[inline(always)]
    pub(crate) unsafe fn check<T: Integer>(self, at: usize, value: T) -> Option<T> {
        // SAFETY: the caller's contract.
        let seen = unsafe { arch::read::<Ordered, T, T>(at) };
        self.holds(seen, value).then_some(seen)
    }

    /// Waits until it does.
    ///
    /// # Safety
    /// As for [`check`](Self::check).
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn wait<T: Integer>(self, handle: Handle, at: usize, value: T) -> T {
        // SAFETY: the caller's contract.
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
    /// The address of an `i32` for each word.
    status: Option<usize>,
    borrowed: PhantomData<&'a T>,
}

impl<'a, T: AtomicInteger> Condition<'a, T> {
    /// Compares each of `words` with `value`.
    #[inline(always)]
    pub fn new(words: View<Atomic<T>>, cmp: Cmp, value: T) -> Self {
        // SAFETY: a view is that many words.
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

    /// The address of `array`, which has an element for each word.
    #[inline(always)]
    #[track_caller]
    fn alongside<U>(self, array: impl Source<U>) -> usize {
        let (at, len) = array.parts();
        require(len == self.len, Fault::Length, len, self.len);
        at
    }

    /// The indices of the words that take part, going round from `first`.
    #[inline(always)]
    fn indices(self, first: usize) -> impl Iterator<Item = usize> {
        let len = self.len;
        let all = (first..first + len).map(move |i| if i < len { i } else { i - len });
        // SAFETY: `alongside` checked the length, and the status is borrowed.
        all.filter(move |i| self.status.is_none_or(|at| unsafe { element::<i32>(at, *i) == 0 }))
    }

    /// For hosts, which also wait on 16-bit words.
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
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    #[doc(hidden)]
    pub unsafe fn on_copy(self, at: usize) -> Self {
        Self { at, ..self }
    }

    /// The address of the words, and their number.
    #[doc(hidden)]
    pub fn words(self) -> (usize, usize) {
        (self.at, self.len)
    }

    /// The first word from `first` on that takes part and does not hold.
    #[doc(hidden)]
    #[inline(always)]
    pub fn first_failing(self, first: usize) -> Option<usize> {
        self.indices(first).take_while(|&i| i >= first).find(|&i| !self.holds(i))
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.indices(0).next().is_none()
    }

    /// `i` comes from [`indices`](Self::indices).
    #[inline(always)]
    fn holds(self, i: usize) -> bool {
        // SAFETY: `i` is the index of a word, and there are as many values.
        unsafe {
            let value = self.values.map_or(self.value, |at| element(at, i));
            self.cmp.check(self.at + i * size_of::<T>(), value).is_some()
        }
    }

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

    /// The values of a note on a wait for word `only`, or for any. Some word takes part.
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

    #[inline(always)]
    #[track_caller]
    fn watch<R>(self, handle: Handle, only: Option<usize>, ready: impl FnMut() -> Option<R>) -> R {
        let (topic, site) = (Topic::word(self.cmp, T::DTYPE), Location::caller());
        let subject = Subject { topic, at: self.at, site };
        poll::watch(
            handle,
            subject,
            ready,
            #[inline(always)]
            |values| values.set_all(self.describe(only).1),
        )
    }

    /// The search starts anywhere, so that repeated calls come to every word that holds.
    #[doc(hidden)]
    #[inline(always)]
    pub fn any(self) -> Option<usize> {
        let anywhere = u64::from(arch::ticks().wrapping_mul(0x9e37_79b9));
        let first = (anywhere * u64::from(self.len as u32)) >> 32;
        self.indices(first as usize).find(|&i| self.holds(i))
    }

    /// # Safety
    /// `found` is the address of an index for each word, and may be written.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn some(self, found: usize) -> usize {
        self.indices(0).filter(|&i| self.holds(i)).fold(0, |count, i| {
            // SAFETY: the caller's contract.
            unsafe { arch::write::<Generic, usize, usize>(found + count * size_of::<usize>(), i) };
            count + 1
        })
    }
}

/// # Safety
/// `at` is an array of more than `i` elements of `U`, and any bits are a `U`.
#[inline(always)]
unsafe fn element<U>(at: usize, i: usize) -> U {
    // SAFETY: the caller's contract.
    unsafe { arch::read::<Generic, U, U>(at + i * size_of::<U>()) }
}

/// The `shmem_wait_until` and `shmem_test` calls. They look at this PE's words, and acquire: once
/// a word holds, the caller sees all that its writer had fenced before it.
impl<R: Route> Pe<R> {
    /// Waits until `word` compares so with `value`, and returns what it saw.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until<T: AtomicInteger>(self, word: Slot<Atomic<T>>, cmp: Cmp, value: T) -> T {
        // SAFETY: a slot is a `T` in a heap.
        unsafe { cmp.wait(self.handle, word.at, value) }
    }

    /// Waits until each word has held.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until_all<T: Integer>(self, condition: Condition<'_, T>) {
        for i in condition.indices(0) {
            condition.watch(self.handle, Some(i), || condition.holds(i).then_some(()));
        }
    }

    /// Waits until a word holds, and returns its index, or `None` if no word takes part.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until_any<T: Integer>(self, condition: Condition<'_, T>) -> Option<usize> {
        if condition.is_empty() {
            return None;
        }
        Some(condition.watch(self.handle, None, || condition.any()))
    }

    /// Waits until a word holds, writes the indices of all that do to `found`, which has a place
    /// for each word, and returns how many. That is 0 if no word takes part.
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

    /// Whether `word` compares so with `value`.
    #[inline(always)]
    pub fn test<T: AtomicInteger>(self, word: Slot<Atomic<T>>, cmp: Cmp, value: T) -> bool {
        self.test_all(Condition::new(word.view(), cmp, value))
    }

    /// Whether every word that takes part holds.
    #[inline(always)]
    pub fn test_all<T: Integer>(self, condition: Condition<'_, T>) -> bool {
        poll::checkpoint(self.handle);
        condition.first_failing(0).is_none()
    }

    /// The index of a word that holds.
    #[inline(always)]
    pub fn test_any<T: Integer>(self, condition: Condition<'_, T>) -> Option<usize> {
        poll::checkpoint(self.handle);
        condition.any()
    }

    /// Like [`wait_until_some`](Self::wait_until_some), but returns 0 if no word holds.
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
