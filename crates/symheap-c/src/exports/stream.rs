//! One-sided calls and matched messages on a stream.

use std::ffi::{c_int, c_void};

use symheap_abi::{CTX_DEFAULT, MessageData, Team};
use symheap_core::Result;
use symheap_core::gpu::Queue;
use symheap_core::job::trace::Flow;
use symheap_core::ops::Direction::Get;
use symheap_core::ops::{Completion, CopyPath, Strides, Transfer};
use symheap_device::abi::{Rows, Wait};

use super::rma::direction;
use crate::invalid;
use crate::site::{Site, comparison};
use crate::state::runtime::Runtime;

impl Runtime {
    /// Runs `enqueue` with the program's stream, as a copy path and as a queue.
    ///
    /// # Safety
    /// `stream` is a CUDA stream.
    pub unsafe fn on_stream(
        &self,
        stream: *mut c_void,
        enqueue: impl FnOnce(&CopyPath, &dyn Queue) -> Result<()>,
    ) -> Result<()> {
        let gpu = self.pe.gpu()?;
        if gpu.backend.info().is_emulated() {
            // C has no way to wait for an emulated stream, so the call waits for it.
            let queue = gpu.main_queue();
            return enqueue(&CopyPath::Stream(gpu, queue), queue)
                .and_then(|()| self.pe.wait_for(queue));
        }
        // SAFETY: `stream` is a CUDA stream, as this function requires.
        let queue = unsafe { gpu.backend.adopt_queue(stream) }?;
        self.pe.job.check().and_then(|()| enqueue(&CopyPath::Stream(gpu, &*queue), &*queue))
    }

    /// Queues a put or a get on the program's stream.
    ///
    /// # Safety
    /// `stream` is a CUDA stream, and the local side is valid until the stream has passed the
    /// transfer.
    unsafe fn rma_on_stream(
        &self,
        site: &Site,
        transfer: Transfer,
        stream: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the stream and the local side are valid, as this function requires.
        unsafe {
            self.on_stream(stream, |path, _| {
                let completion =
                    if site.blocks { Completion::OnStream } else { Completion::StartedOnStream };
                self.pe.rma(self, transfer, completion(path))
            })
        }
    }
}

/// Queues a put or a get, and then a signal if `word` gives its address.
///
/// # Safety
/// `stream` is a CUDA stream, and the local side is valid until the stream has passed the transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_transfer_on_stream(
    site: &Site,
    is_put: bool,
    dst: usize,
    src: usize,
    count: usize,
    word: Option<&usize>,
    value: u64,
    op: c_int,
    pe: c_int,
    stream: *mut c_void,
) {
    site.run(|runtime| {
        let signal =
            word.map(|&word| runtime.signal(CTX_DEFAULT, word, value, op, pe)).transpose()?;
        let rows = Rows::contiguous(dst, src, site.bytes(count));
        let transfer = runtime.transfer(CTX_DEFAULT, direction(is_put), rows, pe)?;
        // SAFETY: the stream and the local side are valid, as this function requires.
        unsafe { runtime.rma_on_stream(site, Transfer { signal, ..transfer }, stream) }
    })
}

/// Queues a strided put or get.
///
/// # Safety
/// `stream` is a CUDA stream, and the local side is valid until the stream has passed the transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_strided_on_stream(
    site: &Site,
    is_put: bool,
    dst: usize,
    src: usize,
    dst_stride: isize,
    src_stride: isize,
    count: usize,
    pe: c_int,
    stream: *mut c_void,
) {
    site.run(|runtime| {
        let strides = Strides { strides: [dst_stride, src_stride], block: 1, count };
        let rows = strides.rows([dst, src], site.size as usize)?;
        let transfer = runtime.transfer(CTX_DEFAULT, direction(is_put), rows, pe)?;
        // SAFETY: the stream and the local side are valid, as this function requires.
        unsafe { runtime.rma_on_stream(site, transfer, stream) }
    })
}

/// Queues a store of the low bytes of `value`.
///
/// # Safety
/// `stream` is a CUDA stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_p_on_stream(
    site: &Site,
    at: usize,
    value: u64,
    pe: c_int,
    stream: *mut c_void,
) {
    site.run(|runtime| {
        let word = runtime.word(CTX_DEFAULT, at, site.size as usize, pe)?;
        let there = runtime.pe.on(word.pe, word.at);
        runtime.pe.count(Flow::Sent, word.pe, site.size as usize);
        // SAFETY: the word is aligned and mapped on its PE, and `stream` is a CUDA stream.
        unsafe { runtime.on_stream(stream, |path, _| path.set(there, site.size as usize, value)) }
    })
}

/// Waits for the stream and then gets one element, since the result goes to the host.
///
/// # Safety
/// `stream` is a CUDA stream.
#[unsafe(no_mangle)]
unsafe extern "C" fn symheap_g_on_stream(
    site: &Site,
    at: usize,
    pe: c_int,
    stream: *mut c_void,
) -> u64 {
    let mut value = 0u64;
    let rows = Rows::contiguous(&raw mut value as usize, at, site.size as usize);
    // SAFETY: `stream` is a CUDA stream, and the get blocks until it has written `value`.
    site.run(|runtime| unsafe {
        runtime.on_stream(stream, |_, queue| runtime.pe.wait_for(queue))?;
        let transfer =
            Transfer { local_on_gpu: Some(false), ..runtime.transfer(CTX_DEFAULT, Get, rows, pe)? };
        runtime.pe.rma(runtime, transfer, Completion::Blocking)
    });
    value
}

/// Queues a wait for `count` words.
///
/// # Safety
/// `stream` is a CUDA stream. `status` and `values` are 0, or arrays of `count` elements that stay
/// valid until the stream has passed the wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_wait_on_stream(
    site: &Site,
    at: usize,
    count: usize,
    status: usize,
    cmp: c_int,
    value: u64,
    values: usize,
    stream: *mut c_void,
) {
    site.run(|runtime| {
        let at = runtime.own_words(site, at, count)?;
        let reach = |array: usize| match runtime.find(array, 0) {
            Some(symmetric) => Ok(symmetric),
            None if array == 0 || runtime.pe.gpu()?.backend.knows(array) => Ok(array),
            None => Err(invalid(format!("a stream cannot read the array at {array:#x}"))),
        };
        let (cmp, values, status) = (comparison(cmp)?, reach(values)?, reach(status)?);
        let wait = Wait { kind: site.dtype(), cmp, at, len: count, value, values, status };
        // SAFETY: `own_words` has checked the words, and `reach` that kernels can read the arrays.
        // Those and the stream are valid, as this function requires.
        unsafe { runtime.on_stream(stream, |path, _| path.wait(wait)) }
    })
}

/// Completes the transfers that the stream has started.
///
/// # Safety
/// `stream` is a CUDA stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_quiet_on_stream(site: &Site, stream: *mut c_void) {
    // SAFETY: `stream` is a CUDA stream, as this function requires.
    site.run(|runtime| unsafe {
        runtime.on_stream(stream, |_, queue| runtime.pe.quiet_on_stream(queue))
    });
}

/// Queues a send, a receive, or both.
///
/// # Safety
/// `stream` is a CUDA stream, and the buffers are valid until the stream has passed the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_send_recv(
    site: &Site,
    team: Team,
    send: Option<&MessageData>,
    recv: Option<&MessageData>,
    stream: *mut c_void,
) -> c_int {
    site.run(|runtime| {
        let team = runtime.team(team)?;
        let resolve = |&MessageData { at, count, peer }| {
            runtime.pe.message(team, runtime, at, (site.size as usize, count), peer as usize)
        };
        let (send, recv) = (send.map(resolve).transpose()?, recv.map(resolve).transpose()?);
        // SAFETY: the stream and the buffers are valid, as this function requires.
        unsafe {
            runtime.on_stream(stream, |_, queue| runtime.pe.send_recv(team, queue, send, recv))
        }
    });
    0
}
