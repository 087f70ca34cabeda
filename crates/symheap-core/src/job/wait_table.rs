//! The table in which PEs publish what they are waiting for. It is in the job's memory file, and
//! starts as zeros.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use symheap_device::abi::{KERNEL_WAITS, MAX_PES};

use crate::base::members::{Members, PeSet};
use crate::base::system::{now, sleep_until, thread_id};
use crate::job::SharedText;

/// Wait records for each PE. Further waiting threads are not published, and count as busy.
const RECORDS: usize = 64;

/// What each PE of the node is waiting for.
#[repr(C)]
pub struct WaitTable {
    /// When a report last asked for call sites. They are slow to find, so waits look them up only
    /// on request.
    pub(crate) sites_wanted_at: AtomicU64,
    /// When the last warning about a long wait was printed.
    pub(crate) warned: AtomicU64,
    /// The process that takes snapshots for a deadlock proof: its first PE in the low 16 bits, below
    /// the time of its latest one. It is 0 if no process does.
    pub(crate) prover: AtomicU64,
    pub(super) pes: [PeWaits; MAX_PES],
}

/// One PE's part of the wait table.
#[repr(C, align(128))]
pub struct PeWaits {
    /// The id of the PE's process, or 0 before it has joined.
    pub process: AtomicU32,
    /// The thread that joined the job.
    pub(crate) thread: AtomicU32,
    /// Whether the PE is finalising, so that its GPU will run no more work.
    pub(crate) is_finalizing: AtomicBool,
    /// Counts the thread scans of the PE's process. The next three fields are results of the latest
    /// scan.
    pub(crate) scans: AtomicU32,
    /// Whether every thread of the program is blocked, whatever the GPU is doing.
    pub(crate) is_blocked: AtomicBool,
    /// A hash of the threads' states if nothing of the PE can make progress, and otherwise 0.
    pub(crate) stuck_hash: AtomicU64,
    /// A hash of the threads' states if only the end of one of its collectives can wake the PE, and
    /// otherwise 0.
    pub(crate) collective_hash: AtomicU64,
    /// The network traffic of the process, if this is its first PE.
    pub(crate) traffic: Traffic,
    /// When each of its kernel wait records was last seen to change.
    pub(crate) kernel_wait_seen: [AtomicU64; KERNEL_WAITS],
    /// For each record in use: a serial number in the high half, and the thread's id in the low
    /// half.
    holders: [AtomicU64; RECORDS],
    records: [WaitRecord; RECORDS],
    /// For each kernel wait record that describes a collective: the members of its team.
    teams: [PeList; KERNEL_WAITS],
}

#[repr(C)]
struct PeList {
    size: AtomicU32,
    pes: [AtomicU16; MAX_PES],
}

impl PeList {
    /// Keeps as many as fit.
    fn set(&self, pes: impl Iterator<Item = usize>) {
        let size = self.pes.iter().zip(pes).map(|(to, pe)| to.store(pe as u16, Relaxed)).count();
        self.size.store(size as u32, Release);
    }

    fn get(&self) -> impl Iterator<Item = usize> {
        self.pes.iter().take(self.size.load(Acquire) as usize).map(|pe| pe.load(Relaxed).into())
    }
}

/// Counts the messages that a process has sent to other nodes and that could end a wait there, and
/// those that it has served. Collective messages are counted apart from the rest.
#[repr(C)]
pub struct Traffic([[AtomicU64; 2]; 2]);

impl Traffic {
    #[inline]
    pub fn count_sent(&self, is_collective: bool) {
        self.0[usize::from(!is_collective)][0].fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn count_served(&self, is_collective: bool) {
        self.0[usize::from(!is_collective)][1].fetch_add(1, SeqCst);
    }

    pub(crate) fn read(&self) -> [[u64; 2]; 2] {
        self.0.each_ref().map(|counts| counts.each_ref().map(|count| count.load(SeqCst)))
    }
}

#[repr(C, align(128))]
struct WaitRecord {
    /// Odd while the fields after `polls` are being written.
    version: AtomicU32,
    /// Counts failed polls, at most one for each refresh.
    polls: AtomicU32,
    holder: AtomicU64,
    since: AtomicU64,
    address: AtomicU64,
    needs: AtomicU32,
    missing: PeList,
    has_site: AtomicBool,
    call: SharedText<380>,
    text: SharedText<508>,
}

/// Who can end a wait.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Needs {
    /// The hosts of these PEs, all of which must arrive.
    All(PeSet),
    /// Any thread or kernel of the job.
    Anyone,
    /// The network, or a process that has not joined the job yet.
    Outside,
}

/// A copy of a wait record.
#[derive(Clone, PartialEq)]
pub struct WaitInfo {
    pub holder: u64,
    pub since: u64,
    pub needs: Needs,
    /// The program's call, with its site if that has been looked for.
    pub call: String,
    pub has_site: bool,
    pub text: String,
    /// The address of the awaited word or lock, or 0.
    pub address: usize,
}

impl WaitInfo {
    pub fn thread(&self) -> u32 {
        self.holder as u32
    }
}

impl PeWaits {
    /// Records the calling process and thread as the PE's. The thread that joins the job calls it.
    pub(crate) fn open(&self) {
        self.process.store(std::process::id(), Relaxed);
        self.thread.store(thread_id(), Relaxed);
        self.is_finalizing.store(false, SeqCst);
    }

    pub(crate) fn set_team(&self, index: usize, members: &Members) {
        self.teams[index].set(members.pes().iter().copied());
    }

    /// The members, by rank, of the team in kernel wait record `index`.
    pub(crate) fn team(&self, index: usize) -> Vec<usize> {
        self.teams[index].get().collect()
    }

    /// Claims a free record for the calling thread. Returns its index and its holder word.
    pub(crate) fn take(&self) -> Option<(usize, u64)> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let holder = u64::from(SERIAL.fetch_add(1, Relaxed)) << 32 | u64::from(thread_id());
        let take = |word: &AtomicU64| word.compare_exchange(0, holder, SeqCst, Relaxed).is_ok();
        self.holders.iter().position(take).map(|index| (index, holder))
    }

    pub(crate) fn withdraw(&self, index: usize) {
        self.holders[index].store(0, SeqCst);
        // Whoever sees what this thread does next must also see that its record is gone.
        fence(SeqCst);
    }

    pub(crate) fn write(&self, index: usize, waiting: &WaitInfo) {
        let record = &self.records[index];
        let version = record.version.load(Relaxed) | 1;
        record.version.store(version, Relaxed);
        fence(Release);
        let (needs, missing) = match &waiting.needs {
            Needs::All(missing) => (0, missing.clone()),
            Needs::Anyone => (1, PeSet::default()),
            Needs::Outside => (2, PeSet::default()),
        };
        record.holder.store(waiting.holder, Relaxed);
        record.since.store(waiting.since, Relaxed);
        record.address.store(waiting.address as u64, Relaxed);
        record.needs.store(needs, Relaxed);
        record.missing.set(missing.iter());
        record.has_site.store(waiting.has_site, Relaxed);
        record.call.set(&waiting.call);
        record.text.set(&waiting.text);
        record.version.store(version.wrapping_add(1), Release);
    }

    pub(crate) fn count_poll(&self, index: usize) {
        self.records[index].polls.fetch_add(1, SeqCst);
    }

    fn taken(&self) -> impl Iterator<Item = (u64, &WaitRecord)> {
        let holders = self.holders.iter().map(|holder| holder.load(SeqCst));
        holders.zip(&self.records).filter(|&(holder, _)| holder != 0)
    }

    /// The published records, without any that is being rewritten.
    pub(crate) fn records(&self) -> Vec<WaitInfo> {
        let read = |(holder, record): (u64, &WaitRecord)| {
            let version = record.version.load(Acquire);
            let waiting = WaitInfo {
                holder: record.holder.load(Relaxed),
                since: record.since.load(Relaxed),
                needs: match record.needs.load(Relaxed) {
                    0 => Needs::All(record.missing.get().collect()),
                    1 => Needs::Anyone,
                    _ => Needs::Outside,
                },
                call: record.call.get(),
                has_site: record.has_site.load(Relaxed),
                text: record.text.get(),
                address: record.address.load(Relaxed) as usize,
            };
            fence(Acquire);
            let is_whole = version % 2 == 0 && record.version.load(Relaxed) == version;
            (is_whole && waiting.holder == holder).then_some(waiting)
        };
        self.taken().filter_map(read).collect()
    }

    /// The number of thread scans, followed by each record's holder and poll count.
    pub(crate) fn counters(&self) -> Vec<(u64, u32)> {
        let polls = self.taken().map(|(holder, record)| (holder, record.polls.load(SeqCst)));
        [(0, self.scans.load(SeqCst))].into_iter().chain(polls).collect()
    }
}

impl WaitTable {
    /// Asks the waiting threads of the first `pes` local PEs to look up their call sites, and waits
    /// up to a second for them.
    pub fn ask_for_sites(&self, pes: usize) {
        self.sites_wanted_at.store(now(), Relaxed);
        let records = || self.pes[..pes].iter().flat_map(PeWaits::records);
        sleep_until(100, Duration::from_millis(10), || records().all(|waiting| waiting.has_site));
    }
}
