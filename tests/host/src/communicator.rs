//! A job inside a program that has started Open MPI itself.

use symheap::{Builder, Host, Op, Start};
use symheap_core::bootstrap::{foreign, mpi};

/// Each process runs a job on `MPI_COMM_SELF`, and then all run one on `MPI_COMM_WORLD`.
pub fn main(pes: usize) -> symheap::Result<()> {
    let _running = mpi::start()?;
    for name in [c"ompi_mpi_comm_self", c"ompi_mpi_comm_world"] {
        let comm = foreign::find(name).expect("it is Open MPI");
        // SAFETY: in Open MPI, this address is a valid `MPI_Comm`, and `comm` outlives the job.
        let start = unsafe { Start::communicator((&raw const comm).cast()) };
        Builder::new().start(start).run(pes, |ctx| {
            let count = ctx.world().alloc_from::<usize, Host>(&[1])?;
            ctx.world().reduce(&count, &count, Op::Sum)?;
            println!("PE {} counts {:?}", ctx.my_pe(), count.to_vec()?);
            Ok(())
        })?;
        assert!(mpi::is_running(), "the job has finalised an MPI that it did not start");
    }
    Ok(())
}
