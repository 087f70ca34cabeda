//! Streams and events. Each call checks its operands, and hands the work to an emulated queue.

use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex};

use symheap_core::gpu::cuda::driver as cu;
use symheap_core::gpu::{Queue, QueueEvent, WordWrite};
use symheap_core::lock;
use symheap_device::abi::Rows;

use crate::access::check_stream;
use crate::context::{self, Context};
use crate::handles::Table;
use crate::machine::Gpu;
use crate::rules::{Answer, NOT_READY, give};

pub struct Stream {
    context: Arc<Context>,
    pub queue: Arc<dyn Queue>,
}

struct Event {
    context: Arc<Context>,
    recorded: Mutex<Option<Arc<dyn QueueEvent>>>,
}

static STREAMS: Table<Stream> = Table::new("stream");
static EVENTS: Table<Event> = Table::new("event");

/// The stream of this `handle`, whose context must be current.
pub fn own(handle: usize) -> Answer<Arc<Stream>> {
    let stream = STREAMS.get(handle)?;
    stream.context.is_current_for("stream").map(|()| stream)
}

/// Waits for this process's streams on the `chosen` GPUs.
pub fn finish_all(chosen: impl Fn(Gpu) -> bool) -> Answer {
    let mut streams = STREAMS.all().into_iter().filter(|stream| chosen(stream.context.gpu));
    Ok(streams.try_for_each(|stream| stream.queue.finish())?)
}

impl Stream {
    fn copy(&self, rows: Rows) -> Answer {
        for at in rows.each().flat_map(<[usize; 2]>::from) {
            check_stream(self.context.gpu, at..at + rows.bytes, true)?;
        }
        // SAFETY: CUDA requires the caller to keep both sides mapped until the copy has run.
        Ok(unsafe { self.queue.copy_rows(rows) }?)
    }

    fn check_word(&self, at: usize, bytes: usize) -> Answer {
        rule!(at.is_multiple_of(bytes), INVALID_VALUE, "the word at {at:#x} is not aligned");
        check_stream(self.context.gpu, at..at + bytes, false)
    }

    fn write(
        &self,
        &cu::WriteValue { operation, at, value, flags, .. }: &cu::WriteValue,
    ) -> Answer {
        let is_write = [cu::WRITE_VALUE_32, cu::WRITE_VALUE_64].contains(&operation);
        rule!(is_write, NOT_SUPPORTED, "only writes of values are modelled");
        let bytes = if operation == cu::WRITE_VALUE_32 { 4 } else { 8 };
        self.check_word(at, bytes)?;
        rule!(flags == 0, INVALID_VALUE, "this version of the call supports no flag");
        let word = WordWrite { at, bytes, value };
        // SAFETY: the word is aligned and mapped, and CUDA requires it to stay so.
        Ok(unsafe { self.queue.write_words(&[word]) }?)
    }
}

fn recorded(event: usize) -> Answer<Arc<dyn QueueEvent>> {
    let event = EVENTS.get(event)?;
    event.context.is_current_for("event")?;
    let recorded = lock(&event.recorded).clone();
    recorded.ok_or_else(|| broken!(INVALID_HANDLE, "the event has not been recorded"))
}

calls! {
    fn cuStreamCreate(stream: &mut usize, _flags: c_uint) {
        let context = context::current()?;
        let queue = context.emulator.backend.create_queue()?;
        give(stream, STREAMS.add(Stream { context, queue }))
    }

    fn cuStreamDestroy_v2(stream: usize) {
        own(stream).and_then(|_| STREAMS.remove(stream))
    }

    fn cuStreamGetId(stream: usize, id: &mut u64) {
        STREAMS.get(stream).and_then(|_| give(id, stream as u64))
    }

    fn cuStreamGetCtx(stream: usize, context: &mut usize) {
        give(context, STREAMS.get(stream)?.context.handle())
    }

    // The stand-in has no call that begins a capture.
    fn cuStreamIsCapturing(stream: usize, status: &mut c_int) {
        own(stream).and_then(|_| give(status, 0))
    }

    fn cuStreamQuery(stream: usize) {
        let stream = own(stream)?;
        stream.queue.is_idle()?.then_some(()).ok_or(NOT_READY)?;
        stream.context.check()
    }

    fn cuStreamSynchronize(stream: usize) {
        let stream = own(stream)?;
        stream.queue.finish()?;
        stream.context.check()
    }

    fn cuMemcpyAsync(dst: usize, src: usize, bytes: usize, stream: usize) {
        own(stream)?.copy(Rows { dst, dst_step: 0, src, src_step: 0, bytes, count: 1 })
    }

    fn cuMemcpy2DAsync_v2(copy: &cu::Copy2d, stream: usize) {
        let side = |side: &cu::Side| {
            let cu::Side { origin: [x, y], memory, at, pitch, .. } = *side;
            rule!(memory == cu::MEMORY_UNIFIED, NOT_SUPPORTED, "type {memory} is not modelled");
            rule!(x + copy.bytes <= pitch, INVALID_VALUE, "a row exceeds its pitch");
            Ok((at + y * pitch + x, pitch as isize))
        };
        let ((dst, dst_step), (src, src_step)) = (side(&copy.dst)?, side(&copy.src)?);
        let (bytes, count) = (copy.bytes, copy.rows);
        own(stream)?.copy(Rows { dst, dst_step, src, src_step, bytes, count })
    }

    fn cuMemsetD8Async(dst: usize, value: u8, bytes: usize, stream: usize) {
        let stream = own(stream)?;
        rule!(value == 0, NOT_SUPPORTED, "only zeroing is modelled");
        check_stream(stream.context.gpu, dst..dst + bytes, false)?;
        // SAFETY: the range is mapped, and CUDA requires it to stay so.
        Ok(unsafe { stream.queue.zero(dst, bytes) }?)
    }

    fn cuStreamWaitValue32_v2(stream: usize, at: usize, value: u32, flags: c_uint) {
        let stream = own(stream)?;
        rule!(flags == cu::WAIT_VALUE_EQUAL, NOT_SUPPORTED, "only waits for equality are modelled");
        stream.check_word(at, 4)?;
        // SAFETY: the word is aligned and mapped, and CUDA requires it to stay so.
        Ok(unsafe { stream.queue.wait_for_word(at, value) }?)
    }

    fn cuStreamBatchMemOp_v2(stream: usize, count: c_uint, batch: *const cu::WriteValue, _flags: c_uint) {
        rule!(count < 256, INVALID_VALUE, "a batch has {count} operations");
        // SAFETY: CUDA requires the array to have that many operations.
        let (stream, batch) = (own(stream)?, unsafe { std::slice::from_raw_parts(batch, count as _) });
        batch.iter().try_for_each(|operation| stream.write(operation))
    }

    fn cuEventCreate(event: &mut usize, _flags: c_uint) {
        give(event, EVENTS.add(Event { context: context::current()?, recorded: None.into() }))
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let (event, stream) = (EVENTS.get(event)?, own(stream)?);
        event.context.is_current_for("event")?;
        give(&mut *lock(&event.recorded), Some(stream.queue.record_event()?.into()))
    }

    fn cuEventElapsedTime(milliseconds: &mut f32, start: usize, end: usize) {
        let time = recorded(end)?.since(&*recorded(start)?)?.ok_or(NOT_READY)?;
        give(milliseconds, time.as_secs_f32() * 1e3)
    }
}
