//! Posting a request to the ring, and waiting for it.

use core::mem::offset_of;

use crate::abi::{self, Awaited, Handle, Progress, REQUESTS, Request, RequestHeader};
use crate::arch::{self, Load, Ordered, Relaxed, Store, own};
use crate::poll;

/// About the time that the proxy takes for one pass through a full ring.
const NANOSECONDS_PER_LAP: u32 = 16_384;

/// A place in the ring that is the calling thread's to fill.
#[derive(Clone, Copy)]
pub struct Place {
    pub(super) handle: Handle,
    at: usize,
    lap: u32,
}

impl Place {
    /// Calls `work` with the next place. It must [`post`](Self::post) a request there, and then
    /// [`release`](Self::release) it if that blocks.
    #[inline(always)]
    pub fn with<R>(handle: Handle, work: impl FnOnce(Self) -> R) -> R {
        arch::lane_by_lane(
            #[inline(always)]
            || work(Self::take(handle)),
        )
    }

    #[inline(always)]
    fn take(handle: Handle) -> Self {
        core::hint::cold_path();
        // Keep these computations from being hoisted into the fast path, where they would cost
        // registers.
        let handle = Handle(arch::add_high(handle.0 as usize, 0) as u64);
        // SAFETY: the control block has the counter.
        let ticket = unsafe { own::fetch_add(handle.control() | abi::NEXT_TICKET, 1) };
        let at = handle.pointer(abi::REQUESTS_ADDRESS) + Request::offset(ticket);
        let place = Self { handle, at, lap: Request::lap(ticket) };
        place.await_turn(Progress::Free);
        place
    }

    #[inline(always)]
    fn turn(self) -> usize {
        self.at + offset_of!(Request, turn)
    }

    #[inline(always)]
    fn await_turn(self, progress: Progress) {
        poll::spin(self.handle, Awaited::Proxy, || {
            // SAFETY: the place is in the ring.
            let turn = unsafe { Ordered::load::<u32>(self.turn()) }.0[0] as u32;
            let ahead = (self.lap + progress as u32).wrapping_sub(turn);
            // This tells the emulator that the thread is making progress, and is not stuck.
            arch::pause(false);
            // The polls of a whole GPU would crowd the requests off the bus.
            if progress == Progress::Free && ahead > REQUESTS as u32 {
                arch::sleep((ahead / REQUESTS as u32).min(32) * NANOSECONDS_PER_LAP);
            }
            (ahead == 0).then_some(())
        });
    }

    #[inline(always)]
    fn word(self, i: usize) -> usize {
        self.at + offset_of!(Request, words) + 8 * i
    }

    /// A number that no other request of the PE has, until the tickets wrap around.
    #[inline(always)]
    pub fn id(self) -> usize {
        (self.lap as usize) << 32 | self.at as u32 as usize
    }

    /// The address of the request's room for data.
    #[inline(always)]
    pub fn data(self) -> usize {
        self.at + offset_of!(Request, data)
    }

    /// Posts the request, after all that the caller did.
    ///
    /// # Safety
    /// The addresses among `words` are valid for the operation, and stay mapped until it is complete.
    #[inline(always)]
    pub unsafe fn post<const N: usize>(self, header: RequestHeader, words: [usize; N]) {
        let turn = self.lap + Progress::Posted as u32;
        // SAFETY: the place is this thread's, and has seven words.
        unsafe {
            unroll!(i in [0 1 2 3 4 5 6] {
                if let Some(&word) = words.get(i) {
                    Relaxed::store::<u64>(self.word(i), (word as u64).into());
                }
            });
            Relaxed::store::<u32>(self.at, u64::from(header.0).into());
            Ordered::store::<u32>(self.turn(), u64::from(turn).into());
        }
    }

    /// Waits for a request that blocks, calls `read`, and frees the place.
    #[inline(always)]
    pub fn release<R>(self, read: impl FnOnce() -> R) -> R {
        self.await_turn(Progress::Done);
        let (result, next) = (read(), self.lap.wrapping_add(REQUESTS as u32));
        // SAFETY: the place is in the ring, and the proxy has handed it back to this thread.
        unsafe { Ordered::store::<u32>(self.turn(), u64::from(next).into()) };
        result
    }
}

/// Makes a request that is no collective. If that blocks, this returns its second word.
///
/// # Safety
/// The addresses among `words` are valid for the operation, and stay mapped until it is complete.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn submit<const N: usize>(
    handle: Handle,
    header: RequestHeader,
    words: [usize; N],
) -> u64 {
    Place::with(
        handle,
        // SAFETY: the words are valid for the operation, and the place is this thread's.
        #[inline(always)]
        |place| unsafe {
            place.post(header, words);
            match header.blocks() {
                true => place.release(|| Relaxed::load::<u64>(place.word(1)).0[0]),
                false => 0,
            }
        },
    )
}
