//! Delivering a batch of puts and signals from other nodes to GPU memory.
//!
//! Puts go by the copy engine, and sets by the GPU's front end. Additions are listed for
//! any thread that waits in a kernel. So none of them needs a free multiprocessor.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use symheap_device::abi::{self, AmoOp, DataType, MAX_ADDITIONS, Work};

use super::runs::Runs;
use crate::Result;
use crate::base::host_copy;
use crate::gpu::{Queue, WordWrite};
use crate::ops::Word;
use crate::pe::{DeviceState, Pe};
use crate::transport::Action;

/// The most sets that are held back for the puts before them.
const MAX_SETS: usize = 64;
/// The driver passes a copy of up to this size from unpinned memory inside its command, which is faster.
const MAX_INLINE: usize = 1 << 10;
/// How long a waiting kernel has to apply additions, before a launch does it.
const GRACE: Duration = Duration::from_micros(20);

/// The updates since the last fence. Its atomics take effect after all of its puts.
pub struct Delivery<'a> {
    pe: &'a Pe,
    gpu: &'a DeviceState,
    queue: &'a dyn Queue,
    /// The start of the unused part of a bounce buffer.
    free: usize,
    puts: Vec<(usize, &'a [u8])>,
    sets: Vec<WordWrite>,
    additions: Vec<(usize, u64)>,
    /// Whether the queue may have work.
    is_busy: bool,
}

impl<'a> Delivery<'a> {
    /// Begins a batch, whose puts pass through the bounce buffer at `buffer`.
    pub fn new(pe: &'a Pe, (gpu, queue): (&'a DeviceState, &'a dyn Queue), buffer: usize) -> Self {
        let (puts, sets, additions) = Default::default();
        Self { pe, gpu, queue, free: buffer, puts, sets, additions, is_busy: false }
    }

    /// Adds a put, or an atomic that has no response.
    ///
    /// # Safety
    /// Its bytes at `at` are allocated and aligned. The batch's puts, with 16 bytes more for each, fit
    /// the bounce buffer, which is kept until [`finish`](Self::finish).
    pub unsafe fn add(&mut self, at: usize, action: Action<'a>, is_fenced: bool) -> Result<()> {
        let [bytes, _] = action.extent();
        let sets = self.sets.iter().map(|set| (set.at, set.bytes));
        let mut words = sets.chain(self.additions.iter().map(|&(at, _)| (at, size_of::<u64>())));
        let is_over_word = matches!(action, Action::Put(_))
            && words.any(|(word, size)| word < at + bytes && at < word + size);
        let is_full = self.sets.len() == MAX_SETS || self.additions.len() == MAX_ADDITIONS;
        if is_fenced || is_over_word || is_full {
            self.flush()?;
        }
        match action {
            Action::Put(data) => self.puts.push((at, data)),
            Action::Amo(_, AmoOp::Set, [value, _]) if bytes >= 4 => {
                self.additions.retain(|&(word, _)| word != at);
                self.sets.push(WordWrite { at, bytes, value });
            }
            Action::Amo(DataType::U64 | DataType::I64, AmoOp::Add, [value, _]) => {
                match self.additions.iter_mut().find(|(word, _)| *word == at) {
                    Some((_, sum)) => *sum = sum.wrapping_add(value),
                    None => self.additions.push((at, value)),
                }
            }
            Action::Amo(kind, op, operands) => {
                self.flush()?;
                // SAFETY: the word is allocated and aligned, as this function requires.
                unsafe { self.pe.atomic_on_gpu(kind, op, Word { at, pe: self.pe.me }, operands) }?;
            }
            Action::Get(_) | Action::Key => unreachable!("these have a response"),
        }
        Ok(())
    }

    /// Queues the updates so far. If there are additions, it also waits for them.
    fn flush(&mut self) -> Result<()> {
        let pieces = Vec::from_iter(self.puts.iter().map(|&(at, data)| (at, data.len())));
        let (runs, mut words) =
            (Runs::new(self.pe, &pieces, self.free), std::mem::take(&mut self.sets));
        self.free = runs.end;
        self.is_busy |= !pieces.is_empty() || !words.is_empty();
        // SAFETY: all targets are allocated and aligned, and the places are in the bounce buffer, as
        // `add` requires. The control block has room for the additions, and the last list is done.
        unsafe {
            match std::mem::take(&mut self.puts)[..] {
                [(at, data)] if data.len() <= MAX_INLINE => {
                    self.queue.copy(at, data.as_ptr() as usize, data.len())?;
                }
                ref puts => {
                    for ((_, data), &place) in puts.iter().zip(&runs.places) {
                        host_copy(place, data.as_ptr() as usize, data.len());
                    }
                    runs.each().try_for_each(|(at, place, len)| self.queue.copy(at, place, len))?;
                }
            }
            let (control, count) = (self.gpu.heap.segment, self.additions.len() as u64);
            let list = self.additions.drain(..).flat_map(|(at, value)| [at as u64, value]);
            words.extend(list.enumerate().map(|(i, value)| WordWrite {
                at: control + abi::ADDITIONS + 8 * i,
                bytes: 8,
                value,
            }));
            if count == 0 {
                return self.queue.write_words(&words);
            }
            let at = control + abi::PENDING_ADDITIONS;
            words.push(WordWrite { at, bytes: 4, value: count });
            self.pe.additions_done().store(0, Relaxed);
            self.queue.write_words(&words)?;
        }
        self.await_additions()
    }

    fn await_additions(&mut self) -> Result<()> {
        let (&mut Self { pe, gpu, queue, .. }, began) = (&mut *self, Instant::now());
        let launches = gpu.streams.additions().unwrap_or(queue);
        pe.wait_on_gpu("its GPU to add to a signal", || {
            let is_done = || pe.additions_done().load(Acquire) != 0;
            if began.elapsed() > GRACE && queue.is_idle()? && launches.is_idle()? && !is_done() {
                // SAFETY: this work has no address.
                unsafe { gpu.run(launches, Work::Additions) }?;
            }
            Ok(is_done().then_some(()))
        })?;
        self.is_busy = false;
        Ok(())
    }

    /// Completes the batch.
    pub fn finish(mut self) -> Result<()> {
        let flushed = self.flush();
        if self.is_busy { self.queue.finish().and(flushed) } else { flushed }
    }
}
