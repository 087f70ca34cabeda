//! Atomic memory operations (AMOs), and the signals and locks that are built on them.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::{Amo, AmoOp, DataType, MAX_PES, Work, perform};
use symheap_device::{Number, Signal};

use super::CopyPath;
use crate::base::Reach;
use crate::gpu::WordWrite;
use crate::job::trace::Flow;
use crate::job::{Wait, segment};
use crate::pe::Pe;
use crate::{Result, lock};

/// An aligned word in symmetric memory on some PE, as [`Pe::resolve_words`] returns it.
#[derive(Clone, Copy)]
pub struct Word {
    /// The calling PE's symmetric address of the word.
    pub at: usize,
    /// The PE whose word it is.
    pub pe: usize,
}

impl Pe {
    /// Applies `op` to `word` with the first operand, and returns the previous value. A
    /// compare-and-swap compares with the second operand. Unless `fetches` is set, the result is
    /// meaningless and the next quiet completes the operation.
    ///
    /// # Safety
    /// The word is aligned for `T`, and stays mapped on its PE until the operation is complete.
    #[inline(always)]
    pub unsafe fn amo<T: Number>(
        &self,
        op: AmoOp,
        fetches: bool,
        word: Word,
        operands: [T; 2],
    ) -> Result<T> {
        let [value, expected] = operands.map(T::to_word);
        self.count(
            if op == AmoOp::Fetch { Flow::Fetched } else { Flow::Sent },
            word.pe,
            size_of::<T>(),
        );
        self.job.host_order().share();
        scopeguard::defer!(self.job.host_order().share());
        // SAFETY: the word is aligned and mapped, as this function requires. The network writes
        // `old` only before `complete` returns, and the CPU accesses only this node's host memory.
        Ok(T::from_word(unsafe {
            let at = self.on(word.pe, word.at);
            if let Some((net, place)) = self.over_network(at) {
                let mut old = 0;
                let answer = if fetches { &raw mut old } else { std::ptr::null_mut() };
                match net.update(self.me, (T::DTYPE, op), place, [value, expected], answer)? {
                    0 => net.send_soon(),
                    ticket => net.complete(self.me, ticket)?,
                }
                old
            } else if self.is_device(word.at) {
                self.atomic_on_gpu(T::DTYPE, op, word, [value, expected])?
            } else {
                perform::<T>(op, true, at, value, expected)
            }
        }))
    }

    /// Runs an AMO on the GPU, so that it is atomic with respect to kernels. That takes a launch,
    /// unless it is a plain store. The word's owner runs it if this PE's GPU cannot.
    ///
    /// # Safety
    /// The word is aligned, and allocated in the device space of a PE of this node.
    pub(crate) unsafe fn atomic_on_gpu(
        &self,
        kind: DataType,
        op: AmoOp,
        word: Word,
        operands: [u64; 2],
    ) -> Result<u64> {
        let is_plain = matches!(op, AmoOp::Fetch | AmoOp::Set);
        if self.reach(word.pe) < if is_plain { Reach::Mapped } else { Reach::Atomic } {
            return self.atomic_by_owner(kind, op, word, operands);
        }
        let (path, answer) = (CopyPath::new(self, true)?, self.own_segment() + segment::ANSWER);
        let (gpu, queue) = path.queue().expect("the copy path is the GPU's");
        if matches!(kind, DataType::U8 | DataType::U16) {
            // The built-in kernel has no atomics on these sizes. They are only ever stores, which a copy is.
            // SAFETY: the word is allocated, and the copy is complete before `operands` is dropped.
            let started = unsafe {
                path.copy(self.on(word.pe, word.at), operands.as_ptr() as usize, kind.size())
            };
            return path.finish().and(started).map(|()| 0);
        }
        if op == AmoOp::Set && kind.size() >= 4 {
            // The driver makes this store, because the kernel that waits for it may fill the GPU.
            let (at, bytes, value) = (self.on(word.pe, word.at), kind.size(), operands[0]);
            // SAFETY: the word is aligned, allocated device memory, and the store is waited for.
            unsafe { queue.write_words(&[WordWrite { at, bytes, value }]) }?;
            return self.wait_for(queue).map(|()| 0);
        }
        let _answering = lock(&gpu.answering);
        // SAFETY: the word is aligned and mapped, as this function requires. Kernels can write the
        // result word, and the lock keeps other threads from using it.
        unsafe {
            gpu.run(
                queue,
                Work::Amo(Amo { kind, op, at: word.at, pe: word.pe, operands, answer }),
            )?;
            self.wait_for(queue)?;
            Ok(perform::<u64>(AmoOp::Fetch, true, answer, 0, 0))
        }
    }

    /// The atomic with which a stream updates a signal.
    pub(super) fn signal_amo(&self, Word { at, pe }: Word, signal: Signal) -> Amo {
        let (op, value) = signal.parts();
        self.count(Flow::Sent, pe, size_of::<u64>());
        Amo { kind: DataType::U64, op, at, pe, operands: [value; 2], answer: 0 }
    }

    /// Updates a signal after the copies that were started on `path`.
    ///
    /// # Safety
    /// The word is an aligned `u64` that stays mapped on its PE until the update is complete.
    #[inline]
    pub unsafe fn signal(&self, path: &CopyPath, word: Word, signal: Signal) -> Result<()> {
        let (op, value) = signal.parts();
        // SAFETY: the word is aligned and stays mapped, as this function requires.
        unsafe {
            if let CopyPath::Stream(gpu, queue) = path {
                return gpu.run(*queue, Work::Amo(self.signal_amo(word, signal)));
            }
            path.finish_with(|| {
                fence(Ordering::Release);
                self.amo(op, false, word, [value; 2]).map(drop)
            })
        }
    }
}

/// A lock is a ticket lock in one word on one PE. The high half is the next ticket, and the low
/// half the ticket being served. The word is 0 when the lock is free.
const TICKET: u64 = 1 << 32;

impl Pe {
    /// Takes the lock. PEs acquire it in the order in which they ask.
    ///
    /// # Safety
    /// The word is an aligned `u64` that is mapped on its PE.
    pub unsafe fn set_lock(&self, word: Word) -> Result<()> {
        // SAFETY: the word is aligned and mapped, as this function requires.
        let atomic = |op, value| unsafe { self.amo(op, true, word, [value; 2]) };
        let seen = atomic(AmoOp::Add, TICKET)?;
        let ahead = Cell::new(0);
        let is_ours = |word: u64| {
            ahead.set(((seen / TICKET) as u32).wrapping_sub(word as u32));
            ahead.get() == 0
        };
        if is_ours(seen) {
            return Ok(());
        }
        let ready = || {
            // Each poll takes the cache line from the holder, so those far back in line poll less often.
            self.job.delay(3 * (ahead.get() as usize - 1).min(MAX_PES));
            Ok(is_ours(atomic(AmoOp::Fetch, 0)?).then_some(()))
        };
        self.job
            .wait(self.me, ready, || Ok(Wait::for_lock(self.program_address(word.at), ahead.get())))
    }

    /// Takes the lock if it is free, and returns whether it was.
    ///
    /// # Safety
    /// The word is an aligned `u64` that is mapped on its PE.
    pub unsafe fn try_lock(&self, word: Word) -> Result<bool> {
        // SAFETY: the word is aligned and mapped, as this function requires.
        let was_free = unsafe { self.amo(AmoOp::CompareSwap, true, word, [TICKET, 0]) }? == 0;
        if was_free { Ok(true) } else { self.job.after_failed_test().map(|()| false) }
    }

    /// Completes this PE's transfers, and releases the lock.
    ///
    /// # Safety
    /// The word is an aligned `u64` that is mapped on its PE.
    pub unsafe fn clear_lock(&self, word: Word) -> Result<()> {
        self.quiet()?;
        // The first guess is the commonest case: we hold the first ticket, and nobody waits.
        let mut expected = TICKET;
        loop {
            let (next, served) = ((expected / TICKET) as u32, (expected as u32).wrapping_add(1));
            let new = if next == served { 0 } else { u64::from(next) * TICKET + u64::from(served) };
            // SAFETY: the word is aligned and mapped, as this function requires.
            let seen = unsafe { self.amo(AmoOp::CompareSwap, true, word, [new, expected]) }?;
            if seen == expected {
                return Ok(());
            }
            crate::ensure!(seen != 0, Invalid, "the lock is not set");
            expected = seen;
        }
    }
}
