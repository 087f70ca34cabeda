//! The process's one PE, and which of its addresses are symmetric.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::context::{Contexts, Ctx};
use crate::direct::HOST;
use crate::hold::Dropped;
use crate::space::Spaces;
use crate::team::Teams;
use crate::{globals, invalid};
use symheap_core::heap::Block;
use symheap_core::ops::Word;
use symheap_core::pe::Pe;
use symheap_core::{Error, Result};

static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());

/// The state between initialisation and finalisation. Fields are dropped in this order.
pub struct Runtime {
    pub dropped: Arc<Dropped>,
    pub contexts: Contexts,
    pub spaces: Spaces,
    pub teams: Teams,
    slot: usize,
    pub pe: Arc<Pe>,
}

impl Runtime {
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        // SAFETY: it lives until the last `shmem_finalize`, beside which no other call may run.
        unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
    }

    pub fn install(pe: Arc<Pe>) {
        HOST.set(&pe);
        let _ = pe.device_observer.after_open.set(|| Self::get().map_or(Ok(()), Self::publish));
        let runtime = Self {
            dropped: Arc::default(),
            contexts: Contexts::default(),
            spaces: Spaces::default(),
            teams: Teams::default(),
            slot: pe.job.local_rank(pe.me),
            pe,
        };
        RUNTIME.store(Box::into_raw(Box::new(runtime)), Ordering::Release);
    }

    /// # Safety
    /// No call is under way, and what [`get`](Self::get) gave is not used again.
    pub unsafe fn remove() -> Option<Box<Self>> {
        HOST.clear();
        let runtime = RUNTIME.swap(std::ptr::null_mut(), Ordering::AcqRel);
        // SAFETY: it came from a box, and the caller's contract.
        (!runtime.is_null()).then(|| unsafe { Box::from_raw(runtime) })
    }

    /// The address in this PE's slot of the program's `bytes` at `at`, if they are in the host space.
    #[inline(always)]
    pub fn on_host(&self, at: usize, bytes: usize) -> Option<usize> {
        HOST.on(self.slot, at, bytes).or_else(|| within(self.pe.host.addresses(), at, bytes))
    }

    /// The same in either space.
    #[inline(always)]
    pub fn find(&self, at: usize, bytes: usize) -> Option<usize> {
        self.on_host(at, bytes)
            .or_else(|| within(self.pe.gpu_if_open()?.heap.addresses(), at, bytes))
    }

    #[inline(always)]
    pub fn symmetric(&self, at: usize, bytes: usize) -> Result<usize> {
        let own = self.find(at, bytes).ok_or_else(|| self.not_symmetric(at, bytes))?;
        self.pe
            .allocation_table
            .as_ref()
            .map_or(Ok(()), |allocation_table| allocation_table.check(own, bytes))
            .map(|()| own)
    }

    /// In a checked job, holds the local side of a call against its block, if it is in a heap.
    #[inline(always)]
    pub fn check_local(&self, at: usize, bytes: usize) -> Result<()> {
        match self.pe.allocation_table.is_some() && self.find(at, 0).is_some() {
            true => self.symmetric(at, bytes).map(drop),
            false => Ok(()),
        }
    }

    /// The CUDA device number of this PE's GPU, if that is open and not emulated.
    pub fn gpu_ordinal(&self) -> Option<usize> {
        self.pe.gpu_if_open()?.backend.info().ordinal
    }

    /// The block, of any space, that has the symmetric address `at`.
    pub fn block_at(&self, at: usize) -> Option<Block> {
        if let Some((heap, _)) = self.further_space_at(at) {
            return heap.block_at(at);
        }
        let device = self.pe.gpu_if_open().filter(|_| self.pe.is_device(at));
        device.map_or(&self.pe.host, |gpu| &gpu.heap).block_at(at)
    }

    #[cold]
    fn not_symmetric(&self, at: usize, bytes: usize) -> Error {
        let is_variable = globals::image().is_some_and(|image| image.span.contains(&at));
        invalid(match self.find(at, 0) {
            Some(_) => format!("{bytes} bytes at {at:#x} run past the end of symmetric memory"),
            None if is_variable => format!(
                "the variable at {at:#x} is not symmetric, since the PEs run different programs"
            ),
            None => format!(
                "the address {at:#x} is not symmetric: it is in no symmetric heap, \
                 and is not a writable global or static variable of the program"
            ),
        })
    }

    /// The symmetric `bytes` at `at`, on the context's PE `pe`.
    #[inline(always)]
    pub fn remote(&self, ctx: Ctx, at: usize, bytes: usize, pe: i32) -> Result<Word> {
        let (pe, at) = (self.world_number(ctx, pe)?, self.symmetric(at, bytes)?);
        self.check_peers(at..at + bytes, &[pe]).map(|()| Word { at, pe })
    }

    /// Checks that `pes` have the symmetric addresses `range`.
    #[inline(always)]
    pub fn check_peers(&self, range: Range<usize>, pes: &[usize]) -> Result<()> {
        match self.pe.is_device(range.start) {
            true => self.check_device(range, pes.iter().copied()),
            false => self.pe.team_blocks.check(range.start, pes),
        }
    }

    /// Checks that `pes` have `range` of the device heap, since a GPU does not survive a wild access.
    pub fn check_device(
        &self,
        range: Range<usize>,
        mut pes: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let block = self.block_at(range.start).filter(|block| range.end <= block.addresses.end);
        let block = block.ok_or_else(|| {
            invalid(format!(
                "{} bytes at {:#x} are not in one block of the device heap",
                range.len(),
                range.start
            ))
        })?;
        match pes.find(|&pe| !block.members.contains(pe)) {
            Some(pe) => Err(invalid(format!(
                "PE {pe} is not in the team that allocated {:#x}",
                range.start
            ))),
            None => Ok(()),
        }
    }

    /// Like [`remote`](Self::remote), for one aligned word.
    #[inline(always)]
    pub fn word(&self, ctx: Ctx, at: usize, bytes: usize, pe: i32) -> Result<Word> {
        if at & (bytes - 1) != 0 {
            return Err(misaligned(at, bytes));
        }
        self.remote(ctx, at, bytes, pe)
    }
}

/// `at`, if the `bytes` there are in `heap`.
#[inline(always)]
fn within(heap: Range<usize>, at: usize, bytes: usize) -> Option<usize> {
    (heap.contains(&at) && bytes <= heap.end - at).then_some(at)
}

#[cold]
pub fn misaligned(at: usize, bytes: usize) -> Error {
    invalid(format!("the address {at:#x} is not a multiple of {bytes}"))
}
