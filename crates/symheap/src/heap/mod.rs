//! Symmetric heaps. Every PE runs the same allocator on the same requests, so a block has the
//! same offset in every slot.

mod file;

use std::collections::BTreeMap;
use std::ops::Range;

pub use file::FileBacking;
use range_alloc::RangeAllocator;

use crate::error::{Bytes, bail};
use crate::exchange::{Call, Exchange};
use crate::{Error, ErrorKind, Result};

/// Blocks start on multiples of this, as `cudaMalloc`'s do.
pub const ALIGN: usize = 256;
/// Memory is mapped in multiples of this: a GPU's large page.
pub const GRANULE: usize = 2 << 20;
/// A heap doubles until it has this much, and then grows by at least this much.
const LARGEST_STEP: usize = 256 << 20;

/// Physical memory for a window. A range is one of offsets within a slot.
pub trait Backing: Send {
    /// Gets memory for this PE's slot.
    fn acquire(&mut self, range: Range<usize>) -> Result<()>;
    /// Collective, once all PEs have acquired: makes the range reachable in all slots.
    fn connect(&mut self, range: Range<usize>) -> Result<()>;
    /// Undoes as much of both as was done.
    fn release(&mut self, range: Range<usize>);
}

struct Block {
    bytes: usize,
    /// PEs that are done with it.
    retired: usize,
}

/// One PE's copy of the state of a space's heap.
pub struct Heap {
    name: &'static str,
    backing: Box<dyn Backing>,
    allocator: RangeAllocator<usize>,
    blocks: BTreeMap<usize, Block>,
    /// Where each mapped chunk ends. The first holds the control block.
    chunk_ends: Vec<usize>,
}

impl Heap {
    /// Collective. A heap in slots of `slot_bytes` that begin with a control block.
    pub fn new(
        world: &mut Exchange,
        name: &'static str,
        backing: Box<dyn Backing>,
        control_bytes: usize,
        slot_bytes: usize,
    ) -> Result<Self> {
        let allocator = RangeAllocator::new(control_bytes.next_multiple_of(ALIGN)..slot_bytes);
        let mut heap =
            Self { name, backing, allocator, blocks: BTreeMap::new(), chunk_ends: Vec::new() };
        heap.map(world, Call::Init, control_bytes.next_multiple_of(GRANULE))?;
        Ok(heap)
    }

    fn mapped(&self) -> usize {
        self.chunk_ends.last().copied().unwrap_or(0)
    }

    /// Collective. Notes the blocks that each PE has `retired`, and frees those that all have.
    /// Returns each PE's `request`.
    fn settle(
        &mut self,
        world: &mut Exchange,
        call: Call,
        request: [u64; 2],
        retired: &[u64],
    ) -> Result<Vec<[u64; 2]>> {
        let all = world.all_gather(call, &[&request[..], retired].concat())?;
        for offset in all.iter().flat_map(|message| &message[2..]).map(|&offset| offset as usize) {
            let Some(block) = self.blocks.get_mut(&offset) else { continue };
            block.retired += 1;
            if block.retired == all.len() {
                self.allocator.free_range(offset..offset + block.bytes);
                self.blocks.remove(&offset);
            }
        }
        Ok(all.iter().map(|message| [message[0], message[1]]).collect())
    }

    /// Collective. The offset of a mapped block for `len` elements of `size` bytes.
    pub fn allocate(
        &mut self,
        world: &mut Exchange,
        call: Call,
        len: usize,
        size: usize,
        retired: &[u64],
    ) -> Result<usize> {
        let requests = self.settle(world, call, [len as u64, size as u64], retired)?;
        if let Some(other) = requests.iter().position(|request| *request != requests[0]) {
            let [a, b] = [0, other].map(|pe| {
                format!(
                    "PE {pe} asks for {} elements of {} bytes",
                    requests[pe][0], requests[pe][1]
                )
            });
            bail!(Invalid, "a symmetric buffer has one size, but {a} and {b}");
        }
        let bytes = len as u128 * size as u128;
        self.place(world, call, bytes).map_err(|cause| {
            if cause.kind() != ErrorKind::OutOfMemory {
                return cause;
            }
            let used = self.blocks.values().map(|block| block.bytes as u128).sum();
            let (name, asked, used, mapped) =
                (self.name, Bytes(bytes), Bytes(used), Bytes(self.mapped() as u128));
            let message = format!(
                "the {name} heap cannot grow for {asked} on each PE \
                     ({used} in use, {mapped} mapped): {}",
                cause.message()
            );
            cause.pe().into_iter().fold(Error::new(ErrorKind::OutOfMemory, message), Error::on)
        })
    }

    fn place(&mut self, world: &mut Exchange, call: Call, bytes: u128) -> Result<usize> {
        let limit = self.allocator.initial_range().end;
        let rounded = (bytes.clamp(1, limit as u128) as usize).next_multiple_of(ALIGN);
        let Ok(range) = self.allocator.allocate_range(rounded) else {
            bail!(OutOfMemory, "a PE's heap ends at {}", Bytes(limit as u128));
        };
        if range.end > self.mapped() {
            let needed = range.end.next_multiple_of(GRANULE);
            let generous = (self.mapped() + self.mapped().min(LARGEST_STEP)).clamp(needed, limit);
            let grown = match self.map(world, call, generous) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && generous > needed => {
                    self.map(world, call, needed)
                }
                result => result,
            };
            grown.inspect_err(|_| self.allocator.free_range(range.clone()))?;
        }
        self.blocks.insert(range.start, Block { bytes: rounded, retired: 0 });
        Ok(range.start)
    }

    /// Collective. Maps a chunk up to `end` on every PE, or on none.
    fn map(&mut self, world: &mut Exchange, call: Call, end: usize) -> Result<()> {
        let range = self.mapped()..end;
        let mapped = world
            .agree(call, self.backing.acquire(range.clone()))
            .and_then(|()| world.agree(call, self.backing.connect(range.clone())));
        if mapped.is_err() {
            self.backing.release(range);
            // A retry needs the memory that the others hold.
            world.barrier(call)?;
        }
        mapped.map(|()| self.chunk_ends.push(end))
    }

    /// Collective. Unmaps the chunks above the last block, and returns their size.
    pub fn trim(&mut self, world: &mut Exchange, retired: &[u64]) -> Result<usize> {
        self.settle(world, Call::Trim, [0; 2], retired)?;
        let (before, used) =
            (self.mapped(), self.blocks.last_key_value().map_or(0, |(at, block)| at + block.bytes));
        while self.chunk_ends.len() > 1 && self.chunk_ends[self.chunk_ends.len() - 2] >= used {
            let end = self.mapped();
            self.chunk_ends.pop();
            self.backing.release(self.mapped()..end);
        }
        world.barrier(Call::Trim)?;
        Ok(before - self.mapped())
    }
}
