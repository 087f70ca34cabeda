//! Getting memory for a block, and giving the block's members access to it.

use std::ops::Range;

use symheap_device::abi::Call;

use super::{GRANULE, Heap, LARGE, Owner};
use crate::base::members::PeSet;
use crate::team::Exchange;
use crate::{Result, lock};

impl Heap {
    /// Acquires memory for the granules of `offsets` that have none. Memory below the heap's start
    /// is never released. With `ahead`, a small heap doubles and another grows by at least [`LARGE`].
    pub(crate) fn acquire(&self, offsets: &Range<usize>, ahead: bool) -> Result<()> {
        // The driver may wait for the GPU, so other threads must be able to look blocks up meanwhile.
        let _growing = lock(&self.growing);
        let wanted = offsets.start / GRANULE * GRANULE..offsets.end.next_multiple_of(GRANULE);
        let state = lock(&self.state);
        let mut gaps = state.chunks.gaps(&wanted);
        if let Some(last) = gaps.first_mut().filter(|_| ahead) {
            let limit = state.chunks.next_from(last.end).unwrap_or(self.offsets.end);
            last.end = last.end.max(limit.min(last.start + state.usable_bytes().min(LARGE)));
        }
        drop(state);
        for gap in gaps {
            let (bytes, is_control) = (gap.len(), gap.start < self.offsets.start);
            let chunks = if is_control {
                self.backing.acquire_control(gap)
            } else {
                self.backing.acquire(gap)
            }?;
            let mut state = lock(&self.state);
            state.control += if is_control { bytes } else { 0 };
            chunks.into_iter().for_each(|chunk| state.chunks.insert(chunk, PeSet::default()));
            state.cache.note_growth(bytes);
        }
        Ok(())
    }

    /// Collective. Gives the members access to each other's chunks that overlap `offsets`.
    pub fn connect(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        call: Call,
        offsets: Range<usize>,
    ) -> Result<()> {
        let (members, mapped) = (exchange.members(), self.mapped_members(exchange));
        let chunks: Vec<_> =
            lock(&self.state).chunks.within(&offsets).map(|chunk| chunk.offsets.clone()).collect();
        let own = chunks.last().zip(chunks.first()).map_or(0..0, |(low, high)| low.start..high.end);
        let for_blocks = chunks.iter().filter(|chunk| chunk.start >= self.offsets.start);
        let keys = for_blocks
            .filter(|_| exchange.channel.nodes() > 1)
            .flat_map(|it| owner.export(self, it));
        let message = Vec::from_iter([own.start as u64, own.end as u64].into_iter().chain(keys));
        let all = exchange.all_gather(call, &message)?;
        let remote =
            members.pes().iter().zip(&all).filter(|(pe, _)| exchange.channel.job.is_remote(**pe));
        remote.for_each(|(_, theirs)| owner.learn_keys(&theirs[2..]));
        let extents: Vec<_> = (members.pes().iter().zip(all))
            .map(|(&pe, theirs)| (pe, theirs[0] as usize..theirs[1] as usize))
            .filter(|(pe, offsets)| mapped.set().contains(*pe) && !offsets.is_empty())
            .collect();
        exchange.agree(call, self.backing.connect(&extents))?;
        lock(&self.state).chunks.share(own, members.set());
        Ok(())
    }
}
