//! Agreeing on a block. Teams overlap, so each PE has its own free ranges, and the members of an
//! allocation propose places until they agree. Usually their first proposals do.

use symheap_device::abi::{Call, SLOT_ALIGN};

use super::{Block, GRANULE, Heap, Request};
use crate::channel::Exchange;
use crate::error::{Bytes, bail, ensure};
use crate::members::Members;
use crate::{Error, ErrorKind, Result, lock};

/// The words of a proposal, after which come pairs of a retired block's offset and serial.
const WORDS: usize = 7;
const NO_ROOM: u64 = u64::MAX;

impl Heap {
    /// Collective. A block that is mapped on all members, or an error on all. No member returns
    /// before all have called.
    pub fn allocate(
        &self,
        exchange: &mut Exchange,
        request: Request,
        retired: &[u64],
    ) -> Result<Block> {
        let bytes = request.count as u128 * request.size as u128;
        let placed = self.place(exchange, request, retired);
        if let (Ok(Block { addresses, .. }), Some(ledger)) = (&placed, &self.ledger) {
            ledger.add(addresses.start..addresses.start + bytes as usize);
        }
        placed.map_err(|cause| {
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
        let bytes = count.saturating_mul(size).min(self.offsets.end) + usize::from(self.is_roomy);
        let is_sane = align.is_power_of_two() && align <= SLOT_ALIGN;
        let mut from = None;
        loop {
            let mut state = lock(&self.state);
            let range = is_sane.then(|| state.free.take(bytes, align, from)).flatten();
            let block = range.as_ref().map(|range| {
                let addresses = self.slot + range.start..self.slot + range.end;
                let block = Block::new(addresses, members.set().clone());
                state.blocks.insert(range.start, block.clone());
                block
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
                Some(message) => exchange.all_gather(Call::Alloc, message).map(Some),
                None => exchange.compare(Call::Alloc, &proposal),
            };
            let all = all.inspect_err(|_| {
                // A member has refused the call, so nobody has read this proposal.
                block.iter().for_each(|block| self.free(block.addresses.start));
                self.retire_again(retired);
            })?;
            let block = match block {
                Some(block) if all.is_none() && ready => return Ok(self.confirm(block, serial)),
                other => other,
            };
            let all = all.unwrap_or_else(|| vec![proposal.into(); members.size()]);
            if let Some(rank) = all.iter().position(|theirs| theirs.len() < WORDS) {
                // Its own step has failed, which ends the job.
                bail!(Invalid, "PE {} makes another kind of allocation", members.pes()[rank]);
            }
            retired = &[];
            let freed = all.iter().any(|theirs| theirs.len() > WORDS);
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

            self.settle(members, &all, WORDS);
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
        let kept = state.blocks.get_mut(&(block.addresses.start - self.slot));
        kept.expect("it was proposed").serial = block.serial;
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
                .agree(Call::Alloc, self.backing.acquire(target, exchange.channel.near().size()));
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
