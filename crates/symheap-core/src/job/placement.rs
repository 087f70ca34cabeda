//! Keeping unbound PEs on different CPUs.
//!
//! Linux may start or wake two PEs on one CPU while another is idle. They then take turns at every
//! wait, and the load balancer is slow to move a thread that has just run. So one of them moves
//! itself. Its affinity is the same afterwards, and the program's own threads keep all their CPUs.

use std::cell::Cell;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use symheap_device::abi::MAX_PES;

use super::Job;
use crate::base::system::{SECOND, now, thread_id};

/// On average a thread tries to move at most once in this time. On a node that is busy with other work,
/// the kernel has good reason to move it back.
const INTERVAL: u64 = SECOND / 100;
/// It may try this many times in a row, since two PEs can pick the same free CPU.
const BURST: u64 = 8;

/// By local rank: one more than the CPU on which the PE's main thread was last seen, or 0.
#[repr(C, align(128))]
pub(super) struct Placement([AtomicU16; MAX_PES]);

impl Job {
    /// If this is the thread that joined as `pe`, and another PE was last seen on its CPU, moves it to
    /// an allowed CPU that has no PE.
    pub(crate) fn leave_shared_cpu(&self, pe: usize) {
        thread_local! {
            static ID: u32 = thread_id();
            static NEXT_TRY: Cell<u64> = const { Cell::new(0) };
        }
        if self.is_oversubscribed || ID.with(|&id| id != self.pe_waits(pe).thread.load(Relaxed)) {
            return;
        }
        let all = &self.header().placement.0[..self.local_pes.len()];
        let cpus = || all.iter().filter_map(|seen| usize::from(seen.load(Relaxed)).checked_sub(1));
        let publish = || {
            let (own, cpu) = (&all[self.local_rank(pe)], sched_getcpu());
            // A needless store would take the cache line from all other PEs.
            if own.load(Relaxed) != cpu as u16 + 1 {
                own.store(cpu as u16 + 1, Relaxed);
            }
            cpu
        };
        let cpu = publish();
        if cpus().filter(|&seen| seen == cpu).count() < 2 || now() < NEXT_TRY.get() {
            return;
        }
        NEXT_TRY.set(NEXT_TRY.get().max(now().saturating_sub(BURST * INTERVAL)) + INTERVAL);
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let mut free = allowed;
        cpus().filter(|&seen| seen < CpuSet::MAX_CPU).for_each(|seen| free.unset(seen));
        // The peer runs as soon as we have gone, and must not find us still here and follow.
        all[self.local_rank(pe)].store(0, Relaxed);
        // The kernel refuses an empty set.
        let has_moved = sched_setaffinity(None, &free).is_ok();
        publish();
        if has_moved {
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::NodeMap;

    #[test]
    fn a_pe_leaves_its_peers_cpu_and_keeps_its_affinity() {
        let node_map =
            NodeMap { node_of: vec![0; 2], node: 0, pes_sharing_cores: 2, first_host_rank: 0 };
        let (job, allowed) = (Job::of(&node_map, 2).unwrap(), sched_getaffinity(None).unwrap());
        job.pe_waits(0).open();
        let [own, peer, ..] = &job.header().placement.0;
        peer.store(sched_getcpu() as u16 + 1, Relaxed);
        job.leave_shared_cpu(0);
        assert!(own.load(Relaxed) != 0 && sched_getaffinity(None).unwrap() == allowed);
        assert_eq!(own.load(Relaxed) == peer.load(Relaxed), allowed.count() == 1);
    }
}
