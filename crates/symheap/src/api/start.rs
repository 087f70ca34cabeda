//! The methods by which processes find each other without symheap's launcher.

use std::ffi::c_void;

use symheap_core::bootstrap::mpi::{self, Started};
use symheap_core::bootstrap::rendezvous::Rendezvous;

use crate::{Result, Tcp, UniqueId};

/// How a job's processes find each other: see [`Builder::start`](crate::Builder::start). A process
/// may have several PEs, which are numbered after those of the processes before it.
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
    /// The job's processes are those of `MPI_COMM_WORLD`. If the program has not initialised MPI,
    /// the job does so, and finalises it at the end. MPI can be initialised only once, so a program
    /// that runs several such jobs must initialise it itself.
    pub fn mpi() -> Self {
        Self(Way::Mpi)
    }

    /// The job's processes are those of an MPI communicator.
    ///
    /// # Safety
    /// `comm` points at an `MPI_Comm` that stays valid until the job has started.
    pub unsafe fn communicator(comm: *const c_void) -> Self {
        Self(Way::Communicator(comm))
    }

    /// This process is number `rank` of the `size` processes that share `id`. The id must have been
    /// created on the node of rank 0.
    pub fn unique_id(id: UniqueId, rank: usize, size: usize) -> Self {
        Self(Way::UniqueId(id, rank, size))
    }

    /// The processes connect to the first node over TCP.
    pub fn tcp(tcp: Tcp) -> Self {
        Self(Way::Tcp(tcp))
    }

    pub(super) fn open(self) -> Result<(Rendezvous, Option<Started>)> {
        let started = if let Way::Mpi = self.0 { mpi::start()? } else { None };
        let rendezvous = match self.0 {
            Way::Mpi => mpi::of_world(),
            // SAFETY: `comm` points at a valid `MPI_Comm`, as `Start::communicator` requires.
            Way::Communicator(comm) => unsafe { mpi::of_communicator(comm) },
            Way::UniqueId(id, rank, size) => Rendezvous::new(&id, rank as isize, size as isize),
            Way::Tcp(tcp) => tcp.rendezvous(),
        };
        Ok((rendezvous?, started))
    }
}
