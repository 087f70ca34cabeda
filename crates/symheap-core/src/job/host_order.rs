//! How the node's hosts have synchronised with each other, for the emulator's race detector.
//!
//! The detector keeps one growing record of the GPU work that any host has waited for. This table
//! says which version of that record each host may rely on. Versions only grow, and 0 is none.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use symheap_device::abi::MAX_PES;

use super::Job;

#[repr(C, align(128))]
pub(crate) struct HostOrder {
    /// The newest version. It stays 0 unless the detector runs.
    latest: AtomicU64,
    /// The version that all hosts have.
    common: AtomicU64,
    /// The version that each host has from collectives, by local rank.
    by_rank: [AtomicU64; MAX_PES],
    /// The version that the messages of collectives carry, by a hash of their channel and step.
    /// A collision can hide a race, but cannot cause a false report.
    messages: [AtomicU64; 1021],
}

impl HostOrder {
    #[inline]
    pub fn latest(&self) -> u64 {
        self.latest.load(SeqCst)
    }

    /// Whether there is a version to pass on.
    #[inline]
    pub fn is_kept(&self) -> bool {
        self.latest() != 0
    }

    pub fn advance(&self, version: u64) {
        self.latest.fetch_max(version, SeqCst);
    }

    /// Gives all hosts the newest version. Call it around an atomic or a wait, by which any host may
    /// tell any other to go on.
    #[inline]
    pub fn share(&self) {
        if self.is_kept() {
            std::hint::cold_path();
            self.common.fetch_max(self.latest(), SeqCst);
        }
    }

    /// Call this before posting a message for `step` of the channel with this `tag`, if the table
    /// [is kept](Self::is_kept).
    #[cold]
    #[inline(never)]
    pub fn send(&self, tag: u64, step: u32) {
        self.message(tag, step).fetch_max(self.latest(), SeqCst);
    }

    fn message(&self, tag: u64, step: u32) -> &AtomicU64 {
        &self.messages[(tag << 1 | u64::from(step % 2)) as usize % self.messages.len()]
    }
}

impl Job {
    #[inline]
    pub(crate) fn host_order(&self) -> &HostOrder {
        &self.header().host_order
    }

    /// Records that `pe` has read the messages of that step.
    #[cold]
    #[inline(never)]
    pub(crate) fn note_messages(&self, pe: usize, tag: u64, step: u32) {
        let order = self.host_order();
        order.by_rank[self.local_rank(pe)].fetch_max(order.message(tag, step).load(SeqCst), SeqCst);
    }

    /// The version that the host of local rank `rank` may rely on. Other nodes pass on what this
    /// table cannot see, so in a multi-node job it is the newest.
    pub(crate) fn version_known_to(&self, rank: usize) -> u64 {
        let order = self.host_order();
        let common = if self.is_multi_node() { &order.latest } else { &order.common };
        common.load(SeqCst).max(order.by_rank[rank].load(SeqCst))
    }
}
