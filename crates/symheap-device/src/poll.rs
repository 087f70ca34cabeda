//! Waiting in a kernel. Every wait traps when the job has failed, and a long one tells the host
//! what it is for.

use core::mem::offset_of;

use crate::abi::{self, Awaited, Handle, KernelWait, Topic};
use crate::arch::{self, Fence, Global, Ordered, Relaxed, own};
use crate::fault::{Site, trap_if_told, write_origin};

/// Polls until `ready` gives a value. Once that has taken two ticks, it now and then calls `tell`
/// with the tick and the ticks that it has waited.
#[inline(always)]
fn poll<R>(handle: Handle, mut ready: impl FnMut() -> Option<R>, tell: impl Fn(u32, u32)) -> R {
    let (mut polls, mut began) = (0u32, 0);
    loop {
        if let Some(result) = ready() {
            return result;
        }
        arch::pause(polls != 0);
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(arch::POLLS_PER_LOOK) {
            // A call that returns would cost the kernel a stack, so all that is cold here is inlined.
            core::hint::cold_path();
            trap_if_told(handle);
            let now = ((arch::nanoseconds() >> abi::TICK_SHIFT) as u32).max(1);
            began = if began == 0 { now } else { began };
            if now.wrapping_sub(began) >= 2 {
                tell(now, now.wrapping_sub(began));
            }
        }
    }
}

/// Polls for what the library owes the caller. Its note has no call site and no values, which
/// would cost registers in every kernel.
#[inline(always)]
pub fn spin<R>(handle: Handle, awaited: Awaited, ready: impl FnMut() -> Option<R>) -> R {
    let topic = Topic::of(awaited);
    poll(
        handle,
        ready,
        #[inline(always)]
        |now, waited| {
            let handle = Handle(arch::moved(handle.0 as usize, 0) as u64);
            let note =
                handle.pointer(abi::KERNEL_WAITS_ADDRESS) + topic.note(0) * size_of::<KernelWait>();
            // SAFETY: the control block has the notes' address. All that write this note write the
            // same topic.
            unsafe {
                arch::write::<Global, u32, u32>(note + offset_of!(KernelWait, topic), topic.0);
                arch::write::<Global, u32, u32>(note + offset_of!(KernelWait, waited), waited);
                arch::write::<Ordered, u32, u32>(note + offset_of!(KernelWait, stamp), now);
            }
        },
    )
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

/// Polls for what may never come. `describe` gives the values of a [`KernelWait`].
#[inline(always)]
pub fn watch<R>(
    handle: Handle,
    subject: Subject,
    ready: impl FnMut() -> Option<R>,
    describe: impl Fn(Values),
) -> R {
    poll(
        handle,
        ready,
        #[inline(always)]
        |now, waited| write_note(handle, subject, now, waited, &describe),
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
        if own::swap(handle.control() + abi::KERNEL_WAIT_CLAIMS + 4 * index, now) == now {
            return;
        }
        let note = handle.pointer(abi::KERNEL_WAITS_ADDRESS) + index * size_of::<KernelWait>();
        arch::write::<Relaxed, u32, u32>(note + offset_of!(KernelWait, stamp), 0);
        arch::fence(Fence::Release);
        arch::write::<Global, u32, u32>(note + offset_of!(KernelWait, waited), waited);
        arch::write::<Global, u32, u32>(note + offset_of!(KernelWait, topic), subject.topic.0);
        describe(Values(note + offset_of!(KernelWait, values)));
        write_origin(note + offset_of!(KernelWait, origin), subject.site);
        arch::write::<Ordered, u32, u32>(note + offset_of!(KernelWait, stamp), now);
    }
}

/// The way out of a loop that the user wrote around one of our calls. There is no count of
/// polls to go by, so it looks during one 2048th of the time.
#[inline(always)]
pub fn checkpoint(handle: Handle) {
    arch::pause(false);
    if arch::ticks() & (0x7ff << 8) == 0 {
        trap_if_told(handle);
    }
}
