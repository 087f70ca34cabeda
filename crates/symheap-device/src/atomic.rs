//! Atomics and signals.

use crate::abi::{self, DataType};
use crate::arch::{self, AmoOp, Ordered};
use crate::element::Number;
use crate::observe::Traffic;
use crate::peer::{Path, with_path};
use crate::{Atomic, AtomicInteger, AtomicNumber, Cmp, Pe, Route, Slot, poll, word};

/// What to do to a signal word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Store this value: `SHMEM_SIGNAL_SET`.
    Set(u64),
    /// Add this value, atomically: `SHMEM_SIGNAL_ADD`.
    Add(u64),
}

impl Signal {
    /// Converts one of C's `SHMEM_SIGNAL_` constants.
    #[doc(hidden)]
    #[inline(always)]
    pub fn from_code(code: i32, value: u64) -> Option<Self> {
        match code {
            9 => Some(Self::Set(value)),
            10 => Some(Self::Add(value)),
            _ => None,
        }
    }

    /// The atomic operation and its operand.
    #[doc(hidden)]
    #[inline(always)]
    pub fn parts(self) -> (AmoOp, u64) {
        match self {
            Self::Set(value) => (AmoOp::Set, value),
            Self::Add(value) => (AmoOp::Add, value),
        }
    }
}

macro_rules! updates {
    ($($bound:ident: $op:ident, $name:ident, $fetch_name:ident, $what:literal;)*) => {$(
        #[doc = concat!($what, " on PE `pe`.")]
        #[inline(always)]
        #[track_caller]
        pub fn $name<T: $bound>(self, word: Slot<Atomic<T>>, value: T, pe: usize) {
            self.update(AmoOp::$op, false, word.at, [value; 2], pe);
        }

        #[doc = concat!($what, " on PE `pe`, and returns what it held.")]
        #[inline(always)]
        #[track_caller]
        pub fn $fetch_name<T: $bound>(self, word: Slot<Atomic<T>>, value: T, pe: usize) -> T {
            self.update(AmoOp::$op, true, word.at, [value; 2], pe)
        }
    )*};
}

/// The `shmem_atomic_` and `shmem_signal_` calls.
///
/// None of them is ordered after earlier puts without a [`fence`](crate::Group::fence). Those
/// that return a value acquire: they see all that its writer had fenced before it.
///
/// A word in the host space, on another node, or on a GPU without native atomics from this one is
/// updated through this PE's proxy thread, which takes microseconds.
impl<R: Route> Pe<R> {
    /// Reads `word` on PE `pe`.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_fetch<T: AtomicNumber>(self, word: Slot<Atomic<T>>, pe: usize) -> T {
        let peer = self.peer(word.at, pe, Traffic::fetched(size_of::<T>()));
        poll::checkpoint(self.handle);
        // SAFETY: a `Slot` is an aligned `T` on every PE.
        with_path!(peer, |path| unsafe { path.atomic_fetch(self.handle) })
    }

    /// Writes `word` on PE `pe`.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_set<T: AtomicNumber>(self, word: Slot<Atomic<T>>, value: T, pe: usize) {
        let peer = self.peer(word.at, pe, Traffic::sent(size_of::<T>()));
        // SAFETY: a `Slot` is an aligned `T` on every PE.
        with_path!(peer, |path| unsafe { path.atomic_set(self.handle, value) })
    }

    /// Writes `word` on PE `pe`, and returns what it held.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_swap<T: AtomicNumber>(self, word: Slot<Atomic<T>>, value: T, pe: usize) -> T {
        self.update(AmoOp::Swap, true, word.at, [value; 2], pe)
    }

    /// Writes `value` to `word` on PE `pe` if it holds `expected`, and returns what it held.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_compare_swap<T: AtomicInteger>(
        self,
        word: Slot<Atomic<T>>,
        expected: T,
        value: T,
        pe: usize,
    ) -> T {
        self.update(AmoOp::CompareSwap, true, word.at, [value, expected], pe)
    }

    /// Adds one to `word` on PE `pe`.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_inc<T: AtomicInteger>(self, word: Slot<Atomic<T>>, pe: usize) {
        self.atomic_add(word, T::from_word(1), pe);
    }

    /// Adds one to `word` on PE `pe`, and returns what it held.
    #[inline(always)]
    #[track_caller]
    pub fn atomic_fetch_inc<T: AtomicInteger>(self, word: Slot<Atomic<T>>, pe: usize) -> T {
        self.atomic_fetch_add(word, T::from_word(1), pe)
    }

    updates! {
        AtomicNumber: Add, atomic_add, atomic_fetch_add, "Adds `value` to `word`";
        AtomicInteger: And, atomic_and, atomic_fetch_and, "Keeps only the bits of `value` in `word`";
        AtomicInteger: Or, atomic_or, atomic_fetch_or, "Sets the bits of `value` in `word`";
        AtomicInteger: Xor, atomic_xor, atomic_fetch_xor, "Flips the bits of `value` in `word`";
        AtomicInteger: Min, atomic_min, atomic_fetch_min, "Lowers `word` to at most `value`";
        AtomicInteger: Max, atomic_max, atomic_fetch_max, "Raises `word` to at least `value`";
    }

    /// Updates the signal `word` on PE `pe`.
    #[inline(always)]
    #[track_caller]
    pub fn signal_op(self, word: Slot<Atomic<u64>>, signal: Signal, pe: usize) {
        match signal {
            Signal::Set(value) => self.atomic_set(word, value, pe),
            Signal::Add(value) => self.atomic_add(word, value, pe),
        }
    }

    /// Reads this PE's signal `word`.
    #[inline(always)]
    #[track_caller]
    pub fn signal_fetch(self, word: Slot<Atomic<u64>>) -> u64 {
        poll::checkpoint(self.handle);
        // SAFETY: a `Slot` is an aligned word in this PE's heap.
        unsafe { arch::read::<Ordered, u64, u64>(word.at) }
    }

    /// Waits until this PE's signal `word` satisfies `cmp` against `value`, and returns what it
    /// saw.
    #[inline(always)]
    #[track_caller]
    pub fn signal_wait_until(self, word: Slot<Atomic<u64>>, cmp: Cmp, value: u64) -> u64 {
        self.wait_until(word, cmp, value)
    }

    /// Whether only the proxy can have a read-modify-write performed on this PE's `word` on PE `pe`.
    ///
    /// # Safety
    /// `pe` is in range.
    #[inline(always)]
    pub(crate) unsafe fn lacks_atomics(self, word: usize, pe: usize) -> bool {
        let Self { handle, route, .. } = self;
        if route.is_in_host_space(handle, word) {
            return true;
        }
        if handle.has_peer_atomics() {
            return false;
        }
        core::hint::cold_path();
        let pe = route.team(handle).member(handle, pe as u32) as usize;
        // SAFETY: a member of the route's team is in the world.
        unsafe { handle.entry(pe) & abi::LACKS_ATOMICS != 0 }
    }

    /// Does any atomic on PE `pe`. `word` is this PE's address of a `T` in a heap.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn update<T: Number>(
        self,
        op: AmoOp,
        fetch: bool,
        word: usize,
        [value, expected]: [T; 2],
        pe: usize,
    ) -> T {
        let (value, expected) = (value.to_word(), expected.to_word());
        // A program may poll with a fetching atomic, which must then notice that the job has
        // failed. An add counts as polling only if it adds zero. Testing 32 bits (the high ones of
        // an `f64`) tells most operands from zero.
        let half = if matches!(T::DTYPE, DataType::F64) { value >> 32 << 1 } else { value };
        let may_add_nothing = fetch & (op == AmoOp::Add) & (half as u32 == 0);
        if fetch && op != AmoOp::Add {
            poll::checkpoint(self.handle);
        } else if fetch {
            arch::pause(false);
        }
        // SAFETY: `word` comes from a `Slot`, so it is an aligned `T` on every PE.
        T::from_word(unsafe {
            let perform = |at| word::perform::<T>(op, fetch, at, value, expected);
            if let Some(at) = self.route.direct(self.handle, word, pe).filter(|_| !may_add_nothing)
            {
                arch::hot_path();
                perform(at)
            } else {
                arch::cold_path();
                if may_add_nothing {
                    poll::checkpoint(self.handle);
                }
                self.route_atomic((T::DTYPE, op), fetch, word, [value, expected], pe, perform)
            }
        })
    }

    /// The general path of an atomic. The proxy does it if the word is not mapped, or if it is a
    /// read-modify-write that is not native. Otherwise `perform` is called with the peer's address.
    ///
    /// # Safety
    /// `word` is this PE's address of an aligned heap word of type `dtype`.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn route_atomic(
        self,
        (dtype, op): (DataType, AmoOp),
        fetches: bool,
        word: usize,
        [value, expected]: [u64; 2],
        pe: usize,
        perform: impl FnOnce(usize) -> u64,
    ) -> u64 {
        let size = dtype.size();
        let traffic = if op == AmoOp::Fetch { Traffic::fetched(size) } else { Traffic::sent(size) };
        let (handle, peer) = (self.handle, self.peer(word, pe, traffic));
        let is_plain = matches!(op, AmoOp::Fetch | AmoOp::Set);
        // SAFETY: resolving the peer has checked `pe`. `word` is an aligned word of type `dtype`, so
        // the peer's copy is one too.
        unsafe {
            with_path!(peer, or !is_plain && self.lacks_atomics(word, pe), |path| {
                path.atomic(handle, (dtype, op), fetches, [value, expected], perform)
            })
        }
    }
}
