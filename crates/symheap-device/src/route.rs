//! From a PE's number to its address: for the world, and for the two kinds of context.

use crate::abi::{self, Fault, Handle};
use crate::fault::require;
use crate::membership::require_member;
use crate::observe::Traffic;
use crate::sealed::Sealed;
use crate::{Team, arch, proxy};

/// A peer's side of a symmetric address.
#[derive(Clone, Copy)]
pub struct Peer {
    /// Its address, or on another machine its [`place`](proxy::place).
    pub at: usize,
    pub is_remote: bool,
}

impl Peer {
    #[inline(always)]
    pub fn in_segment(handle: Handle, at: usize, slot: u32) -> Self {
        Self { at: handle.on(slot, at), is_remote: false }
    }

    /// In any job. The host counts the traffic to other machines.
    #[inline(always)]
    #[track_caller]
    pub fn look_up(handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Self {
        let entry = handle.look_up(at, pe);
        require(entry.is_some(), Fault::NoSuchPe, pe, handle.world()[1] as usize);
        if !traffic.is_empty() {
            require_member(handle, at, pe);
        }
        let entry = entry.unwrap_or(0);
        if entry & abi::IS_REMOTE != 0 {
            return Self { at: proxy::place(at, pe), is_remote: true };
        }
        traffic.count(handle, entry as u8 as usize);
        Self::in_segment(handle, at, (entry as u8).into())
    }
}

/// What PE numbers are relative to: [`World`], a [`Ctx`] or a [`SharedCtx`].
pub trait Route: Copy + Sealed {
    #[doc(hidden)]
    fn team(self, handle: Handle) -> Team;
    /// PE `pe`'s side of this PE's symmetric address `at`.
    #[doc(hidden)]
    #[track_caller]
    fn peer(self, handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Peer;

    /// The [`peer`](Self::peer)'s address, if this GPU's atomics can update it. It may also say no if
    /// there is more to check, which leaves the usual case one branch: each is ten nanoseconds of an atomic.
    #[doc(hidden)]
    #[track_caller]
    #[inline(always)]
    fn direct(self, handle: Handle, at: usize, pe: usize) -> Option<usize> {
        let is_direct = !handle.is_host(at) & handle.has_peer_atomics();
        is_direct.then_some(self.peer(handle, at, pe, Traffic::NONE).at)
    }

    /// Whether the word at `at` is one whose atomics the host performs.
    #[doc(hidden)]
    #[inline(always)]
    fn is_in_host_space(self, handle: Handle, at: usize) -> bool {
        handle.is_host(at)
    }
}

/// The default context, whose PE numbers are the world's.
#[derive(Clone, Copy, Debug)]
pub struct World;

/// A context that the host made from a team. Use it through [`Pe::with`](crate::Pe::with).
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Ctx(Team);

/// A context whose PEs all reach each other's GPUs by loads and stores, as those of the team
/// `GpuShared` do. Its puts and gets have no test of reach, and no branch to find the peer.
///
/// A PE number out of range still ends the job, though the message has no line. A trace does not count
/// its traffic. Nor can it check that a peer has a buffer, so a launch fails unless all its PEs have
/// all the buffers among the kernel's arguments.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct SharedCtx(Team);

impl Ctx {
    #[doc(hidden)]
    pub fn new(team: Team) -> Self {
        Self(team)
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn world_number(self, handle: Handle, pe: usize) -> usize {
        require(pe < self.0.n_pes(), Fault::NoSuchMember, pe, self.0.n_pes());
        self.0.member(handle, pe as u32) as usize
    }
}

impl SharedCtx {
    /// # Safety
    /// This PE is in the team, and loads and stores reach all members' GPUs.
    #[doc(hidden)]
    pub unsafe fn new(team: Team) -> Self {
        Self(team)
    }
}

impl Sealed for World {}
impl Route for World {
    #[inline(always)]
    fn team(self, handle: Handle) -> Team {
        Team::world(handle)
    }

    #[inline(always)]
    fn peer(self, handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Peer {
        if !handle.is_plain(pe) {
            core::hint::cold_path();
            return Peer::look_up(handle, at, pe, traffic);
        }
        Peer::in_segment(handle, at, pe as u32)
    }

    #[inline(always)]
    fn direct(self, handle: Handle, at: usize, pe: usize) -> Option<usize> {
        let is_usual =
            handle.is_usual_with_atomics() & (pe >> 32 == 0) & ((pe as u32) < handle.pes());
        // The address is worked out while the branch waits for its condition.
        (!handle.is_host(at) & is_usual).then_some(handle.on(pe as u32, at))
    }
}

impl Sealed for Ctx {}
impl Route for Ctx {
    #[inline(always)]
    fn team(self, _: Handle) -> Team {
        self.0
    }

    #[inline(always)]
    fn peer(self, handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Peer {
        World.peer(handle, at, self.world_number(handle, pe), traffic)
    }

    #[inline(always)]
    fn direct(self, handle: Handle, at: usize, pe: usize) -> Option<usize> {
        World.direct(handle, at, self.world_number(handle, pe))
    }
}

impl Sealed for SharedCtx {}
impl Route for SharedCtx {
    #[inline(always)]
    fn team(self, _: Handle) -> Team {
        self.0
    }

    /// For a bad number the abort word is the whole report, and the thread traps at once.
    #[inline(always)]
    fn peer(self, handle: Handle, at: usize, pe: usize, _: Traffic) -> Peer {
        let is_bad = pe >= self.0.n_pes();
        let number = pe.min((abi::ABORT_BY_CONTEXT as usize >> abi::ABORT_PE_BITS) - 1) as u32;
        let cause = abi::ABORT_BY_CONTEXT | number << abi::ABORT_PE_BITS | (handle.pe() + 1);
        // SAFETY: the control block holds the abort word's address.
        unsafe { arch::store_and_trap_if(is_bad, handle.control() + abi::ABORT_ADDRESS, cause) };
        let at = arch::moved(at, handle.distance(self.0.segments_to(handle, pe as u32)));
        Peer { at, is_remote: false }
    }
}
