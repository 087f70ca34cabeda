//! The ways in which processes find each other by themselves.

use std::ffi::c_void;

use crate::{Result, Tcp, UniqueId};
use symheap_core::bootstrap::mpi::{self, Started};
use symheap_core::bootstrap::rendezvous::Rendezvous;

/// How a job's processes meet: see [`Builder::start`](crate::Builder::start). Each may have several
/// PEs, which are numbered after those of the processes before it.
#[derive(Debug)]
pub struct Start(Way);

#[derive(Debug)]
enum Way {
    Mpi,
    Communicator(*const c_void),
    UniqueId(UniqueId, usize, usize),
    Tcp(Tcp),
}

impl Start {
    /// They are those of `MPI_COMM_WORLD`. If the program has not started MPI, the job does, and
    /// finalises it at its end. MPI starts only once, so a program with several such jobs starts it itself.
    pub fn mpi() -> Self {
        Self(Way::Mpi)
    }

    /// They are those of a communicator.
    ///
    /// # Safety
    /// `comm` points at an `MPI_Comm` until the job has started.
    pub unsafe fn communicator(comm: *const c_void) -> Self {
        Self(Way::Communicator(comm))
    }

    /// This is process `rank` of the `size` that have `id`, which was made on the machine of the first.
    pub fn unique_id(id: UniqueId, rank: usize, size: usize) -> Self {
        Self(Way::UniqueId(id, rank, size))
    }

    /// They meet at the address of the first node.
    pub fn tcp(tcp: Tcp) -> Self {
        Self(Way::Tcp(tcp))
    }

    pub(super) fn open(self) -> Result<(Rendezvous, Option<Started>)> {
        let started = if let Way::Mpi = self.0 { mpi::start()? } else { None };
        let rendezvous = match self.0 {
            Way::Mpi => mpi::of_world(),
            // SAFETY: the contract of `communicator`.
            Way::Communicator(comm) => unsafe { mpi::of_communicator(comm) },
            Way::UniqueId(id, rank, size) => Rendezvous::new(&id, rank as isize, size as isize),
            Way::Tcp(tcp) => tcp.rendezvous(),
        };
        Ok((rendezvous?, started))
    }
}
