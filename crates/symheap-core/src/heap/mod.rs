//! Symmetric heaps. A block has the same offset in the segments of all members of its team.

mod agree;
mod allocation_table;
mod borrowed;
mod chunks;
mod file;
mod growth;
mod pool;
mod ranges;
mod red_zones;
mod release;
mod reserve;
mod team_blocks;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use allocation_table::AllocationTable;
use chunks::Chunks;
pub(crate) use file::FileBacking;
pub(crate) use pool::Pool;
use ranges::Ranges;
use release::Cache;
pub(crate) use release::Reason;
use symheap_device::abi::Call;
pub use team_blocks::TeamBlocks;

use crate::base::Reach;
use crate::base::members::{Members, PeSet};
use crate::job::ReachTable;
use crate::team::Exchange;
use crate::{Result, lock};

/// Blocks start on multiples of this, as `cudaMalloc`'s do.
pub const ALIGN: usize = 256;
/// Memory is mapped in multiples of this: a GPU's large page.
pub const GRANULE: usize = 2 << 20;
/// A block of at least this size shares no granule with another. A heap also grows at most this far
/// ahead of need.
const LARGE: usize = 32 << 20;

/// A PE, and a range of whole chunks in its segment.
pub type Extent = (usize, Range<usize>);

/// Provides physical memory for this PE's segment, in chunks of whole granules.
pub(crate) trait Backing: Send + Sync {
    /// Guarantees `bytes` from the offset `start`. Returns the chunk, if that has acquired one.
    fn reserve(&self, start: usize, bytes: usize) -> Result<Option<Range<usize>>>;
    /// Gets memory for `offsets`, which have none, and returns its chunks.
    fn acquire(&self, offsets: Range<usize>) -> Result<Vec<Range<usize>>>;
    /// Does the same for a part of the control block, of which little is touched and nothing released.
    fn acquire_control(&self, offsets: Range<usize>) -> Result<Vec<Range<usize>>> {
        self.acquire(offsets)
    }
    /// Whether blocks are registered with the GPU one by one.
    fn is_registered(&self) -> bool {
        false
    }
    /// Collective over the PEs of the `extents`, which are on this node. Maps all the extents.
    fn connect(&self, extents: &[Extent]) -> Result<()>;
    /// The address of `offset` on each PE of the node, if the host can access the heap.
    fn instances(&self, _offset: usize) -> Vec<usize> {
        Vec::new()
    }
    /// Unmaps a chunk, and if it is this PE's, gives it back to the system.
    ///
    /// # Safety
    /// No PE uses it.
    unsafe fn release(&self, chunk: &Extent);
    /// Maps the program's allocation at `from` a second time, at `offsets`.
    fn borrow(&self, _from: usize, _offsets: Range<usize>) -> Result<()> {
        crate::bail!(Unavailable, "only a real GPU's memory can be made symmetric")
    }
    /// Collective, after all members have called [`borrow`](Self::borrow). Maps the allocations at
    /// `offset` of the other `members`, which are on this node.
    fn share_borrowed(&self, _members: &Members, _offset: usize) -> Result<()> {
        Ok(())
    }
    /// Unmaps the borrowed allocations at `offset`.
    fn give_back(&self, _offset: usize) {}
}

/// What a heap needs from its PE in order to register and release memory.
pub trait Owner {
    /// Registers the chunk at `offsets` with the NIC, if that is done ahead of its use. Returns its keys.
    fn export(&self, heap: &Heap, offsets: &Range<usize>) -> Vec<u64>;
    /// Keeps the keys that a PE on another node has [exported](Self::export).
    fn learn_keys(&self, keys: &[u64]);
    /// The size of the ranges in which the network may have registered the memory of `heap`.
    fn registration_unit(&self, heap: &Heap) -> usize;
    /// Whether all work on the PE's GPU, whoever launched it, ends within a moment.
    fn gpu_falls_idle(&self) -> bool;
    /// Deregisters a chunk that is being released from this process's GPUs and from the network.
    fn detach(&self, heap: &Heap, chunk: &Extent);
}

/// What an allocation asks for. All members ask for the same.
#[derive(Clone, Copy)]
pub struct Request {
    /// The number of elements.
    pub count: usize,
    /// The size of an element.
    pub size: usize,
    /// The alignment of the block.
    pub align: usize,
}

/// One symmetric allocation.
#[derive(Clone)]
pub struct Block {
    /// Its addresses in this PE's segment.
    pub addresses: Range<usize>,
    /// The PEs that have it.
    pub members: PeSet,
    /// Tells it from earlier blocks at the same offset. It is 0 until all members have the block.
    serial: u64,
    /// How many members have retired it.
    retired: usize,
    origin: Origin,
}

/// Who allocated a block's memory. It fills a word, since padding slows down every move of a [`Block`].
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
enum Origin {
    Heap,
    Program,
}

impl Block {
    /// Whether the program allocated its memory.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.origin == Origin::Program
    }

    fn new(addresses: Range<usize>, members: PeSet) -> Self {
        Self { addresses, members, serial: 0, retired: 0, origin: Origin::Heap }
    }
}

#[derive(Default)]
struct State {
    free: Ranges,
    /// By offset.
    blocks: BTreeMap<usize, Block>,
    /// The offset and serial of each block that this PE has retired but not yet reported, keyed by
    /// the block's members.
    retiring: BTreeMap<PeSet, Vec<u64>>,
    serial: u64,
    /// Freed ranges that are not reused yet, so that checks catch a stale pointer.
    quarantine: VecDeque<Range<usize>>,
    chunks: Chunks,
    /// The bytes in blocks, not counting borrowed ones.
    allocated: usize,
    /// The bytes of the chunks that lie below the heap's start, and hold the control block.
    control: usize,
    cache: Cache,
    /// Whether a block has ever been placed in the upper half, as [`Heap::start_for`] does.
    is_split: bool,
}

/// One PE's part of the heap of a memory space.
pub struct Heap {
    /// What messages call the heap.
    pub name: &'static str,
    /// Whether it is in GPU memory.
    pub on_device: bool,
    /// The address of this PE's segment.
    pub segment: usize,
    offsets: Range<usize>,
    backing: Box<dyn Backing>,
    state: Mutex<State>,
    /// Held while memory is acquired.
    growing: Mutex<()>,
    /// Whether a block has ever been retired. Until then, as in most C programs, allocating skips a lock.
    retires: AtomicBool,
    allocation_table: Option<Arc<AllocationTable>>,
    team_blocks: Arc<TeamBlocks>,
    /// Whether it is the heap of a space that the program created, which has a fixed size.
    is_pool: bool,
    /// In the device heap, says whose memory can be mapped.
    reach: Option<Arc<ReachTable>>,
}

impl Heap {
    /// Creates a default heap at `offsets` of `segment`. It records its blocks in the PE's
    /// `allocation_table`, if there is one.
    pub(crate) fn new(
        on_device: bool,
        segment: usize,
        offsets: Range<usize>,
        backing: Box<dyn Backing>,
        allocation_table: &Option<Arc<AllocationTable>>,
        team_blocks: &Arc<TeamBlocks>,
    ) -> Self {
        let free = Ranges::new(offsets.clone(), backing.is_registered());
        Self {
            name: if on_device { "device" } else { "host" },
            on_device,
            segment,
            offsets,
            backing,
            state: Mutex::new(State { free, ..State::default() }),
            growing: Mutex::default(),
            retires: false.into(),
            allocation_table: allocation_table.clone(),
            team_blocks: Arc::clone(team_blocks),
            is_pool: false,
            reach: None,
        }
    }

    /// Makes the heap map only the memory of the PEs that this one's GPU can `reach`.
    pub(crate) fn within(self, reach: &Arc<ReachTable>) -> Self {
        Self { reach: Some(Arc::clone(reach)), ..self }
    }

    /// The members of `exchange` with which this PE shares mappings of the heap, including itself.
    fn mapped_members(&self, exchange: &Exchange) -> Members {
        let is_mapped =
            |&pe: &usize| self.reach.as_ref().is_none_or(|reach| reach.to(pe) >= Reach::Mapped);
        exchange.channel.local().pes().iter().copied().filter(is_mapped).collect()
    }

    /// Whether each block is followed by a gap, and is quarantined when freed. A fixed-size space
    /// has no room for that.
    fn has_guard_gaps(&self) -> bool {
        self.allocation_table.is_some() && !self.is_pool
    }

    /// The addresses that blocks can have.
    pub fn addresses(&self) -> Range<usize> {
        self.segment + self.offsets.start..self.segment + self.offsets.end
    }

    /// The block that holds the address `at`.
    pub fn block_at(&self, at: usize) -> Option<Block> {
        let state = lock(&self.state);
        let (_, block) = state.blocks.range(..=at.wrapping_sub(self.segment)).next_back()?;
        block.addresses.contains(&at).then(|| block.clone())
    }

    /// The blocks that all their members have.
    pub fn blocks(&self) -> Vec<Block> {
        lock(&self.state).blocks.values().filter(|block| block.serial != 0).cloned().collect()
    }

    /// The block that starts at `at`, and whether this PE wants the members to
    /// [shrink](Self::release_idle) the heap once they have freed it.
    #[inline(always)]
    pub(crate) fn block_to_free(&self, owner: &dyn Owner, at: usize) -> Option<(Block, bool)> {
        let (state, offset) = (&mut *lock(&self.state), at.wrapping_sub(self.segment));
        let block = state.blocks.get(&offset)?.clone();
        let offsets = offset..offset + block.addresses.len();
        let shrinks =
            !block.is_borrowed() && self.has_surplus(state, owner, &block.members, &offsets);
        Some((block, shrinks))
    }

    /// Frees the block at `at`, which all its members are done with.
    pub fn free(&self, at: usize) {
        let released = self.release(&mut lock(&self.state), at - self.segment);
        if released.is_some_and(|block| block.is_borrowed()) {
            self.backing.give_back(at - self.segment);
        }
    }

    /// Records that this PE is done with the block at `at`, without a collective call. Members
    /// report retired blocks in later allocations by teams that include them all, and the block is
    /// freed once all have.
    pub fn retire(&self, at: usize) {
        let (State { blocks, retiring, .. }, offset) = (&mut *lock(&self.state), at - self.segment);
        let Block { members, serial, .. } = &blocks[&offset];
        retiring.entry(members.clone()).or_default().extend([offset as u64, *serial]);
        self.retires.store(true, Ordering::Relaxed);
    }

    /// Takes the retired blocks that can be reported to `members`, as (offset, serial) pairs.
    pub fn take_retired(&self, members: &Members) -> Vec<u64> {
        if !self.retires.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let retiring = &mut lock(&self.state).retiring;
        let told = retiring.extract_if(.., |owners, _| members.set().covers(owners));
        told.flat_map(|(_, blocks)| blocks).collect()
    }

    /// Undoes [`take_retired`](Self::take_retired), if the members were not told after all.
    pub fn retire_again(&self, retired: &[u64]) {
        retired.iter().step_by(2).for_each(|&offset| self.retire(self.segment + offset as usize));
    }

    /// Counts the retirements in each member's message, after its first `skip` words, and frees the
    /// blocks that all members have retired.
    fn settle(&self, members: &Members, messages: &[Vec<u64>], skip: usize) {
        let mut state = lock(&self.state);
        for (&pe, message) in members.pes().iter().zip(messages) {
            for &[offset, serial] in message[skip..].as_chunks().0 {
                let Some(block) = state.blocks.get_mut(&(offset as usize)) else { continue };
                block.retired += usize::from(block.serial == serial && block.members.contains(pe));
                if block.retired == block.members.count() {
                    self.release(&mut state, offset as usize);
                }
            }
        }
    }

    /// Collective over all PEs that have the heap. Gives back every chunk that has no block, and
    /// returns their size.
    pub(crate) fn trim(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        retired: &[u64],
    ) -> Result<usize> {
        self.settle(exchange.members(), &exchange.all_gather(Call::Trim, retired)?, 0);
        self.release_idle(owner, exchange, Call::Trim, Reason::Trim)
    }

    #[inline(always)]
    fn release(&self, state: &mut State, offset: usize) -> Option<Block> {
        let block = state.blocks.remove(&offset)?;
        let offsets = offset..offset + block.addresses.len();
        self.allocation_table.iter().for_each(|table| table.remove(block.addresses.clone(), true));
        self.poison(block.addresses.clone(), false);
        self.team_blocks.remove(&block.addresses);
        state.allocated -= if block.is_borrowed() { 0 } else { offsets.len() };
        match block {
            Block { origin: Origin::Program, .. } => {}
            Block { serial: 1.., .. } if self.has_guard_gaps() => state.quarantine(offsets),
            _ => state.free.give_back(offsets),
        }
        Some(block)
    }
}

impl State {
    fn quarantine(&mut self, offsets: Range<usize>) {
        const MOST_BLOCKS: usize = 1024;
        const MOST_BYTES: usize = 256 << 20;
        self.quarantine.push_back(offsets);
        let mut bytes: usize = self.quarantine.iter().map(Range::len).sum();
        while (self.quarantine.len() > MOST_BLOCKS || bytes > MOST_BYTES)
            && let Some(oldest) = self.quarantine.pop_front()
        {
            bytes -= oldest.len();
            self.free.give_back(oldest);
        }
    }
}
