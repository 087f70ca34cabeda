//! The events that `symheap run --trace` records. They are in the job's memory file, so they
//! survive a PE that is killed.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use symheap_device::abi::MAX_PES;

use crate::Result;
use crate::base::system::{now, thread_id};
use crate::job::{Job, Mapping, SharedText};

/// Where the PEs' logs begin in the job's file, and the most that they take.
pub(super) const OFFSET: usize = super::TOOLS + (1 << 30);
const BYTES: usize = 3 << 30;
const MOST_PER_PE: usize = 32 << 20;

/// A loop of short calls would fill the log. After this many with one name, the rest are merged
/// into one event.
const LONGEST_RUN: u32 = 100;
/// Calls count as such a loop if at most this many nanoseconds pass from the end of one to the end
/// of the next.
const SHORT: u64 = 20_000;

const NO_PEER: u32 = u32::MAX;
const SEVERAL: u32 = u32::MAX - 1;
const STREAM: u32 = 1 << 31;

/// The direction of a transfer, as the calling PE sees it.
#[derive(Clone, Copy)]
pub enum Flow {
    /// To the peer.
    Sent,
    /// From the peer.
    Fetched,
}

/// Where an event happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// A host thread, by its id.
    Thread(u32),
    /// A stream. Streams are numbered in the order of their first use.
    Stream(u32),
}

/// The header of a log. Its entries follow.
#[repr(C, align(128))]
struct Head {
    /// The number of entries, including those that did not fit.
    entries: AtomicUsize,
    /// Bytes moved, by [`Flow`] and peer.
    traffic: [[AtomicU64; MAX_PES]; 2],
}

#[repr(C)]
struct Entry {
    /// Written last. It is 0 in an entry that was merged into an earlier one.
    start: AtomicU64,
    /// 0 while the call lasts.
    end: AtomicU64,
    bytes: AtomicU64,
    track: AtomicU32,
    peer: AtomicU32,
    /// 0 if the entry only gives its track a name.
    calls: AtomicU32,
    name: SharedText<88>,
}

impl Entry {
    fn add(&self, peer: u32, bytes: u64) {
        let known = self.peer.load(Relaxed);
        self.peer.store(if known == NO_PEER || known == peer { peer } else { SEVERAL }, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }
}

/// One PE's log.
pub(crate) struct Tracer {
    log: Mapping,
    room: usize,
}

/// A thread's position in a log.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The address of the log in which the thread's name has been recorded.
    log: usize,
    thread: u32,
    current: Option<usize>,
    /// The thread's latest entry, and how many short calls with that name have come in a row.
    previous: Option<(usize, u32)>,
}

thread_local! {
    static CURSOR: Cell<Cursor> = Cell::default();
}

/// A call that is being traced. Dropping it records the end of the call.
pub(crate) struct Span<'a> {
    tracer: &'a Tracer,
    index: usize,
    outer: Option<usize>,
}

impl Tracer {
    pub fn open(job: &Job, pe: usize) -> Result<Self> {
        let bytes = (BYTES / job.local_pes().len()).min(MOST_PER_PE) >> 16 << 16;
        let log = Mapping::shared(
            job.file(),
            OFFSET + job.local_rank(pe) * bytes,
            bytes,
            rustix::param::page_size(),
        )?;
        Ok(Self { log, room: (bytes - size_of::<Head>()) / size_of::<Entry>() })
    }

    fn head(&self) -> &Head {
        // SAFETY: the mapping begins with a head, zeros are a valid one, and all of it is atomic.
        unsafe { &*(self.log.start() as *const Head) }
    }

    fn entries(&self) -> &[Entry] {
        // SAFETY: the mapping has room for `room` entries after the head, zeros are a valid entry,
        // and every field is atomic.
        unsafe {
            std::slice::from_raw_parts((self.log.start() + size_of::<Head>()) as _, self.room)
        }
    }

    fn push(&self, track: u32, name: &str, calls: u32, [start, end]: [u64; 2]) -> Option<usize> {
        let index = self.head().entries.fetch_add(1, Relaxed);
        let entry = self.entries().get(index)?;
        entry.end.store(end, Relaxed);
        entry.bytes.store(0, Relaxed);
        entry.track.store(track, Relaxed);
        entry.peer.store(NO_PEER, Relaxed);
        entry.calls.store(calls, Relaxed);
        entry.name.set(name);
        entry.start.store(start, Release);
        Some(index)
    }

    /// Records the start of a call on this thread.
    pub fn begin(&self, name: &str) -> Option<Span<'_>> {
        let mut cursor = CURSOR.get();
        if cursor.log != self.log.start() {
            cursor = Cursor { log: self.log.start(), thread: thread_id(), ..Cursor::default() };
            let name = rustix::thread::name().unwrap_or_default();
            self.push(cursor.thread, &name.to_string_lossy(), 0, [now(); 2]);
        }
        let current = self.push(cursor.thread, name, 1, [now(), 0]);
        CURSOR.set(Cursor { current, ..cursor });
        Some(Span { tracer: self, index: current?, outer: cursor.current })
    }

    /// Records work that stream `number` ran between `times`.
    pub fn record(&self, number: u32, name: &str, times: [u64; 2]) {
        self.push(STREAM | number, name, 1, times);
    }

    /// Counts bytes moved to or from `pe`, and adds them to this thread's current call if it has
    /// one.
    #[cold]
    pub fn count(&self, flow: Flow, pe: usize, bytes: u64) {
        self.count_aside(flow, pe, bytes);
        let cursor = CURSOR.get();
        if let Some(index) = cursor.current.filter(|_| cursor.log == self.log.start()) {
            self.entries()[index].add(pe as u32, bytes);
        }
    }

    /// Counts bytes that belong to no host call.
    pub fn count_aside(&self, flow: Flow, pe: usize, bytes: u64) {
        self.head().traffic[flow as usize].get(pe).map(|count| count.fetch_add(bytes, Relaxed));
    }
}

impl Drop for Span<'_> {
    #[cold]
    fn drop(&mut self) {
        let (cursor, entries, end) = (CURSOR.get(), self.tracer.entries(), now());
        let entry = &entries[self.index];
        entry.end.store(end, Relaxed);
        let continues = |&(index, _): &(usize, u32)| {
            end - entries[index].end.load(Relaxed) < SHORT
                && entries[index].name.get() == entry.name.get()
        };
        let previous = match cursor.previous.filter(continues) {
            Some((index, run @ LONGEST_RUN..)) => {
                let all = &entries[index];
                all.end.store(end, Relaxed);
                all.calls.store(all.calls.load(Relaxed).saturating_add(1), Relaxed);
                all.add(entry.peer.load(Relaxed), entry.bytes.load(Relaxed));
                entry.start.store(0, Relaxed);
                let count = &self.tracer.head().entries;
                let _ = count.compare_exchange(self.index + 1, self.index, Release, Relaxed);
                (index, run)
            }
            Some((_, run)) => (self.index, run + 1),
            // A pause does not end a loop: later short calls are still merged.
            None => (
                self.index,
                cursor.previous.map_or(0, |(index, run)| {
                    if entries[index].name.get() == entry.name.get()
                        && end - entry.start.load(Relaxed) < SHORT
                    {
                        run
                    } else {
                        0
                    }
                }),
            ),
        };
        CURSOR.set(Cursor { current: self.outer, previous: Some(previous), ..cursor });
    }
}

/// One or more calls, or a piece of a stream's work. Times are in nanoseconds.
pub struct Event {
    /// Where it happened.
    pub track: Track,
    /// The name of the call or of the kernel.
    pub name: String,
    /// When it began.
    pub start: u64,
    /// `None` if the call never returned.
    pub end: Option<u64>,
    /// How many calls it stands for.
    pub calls: u32,
    /// The peer, if there was exactly one.
    pub peer: Option<usize>,
    /// The bytes that they moved.
    pub bytes: u64,
}

/// What one PE recorded.
pub struct Trace {
    /// Its events, in the order in which they were recorded.
    pub events: Vec<Event>,
    /// The names that its threads had.
    pub threads: Vec<(Track, String)>,
    /// The number of events that did not fit in the log.
    pub lost: usize,
    /// The bytes that it sent to each PE, and those that it fetched from each.
    pub traffic: [Vec<u64>; 2],
}

impl Trace {
    /// Reads the trace of `pe`, which has ended. It is empty if the PE is on another node.
    pub fn read(job: &Job, pe: usize) -> Result<Self> {
        if job.is_remote(pe) {
            let traffic = [0; 2].map(|none| vec![none; job.pes()]);
            return Ok(Self { events: Vec::new(), threads: Vec::new(), lost: 0, traffic });
        }
        let tracer = Tracer::open(job, pe)?;
        let (head, mut events, mut threads) = (tracer.head(), Vec::new(), Vec::new());
        let count = head.entries.load(Acquire);
        for entry in
            tracer.entries().iter().take(count).filter(|entry| entry.start.load(Acquire) != 0)
        {
            let track = match entry.track.load(Relaxed) {
                track if track & STREAM != 0 => Track::Stream(track - STREAM),
                thread => Track::Thread(thread),
            };
            match entry.calls.load(Relaxed) {
                0 => threads.push((track, entry.name.get())),
                calls => events.push(Event {
                    track,
                    name: entry.name.get(),
                    start: entry.start.load(Relaxed),
                    end: Some(entry.end.load(Relaxed)).filter(|&end| end != 0),
                    calls,
                    peer: Some(entry.peer.load(Relaxed) as usize).filter(|&peer| peer < job.pes()),
                    bytes: entry.bytes.load(Relaxed),
                }),
            }
        }
        let row = |counts: &[AtomicU64; MAX_PES]| {
            (0..job.pes()).map(|pe| counts.get(pe).map_or(0, |bytes| bytes.load(Relaxed))).collect()
        };
        Ok(Self {
            events,
            threads,
            lost: count.saturating_sub(tracer.room),
            traffic: head.traffic.each_ref().map(row),
        })
    }
}
