//! The table of space handles.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Mutex};

use symheap_abi::{Space, Team};
use symheap_core::heap::Heap;

/// The spaces that the program has created, each with the handle of the team created with it.
#[derive(Default)]
pub struct Spaces {
    pub entries: Mutex<BTreeMap<Space, (Arc<Heap>, Team)>>,
    /// Counts the spaces that were ever created, and so gives the next handle.
    pub made: AtomicI32,
}
