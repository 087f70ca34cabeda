//! Atomics, signals and locks.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::{Amo, AmoOp, DataType, Work, perform};
use symheap_device::{Number, Signal};

use super::CopyPath;
use crate::job::trace::Flow;
use crate::job::{Wait, segment};
use crate::pe::Pe;
use crate::transport::RemoteAddr;
use crate::{Result, lock};

/// A word on a PE.
#[derive(Clone, Copy)]
pub struct Word {
    /// This PE's symmetric address of it.
    pub at: usize,
    pub pe: usize,
}

/// The contract of these calls: the word is aligned, and mapped on its PE.
#[allow(clippy::missing_safety_doc)]
impl Pe {
    /// Does `op` with the first operand, and returns what the word held. A compare-and-swap
    /// expects the second.
    #[inline(always)]
    pub unsafe fn atomic<T: Number>(&self, op: AmoOp, word: Word, operands: [T; 2]) -> Result<T> {
        // SAFETY: the caller's contract.
        unsafe { self.update(op, true, word, operands) }
    }

    /// The same, but unless it `fetches`, the result means nothing and a quiet completes it.
    #[inline(always)]
    pub unsafe fn update<T: Number>(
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
        // SAFETY: the caller's contract.
        Ok(T::from_word(unsafe {
            let at = self.on(word.pe, word.at);
            if let Some((net, place)) = self.net.as_ref().zip(RemoteAddr::of(at)) {
                let mut old = 0;
                let answer = if fetches { &raw mut old } else { std::ptr::null_mut() };
                net.complete(
                    self.me,
                    net.update(self.me, (T::DTYPE, op), place, [value, expected], answer)?,
                )?;
                old
            } else if self.is_device(word.at) {
                self.atomic_on_gpu(T::DTYPE, op, word, [value, expected])?
            } else {
                perform::<T>(op, true, at, value, expected)
            }
        }))
    }

    /// The GPU owns the space, so it does the update: by a kernel, unless that is a plain store.
    pub(crate) unsafe fn atomic_on_gpu(
        &self,
        kind: DataType,
        op: AmoOp,
        word: Word,
        operands: [u64; 2],
    ) -> Result<u64> {
        let (path, answer) = (CopyPath::new(self, true)?, self.own_segment() + segment::ANSWER);
        let (gpu, queue) = path.queue().expect("the lane is the GPU's");
        if op == AmoOp::Set && kind.size() >= 4 {
            // The kernel that waits for this signal may fill the GPU.
            // SAFETY: the word is aligned and mapped on its PE, and the store is waited for.
            unsafe { queue.write_word(self.on(word.pe, word.at), kind.size(), operands[0]) }?;
            return self.wait_for(queue).map(|()| 0);
        }
        let _answering = lock(&gpu.answering);
        // SAFETY: the caller's contract; kernels reach the answer word, and the lock makes it ours.
        unsafe {
            gpu.run(
                queue,
                Work::Amo(Amo { kind, op, at: word.at, pe: word.pe, operands, answer }),
            )?;
            self.wait_for(queue)?;
            Ok(perform::<u64>(AmoOp::Fetch, true, answer, 0, 0))
        }
    }

    /// Updates a signal after the copies of `path`.
    #[inline]
    pub unsafe fn signal(&self, path: &CopyPath, word: Word, signal: Signal) -> Result<()> {
        let (op, value) = signal.parts();
        // SAFETY: the caller's contract.
        unsafe {
            if let CopyPath::Stream(gpu, queue) = path {
                let (Word { at, pe }, operands) = (word, [value; 2]);
                self.count(Flow::Sent, pe, size_of::<u64>());
                return gpu.run(
                    *queue,
                    Work::Amo(Amo { kind: DataType::U64, op, at, pe, operands, answer: 0 }),
                );
            }
            path.finish_for_signal()?;
            fence(Ordering::Release);
            self.update(op, false, word, [value; 2]).map(drop)
        }
    }
}

/// A lock is a word on one PE: the next ticket in its high half, and in its low half the one that
/// is served. It is 0 when nobody holds it.
const TICKET: u64 = 1 << 32;

#[allow(clippy::missing_safety_doc)]
impl Pe {
    /// Takes the lock. PEs get it in the order in which they ask.
    pub unsafe fn set_lock(&self, word: Word) -> Result<()> {
        // SAFETY: the caller's contract.
        let atomic = |op, value| unsafe { self.atomic(op, word, [value; 2]) };
        let seen = atomic(AmoOp::Add, TICKET)?;
        let ahead = Cell::new(0);
        let is_ours = |word: u64| {
            ahead.set(((seen / TICKET) as u32).wrapping_sub(word as u32));
            ahead.get() == 0
        };
        if is_ours(seen) {
            return Ok(());
        }
        self.job.wait(
            self.me,
            || Ok(is_ours(atomic(AmoOp::Fetch, 0)?).then_some(())),
            || Ok(Wait::for_lock(self.as_the_program_has(word.at), ahead.get())),
        )
    }

    /// Takes the lock if it is free, and says whether it was.
    pub unsafe fn try_lock(&self, word: Word) -> Result<bool> {
        // SAFETY: the caller's contract.
        let was_free = unsafe { self.atomic(AmoOp::CompareSwap, word, [TICKET, 0]) }? == 0;
        if was_free { Ok(true) } else { self.job.look_up().map(|()| false) }
    }

    /// Completes this PE's transfers, and passes the lock on.
    pub unsafe fn clear_lock(&self, word: Word) -> Result<()> {
        self.quiet()?;
        // The likeliest: we have the first ticket, and nobody waits.
        let mut expected = TICKET;
        loop {
            let (next, served) = ((expected / TICKET) as u32, (expected as u32).wrapping_add(1));
            let new = if next == served { 0 } else { u64::from(next) * TICKET + u64::from(served) };
            // SAFETY: the caller's contract.
            let seen = unsafe { self.atomic(AmoOp::CompareSwap, word, [new, expected]) }?;
            if seen == expected {
                return Ok(());
            }
            crate::ensure!(seen != 0, Invalid, "the lock is not set");
            expected = seen;
        }
    }
}
