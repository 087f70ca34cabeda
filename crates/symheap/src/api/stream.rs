//! Streams, which run launches in order, and events, which time them.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use symheap_core::ensure;
use symheap_core::gpu::{Queue, QueueEvent};
use symheap_core::pe::{DeviceState, Pe};

use crate::{Context, Result};

/// A queue that runs launches in order. Different streams run concurrently.
pub struct Stream {
    queue: Arc<dyn Queue>,
    pub(crate) pe: Arc<Pe>,
    pub(crate) number: usize,
    adopted: bool,
}

impl Context {
    /// Creates another stream.
    #[track_caller]
    pub fn create_stream(&self) -> Result<Stream> {
        self.take_stream(false, |gpu| gpu.backend.create_queue())
    }

    #[track_caller]
    fn take_stream(
        &self,
        adopted: bool,
        create: impl FnOnce(&DeviceState) -> Result<Arc<dyn Queue>>,
    ) -> Result<Stream> {
        let pe = &self.pe;
        let (number, queue) = pe.call("create_stream", || {
            let gpu = pe.gpu()?;
            gpu.streams.take(!adopted, || create(gpu))
        })?;
        Ok(Stream { pe: Arc::clone(pe), number, queue, adopted })
    }

    /// Wraps an existing `CUstream`, such as PyTorch's or cudarc's. Dropping the result waits for
    /// the stream's work, since the owner may destroy the `CUstream` next.
    ///
    /// # Safety
    /// `stream` is a stream of [`cuda_context`](Self::cuda_context), and outlives the result.
    #[track_caller]
    pub unsafe fn adopt_cuda_stream(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: `stream` is of this PE's CUDA context and outlives the queue, as the caller
        // promises.
        self.take_stream(true, |gpu| unsafe { gpu.backend.adopt_queue(stream) })
    }
}

impl Stream {
    pub(crate) fn main(pe: &Arc<Pe>) -> Result<Self> {
        let queue = Arc::clone(&pe.gpu()?.streams.main);
        Ok(Self { queue, pe: Arc::clone(pe), number: 0, adopted: false })
    }

    pub(crate) fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    /// Waits for all work that was launched on the stream, and completes its transfers.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.pe.call("synchronize", || {
            self.pe.wait_for(self.queue()).and_then(|()| self.pe.complete_proxied())
        })
    }

    /// Whether all work that was launched on the stream has finished.
    #[track_caller]
    pub fn is_idle(&self) -> Result<bool> {
        self.pe.call("is_idle", || {
            let idle = self.queue.is_idle()?;
            self.pe.job.check().map(|()| idle)
        })
    }

    /// Records an event that completes when the work launched so far has finished.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        Ok(Event {
            event: self.pe.call("record", || self.queue.record_event())?,
            pe: Arc::clone(&self.pe),
        })
    }

    /// The `CUstream`, or `None` on the emulator.
    pub fn cuda_stream(&self) -> Option<*mut c_void> {
        self.queue.raw()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Some(gpu) = self.pe.gpu_if_open().filter(|_| self.number > 0) else { return };
        if self.adopted && self.synchronize().is_err() {
            self.pe.drain();
        }
        gpu.streams.give_up(self.number, &self.queue, self.adopted);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("pe", &self.pe.me).field("number", &self.number).finish()
    }
}

/// A point in a [`Stream`]'s work, for timing.
pub struct Event {
    event: Box<dyn QueueEvent>,
    pe: Arc<Pe>,
}

impl Event {
    /// Waits for both events, and returns the time from `earlier` to this one, or zero if `earlier`
    /// came later.
    #[track_caller]
    pub fn since(&self, earlier: &Event) -> Result<Duration> {
        self.pe.call("since", || {
            ensure!(
                Arc::ptr_eq(&self.pe, &earlier.pe),
                Invalid,
                "the events belong to different PEs"
            );
            self.pe.wait_on_gpu("an event", || self.event.since(&*earlier.event))
        })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").finish_non_exhaustive()
    }
}
