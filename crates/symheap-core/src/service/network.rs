//! Executing the puts, gets and atomics that PEs on other nodes send to this process.
//!
//! The owner of a word executes remote atomics on it, with the same instructions as its own atomics.
//! A NIC's atomics are not used, because they would not be atomic against the owner's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use symheap_device::abi::perform;
use symheap_device::for_dtype;

use super::delivery::Delivery;
use crate::base::host_copy;
use crate::job::{Job, Window};
use crate::ops::{CopyPath, Word};
use crate::pe::{DeviceState, Pe, bounce};
use crate::transport::{
    Action, Export, Handler, MAX_BATCH, MAX_MESSAGE, REGION, Request, Respond, Response,
};
use crate::{Error, ErrorKind, Result};

/// The handler of the host heaps of all PEs in this process.
pub(crate) struct HostHeaps {
    pub job: Arc<Job>,
    pub window: Arc<Window>,
}

#[cold]
fn outside_heap(request: &Request, at: usize, space: &str) -> Error {
    let (from, pe, [bytes, _]) = (request.from, request.address.pe(), request.action.extent());
    let message = format!(
        "PE {from} reaches for {bytes} bytes at {at:#x} of PE {pe}, which are in no block of its {space} heap"
    );
    Error::new(ErrorKind::Invalid, message)
}

// SAFETY: responses name only accessible pages of the window, which `self` keeps mapped. The regions
// are forgotten before a handler is replaced, and before a heap gives pages back.
unsafe impl Handler for HostHeaps {
    fn serve(&self, request: &Request, open: &mut Range<usize>, respond: Respond) -> Result<()> {
        let &Request { address, action, .. } = request;
        let (offset, [bytes, align]) = (address.offset(), action.extent());
        if offset < self.job.directory().start
            || offset + bytes > 1 << self.job.segment_shift()
            || offset % align != 0
        {
            return Err(Request::damaged());
        }
        let at = self.job.segment_in(&self.window, address.pe()) + offset;
        if !open.contains(&at) || open.end < at + bytes {
            *open = self.window.open_around(at).unwrap_or_default();
        }
        if at + bytes > open.end {
            return Err(outside_heap(request, at, "host"));
        }
        // A thread that sees this request's effect also sees those of the requests before it.
        fence(Ordering::Release);
        match action {
            // SAFETY: the `bytes` at `at` are accessible, as checked above, and `data` is that long.
            Action::Put(data) => unsafe { host_copy(at, data.as_ptr() as usize, bytes) },
            Action::Get(_) => respond(Response::Data(at, bytes)),
            // SAFETY: the word at `at` is accessible and aligned, as checked above.
            Action::Amo(kind, op, [value, expected]) => respond(Response::Old(unsafe {
                for_dtype!(kind, |T| perform::<T>(op, true, at, value, expected))
            })),
            Action::Key => {
                let region = at - offset % REGION;
                let (at, end) = (open.start.max(region), open.end.min(region + REGION));
                let start = address.region().plus(at - region);
                respond(Response::Export(Export { start, at, bytes: end - at, gpu: None }));
            }
        }
        Ok(())
    }
}

/// The address of a request's target in the device heap. `block` keeps the latest block.
fn locate(gpu: &DeviceState, request: &Request, block: &mut Range<usize>) -> Result<usize> {
    let (at, [bytes, align]) =
        (gpu.heap.segment + request.address.offset(), request.action.extent());
    if !block.contains(&at) {
        *block = gpu.heap.block_at(at).map(|block| block.addresses.clone()).unwrap_or_default();
    }
    match at + bytes <= block.end && at % align == 0 {
        true => Ok(at),
        false => Err(outside_heap(request, at, "device")),
    }
}

// A PE is the handler of its own device heap.
// SAFETY: a get's data is in a bounce buffer that is held until `respond` has returned.
unsafe impl Handler for Pe {
    fn serve(&self, request: &Request, _: &mut Range<usize>, respond: Respond) -> Result<()> {
        let gpu = self.gpu_if_open().ok_or_else(|| request.no_device_heap())?;
        let at = locate(gpu, request, &mut (0..0))?;
        match request.action {
            Action::Get(bytes) => {
                let (path, bounce) = (CopyPath::new(self, true)?, self.take_bounce_buffer()?);
                // SAFETY: the range at `at` is allocated, the bounce buffer is larger than any record,
                // and the copy is waited for.
                unsafe { path.copy(bounce.at, at, bytes) }.and(path.finish())?;
                respond(Response::Data(bounce.at, bytes));
            }
            Action::Amo(kind, op, operands) => {
                // SAFETY: the word at `at` is allocated and aligned, as `locate` has checked.
                let old =
                    unsafe { self.atomic_on_gpu(kind, op, Word { at, pe: self.me }, operands) }?;
                respond(Response::Old(old));
            }
            // A put is an update, and the keys of GPU memory come with its allocation.
            Action::Put(_) | Action::Key => return Err(Request::damaged()),
        }
        Ok(())
    }

    fn update(&self, requests: &[Request]) -> Result<()> {
        const _: () = assert!(MAX_BATCH + MAX_MESSAGE <= bounce::BYTES);
        let gpu = self.gpu_if_open().ok_or_else(|| requests[0].no_device_heap())?;
        let (path, buffer) = (CopyPath::new(self, true)?, self.take_bounce_buffer()?);
        let mut delivery = Delivery::new(self, path.queue().expect("it is the GPU's"), buffer.at);
        let mut block = 0..0;
        let added = requests.iter().try_for_each(|request| {
            let at = locate(gpu, request, &mut block)?;
            // SAFETY: `locate` has checked the target. Each put's record has a header of 16 bytes, so
            // a batch fits the bounce buffer.
            unsafe { delivery.add(at, request.action, request.is_fenced) }
        });
        added.and(delivery.finish())
    }

    fn flush(&self) -> Result<()> {
        self.gpu_if_open().map_or(Ok(()), |gpu| gpu.backend.flush_remote_writes())
    }
}
