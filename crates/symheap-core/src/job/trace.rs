//! What `symheap run --trace` records. It is in the job's file, so it outlasts a PE that is killed.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use symheap_device::abi::MAX_PES;

use crate::Result;
use crate::base::system::{now, thread_id};
use crate::job::{Job, Mapping, SharedText};

/// Where the PEs' logs begin in the job's file, and the most that they take.
const OFFSET: usize = 1 << 30;
const BYTES: usize = 3 << 30;
const MOST_PER_PE: usize = 32 << 20;

/// A loop of short calls would fill the log. After this many of one name, the rest are one event.
const LONGEST_RUN: u32 = 100;
/// In nanoseconds: the most from the end of one such call to the end of the next.
const SHORT: u64 = 20_000;

const NO_PEER: u32 = u32::MAX;
const SEVERAL: u32 = u32::MAX - 1;
const STREAM: u32 = 1 << 31;

/// Which way bytes move, as the PE that makes the call sees it.
#[derive(Clone, Copy)]
pub enum Flow {
    Sent,
    Fetched,
}

/// Where an event happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// By its id.
    Thread(u32),
    /// In the order of their first use.
    Stream(u32),
}

/// A log begins with this, and its entries follow.
#[repr(C, align(128))]
struct Head {
    /// Those that found no room too.
    entries: AtomicUsize,
    /// By [`Flow`] and peer.
    traffic: [[AtomicU64; MAX_PES]; 2],
}

#[repr(C)]
struct Entry {
    /// Written last. It is 0 in an entry that was taken back.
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
pub struct Tracer {
    log: Mapping,
    room: usize,
}

/// What a thread is doing in a log.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The address of the log that has its name.
    log: usize,
    thread: u32,
    current: Option<usize>,
    /// Its latest entry, and how many short calls of that name have come in a row.
    previous: Option<(usize, u32)>,
}

thread_local! {
    static CURSOR: Cell<Cursor> = Cell::default();
}

/// A call, which ends when this is dropped.
pub struct Span<'a> {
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
        // SAFETY: likewise for the entries behind it.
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

    /// Starts a call of the calling thread.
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

    /// Adds work that stream `number` has done.
    pub fn record(&self, number: u32, name: &str, times: [u64; 2]) {
        self.push(STREAM | number, name, 1, times);
    }

    /// Counts bytes, which are those of the calling thread's call if it is in one.
    #[cold]
    pub fn count(&self, flow: Flow, pe: usize, bytes: u64) {
        self.count_aside(flow, pe, bytes);
        let cursor = CURSOR.get();
        if let Some(index) = cursor.current.filter(|_| cursor.log == self.log.start()) {
            self.entries()[index].add(pe as u32, bytes);
        }
    }

    /// Counts bytes that are no call's.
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
            // A loop that was interrupted goes on being one.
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
    pub track: Track,
    pub name: String,
    pub start: u64,
    /// `None` if the PE never came out of it.
    pub end: Option<u64>,
    pub calls: u32,
    /// If there was just one.
    pub peer: Option<usize>,
    pub bytes: u64,
}

/// What one PE recorded.
pub struct Trace {
    pub events: Vec<Event>,
    /// The names that its threads had.
    pub threads: Vec<(Track, String)>,
    /// Events that found no room.
    pub lost: usize,
    /// The bytes that it sent to each PE, and those that it fetched from each.
    pub traffic: [Vec<u64>; 2],
}

impl Trace {
    /// That of `pe`, which has ended. It is empty if that was on another machine.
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
