//! What the library's own kernel does for host calls on GPU memory, and for stream-ordered calls.
//!
//! The driver compiles it when a job starts, so it is kept small: types are values here.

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

/// What a launch's grid does. Addresses are this PE's symmetric ones, but for those of [`Rows`].
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub enum Work {
    Nothing,
    /// One thread stores the low `bytes` of `value` at any address.
    Set {
        at: usize,
        bytes: usize,
        value: u64,
    },
    Amo(Amo),
    Wait(Wait),
    Copy(Rows),
    Gather(Gather),
    Reduce(Reduce),
    /// One thread has the host do this.
    ProxyRequest(RequestHeader, [usize; 7]),
}

/// One launch.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Task {
    pub sync: CollectiveSync,
    pub work: Work,
}

// SAFETY: `repr(C)`, of integers.
unsafe impl Param for Task {}

impl Task {
    /// # Safety
    /// The ranges are mapped on the PEs that the task names, and aligned for their kind. If the
    /// team meets, the grid's blocks can all be resident.
    #[inline(always)]
    pub unsafe fn run(self, pe: Pe) {
        arch::await_earlier_grids();
        let (rank, size) = (thread::grid_rank() as u32, thread::grid_size() as u32);
        // It never joins.
        let grid = Group { pe, scope: Scope::Grid, rank, size };
        let team = self.sync.team;
        // SAFETY: the caller's contract.
        self.sync.around(pe, || unsafe {
            match self.work {
                Work::Nothing => {}
                Work::Set { at, bytes, value } => store::<arch::Relaxed>(at, bytes, value.into()),
                Work::Amo(_) if rank != 0 => {}
                Work::Amo(update) => update.run(pe),
                Work::Wait(wait) => wait.run(pe),
                Work::Copy(_) | Work::Gather(_) => copy::run(grid, team, self.work),
                Work::Reduce(fold) => fold.run(grid, team),
                Work::ProxyRequest(header, words) => {
                    proxy::ask(pe.handle, header, words);
                    // The hosts make this team's collectives, so it has no use for an epoch.
                    self.sync.end_turn(pe, 0);
                }
            }
        });
    }
}

/// Reads a unit of 1, 2, 4 or 8 `bytes`.
///
/// # Safety
/// As for [`Load::load`].
#[inline(always)]
unsafe fn load<L: Load>(at: usize, bytes: usize) -> Bits {
    // SAFETY: the caller's contract.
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
/// As for [`Store::store`].
#[inline(always)]
unsafe fn store<S: Store>(at: usize, bytes: usize, bits: Bits) {
    // SAFETY: the caller's contract.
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
