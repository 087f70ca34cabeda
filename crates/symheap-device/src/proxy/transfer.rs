//! Puts and gets through the proxy.

use super::awaits;
use super::ring::Place;
use crate::abi::{AmoOp, Awaits, Handle, ProxyOp, REQUEST_DATA, RequestHeader};
use crate::arch::{self, Load, Relaxed, Store, unit};
use crate::{Group, Route, Source};

/// What kind of transfer it is.
#[derive(Clone, Copy)]
pub struct Form {
    pub is_put: bool,
    /// Whether the local side must be free when the call returns.
    pub blocks: bool,
    /// The operation, the resolved address and the operand of the signal that follows a put.
    pub signal: Option<(AmoOp, usize, u64)>,
}

impl Form {
    #[inline(always)]
    pub fn new(is_put: bool, blocks: bool) -> Self {
        Self { is_put, blocks, signal: None }
    }
}

/// Has the proxy write one element.
///
/// # Safety
/// `remote` is the remote address of a `T`, and `T` has no padding.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn write<T>(handle: Handle, remote: usize, value: T) {
    // SAFETY: `remote` and `value` are both a `T`. The request's data is used only if the `T` fits.
    unsafe {
        if size_of::<T>() > REQUEST_DATA {
            return whole::<T>(handle, true, remote, &raw const value as usize);
        }
        Place::with(
            handle,
            #[inline(always)]
            |place| {
                let awaits = awaits(handle, remote, Awaits::Nothing);
                let header = RequestHeader::new(ProxyOp::Put, awaits, [0; 2]);
                arch::write::<Relaxed, T, T>(place.data(), value);
                place.post(header, [remote, place.data(), size_of::<T>()]);
                if header.blocks() {
                    place.release(|| ());
                }
            },
        )
    }
}

/// Has the proxy read one element.
///
/// # Safety
/// `remote` is the remote address of a `T`, and any bit pattern is a valid `T`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn read<T>(handle: Handle, remote: usize) -> T {
    // SAFETY: the get fills the whole `T`, for which any bits are valid. The request's data is used
    // only if the `T` fits, and before the place is released.
    unsafe {
        if size_of::<T>() > REQUEST_DATA {
            let mut value = core::mem::MaybeUninit::<T>::uninit();
            whole::<T>(handle, false, remote, value.as_mut_ptr() as usize);
            return value.assume_init();
        }
        Place::with(
            handle,
            #[inline(always)]
            |place| {
                let header = RequestHeader::new(ProxyOp::Get, Awaits::Target, [0; 2]);
                place.post(header, [remote, place.data(), size_of::<T>()]);
                place.release(|| arch::read::<Relaxed, T, T>(place.data()))
            },
        )
    }
}

/// Transfers one `T` that the calling thread has at `local`.
///
/// # Safety
/// `remote` and `local` each have a `T`.
#[inline(always)]
unsafe fn whole<T>(handle: Handle, is_put: bool, remote: usize, local: usize) {
    let (form, local) = (Form::new(is_put, true), (local, false));
    // SAFETY: both sides have that many bytes.
    unsafe { chunks::<T, arch::Generic>(handle, [0, 1], form, remote, local, size_of::<T>()) }
}

/// Does the share of a transfer that falls to thread `rank` of `size`. If the host is to access the
/// local buffer, the first thread requests all of it. Otherwise the threads pass it in chunks
/// through their requests.
///
/// # Safety
/// `remote` and `local` each have `bytes` of `T`s. A signal's address is 0 unless one request suffices.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn chunks<T, A: Load + Store>(
    handle: Handle,
    [rank, size]: [usize; 2],
    Form { is_put, blocks, signal }: Form,
    remote: usize,
    (local, by_host): (usize, bool),
    bytes: usize,
) {
    let skip = rank * REQUEST_DATA;
    if skip >= bytes || by_host && rank > 0 {
        return;
    }
    // Few values stay live from one chunk to the next, or this loop would set the kernel's register
    // count.
    let (mut remote, mut local) = (remote + skip, local + skip);
    let (mut left, step) = (bytes - skip, size * REQUEST_DATA);
    loop {
        Place::with(
            handle,
            // SAFETY: each chunk lies within both buffers, and fits the request.
            #[inline(always)]
            |place| unsafe {
                let carried = if by_host { 0 } else { left.min(REQUEST_DATA) as u32 };
                let needs = match is_put {
                    true if blocks && by_host => Awaits::Source,
                    false if blocks || !by_host => Awaits::Target,
                    _ => Awaits::Nothing,
                };
                let awaits = awaits(handle, remote, needs);
                if is_put {
                    copy_data::<T, A, Relaxed>(place.data(), local, carried);
                }
                let [at, len] =
                    if by_host { [local, left] } else { [place.data(), carried as usize] };
                let header = |op, code| RequestHeader::new(op, awaits, [code, 0]);
                match signal {
                    Some((op, word, value)) => place.post(
                        header(ProxyOp::PutSignal, op as u32),
                        [remote, at, len, word, value as usize],
                    ),
                    None if is_put => place.post(header(ProxyOp::Put, 0), [remote, at, len]),
                    None => place.post(header(ProxyOp::Get, 0), [remote, at, len]),
                }
                if awaits != Awaits::Nothing {
                    place.release(
                        #[inline(always)]
                        || {
                            if !is_put {
                                copy_data::<T, Relaxed, A>(local, place.data(), carried)
                            }
                        },
                    );
                }
            },
        );
        if by_host || left <= step {
            return;
        }
        (remote, local, left) = (remote + step, local + step, left - step);
    }
}

/// Copies between a request's data and the local buffer.
///
/// # Safety
/// `dst` and `src` each have `bytes` of aligned `T`s.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn copy_data<T, L: Load, S: Store>(dst: usize, src: usize, bytes: u32) {
    let (mut done, is_aligned) = (0, (dst as u32 | src as u32).is_multiple_of(8));
    // SAFETY: `done` is the offset of an aligned unit in both buffers.
    unsafe {
        // Each access to the request crosses the bus.
        while unit::<T>() < 8 && is_aligned && done + 8 <= bytes {
            S::store::<u64>(dst + done as usize, L::load::<u64>(src + done as usize));
            done = arch::opaque(done + 8);
        }
        while done < bytes {
            S::store::<T>(dst + done as usize, L::load::<T>(src + done as usize));
            done = arch::opaque(done + unit::<T>() as u32);
        }
    }
}

impl<R: Route> Group<R> {
    /// A put or a get of `len` elements through the proxy. Returns whether the signal has gone with it.
    ///
    /// # Safety
    /// The remote address `remote` and the address `local` each have `len` elements. A signal's address
    /// is that of an aligned word on the same PE.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub(crate) unsafe fn transfer_remote<T, S: Source<T>>(
        self,
        form: Form,
        remote: usize,
        local: usize,
        len: usize,
    ) -> bool {
        let (handle, bytes) = (self.pe.handle, len * size_of::<T>());
        // Passing a small transfer in the request saves the host a copy, but a get must then wait.
        let is_worth_a_copy = bytes > REQUEST_DATA || !form.is_put && !form.blocks;
        let by_host = !S::PRIVATE && is_worth_a_copy && arch::host_reaches(handle, local);
        let is_one_request = bytes != 0 && (by_host || bytes <= REQUEST_DATA);
        let signal =
            form.signal.map(|(op, at, value)| (op, at * usize::from(is_one_request), value));
        let (threads, form) =
            ([arch::opaque(self.rank) as usize, self.size()], Form { signal, ..form });
        self.join();
        // SAFETY: both buffers have `len` elements, which is `bytes`.
        unsafe { chunks::<T, S::Access>(handle, threads, form, remote, (local, by_host), bytes) };
        self.join();
        is_one_request
    }
}
