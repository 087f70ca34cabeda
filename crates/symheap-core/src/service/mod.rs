//! Threads that do work for others: the GPU proxy, and the handlers of requests from other nodes and
//! from other PEs of this node.

mod delivery;
pub(crate) mod network;
pub(crate) mod peer;
pub mod proxy;
mod runs;
