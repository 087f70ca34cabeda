//! The state of the streams to and from one other process. All its counts wrap around.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

use super::operation::Operation;
use super::wire::{self, Record};

#[derive(Default)]
pub struct Peer {
    pub(super) handle: u64,
    /// Unsent messages. New records are appended to the last.
    pub(super) outgoing: VecDeque<Box<Operation>>,
    /// Our messages to the peer: those created, those sent, and those it has acknowledged.
    pub(super) created: u32,
    pub(super) sent: u32,
    pub(super) acknowledged: u32,
    /// The value of `created` after our latest record that writes the peer's memory.
    last_write: u32,
    /// The process's number of fences at the first of such records that are unserved, and at the latest.
    fences: [u64; 2],
    /// Bounds on the addresses that those write, and on their bytes.
    written: Range<usize>,
    pub unacknowledged_bytes: usize,
    /// The peer's messages to us: those received in order, those served, and those that we have
    /// reported as served.
    received: u32,
    pub(super) served: u32,
    pub(super) reported: u32,
    /// Whether the next push looks at this peer.
    pub(super) is_scheduled: bool,
    /// Messages that arrived ahead of their turn, by sequence number, each with its number of writes.
    early: HashMap<u32, (u32, Vec<u8>)>,
    /// The RMA writes with immediate data that we have started.
    pub(super) writes: u32,
    /// How many of the peer's have arrived with no gap, and the numbers of those after a gap.
    landed: u32,
    landed_early: HashSet<u32>,
}

/// Whether count `a` is ahead of count `b`.
fn is_ahead(a: u32, b: u32) -> bool {
    a.wrapping_sub(b) as i32 > 0
}

impl Peer {
    pub(super) fn new(handle: u64) -> Self {
        Self { handle, ..Self::default() }
    }

    /// Whether one of our records that write its memory may be unserved.
    pub fn has_pending_writes(&self) -> bool {
        is_ahead(self.last_write, self.acknowledged)
    }

    /// Whether RMA on `addresses` must wait for those, in a process that has made this many `fences`.
    pub fn must_precede(&self, addresses: Range<usize>, fences: u64) -> bool {
        let overlaps = addresses.start < self.written.end && self.written.start < addresses.end;
        self.has_pending_writes() && (overlaps || self.fences[0] != fences)
    }

    /// Counts `record`, which is going into the latest message and takes `size` bytes there, as a
    /// pending write. Returns whether a fence separates it from the one before.
    pub(super) fn note_write(&mut self, record: &Record, size: usize, fences: u64) -> bool {
        let (at, end) = (record.address.0, record.address.0 + record.extent());
        if !self.has_pending_writes() {
            (self.unacknowledged_bytes, self.written, self.fences[0]) = (0, at..end, fences);
        }
        self.written = self.written.start.min(at)..self.written.end.max(end);
        (self.unacknowledged_bytes, self.last_write) =
            (self.unacknowledged_bytes + size, self.created);
        std::mem::replace(&mut self.fences[1], fences) != fences
    }

    /// Notes that the peer has `served` this many of our messages.
    pub(super) fn acknowledge(&mut self, served: u32) {
        if is_ahead(served, self.acknowledged) {
            self.acknowledged = served;
        }
        if !self.has_pending_writes() {
            // An old `last_write` would seem to be ahead again after 2^31 more messages.
            self.last_write = self.acknowledged;
        }
    }

    /// Notes that the peer's RMA write with this `immediate` data has arrived.
    pub(super) fn note_landing(&mut self, immediate: u32) {
        self.landed_early.insert(wire::write_number(immediate, self.landed));
        while self.landed_early.remove(&self.landed) {
            self.landed = self.landed.wrapping_add(1);
        }
    }

    /// Returns true if message `sequence`, which follows this many `writes`, is to be served now.
    /// Otherwise this keeps its `body`.
    pub(super) fn admit(&mut self, sequence: u32, writes: u32, body: &[u8]) -> bool {
        let is_next = sequence == self.received && !is_ahead(writes, self.landed);
        match is_next {
            true => self.received = self.received.wrapping_add(1),
            false => _ = self.early.insert(sequence, (writes, body.into())),
        }
        is_next
    }

    /// Takes the early message whose turn has come, if there is one.
    pub(super) fn take_early(&mut self) -> Option<Vec<u8>> {
        self.early.get(&self.received).filter(|(writes, _)| !is_ahead(*writes, self.landed))?;
        let (_, body) = self.early.remove(&self.received)?;
        self.received = self.received.wrapping_add(1);
        Some(body)
    }

    /// Starts all counts at `first`, for tests of the wrap-around.
    #[cfg(test)]
    pub fn start_at(&mut self, first: u32) {
        [self.created, self.sent, self.acknowledged, self.last_write] = [first; 4];
        [self.received, self.served, self.reported, self.writes, self.landed] = [first; 5];
    }
}
