//! Atomics, signals and locks.

use std::fmt;

use symheap_core::ops::{CopyPath, Word};
use symheap_device::abi::AmoOp;
use symheap_device::{Atomic, AtomicInteger, AtomicNumber, Signal};

use crate::{Ctx, Result, Scope, Slot, Space};

macro_rules! updates {
    ($($bound:ident: $op:ident, $name:ident, $fetch_name:ident, $what:literal;)*) => {
        impl Ctx {$(
            #[doc = concat!($what, " on PE `pe`.")]
            #[inline]
            #[track_caller]
            pub fn $name<T: $bound, S: Space>(&self, word: Slot<'_, Atomic<T>, S>, value: T, pe: usize) -> Result<()> {
                self.amo(AmoOp::$op, false, word, [value; 2], pe).map(drop)
            }

            #[doc = concat!($what, " on PE `pe`, and returns its previous value.")]
            #[inline]
            #[track_caller]
            pub fn $fetch_name<T: $bound, S: Space>(&self, word: Slot<'_, Atomic<T>, S>, value: T, pe: usize) -> Result<T> {
                self.amo(AmoOp::$op, true, word, [value; 2], pe)
            }
        )*}

        non_blocking! { $($bound: $fetch_name(value),)* }
    };
}

/// Defines the non-blocking (`_nbi`) forms of fetching atomics.
macro_rules! non_blocking {
    ($($bound:ident: $name:ident($($operand:ident),*),)*) => {
        impl<'scope> Scope<'scope, '_> {$(
            #[doc = concat!("Starts a [`Ctx::", stringify!($name), "`], whose result goes to `fetched`.")]
            #[track_caller]
            pub fn $name<T: $bound, S: Space>(
                &'scope self,
                fetched: &'scope mut T,
                word: Slot<'scope, Atomic<T>, S>,
                $($operand: T,)*
                pe: usize,
            ) -> Result<()> {
                self.ctx.$name(word, $($operand,)* pe).map(|old| *fetched = old)
            }
        )*}
    };
}

updates! {
    AtomicNumber: Add, atomic_add, atomic_fetch_add, "Adds `value` to `word`";
    AtomicInteger: And, atomic_and, atomic_fetch_and, "Keeps only the bits of `value` in `word`";
    AtomicInteger: Or, atomic_or, atomic_fetch_or, "Sets the bits of `value` in `word`";
    AtomicInteger: Xor, atomic_xor, atomic_fetch_xor, "Flips the bits of `value` in `word`";
    AtomicInteger: Min, atomic_min, atomic_fetch_min, "Lowers `word` to at most `value`";
    AtomicInteger: Max, atomic_max, atomic_fetch_max, "Raises `word` to at least `value`";
}

non_blocking! {
    AtomicNumber: atomic_fetch(),
    AtomicNumber: atomic_swap(value),
    AtomicInteger: atomic_compare_swap(expected, value),
    AtomicInteger: atomic_fetch_inc(),
}

/// All atomics on one word are atomic with respect to each other, whether hosts or kernels issue
/// them. A host's atomic on device memory costs a kernel launch.
impl Ctx {
    #[inline]
    #[track_caller]
    fn amo<T: AtomicNumber, S: Space>(
        &self,
        op: AmoOp,
        fetches: bool,
        word: Slot<'_, Atomic<T>, S>,
        operands: [T; 2],
        pe: usize,
    ) -> Result<T> {
        // SAFETY: the word has been resolved on its PE, and the slot keeps its buffer borrowed.
        self.call("atomic", |this| unsafe {
            this.amo(op, fetches, self.remote(word.view(), pe)?, operands)
        })
    }

    /// Reads `word` on PE `pe`.
    #[inline]
    #[track_caller]
    pub fn atomic_fetch<T: AtomicNumber, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        pe: usize,
    ) -> Result<T> {
        self.amo(AmoOp::Fetch, true, word, [T::zeroed(); 2], pe)
    }

    /// Writes `word` on PE `pe`.
    #[inline]
    #[track_caller]
    pub fn atomic_set<T: AtomicNumber, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        value: T,
        pe: usize,
    ) -> Result<()> {
        self.amo(AmoOp::Set, false, word, [value; 2], pe).map(drop)
    }

    /// Writes `word` on PE `pe`, and returns its previous value.
    #[inline]
    #[track_caller]
    pub fn atomic_swap<T: AtomicNumber, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        value: T,
        pe: usize,
    ) -> Result<T> {
        self.amo(AmoOp::Swap, true, word, [value; 2], pe)
    }

    /// Writes `value` to `word` on PE `pe` if it equals `expected`, and returns its previous value.
    #[inline]
    #[track_caller]
    pub fn atomic_compare_swap<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<T> {
        self.amo(AmoOp::CompareSwap, true, word, [value, expected], pe)
    }

    /// Adds one to `word` on PE `pe`.
    #[inline]
    #[track_caller]
    pub fn atomic_inc<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        pe: usize,
    ) -> Result<()> {
        self.atomic_add(word, T::from_word(1), pe)
    }

    /// Adds one to `word` on PE `pe`, and returns its previous value.
    #[inline]
    #[track_caller]
    pub fn atomic_fetch_inc<T: AtomicInteger, S: Space>(
        &self,
        word: Slot<'_, Atomic<T>, S>,
        pe: usize,
    ) -> Result<T> {
        self.atomic_fetch_add(word, T::from_word(1), pe)
    }

    /// Updates the signal `word` on PE `pe`: `shmem_signal_set`, `shmem_signal_add`.
    #[inline]
    #[track_caller]
    pub fn signal_op<S: Space>(
        &self,
        word: Slot<'_, Atomic<u64>, S>,
        signal: Signal,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the word has been resolved on its PE, and the slot keeps its buffer borrowed.
        self.call("signal_op", |this| unsafe {
            this.signal(&CopyPath::Cpu, self.remote(word.view(), pe)?, signal)
        })
    }

    /// Takes the lock `word`: `shmem_set_lock`. The word must start as 0 and have no other use. All
    /// PEs that have the buffer share the lock, and acquire it in the order in which they ask.
    #[track_caller]
    pub fn lock<'a, S: Space>(&'a self, word: Slot<'a, Atomic<u64>, S>) -> Result<LockGuard<'a>> {
        self.call("lock", |this| {
            let word = word.view().on(this, word.view().first_member())?;
            // SAFETY: the word has been resolved on its PE, and the slot keeps its buffer borrowed.
            unsafe { this.set_lock(word) }.map(|()| LockGuard { ctx: self, word })
        })
    }

    /// Like [`lock`](Self::lock), but returns `None` if the lock is held: `shmem_test_lock`.
    #[track_caller]
    pub fn try_lock<'a, S: Space>(
        &'a self,
        word: Slot<'a, Atomic<u64>, S>,
    ) -> Result<Option<LockGuard<'a>>> {
        self.call("try_lock", |this| {
            let word = word.view().on(this, word.view().first_member())?;
            // SAFETY: the word has been resolved on its PE, and the slot keeps its buffer borrowed.
            Ok(unsafe { this.try_lock(word) }?.then(|| LockGuard { ctx: self, word }))
        })
    }
}

/// A lock that this PE holds. Dropping it completes this PE's transfers and releases the lock:
/// `shmem_clear_lock`.
#[must_use = "dropping it clears the lock"]
pub struct LockGuard<'a> {
    ctx: &'a Ctx,
    word: Word,
}

impl fmt::Debug for LockGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard").field("at", &(self.word.at as *const ())).finish()
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: the word was resolved when the lock was taken, and the guard borrows its buffer.
        if let Err(error) = self.ctx.call("unlock", |this| unsafe { this.clear_lock(self.word) }) {
            // Otherwise the other PEs would wait for the lock for ever.
            self.ctx.team().pe.job.abort_for(&error);
        }
    }
}
