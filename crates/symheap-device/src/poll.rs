//! Waiting in a kernel. Every wait leaves the kernel when the job has ended, and one that a program
//! can make last for ever tells the host what it is for.

use core::mem::offset_of;

use crate::abi::{self, Handle, Note, Topic};
use crate::arch::{self, Fence, Global, Ordered, Relaxed, own};
use crate::fault::{Site, aborted, write_origin};

/// Polls until `ready` gives a value. Now and then it calls `look`.
#[inline(always)]
fn poll<R>(handle: Handle, mut ready: impl FnMut() -> Option<R>, mut look: impl FnMut()) -> R {
    let mut polls = 0u32;
    loop {
        if let Some(result) = ready() {
            return result;
        }
        arch::pause(polls != 0);
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(arch::POLLS_PER_LOOK) {
            core::hint::cold_path();
            if aborted(handle) {
                arch::exit();
            }
            look();
        }
    }
}

/// Polls for what is sure to come.
#[inline(always)]
pub fn spin<R>(handle: Handle, ready: impl FnMut() -> Option<R>) -> R {
    poll(handle, ready, || {})
}

/// What a [`watch`] is for.
#[derive(Clone, Copy)]
pub struct Subject {
    pub topic: Topic,
    /// The address of the word, if it is for one.
    pub at: usize,
    pub site: Site,
}

/// The values of a note that the calling thread is writing.
#[derive(Clone, Copy)]
pub struct Values(usize);

impl Values {
    /// Sets value `i` of the four.
    #[inline(always)]
    pub fn set(self, i: usize, value: u64) {
        // SAFETY: a note has four values, and this one is ours for a tick.
        unsafe { arch::write::<Global, u64, u64>(self.0 + i % 4 * 8, value) }
    }

    #[inline(always)]
    pub fn set_all(self, values: [u64; 4]) {
        unroll!(i in [0 1 2 3] { self.set(i, values[i]) });
    }
}

/// Polls for what may never come. `describe` gives the values of a [`Note`].
#[inline(always)]
pub fn watch<R>(
    handle: Handle,
    subject: Subject,
    ready: impl FnMut() -> Option<R>,
    describe: impl Fn(Values),
) -> R {
    let mut began = 0;
    // A call that returns would cost the kernel a stack, so all that is cold here must be inlined.
    poll(
        handle,
        ready,
        #[inline(always)]
        || {
            let now = ((arch::nanoseconds() >> abi::TICK_SHIFT) as u32).max(1);
            began = if began == 0 { now } else { began };
            if now.wrapping_sub(began) >= 2 {
                write_note(handle, subject, now, now.wrapping_sub(began), &describe);
            }
        },
    )
}

/// Writes the note for `subject`, unless another thread has done so in this tick.
#[inline(always)]
fn write_note(handle: Handle, subject: Subject, now: u32, waited: u32, describe: &impl Fn(Values)) {
    // Nothing here is worth a register while the wait is short.
    let handle = Handle(arch::moved(handle.0 as usize, 0) as u64);
    let index = subject.topic.note(arch::moved(subject.at, 0));
    // SAFETY: the control block has the claims and the notes' address. Threads of two ticks may
    // write a note at once, which the host allows for.
    unsafe {
        if own::swap(handle.control() + abi::NOTE_CLAIMS + 4 * index, now) == now {
            return;
        }
        let note = handle.pointer(abi::NOTES_ADDRESS) + index * size_of::<Note>();
        arch::write::<Relaxed, u32, u32>(note + offset_of!(Note, stamp), 0);
        arch::fence(Fence::Release);
        arch::write::<Global, u32, u32>(note + offset_of!(Note, waited), waited);
        arch::write::<Global, u32, u32>(note + offset_of!(Note, topic), subject.topic.0);
        describe(Values(note + offset_of!(Note, values)));
        write_origin(note + offset_of!(Note, origin), subject.site);
        arch::write::<Ordered, u32, u32>(note + offset_of!(Note, stamp), now);
    }
}

/// The way out of a loop that the user wrote around one of our calls. There is no count of
/// polls to go by, so it looks during one 2048th of the time.
#[inline(always)]
pub fn checkpoint(handle: Handle) {
    arch::pause(false);
    if arch::ticks() & (0x7ff << 8) == 0 && aborted(handle) {
        arch::exit();
    }
}
