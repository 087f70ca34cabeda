//! Threads that do work for others: the GPU proxy, and the handler of requests from other nodes.

pub(crate) mod network;
pub mod proxy;
