//! Reading the records that kernels write when they have waited for long.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, fence};

use symheap_device::abi::{Awaited, KERNEL_WAITS, KernelWait, MAX_TEAMS, TICK_SHIFT};

use super::report::Activity;
use super::{name_pes, name_team};
use crate::base::host_copy;
use crate::base::members::PeSet;
use crate::base::system::{SECOND, now};
use crate::job::{Failure, Job, State, describe_word, name_origin};
use crate::lock;

/// A record that has not changed for this long belongs to a wait that has ended.
const STALE: u64 = SECOND;

/// Record `index` of `pe`, unless it is being written. Two concurrent writers may have mixed their
/// fields.
fn read(job: &Job, pe: usize, index: usize) -> Option<KernelWait> {
    let at = job.kernel_waits(pe).cast::<KernelWait>().wrapping_add(index);
    // SAFETY: `index` is below `KERNEL_WAITS`, any bits are a valid record, and the copy tolerates
    // a kernel's concurrent writes.
    unsafe {
        let stamp = || AtomicU32::from_ptr((&raw const (*at).stamp).cast_mut()).load(Acquire);
        let (before, mut record) = (stamp(), MaybeUninit::<KernelWait>::uninit());
        host_copy(record.as_mut_ptr() as usize, at as usize, size_of::<KernelWait>());
        fence(Acquire);
        (before != 0 && stamp() == before).then(|| record.assume_init())
    }
}

/// The index of the team's state on the GPU, if the record describes a collective.
fn state(record: &KernelWait) -> Option<usize> {
    Some(record.topic.collective().filter(|_| record.topic.awaited() == Some(Awaited::Team))?.1)
}

/// For a record of a collective: the team's state index, its members by rank, and the members that
/// are missing.
fn team(
    job: &Job,
    pe: usize,
    index: usize,
    record: &KernelWait,
) -> Option<(usize, Vec<usize>, PeSet)> {
    let (state, members) = (state(record)?, job.pe_waits(pe).team(index));
    let is_missing =
        |&(rank, _): &(usize, &usize)| record.values[rank / 64] >> (rank % 64) & 1 != 0;
    let missing = members.iter().enumerate().filter(is_missing).map(|(_, &pe)| pe).collect();
    Some((state, members, missing))
}

/// The waits that `pe`'s kernels are in.
pub fn activities(job: &Job, pe: usize) -> impl Iterator<Item = Activity> {
    let kernel_wait_seen = &job.pe_waits(pe).kernel_wait_seen;
    let is_fresh = move |&index: &usize| now() < kernel_wait_seen[index].load(Relaxed) + STALE;
    (0..KERNEL_WAITS).filter(is_fresh).filter_map(move |index| {
        let record = (0..3).find_map(|_| read(job, pe, index))?;
        let (site, is_ours) = (name_origin(&record.origin), record.origin.is_builtin());
        let mut call = if is_ours { "a stream".into() } else { format!("a kernel{site}") };
        let (text, address) = match record.topic.awaited()? {
            Awaited::Word => {
                if !is_ours {
                    call += &format!(
                        " (block {}, thread {})",
                        record.origin.block, record.origin.thread
                    );
                }
                (describe_word(record.topic, record.values)?, record.values[0] as usize)
            }
            Awaited::Team => {
                let (state, members, missing) = team(job, pe, index, &record)?;
                let call = record.topic.collective()?.0.name();
                let team = name_team(state % MAX_TEAMS, &members.into_iter().collect());
                (format!("{call} of {team} waits for {}", name_pes(&missing)), 0)
            }
            Awaited::Grid => ("a block waits for the others of its grid".into(), 0),
            Awaited::Packets => ("waits for the data of a collective".into(), 0),
            Awaited::Peer => {
                let [segment, rank, ..] = record.values;
                let peer = job.local_pes().get(segment as usize)?;
                let [ours, theirs] =
                    if rank == 0 { ["receive", "send"] } else { ["send", "receive"] };
                (format!("a {ours} waits for the {theirs} of PE {peer}"), 0)
            }
            Awaited::Proxy => {
                call = "a kernel or a stream".into();
                ("waits for its PE's proxy thread".into(), 0)
            }
        };
        Some(Activity { call, text, address, waited: u64::from(record.waited) << TICK_SHIFT })
    })
}

/// Follows the kernel wait records of one PE of this process.
#[derive(Default)]
pub struct KernelWaitReader {
    stamps: [u32; KERNEL_WAITS],
    /// For each record, how many times in a row it has named a PE that will launch no more kernels.
    hopeless_updates: [u32; KERNEL_WAITS],
}

impl KernelWaitReader {
    /// Timestamps the records that have changed. Fails if one waits for a PE that will never
    /// arrive.
    pub fn poll(&mut self, job: &Job, me: usize) -> Result<(), Failure> {
        let is_done = |&pe: &usize| {
            matches!(job.state(pe), State::Left | State::Gone)
                || job.pe_waits(pe).is_finalizing.load(Acquire)
        };
        for index in 0..KERNEL_WAITS {
            let Some(record) =
                read(job, me, index).filter(|record| record.stamp != self.stamps[index])
            else {
                continue;
            };
            self.stamps[index] = record.stamp;
            // Only this process knows the team's members, but any process may write the report.
            let members = |state| lock(&job.teams).get(&(me, state % MAX_TEAMS)).cloned();
            if let Some(members) = state(&record).and_then(members) {
                // A kernel waits only for the members on its own node.
                let local = members.pes().iter().copied().filter(|&pe| !job.is_remote(pe));
                job.pe_waits(me).set_team(index, &local.collect());
            }
            job.pe_waits(me).kernel_wait_seen[index].store(now(), Relaxed);
            let gone = team(job, me, index, &record)
                .and_then(|(_, _, missing)| missing.iter().find(is_done));
            self.hopeless_updates[index] =
                if gone.is_some() { self.hopeless_updates[index] + 1 } else { 0 };
            // The first two updates may predate that PE's last kernel.
            if let Some((pe, (call, _))) =
                gone.zip(record.topic.collective()).filter(|_| self.hopeless_updates[index] > 2)
            {
                return Err(job.left_early(pe, me, &format!("{} on its GPU", call.name())));
            }
        }
        Ok(())
    }
}
