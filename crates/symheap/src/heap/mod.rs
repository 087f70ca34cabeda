//! Symmetric heaps. A block has the same offset in the slots of all members of its team.

mod agree;
mod borrowed;
mod file;
mod ledger;
mod pool;
mod ranges;
mod reserve;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use file::{FileBacking, discard};
pub use ledger::Ledger;
pub use pool::Pool;
use ranges::Ranges;
pub use reserve::reserve;
use symheap_device::abi::Call;

use crate::channel::Exchange;
use crate::members::{Members, PeSet};
use crate::{Result, lock};

/// Blocks start on multiples of this, as `cudaMalloc`'s do.
pub const ALIGN: usize = 256;
/// Memory is mapped in multiples of this: a GPU's large page.
pub const GRANULE: usize = 2 << 20;

/// Physical memory for this PE's slot, from the heap's start up to an offset that grows.
pub trait Backing: Send + Sync {
    /// How far this PE has memory.
    fn end(&self) -> usize;
    /// Gets memory up to `end`, as `sharers` PEs of this machine are doing.
    fn acquire(&self, end: usize, sharers: usize) -> Result<()>;
    /// Whether blocks are registered with the GPU one by one.
    fn is_registered(&self) -> bool {
        false
    }
    /// Whether this PE and the `members` reach each other's memory up to `end`.
    fn is_connected(&self, _members: &Members, _end: usize) -> bool {
        true
    }
    /// Collective, once all have acquired: makes that so.
    fn connect(&self, _members: &Members, _end: usize) -> Result<()> {
        Ok(())
    }
    /// Maps the program's allocation at `from` at `offsets` too.
    fn borrow(&self, _from: usize, _offsets: Range<usize>) -> Result<()> {
        crate::error::bail!(Unavailable, "only a real GPU's memory can be made symmetric")
    }
    /// Collective, once all have borrowed: maps the members' allocations at `offset`.
    fn share_borrowed(&self, _members: &Members, _offset: usize) -> Result<()> {
        Ok(())
    }
    /// Unmaps those.
    fn give_back(&self, _offset: usize) {}
    /// Lets go of what was acquired in vain, above `used`.
    fn undo(&self, _used: usize) {}
    /// Stops using memory that each PE is about to [`shrink`](Self::shrink) to its `used`.
    fn forget(&self, _used: &[(usize, usize)]) {}
    /// Gives back the memory above `used`.
    fn shrink(&self, used: usize);
}

/// What an allocation asks for. All members ask for the same.
#[derive(Clone, Copy)]
pub struct Request {
    pub count: usize,
    pub size: usize,
    pub align: usize,
}

#[derive(Clone)]
pub struct Block {
    /// In this PE's slot.
    pub addresses: Range<usize>,
    pub members: PeSet,
    /// Tells it from earlier blocks in the same place. It is 0 until all members have it.
    serial: u64,
    /// Members that have said that they are done with it.
    retired: usize,
    /// Whether its memory is the program's.
    pub is_borrowed: bool,
}

impl Block {
    fn new(addresses: Range<usize>, members: PeSet) -> Self {
        Self { addresses, members, serial: 0, retired: 0, is_borrowed: false }
    }
}

struct State {
    free: Ranges,
    /// By offset.
    blocks: BTreeMap<usize, Block>,
    /// By their members: the offset and the serial of each block that this PE is done with, and has
    /// not said so.
    retiring: BTreeMap<PeSet, Vec<u64>>,
    serial: u64,
    /// Freed ranges that are not used again yet, so that a stale pointer is found out.
    quarantine: VecDeque<Range<usize>>,
}

/// One PE's side of a space's heap.
pub struct Heap {
    pub name: &'static str,
    pub on_device: bool,
    /// The address of this PE's slot.
    pub slot: usize,
    offsets: Range<usize>,
    /// Memory up to here is never given back.
    kept: usize,
    backing: Box<dyn Backing>,
    state: Mutex<State>,
    /// Whether a block has ever been retired. Until then, as in most C programs, allocating skips a lock.
    retires: AtomicBool,
    ledger: Option<Arc<Ledger>>,
    /// Whether blocks have a gap behind them, and a quarantine. A space of a fixed size has no room.
    is_roomy: bool,
}

impl Heap {
    /// A heap at `offsets` of `slot`. What `backing` has acquired by now is kept for good.
    pub fn new(
        name: &'static str,
        on_device: bool,
        slot: usize,
        offsets: Range<usize>,
        backing: Box<dyn Backing>,
    ) -> Self {
        let free = Ranges::new(offsets.clone(), backing.is_registered());
        let (blocks, retiring, quarantine) = Default::default();
        let state = Mutex::new(State { free, blocks, retiring, serial: 0, quarantine });
        let kept = backing.end().max(offsets.start);
        Self {
            name,
            on_device,
            slot,
            offsets,
            kept,
            backing,
            state,
            retires: false.into(),
            ledger: None,
            is_roomy: false,
        }
    }

    /// The same heap, which keeps `ledger` if there is one.
    pub fn checked_by(self, ledger: &Option<Arc<Ledger>>) -> Self {
        Self { ledger: ledger.clone(), is_roomy: ledger.is_some(), ..self }
    }

    /// The addresses that blocks can have.
    pub fn addresses(&self) -> Range<usize> {
        self.slot + self.offsets.start..self.slot + self.offsets.end
    }

    /// The offset up to which it has memory.
    pub fn mapped(&self) -> usize {
        self.backing.end()
    }

    /// The block that holds the address `at`.
    pub fn block_at(&self, at: usize) -> Option<Block> {
        let state = lock(&self.state);
        let (_, block) = state.blocks.range(..=at.wrapping_sub(self.slot)).next_back()?;
        block.addresses.contains(&at).then(|| block.clone())
    }

    /// The blocks that all their members have.
    pub fn blocks(&self) -> Vec<Block> {
        lock(&self.state).blocks.values().filter(|block| block.serial != 0).cloned().collect()
    }

    /// Frees the block at `at`, which all its members are done with.
    pub fn free(&self, at: usize) {
        if self
            .release(&mut lock(&self.state), at - self.slot)
            .is_some_and(|block| block.is_borrowed)
        {
            self.backing.give_back(at - self.slot);
        }
    }

    /// Notes that this PE is done with the block at `at`. It is freed once all members have said
    /// so, in allocations of teams that have them all.
    pub fn retire(&self, at: usize) {
        let (State { blocks, retiring, .. }, offset) = (&mut *lock(&self.state), at - self.slot);
        let Block { members, serial, .. } = &blocks[&offset];
        retiring.entry(members.clone()).or_default().extend([offset as u64, *serial]);
        self.retires.store(true, Ordering::Relaxed);
    }

    /// The retired blocks to tell `members` of.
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
        retired.iter().step_by(2).for_each(|&offset| self.retire(self.slot + offset as usize));
    }

    /// Frees the blocks that all have now retired.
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

    /// Collective. Lets the members reach each other's memory up to the offset `end`.
    pub fn connect(&self, exchange: &mut Exchange, call: Call, end: usize) -> Result<()> {
        self.backing.connect(exchange.members(), end)?;
        exchange.barrier(call)
    }

    /// The offset above all blocks but `besides`.
    fn used(&self, besides: Option<&Block>) -> usize {
        let state = lock(&self.state);
        let mut blocks = state.blocks.values().rev().filter(|block| !block.is_borrowed);
        let last =
            blocks.find(|block| besides.is_none_or(|other| other.addresses != block.addresses));
        last.map_or(0, |block| block.addresses.end - self.slot)
            .max(self.kept)
            .next_multiple_of(GRANULE)
    }

    /// Collective over all PEs that have the heap. Gives back the memory above the last block, and
    /// returns its size. First `forget` is told each PE and the offset from which it will do so.
    pub fn trim(
        &self,
        exchange: &mut Exchange,
        retired: &[u64],
        mut forget: impl FnMut(usize, usize),
    ) -> Result<usize> {
        let members = exchange.members();
        self.settle(members, &exchange.all_gather(Call::Trim, retired)?, 0);
        let (before, used) = (self.backing.end(), self.used(None));
        let all = exchange.all_gather(Call::Trim, &[used as u64])?;
        let all: Vec<_> =
            members.pes().iter().zip(all).map(|(&pe, used)| (pe, used[0] as usize)).collect();
        all.iter().for_each(|&(pe, used)| forget(pe, used));
        self.backing.forget(&all);
        exchange.barrier(Call::Trim)?;
        self.backing.shrink(used);
        exchange.barrier(Call::Trim)?;
        Ok(before - self.backing.end())
    }

    fn release(&self, state: &mut State, offset: usize) -> Option<Block> {
        let block = state.blocks.remove(&offset)?;
        let offsets = offset..offset + block.addresses.len();
        self.ledger.iter().for_each(|ledger| ledger.remove(block.addresses.clone(), true));
        match block {
            Block { is_borrowed: true, .. } => {}
            Block { serial: 1.., .. } if self.is_roomy => state.hold_back(offsets),
            _ => state.free.give_back(offsets),
        }
        Some(block)
    }
}

impl State {
    fn hold_back(&mut self, offsets: Range<usize>) {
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
