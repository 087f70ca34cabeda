//! CUDA streams and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use symheap_device::abi::Rows;

use super::context::Context;
use super::driver::{self as cu, DriverError, Object, output};
use crate::gpu::{Queue, QueueEvent, WordWrite, own};
use crate::{Result, ensure};

pub struct Stream {
    pub raw: Object,
    context: Arc<Context>,
    adopted: bool,
}

impl Stream {
    pub fn create(context: &Arc<Context>) -> Result<Self> {
        let driver = context.enter()?;
        context.take_connection()?;
        // SAFETY: the call writes one handle to `raw`. The stream is non-blocking, so it does not
        // wait for the legacy default stream.
        let raw = output(|raw| unsafe { driver.cuStreamCreate(raw, cu::STREAM_NON_BLOCKING) });
        Ok(Self {
            raw: raw.inspect_err(|_| context.return_connection())?,
            context: Arc::clone(context),
            adopted: false,
        })
    }

    /// Wraps a stream of the program.
    ///
    /// # Safety
    /// `raw` is a stream that outlives the result.
    pub unsafe fn adopt(context: &Arc<Context>, raw: Object) -> Result<Self> {
        let driver = context.enter()?;
        // SAFETY: `raw` is a live stream, as this function requires, and the call writes one handle
        // to `owner`.
        let owner = output(|owner| unsafe { driver.cuStreamGetCtx(raw, owner) })?;
        ensure!(
            owner == context.raw,
            Invalid,
            "the stream belongs to another CUDA context than this PE's"
        );
        Ok(Self { raw, context: Arc::clone(context), adopted: true })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.adopted {
            // SAFETY: the stream is ours, and is not used again.
            let _ =
                self.context.enter().map(|driver| unsafe { driver.cuStreamDestroy_v2(self.raw) });
            self.context.return_connection();
        }
    }
}

fn if_ready<T>(result: Result<T, DriverError>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code == cu::ERROR_NOT_READY => Ok(None),
        result => Ok(Some(result?)),
    }
}

impl Queue for Stream {
    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        Ok(if_ready(unsafe { self.context.enter()?.cuStreamQuery(self.raw) })?.is_some())
    }

    fn is_capturing(&self) -> Result<bool> {
        let driver = self.context.enter()?;
        // SAFETY: the stream is alive, and the call writes one integer to `status`.
        Ok(output(|status| unsafe { driver.cuStreamIsCapturing(self.raw, status) })? != 0)
    }

    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        if bytes > 0 {
            // SAFETY: both ranges stay mapped until the stream has finished, as this function
            // requires.
            unsafe { self.context.enter()?.cuMemcpyAsync(dst, src, bytes, self.raw) }?;
        }
        Ok(())
    }

    unsafe fn copy_rows(&self, rows: Rows) -> Result<()> {
        let Rows { dst, dst_step, src, src_step, bytes, count } = rows;
        let side = |at, step: isize| {
            let pitch =
                usize::try_from(step).ok().filter(|pitch| (bytes..1 << 31).contains(pitch))?;
            Some(cu::Side { memory: cu::MEMORY_UNIFIED, at, pitch, ..Default::default() })
        };
        let driver = self.context.enter()?;
        // SAFETY: every row stays mapped until the stream has finished, as this function requires.
        unsafe {
            // The driver refuses some pitches, and does so before it copies anything.
            if let (Some(dst), Some(src)) = (side(dst, dst_step), side(src, src_step))
                && driver
                    .cuMemcpy2DAsync_v2(&cu::Copy2d { src, dst, bytes, rows: count }, self.raw)
                    .is_ok()
            {
                return Ok(());
            }
            rows.each().try_for_each(|(dst, src)| self.copy(dst, src, bytes))
        }
    }

    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // SAFETY: the range stays mapped until the stream has finished, as this function requires.
        Ok(unsafe { self.context.enter()?.cuMemsetD8Async(dst, 0, bytes, self.raw) }?)
    }

    fn id(&self) -> Result<u64> {
        let driver = self.context.enter()?;
        // SAFETY: the stream is alive, and the call writes one integer to `id`.
        Ok(output(|id| unsafe { driver.cuStreamGetId(self.raw, id) })?)
    }

    unsafe fn wait_for_word(&self, at: usize, value: u32) -> Result<()> {
        let driver = self.context.enter()?;
        // SAFETY: the stream is alive, and the word stays mapped, as this function requires.
        Ok(unsafe { driver.cuStreamWaitValue32_v2(self.raw, at, value, cu::WAIT_VALUE_EQUAL) }?)
    }

    unsafe fn write_words(&self, words: &[WordWrite]) -> Result<()> {
        let operation = |&WordWrite { at, bytes, value }| cu::WriteValue {
            operation: if bytes == 4 { cu::WRITE_VALUE_32 } else { cu::WRITE_VALUE_64 },
            at,
            value,
            ..Default::default()
        };
        words.chunks(cu::MAX_BATCH).try_for_each(|words| {
            let (driver, batch) =
                (self.context.enter()?, Vec::from_iter(words.iter().map(operation)));
            // SAFETY: the stream is alive, the batch has this length, and the words stay mapped, as
            // this function requires.
            Ok(unsafe {
                driver.cuStreamBatchMemOp_v2(self.raw, batch.len() as _, batch.as_ptr(), 0)
            }?)
        })
    }

    fn finish(&self) -> Result<()> {
        let (driver, mut mode) = (self.context.enter()?, cu::CAPTURE_RELAXED);
        // SAFETY: the stream is alive, and each exchange reads and writes one integer.
        unsafe {
            let finished = driver.cuStreamSynchronize(self.raw);
            if finished.is_err_and(|error| error.code == cu::ERROR_CAPTURE_UNSUPPORTED) {
                // The job continues after this error, so wait anyway: the queued copies must not
                // outlive the caller's buffers.
                driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
                let _ = driver.cuStreamSynchronize(self.raw);
                driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
            }
            Ok(finished?)
        }
    }

    fn record_event(&self) -> Result<Box<dyn QueueEvent>> {
        let driver = self.context.enter()?;
        // SAFETY: the first call writes one handle, and the second records that new event in a live
        // stream.
        unsafe {
            let event =
                Event(output(|raw| driver.cuEventCreate(raw, 0))?, Arc::clone(&self.context));
            driver.cuEventRecord(event.0, self.raw)?;
            Ok(Box::new(event))
        }
    }

    fn raw(&self) -> Option<*mut c_void> {
        Some(self.raw.0 as _)
    }
}

struct Event(Object, Arc<Context>);

impl QueueEvent for Event {
    fn since(&self, earlier: &dyn QueueEvent) -> Result<Option<Duration>> {
        let (driver, earlier) = (self.1.enter()?, own::<Self>(earlier));
        // SAFETY: both events are alive and recorded.
        let milliseconds =
            if_ready(output(|time| unsafe { driver.cuEventElapsedTime(time, earlier.0, self.0) }))?;
        Ok(milliseconds.map(|time| Duration::from_secs_f64(f64::from(time.max(0.0)) / 1e3)))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        let _ = self.1.enter().map(|driver| unsafe { driver.cuEventDestroy_v2(self.0) });
    }
}
