//! Memory spaces that the program creates. Each is one block of a default heap, with a heap of its
//! own inside.

use std::ops::Range;
use std::sync::Arc;

use super::{Backing, Extent, Heap};
use crate::base::members::PeSet;
use crate::{Error, Result, lock};

/// The backing of such a space. Its block returns to the parent heap when all members have dropped
/// their pool.
pub struct Pool {
    parent: Arc<Heap>,
    addresses: Range<usize>,
    bound: bool,
}

impl Pool {
    /// Creates the heap inside the block at `addresses`, which `members` have. `bound` says whether
    /// the block was [bound](Self::bind) to a NUMA node.
    pub fn heap(parent: Arc<Heap>, addresses: Range<usize>, members: PeSet, bound: bool) -> Heap {
        let (on_device, segment) = (parent.on_device, parent.segment);
        let offsets = addresses.start - segment..addresses.end - segment;
        // In the allocation table, the space's own blocks replace the enclosing one.
        let (table, team_blocks) =
            (parent.allocation_table.clone(), Arc::clone(&parent.team_blocks));
        table.iter().for_each(|table| table.remove(addresses.clone(), false));
        let backing = Box::new(Self { parent, addresses, bound });
        let heap = Heap::new(on_device, segment, offsets.clone(), backing, &table, &team_blocks);
        lock(&heap.state).chunks.insert(offsets, members);
        Heap { name: "space's", is_pool: true, ..heap }
    }

    /// Makes the untouched pages of `range` come from NUMA node `node`, or with `None` from any.
    pub fn bind(range: &Range<usize>, node: Option<usize>) -> Result<()> {
        let mut mask = [0u64; 16];
        if let Some(node) = node.filter(|node| node / 64 < mask.len()) {
            mask[node / 64] = 1 << (node % 64);
        }
        let policy = if node.is_some() { libc::MPOL_BIND } else { libc::MPOL_DEFAULT };
        let bits = 8 * size_of_val(&mask) + 1;
        // SAFETY: `mbind` changes only where pages come from, and reads no more than `mask` holds.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, range.start, range.len(), policy, mask.as_ptr(), bits, 0)
        };
        if status != 0 {
            let doing = format!("take memory from NUMA node {}", node.unwrap_or(0));
            return Err(Error::system(&doing)(std::io::Error::last_os_error()));
        }
        Ok(())
    }
}

/// The pool is one chunk, which all members have mapped from the start.
impl Backing for Pool {
    fn reserve(&self, _: usize, _: usize) -> Result<Option<Range<usize>>> {
        Ok(None)
    }

    fn acquire(&self, _: Range<usize>) -> Result<Vec<Range<usize>>> {
        Ok(Vec::new())
    }

    fn connect(&self, _: &[Extent]) -> Result<()> {
        Ok(())
    }

    unsafe fn release(&self, _: &Extent) {}
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.bound {
            let _ = Self::bind(&self.addresses, None);
        }
        self.parent.retire(self.addresses.start);
    }
}
