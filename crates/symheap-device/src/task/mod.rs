//! The bodies of the built-in kernels that run one-sided calls and proxy requests, for hosts and on streams.
//!
//! The driver compiles them when a job starts, so they are kept small: dtypes are run-time values, not
//! type parameters.

mod copy;
mod slot_call;
mod word;

pub use copy::Rows;
pub use slot_call::SlotCall;
pub use word::{Amo, Wait};

use crate::abi::{ProxyOp, RequestHeader};
use crate::arch::{self, Bits, Load, Store};
use crate::{Group, Param, Pe, Scope, proxy, thread};

/// What a launch's grid does. Addresses are this PE's symmetric ones, except those in [`Rows`].
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Work {
    /// One thread stores the low `bytes` of `value` at any address.
    Set {
        /// The address.
        at: usize,
        /// The width of the store.
        bytes: usize,
        /// The value.
        value: u64,
    },
    /// One thread does an atomic.
    Amo(Amo),
    /// One thread waits for words.
    Wait(Wait),
    /// The grid copies rows.
    Copy(Rows),
    /// A single block copies rows, and then updates a signal.
    CopyAndSignal(Rows, Amo),
    /// One thread stores the first `len` of these `words`.
    Store {
        /// The address.
        at: usize,
        /// The number of words.
        len: usize,
        /// The words.
        words: [u64; Work::STORED_WORDS],
    },
    /// One thread makes this proxy request.
    ProxyRequest(RequestHeader, [usize; 7]),
    /// One thread waits for the collective request that an earlier launch has made with this header.
    AwaitRequest(RequestHeader),
    /// One thread applies the pending additions from other nodes.
    Additions,
    /// One thread adds 1 to the count at this address, which a call on another stream waits for.
    Count(usize),
}

impl Work {
    /// The most words of a [`Store`](Self::Store).
    pub const STORED_WORDS: usize = 16;
}

/// The argument of one launch of the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Task {
    /// What it does.
    pub work: Work,
}

// SAFETY: it is `repr(C)`, and made of integers and `repr(C)` enums.
unsafe impl Param for Task {}

impl Task {
    /// Runs the calling thread's share of the task.
    ///
    /// # Safety
    /// The ranges are mapped on the PEs that the task names, and aligned for their dtype.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn run(self, pe: Pe) {
        arch::await_earlier_grids();
        let (rank, size) = (thread::grid_rank() as u32, thread::grid_size() as u32);
        // This group is never joined, so it needs no collective launch.
        let grid = Group { pe, scope: Scope::Grid, rank, size };
        // SAFETY: the ranges of the work are mapped and aligned on the PEs that it names.
        unsafe {
            match self.work {
                Work::Set { at, bytes, value } => store::<arch::Relaxed>(at, bytes, value.into()),
                Work::Amo(_) => {}
                Work::Wait(wait) => wait.run(pe),
                Work::Copy(rows) | Work::CopyAndSignal(rows, _) => rows.copy(grid),
                Work::Store { at, len, words } => {
                    unroll!(k in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                        if k < len {
                            arch::write::<arch::Global, u64, u64>(at + 8 * k, words[k]);
                        }
                    });
                }
                Work::ProxyRequest(request, words) => match request.proxy_op() {
                    Some(ProxyOp::Collective) => proxy::submit_for_team(pe.handle, request, words),
                    _ => _ = proxy::submit(pe.handle, request, words),
                },
                Work::AwaitRequest(request) => proxy::await_team(pe.handle, request),
                Work::Additions => proxy::apply_additions(pe.handle),
                Work::Count(at) => _ = arch::own::add_release(at, 1),
            }
            if let Work::Amo(amo) | Work::CopyAndSignal(_, amo) = self.work {
                thread::sync_block();
                if rank == 0 {
                    amo.run(pe);
                }
            }
        }
    }
}

/// Reads a unit of 1, 2, 4 or 8 `bytes`.
///
/// # Safety
/// [`Load::load`] may read that many bytes at `at`.
#[inline(always)]
unsafe fn load<L: Load>(at: usize, bytes: usize) -> Bits {
    // SAFETY: `at` is a readable and aligned unit of `bytes`, which is the width loaded.
    unsafe {
        match bytes {
            1 => L::load::<u8>(at),
            2 => L::load::<u16>(at),
            4 => L::load::<u32>(at),
            _ => L::load::<u64>(at),
        }
    }
}

/// Writes a unit of 1, 2, 4, 8 or 16 `bytes`.
///
/// # Safety
/// [`Store::store`] may write that many bytes at `at`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn store<S: Store>(at: usize, bytes: usize, bits: Bits) {
    // SAFETY: `at` is a writable and aligned unit of `bytes`, which is the width stored.
    unsafe {
        if bytes == size_of::<Bits>() {
            return S::store::<Bits>(at, bits);
        }
        match bytes {
            1 => S::store::<u8>(at, bits),
            2 => S::store::<u16>(at, bits),
            4 => S::store::<u32>(at, bits),
            _ => S::store::<u64>(at, bits),
        }
    }
}
