//! Streams, which run launches in order, and events, which time them.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symheap_device::abi::MAX_STREAMS;

use crate::error::ensure;
use crate::gpu::{Backend, Mark, Queue};
use crate::pe::Pe;
use crate::{Context, Result, lock};

/// A PE's queues. One that is given up is kept for the next stream, since destroying and creating
/// them could put two on one of the GPU's connections.
pub(crate) struct Streams {
    main: Arc<dyn Queue>,
    /// Stream number 1 and those after it.
    others: Mutex<Vec<Entry>>,
    /// For transfers that must not wait for kernels.
    transfers: Mutex<Option<Arc<dyn Queue>>>,
}

enum Entry {
    InUse(Arc<dyn Queue>),
    Spare(Arc<dyn Queue>),
    Vacant,
}

impl Streams {
    pub fn new(gpu: &dyn Backend) -> Result<Self> {
        Ok(Self {
            main: gpu.create_queue()?,
            others: Mutex::default(),
            transfers: Mutex::default(),
        })
    }

    pub fn main(&self) -> &dyn Queue {
        &*self.main
    }

    /// The queues that may hold kernels.
    pub fn all(&self) -> Vec<Arc<dyn Queue>> {
        let others = lock(&self.others);
        let others = others.iter().filter_map(|entry| match entry {
            Entry::InUse(queue) | Entry::Spare(queue) => Some(queue),
            Entry::Vacant => None,
        });
        [&self.main].into_iter().chain(others).cloned().collect()
    }

    pub fn transfers(&self, gpu: &dyn Backend) -> Result<Arc<dyn Queue>> {
        let mut transfers = lock(&self.transfers);
        let queue = transfers.take().map_or_else(|| gpu.create_queue(), Ok)?;
        Ok(Arc::clone(transfers.insert(queue)))
    }

    /// A stream's number and queue: a spare one if `reuse`, or else one from `create`.
    fn take(
        &self,
        reuse: bool,
        create: impl FnOnce() -> Result<Arc<dyn Queue>>,
    ) -> Result<(usize, Arc<dyn Queue>)> {
        let mut others = lock(&self.others);
        let spare = others.iter().enumerate().find_map(|(i, entry)| match entry {
            Entry::Spare(queue) if reuse => Some((i, Arc::clone(queue))),
            _ => None,
        });
        let (i, queue) = match spare {
            Some(spare) => spare,
            None => {
                let i = others
                    .iter()
                    .position(|entry| matches!(entry, Entry::Vacant))
                    .unwrap_or(others.len());
                ensure!(
                    i + 1 < MAX_STREAMS,
                    Limit,
                    "too many streams: a PE can have {MAX_STREAMS}"
                );
                (i, create()?)
            }
        };
        if i == others.len() {
            others.push(Entry::Vacant);
        }
        others[i] = Entry::InUse(Arc::clone(&queue));
        Ok((i + 1, queue))
    }
}

/// Runs launches one after another. Different streams run side by side.
pub struct Stream {
    pub(crate) pe: Arc<Pe>,
    pub(crate) number: usize,
    queue: Arc<dyn Queue>,
    adopted: bool,
}

impl Context {
    /// A further stream.
    pub fn create_stream(&self) -> Result<Stream> {
        let pe = &self.pe;
        let (number, queue) = pe.call(|| pe.streams.take(true, || pe.gpu.create_queue()))?;
        Ok(Stream { pe: Arc::clone(pe), number, queue, adopted: false })
    }

    /// A stream that is an existing `CUstream`, such as PyTorch's or cudarc's. Dropping it waits
    /// for its work, since the owner may destroy the `CUstream` next.
    ///
    /// # Safety
    /// `stream` is a stream of [`cuda_context`](Self::cuda_context), and outlives the result.
    pub unsafe fn adopt_cuda_stream(&self, stream: *mut c_void) -> Result<Stream> {
        let pe = &self.pe;
        // SAFETY: the caller's contract.
        let (number, queue) =
            pe.call(|| pe.streams.take(false, || unsafe { pe.gpu.adopt_queue(stream) }))?;
        Ok(Stream { pe: Arc::clone(pe), number, queue, adopted: true })
    }
}

impl Stream {
    pub(crate) fn main(pe: Arc<Pe>) -> Self {
        Self { queue: Arc::clone(&pe.streams.main), pe, number: 0, adopted: false }
    }

    pub(crate) fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    /// Waits for all that was launched on the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.pe.call(|| self.pe.wait_for(self.queue()))
    }

    /// Whether all that was launched on the stream has finished.
    pub fn is_idle(&self) -> Result<bool> {
        self.pe.call(|| {
            let idle = self.queue.is_idle()?;
            self.pe.job.check().map(|()| idle)
        })
    }

    /// Marks the moment when the work launched so far has finished.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { mark: self.pe.call(|| self.queue.mark())?, pe: Arc::clone(&self.pe) })
    }

    /// The `CUstream`, or `None` on the emulator.
    pub fn cuda_stream(&self) -> Option<*mut c_void> {
        self.queue.raw()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Some(i) = self.number.checked_sub(1) else { return };
        if self.adopted && self.synchronize().is_err() {
            self.pe.drain();
        }
        lock(&self.pe.streams.others)[i] =
            if self.adopted { Entry::Vacant } else { Entry::Spare(Arc::clone(&self.queue)) };
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("pe", &self.pe.me).field("number", &self.number).finish()
    }
}

/// A moment in a [`Stream`].
pub struct Event {
    mark: Box<dyn Mark>,
    pe: Arc<Pe>,
}

impl Event {
    /// Waits for both events, and returns the time from `earlier` to this one.
    pub fn since(&self, earlier: &Event) -> Result<Duration> {
        self.pe.call(|| {
            ensure!(
                Arc::ptr_eq(&self.pe, &earlier.pe),
                Invalid,
                "the events belong to different PEs"
            );
            self.pe.job.wait(|| self.mark.since(&*earlier.mark))
        })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").finish_non_exhaustive()
    }
}
