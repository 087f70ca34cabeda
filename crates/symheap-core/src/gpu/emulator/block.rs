//! What the threads of an emulated block share, and one thread's view of it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use corosensei::Yielder;
use symheap_device::abi::emulated::{
    self, Access, Divergence, Line as SourceLine, Operation, Pause, Put, ThreadPosition, WARP,
};

use super::held::Held;
use super::meter::{Clock, Meter};
use super::{lockstep, mutation, races};

/// Shared memory starts filled with this, so that a kernel that relies on zeros fails on the
/// emulator too.
const JUNK: u8 = 0xa5;

#[derive(Clone)]
#[repr(C, align(128))]
struct Line([u8; 128]);

/// Arrays that are allocated on first use, and never move.
#[derive(Clone, Default)]
pub struct Arrays(Vec<((u64, usize), Vec<Line>)>);

impl Arrays {
    fn address(&mut self, id: u64, bytes: usize, fill: u8) -> usize {
        let i = self.0.iter().position(|(key, _)| *key == (id, bytes)).unwrap_or_else(|| {
            self.0.push(((id, bytes), vec![Line([fill; _]); bytes.div_ceil(size_of::<Line>())]));
            self.0.len() - 1
        });
        self.0[i].1.as_mut_ptr() as usize
    }

    /// The offset of `at` if the arrays were laid end to end, if it lies in one.
    fn offset_of(&self, at: usize) -> Option<usize> {
        let mut before = 0;
        self.0.iter().find_map(|(_, lines)| {
            let (offset, bytes) =
                (at.wrapping_sub(lines.as_ptr() as usize), size_of_val(&lines[..]));
            before += bytes;
            (offset < bytes).then(|| before - bytes + offset)
        })
    }

    pub fn set(&mut self, id: u64, bytes: &[u8]) {
        let at = self.address(id, bytes.len(), 0);
        // SAFETY: the array has that size, and is ours alone while we have `&mut self`.
        unsafe { (at as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

/// What the blocks of a grid share.
pub struct Common {
    pub constants: RefCell<Arrays>,
    pub held: RefCell<Held>,
    pub meter: Arc<Meter>,
    /// The clock with which each thread begins, if the link model is measuring.
    pub start: Option<Clock>,
    pub races: Option<Rc<races::Launch>>,
    pub is_lockstep: bool,
}

pub struct Block {
    rank: usize,
    shared: RefCell<Arrays>,
    dynamic_bytes: usize,
    mailboxes: Vec<[Cell<u32>; WARP]>,
    /// Its warps, if they run in lockstep.
    warps: Vec<lockstep::Warp>,
    common: Rc<Common>,
}

impl Block {
    pub fn new(rank: usize, threads: usize, dynamic_bytes: usize, common: Rc<Common>) -> Self {
        let mailboxes = vec![[const { Cell::new(0) }; WARP]; 2 * threads.div_ceil(WARP)];
        let warps = if common.is_lockstep { threads.div_ceil(WARP) } else { 0 };
        let warps = (0..warps).map(|_| lockstep::Warp::default()).collect();
        Self { rank, shared: RefCell::default(), dynamic_bytes, mailboxes, warps, common }
    }
}

pub struct Thread {
    pub place: ThreadPosition,
    pub block: Rc<Block>,
    /// The index of the one of its warp's two mailboxes that it uses next.
    pub mailbox: Cell<usize>,
    /// Its time in the link model, if that is measuring.
    pub clock: Cell<Option<Clock>>,
    /// Its state in the race detector, if that is on.
    pub races: Option<Box<RefCell<races::ThreadState>>>,
    /// Set as the thread starts.
    pub yielder: Cell<*const Yielder<(), Pause>>,
}

impl Thread {
    /// Tells the link model and the race detector that the thread has ended.
    pub fn finish(&self) {
        self.clock.get().inspect(|&clock| self.block.common.meter.finish(clock));
        self.with_races(races::ThreadState::finish);
    }

    fn with_races<R>(&self, work: impl FnOnce(&mut races::ThreadState) -> R) -> Option<R> {
        self.races.as_ref().map(|races| work(&mut races.borrow_mut()))
    }
}

impl emulated::Thread for Thread {
    fn place(&self) -> &ThreadPosition {
        &self.place
    }

    fn pause(&self, why: Pause) {
        // SAFETY: only the thread's own coroutine calls this, and the yielder lives on its stack.
        unsafe { &*self.yielder.get() }.suspend(why);
    }

    fn synchronize(&self, which: Pause) {
        let arrival = self.with_races(|races| races.arrive(which));
        self.pause(which);
        arrival.and_then(|arrival| self.with_races(|races| races.leave(which, arrival)));
    }

    fn next_mailbox(&self) -> &[Cell<u32>; WARP] {
        &self.block.mailboxes[self.mailbox.replace(self.mailbox.get() ^ 1)]
    }

    fn static_shared(&self, id: u64, bytes: usize) -> usize {
        self.block.shared.borrow_mut().address(id, bytes, JUNK)
    }

    fn dynamic_shared(&self) -> (usize, usize) {
        (self.static_shared(0, self.block.dynamic_bytes), self.block.dynamic_bytes)
    }

    fn constant(&self, id: u64, bytes: usize) -> usize {
        self.block.common.constants.borrow_mut().address(id, bytes, 0)
    }

    fn hold(&self, put: Put, operation: Operation) {
        let flag = self.with_races(|races| races.check(operation, |_| None, None)).flatten();
        self.block.common.held.borrow_mut().add(self.block.rank, put, flag.map(Box::new));
    }

    fn deliver(&self) {
        self.block.common.held.borrow_mut().deliver(self.block.rank);
    }

    fn observe(&self, access: Access) {
        self.block.common.meter.watcher.iter().for_each(|watch| watch(access));
        self.clock
            .update(|clock| clock.map(|clock| self.block.common.meter.observe(clock, access)));
    }

    fn check(&self, operation: Operation, perform: &mut dyn FnMut()) {
        let in_shared = |at| self.block.shared.borrow().offset_of(at);
        match &self.races {
            Some(races) => {
                _ = races.borrow_mut().check(mutation::weaken(operation), in_shared, Some(perform))
            }
            None => perform(),
        }
    }

    fn note_call(&self, line: SourceLine) {
        self.with_races(|races| races.note_call(line));
    }

    fn excuse_close_after_pull(&self) {
        if !mutation::unexcuses() {
            self.with_races(|races| races.excuse_close_after_pull());
        }
    }

    fn diverge(&self, point: Divergence) {
        // Each warp has two mailboxes.
        if let Some(warp) = self.block.warps.get(self.mailbox.get() / 2) {
            warp.pass(point, |why| self.pause(why));
        }
    }
}
