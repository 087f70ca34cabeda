//! Finding the program's addresses in symmetric memory.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

use symheap_abi::{Ctx, SPACE_DEFAULT, SPACE_DEVICE, Space};
use symheap_core::heap::{Block, Heap};
use symheap_core::ops::{Located, Resolver, Transfer, Word, check_members};
use symheap_core::pe::{GlobalsMap, Pe};
use symheap_core::{Error, Result, bail, ensure};

use crate::invalid;
use crate::state::direct::DIRECT;
use crate::state::globals;
use crate::state::runtime::Runtime;

impl Runtime {
    /// Returns the symmetric address of the program's `bytes` at `at`, if they are in the host
    /// space. For a global variable that is its alias in this PE's segment.
    #[inline(always)]
    pub fn on_host(&self, at: usize, bytes: usize) -> Option<usize> {
        match DIRECT.on(self.local_rank, at, bytes) {
            None => self.beyond_fast_path(at, bytes),
            found => found,
        }
    }

    /// Finds team blocks, and variables that are not mapped for all PEs yet.
    #[inline]
    fn beyond_fast_path(&self, at: usize, bytes: usize) -> Option<usize> {
        let GlobalsMap { alias, start, .. } = &self.pe.globals;
        let aliased = at.wrapping_sub(*start).wrapping_add(alias.start);
        within(self.pe.host.addresses(), at, bytes).or(within(alias.clone(), aliased, bytes))
    }

    /// Like [`on_host`](Self::on_host), for either space.
    #[inline(always)]
    pub fn find(&self, at: usize, bytes: usize) -> Option<usize> {
        self.on_host(at, bytes)
            .or_else(|| within(self.pe.gpu_if_open()?.heap.addresses(), at, bytes))
    }

    /// Finds the block, in any space, that contains the symmetric address `at`.
    pub fn block_at(&self, at: usize) -> Option<Block> {
        if let Some((heap, _)) = self.created_space_at(at) {
            return heap.block_at(at);
        }
        let device = self.pe.gpu_if_open().filter(|_| self.pe.is_device(at));
        device.map_or(&self.pe.host, |gpu| &gpu.heap).block_at(at)
    }

    /// Finds the heap and the space that contain `at`.
    pub fn heap_at(&self, at: usize) -> Result<(Cow<'_, Arc<Heap>>, Space)> {
        let device = self.pe.gpu_if_open().map(|gpu| (&gpu.heap, SPACE_DEVICE));
        let defaults = [(&self.pe.host, SPACE_DEFAULT)].into_iter().chain(device);
        let mut defaults = defaults.map(|(heap, space)| (Cow::Borrowed(heap), space));
        self.created_space_at(at)
            .or_else(|| defaults.find(|(heap, _)| heap.addresses().contains(&at)))
            .ok_or_else(|| invalid(format!("{at:#x} is not in a symmetric heap")))
    }

    /// Resolves the aligned word of `bytes` at `at`, on the context's PE `pe`.
    #[inline(always)]
    pub fn word(&self, ctx: Ctx, at: usize, bytes: usize, pe: c_int) -> Result<Word> {
        self.pe.resolve_words(self, at, (bytes, 1), self.world_number(ctx, pe)?)
    }

    /// Like [`find`](Self::find), but it fails with the reason. In a checked job the bytes must
    /// also be in one live block.
    #[inline(always)]
    fn symmetric(&self, at: usize, bytes: usize) -> Result<usize> {
        let own = self.find(at, bytes).ok_or_else(|| self.not_symmetric(at, bytes))?;
        let Some(table) = &self.pe.allocation_table else { return Ok(own) };
        table.check(own, bytes).map(|()| own)
    }

    /// Finds the block of the device heap that has the `bytes` at `at`. This is done in every job,
    /// because a GPU does not survive a wild access.
    fn device_block(&self, at: usize, bytes: usize) -> Result<Block> {
        let Some(block) = self.block_at(at).filter(|block| at + bytes <= block.addresses.end)
        else {
            bail!(Invalid, "{bytes} bytes at {at:#x} are not in one block of the device heap");
        };
        Ok(block)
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
}

impl Resolver for Runtime {
    const IS_ALIGNED: bool = false;

    #[inline(always)]
    fn resolve(&self, _: &Pe, at: usize, bytes: usize, pes: &[usize]) -> Result<usize> {
        if bytes == 0 {
            // With nothing to move, programs pass any address.
            return Ok(self.find(at, 0).unwrap_or(self.pe.host.addresses().start));
        }
        let own = self.symmetric(at, bytes)?;
        match self.pe.is_device(own) {
            true => check_members(&self.device_block(own, bytes)?.members, own, pes)?,
            false => self.pe.team_blocks.check(own, pes)?,
        }
        // A collective maps its members' variables itself, if its algorithm accesses them.
        if pes.len() == 1 && self.pe.globals.alias.contains(&own) {
            self.pe.globals.map_for(own, pes)?;
            DIRECT.update_globals(&self.pe);
        }
        Ok(own)
    }

    #[inline]
    fn locate(&self, _: &Pe, at: usize, bytes: usize, pes: &[usize]) -> Result<Located> {
        if self.find(at, 0).is_none() {
            let is_constant = globals::is_constant(at, bytes);
            ensure!(!is_constant, Invalid, "a stream cannot read a constant of the program");
            return Ok(Located::Elsewhere);
        }
        let own = self.symmetric(at, bytes)?;
        Ok(match self.pe.is_device(own) {
            true => Located::in_block(&self.device_block(own, bytes)?.members, own, pes),
            false if self.pe.team_blocks.check(own, pes).is_ok() => Located::Symmetric(own),
            false => Located::Own(own),
        })
    }

    #[inline(always)]
    fn is_device(&self, _: &Pe, at: usize) -> bool {
        self.pe.is_device(at)
    }

    /// In a checked job, a local operand that is in a heap must fit its block.
    #[inline(always)]
    fn check_local(&self, at: usize, bytes: usize) -> Result<()> {
        match self.pe.allocation_table.is_some() && self.find(at, 0).is_some() {
            true => self.symmetric(at, bytes).map(drop),
            false => Ok(()),
        }
    }

    /// Without symmetric variables the PEs run different programs, whose constants differ too.
    #[inline(always)]
    fn is_constant(&self, at: usize, bytes: usize) -> bool {
        self.find(at, bytes).is_none()
            && globals::is_constant(at, bytes)
            && !self.pe.globals.alias.is_empty()
    }

    #[inline(always)]
    fn is_private_gpu_memory(&self, at: usize) -> bool {
        self.find(at, 0).is_none() && self.pe.allocation_table.is_none() && self.pe.is_on_gpu(at)
    }

    /// Kernels reach GPU memory, and the program's variables through their symmetric addresses.
    fn for_stream(&self, transfer: &Transfer) -> (usize, bool) {
        let (local, rows) = (transfer.local(), transfer.rows);
        let symmetric = self.find(local, rows.bytes);
        let is_mapped = symmetric.is_some() || self.pe.is_on_gpu(local);
        (symmetric.unwrap_or(local), is_mapped && !globals::is_constant(rows.src, 0))
    }
}

/// Returns `at` if the `bytes` there are in `heap`.
#[inline(always)]
fn within(heap: Range<usize>, at: usize, bytes: usize) -> Option<usize> {
    (heap.contains(&at) && bytes <= heap.end - at).then_some(at)
}
