//! Addresses of symmetric memory that this PE does not map: on other nodes, or on GPUs without peer
//! access.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use symheap_device::abi::MAX_WORLD;

/// A host heap is registered for RMA in regions of this size, each when a peer first needs it.
pub const REGION: usize = 32 << 20;

/// A PE, a memory space and an offset in that PE's segment, packed into the place of a pointer.
/// The top bit is set, which no real address has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct RemoteAddr(pub usize);

impl RemoteAddr {
    const TAG: usize = 1 << 63;
    const ON_DEVICE: usize = 1 << 62;
    const PE_SHIFT: u32 = 44;

    /// The addresses of all PEs' host heaps, and those of all their heaps.
    pub(crate) const ON_HOSTS: Range<Self> = Self(Self::TAG)..Self(Self::TAG | Self::ON_DEVICE);
    pub(crate) const ALL: Range<Self> = Self(Self::TAG)..Self(usize::MAX);

    #[inline]
    pub(crate) fn new(pe: usize, on_device: bool, offset: usize) -> Self {
        Self(Self::TAG | (usize::from(on_device) * Self::ON_DEVICE) | pe << Self::PE_SHIFT | offset)
    }

    /// Returns `None` if `address` is an ordinary address of this process.
    #[inline]
    pub fn of(address: usize) -> Option<Self> {
        (address & Self::TAG != 0).then_some(Self(address))
    }

    pub(crate) fn pe(self) -> usize {
        (self.0 >> Self::PE_SHIFT) % MAX_WORLD
    }

    pub(crate) fn on_device(self) -> bool {
        self.0 & Self::ON_DEVICE != 0
    }

    pub(crate) fn offset(self) -> usize {
        self.0 % (1 << Self::PE_SHIFT)
    }

    /// Rounds the address down to a multiple of [`REGION`].
    pub(crate) fn region(self) -> Self {
        Self(self.0 - self.offset() % REGION)
    }

    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}
