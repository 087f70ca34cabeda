//! How the threads of a kernel synchronise: PTX's barriers, and its release and acquire patterns.
//!
//! The model goes beyond PTX's in two ways that symheap promises. What a release fence at system scope has
//! covered is complete, so a flag releases it even if another thread writes that flag afterwards. And
//! the start of a kernel counts as a release fence, and its end as an acquire fence.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use symheap_device::abi::emulated::{Instruction, Line, Operation, Pause, Scope};
use symheap_device::abi::{ALLOCATION_TABLE, STAGING_LOCKS};

use super::Detector;
use super::clock::{Agent, Clock, Entry, Time};
use super::flag::{Flag, Release};
use super::log::{Clocks, Position};
use super::report::{Memory, Race, Sighting};
use super::shadow::{self, GRAIN, Record, cells};
use super::sites::{Lines, Site, in_library};
use super::stream::Submission;

/// Added to an offset in the host window, to tell its shadow from that of the device window.
const HOST: usize = 1 << 62;

/// What the threads of a launch share.
pub struct Launch {
    submission: Submission,
    /// The start of the host window.
    host_window: usize,
    /// The addresses of the abort word, the reports and the wait records.
    job_header: Range<usize>,
    is_builtin: bool,
    began: Time,
    first: Rc<Clock>,
    /// The time of the threads' accesses. Each release moves it on.
    now: Cell<Time>,
    /// What the threads that have ended knew.
    last: RefCell<Rc<Clock>>,
    /// The latest clock that a thread has released to the hosts.
    told: Cell<Position>,
    clocks: RefCell<Clocks>,
    lines: RefCell<Lines>,
}

impl Launch {
    /// Begins a launch on the PE whose host segment is at `host_segment`.
    pub fn begin(submission: Submission, host_segment: usize, is_builtin: bool) -> Rc<Self> {
        let detector = &submission.stream.detector;
        let mut clocks = Clocks::new(detector);
        let first = submission.begin(&mut clocks);
        let began = detector.tables().log.advance(1);
        let before = submission.stream.agent.rank() << detector.job.segment_shift();
        Rc::new(Self {
            job_header: detector.job.kernel_pages(),
            submission,
            host_window: host_segment.wrapping_sub(before),
            is_builtin,
            began,
            now: began.into(),
            last: Rc::clone(&first).into(),
            first,
            told: 0.into(),
            clocks: clocks.into(),
            lines: RefCell::default(),
        })
    }

    /// Call this once all threads have finished.
    pub fn end(&self) {
        self.submission.end(&self.last.borrow(), &mut self.clocks.borrow_mut());
    }

    fn detector(&self) -> &Detector {
        &self.submission.stream.detector
    }

    /// Returns a time after all accesses so far.
    fn tick(&self) -> Time {
        self.now.set(self.detector().tables().log.advance(1));
        self.now.get()
    }

    /// Hosts read their memory unseen, so what is released to it counts as known to all of them.
    fn release_to_hosts(&self, release: Release, clocks: &mut Clocks) {
        if self.told.replace(release.wide) != release.wide {
            self.detector().tell_hosts(release.wide, clocks);
            self.detector().job.host_order().share();
        }
    }
}

/// Whether `clock` orders the access `old` before what follows it.
pub(super) fn precedes(clock: &Clock, old: &Record) -> bool {
    clock.covers(old.agent, old.time)
        || !old.instruction.writes() && clock.excuses_read(old.agent, old.time)
}

/// A barrier of a warp, a block or a cluster.
#[derive(Default)]
pub struct Meeting(RefCell<Attendance>);

#[derive(Default)]
struct Attendance {
    /// What the threads that have arrived know.
    gathered: Option<Rc<Clock>>,
    /// The blocks that have arrived, if it is a cluster's.
    blocks: Vec<Agent>,
    /// What their fences have completed: the clocks, and the entries of their own threads.
    fenced: Option<(Rc<Clock>, Vec<Entry>)>,
    /// How often it has opened.
    openings: u64,
    /// What all knew when it last opened, and when that was.
    opened: Option<(Rc<Clock>, Time)>,
}

/// What the threads of a block share.
pub struct BlockState {
    launch: Rc<Launch>,
    of_warps: Vec<Meeting>,
    of_block: Meeting,
    of_cluster: Rc<Meeting>,
    /// The shadow of its shared memory.
    shared: RefCell<Vec<shadow::Cell>>,
}

impl BlockState {
    pub fn new(launch: &Rc<Launch>, warps: usize, of_cluster: &Rc<Meeting>) -> Rc<Self> {
        Rc::new(Self {
            launch: Rc::clone(launch),
            of_warps: (0..warps).map(|_| Meeting::default()).collect(),
            of_block: Meeting::default(),
            of_cluster: Rc::clone(of_cluster),
            shared: RefCell::default(),
        })
    }

    fn meeting(&self, which: Pause, warp: usize) -> &RefCell<Attendance> {
        match which {
            Pause::Warp => &self.of_warps[warp].0,
            Pause::Block => &self.of_block.0,
            _ => &self.of_cluster.0,
        }
    }
}

/// All that precedes a thread's next operation. Its own barriers are kept apart from the clock, which
/// therefore stays the same for a whole block.
#[derive(Clone)]
struct Past {
    clock: Rc<Clock>,
    /// When it last passed a barrier of its warp, and of its block.
    warp: Time,
    block: Time,
}

impl Past {
    /// The entries for the barriers of thread `me`, and for itself at the time `now`.
    fn own(&self, me: Agent, now: Time) -> [Entry; 3] {
        [(me.block(), self.block), (me.warp(), self.warp), (me, now)]
    }

    fn whole(&self, me: Agent, now: Time) -> Clock {
        self.clock.with(&self.own(me, now))
    }
}

/// A strong store that the emulator has delayed. It releases nothing until it is delivered.
pub struct Delayed {
    launch: Rc<Launch>,
    at: usize,
    bytes: usize,
    flag: Flag,
}

impl Delayed {
    pub fn deliver(self, perform: impl Fn()) {
        let Self { launch, at, bytes, flag } = self;
        let store = |mut page: shadow::Page| {
            set_flags(&mut page, at, bytes, flag, &mut launch.clocks.borrow_mut());
            perform();
        };
        launch.detector().with_page(at, true, store).unwrap_or_else(&perform);
    }
}

fn set_flags(page: &mut shadow::Page, at: usize, bytes: usize, flag: Flag, clocks: &mut Clocks) {
    for (at, mask) in cells(at, bytes) {
        Flag { writer: Record { mask, ..flag.writer }, ..flag }
            .store_in(page.flags_mut(at), clocks);
    }
}

/// One thread's state.
pub struct ThreadState {
    block: Rc<BlockState>,
    me: Agent,
    warp: usize,
    past: Past,
    /// What its strong reads have seen, and its next acquire fence will add to its past.
    seen: Rc<Clock>,
    /// What its own fences make its strong writes release.
    fenced: Release,
    /// A later fence at system scope. Most threads write no flag, so it is not published yet.
    unpublished: Option<(Past, Time)>,
    /// Its latest fence at system scope, until a barrier tells other threads of it.
    unshared: Option<(Past, Time)>,
    /// What it has released by writes to these addresses, which its later writes there release too.
    released: BTreeMap<usize, Release>,
    /// Whether its next strong write excuses the reads in its past.
    excuses_reads: bool,
    /// Whether it is writing a wait record. Whether it does so depends on timing, so the loads and the
    /// fence in there do not count.
    is_in_wait_record: bool,
    call: Site,
}

impl ThreadState {
    pub fn new(block: &Rc<BlockState>, block_rank: usize, rank: usize) -> Self {
        let launch = &block.launch;
        Self {
            block: Rc::clone(block),
            me: launch.submission.stream.agent.thread(block_rank, rank),
            warp: rank / symheap_device::abi::emulated::WARP,
            past: Past { clock: Rc::clone(&launch.first), warp: 0, block: 0 },
            seen: launch.clocks.borrow().empty(),
            fenced: Release::NONE,
            unpublished: None,
            unshared: None,
            released: BTreeMap::new(),
            excuses_reads: false,
            is_in_wait_record: false,
            call: launch.submission.call,
        }
    }

    pub fn note_call(&mut self, line: Line) {
        let launch = &self.block.launch;
        if !launch.is_builtin && in_library(line).is_none() {
            self.call = launch.lines.borrow_mut().site(launch.detector(), line);
        }
    }

    pub fn excuse_close_after_pull(&mut self) {
        self.excuses_reads = true;
    }

    /// Arrives at a barrier. Returns what [`leave`](Self::leave) takes.
    pub fn arrive(&mut self, which: Pause) -> u64 {
        let (mut meeting, clock) =
            (self.block.meeting(which, self.warp).borrow_mut(), &self.past.clock);
        let clocks = &mut self.block.launch.clocks.borrow_mut();
        meeting.gathered = Some(clocks.join(meeting.gathered.as_ref().unwrap_or(clock), clock));
        if let Some((past, time)) = self.unshared.take() {
            let (all, entries) = meeting.fenced.get_or_insert_with(|| (clocks.empty(), vec![]));
            *all = clocks.join(all, &past.clock);
            entries.extend(past.own(self.me, time));
        }
        if which == Pause::Cluster && !meeting.blocks.contains(&self.me.block()) {
            meeting.blocks.push(self.me.block());
        }
        meeting.openings
    }

    /// Leaves a barrier. The first thread to leave finds that all have arrived, and none has gone on.
    pub fn leave(&mut self, which: Pause, openings: u64) {
        let mut meeting = self.block.meeting(which, self.warp).borrow_mut();
        if meeting.openings == openings {
            let (now, mut clock) =
                (self.block.launch.tick(), meeting.gathered.take().expect("it has arrived"));
            if which == Pause::Cluster {
                clock = Rc::new(
                    clock.with(&Vec::from_iter(meeting.blocks.iter().map(|&block| (block, now)))),
                );
            }
            if let Some((all, entries)) = meeting.fenced.take() {
                clock = Clock::join(&clock, &Rc::new(all.with(&entries).as_complete()));
            }
            (meeting.openings, meeting.opened) = (openings + 1, Some((clock, now)));
        }
        let (clock, time) = meeting.opened.clone().expect("it has opened");
        let block = if which == Pause::Warp { self.past.block } else { time };
        (self.past, self.excuses_reads) = (Past { clock, warp: time, block }, false);
    }

    /// Ends the thread, which counts as arriving at its barriers.
    pub fn finish(&mut self) {
        self.unshared = None;
        for which in [Pause::Warp, Pause::Block, Pause::Cluster] {
            self.arrive(which);
        }
        let launch = &self.block.launch;
        let (mut last, mut clocks) = (launch.last.borrow_mut(), launch.clocks.borrow_mut());
        for clock in [&self.past.clock, &self.seen] {
            *last = clocks.join(&last, clock);
        }
    }

    /// Whether the thread's next operation follows the access `old`.
    #[inline]
    fn follows(&self, old: &Record) -> bool {
        let (Self { me, past, .. }, Record { agent, time, .. }) = (self, *old);
        agent == *me
            || agent.block() == me.block() && time < past.block
            || agent.warp() == me.warp() && time < past.warp
            || agent.stream() == me.stream() && time < self.block.launch.began
            || precedes(&past.clock, old)
    }

    fn fence(&mut self, Operation { acquires, releases, scope, .. }: Operation) {
        let launch = &self.block.launch;
        let clocks = &mut launch.clocks.borrow_mut();
        if acquires {
            let seen = std::mem::replace(&mut self.seen, clocks.empty());
            self.past.clock = clocks.join(&self.past.clock, &seen);
        }
        if releases && scope == Scope::Sys {
            self.unpublished = Some((self.past.clone(), launch.tick()));
            self.unshared.clone_from(&self.unpublished);
        } else if releases {
            let narrow = clocks.publish(&Rc::new(self.past.whole(self.me, launch.tick())));
            self.fenced = Release { narrow, scope, ..self.fenced };
        }
    }

    /// What the strong write `operation` releases.
    fn release(&mut self, operation: Operation, launch: &Launch, clocks: &mut Clocks) -> Release {
        if let Some((past, time)) = self.unpublished.take() {
            self.fenced.wide = clocks.publish(&Rc::new(past.whole(self.me, time).as_complete()));
        }
        if std::mem::take(&mut self.excuses_reads) {
            let mut clock = Rc::new(self.past.whole(self.me, launch.tick()).as_excuse());
            clocks.acquire(&mut clock, self.fenced.wide);
            self.fenced.wide = clocks.publish(&clock);
        }
        if operation.releases {
            let clock = clocks.publish(&Rc::new(self.past.whole(self.me, launch.tick())));
            self.released.insert(operation.at, Release::of(clock, operation.scope));
        }
        let own = self.released.get(&operation.at).copied().unwrap_or(Release::NONE);
        let completed = Release::of(clocks.publish_completed(&self.past.clock), Scope::Sys);
        own.and(self.fenced, clocks).and(completed, clocks).within(operation.scope, clocks)
    }

    /// Takes in the clock at `position`, which a strong read has found. A known race needs no acquire.
    fn see(&mut self, position: Position, acquires: bool, clocks: &mut Clocks) {
        if position != 0 {
            let [clock, excuses] = clocks.load_with_excuses(position);
            self.past.clock =
                clocks.join(&self.past.clock, if acquires { &clock } else { &excuses });
            if !acquires {
                self.seen = clocks.join(&self.seen, &clock);
            }
        }
    }

    /// Checks `operation`, and calls `perform` to make it. With no `perform` it is a delayed store.
    /// `in_shared` gives the offset of an address in the block's shared memory.
    pub fn check(
        &mut self,
        operation: Operation,
        in_shared: impl Fn(usize) -> Option<usize>,
        mut perform: Option<&mut dyn FnMut()>,
    ) -> Option<Delayed> {
        let launch = &Rc::clone(&self.block.launch);
        let (detector, Operation { instruction, scope, at, .. }) = (launch.detector(), operation);
        let mut delayed = None;
        if launch.job_header.contains(&at) {
            // A record's last store is the only one that releases.
            self.is_in_wait_record =
                (self.is_in_wait_record || instruction.writes()) && !operation.releases;
        } else if self.is_in_wait_record {
        } else if instruction == Instruction::Fence {
            self.fence(operation);
        } else if let Some(at) = detector.offset_in(detector.window, at) {
            // Kernels only read the tables of the control block, and the host may be rewriting them.
            let first = if scope == Scope::Weak { 0 } else { ALLOCATION_TABLE };
            if !(first..STAGING_LOCKS).contains(&detector.in_segment(at)) {
                delayed = self.check_device(launch, operation, at, &mut perform);
            }
        } else if let Some(at) = in_shared(at) {
            self.check_shared(launch, operation, at);
        } else {
            self.check_host(launch, operation, &mut perform);
        }
        perform.into_iter().for_each(|perform| perform());
        delayed
    }

    fn record(
        &self,
        launch: &Launch,
        Operation { instruction, scope, line, .. }: Operation,
    ) -> Record {
        let line = launch.lines.borrow_mut().site(launch.detector(), line);
        let (time, agent, call) = (launch.now.get(), self.me, self.call);
        Record { time, agent, line, call, mask: 0, instruction, scope }
    }

    /// Records an access in `cell`, and returns a race that it has.
    #[inline]
    fn add(&self, cell: &mut shadow::Cell, second: Record, memory: Memory) -> Option<Race> {
        cell.add(second, |old| self.follows(old)).map(|first| Race { first, second, memory })
    }

    fn report(&self, race: Option<Race>, launch: &Launch) {
        if let Some(race) = race {
            launch.detector().report(race, self.past.clock.unseen, &mut launch.clocks.borrow_mut());
        }
    }

    /// A flag changes together with its word, under the page's lock, so that a read finds the release
    /// of the very write that it sees.
    fn check_device(
        &mut self,
        launch: &Rc<Launch>,
        operation: Operation,
        at: usize,
        perform: &mut Option<&mut dyn FnMut()>,
    ) -> Option<Delayed> {
        let Operation { instruction, scope, bytes, acquires, .. } = operation;
        let (record, is_strong) = (self.record(launch, operation), scope != Scope::Weak);
        let mut clocks = launch.clocks.borrow_mut();
        let mut flag = (is_strong && instruction.writes()).then(|| Flag {
            writer: record,
            release: self.release(operation, launch, &mut clocks),
        });
        let (mut race, mut sighting) = (None, None);
        launch.detector().with_page(at, true, |mut page| {
            if is_strong && instruction.reads() {
                self.see(page.head.copied, acquires, &mut clocks);
                let mut previous = [0; 2];
                for &flag in cells(at, bytes).flat_map(|(at, mask)| page.flags(at, mask)) {
                    let offers = flag.offers(&record);
                    if std::mem::replace(&mut previous, offers) != offers {
                        offers.into_iter().for_each(|clock| self.see(clock, acquires, &mut clocks));
                    }
                    if flag.writer.agent.block() != self.me.block() {
                        sighting = Some(Sighting { flag, reader: record });
                    }
                }
            }
            for (at, mask) in cells(at, bytes) {
                race =
                    self.add(page.cell(at), Record { mask, ..record }, Memory::Device(at)).or(race);
            }
            if let Some(perform) = perform.take() {
                flag.take()
                    .into_iter()
                    .for_each(|flag| set_flags(&mut page, at, bytes, flag, &mut clocks));
                perform();
            }
        });
        drop(clocks);
        sighting.into_iter().for_each(|sighting| launch.detector().note_sighting(sighting));
        self.report(race, launch);
        flag.map(|flag| Delayed { launch: Rc::clone(launch), at, bytes, flag })
    }

    fn check_shared(&mut self, launch: &Launch, operation: Operation, at: usize) {
        let (record, mut shadow) = (self.record(launch, operation), self.block.shared.borrow_mut());
        for (at, mask) in cells(at, operation.bytes) {
            if shadow.len() <= at / GRAIN {
                shadow.resize(at / GRAIN + 1, shadow::Cell::EMPTY);
            }
            self.report(
                self.add(&mut shadow[at / GRAIN], Record { mask, ..record }, Memory::Shared),
                launch,
            );
        }
    }

    /// Flags in host memory synchronise through the clock of all hosts. Only the symmetric heap has a
    /// shadow, since other addresses differ between processes, and are reused unseen.
    fn check_host(
        &mut self,
        launch: &Launch,
        operation: Operation,
        perform: &mut Option<&mut dyn FnMut()>,
    ) {
        let (detector, Operation { instruction, scope, at, bytes, .. }) =
            (launch.detector(), operation);
        let offset = detector.offset_in(launch.host_window, at);
        let record = offset.map(|_| self.record(launch, operation));
        if scope != Scope::Weak {
            let clocks = &mut launch.clocks.borrow_mut();
            if instruction.writes() {
                launch.release_to_hosts(self.release(operation, launch, clocks), clocks);
            }
            if instruction.reads() {
                perform.take().into_iter().for_each(|perform| perform());
                self.see(detector.job.host_order().latest(), operation.acquires, clocks);
            }
        }
        let Some((at, record)) = offset.zip(record) else { return };
        let race = detector.with_page(HOST + at, true, |mut page| {
            let add =
                |(at, mask)| self.add(page.cell(at), Record { mask, ..record }, Memory::Host(at));
            cells(at, bytes).filter_map(add).last()
        });
        self.report(race.flatten(), launch);
    }
}
