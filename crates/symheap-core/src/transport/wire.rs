//! The wire format. A message is a [`Header`] followed by records. Each record is a [`Record`] and a
//! payload, padded to a multiple of eight bytes. All nodes of a job have the same byte order.

use bytemuck::{Pod, Zeroable};
use symheap_device::abi::{AmoOp, DataType, MAX_WORLD};

use super::RemoteAddr;

/// The largest message, in bytes.
pub const MAX_MESSAGE: usize = MAX_DATA + OVERHEAD;
/// The size that a transport's messages must at least be able to have.
pub const MIN_MESSAGE: usize = 4 << 10;
/// The room in a message for the headers and a few words of arguments.
pub const OVERHEAD: usize = 256;
/// The most data in one record.
pub const MAX_DATA: usize = 1 << 20;

/// The start of every message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The job's random token. A message with another token is dropped.
    pub token: u64,
    /// The first PE of the sending process.
    pub from: u32,
    /// The message's sequence number between this pair of processes. A message without records is
    /// only an acknowledgement, and uses up no number.
    pub sequence: u32,
    /// The cumulative acknowledgement: how many of the receiver's messages the sender has served.
    pub served: u32,
    /// How many RMA writes with immediate data the sender has started to this receiver.
    pub writes: u32,
}

/// The immediate data of the RMA write with this `number`, from the process whose first PE is `from`.
pub fn immediate(from: usize, number: u32) -> u32 {
    number << MAX_WORLD.ilog2() | from as u32
}

/// The first PE of the process that has sent this immediate data.
pub fn writer(immediate: u32) -> usize {
    immediate as usize % MAX_WORLD
}

/// The number of the write that has this immediate data, given the `lowest` that it can be.
pub fn write_number(immediate: u32, lowest: u32) -> u32 {
    let shift = MAX_WORLD.ilog2();
    lowest.wrapping_add(immediate.wrapping_sub(lowest << shift) >> shift)
}

/// The type of a record. A ticket is a number that the response repeats, to identify its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opcode {
    /// The payload is the data.
    Put,
    /// The payload is a ticket and the length.
    Get,
    /// The payload is a ticket (0 for no response), the operand and the expected value.
    Amo,
    /// The payload is a ticket. The response follows once the whole message has been served.
    Flush,
    /// The payload is a ticket. The response is the [`RemoteKey`] of the region around the address.
    Key,
    /// The payload is the request's ticket and the data.
    Response,
    /// The payload is a tag, the sending PE and a fragment of a two-sided message.
    Send,
}

/// The header of a record.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    opcode: u8,
    /// 1 if a fence lies between the sender's earlier writes and this one.
    pub is_fenced: u8,
    /// An atomic has its dtype and operation here. A send has whether more fragments follow.
    pub codes: [u8; 2],
    /// The length of the payload, without padding.
    len: u32,
    /// The target. Records that access no memory use only its PE.
    pub address: RemoteAddr,
}

impl Record {
    pub fn new(opcode: Opcode, address: RemoteAddr) -> Self {
        Self { opcode: opcode as u8, is_fenced: 0, codes: [0; 2], len: 0, address }
    }

    /// A record for PE `pe` that accesses no memory.
    pub fn for_pe(opcode: Opcode, pe: usize) -> Self {
        Self::new(opcode, RemoteAddr::new(pe, false, 0))
    }

    pub fn with_len(self, len: usize) -> Self {
        Self { len: len as u32, ..self }
    }

    /// The most bytes that it writes.
    pub fn extent(&self) -> usize {
        if self.opcode() == Some(Opcode::Put) { self.len as usize } else { size_of::<u64>() }
    }

    pub fn opcode(&self) -> Option<Opcode> {
        use Opcode::*;
        [Put, Get, Amo, Flush, Key, Response, Send].get(usize::from(self.opcode)).copied()
    }
}

/// What a record does to a PE's memory.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// Writes the data.
    Put(&'a [u8]),
    /// Reads this many bytes, at most [`MAX_DATA`].
    Get(usize),
    /// Applies an atomic operation, with its operand and its expected value.
    Amo(DataType, AmoOp, [u64; 2]),
    /// Registers the region of the host heap around the address for RMA.
    Key,
}

impl<'a> Action<'a> {
    /// Returns a record's ticket and action, or `None` if it is malformed or accesses no memory.
    pub(super) fn decode(record: &Record, mut payload: &'a [u8]) -> Option<(u64, Self)> {
        let mut word = || take::<u64>(&mut payload);
        Some(match record.opcode()? {
            Opcode::Put => (0, Self::Put(payload)),
            Opcode::Get => (word()?, Self::Get(word().filter(|&n| n <= MAX_DATA as u64)? as usize)),
            Opcode::Amo => {
                let kind = DataType::from_code(record.codes[0].into())?;
                let op = AmoOp::from_code(record.codes[1].into())?;
                (word()?, Self::Amo(kind, op, [word()?, word()?]))
            }
            Opcode::Key => (word()?, Self::Key),
            _ => return None,
        })
    }

    /// Returns the number of bytes accessed, and the alignment that they need.
    pub fn extent(&self) -> [usize; 2] {
        match *self {
            Self::Put(data) => [data.len(), 1],
            Self::Get(bytes) => [bytes, 1],
            Self::Amo(kind, ..) => [kind.size(); 2],
            Self::Key => [1, 1],
        }
    }

    pub(super) fn writes(&self) -> bool {
        !matches!(self, Self::Get(_) | Self::Amo(_, AmoOp::Fetch, _) | Self::Key)
    }
}

/// What an initiator needs to access a peer's region by RMA.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteKey {
    /// This is [`NONE`](Self::NONE) if the region could not be registered.
    pub key: u64,
    /// The RMA address of the region's first byte.
    pub base: u64,
    /// That byte as the protocol names it.
    pub start: RemoteAddr,
    pub bytes: usize,
}

impl RemoteKey {
    /// No provider gives this key, which is libfabric's `FI_KEY_NOTAVAIL`.
    pub const NONE: u64 = u64::MAX;

    /// Returns the RMA address of `address`, if the key gives access to it, and the bytes that it covers
    /// from there.
    pub fn rma_address(&self, address: RemoteAddr) -> Option<(u64, usize)> {
        let skip = address.0.checked_sub(self.start.0).filter(|&skip| skip < self.bytes)?;
        (self.key != Self::NONE).then(|| (self.base + skip as u64, self.bytes - skip))
    }
}

/// Takes a `T` off the front of `bytes`.
pub fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// Splits what follows a [`Header`] into records and their payloads.
pub fn records(mut body: &[u8]) -> impl Iterator<Item = (Record, &[u8])> {
    std::iter::from_fn(move || {
        let record: Record = take(&mut body)?;
        let len = record.len as usize;
        Some((record, &body.split_off(..len.next_multiple_of(8))?[..len]))
    })
}
