//! The memory behind a PE's device heap, and host memory that kernels reach.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use super::chunk::{Chunk, Window};
use super::context::Context;
use super::driver as cu;
use crate::bootstrap::Membership;
use crate::bootstrap::unix::Parcel;
use crate::heap::Backing;
use crate::members::Members;
use crate::{Result, lock};

/// Host memory that all GPUs of the process reach at its own address.
pub struct Registration(Arc<Context>, usize);

impl Registration {
    pub fn new(context: &Arc<Context>, range: Range<usize>) -> Result<Self> {
        // SAFETY: pins pages without changing them; the owner drops this before it unmaps them.
        unsafe {
            context.enter()?.cuMemHostRegister_v2(
                range.start,
                range.len(),
                cu::REGISTER_PORTABLE_AND_MAPPED,
            )
        }?;
        Ok(Self(Arc::clone(context), range.start))
    }

    /// The same for a job's own pages, which a buffer of an earlier context may keep registered.
    pub fn shared(context: &Arc<Context>, range: Range<usize>) -> Result<Arc<Self>> {
        static ALL: Mutex<Vec<Weak<Registration>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|known| known.strong_count() > 0);
        if let Some(known) =
            all.iter().filter_map(Weak::upgrade).find(|known| known.1 == range.start)
        {
            return Ok(known);
        }
        Self::new(context, range).map(Arc::new).inspect(|new| all.push(Arc::downgrade(new)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the range was registered, and no kernel uses it any more.
        let _ = self.0.enter().map(|driver| unsafe { driver.cuMemHostUnregister(self.1) });
    }
}

/// The chunks that one PE has mapped: its own, and those of PEs in other processes. Each PE's heap
/// grows by itself, and a peer gets the chunks when the two next allocate together.
pub struct Memory {
    state: Mutex<State>,
    window: Arc<Window>,
    context: Arc<Context>,
    membership: Arc<Membership>,
    me: usize,
}

struct State {
    /// For each PE, its chunks from offset 0 on.
    chunks: Vec<Vec<Arc<Chunk>>>,
    /// For each PE, up to where it has been sent ours.
    sent: Vec<usize>,
    /// By offset: the program's own allocation, and then those of the other PEs' programs.
    borrowed: BTreeMap<usize, Vec<Arc<Chunk>>>,
}

impl State {
    fn end(&self, pe: usize) -> usize {
        self.chunks[pe].iter().map(|chunk| chunk.range.end).max().unwrap_or(0)
    }

    fn drop_above(&mut self, pe: usize, used: usize) {
        self.chunks[pe].retain(|chunk| chunk.range.start < used);
    }
}

impl Memory {
    pub fn new(
        context: Arc<Context>,
        window: Arc<Window>,
        membership: Arc<Membership>,
        me: usize,
    ) -> Self {
        let pes = membership.job.pes();
        let state = State {
            chunks: (0..pes).map(|_| Vec::new()).collect(),
            sent: vec![0; pes],
            borrowed: BTreeMap::new(),
        };
        Self { state: Mutex::new(state), window, context, membership, me }
    }

    /// The first of our chunks below `end` that `pe` has not been sent.
    fn export(&self, pe: usize, end: usize) -> Option<Result<Parcel<OwnedFd>>> {
        let State { chunks, sent, .. } = &mut *lock(&self.state);
        let chunk =
            chunks[self.me].iter().find(|chunk| chunk.range.start == sent[pe] && sent[pe] < end)?;
        sent[pe] = chunk.range.end;
        Some(chunk.export(pe))
    }

    /// Those of `members` that are in other processes of this machine.
    fn others<'a>(&'a self, members: &'a Members) -> impl Iterator<Item = usize> + 'a {
        let Membership { job, pes, .. } = &*self.membership;
        members.pes().iter().copied().filter(|&pe| job.is_here(pe) && !pes.contains(&pe))
    }

    fn slot(&self) -> usize {
        self.membership.job.slot(self.me)
    }

    fn import(&self, parcel: Parcel<OwnedFd>) -> Result<Arc<Chunk>> {
        self.window.import(self.membership.job.slot(parcel.pe), parcel)
    }
}

impl Backing for Memory {
    fn end(&self) -> usize {
        lock(&self.state).end(self.me)
    }

    fn acquire(&self, end: usize, _: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let range = state.end(self.me)..end;
        if !range.is_empty() {
            let uses = [
                self.membership.link.is_some(),
                self.membership.net.get().is_some_and(|net| net.reaches_gpus),
            ];
            let chunk = self.window.create(&self.context, self.slot(), range, uses)?;
            state.chunks[self.me].push(Arc::new(chunk));
        }
        Ok(())
    }

    fn is_connected(&self, members: &Members, end: usize) -> bool {
        let state = lock(&self.state);
        let has = |pe: usize| state.chunks[pe].iter().map(|chunk| chunk.range.len()).sum::<usize>();
        self.others(members)
            .all(|pe| state.sent[pe] >= end && has(pe) == state.end(pe) && has(pe) >= end)
    }

    fn connect(&self, members: &Members, end: usize) -> Result<()> {
        let Some(link) = &self.membership.link else { return Ok(()) };
        let outgoing =
            self.others(members).flat_map(|pe| std::iter::from_fn(move || self.export(pe, end)));
        let done = || self.is_connected(members, end);
        let take = |parcel: Parcel<OwnedFd>| {
            let (pe, chunk) = (parcel.pe, self.import(parcel)?);
            lock(&self.state).chunks[pe].push(chunk);
            Ok(())
        };
        link.trade((&self.membership.job, self.me), outgoing, take, done)
    }

    fn borrow(&self, from: usize, offsets: Range<usize>) -> Result<()> {
        let chunk = self.window.alias(from, self.slot(), offsets)?;
        if self.membership.link.is_some() {
            // Now, when all can still be told.
            chunk.export(self.me).map_err(|error| {
                let why = "the buffer needs CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR";
                crate::Error::new(crate::ErrorKind::Invalid, format!("{why}: {}", error.message()))
            })?;
        }
        lock(&self.state).borrowed.insert(chunk.range.start, vec![Arc::new(chunk)]);
        Ok(())
    }

    fn share_borrowed(&self, members: &Members, offset: usize) -> Result<()> {
        let Some(link) = &self.membership.link else { return Ok(()) };
        let outgoing =
            self.others(members).map(|pe| lock(&self.state).borrowed[&offset][0].export(pe));
        let theirs = RefCell::new(Vec::new());
        let take = |parcel| self.import(parcel).map(|chunk| theirs.borrow_mut().push(chunk));
        let done = || theirs.borrow().len() == self.others(members).count();
        link.trade((&self.membership.job, self.me), outgoing, take, done)?;
        lock(&self.state).borrowed.entry(offset).or_default().extend(theirs.into_inner());
        Ok(())
    }

    fn give_back(&self, offset: usize) {
        lock(&self.state).borrowed.remove(&offset);
    }

    fn undo(&self, used: usize) {
        let mut state = lock(&self.state);
        let sent = state.sent.iter().copied().max().unwrap_or(0);
        state.drop_above(self.me, used.max(sent));
    }

    fn shrink(&self, used: usize) {
        let mut state = lock(&self.state);
        state.drop_above(self.me, used);
        let end = state.end(self.me);
        state.sent.iter_mut().for_each(|sent| *sent = end.min(*sent));
    }

    fn forget(&self, used: &[(usize, usize)]) {
        let mut state = lock(&self.state);
        used.iter()
            .filter(|(pe, _)| *pe != self.me)
            .for_each(|&(pe, used)| state.drop_above(pe, used));
    }
}
