//! The untyped runtime under symheap's Rust, C and Python interfaces.
//!
//! It works on addresses and bytes. Programs use the `symheap` crate instead: this crate's API
//! changes with every version.
//!
//! # Layers
//!
//! Each module uses only those below it in this table. `cargo xtask layers` checks that.
//!
//! | module | job | start at |
//! |---|---|---|
//! | [`init`] | joining and leaving a job; installs the services | [`Pe::start`](pe::Pe::start) |
//! | `service` | the GPU proxy, and the handlers of requests from other nodes | |
//! | [`ops`] | put, get, atomics, waits, allocation, team creation and collectives | [`ops::Transfer`] |
//! | [`pe`] | the state of a PE, of its process and of its GPU | [`pe::Pe`] |
//! | [`gpu`] | the GPU traits, with a CUDA backend and an emulator | [`gpu::Backend`] |
//! | [`heap`] | symmetric heaps | [`heap::Heap`] |
//! | [`team`] | teams, and the message exchange under host collectives | [`team::Exchange`] |
//! | [`bootstrap`], [`transport`] | how processes find each other; the network. Neither uses the other | [`bootstrap::Membership`] |
//! | [`hang`] | the watchdog, deadlock proofs and hang reports | [`hang::activities`] |
//! | [`job`] | the memory that a node's PEs share: failures, waits and traces | [`job::Job`] |
//! | [`base`] | errors, settings, sets of PEs, and CPU copies and reductions | [`Error`] |
//!
//! Where a lower layer needs a higher one, it declares a small interface that the higher one
//! supplies, such as [`heap::Owner`] or [`pe::DeviceObserver`].
//!
//! # Terms
//!
//! - A *PE* (processing element) is one participant of a *job*: a process or a thread.
//! - A *node* is a set of PEs that share memory. A PE on another node is *remote*, which
//!   [`Job::is_remote`](job::Job::is_remote) alone decides.
//! - A *window* is an address range with an equal *segment* for each PE of the node. The host and the
//!   device space have one each.
//! - A *block* is a symmetric allocation. It has the same offset in each member's segment, and is
//!   backed by *chunks* of physical memory.
//! - A *symmetric address* is an address in the calling PE's own segment. [`Pe::on`](pe::Pe::on)
//!   translates it to another PE.

// `#[kernel]` expands to paths under `symheap::device`, and the built-in kernel uses it.
extern crate self as symheap;

pub mod base;
pub mod bootstrap;
pub mod gpu;
pub mod hang;
pub mod heap;
pub mod init;
pub mod job;
pub mod ops;
pub mod pe;
mod service;
pub mod team;
pub mod transport;

pub use base::error::{Error, ErrorKind, Result};
pub use base::lock;
pub use base::stdio::say;
use symheap_device as device;
