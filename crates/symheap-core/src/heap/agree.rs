//! Agreeing on the offset of a new block.
//!
//! Teams overlap, so each PE has its own free ranges, and the members of an allocation propose
//! offsets until they agree. Usually their first proposals are equal.

use symheap_device::abi::{Call, SEGMENT_ALIGN};

use super::{Block, GRANULE, Heap, LARGE, Owner, Reason, Request};
use crate::base::Bytes;
use crate::base::members::Members;
use crate::team::Exchange;
use crate::{Error, ErrorKind, Result, bail, ensure, error, lock};

/// The words in a proposal. An (offset, serial) pair for each retired block follows them.
const WORDS: usize = 7;
const NO_ROOM: u64 = u64::MAX;
/// Bits of a proposal's last word: what its PE needs all members to do before the block is used.
const GROW: u64 = 1;
const SHRINK: u64 = 2;

impl Heap {
    /// Collective. Returns a block that is mapped on all members, or an error on all. No member
    /// returns before all have called.
    #[inline(always)]
    pub fn allocate(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        request: Request,
        retired: &[u64],
    ) -> Result<Block> {
        let block = match self.place(owner, exchange, request, retired, true)? {
            Ok(block) => block,
            Err(cause) => self.place_again(owner, exchange, request, cause)?,
        };
        let (start, end) =
            (block.addresses.start, block.addresses.start + request.count * request.size);
        self.allocation_table.iter().for_each(|table| table.add(start..end));
        self.poison(end..block.addresses.end, true);
        Ok(block)
    }

    /// Tries again after a failure with this `cause`, if releasing idle chunks may make room.
    #[cold]
    fn place_again(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        request: Request,
        cause: Error,
    ) -> Result<Block> {
        if cause.kind() != ErrorKind::OutOfMemory {
            return Err(cause);
        }
        self.release_idle(owner, exchange, Call::Alloc, Reason::Shortage)?;
        let cause = match self.place(owner, exchange, request, &[], false)? {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => cause,
            placed => return placed,
        };
        // This undoes what the attempt acquired.
        self.release_idle(owner, exchange, Call::Alloc, Reason::Shortage)?;
        let bytes = request.count as u128 * request.size as u128;
        let used = self.blocks().iter().map(|block| block.addresses.len() as u128).sum();
        let mapped = lock(&self.state).chunks.bytes() as u128;
        let [bytes, used, mapped] = [bytes, used, mapped].map(Bytes);
        let growth = format!("{bytes} on each PE ({used} in use, {mapped} mapped)");
        Err(cause.context(format!("the {} heap cannot grow for {growth}", self.name)))
    }

    /// The lowest offset for a new block. A team block of the host heap goes in the upper half, so
    /// that C's inline calls can use everything below without checking which PEs have it.
    fn start_for(&self, exchange: &Exchange, bytes: usize) -> usize {
        let half = (self.offsets.end / 2).next_multiple_of(LARGE);
        let is_apart = exchange.members().size() < exchange.channel.job.pes()
            && !self.on_device
            && !self.is_pool;
        if is_apart && bytes < half / 2 { half } else { 0 }
    }

    /// Runs rounds of proposals until the members agree. With `ahead`, the heap grows by more than
    /// the block needs. All members get the inner error together. The outer error means that a
    /// member has refused the call and left it.
    #[inline(always)]
    fn place(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        request: Request,
        mut retired: &[u64],
        ahead: bool,
    ) -> Result<Result<Block>> {
        let (Request { count, size, align }, members) = (request, exchange.members());
        let gap = self.red_zone().max(self.has_guard_gaps().into());
        let bytes = count.saturating_mul(size).min(self.offsets.end) + gap;
        let is_sane = align.is_power_of_two() && align <= SEGMENT_ALIGN;
        // A small neighbour would keep a large block's chunk from going back to the system.
        let (bytes, boundary) = match bytes {
            LARGE.. if !self.is_pool => (bytes.next_multiple_of(GRANULE), align.max(GRANULE)),
            _ => (bytes, align),
        };
        let (start, mut from) = (self.start_for(exchange, bytes), None);
        loop {
            let mut state = lock(&self.state);
            state.is_split |= start > 0;
            // In a split heap, the best fit could be in the wrong half.
            let lowest = from.or(state.is_split.then_some(start));
            let range = is_sane.then(|| state.free.take(bytes, boundary, lowest)).flatten();
            if let Some(range) = &range {
                let addresses = self.segment + range.start..self.segment + range.end;
                state.blocks.insert(range.start, Block::new(addresses, members.set().clone()));
                state.allocated += range.len();
            }
            let is_backed =
                range.as_ref().is_none_or(|range| state.chunks.reach(range, members.set()));
            let shrinks = self.has_surplus(&mut state, owner, members.set(), &(0..0));
            let needs = (u64::from(!is_backed) * GROW) | (u64::from(shrinks) * SHRINK);
            let serial = state.serial;
            drop(state);

            let offset = range.as_ref().map_or(NO_ROOM, |range| range.start as u64);
            let which = self.offsets.start * 2 + usize::from(self.on_device);
            let proposal: [u64; WORDS] =
                [count as u64, size as u64, align as u64, which as u64, offset, serial, needs];
            let joined = (!retired.is_empty()).then(|| [&proposal, retired].concat());
            let all = match &joined {
                Some(message) => exchange.all_gather(Call::Alloc, message).map(Some),
                None => exchange.compare(Call::Alloc, &proposal),
            };
            let all = all.inspect_err(|_| {
                // A member has refused the call, so nobody has read this proposal.
                range.iter().for_each(|range| self.free(self.segment + range.start));
                self.retire_again(retired);
            })?;
            if range.is_some() && all.is_none() && needs == 0 {
                return Ok(Ok(self.confirm(offset as usize, serial)));
            }
            let all = all.unwrap_or_else(|| vec![proposal.into(); members.size()]);
            if let Some(rank) = all.iter().position(|theirs| theirs.len() < WORDS) {
                // That member's own step has failed, which ends the job.
                bail!(Invalid, "PE {} makes another kind of allocation", members.pes()[rank]);
            }
            retired = &[];
            let freed = all.iter().any(|theirs| theirs.len() > WORDS);
            let agreed = !freed && all.iter().all(|theirs| theirs[..5] == proposal[..5]);
            if let Some(range) = range {
                let offset = range.start;
                if agreed {
                    let needs = all.iter().fold(0, |needs, theirs| needs | theirs[6]);
                    if needs & SHRINK != 0 {
                        self.release_idle(owner, exchange, Call::Alloc, Reason::Surplus)?;
                    }
                    let grow = || {
                        exchange.agree(Call::Alloc, self.acquire(&range, ahead))?;
                        self.connect(owner, exchange, Call::Alloc, range)
                    };
                    let grown = if needs & GROW != 0 { grow() } else { Ok(()) };
                    let latest = all.iter().map(|theirs| theirs[5]).max().unwrap_or(0);
                    let grown = grown.inspect_err(|_| self.free(self.segment + offset));
                    return Ok(grown.map(|()| self.confirm(offset, latest)));
                }
                self.free(self.segment + offset);
            }
            if shrinks {
                // Make the next proposal ask for a shrink too.
                lock(&self.state).cache.look_again();
            }

            self.settle(members, &all, WORDS);
            check_requests(members, &all)?;
            ensure!(
                is_sane,
                Invalid,
                "an alignment is a power of two up to 4 GiB, and {align} is not"
            );
            let last = all.iter().map(|theirs| theirs[4]).max().unwrap_or(0);
            let limit = Bytes((self.offsets.end - self.offsets.start.max(start)) as u128);
            if !freed && last == NO_ROOM {
                return Ok(Err(error!(OutOfMemory, "a PE's heap ends at {limit}")));
            }
            // Once the best fits have differed, the members search upwards through all offsets in
            // order.
            from = (!freed).then(|| from.map_or(start, |_| last as usize));
        }
    }

    /// Records that all members have the block at `offset`. `latest` is the highest serial number that any of
    /// them has used.
    #[inline(always)]
    fn confirm(&self, offset: usize, latest: u64) -> Block {
        let mut state = lock(&self.state);
        state.serial = state.serial.max(latest + 1);
        let block = state.blocks.get_mut(&offset).expect("it was proposed");
        block.serial = latest + 1;
        block.clone()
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
