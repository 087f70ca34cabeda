//! What travels over the fabric. A message is a [`Header`] and then records, each a [`Record`] and its
//! payload, filled up to a multiple of eight bytes. All machines of a job have one byte order.

use bytemuck::{Pod, Zeroable};
use symheap_device::abi::MAX_WORLD;

/// The most bytes of a message.
pub const MESSAGE: usize = 64 << 10;
/// The most data in a record, which leaves room for a few words before it.
pub const CHUNK: usize = MESSAGE - 256;

/// A symmetric address on a PE of any machine. No other address has the top bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct RemoteAddr(pub usize);

impl RemoteAddr {
    const MARK: usize = 1 << 63;
    const ON_DEVICE: usize = 1 << 62;
    const PE_SHIFT: u32 = 44;

    pub fn new(pe: usize, on_device: bool, offset: usize) -> Self {
        Self(
            Self::MARK | (usize::from(on_device) * Self::ON_DEVICE) | pe << Self::PE_SHIFT | offset,
        )
    }

    #[inline]
    pub fn of(address: usize) -> Option<Self> {
        (address & Self::MARK != 0).then_some(Self(address))
    }

    pub fn pe(self) -> usize {
        (self.0 >> Self::PE_SHIFT) % MAX_WORLD
    }

    pub fn on_device(self) -> bool {
        self.0 & Self::ON_DEVICE != 0
    }

    /// In the PE's slot.
    pub fn offset(self) -> usize {
        self.0 % (1 << Self::PE_SHIFT)
    }

    /// The start of the piece of the heap in which it is registered.
    pub fn region(self) -> Self {
        Self(self.0 - self.offset() % super::REGION)
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The job's. A message with another is dropped.
    pub token: u64,
    /// The first PE of the sending process.
    pub from: u64,
    /// Counts the messages from there to here, which are served in that order. A header with no
    /// record only acknowledges, and does not count.
    pub number: u32,
    /// How many of those from here the sender has served.
    pub served: u32,
}

/// Each lists its payload. A ticket is a word that comes back in the answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    /// the data
    Put,
    /// a ticket, the length
    Get,
    /// a ticket or 0, the operand, the expected value
    Amo,
    /// a ticket
    Flush,
    /// a ticket; the answer is a [`RemoteKey`] of the region around the place
    Key,
    /// the ticket, the data
    Answer,
    /// the channel, the sending PE, a part of a letter; its first code says whether more follow
    Mail,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    op: u16,
    /// Of an update: its `DataType` and its `AmoOp`.
    pub codes: [u8; 2],
    /// Of the payload.
    len: u32,
    pub place: RemoteAddr,
}

impl Record {
    pub fn new(op: Op, place: RemoteAddr) -> Self {
        Self { op: op as u16, codes: [0; 2], len: 0, place }
    }

    pub fn with_len(self, len: usize) -> Self {
        Self { len: len as u32, ..self }
    }

    pub fn op(&self) -> Option<Op> {
        use Op::*;
        [Put, Get, Amo, Flush, Key, Answer, Mail].get(usize::from(self.op)).copied()
    }
}

/// How to reach a region by RMA.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    pub key: u64,
    pub base: u64,
    /// The offset that `base` stands for.
    pub start: usize,
    /// 0 if it is to be reached by messages.
    pub bytes: usize,
}

impl RemoteKey {
    /// What RMA calls `place`, if the region has the `bytes` there.
    pub fn address_of(&self, place: RemoteAddr, bytes: usize) -> Option<u64> {
        let skip = place.offset().checked_sub(self.start)?;
        (skip + bytes <= self.bytes).then_some(self.base + skip as u64)
    }
}

/// Takes a `T` off the front of `bytes`.
pub fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// The records of what follows a header, each with its payload.
pub fn records(mut body: &[u8]) -> impl Iterator<Item = (Record, &[u8])> {
    std::iter::from_fn(move || {
        let record: Record = take(&mut body)?;
        let len = record.len as usize;
        Some((record, &body.split_off(..len.next_multiple_of(8))?[..len]))
    })
}
