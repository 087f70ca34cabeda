//! Heap memory in the job's file: the host space, and the emulator's device space.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::{Backing, Extent, LARGE};
use crate::base::{Bytes, available_memory};
use crate::job::Window;
use crate::{Result, bail, lock};

/// Backs a heap with the job's memory file. Pages are allocated when they are first touched, so
/// acquiring a range only checks and records that there is room for it.
pub struct FileBacking {
    window: Arc<Window>,
    me: usize,
    registered: bool,
    promise: Mutex<Promise>,
}

#[derive(Clone, Copy, Default)]
struct Promise {
    /// The size that the environment variables guarantee.
    reserved: usize,
    acquired: usize,
}

impl Promise {
    fn bytes(self) -> usize {
        self.reserved.max(self.acquired)
    }
}

impl FileBacking {
    /// Backs the segment of PE `me` in `window`. `registered` says whether GPUs register its
    /// blocks.
    pub fn new(window: Arc<Window>, me: usize, registered: bool) -> Self {
        Self { window, me, registered, promise: Mutex::default() }
    }

    fn addresses(&self, pe: usize, offsets: &Range<usize>) -> Range<usize> {
        let segment = self.window.job.segment_in(&self.window, pe);
        segment + offsets.start..segment + offsets.end
    }

    /// Updates the memory that is set aside for this heap. Touching more than the node has would
    /// get a PE killed, so this fails beforehand.
    fn change_promise(&self, change: impl FnOnce(Promise) -> Promise) -> Result<()> {
        let (job, mut promise) = (&self.window.job, lock(&self.promise));
        let (old, new) = (promise.bytes(), change(*promise));
        if new.bytes() <= old {
            job.withdraw_promise(old - new.bytes());
        } else if let needed = job.promise(new.bytes() - old)
            && let Some(free) = available_memory().filter(|&free| free < needed)
        {
            job.withdraw_promise(new.bytes() - old);
            bail!(
                OutOfMemory,
                "the node's heaps would have {} of host memory yet to touch, and {} is free",
                Bytes(needed as u128),
                Bytes(free as u128)
            );
        }
        *promise = new;
        Ok(())
    }
}

/// The chunks are small, so that a long-lived block keeps little memory from being released.
fn chunks_of(offsets: Range<usize>) -> Vec<Range<usize>> {
    let starts = (offsets.start / LARGE * LARGE..offsets.end).step_by(LARGE);
    starts.map(|start| start.max(offsets.start)..offsets.end.min(start + LARGE)).collect()
}

impl Backing for FileBacking {
    fn is_registered(&self) -> bool {
        self.registered
    }

    fn reserve(&self, _: usize, bytes: usize) -> Result<Option<Range<usize>>> {
        self.change_promise(|promise| Promise { reserved: bytes, ..promise }).map(|()| None)
    }

    fn acquire(&self, offsets: Range<usize>) -> Result<Vec<Range<usize>>> {
        self.change_promise(|old| Promise { acquired: old.acquired + offsets.len(), ..old })?;
        Ok(chunks_of(offsets))
    }

    fn acquire_control(&self, offsets: Range<usize>) -> Result<Vec<Range<usize>>> {
        Ok(chunks_of(offsets))
    }

    fn connect(&self, extents: &[Extent]) -> Result<()> {
        extents.iter().try_for_each(|(pe, offsets)| match self.addresses(*pe, offsets) {
            own if *pe == self.me => self.window.open_own(own),
            theirs => self.window.open(theirs),
        })
    }

    fn instances(&self, offset: usize) -> Vec<usize> {
        self.window.segments().map(|segment| segment + offset).collect()
    }

    unsafe fn release(&self, (pe, offsets): &Extent) {
        let addresses = self.addresses(*pe, offsets);
        // SAFETY: no PE uses the chunk, as this function requires.
        unsafe { self.window.close(addresses.clone()) };
        if *pe == self.me {
            // SAFETY: the chunk is this PE's, and no PE uses it, as this function requires.
            unsafe { self.window.discard(addresses) };
            let less = |old: Promise| Promise { acquired: old.acquired - offsets.len(), ..old };
            self.change_promise(less).expect("promising less cannot fail");
        }
    }
}

impl Drop for FileBacking {
    fn drop(&mut self) {
        self.window.job.withdraw_promise(lock(&self.promise).bytes());
    }
}
