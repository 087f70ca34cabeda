//! Waiting for, and testing, this PE's words. Those in GPU memory are copied for each look.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::{AmoOp, Wait, Work, perform};
use symheap_device::{Cmp, Condition, Integer};

use super::CopyPath;
use crate::Result;
use crate::pe::Pe;

/// The contract of these calls: the words are aligned, and in this PE's symmetric memory. Unless
/// told to `wait` they look once.
#[allow(clippy::missing_safety_doc)]
impl Pe {
    /// Gives `look` the address of the words of `condition`, or of a copy, until it finds something.
    /// `awaited` gives the word that it waits for, unless any would do.
    #[inline(always)]
    unsafe fn watch<'a, T: Integer, R>(
        &self,
        condition: Condition<'a, T>,
        wait: bool,
        mut look: impl FnMut(usize) -> Option<R>,
        awaited: impl Fn() -> Option<usize>,
    ) -> Result<Option<R>> {
        let (at, len) = condition.words();
        let on_device = self.is_device(at);
        if wait && !on_device {
            let mut found = None;
            if self.job.spin(|| {
                found = look(at);
                found.is_some()
            }) {
                return Ok(found);
            }
        }
        let mut copy = vec![T::zeroed(); if on_device { len } else { 0 }];
        let looked_at = if on_device { copy.as_mut_ptr() as usize } else { at };
        let mut poll = || {
            if !on_device {
                return Ok(look(at));
            }
            let (path, to) = (CopyPath::new(self, true)?, looked_at);
            // SAFETY: the caller's contract; the copy has that size, and is waited for.
            unsafe { path.copy(to, at, len * size_of::<T>()) }.and_then(|()| path.finish())?;
            fence(Ordering::Acquire);
            Ok(look(to))
        };
        let describe = || {
            // SAFETY: the words, or the copy that the latest poll made.
            let (topic, mut values) = unsafe { condition.on_copy(looked_at) }.describe(awaited());
            values[0] = self.as_the_program_has(at + (values[0] as usize - looked_at)) as u64;
            Ok(crate::job::Wait::for_word(topic, values))
        };
        match poll()? {
            None if wait => self.job.wait(self.me, poll, describe).map(Some),
            None => self.job.look_up().map(|()| None),
            found => Ok(found),
        }
    }

    /// What the word at `at` holds, if it compares so with `value`.
    #[inline(always)]
    pub unsafe fn watch_one<T: Integer>(
        &self,
        at: usize,
        cmp: Cmp,
        value: T,
        wait: bool,
    ) -> Result<Option<T>> {
        // SAFETY: the caller's contract.
        unsafe {
            let look = |at| {
                let seen = T::from_word(perform::<T>(AmoOp::Fetch, true, at, 0, 0));
                cmp.holds(seen, value).then_some(seen)
            };
            self.watch(
                Condition::from_raw_parts((at, 1), cmp, value, None, None),
                wait,
                look,
                || Some(0),
            )
        }
    }

    /// Reads this PE's signal at `at`.
    pub unsafe fn signal_fetch(&self, at: usize) -> Result<u64> {
        // Users loop on this.
        self.job.look_up()?;
        // SAFETY: the caller's contract.
        unsafe { self.watch_one(at, Cmp::Ge, 0, false) }.map(Option::unwrap_or_default)
    }

    unsafe fn watch_many<'a, T: Integer, R>(
        &self,
        condition: Condition<'a, T>,
        wait: bool,
        mut look: impl FnMut(Condition<'a, T>) -> Option<R>,
        awaited: impl Fn() -> Option<usize>,
    ) -> Result<Option<R>> {
        if condition.is_empty() {
            return Ok(None);
        }
        // SAFETY: the caller's contract.
        unsafe { self.watch(condition, wait, |at| look(condition.on_copy(at)), awaited) }
    }

    /// Whether each word that takes part has held.
    pub unsafe fn watch_all<T: Integer>(
        &self,
        condition: Condition<T>,
        wait: bool,
    ) -> Result<bool> {
        let first = Cell::new(0);
        let look = |condition: Condition<T>| match condition.first_failing(first.get()) {
            Some(failing) => {
                first.set(failing);
                None
            }
            None => Some(()),
        };
        // SAFETY: the caller's contract.
        let found = unsafe { self.watch_many(condition, wait, look, || Some(first.get())) }?;
        Ok(found.is_some() || condition.is_empty())
    }

    /// The index of a word that holds.
    pub unsafe fn watch_any<T: Integer>(
        &self,
        condition: Condition<T>,
        wait: bool,
    ) -> Result<Option<usize>> {
        // SAFETY: the caller's contract.
        unsafe { self.watch_many(condition, wait, Condition::any, || None) }
    }

    /// Writes the indices of the words that hold to `found`, which has a place for each word, and
    /// returns how many.
    pub unsafe fn watch_some<T: Integer>(
        &self,
        condition: Condition<T>,
        found: *mut usize,
        wait: bool,
    ) -> Result<usize> {
        // SAFETY: the caller's contract.
        unsafe {
            let look =
                |condition: Condition<T>| Some(condition.some(found as usize)).filter(|&n| n > 0);
            self.watch_many(condition, wait, look, || None).map(Option::unwrap_or_default)
        }
    }
}

impl CopyPath<'_> {
    /// Has a stream do `wait`.
    ///
    /// # Safety
    /// Its words are aligned and in this PE's symmetric memory, and kernels reach its arrays, until
    /// the stream has passed.
    pub unsafe fn wait(&self, wait: Wait) -> Result<()> {
        let (gpu, queue) = self.queue().expect("the lane is a stream");
        // SAFETY: the caller's contract.
        unsafe { gpu.run(queue, Work::Wait(wait)) }
    }
}
