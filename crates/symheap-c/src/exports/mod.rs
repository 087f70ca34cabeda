//! The functions that the generated C source and the Python module call.

mod allocation_ref;
mod amo;
mod collective;
mod context;
mod embed;
mod foreign;
mod memory;
mod nvshmem;
mod process;
mod refusal;
mod rma;
mod setup;
mod space;
mod stream;
mod team;
mod wait;
