//! What a child of `fork` sees of the heaps.
//!
//! A shared mapping would show the child whatever the job later puts at those addresses. So the
//! child gets a private copy of its parent's own heap memory, if there is room for one, and the
//! rest is inaccessible.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock, Weak};

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use super::sparse::{copy_data, data_in};
use super::window::WINDOWS;
use super::{Mapping, Window};
use crate::base::available_memory;
use crate::lock;

static IS_CHILD: AtomicBool = AtomicBool::new(false);
/// Set in a child: the ranges that became inaccessible, and the `SIGSEGV` action that it inherited.
static LOST: OnceLock<(Vec<Range<usize>>, libc::sigaction)> = OnceLock::new();

/// What the child of this thread's fork must do. The child cannot take locks, so this is prepared
/// before the fork.
#[derive(Default)]
struct Plan {
    lost: Vec<Range<usize>>,
    copies: Vec<(Range<usize>, Mapping)>,
    /// Keeps the windows mapped until the fork is over.
    windows: Vec<Arc<Window>>,
}

thread_local! {
    static PLAN: RefCell<Plan> = RefCell::default();
}

pub(super) fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

pub(super) fn prepare() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are functions of this library, which glibc forgets if it is unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

impl Window {
    /// Private copies of this process's own heap memory, unless memory is too short for them.
    fn snapshot(&self) -> Option<Vec<(Range<usize>, Mapping)>> {
        let (file, own) = (self.job.file(), Vec::from_iter(lock(&self.own).iter().cloned()));
        let offsets = |range: &Range<usize>| self.offset_of(range.start)..self.offset_of(range.end);
        let touched = own.iter().flat_map(|range| data_in(file, offsets(range)));
        // All PEs of the node may be forking at once, and the job itself still needs room.
        let needed = 2 * self.job.local_pes().len() * touched.map(|part| part.len()).sum::<usize>();
        if needed > 0 && available_memory().is_some_and(|free| free < needed) {
            return None;
        }
        let copy = |range: Range<usize>| {
            let copy = Mapping::private(range.len()).ok()?;
            // SAFETY: the mapping is new, and has the range's length.
            unsafe { copy_data(file, offsets(&range), copy.start()) }.ok()?;
            Some((range, copy))
        };
        own.into_iter().map(copy).collect()
    }
}

/// Takes the copies before the fork. A copy made in the child would include the job's later writes.
extern "C" fn before_fork() {
    if is_child() {
        return;
    }
    let windows: Vec<_> = lock(&WINDOWS).iter().filter_map(Weak::upgrade).collect();
    let lost = windows.iter().flat_map(|window| window.data()).collect();
    let copies = windows.iter().filter_map(|window| window.snapshot()).flatten().collect();
    let _ = PLAN.try_with(|plan| plan.replace(Plan { lost, copies, windows }));
}

extern "C" fn in_parent() {
    let _ = PLAN.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Plan { lost, copies, windows } = PLAN.try_with(RefCell::take).unwrap_or_default();
    if windows.is_empty() {
        return;
    }
    IS_CHILD.store(true, Ordering::Relaxed);
    // SAFETY: the ranges are in windows, and this is the only thread. A copy has its range's length.
    // Where a call fails, the child loses that memory and finds out when it uses it.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        for range in &lost {
            let _ = mm::mmap_anonymous(range.start as _, range.len(), ProtFlags::empty(), flags);
        }
        for (range, copy) in &copies {
            let (from, len) = (copy.start() as _, range.len());
            let _ = mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, range.start as _);
        }
        let (mut action, mut inherited): (libc::sigaction, _) = std::mem::zeroed();
        action.sa_sigaction = explain_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, &mut inherited);
        let _ = LOST.set((lost, inherited));
    }
    // The copies' mappings have moved, and only the parent may drop the job.
    std::mem::forget((copies, windows));
}

/// Prints an explanation if a child has touched memory that it lost. The signal then takes its
/// usual course.
extern "C" fn explain_fault(signal: c_int, info: &libc::siginfo_t, _: *mut c_void) {
    const WHY: &str = "symheap: a forked child is not a PE: it has no other PE's symmetric memory, \
        and a copy of its parent's only if there was room for one\n";
    let Some((lost, inherited)) = LOST.get() else { return };
    // SAFETY: these calls are async-signal-safe, and a fault's `siginfo_t` has an address.
    unsafe {
        libc::sigaction(signal, inherited, std::ptr::null_mut());
        // A fault happens again on return, but a signal that was sent has to be sent again.
        if info.si_code <= 0 {
            libc::raise(signal);
        } else if lost.iter().any(|range| range.contains(&(info.si_addr() as usize))) {
            libc::write(libc::STDERR_FILENO, WHY.as_ptr().cast(), WHY.len());
        }
    }
}
