//! Ordered streams of records between processes, over a transport that orders nothing.
//!
//! Messages carry a sequence number, and the receiver holds back those that arrive early. A sender
//! has a sliding window of unserved messages, because a provider keeps each unexpected message in a
//! buffer of many KiB however short it is. Beyond the window, records wait here in batches.
//!
//! A process is identified by its first PE.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::interface::{Access, Buffer, Completion, Failed, Properties, Region, Rma, Scratch};
use super::wire::{self, Header, MAX_MESSAGE, Opcode, Record, RemoteKey};
use super::{Export, RemoteAddr, Transport};
use crate::base::host_copy;
use crate::job::Job;
use crate::{Error, Result};

/// The number of posted receives. More messages than this between two polls are unexpected ones.
const RECEIVES: usize = 16;
/// A batch of small records is sent when it reaches this size.
const BATCH_BYTES: usize = 8 << 10;
/// All batches are sent when more than this many peers have one.
const MAX_BATCHES: usize = 32;
/// The sum of the windows of all streams to one process, in messages.
const TOTAL_WINDOW: usize = 512;

/// A transport operation with its message buffer. Its address is the operation's context.
#[repr(C)]
struct Operation {
    scratch: Scratch,
    /// Its position in [`Protocol::in_flight`].
    index: usize,
    purpose: Purpose,
    /// A PE of the other process, for error messages.
    peer: usize,
    region: Option<Region>,
    /// It never outgrows its first capacity, so it never moves.
    bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Purpose {
    Receive,
    Send,
    /// An RMA operation, with its ticket.
    Rma(u64),
}

/// The state of the streams to and from another process. All its counts of messages wrap around.
#[derive(Default)]
pub struct Peer {
    handle: u64,
    /// Unsent messages. New records are appended to the last.
    outgoing: VecDeque<Box<Operation>>,
    /// Our messages to the peer: those created, those sent, and those it has acknowledged.
    created: u32,
    sent: u32,
    acknowledged: u32,
    /// The value of `created` after our latest record that writes the peer's memory.
    last_write: u32,
    /// The value of [`Protocol::fences`] at that record.
    fences: u64,
    /// An upper bound on the bytes of such records that it has not served.
    pub unacknowledged_bytes: usize,
    /// The peer's messages to us: those received in order, those served, and those that we have
    /// reported as served.
    received: u32,
    served: u32,
    reported: u32,
    /// Whether the peer is in [`Protocol::sending`].
    is_scheduled: bool,
    /// Messages that arrived ahead of their turn, by sequence number.
    early: HashMap<u32, Vec<u8>>,
    /// The keys of its memory, by [`RemoteAddr::region`]. A region has several if it has grown, or if
    /// it is several chunks of GPU memory.
    pub keys: HashMap<RemoteAddr, Vec<RemoteKey>>,
}

impl Peer {
    /// Whether one of our records that write its memory may be unserved.
    pub fn has_pending_writes(&self) -> bool {
        self.last_write.wrapping_sub(self.acknowledged) as i32 > 0
    }

    /// Starts both streams at sequence number `first`, for tests of the wrap-around.
    #[cfg(test)]
    pub fn start_at(&mut self, first: u32) {
        [self.created, self.sent, self.acknowledged, self.last_write] = [first; 4];
        [self.received, self.served, self.reported] = [first; 3];
    }
}

/// An outstanding request to PE `pe`, whose response is copied to the `bytes` at `at`.
pub struct Ticket {
    pub pe: usize,
    pub at: usize,
    pub bytes: usize,
}

/// One process's side of all its streams. Fields are dropped in this order, the transport last.
pub struct Protocol {
    job: Arc<Job>,
    token: u64,
    /// The first PE of this process.
    me: usize,
    /// The most unacknowledged messages to one peer. All processes have the same window.
    window: u32,
    /// Indexed by a process's first PE, and filled in on first use.
    peers: Vec<Option<Box<Peer>>>,
    /// The processes that the next [`push`](Self::push) looks at.
    sending: Vec<usize>,
    /// The processes that may [have pending writes](Peer::has_pending_writes).
    written_to: Vec<usize>,
    /// Outstanding requests and RMA operations. Ticket numbers start at 1 and only grow.
    pub tickets: BTreeMap<u64, Ticket>,
    last_ticket: u64,
    /// The number of fences that this process has made.
    pub fences: u64,
    /// The messages and RMA operations that this process has started, and the bytes in them.
    pub traffic: [u64; 2],
    /// The first network error, and when it happened.
    pub error: Option<(Instant, Error)>,
    in_flight: Slab<Box<Operation>>,
    /// Message buffers for reuse.
    #[allow(clippy::vec_box)]
    pool: Vec<Box<Operation>>,
    receives_to_post: usize,
    /// The registered parts of the heaps, each with its start and length. A failure is kept too, so that
    /// it is not repeated for each transfer.
    exported: Vec<(RemoteAddr, usize, Option<Region>)>,
    /// Whether any of those is GPU memory.
    pub exports_gpu_memory: bool,
    /// The PEs whose GPU memory RMA has written since the last quiet.
    pub unflushed: BTreeSet<usize>,
    /// Whether a failure to register has been reported.
    has_warned: bool,
    /// The longest message. The processes of a job have one provider, and so the same limit.
    pub message_bytes: usize,
    pub properties: Properties,
    pub transport: Box<dyn Transport>,
}

impl Drop for Protocol {
    fn drop(&mut self) {
        // Operations in flight must end before their buffers are freed.
        self.transport.close();
    }
}

impl Protocol {
    /// Posts the receives of the process whose first PE is `me`.
    pub fn new(job: Arc<Job>, transport: Box<dyn Transport>, me: usize) -> Self {
        let mut protocol = Self {
            token: job.cluster().token(),
            window: (TOTAL_WINDOW / job.pes()).clamp(2, 64) as u32,
            peers: (0..job.pes()).map(|_| None).collect(),
            job,
            me,
            sending: Vec::new(),
            written_to: Vec::new(),
            tickets: BTreeMap::new(),
            last_ticket: 0,
            fences: 0,
            traffic: [0; 2],
            error: None,
            in_flight: Slab::new(),
            pool: Vec::new(),
            receives_to_post: RECEIVES,
            exported: Vec::new(),
            exports_gpu_memory: false,
            unflushed: BTreeSet::new(),
            has_warned: false,
            message_bytes: transport.properties().message_bytes.min(MAX_MESSAGE) / 8 * 8,
            properties: transport.properties().clone(),
            transport,
        };
        protocol.post_receives();
        protocol
    }

    /// Records that PE `pe` is unreachable. The job does not end yet, since that PE's node may be
    /// about to report the real cause.
    fn fail(&mut self, pe: usize, cause: &str) {
        let error = || Error::system(&format!("reach PE {pe} over the network"))(cause);
        self.error.get_or_insert_with(|| (Instant::now(), error()));
    }

    /// Returns the state for the process that has PE `pe`.
    pub fn peer(&mut self, pe: usize) -> &mut Peer {
        let process = self.job.cluster().process_of(pe);
        if self.peers[process].is_none() {
            let handle = self.transport.resolve(&self.job.cluster().nic_address(process).name);
            let handle = handle.map_err(|error| self.fail(pe, error.message())).unwrap_or(u64::MAX);
            self.peers[process] = Some(Box::new(Peer { handle, ..Peer::default() }));
        }
        self.peers[process].as_mut().expect("it has just been made")
    }

    /// Registers `memory`. If that fails it says so once, and transfers use messages instead.
    ///
    /// # Safety
    /// The memory stays mapped until the region is dropped.
    pub unsafe fn try_register(
        &mut self,
        memory: Range<usize>,
        gpu: Option<usize>,
        access: Access,
    ) -> Option<Region> {
        // A NIC refuses read-only memory, which is no fault of the machine's set-up.
        let is_expected = matches!(access, Access::WriteSource) && gpu.is_none();
        // SAFETY: the memory outlives the region, as this function requires.
        let region = unsafe { self.transport.register(memory, gpu, access) };
        if let Some(error) = region.as_ref().err().filter(|_| !is_expected && !self.has_warned) {
            let (me, why, space) =
                (self.me, error.message(), if gpu.is_some() { "GPU" } else { "host" });
            crate::say(&format!(
                "warning: PE {me} copies {space} memory into messages, which is slower: {why}"
            ));
            self.has_warned = true;
        }
        region.ok()
    }

    /// Registers a part of a heap for our own RMA and that of peers, unless it is registered already.
    ///
    /// # Safety
    /// The memory stays mapped until its region is forgotten.
    pub unsafe fn export(&mut self, Export { start, at, bytes, gpu }: Export) -> Option<&Region> {
        let is_it = |(from, len, _): &&(RemoteAddr, usize, _)| (*from, *len) == (start, bytes);
        let is_reachable = gpu.is_none() || self.properties.reaches_gpus;
        if is_reachable && !self.exported.iter().any(|region| is_it(&region)) {
            // SAFETY: the memory outlives its entry in `exported`, as this function requires.
            let region = unsafe { self.try_register(at..at + bytes, gpu, Access::Heap) };
            self.exports_gpu_memory |= gpu.is_some() && region.is_some();
            self.exported.push((start, bytes, region));
        }
        self.exported.iter().find(is_it)?.2.as_ref()
    }

    /// Deregisters all our regions, and drops the keys of all peers' regions.
    pub fn forget_regions(&mut self) {
        self.exported.clear();
        self.peers.iter_mut().flatten().for_each(|peer| peer.keys.clear());
    }

    /// Forgets the regions of PE `pe`, which may be one of ours, that start in `addresses`.
    pub fn forget_regions_in(&mut self, pe: usize, addresses: Range<usize>) {
        self.exported.retain(|(start, ..)| !addresses.contains(&start.region().0));
        if let Some(peer) = &mut self.peers[self.job.cluster().process_of(pe)] {
            peer.keys.retain(|start, _| !addresses.contains(&start.0));
        }
    }

    /// Opens a ticket for a request to PE `pe`, whose response goes to the `bytes` at `at`.
    pub fn ticket(&mut self, pe: usize, at: usize, bytes: usize) -> u64 {
        self.last_ticket += 1;
        self.tickets.insert(self.last_ticket, Ticket { pe, at, bytes });
        self.last_ticket
    }

    /// Asks PE `pe` to respond once it has served all our earlier records, and returns the ticket.
    pub fn flush(&mut self, pe: usize) -> u64 {
        let ticket = self.ticket(pe, 0, 0);
        self.append_words(Record::for_pe(Opcode::Flush, pe), &[ticket], false);
        ticket
    }

    /// Flushes every peer that has pending writes.
    pub fn flush_all(&mut self) {
        let mut written_to = std::mem::take(&mut self.written_to);
        written_to
            .retain(|&pe| self.peer(pe).has_pending_writes().then(|| self.flush(pe)).is_some());
        self.written_to = written_to;
    }

    /// Returns a message to send, with room for its header and no record yet.
    fn empty_message(&mut self, peer: usize) -> Box<Operation> {
        let mut message = self.buffer(Purpose::Send, peer);
        message.bytes.resize(size_of::<Header>(), 0);
        message
    }

    /// Returns an empty message buffer, from the pool if possible.
    fn buffer(&mut self, purpose: Purpose, peer: usize) -> Box<Operation> {
        let mut message = self.pool.pop().unwrap_or_else(|| {
            let mut bytes = Vec::<u8>::with_capacity(self.message_bytes);
            let at = bytes.as_mut_ptr() as usize;
            // SAFETY: an `Operation` drops its region before its bytes, which never move.
            let region = self.properties.registers_local.then(|| unsafe {
                self.transport.register(at..at + self.message_bytes, None, Access::Messages)
            });
            let region =
                region.and_then(|region| region.map_err(|why| self.fail(peer, why.message())).ok());
            Box::new(Operation { scratch: [0; _], index: 0, purpose, peer, region, bytes })
        });
        (message.purpose, message.peer) = (purpose, peer);
        message.bytes.clear();
        message
    }

    fn recycle(&mut self, message: Box<Operation>) {
        if self.pool.len() < 2 * MAX_BATCHES {
            self.pool.push(message);
        }
    }

    /// Queues `record` for the PE that it addresses. Its payload is `words`, followed by a copy of the
    /// `len` bytes at `data`. If it `writes`, it counts as a pending write until it is acknowledged.
    ///
    /// # Safety
    /// `data` is host memory that is valid for `len` bytes, and `len` leaves
    /// [`wire::OVERHEAD`] bytes of a message.
    pub unsafe fn append(
        &mut self,
        mut record: Record,
        words: &[u64],
        (data, len): (usize, usize),
        writes: bool,
    ) {
        let process = self.job.cluster().process_of(record.address.pe());
        let payload = size_of_val(words) + len;
        let size = size_of::<Record>() + payload.next_multiple_of(8);
        let most = self.message_bytes;
        assert!(size_of::<Header>() + size <= most, "a record is longer than a message");
        let last = self.peer(process).outgoing.back();
        // A message that is full is sent now, even if that is shorter than a batch.
        let follows_full = last.is_some_and(|message| message.bytes.len() + size > most);
        if last.is_none() || follows_full {
            if follows_full && most <= BATCH_BYTES + wire::OVERHEAD {
                self.push();
            }
            self.schedule(process);
            let message = self.empty_message(process);
            let peer = self.peer(process);
            peer.outgoing.push_back(message);
            peer.created = peer.created.wrapping_add(1);
        }
        let (fences, peer) = (self.fences, self.peer(process));
        record.is_fenced = (writes && std::mem::replace(&mut peer.fences, fences) != fences).into();
        let bytes = &mut peer.outgoing.back_mut().expect("there is one now").bytes;
        let end = bytes.len() + size;
        bytes.extend_from_slice(bytemuck::bytes_of(&record.with_len(payload)));
        bytes.extend_from_slice(bytemuck::cast_slice(words));
        // SAFETY: `data` is valid for `len` bytes, and `end` is within the buffer's capacity.
        unsafe {
            host_copy(bytes.as_mut_ptr().add(bytes.len()) as usize, data, len);
            bytes.set_len(bytes.len() + len);
        }
        bytes.resize(end, 0);
        if writes {
            let had_writes = peer.has_pending_writes();
            peer.unacknowledged_bytes =
                size + if had_writes { peer.unacknowledged_bytes } else { 0 };
            peer.last_write = peer.created;
            if !had_writes && !self.written_to.contains(&process) {
                self.written_to.push(process);
            }
        }
        let fills_batch = end >= BATCH_BYTES && end - size < BATCH_BYTES || size >= BATCH_BYTES;
        if fills_batch || self.sending.len() > MAX_BATCHES {
            self.push();
        }
    }

    /// Queues a record whose payload is `words` alone.
    pub fn append_words(&mut self, record: Record, words: &[u64], writes: bool) {
        // SAFETY: the length of the data is 0.
        unsafe { self.append(record, words, (words.as_ptr() as usize, 0), writes) }
    }

    /// Makes the next [`push`](Self::push) look at `process`.
    fn schedule(&mut self, process: usize) {
        if !std::mem::replace(&mut self.peer(process).is_scheduled, true) {
            self.sending.push(process);
        }
    }

    /// Counts one message from `process` as served, which our next message to it acknowledges.
    pub fn mark_served(&mut self, process: usize) {
        let peer = self.peer(process);
        peer.served = peer.served.wrapping_add(1);
        if self.owes_acknowledgement(process) {
            self.schedule(process);
        }
    }

    /// Whether half of the peer's window is served but unreported. We then acknowledge even if we have
    /// no record to send.
    fn owes_acknowledgement(&mut self, process: usize) -> bool {
        let Peer { served, reported, .. } = *self.peer(process);
        served.wrapping_sub(reported) >= self.window.div_ceil(2).max(2)
    }

    /// Sends the queued messages that fit the windows. Returns false if the transport was too busy
    /// for some of them.
    pub fn push(&mut self) -> bool {
        let mut sending = std::mem::take(&mut self.sending);
        sending.retain(|&process| !self.push_to(process));
        self.sending = sending;
        self.sending.is_empty()
    }

    fn push_to(&mut self, process: usize) -> bool {
        let (token, from) = (self.token, self.me as u64);
        loop {
            let Peer { handle, sent, served, acknowledged, .. } = *self.peer(process);
            let has_room = sent.wrapping_sub(acknowledged) < self.window;
            let next = self.peer(process).outgoing.pop_front_if(|_| has_room);
            let is_bare_ack = next.is_none();
            let mut message = match next {
                Some(message) => message,
                None if self.owes_acknowledgement(process) => self.empty_message(process),
                None => break,
            };
            let header = Header { token, from, sequence: sent, served };
            message.bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
            let bytes = message.bytes.len();
            if let Some(unsent) = self.send(message, handle) {
                match is_bare_ack {
                    true => self.recycle(unsent),
                    false => self.peer(process).outgoing.push_front(unsent),
                }
                return false;
            }
            self.count(bytes);
            let peer = self.peer(process);
            (peer.sent, peer.reported) = (sent.wrapping_add((!is_bare_ack).into()), served);
        }
        self.peer(process).is_scheduled = false;
        true
    }

    fn count(&mut self, bytes: usize) {
        self.traffic = [self.traffic[0] + 1, self.traffic[1] + bytes as u64];
    }

    /// Sends `message`, or gives it back if the transport is busy.
    fn send(&mut self, message: Box<Operation>, to: u64) -> Option<Box<Operation>> {
        let Operation { bytes, region, peer, .. } = &*message;
        if bytes.len() > self.properties.inject_bytes {
            let buffer = Buffer::new(bytes.as_ptr() as usize, bytes.len(), region.as_ref());
            // SAFETY: `start` keeps the operation, which owns the buffer, until it completes.
            return self.start(message, |via, context| unsafe { via.send(buffer, to, context) });
        }
        match self.transport.inject(bytes, to) {
            Ok(false) => return Some(message),
            Ok(true) => {}
            Err(error) => self.fail(*peer, error.message()),
        }
        self.recycle(message);
        None
    }

    /// Keeps `operation` in flight, and calls `post` with its context. Gives the operation back if
    /// the transport is busy.
    fn start(
        &mut self,
        mut operation: Box<Operation>,
        post: impl FnOnce(&mut dyn Transport, usize) -> Result<bool>,
    ) -> Option<Box<Operation>> {
        let (entry, peer) = (self.in_flight.vacant_entry(), operation.peer);
        operation.index = entry.key();
        let context = &raw mut **entry.insert(operation) as usize;
        match post(&mut *self.transport, context) {
            Ok(true) => {}
            Ok(false) => return Some(self.finish(context)),
            Err(error) => self.fail(peer, error.message()),
        }
        None
    }

    /// Takes back the operation that has this context, which the transport no longer uses.
    fn finish(&mut self, context: usize) -> Box<Operation> {
        // SAFETY: every context is the address of an operation that `in_flight` still owns.
        self.in_flight.remove(unsafe { (*(context as *const Operation)).index })
    }

    /// Starts an RMA write or read of `local`, and returns its ticket. The operation takes the `region`
    /// that was registered for it. If the transport is busy, this returns `None` and leaves the region.
    ///
    /// # Safety
    /// Those bytes stay mapped, and registered if they need to be, until the ticket has left
    /// [`tickets`](Self::tickets) or the transport is closed.
    pub unsafe fn start_rma(
        &mut self,
        is_write: bool,
        (local, region): (Buffer, &mut Option<Region>),
        (pe, address, key): (usize, u64, u64),
    ) -> Option<u64> {
        let peer = self.peer(pe).handle;
        let (rma, ticket) = (Rma { is_write, local, peer, address, key }, self.ticket(pe, 0, 0));
        let (purpose, scratch) = (Purpose::Rma(ticket), [0; _]);
        let operation = Box::new(Operation {
            scratch,
            index: 0,
            purpose,
            peer: pe,
            region: region.take(),
            bytes: Vec::new(),
        });
        // SAFETY: `start` keeps the context, and the ticket stays until the operation completes.
        if let Some(unsent) = self.start(operation, |via, context| unsafe { via.rma(rma, context) })
        {
            self.tickets.remove(&ticket);
            *region = unsent.region;
            return None;
        }
        self.count(local.bytes);
        self.job.pe_waits(self.me).traffic.count_sent(false);
        Some(ticket)
    }

    fn post_receives(&mut self) {
        while self.receives_to_post > 0 {
            let mut message = self.buffer(Purpose::Receive, self.me);
            let at = message.bytes.as_mut_ptr() as usize;
            let buffer = Buffer::new(at, self.message_bytes, message.region.as_ref());
            // SAFETY: `start` keeps the operation, which owns the buffer, until it completes.
            match self.start(message, |via, context| unsafe { via.receive(buffer, context) }) {
                Some(message) => return self.recycle(message),
                None => self.receives_to_post -= 1,
            }
        }
    }

    /// Makes progress, and returns whether any operation completed. For each message that is next in
    /// its stream, it calls `serve` with the sending process and the message's records.
    pub fn poll(&mut self, mut serve: impl FnMut(&mut Self, usize, &[u8])) -> bool {
        self.post_receives();
        let mut completions = [Completion::default(); 8];
        let count = self.transport.poll(&mut completions).map_err(|failed| self.on_error(failed));
        let count = count.unwrap_or(0);
        for &Completion { context, len } in &completions[..count] {
            let mut operation = self.finish(context);
            match operation.purpose {
                Purpose::Rma(ticket) => {
                    self.tickets.remove(&ticket);
                    self.job.pe_waits(self.me).traffic.count_served(false);
                    continue;
                }
                Purpose::Receive => {
                    self.receives_to_post += 1;
                    // SAFETY: the transport has written `len` bytes, within the buffer's capacity.
                    unsafe { operation.bytes.set_len(len.min(self.message_bytes)) };
                    self.on_message(&operation.bytes, &mut serve);
                }
                Purpose::Send => {}
            }
            self.recycle(operation);
        }
        count > 0
    }

    fn on_error(&mut self, Failed { context, cause }: Failed) {
        let failed = (context != 0).then(|| self.finish(context));
        match failed.map(|operation| (operation.purpose, operation.peer)) {
            // A sender in this job gets an error too, and any other sender does not matter.
            Some((Purpose::Receive, _)) => self.receives_to_post += 1,
            Some((_, peer)) => self.fail(peer, &cause),
            None => {
                self.error.get_or_insert((Instant::now(), Error::system("use the network")(cause)));
            }
        }
    }

    fn on_message(&mut self, mut body: &[u8], serve: &mut impl FnMut(&mut Self, usize, &[u8])) {
        let is_ours =
            |header: &Header| header.token == self.token && header.from < self.job.pes() as u64;
        let Some(Header { from, sequence, served, .. }) = wire::take(&mut body).filter(is_ours)
        else {
            return;
        };
        let (from, peer) = (from as usize, self.peer(from as usize));
        if served.wrapping_sub(peer.acknowledged) as i32 > 0 {
            peer.acknowledged = served;
        }
        if !peer.has_pending_writes() {
            // An old `last_write` would seem to be ahead again after 2^31 more messages.
            peer.last_write = peer.acknowledged;
        }
        if !peer.outgoing.is_empty() {
            // The acknowledgement may have made room in the window.
            self.schedule(from);
        }
        if body.is_empty() {
            return;
        }
        let peer = self.peer(from);
        if sequence != peer.received {
            peer.early.insert(sequence, body.into());
            return;
        }
        serve(self, from, body);
        loop {
            let peer = self.peer(from);
            peer.received = peer.received.wrapping_add(1);
            let Some(next) = peer.early.remove(&peer.received) else { return };
            serve(self, from, &next);
        }
    }
}
