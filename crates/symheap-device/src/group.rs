//! The groups of threads that make a call together, with their barriers and fences.

use core::panic::Location;

use crate::abi::{self, Fault, Topic};
use crate::arch::{self, Fence, own};
use crate::fault::{Site, require};
use crate::poll::{self, WaitSite};
use crate::{Pe, Route, World, proxy, thread, warp};

/// Which threads make a call together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Scope {
    /// The calling thread alone.
    Thread,
    /// All threads of its warp.
    Warp,
    /// All threads of its block.
    Block,
    /// All threads of the grid, which must come from a collective launch.
    Grid,
}

/// The threads of one [`Scope`]. All of them make each call, with the same arguments.
///
/// A call sees what any of them wrote before it, and all of them see its results after it.
#[derive(Clone, Copy)]
pub struct Group<R = World> {
    pub(crate) pe: Pe<R>,
    pub(crate) scope: Scope,
    pub(crate) rank: u32,
    pub(crate) size: u32,
}

impl<R: Route> Pe<R> {
    /// The calling thread alone.
    #[inline(always)]
    pub fn thread(self) -> Group<R> {
        self.group(Scope::Thread)
    }

    /// The calling thread's warp.
    #[inline(always)]
    pub fn warp(self) -> Group<R> {
        self.group(Scope::Warp)
    }

    /// The calling thread's block.
    #[inline(always)]
    pub fn block(self) -> Group<R> {
        self.group(Scope::Block)
    }

    /// The whole grid. The kernel must come from a collective launch.
    #[inline(always)]
    #[track_caller]
    pub fn grid(self) -> Group<R> {
        self.group(Scope::Grid)
    }

    /// The calling thread's group of `scope`.
    #[inline(always)]
    #[track_caller]
    pub fn group(self, scope: Scope) -> Group<R> {
        require(scope != Scope::Grid || self.handle.is_collective(), Fault::NotCollective, 0, 0);
        let (rank, size) = match scope {
            Scope::Thread => (0, 1),
            Scope::Warp => (warp::lane(), warp::size()),
            Scope::Block => (thread::rank(), thread::block_size()),
            Scope::Grid => (thread::grid_rank(), thread::grid_size()),
        };
        // Even a grid's size fits 32 bits, since all of it is resident at once.
        Group { pe: self, scope, rank: rank as u32, size: size as u32 }
    }
}

impl<R: Route> Group<R> {
    /// The calling thread's number in the group.
    #[inline(always)]
    pub fn rank(self) -> usize {
        self.rank as usize
    }

    /// Threads in the group.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// Waits for the group's other threads, and sees what they wrote. No other PE takes part.
    #[inline(always)]
    #[track_caller]
    pub fn join(self) {
        self.join_at(Location::caller());
    }

    /// [`join`](Self::join), with the call site that a wait record names.
    #[inline(always)]
    pub(crate) fn join_at(self, site: Site) {
        arch::note_call(site);
        match self.scope {
            Scope::Thread => {}
            Scope::Warp => warp::sync(),
            Scope::Block => thread::sync_block(),
            Scope::Grid => self.join_grid(site),
        }
    }

    /// The grid barrier: each block's first thread adds to a counter, and waits for its top bit to
    /// flip.
    #[inline(always)]
    fn join_grid(self, site: Site) {
        const PHASE: u32 = 1 << 31;
        let (handle, blocks) = (self.pe.handle, thread::blocks() as u32);
        thread::sync_block();
        if blocks == 1 {
            return;
        }
        if thread::rank() == 0 {
            let counter = handle.control() + abi::grid_barrier(handle.stream());
            // The shares add up to the phase bit, so the counter never needs resetting.
            let share = if thread::block_rank() == 0 { PHASE - (blocks - 1) } else { 1 };
            // SAFETY: the counter is in the control block, and a stream runs one grid at a time.
            unsafe {
                let before = own::add_release(counter, share);
                let wait = WaitSite { topic: Topic::of(abi::Awaited::Grid), at: 0, site };
                let has_turned = || (own::load_acquire(counter) ^ before) & PHASE != 0;
                poll::watch(handle, wait, || has_turned().then_some(()), |_| {});
            }
        }
        thread::sync_block();
    }

    /// Delivers the group's earlier puts, signals and atomics before its later ones: `shmem_fence`.
    #[inline(always)]
    #[track_caller]
    pub fn fence(self) {
        self.order(Fence::AcquireRelease);
    }

    /// Completes the group's earlier transfers, signals and atomics: `shmem_quiet`.
    #[inline(always)]
    #[track_caller]
    pub fn quiet(self) {
        self.order(Fence::Sequential);
    }

    /// One thread's fence covers what the others did before they joined it, so only the first
    /// thread fences.
    #[inline(always)]
    #[track_caller]
    fn order(self, kind: Fence) {
        self.join();
        if self.rank() == 0 {
            arch::fence(kind);
            proxy::order(self.pe.handle, matches!(kind, Fence::Sequential));
        }
        self.join();
    }
}
