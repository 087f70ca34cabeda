//! The tables of the emulator's link model, which the PEs of a node share in the job's file.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::fs::FallocateFlags;
use symheap_device::abi::MAX_PES;

use super::{Job, Mapping, trace};
use crate::{Error, Result, ensure};

/// Where the tables lie in the job's file, between the host window and the trace.
const OFFSET: usize = super::TOOLS;
const _: () = assert!(OFFSET + size_of::<Links>() <= trace::OFFSET);

/// Neighbouring flags stay together in a page of stamps, so that few pages take memory.
const PAGE: usize = 512;
const PAGE_BITS: u32 = 16;
/// The pages in which a flag's stamp may lie.
const PROBES: usize = 64;
/// A stamp has its flag's number above this many bits of time.
const TIME_BITS: u32 = 19;
/// Flags are numbered below this.
pub(crate) const FLAGS: usize = 1 << (u64::BITS - TIME_BITS);

/// What one PE's GPU would ask of its link to the others, if each PE had a GPU of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkUsage {
    /// The bytes that left the GPU: those that it stored on peers, and those that peers loaded.
    pub sent: u64,
    /// The bytes that entered the GPU: those that it loaded from peers, and those that peers stored.
    pub received: u64,
    /// The longest chain of dependent remote accesses that the PE's work waited for. A store or a
    /// signal is one hop, and a load is two.
    pub hops: u32,
}

#[repr(C, align(128))]
struct Counters {
    sent: AtomicU64,
    received: AtomicU64,
    hops: AtomicU32,
}

/// One measurement.
#[repr(C)]
pub(crate) struct Links {
    is_on: AtomicBool,
    has_overflowed: AtomicBool,
    /// By local rank.
    counters: [Counters; MAX_PES],
    /// A hash table of the time at which each flag's latest value arrived.
    stamps: [[AtomicU64; PAGE]; 1 << PAGE_BITS],
}

impl Links {
    /// Counts `bytes` that moved between two local ranks.
    pub fn count(&self, from: usize, to: usize, bytes: usize) {
        self.counters[from].sent.fetch_add(bytes as u64, Relaxed);
        self.counters[to].received.fetch_add(bytes as u64, Relaxed);
    }

    /// Records that work of local rank `rank` ended at `time`.
    pub fn finish(&self, rank: usize, time: u32) {
        self.counters[rank].hops.fetch_max(time, Relaxed);
    }

    /// The entries that may hold the stamp of `flag`, in the order in which they are taken.
    fn entries(&self, flag: usize) -> impl Iterator<Item = &AtomicU64> {
        let home = (flag / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - PAGE_BITS);
        (home..home + PROBES).map(move |page| &self.stamps[page % self.stamps.len()][flag % PAGE])
    }

    /// The latest time with which `flag` was stamped, or 0.
    pub fn time_of(&self, flag: usize) -> u32 {
        let mut stamps = self.entries(flag).map(|entry| entry.load(Acquire));
        let stamp = stamps.find(|&stamp| stamp == 0 || stamp >> TIME_BITS == flag as u64);
        stamp.map_or(0, |stamp| stamp as u32 % (1 << TIME_BITS))
    }

    /// Raises the time of `flag` to at least `time`.
    pub fn stamp(&self, flag: usize, time: u32) {
        let new = (flag as u64) << TIME_BITS | u64::from(time);
        let raise = |old| (old == 0 || old >> TIME_BITS == flag as u64).then(|| new.max(old));
        let takes_it = |entry: &AtomicU64| entry.try_update(AcqRel, Acquire, raise).is_ok();
        if time >> TIME_BITS != 0 || time != 0 && !self.entries(flag).any(takes_it) {
            self.has_overflowed.store(true, Relaxed);
        }
    }
}

impl Job {
    fn link_tables(&self) -> Option<&Links> {
        // SAFETY: the mapping has the size of the tables, zeros are valid ones, and all of them is
        // atomic.
        self.links.get().map(|mapping| unsafe { &*(mapping.start() as *const Links) })
    }

    /// The measurement in progress, if there is one.
    pub(crate) fn links(&self) -> Option<&Links> {
        self.link_tables().filter(|links| links.is_on.load(Acquire))
    }

    /// Prepares `pe` for a measurement, which the node's first PE begins. No PE may have work on
    /// its GPU.
    pub(crate) fn start_link_model(&self, pe: usize) -> Result<()> {
        let mapping =
            Mapping::shared(self.file(), OFFSET, size_of::<Links>(), rustix::param::page_size())?;
        let _ = self.links.set(mapping);
        if let Some(links) = self.link_tables().filter(|_| self.local_rank(pe) == 0) {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(self.file(), hole, OFFSET as u64, size_of::<Links>() as u64)
                .map_err(Error::system("clear the link model"))?;
            links.is_on.store(true, Release);
        }
        Ok(())
    }

    /// Ends the measurement, and returns the result of `pe`. No PE may have work on its GPU.
    pub(crate) fn stop_link_model(&self, pe: usize) -> Result<LinkUsage> {
        let links = self.link_tables().expect("the measurement was started");
        links.is_on.store(false, Release);
        ensure!(
            !links.has_overflowed.load(Relaxed),
            Invalid,
            "the link model has no room for so many flags or hops: measure less work at a time"
        );
        let Counters { sent, received, hops } = &links.counters[self.local_rank(pe)];
        Ok(LinkUsage {
            sent: sent.load(Relaxed),
            received: received.load(Relaxed),
            hops: hops.load(Relaxed),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_keeps_its_latest_time_until_the_next_measurement() {
        let job = Job::create(2).unwrap();
        job.start_link_model(0).unwrap();
        let (links, flags) = (job.links().unwrap(), (0..20_000).map(|i| i * PAGE * 977));
        flags.clone().zip(1..).for_each(|(flag, time)| links.stamp(flag, time));
        links.stamp(FLAGS - 1, 7);
        links.stamp(FLAGS - 1, 3);
        assert!(flags.zip(1..).all(|(flag, time)| links.time_of(flag) == time));
        assert_eq!([1, FLAGS - 1].map(|flag| links.time_of(flag)), [0, 7]);

        links.stamp(1, 1 << TIME_BITS);
        assert!(job.stop_link_model(0).is_err() && job.links().is_none());
        job.start_link_model(0).unwrap();
        assert_eq!(links.time_of(FLAGS - 1), 0);
        assert_eq!(job.stop_link_model(1).unwrap(), LinkUsage::default());
    }
}
