//! The polling loop of all waits in a kernel. Every wait traps when the job has failed, and a long
//! one publishes a wait record for the deadlock detector.

use core::mem::offset_of;
use core::panic::Location;

use crate::abi::{self, Awaited, Handle, KernelWait, Topic};
use crate::arch::{self, Fence, Global, Ordered, Relaxed, own};
use crate::fault::{Site, trap_if_failed, write_origin};

/// How often a wait looks for additions from other nodes.
const POLLS_PER_ADDITIONS_CHECK: u32 = 8;

/// Polls until `ready` returns a value. After two ticks, it periodically calls `publish` with the
/// current tick and the ticks waited. A wait that may depend on additions from
/// other nodes `applies` them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
fn poll<R>(
    handle: Handle,
    applies: bool,
    mut ready: impl FnMut() -> Option<R>,
    publish: impl Fn(u32, u32),
) -> R {
    let (mut polls, mut began) = (0u32, 0);
    arch::begin_wait();
    loop {
        if let Some(result) = ready() {
            arch::end_wait();
            return result;
        }
        arch::pause(polls != 0);
        polls = polls.wrapping_add(1);
        if applies && handle.is_proxied() && polls.is_multiple_of(POLLS_PER_ADDITIONS_CHECK) {
            core::hint::cold_path();
            crate::proxy::apply_additions(handle);
        }
        if polls.is_multiple_of(arch::POLLS_PER_ABORT_CHECK) {
            // A call that returns would cost the kernel a stack, so all that is cold here is
            // inlined.
            core::hint::cold_path();
            trap_if_failed(handle);
            let now = ((arch::nanoseconds() >> abi::TICK_SHIFT) as u32).max(1);
            began = if began == 0 { now } else { began };
            if now.wrapping_sub(began) >= 2 {
                publish(now, now.wrapping_sub(began));
            }
        }
    }
}

/// Polls for something that the library itself will deliver. The wait record has no call site and
/// no values, since those would cost registers in every kernel.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn spin<R>(handle: Handle, awaited: Awaited, ready: impl FnMut() -> Option<R>) -> R {
    let topic = Topic::of(awaited);
    poll(
        handle,
        awaited == Awaited::Proxy,
        ready,
        #[inline(always)]
        |now, waited| {
            let handle = Handle(arch::add_high(handle.0 as usize, 0) as u64);
            let record = handle.pointer(abi::KERNEL_WAITS_ADDRESS)
                + topic.record(0) * size_of::<KernelWait>();
            // SAFETY: the control block holds the records' address. All threads that write this
            // record write the same topic.
            unsafe {
                arch::write::<Global, u32, u32>(record + offset_of!(KernelWait, topic), topic.0);
                arch::write::<Global, u32, u32>(record + offset_of!(KernelWait, waited), waited);
                arch::write::<Ordered, u32, u32>(record + offset_of!(KernelWait, stamp), now);
            }
        },
    )
}

/// What a [`watch`] waits for, and where.
#[derive(Clone, Copy)]
pub struct WaitSite {
    pub topic: Topic,
    /// The address of the word, in a wait for a word.
    pub at: usize,
    pub site: Site,
}

/// The values of a wait record that the calling thread is writing.
#[derive(Clone, Copy)]
pub struct Values(usize);

impl Values {
    /// Sets value `i` of the four.
    #[inline(always)]
    pub fn set(self, i: usize, value: u64) {
        // SAFETY: a record has four values, and this thread has claimed the record for the tick.
        unsafe { arch::write::<Global, u64, u64>(self.0 + i % 4 * 8, value) }
    }

    #[inline(always)]
    pub fn set_all(self, values: [u64; 4]) {
        unroll!(i in [0 1 2 3] { self.set(i, values[i]) });
    }
}

/// Polls for something that depends on the program, and so may never happen. `describe` sets the
/// values of the wait record.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn watch<R>(
    handle: Handle,
    wait: WaitSite,
    ready: impl FnMut() -> Option<R>,
    describe: impl Fn(Values),
) -> R {
    watch_as(handle, false, wait, ready, describe)
}

/// Like [`watch`], for words of this PE.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn watch_words<R>(
    handle: Handle,
    wait: WaitSite,
    ready: impl FnMut() -> Option<R>,
    describe: impl Fn(Values),
) -> R {
    watch_as(handle, true, wait, ready, describe)
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
fn watch_as<R>(
    handle: Handle,
    applies: bool,
    wait: WaitSite,
    ready: impl FnMut() -> Option<R>,
    describe: impl Fn(Values),
) -> R {
    arch::note_call(wait.site);
    poll(
        handle,
        applies,
        ready,
        #[inline(always)]
        |now, waited| write_record(handle, wait, now, waited, &describe),
    )
}

/// Writes the wait record for `wait`, unless another thread has done so in this tick.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn write_record(handle: Handle, wait: WaitSite, now: u32, waited: u32, describe: &impl Fn(Values)) {
    // Keep these computations from being hoisted, where they would cost a short wait registers.
    let handle = Handle(arch::add_high(handle.0 as usize, 0) as u64);
    let index = wait.topic.record(arch::add_high(wait.at, 0));
    // SAFETY: the control block holds the claims and the records' address. Threads in different
    // ticks may write a record at once, which the host allows for.
    unsafe {
        if own::swap(handle.control() + abi::KERNEL_WAIT_CLAIMS + 4 * index, now) == now {
            return;
        }
        let record = handle.pointer(abi::KERNEL_WAITS_ADDRESS) + index * size_of::<KernelWait>();
        arch::write::<Relaxed, u32, u32>(record + offset_of!(KernelWait, stamp), 0);
        arch::fence(Fence::Release);
        arch::write::<Global, u32, u32>(record + offset_of!(KernelWait, waited), waited);
        arch::write::<Global, u32, u32>(record + offset_of!(KernelWait, topic), wait.topic.0);
        describe(Values(record + offset_of!(KernelWait, values)));
        write_origin(record + offset_of!(KernelWait, origin), wait.site);
        arch::write::<Ordered, u32, u32>(record + offset_of!(KernelWait, stamp), now);
    }
}

/// Lets a polling loop that the user wrote around a call end when the job fails. There is no count
/// of polls to go by, so it checks during one 2048th of the clock's cycles.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub fn checkpoint(handle: Handle) {
    arch::note_call(Location::caller());
    arch::pause(false);
    if arch::ticks() & (0x7ff << 8) == 0 {
        trap_if_failed(handle);
    }
}
