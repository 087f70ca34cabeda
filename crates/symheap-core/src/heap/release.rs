//! Giving the chunks that have no block back to the system.
//!
//! Peers have a chunk mapped, pinned or registered, so releasing it is collective. A member that has
//! too much idle memory asks for that in the message of a free or an allocation.

use std::ops::Range;
use std::time::{Duration, Instant};

use symheap_device::abi::Call;

use super::{GRANULE, Heap, LARGE, Owner, State};
use crate::base::members::PeSet;
use crate::team::Exchange;
use crate::{Result, lock};

/// Less idle memory than this is not worth a release.
const THRESHOLD: usize = 2 * LARGE;
/// A program that reacquires released memory this many times in a row is in a loop, so its heap
/// keeps the memory.
const REPEATS: u32 = 3;
/// How long such a loop may pause before it counts as ended.
const LOOP_PAUSE: Duration = Duration::from_secs(10);

/// Decides how much idle memory a heap keeps.
#[derive(Default)]
pub struct Cache {
    /// The time of the latest release, and how much of it the heap has not reacquired.
    released: Option<(Instant, usize)>,
    /// How many releases in a row before that one were reacquired.
    repeats: u32,
    is_taken_back: bool,
    /// When a loop last needed the memory that is kept for it, and how much that is.
    kept: Option<(Instant, usize)>,
    /// Idle bytes that the last search could not release. No new search starts until there are
    /// clearly more.
    stuck: usize,
}

impl Cache {
    pub fn note_growth(&mut self, bytes: usize) {
        let Some((_, left)) =
            self.released.as_mut().filter(|(when, _)| when.elapsed() < LOOP_PAUSE)
        else {
            return;
        };
        let again = bytes.min(*left);
        *left -= again;
        self.is_taken_back = true;
        if self.repeats + 1 >= REPEATS {
            self.kept = Some((Instant::now(), self.kept() + again));
        }
    }

    fn note_release(&mut self, bytes: usize) {
        self.repeats = if std::mem::take(&mut self.is_taken_back) { self.repeats + 1 } else { 0 };
        self.released = Some((Instant::now(), bytes));
    }

    /// Makes the next call search the chunks again.
    pub fn look_again(&mut self) {
        self.stuck = 0;
    }

    fn kept(&self) -> usize {
        self.kept.map_or(0, |(_, bytes)| bytes)
    }

    /// Whether to search for chunks to release, given `idle` bytes in no block and `freed` more to
    /// come.
    #[inline]
    fn is_full(&mut self, idle: usize, freed: usize) -> bool {
        match &mut self.kept {
            Some((needed, bytes)) if idle < *bytes => *needed = Instant::now(),
            Some((needed, _)) if needed.elapsed() > LOOP_PAUSE => {
                (self.kept, self.stuck) = (None, 0)
            }
            _ => {}
        }
        self.stuck = self.stuck.min(idle);
        idle + freed > self.stuck.max(self.kept()) + THRESHOLD
    }
}

/// Why a heap releases memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// It has more than its [`Cache`] keeps.
    Surplus,
    /// An allocation has failed.
    Shortage,
    /// All PEs are trimming, and have dropped the network's registrations of host memory.
    Trim,
}

impl State {
    /// The memory that blocks have or can have.
    pub(super) fn usable_bytes(&self) -> usize {
        self.chunks.bytes().saturating_sub(self.control)
    }

    fn idle_bytes(&self) -> usize {
        self.usable_bytes().saturating_sub(self.allocated)
    }
}

impl Heap {
    /// Whether this PE wants `members` to [release](Self::release_idle) memory once the block at
    /// the offsets `freed` is gone. `freed` may be empty.
    #[inline]
    pub(super) fn has_surplus(
        &self,
        state: &mut State,
        owner: &dyn Owner,
        members: &PeSet,
        freed: &Range<usize>,
    ) -> bool {
        let idle = state.idle_bytes();
        if !state.cache.is_full(idle, freed.len()) {
            return false;
        }
        let chunks = self.idle_chunks(state, members, freed, owner.registration_unit(self));
        state.cache.stuck = idle + freed.len();
        chunks.iter().map(Range::len).sum::<usize>() > state.cache.kept()
    }

    /// The chunks that no block except `freed` uses, and that only `members` have access to, from
    /// the highest down. The network registers memory in aligned ranges of `unit`, so a shared
    /// chunk counts only if its whole range is idle.
    #[cold]
    fn idle_chunks(
        &self,
        state: &State,
        members: &PeSet,
        freed: &Range<usize>,
        unit: usize,
    ) -> Vec<Range<usize>> {
        let is_idle = |offsets: Range<usize>| {
            let mut below = state.blocks.range(..offsets.end).rev();
            let last = below.find(|(start, _)| !freed.contains(start));
            offsets.start >= self.offsets.start
                && last.is_none_or(|(_, block)| block.addresses.end - self.segment <= offsets.start)
                && state.chunks.within(&offsets).all(|chunk| members.covers(&chunk.peers))
        };
        let chunks = state.chunks.within(&self.offsets).filter(|chunk| {
            let (Range { start, end }, is_shared) = (&chunk.offsets, chunk.peers.count() > 0);
            let unit = if is_shared { unit } else { GRANULE };
            !self.is_pool && is_idle(start / unit * unit..end.next_multiple_of(unit))
        });
        chunks.map(|chunk| chunk.offsets.clone()).collect()
    }

    /// Picks the chunks to release, and keeps other threads' allocations out of them.
    fn set_aside(&self, owner: &dyn Owner, members: &PeSet, reason: Reason) -> Vec<Range<usize>> {
        let state = &mut *lock(&self.state);
        let unit = if reason == Reason::Trim { GRANULE } else { owner.registration_unit(self) };
        let mut chunks = self.idle_chunks(state, members, &(0..0), unit);
        let kept = if reason == Reason::Surplus { state.cache.kept() } else { 0 };
        let mut idle: usize = chunks.iter().map(Range::len).sum();
        chunks.retain(|chunk| {
            let is_taken = idle > kept && state.free.take_exactly(chunk);
            idle -= if is_taken { chunk.len() } else { 0 };
            is_taken
        });
        chunks
    }

    /// Collective. Releases the idle chunks that only members have access to, and returns their size.
    pub(crate) fn release_idle(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        call: Call,
        reason: Reason,
    ) -> Result<usize> {
        let members = exchange.members();
        let own = self.set_aside(owner, members.set(), reason);
        let released = self.release_together(owner, exchange, call, &own);
        let state = &mut *lock(&self.state);
        let mut bytes = 0;
        for chunk in own {
            if matches!(released, Ok(true)) {
                state.chunks.remove(&chunk);
                bytes += chunk.len();
            }
            state.free.give_back(chunk);
        }
        match reason {
            Reason::Surplus if bytes > 0 => state.cache.note_release(bytes),
            Reason::Surplus => {}
            _ => state.cache = Cache::default(),
        }
        state.cache.stuck = state.idle_bytes();
        released.map(|_| bytes)
    }

    /// Collective. Releases each member's `own` chunks. Returns `false` if there are none, or if a
    /// member's GPU is busy.
    fn release_together(
        &self,
        owner: &dyn Owner,
        exchange: &mut Exchange,
        call: Call,
        own: &[Range<usize>],
    ) -> Result<bool> {
        let message: Vec<_> =
            own.iter().flat_map(|own| [own.start as u64, own.end as u64]).collect();
        let all = exchange.all_gather(call, &message)?;
        if all.iter().all(Vec::is_empty) {
            return Ok(false);
        }
        // Unmapping waits for the whole GPU, where a kernel may be waiting for this PE's next call.
        if exchange.all_gather(call, &[owner.gpu_falls_idle().into()])?.contains(&vec![0]) {
            return Ok(false);
        }
        let (job, me) = (&exchange.channel.job, exchange.members().pes()[exchange.channel.rank]);
        for (&pe, chunks) in exchange.members().pes().iter().zip(&all) {
            for &[start, end] in chunks.as_chunks().0 {
                let chunk = (pe, start as usize..end as usize);
                owner.detach(self, &chunk);
                if pe != me && !job.is_remote(pe) {
                    // SAFETY: the chunk's owner has no block in it, and has taken it out of its
                    // free ranges.
                    unsafe { self.backing.release(&chunk) };
                }
            }
        }
        exchange.barrier(call)?;
        // SAFETY: these chunks hold no block and cannot be allocated, and the barrier shows that
        // all peers have unmapped them.
        own.iter().for_each(|chunk| unsafe { self.backing.release(&(me, chunk.clone())) });
        // The next allocation may need the memory that the other members are releasing. This
        // barrier fails only if the job has.
        let _ = exchange.barrier(call);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_keeps_its_memory_until_it_ends() {
        const BLOCK: usize = 8 * LARGE;
        let (mut cache, mut releases) = (Cache::default(), 0);
        for _ in 0..100 {
            assert!(!cache.is_full(0, 0));
            if cache.is_full(0, BLOCK) {
                releases += 1;
                cache.note_release(BLOCK);
                cache.note_growth(BLOCK);
            }
        }
        assert_eq!(releases, REPEATS);
        assert!(!cache.is_full(BLOCK, 0));
        cache.kept = Some((Instant::now() - 2 * LOOP_PAUSE, BLOCK));
        assert!(cache.is_full(BLOCK, 0));
    }
}
