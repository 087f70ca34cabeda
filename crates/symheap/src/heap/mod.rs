//! Symmetric heaps. A block has the same offset in the slots of all members of its team.
//!
//! Teams overlap, so each PE has its own free ranges, and the members of an allocation propose
//! places until they agree. Usually their first proposals do.

mod file;
mod pool;
mod ranges;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

pub use file::{FileBacking, discard};
pub use pool::Pool;
use ranges::Ranges;
use symheap_device::abi::{Call, SLOT_ALIGN};

use crate::channel::Exchange;
use crate::error::{Bytes, bail, ensure};
use crate::members::{Members, PeSet};
use crate::{Error, ErrorKind, Result, lock};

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
}

struct State {
    free: Ranges,
    /// By offset.
    blocks: BTreeMap<usize, Block>,
    /// Offsets of the blocks that this PE is done with, and has not said so.
    retiring: Vec<usize>,
    serial: u64,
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
}

/// The words of a proposal, after which come pairs of a retired block's offset and serial.
const WORDS: usize = 7;
const NO_ROOM: u64 = u64::MAX;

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
        let state = State { free, blocks: BTreeMap::new(), retiring: Vec::new(), serial: 0 };
        let kept = backing.end().max(offsets.start);
        Self { name, on_device, slot, offsets, kept, backing, state: Mutex::new(state) }
    }

    /// The addresses that blocks can have.
    pub fn addresses(&self) -> Range<usize> {
        self.slot + self.offsets.start..self.slot + self.offsets.end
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
        lock(&self.state).free(at - self.slot);
    }

    /// Notes that this PE is done with the block at `at`. It is freed once all members have said
    /// so, in allocations of teams that have them all.
    pub fn retire(&self, at: usize) {
        lock(&self.state).retiring.push(at - self.slot);
    }

    /// The retired blocks to tell `members` of.
    pub fn take_retired(&self, members: &Members) -> Vec<u64> {
        let State { blocks, retiring, .. } = &mut *lock(&self.state);
        let told = retiring.extract_if(.., |offset| members.set().covers(&blocks[offset].members));
        told.flat_map(|offset| [offset as u64, blocks[&offset].serial]).collect()
    }

    /// Frees the blocks that all have now retired, and says whether any member retired one.
    fn settle(&self, members: &Members, messages: &[Vec<u64>], skip: usize) -> bool {
        if messages.iter().all(|message| message.len() == skip) {
            return false;
        }
        let mut state = lock(&self.state);
        for (&pe, message) in members.pes().iter().zip(messages) {
            for &[offset, serial] in message[skip..].as_chunks().0 {
                let Some(block) = state.blocks.get_mut(&(offset as usize)) else { continue };
                block.retired += usize::from(block.serial == serial && block.members.contains(pe));
                if block.retired == block.members.count() {
                    state.free(offset as usize);
                }
            }
        }
        true
    }

    /// Collective. A block that is mapped on all members, or an error on all. No member returns
    /// before all have called.
    pub fn allocate(
        &self,
        exchange: &mut Exchange,
        request: Request,
        retired: &[u64],
    ) -> Result<Block> {
        let bytes = request.count as u128 * request.size as u128;
        self.place(exchange, request, retired).map_err(|cause| {
            if cause.kind() != ErrorKind::OutOfMemory {
                return cause;
            }
            let used = self.blocks().iter().map(|block| block.addresses.len() as u128).sum();
            let mapped = self.backing.end().saturating_sub(self.offsets.start) as u128;
            let message = format!(
                "the {} heap cannot grow for {} on each PE ({} in use, {} mapped): {}",
                self.name,
                Bytes(bytes),
                Bytes(used),
                Bytes(mapped),
                cause.message()
            );
            cause.pe().into_iter().fold(Error::new(ErrorKind::OutOfMemory, message), Error::on)
        })
    }

    fn place(
        &self,
        exchange: &mut Exchange,
        request: Request,
        mut retired: &[u64],
    ) -> Result<Block> {
        let (Request { count, size, align }, members) = (request, exchange.members());
        let bytes = count.saturating_mul(size).min(self.offsets.end);
        let is_sane = align.is_power_of_two() && align <= SLOT_ALIGN;
        let mut from = None;
        loop {
            let mut state = lock(&self.state);
            let range = is_sane.then(|| state.free.take(bytes, align, from)).flatten();
            let block = range.as_ref().map(|range| {
                let addresses = self.slot + range.start..self.slot + range.end;
                let block = Block { addresses, members: members.set(), serial: 0, retired: 0 };
                state.blocks.entry(range.start).or_insert(block).clone()
            });
            let serial = state.serial;
            drop(state);

            let (offset, end) = range.map_or((NO_ROOM, 0), |range| (range.start as u64, range.end));
            let ready = end <= self.backing.end() && self.backing.is_connected(members, end);
            let which = self.offsets.start * 2 + usize::from(self.on_device);
            let proposal: [u64; WORDS] = [
                count as u64,
                size as u64,
                align as u64,
                which as u64,
                offset,
                serial,
                ready.into(),
            ];
            let joined = (!retired.is_empty()).then(|| [&proposal, retired].concat());
            let all = match &joined {
                Some(message) => Some(exchange.all_gather(Call::Alloc, message)?),
                None => exchange.compare(Call::Alloc, &proposal)?,
            };
            if let (None, Some(block), true) = (&all, &block, ready) {
                return Ok(self.confirm(block.clone(), serial));
            }
            let all = all.unwrap_or_else(|| vec![proposal.into(); members.size()]);
            if let Some(rank) = all.iter().position(|theirs| theirs.len() < WORDS) {
                // Its own step has failed, which ends the job.
                bail!(Invalid, "PE {} makes another kind of allocation", members.pes()[rank]);
            }
            retired = &[];
            let freed = self.settle(members, &all, WORDS);
            let agreed = !freed && all.iter().all(|theirs| theirs[..5] == proposal[..5]);
            if let Some(block) = block {
                if agreed {
                    if all.iter().any(|theirs| theirs[6] == 0) {
                        self.grow(exchange, &block)?;
                    }
                    return Ok(
                        self.confirm(block, all.iter().map(|theirs| theirs[5]).max().unwrap_or(0))
                    );
                }
                self.free(block.addresses.start);
            }

            check_requests(members, &all)?;
            ensure!(
                is_sane,
                Invalid,
                "an alignment is a power of two up to 4 GiB, and {align} is not"
            );
            let last = all.iter().map(|theirs| theirs[4]).max().unwrap_or(0);
            let limit = Bytes(self.offsets.len() as u128);
            ensure!(freed || last != NO_ROOM, OutOfMemory, "a PE's heap ends at {limit}");
            // After the best fits, the search goes through all places in order.
            from = (!freed).then(|| from.map_or(0, |_| last as usize));
        }
    }

    /// Notes that all members have `block`. None of them has had a serial above `latest`.
    fn confirm(&self, block: Block, latest: u64) -> Block {
        let (mut state, block) = (lock(&self.state), Block { serial: latest + 1, ..block });
        state.serial = state.serial.max(block.serial);
        state.blocks.insert(block.addresses.start - self.slot, block.clone());
        block
    }

    /// Collective. Backs `block` on all members, or frees it on all.
    fn grow(&self, exchange: &mut Exchange, block: &Block) -> Result<()> {
        /// A heap doubles until it has this much, and then grows by at least this much.
        const LARGEST_STEP: usize = 256 << 20;
        let (end, had) = (block.addresses.end - self.slot, self.backing.end());
        let needed = end.next_multiple_of(GRANULE);
        let step =
            had.saturating_sub(self.offsets.start).min(LARGEST_STEP).next_multiple_of(GRANULE);
        let generous =
            if end <= had { had } else { (had + step).min(self.offsets.end).max(needed) };
        let mut grown = Ok(());
        for target in [generous, needed] {
            grown = exchange
                .agree(Call::Alloc, self.backing.acquire(target, exchange.members().size()));
            if grown.is_ok() {
                return self.connect(exchange, Call::Alloc, end);
            }
            self.backing.undo(self.used(Some(block)));
            // A retry needs the memory that the others hold.
            exchange.barrier(Call::Alloc)?;
        }
        self.free(block.addresses.start);
        grown
    }

    /// Collective. Lets the members reach each other's memory up to the offset `end`.
    pub fn connect(&self, exchange: &mut Exchange, call: Call, end: usize) -> Result<()> {
        self.backing.connect(exchange.members(), end)?;
        exchange.barrier(call)
    }

    /// The offset above all blocks but `besides`.
    fn used(&self, besides: Option<&Block>) -> usize {
        let state = lock(&self.state);
        let mut blocks = state.blocks.values().rev();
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
}

impl State {
    fn free(&mut self, offset: usize) {
        if let Some(block) = self.blocks.remove(&offset) {
            self.free.give_back(offset..offset + block.addresses.len());
        }
    }
}

fn check_requests(members: &Members, all: &[Vec<u64>]) -> Result<()> {
    let Some(other) = all.iter().position(|theirs| theirs[..4] != all[0][..4]) else {
        return Ok(());
    };
    let [a, b] = [0, other].map(|rank| {
        let (pe, asked) = (members.pes()[rank], &all[rank]);
        let amount = match asked[1] {
            1 => format!("{} bytes", asked[0]),
            size => format!("{} elements of {size} bytes", asked[0]),
        };
        let differs = |word: usize| all[0][word] != all[other][word];
        let aligned = if differs(2) { format!(" aligned to {}", asked[2]) } else { String::new() };
        let space = match (differs(3), asked[3] % 2) {
            (false, _) => "",
            (true, 0) => " in a host space",
            (true, _) => " in a device space",
        };
        format!("PE {pe} asks for {amount}{aligned}{space}")
    });
    bail!(Invalid, "a symmetric buffer has one size and space, but {a} and {b}");
}
