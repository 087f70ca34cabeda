//! Blocks whose memory the program has allocated itself. They lie at the top of the segment, far
//! above the heap's own blocks.

use std::ops::Range;

use symheap_device::abi::Call;

use super::{Block, GRANULE, Heap, Origin};
use crate::base::Bytes;
use crate::team::Exchange;
use crate::{Result, bail, lock};

impl Heap {
    /// Collective over all PEs that have the heap. Maps each PE's `bytes` at `from` as one block,
    /// at the address `wanted` if that is free, and returns the block's address.
    pub fn borrow(
        &self,
        exchange: &mut Exchange,
        from: usize,
        bytes: usize,
        wanted: usize,
    ) -> Result<usize> {
        let members = exchange.members();
        let place = self.place_borrowed(bytes, wanted.wrapping_sub(self.segment));
        let offsets = exchange.agree(Call::Borrow, place)?;
        let all = exchange.all_gather(Call::Borrow, &[bytes as u64, offsets.start as u64])?;
        if let Some(other) = all.iter().position(|theirs| *theirs != all[0]) {
            let [first, other] = [0, other].map(|rank| {
                let (pe, asked) = (members.pes()[rank], &all[rank]);
                format!("PE {pe} has {} bytes for offset {:#x}", asked[0], asked[1])
            });
            bail!(
                Invalid,
                "the PEs register buffers of different sizes or places: {first} and {other}"
            );
        }
        let mapped = self.mapped_members(exchange);
        exchange
            .agree(Call::Borrow, self.backing.borrow(from, offsets.clone()))
            .and_then(|()| self.backing.share_borrowed(&mapped, offsets.start))
            .inspect_err(|_| self.backing.give_back(offsets.start))?;
        // Add the block before the barrier, after which a remote peer may access it.
        let addresses = self.segment + offsets.start..self.segment + offsets.end;
        self.allocation_table.iter().for_each(|table| table.add(addresses.clone()));
        let block =
            Block { origin: Origin::Program, ..Block::new(addresses, members.set().clone()) };
        lock(&self.state).blocks.insert(offsets.start, block);
        exchange.barrier(Call::Borrow).map(|()| self.segment + offsets.start)
    }

    /// The offsets from `wanted` if they are free, and otherwise the highest that are.
    fn place_borrowed(&self, bytes: usize, wanted: usize) -> Result<Range<usize>> {
        let state = lock(&self.state);
        let taken = || state.blocks.iter().rev().take_while(|(_, block)| block.is_borrowed());
        let top = state.chunks.within(&self.offsets).next().map_or(0, |top| top.offsets.end);
        let lowest = top.max(self.offsets.end / 2);
        let is_free = |&start: &usize| {
            let clear = |(&at, block): (&usize, &Block)| {
                start + bytes <= at || at + block.addresses.len() <= start
            };
            start.is_multiple_of(GRANULE)
                && (lowest..=self.offsets.end.saturating_sub(bytes)).contains(&start)
                && taken().all(clear)
        };
        let ends = [self.offsets.end].into_iter().chain(taken().map(|(&at, _)| at));
        let tops = ends.map(|end| end.wrapping_sub(bytes));
        let Some(start) = [wanted].into_iter().chain(tops).find(is_free) else {
            bail!(OutOfMemory, "the heap has no addresses left for {}", Bytes(bytes as u128));
        };
        Ok(start..start + bytes)
    }
}
