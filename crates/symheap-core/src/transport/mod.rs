//! Communication between nodes. From the bottom up:
//!
//! | module | job |
//! |---|---|
//! | `interface` | the `Transport` trait: reliable, unordered messages and RMA |
//! | `ofi` | its implementation on libfabric |
//! | `nic` | the choice of a process's NIC |
//! | `wire` | the encoding of messages and their records |
//! | `regions` | registered memory, and the keys of peers |
//! | `operation`, `peer`, `protocol` | ordered, flow-controlled streams of records between processes |
//! | `net` | `Net`, the process's one instance of the protocol, and its progress thread |
//! | `one_sided`, `two_sided` | the calls of the initiator: put, get, atomics, quiet; send and receive |
//! | `dispatch` | the target's side, which passes requests to a `Handler` |

mod address;
mod dispatch;
mod interface;
mod net;
mod nic;
mod ofi;
mod one_sided;
mod operation;
mod peer;
mod protocol;
mod regions;
#[cfg(test)]
mod tests;
mod two_sided;
mod wire;

pub(crate) use address::REGION;
pub use address::RemoteAddr;
pub(crate) use dispatch::{Handler, MAX_BATCH, Request, Respond, Response};
pub(crate) use interface::Transport;
pub(crate) use net::Net;
pub(crate) use nic::Wishes;
pub(crate) use one_sided::{Local, Pending};
pub(crate) use regions::Export;
pub(crate) use wire::{Action, MAX_MESSAGE};
