//! Thread indices, barriers, warp exchanges and clocks. The PTX back end documents each function.

use core::cell::Cell;
use core::panic::Location;
use std::sync::OnceLock;
use std::time::Instant;

use super::emulated::{
    Divergence, Pause, RUNS_LOCKSTEP, WARP, current, deliver, tell, try_current,
};
use crate::abi::Handle;
use crate::{Dim3, warp};

/// A blocked emulated thread polls about once a millisecond.
pub const POLLS_PER_ABORT_CHECK: u32 = 64;

macro_rules! from_place {
    ($($name:ident: $ty:ty,)*) => {$(
        #[inline]
        pub fn $name() -> $ty {
            current(|thread| thread.place().$name)
        }
    )*};
}

from_place! {
    thread_index: Dim3,
    block_dim: Dim3,
    block_index: Dim3,
    grid_dim: Dim3,
    cluster_rank: u32,
    cluster_size: u32,
    is_builtin: bool,
}

/// The emulator's kernels always have the proxy.
#[inline(always)]
pub fn mark_as_printing() {}

pub fn module_handle() -> Handle {
    current(|thread| thread.place().handle)
}

pub fn handle_if_in_kernel() -> Option<Handle> {
    try_current(|thread| thread.place().handle)
}

pub fn static_shared<T, const N: usize, const ID: u64>() -> usize {
    current(|thread| thread.static_shared(ID, N * size_of::<T>()))
}

pub fn dynamic_shared() -> (usize, usize) {
    current(|thread| thread.dynamic_shared())
}

pub fn shared_start() -> usize {
    dynamic_shared().0
}

#[inline]
pub fn argument_address<T>(argument: &T) -> usize {
    core::ptr::from_ref(argument) as usize
}

/// # Safety
/// There is a `T` at `at`.
#[inline]
pub unsafe fn read_argument<T>(at: usize) -> T {
    // SAFETY: there is a `T` at `at`.
    unsafe { (at as *const T).read() }
}

pub fn constant<T, const N: usize, const ID: u64>() -> usize {
    current(|thread| thread.constant(ID, N * size_of::<T>()))
}

pub fn sync_warp() {
    current(|thread| thread.synchronize(Pause::Warp));
}

pub fn sync_block() {
    current(|thread| thread.synchronize(Pause::Block));
}

pub fn sync_cluster() {
    deliver();
    current(|thread| thread.synchronize(Pause::Cluster));
}

/// Posts `value` to the warp's mailbox, and returns what `pick` computes from all lanes' values.
fn exchange(value: u32, pick: impl FnOnce(&[Cell<u32>; WARP]) -> u32) -> u32 {
    current(|thread| {
        let mailbox = thread.next_mailbox();
        mailbox[warp::lane()].set(value);
        thread.pause(Pause::Warp);
        pick(mailbox)
    })
}

pub fn shuffle(value: u32, from: u32) -> u32 {
    exchange(value, |values| values[from as usize % WARP].get())
}

pub fn ballot(vote: bool) -> u32 {
    exchange(vote.into(), |votes| (0..warp::size()).map(|lane| votes[lane].get() << lane).sum())
}

/// Emulated lanes gain nothing by staying converged, so each decides for itself.
#[inline]
pub fn warp_any(needed: bool) -> bool {
    needed
}

/// If `wanted`, ends this thread. The emulator stops the others when the job fails.
///
/// # Safety
/// `_at` is the address of two aligned 32-bit words, which the GPU's form of this function reads.
#[inline]
pub unsafe fn trap_if(wanted: bool, _at: usize) {
    if wanted {
        exit();
    }
}

/// Ends the calling thread.
pub fn exit() -> ! {
    loop {
        current(|thread| thread.pause(Pause::Exit));
    }
}

/// An emulated stream runs its grids one after another.
pub fn await_earlier_grids() {}

pub fn admit_later_grids() {}

/// Counts calls instead of time, so that a schedule can be replayed.
pub fn ticks() -> u32 {
    std::thread_local! {
        static TICKS: Cell<u32> = const { Cell::new(0) };
    }
    TICKS.replace(TICKS.get().wrapping_add(1))
}

pub fn nanoseconds() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64
}

pub fn pause(stuck: bool) {
    current(|thread| thread.pause(if stuck { Pause::Stuck } else { Pause::Step }));
}

/// An emulated thread has yielded in its poll already.
#[inline]
pub fn sleep(_nanoseconds: u32) {}

#[inline]
#[track_caller]
pub fn begin_wait() {
    diverge(Divergence::BeginsWait(Location::caller()));
}

#[inline]
#[track_caller]
pub fn end_wait() {
    diverge(Divergence::EndsWait(Location::caller()));
}

#[inline(always)]
pub fn lane_by_lane<R>(work: impl FnOnce() -> R) -> R {
    diverge(Divergence::BeginsTurn);
    let result = work();
    diverge(Divergence::EndsTurn);
    result
}

#[inline]
fn diverge(point: Divergence) {
    tell(&RUNS_LOCKSTEP, move |thread| thread.diverge(point));
}

#[inline]
pub fn hot_path() {}

pub use core::hint::cold_path;

#[inline]
pub fn opaque(value: u32) -> u32 {
    value
}

#[inline]
pub fn add_high(at: usize, high: u32) -> usize {
    at.wrapping_add((high as usize) << 32)
}

#[inline]
pub fn add_offset(at: usize, step: u32) -> usize {
    at.wrapping_add(step as usize)
}
