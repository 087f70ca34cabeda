//! The calling PE: queries, addresses of peers, and single elements.

use core::marker::PhantomData;
use core::panic::Location;

use bytemuck::Pod;

use crate::abi::{Fault, Handle};
use crate::arch::{self, Posted, Relaxed};
use crate::membership::is_outsider;
use crate::observe::Traffic;
use crate::peer::{Direct, Path, Peer, with_path};
use crate::{Route, Slot, Span, Team, View, World, fault, poll};

/// The PE that a kernel runs on: the first argument of every kernel.
///
/// Its calls are made by one thread. PE numbers are those of the world, or after
/// [`with`](Self::with) those of a context's team.
#[derive(Clone, Copy)]
pub struct Pe<R = World> {
    pub(crate) handle: Handle,
    pub(crate) route: R,
    pub(crate) in_kernel: PhantomData<*const ()>,
}

impl Pe {
    /// The team of all PEs.
    #[inline(always)]
    pub fn world(self) -> Team {
        Team::world(self.handle)
    }

    /// This PE, with its one-sided calls and those of its groups made on `ctx`.
    #[inline(always)]
    pub fn with<R: Route>(self, ctx: R) -> Pe<R> {
        Pe { handle: self.handle, route: ctx, in_kernel: PhantomData }
    }
}

impl<R: Route> Pe<R> {
    /// This PE's number: `shmem_my_pe`.
    #[inline(always)]
    pub fn my_pe(self) -> usize {
        self.route.team(self.handle).my_pe()
    }

    /// PEs in the job, or in the context's team: `shmem_n_pes`.
    #[inline(always)]
    pub fn n_pes(self) -> usize {
        self.route.team(self.handle).n_pes()
    }

    /// PE `pe`'s part of `view`, if it has one and plain loads and stores reach it: `shmem_ptr`.
    /// They reach the host heaps of this node, and the device heaps of its GPUs with peer access.
    #[inline(always)]
    #[track_caller]
    pub fn ptr<T: Pod>(self, view: View<T>, pe: usize) -> Option<Span<T>> {
        arch::note_call(Location::caller());
        // SAFETY: every member of the buffer's team has it mapped at the same offset in its
        // segment.
        let span = |at: usize| unsafe { Span::from_raw_parts(at as *mut T, view.len()) };
        if let Some(at) = self.route.mapped(self.handle, view.at, pe) {
            return Some(span(at));
        }
        core::hint::cold_path();
        let peer = self.peer(view.at, pe, Traffic::NONE);
        let (handle, team) = (self.handle, self.route.team(self.handle));
        let lacks_it = handle.has_team_blocks()
            && !view.is_empty()
            && is_outsider(handle, view.at, team.member(handle, pe as u32) as usize);
        (!peer.is_proxied() && !lacks_it).then(|| span(peer.at))
    }

    /// Writes one element on PE `pe`: `shmem_p`.
    #[inline(always)]
    #[track_caller]
    pub fn p<T: Pod>(self, dst: Slot<T>, value: T, pe: usize) {
        arch::note_call(Location::caller());
        if let Some(at) = self.route.mapped(self.handle, dst.at, pe) {
            arch::hot_path();
            // SAFETY: a `Slot` is an aligned `T` on every PE, and a `Pod` has no padding.
            return unsafe { Direct(at).write::<Posted<Relaxed>, T>(self.handle, value) };
        }
        arch::cold_path();
        let peer = self.peer(dst.at, pe, Traffic::sent(size_of::<T>()));
        // SAFETY: a `Slot` is an aligned `T` on every PE, and a `Pod` has no padding.
        with_path!(peer, |path| unsafe { path.write::<Posted<Relaxed>, T>(self.handle, value) })
    }

    /// Reads one element on PE `pe`: `shmem_g`.
    #[inline(always)]
    #[track_caller]
    pub fn g<T: Pod>(self, src: Slot<T>, pe: usize) -> T {
        let peer = self.peer(src.at, pe, Traffic::fetched(size_of::<T>()));
        poll::checkpoint(self.handle);
        // SAFETY: a `Slot` is an aligned `T` on every PE, and any bits are a `Pod`.
        with_path!(peer, |path| unsafe { path.read(self.handle) })
    }

    /// Ends every PE of the job with `status`: `shmem_global_exit`.
    #[inline(always)]
    #[track_caller]
    pub fn global_exit(self, status: i32) -> ! {
        fault::raise(Fault::Exit, status as usize, 0, Location::caller())
    }

    /// Resolves this PE's symmetric address `at` on PE `pe`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn peer(self, at: usize, pe: usize, traffic: Traffic) -> Peer {
        arch::note_call(Location::caller());
        self.route.peer(self.handle, at, pe, traffic)
    }
}
