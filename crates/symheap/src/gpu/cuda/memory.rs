//! The device window, the memory behind it, and host memory that kernels reach.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use symheap_device::abi::SLOT_ALIGN;

use super::context::Context;
use super::driver::{self as cu, Allocation, output};
use crate::bootstrap::Membership;
use crate::bootstrap::local::Parcel;
use crate::error::Bytes;
use crate::heap::Backing;
use crate::members::Members;
use crate::{Error, ErrorKind, Result, lock};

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

/// Addresses for a slot of each PE.
pub struct Window {
    start: usize,
    bytes: usize,
    shift: u32,
    /// For every GPU of this process.
    access: Vec<cu::Access>,
    context: Arc<Context>,
}

impl Window {
    pub fn reserve(contexts: &[Arc<Context>], pes: usize, shift: u32) -> Result<Self> {
        let (context, bytes) = (Arc::clone(&contexts[0]), pes << shift);
        let driver = context.enter()?;
        // SAFETY: writes one address.
        let start = output(|at| unsafe { driver.cuMemAddressReserve(at, bytes, SLOT_ALIGN, 0, 0) })
            .map_err(|refusal| {
                Error::system(&format!("reserve {} of GPU addresses", Bytes(bytes as u128)))(
                    Error::from(refusal),
                )
            })?;
        let devices: std::collections::BTreeSet<c_int> =
            contexts.iter().map(|context| context.device).collect();
        let access = |device| cu::Access {
            location_kind: cu::LOCATION_DEVICE,
            device,
            flags: cu::ACCESS_READ_WRITE,
        };
        Ok(Self { start, bytes, shift, access: devices.into_iter().map(access).collect(), context })
    }

    pub fn slot(&self, pe: usize) -> usize {
        self.start + (pe << self.shift)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: every chunk has kept the window alive until it was unmapped.
        let _ = self
            .context
            .enter()
            .map(|driver| unsafe { driver.cuMemAddressFree(self.start, self.bytes) });
    }
}

/// Physical memory, mapped in one slot.
struct Chunk {
    allocation: Allocation,
    at: usize,
    range: Range<usize>,
    window: Arc<Window>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let Ok(driver) = self.window.context.enter() else { return };
        // SAFETY: nothing uses the chunk any more. Unmapping one that was never mapped just fails.
        unsafe {
            let _ = driver.cuMemUnmap(self.at, self.range.len());
            let _ = driver.cuMemRelease(self.allocation);
        }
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
    chunks: Vec<Vec<Chunk>>,
    /// For each PE, up to where it has been sent ours.
    sent: Vec<usize>,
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
        let state = State { chunks: (0..pes).map(|_| Vec::new()).collect(), sent: vec![0; pes] };
        Self { state: Mutex::new(state), window, context, membership, me }
    }

    fn map(&self, allocation: Allocation, pe: usize, range: Range<usize>) -> Result<Chunk> {
        let (window, driver, bytes) = (&self.window, self.context.enter()?, range.len());
        let chunk = Chunk {
            allocation,
            at: window.slot(pe) + range.start,
            range,
            window: Arc::clone(window),
        };
        // SAFETY: the addresses are reserved and unmapped, and the allocation has their size.
        unsafe {
            driver.cuMemMap(chunk.at, bytes, 0, allocation, 0)?;
            driver.cuMemSetAccess(chunk.at, bytes, window.access.as_ptr(), window.access.len())?;
        }
        Ok(chunk)
    }

    fn import(&self, Parcel { pe, offsets, file }: Parcel<OwnedFd>) -> Result<()> {
        let (driver, raw) = (self.context.enter()?, file.as_raw_fd() as usize);
        // SAFETY: the file is open, and the driver checks that it is an allocation.
        let allocation = output(|to| unsafe {
            driver.cuMemImportFromShareableHandle(to, raw, cu::HANDLE_FILE_DESCRIPTOR)
        })?;
        let chunk = self.map(allocation, pe, offsets)?;
        lock(&self.state).chunks[pe].push(chunk);
        Ok(())
    }

    /// The first of our chunks below `end` that `pe` has not been sent.
    fn export(&self, pe: usize, end: usize) -> Option<Result<Parcel<OwnedFd>>> {
        let State { chunks, sent } = &mut *lock(&self.state);
        let chunk =
            chunks[self.me].iter().find(|chunk| chunk.range.start == sent[pe] && sent[pe] < end)?;
        sent[pe] = chunk.range.end;
        // SAFETY: writes one descriptor, which is new and ours.
        Some(self.context.enter().and_then(|driver| unsafe {
            let file = output(|file| {
                driver.cuMemExportToShareableHandle(
                    file,
                    chunk.allocation,
                    cu::HANDLE_FILE_DESCRIPTOR,
                    0,
                )
            })?;
            Ok(Parcel { pe, offsets: chunk.range.clone(), file: OwnedFd::from_raw_fd(file) })
        }))
    }

    /// Those of `members` that are in other processes.
    fn others<'a>(&'a self, members: &'a Members) -> impl Iterator<Item = usize> + 'a {
        members.pes().iter().copied().filter(|pe| !self.membership.pes.contains(pe))
    }
}

impl Backing for Memory {
    fn end(&self) -> usize {
        lock(&self.state).end(self.me)
    }

    fn acquire(&self, end: usize, _: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let (range, driver) = (state.end(self.me)..end, self.context.enter()?);
        if range.is_empty() {
            return Ok(());
        }
        let properties = cu::AllocationProperties {
            kind: cu::ALLOCATION_PINNED,
            handle_types: if self.membership.link.is_some() {
                cu::HANDLE_FILE_DESCRIPTOR
            } else {
                0
            },
            location_kind: cu::LOCATION_DEVICE,
            device: self.context.device,
            ..Default::default()
        };
        // SAFETY: each call writes values of the types that it is given room for.
        let allocation = unsafe {
            let created =
                output(|allocation| driver.cuMemCreate(allocation, range.len(), &properties, 0));
            if created.is_err_and(|refusal| refusal.code == cu::ERROR_OUT_OF_MEMORY) {
                let [free, total] =
                    output(|[free, total]: &mut [usize; 2]| driver.cuMemGetInfo_v2(free, total))?
                        .map(|n| Bytes(n as u128));
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format!("its GPU has {free} free of {total}"),
                ));
            }
            created?
        };
        let chunk = self.map(allocation, self.me, range)?;
        state.chunks[self.me].push(chunk);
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
        link.trade(&self.membership.job, outgoing, |parcel| self.import(parcel), done)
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
