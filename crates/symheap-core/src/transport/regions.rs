//! Registered memory: this process's regions, and the keys of its peers' regions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use super::interface::{Access, GpuMemory, Region};
use super::wire::RemoteKey;
use super::{RemoteAddr, Transport};

/// Memory that peers may access by RMA. It stays mapped until its region is forgotten.
pub struct Export {
    /// Its first byte as peers name it, and as this process does.
    pub start: RemoteAddr,
    pub at: usize,
    pub bytes: usize,
    /// The ordinal of the GPU that it is on, if any, and its dma-buf if the driver has made one.
    pub gpu: Option<(usize, Option<OwnedFd>)>,
}

#[derive(Default)]
pub struct Regions {
    /// By their first address and their size. A failure is kept too, so that it is not repeated.
    own: BTreeMap<(RemoteAddr, usize), Option<Region>>,
    /// By the first address that they cover.
    keys: BTreeMap<RemoteAddr, RemoteKey>,
    /// Whether any of our own is GPU memory.
    pub has_gpu_memory: bool,
    /// Whether a failure to register has been reported.
    has_warned: bool,
}

impl Regions {
    /// Registers a part of a heap, unless that has been tried. If it fails, this says so once, and
    /// transfers use messages instead.
    ///
    /// # Safety
    /// The memory stays mapped until its region is forgotten.
    pub unsafe fn export(&mut self, transport: &mut dyn Transport, export: Export) -> RemoteKey {
        let Export { start, at, bytes, gpu } = export;
        let region = self.own.entry((start, bytes)).or_insert_with(|| {
            let gpu = (gpu.as_ref()).map(|(ordinal, file)| GpuMemory {
                ordinal: *ordinal,
                dma_buf: file.as_ref().map(AsFd::as_fd),
            });
            // SAFETY: the memory outlives its entry in `own`, as this function requires.
            let region = unsafe { transport.register(at..at + bytes, gpu, Access::Heap) };
            self.has_gpu_memory |= gpu.is_some() && region.is_ok();
            if let Err(error) = &region
                && !std::mem::replace(&mut self.has_warned, true)
            {
                let (me, why) = (start.pe(), error.message());
                let space = if gpu.is_some() { "GPU" } else { "host" };
                crate::say(&format!(
                    "warning: PE {me} copies {space} memory into messages, which is slower: {why}"
                ));
            }
            region.ok()
        });
        let (key, base) = region.as_ref().map_or((RemoteKey::NONE, 0), |it| (it.key, it.base));
        RemoteKey { key, base, start, bytes }
    }

    /// If our own `address` has been exported, returns its region, unless the registration has failed,
    /// and the bytes from there to the region's end.
    pub fn own(&self, address: RemoteAddr) -> Option<(Option<&Region>, usize)> {
        let mut below = self.own.range(..=(address, usize::MAX)).rev();
        let (&(start, bytes), region) = below.find(|((start, n), _)| address < start.plus(*n))?;
        Some((region.as_ref(), start.0 + bytes - address.0))
    }

    /// Keeps a peer's `key`, in place of those of the smaller regions within it.
    pub fn learn(&mut self, key: RemoteKey) {
        self.keys.extract_if(key.start..key.start.plus(key.bytes), |_, _| true).for_each(drop);
        self.keys.insert(key.start, key);
    }

    /// The key that covers a peer's `address`, if we have it.
    pub fn key(&self, address: RemoteAddr) -> Option<RemoteKey> {
        let (_, key) = self.keys.range(..=address).next_back()?;
        (address < key.start.plus(key.bytes)).then_some(*key)
    }

    /// Deregisters our regions, and drops the keys of peers' regions, that overlap `addresses`.
    pub fn forget(&mut self, addresses: Range<RemoteAddr>) {
        let is_apart = |start: RemoteAddr, bytes| {
            start.plus(bytes) <= addresses.start || addresses.end <= start
        };
        self.own.retain(|&(start, bytes), _| is_apart(start, bytes));
        self.keys.retain(|_, key| is_apart(key.start, key.bytes));
    }
}
