//! Collective requests. They can take any time, so their [`Progress`] is kept outside the ring.

use super::Place;
use crate::abi::{self, Awaited, Handle, Progress, RequestHeader};
use crate::arch::{self, Load, Ordered, Relaxed, Store};
use crate::poll;

/// Makes a collective request, and waits for it if it blocks.
///
/// # Safety
/// As for [`post_for_team`].
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn submit_for_team<const N: usize>(
    handle: Handle,
    header: RequestHeader,
    words: [usize; N],
) {
    // SAFETY: the requirements are this function's.
    unsafe { post_for_team(handle, header, words) };
    if header.blocks() {
        await_team(handle, header);
    }
}

/// Posts a collective request.
///
/// # Safety
/// As for [`submit`](super::submit). The team's earlier request of the same number is complete.
#[inline(always)]
pub unsafe fn post_for_team<const N: usize>(
    handle: Handle,
    header: RequestHeader,
    words: [usize; N],
) {
    Place::with(
        handle,
        // SAFETY: the words are valid for the operation, and the host segment has the request's byte.
        #[inline(always)]
        |place| unsafe {
            Relaxed::store::<u8>(address(place.handle, header), (Progress::Free as u64).into());
            place.post(header, words);
        },
    );
}

/// Waits for the collective request that was made with `header`.
#[inline(always)]
pub fn await_team(handle: Handle, header: RequestHeader) {
    await_progress(handle, header, |progress| progress == Progress::Done as u32);
}

/// Waits until the request's [`Progress`] `is_awaited`.
#[inline(always)]
pub fn await_progress(handle: Handle, header: RequestHeader, is_awaited: impl Fn(u32) -> bool) {
    let at = address(Handle(arch::add_high(handle.0 as usize, 0) as u64), header);
    poll::spin(handle, Awaited::Proxy, || {
        // SAFETY: the host segment has a byte for each request of each team.
        let progress = unsafe { Ordered::load::<u8>(at) }.0[0] as u32;
        if progress != Progress::Posted as u32 {
            // Until a host thread is in the collective, the thread is not stuck.
            arch::pause(false);
        }
        is_awaited(progress).then_some(())
    });
}

/// Reads the request's [`Progress`].
#[inline(always)]
pub fn progress(handle: Handle, header: RequestHeader) -> u32 {
    // SAFETY: the host segment has a byte for each request of each team.
    unsafe { Relaxed::load::<u8>(address(handle, header)) }.0[0] as u32
}

/// Tells the proxy the request's `progress`, after all that the caller did.
#[inline(always)]
pub fn set_progress(handle: Handle, header: RequestHeader, progress: Progress) {
    // SAFETY: the host segment has a byte for each request of each team.
    unsafe { Ordered::store::<u8>(address(handle, header), (progress as u64).into()) };
}

#[inline(always)]
fn address(handle: Handle, header: RequestHeader) -> usize {
    handle.pointer(abi::REQUESTS_ADDRESS) + header.progress()
}
