//! The host's side of the ring of [proxy requests](symheap_device::abi::Request).

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use symheap_device::abi::{self, FIRST_TICKET, Progress, REQUESTS, Request, RequestHeader};

use super::Pe;
use crate::Result;
use crate::job::{Needs, Wait};

/// A [`Request`] without its data.
#[repr(C)]
struct Head {
    header: AtomicU32,
    turn: AtomicU32,
    words: [AtomicU64; 7],
}

const _: () = assert!(size_of::<Head>() == offset_of!(Request, data));

/// A request that a kernel has posted, and that the proxy has not handed back.
pub struct Posted<'a> {
    head: &'a Head,
    ticket: u32,
    pub header: RequestHeader,
    pub words: [usize; 7],
}

impl Posted<'_> {
    /// Where the old value of an atomic goes.
    pub fn answer(&self) -> &AtomicU64 {
        &self.head.words[1]
    }

    /// The address of the request's data.
    pub fn data(&self) -> usize {
        std::ptr::from_ref(self.head) as usize + size_of::<Head>()
    }

    /// Hands the place to the request's thread if that `is_awaited`, and otherwise to the next lap.
    pub fn release(&self, is_awaited: bool) {
        let step = if is_awaited { Progress::Done as u32 } else { REQUESTS as u32 };
        self.head.words[3..].iter().for_each(|word| word.store(0, Relaxed));
        self.head.turn.store(Request::lap(self.ticket).wrapping_add(step), Release);
    }
}

impl Pe {
    fn request_head(&self, ticket: u32) -> &Head {
        // SAFETY: the PE's segment begins with the ring, and stays mapped while the PE lives.
        unsafe { &*((self.own_segment() + Request::offset(ticket)) as *const Head) }
    }

    /// Empties the ring, which no kernel is using.
    pub(crate) fn reset_ring(&self) {
        for head in (0..REQUESTS as u32).map(|ticket| self.request_head(ticket)) {
            head.words.iter().for_each(|word| word.store(0, Relaxed));
            head.turn.store(FIRST_TICKET, Release);
        }
    }

    /// The request of `ticket`, if it has been posted.
    pub(crate) fn posted(&self, ticket: u32) -> Option<Posted<'_>> {
        let head = self.request_head(ticket);
        (head.turn.load(Acquire) == Request::lap(ticket) + Progress::Posted as u32).then(|| {
            Posted {
                head,
                ticket,
                header: RequestHeader(head.header.load(Relaxed)),
                words: head.words.each_ref().map(|word| word.load(Relaxed) as usize),
            }
        })
    }

    fn progress(&self, header: RequestHeader) -> &AtomicU8 {
        assert!(header.progress() < abi::ADDITIONS_DONE, "the request names a team");
        // SAFETY: the byte is among those that the segment has for this, and is only accessed atomically.
        unsafe { AtomicU8::from_ptr((self.own_segment() + header.progress()) as _) }
    }

    /// Tells a kernel how far its collective request with this `header` has come.
    pub(crate) fn set_progress(&self, header: RequestHeader, progress: Progress) {
        self.progress(header).store(progress as u8, Release);
    }

    pub(crate) fn has_progress(&self, header: RequestHeader, progress: Progress) -> bool {
        self.progress(header).load(Acquire) == progress as u8
    }

    /// The word that a kernel sets once it has applied the pending additions.
    pub(crate) fn additions_done(&self) -> &AtomicU32 {
        // SAFETY: the segment has this aligned word, which is only accessed atomically.
        unsafe { AtomicU32::from_ptr((self.own_segment() + abi::ADDITIONS_DONE) as _) }
    }

    /// Waits until the proxy has passed all requests that are posted by now to the network.
    pub(crate) fn await_proxy(&self) -> Result<()> {
        // Only the GPU knows the next ticket, and a running kernel may have left gaps before it.
        for turn in (0..REQUESTS as u32).map(|ticket| &self.request_head(ticket).turn) {
            let seen = turn.load(Acquire);
            if seen % REQUESTS as u32 == Progress::Posted as u32 {
                let describe = || Ok(Wait::new(Needs::Outside, "waits for its proxy thread"));
                self.job.wait(
                    self.me,
                    || Ok((turn.load(Acquire) != seen).then_some(())),
                    describe,
                )?;
            }
        }
        Ok(())
    }
}
