//! Point-to-point synchronisation: waits and tests on this PE's symmetric words.

use std::fmt;

use symheap_core::ensure;
use symheap_core::pe::Pe;
use symheap_device::{self as device, Atomic, AtomicInteger, Cmp};

use crate::{Ctx, Device, Result, Slot, Space, View};

/// A comparison of several words, for the `_all`, `_any` and `_some` calls.
pub struct Condition<'a, T, S: Space = Device> {
    words: View<'a, Atomic<T>, S>,
    cmp: Cmp,
    values: Values<'a, T>,
    status: Option<&'a [i32]>,
}

#[derive(Clone, Copy, Debug)]
enum Values<'a, T> {
    ForAll(T),
    ForEach(&'a [T]),
}

impl<T: fmt::Debug, S: Space> fmt::Debug for Condition<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Condition");
        fields.field("words", &self.words).field("cmp", &self.cmp);
        fields.field("values", &self.values).field("status", &self.status).finish()
    }
}

impl<T: Copy, S: Space> Clone for Condition<'_, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T: Copy, S: Space> Copy for Condition<'_, T, S> {}

impl<'a, T: AtomicInteger, S: Space> Condition<'a, T, S> {
    /// Compares each of `words` with `value`.
    pub fn new(words: impl Into<View<'a, Atomic<T>, S>>, cmp: Cmp, value: T) -> Self {
        Self { words: words.into(), cmp, values: Values::ForAll(value), status: None }
    }

    /// Compares each of `words` with the corresponding element of `values`: the `_vector` calls.
    pub fn vector(words: impl Into<View<'a, Atomic<T>, S>>, cmp: Cmp, values: &'a [T]) -> Self {
        Self { words: words.into(), cmp, values: Values::ForEach(values), status: None }
    }

    /// Ignores each word whose `status` is not zero.
    pub fn except(self, status: &'a [i32]) -> Self {
        Self { status: Some(status), ..self }
    }

    fn checked(self, pe: &Pe) -> Result<device::Condition<'a, T>> {
        let (at, words) = (self.words.on(pe, pe.me)?.at, self.words.len());
        let values = if let Values::ForEach(values) = self.values { values.len() } else { words };
        for len in [values, self.status.map_or(words, <[i32]>::len)] {
            ensure!(len == words, Invalid, "the slice has {len} elements and the view has {words}");
        }
        // SAFETY: the words are this PE's part of a buffer that stays borrowed for `'a`.
        let words = unsafe { device::View::from_raw_parts(at as _, words) };
        let condition = match self.values {
            Values::ForEach(values) => device::Condition::vector(words, self.cmp, values),
            Values::ForAll(value) => device::Condition::new(words, self.cmp, value),
        };
        Ok(self.status.map_or(condition, |status| condition.except(status)))
    }
}

/// These calls read this PE's words with acquire ordering. Once a word satisfies its comparison,
/// the caller sees everything that the writer had fenced before writing it.
impl Ctx {
    #[inline]
    #[track_caller]
    fn one<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        cmp: Cmp,
        value: T,
        wait: bool,
    ) -> Result<Option<T>> {
        // SAFETY: a slot is an aligned word, and `on` checks that this PE has its buffer.
        self.call(if wait { "wait_until" } else { "test" }, |this| unsafe {
            this.wait_one(word.view().on(this, this.me)?.at, cmp, value, wait)
        })
    }

    #[track_caller]
    fn some<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
        wait: bool,
    ) -> Result<Vec<usize>> {
        let mut found = vec![0; condition.words.len()];
        // SAFETY: `checked` returns aligned words of this PE, and `found` has room for each index.
        let count = self
            .call(if wait { "wait_until_some" } else { "test_some" }, |this| unsafe {
                this.wait_some(condition.checked(this)?, found.as_mut_ptr(), wait)
            })?;
        found.truncate(count);
        Ok(found)
    }

    /// Waits until `word` satisfies `cmp` against `value`, and returns the value that it saw:
    /// `shmem_wait_until`.
    #[inline]
    #[track_caller]
    pub fn wait_until<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        cmp: Cmp,
        value: T,
    ) -> Result<T> {
        self.one(word, cmp, value, true).map(|seen| seen.unwrap_or(value))
    }

    /// Waits until each word has satisfied its comparison.
    #[track_caller]
    pub fn wait_until_all<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<()> {
        // SAFETY: `checked` returns aligned words in a buffer of this PE.
        self.call("wait_until_all", |pe| unsafe {
            pe.wait_all(condition.checked(pe)?, true).map(drop)
        })
    }

    /// Waits until a word satisfies its comparison, and returns its index. Returns `None` at once
    /// if every word is ignored.
    #[track_caller]
    pub fn wait_until_any<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<Option<usize>> {
        // SAFETY: `checked` returns aligned words in a buffer of this PE.
        self.call("wait_until_any", |pe| unsafe { pe.wait_any(condition.checked(pe)?, true) })
    }

    /// Waits until a word satisfies its comparison, and returns the indices of all that do. Returns
    /// no index, at once, if every word is ignored.
    #[track_caller]
    pub fn wait_until_some<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<Vec<usize>> {
        self.some(condition, true)
    }

    /// Whether `word` satisfies `cmp` against `value`: `shmem_test`.
    #[inline]
    #[track_caller]
    pub fn test<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        cmp: Cmp,
        value: T,
    ) -> Result<bool> {
        self.one(word, cmp, value, false).map(|seen| seen.is_some())
    }

    /// Whether every word that is not ignored satisfies its comparison.
    #[track_caller]
    pub fn test_all<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<bool> {
        // SAFETY: `checked` returns aligned words in a buffer of this PE.
        self.call("test_all", |pe| unsafe { pe.wait_all(condition.checked(pe)?, false) })
    }

    /// Returns the index of a word that satisfies its comparison, if there is one.
    #[track_caller]
    pub fn test_any<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<Option<usize>> {
        // SAFETY: `checked` returns aligned words in a buffer of this PE.
        self.call("test_any", |pe| unsafe { pe.wait_any(condition.checked(pe)?, false) })
    }

    /// Returns the indices of all words that satisfy their comparison.
    #[track_caller]
    pub fn test_some<T: AtomicInteger, S: Space>(
        &self,
        condition: Condition<'_, T, S>,
    ) -> Result<Vec<usize>> {
        self.some(condition, false)
    }

    /// Waits until this PE's signal `word` satisfies `cmp` against `value`, and returns the value
    /// that it saw.
    #[inline]
    #[track_caller]
    pub fn signal_wait_until<S: Space>(
        &self,
        word: Slot<'_, Atomic<u64>, S>,
        cmp: Cmp,
        value: u64,
    ) -> Result<u64> {
        self.wait_until(word, cmp, value)
    }

    /// Reads this PE's signal `word`.
    #[track_caller]
    pub fn signal_fetch<S: Space>(&self, word: Slot<'_, Atomic<u64>, S>) -> Result<u64> {
        // SAFETY: a slot is an aligned word, and `on` checks that this PE has its buffer.
        self.call("signal_fetch", |this| unsafe {
            this.signal_fetch(word.view().on(this, this.me)?.at)
        })
    }
}
