//! One-sided calls in a stream's order.

use std::ffi::{c_int, c_void};

use crate::context::DEFAULT;
use crate::globals;
use crate::runtime::Runtime;
use crate::site::{Site, comparison, signal};
use crate::transfer::{Way, strided};
use symheap_core::Result;
use symheap_core::gpu::Queue;
use symheap_core::job::trace::Flow;
use symheap_core::ops::CopyPath;
use symheap_core::transport::RemoteAddr;
use symheap_device::abi::{Rows, Wait};

impl Runtime {
    /// Has `enqueue` use the program's stream.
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
            // C has no way to wait for an emulated stream.
            let queue = gpu.main_queue();
            return enqueue(&CopyPath::Stream(gpu, queue), queue)
                .and_then(|()| self.pe.wait_for(queue));
        }
        // SAFETY: the caller's contract.
        let queue = unsafe { gpu.backend.adopt_queue(stream) }?;
        self.pe.job.check().and_then(|()| enqueue(&CopyPath::Stream(gpu, &*queue), &*queue))
    }

    /// Queues a put or a get, and then what `then` adds.
    unsafe fn transfer_on_stream(
        &self,
        is_put: bool,
        mut rows: Rows,
        pe: c_int,
        stream: *mut c_void,
        then: impl FnOnce(&CopyPath) -> Result<()>,
    ) -> Result<()> {
        self.pe.gpu()?;
        let given = if is_put { rows.src } else { rows.dst };
        let symmetric = self.find(given, rows.bytes);
        let by_kernel = symmetric.is_some() || self.pe.is_on_gpu(given);
        let by_kernel = by_kernel && !globals::is_constant(rows.src, 0);
        self.resolve(DEFAULT, if is_put { Way::Put } else { Way::Get }, &mut rows, pe)?;
        let by_kernel = by_kernel || RemoteAddr::of(rows.dst | rows.src).is_some();
        *(if is_put { &mut rows.src } else { &mut rows.dst }) = symmetric.unwrap_or(given);
        // SAFETY: the program's buffers and stream.
        unsafe {
            self.on_stream(stream, |path, queue| {
                match rows.merged() {
                    rows if by_kernel => path.copy_rows(rows),
                    rows if rows.count == 1 => queue.copy(rows.dst, rows.src, rows.bytes),
                    rows => queue.copy_rows(rows),
                }?;
                then(path)
            })
        }
    }
}

/// A put or a get, and then a signal if `word` points at the address of one.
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
        let word =
            word.map(|&word| runtime.word(DEFAULT, word, size_of::<u64>(), pe)).transpose()?;
        let then = word.map(|word| signal(op, value).map(|signal| (word, signal))).transpose()?;
        let rows = Rows::contiguous(dst, src, site.bytes(count));
        // SAFETY: the program's buffers and stream, and a symmetric word.
        unsafe {
            runtime.transfer_on_stream(is_put, rows, pe, stream, |path| {
                then.map_or(Ok(()), |(word, signal)| runtime.pe.signal(path, word, signal))
            })
        }
    })
}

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
    let rows = strided(site, [dst, src], [dst_stride, src_stride], 1, count);
    // SAFETY: the program's buffers and stream.
    site.run(|runtime| unsafe { runtime.transfer_on_stream(is_put, rows, pe, stream, |_| Ok(())) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_p_on_stream(
    site: &Site,
    at: usize,
    value: u64,
    pe: c_int,
    stream: *mut c_void,
) {
    site.run(|runtime| {
        let word = runtime.word(DEFAULT, at, site.size as usize, pe)?;
        let there = runtime.pe.on(word.pe, word.at);
        runtime.pe.count(Flow::Sent, word.pe, site.size as usize);
        // SAFETY: an aligned element of a peer, and the program's stream.
        unsafe { runtime.on_stream(stream, |path, _| path.set(there, site.size as usize, value)) }
    })
}

/// The result is the host's, so this waits for the stream.
#[unsafe(no_mangle)]
unsafe extern "C" fn symheap_g_on_stream(
    site: &Site,
    at: usize,
    pe: c_int,
    stream: *mut c_void,
) -> u64 {
    let mut value = 0u64;
    let rows = Rows::contiguous(&raw mut value as usize, at, site.size as usize);
    // SAFETY: the program's stream, and our own variable, which is not used before the copy is done.
    site.run(|runtime| unsafe {
        runtime.on_stream(stream, |_, queue| runtime.pe.wait_for(queue))?;
        runtime.start(DEFAULT, Way::Get, rows, pe, true)?.finish()
    });
    value
}

/// A wait for `count` words. Unless they are 0, `status` and `values` are arrays that kernels reach.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_watch_on_stream(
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
        let at = if count == 0 { 0 } else { runtime.own_words(site, at, count)? };
        let reach = |array: usize| match runtime.find(array, 0) {
            Some(symmetric) => Ok(symmetric),
            None if array == 0 || runtime.pe.gpu()?.backend.knows(array) => Ok(array),
            None => Err(crate::invalid(format!("a stream cannot read the array at {array:#x}"))),
        };
        let (cmp, values, status) = (comparison(cmp)?, reach(values)?, reach(status)?);
        let wait = Wait { kind: site.kind(), cmp, at, len: count, value, values, status };
        // SAFETY: aligned words of this PE, and the program's arrays and stream.
        unsafe { runtime.on_stream(stream, |path, _| path.wait(wait)) }
    })
}

/// What a stream has done is complete before it goes on, so this only checks the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_quiet_on_stream(site: &Site, stream: *mut c_void) {
    // SAFETY: the program's stream.
    site.run(|runtime| unsafe { runtime.on_stream(stream, |_, _| Ok(())) });
}
