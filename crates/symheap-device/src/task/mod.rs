//! The body of the library's built-in kernel, which runs host calls on GPU memory and
//! stream-ordered calls.
//!
//! The driver compiles it when a job starts, so it is kept small: dtypes are run-time values, not
//! type parameters.

mod copy;
mod reduce;
mod sync;
mod word;

pub use copy::{Gather, Rows};
pub use reduce::{Reduce, Spread};
pub use sync::CollectiveSync;
pub use word::{Amo, Wait};

use crate::abi::RequestHeader;
use crate::arch::{self, Bits, Load, Store};
use crate::{Group, Param, Pe, Scope, proxy, thread};

/// What a launch's grid does. Addresses are this PE's symmetric ones, except those in [`Rows`].
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Work {
    /// No work: the launch only synchronizes.
    Nothing,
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
    /// The grid copies from every member.
    Gather(Gather),
    /// The grid reduces or scans.
    Reduce(Reduce),
    /// One thread makes this proxy request.
    ProxyRequest(RequestHeader, [usize; 7]),
}

/// The argument of one launch of the built-in kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Task {
    /// How it synchronizes with its team.
    pub sync: CollectiveSync,
    /// What it does.
    pub work: Work,
}

// SAFETY: it is `repr(C)`, and made of integers and `repr(C)` enums.
unsafe impl Param for Task {}

impl Task {
    /// Runs the calling thread's share of the task.
    ///
    /// # Safety
    /// The ranges are mapped on the PEs that the task names, and aligned for their dtype. If the
    /// team synchronizes, all of the grid's blocks can be resident at once.
    #[inline(always)]
    pub unsafe fn run(self, pe: Pe) {
        arch::await_earlier_grids();
        let (rank, size) = (thread::grid_rank() as u32, thread::grid_size() as u32);
        // This group is never joined, so it needs no collective launch.
        let grid = Group { pe, scope: Scope::Grid, rank, size };
        let team = self.sync.team;
        // SAFETY: the ranges of the work are mapped and aligned on the PEs that it names.
        self.sync.around(pe, || unsafe {
            match self.work {
                Work::Nothing => {}
                Work::Set { at, bytes, value } => store::<arch::Relaxed>(at, bytes, value.into()),
                Work::Amo(_) if rank != 0 => {}
                Work::Amo(amo) => amo.run(pe),
                Work::Wait(wait) => wait.run(pe),
                Work::Copy(_) | Work::Gather(_) => copy::run(grid, team, self.work),
                Work::Reduce(reduce) => reduce.run(grid, team),
                Work::ProxyRequest(request, words) => {
                    proxy::submit(pe.handle, request, words);
                    // The proxy runs this team's collectives, so the team does not use its epoch.
                    self.sync.end_turn(pe, 0);
                }
            }
        });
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
#[inline(always)]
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
