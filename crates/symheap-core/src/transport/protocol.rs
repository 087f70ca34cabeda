//! Ordered streams of records between processes, over a transport that orders nothing.
//!
//! Messages carry a sequence number, and the receiver holds back those that arrive early. A sender
//! has a sliding window of unserved messages, because a provider keeps each unexpected message in a
//! buffer of many KiB however short it is. Beyond the window, records wait here in batches.
//!
//! An RMA write carries its number as immediate data, if the transport has that. A message says how many
//! writes were started before it, and waits for them at the receiver. So a signal can follow its data at once.
//!
//! A process is identified by its first PE.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::Transport;
use super::interface::{Buffer, Completion, Failed, Properties, Rma};
use super::operation::{Operation, Pool, Purpose};
use super::peer::Peer;
use super::regions::Regions;
use super::wire::{self, Header, Opcode, Record};
use crate::base::host_copy;
use crate::job::Job;
use crate::{Error, Result};

/// The number of posted receives. More messages than this between two polls are unexpected ones.
const RECEIVES: usize = 16;
/// Records of this size that have filled a short message continue in a long one.
const BULK_RECORD: usize = 1 << 10;
/// All batches are sent when more than this many peers have one.
const MAX_BATCHES: usize = 32;
/// The sum of the windows of all streams to one process, in messages.
const TOTAL_WINDOW: usize = 512;
/// The most bytes that a process has queued for all its peers together, as puts or as responses.
const MAX_QUEUED: usize = 16 << 20;

/// An outstanding request to PE `pe`, whose response is copied to the `bytes` at `at`.
pub struct Ticket {
    pub pe: usize,
    pub at: usize,
    pub bytes: usize,
    /// Whether it is an RMA write that the peer serves later messages after.
    pub is_ordered: bool,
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
    /// The last ticket before the latest fence. Later RMA waits for it.
    pub fenced_ticket: u64,
    /// The messages and RMA operations that this process has started, and the bytes in them.
    pub traffic: [u64; 2],
    /// The first network error, and when it happened.
    pub error: Option<(Instant, Error)>,
    in_flight: Slab<Box<Operation>>,
    pool: Pool,
    receives_to_post: usize,
    pub regions: Regions,
    /// The PEs whose GPU memory RMA has written since the last quiet.
    pub unflushed: BTreeSet<usize>,
    /// One peer's part of [`MAX_QUEUED`].
    pub quota: usize,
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
        let quota = (MAX_QUEUED / job.pes()).clamp(128 << 10, 4 << 20);
        let longest = wire::MAX_MESSAGE.min(quota / 2 + wire::OVERHEAD);
        let message_bytes = transport.properties().message_bytes.min(longest) / 8 * 8;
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
            fenced_ticket: 0,
            traffic: [0; 2],
            error: None,
            in_flight: Slab::new(),
            pool: Pool::new(message_bytes),
            receives_to_post: RECEIVES,
            regions: Regions::default(),
            unflushed: BTreeSet::new(),
            quota,
            message_bytes,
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
            self.peers[process] = Some(Box::new(Peer::new(handle)));
        }
        self.peers[process].as_mut().expect("it has just been made")
    }

    /// Opens a ticket for a request to PE `pe`, whose response goes to the `bytes` at `at`.
    pub fn ticket(&mut self, pe: usize, at: usize, bytes: usize) -> u64 {
        self.last_ticket += 1;
        self.tickets.insert(self.last_ticket, Ticket { pe, at, bytes, is_ordered: false });
        self.last_ticket
    }

    /// Asks PE `pe` to respond once it has served all our earlier records, and returns the ticket.
    pub fn flush(&mut self, pe: usize) -> u64 {
        let ticket = self.ticket(pe, 0, 0);
        self.append_words(Record::for_pe(Opcode::Flush, pe), &[ticket], false);
        ticket
    }

    /// If our unserved writes to `pe` exceed the quota, returns a flush that the caller must wait for.
    pub fn throttle(&mut self, pe: usize) -> Option<u64> {
        (self.peer(pe).unacknowledged_bytes > self.quota).then(|| self.flush(pe))
    }

    /// Flushes every peer that has pending writes.
    pub fn flush_all(&mut self) {
        let mut written_to = std::mem::take(&mut self.written_to);
        written_to
            .retain(|&pe| self.peer(pe).has_pending_writes().then(|| self.flush(pe)).is_some());
        self.written_to = written_to;
    }

    /// Returns a message to send, with room for its header and no record yet.
    fn empty_message(&mut self, peer: usize, is_long: bool) -> Box<Operation> {
        let mut message = self.buffer(Purpose::Send, peer, self.pool.sizes[usize::from(is_long)]);
        message.bytes.resize(size_of::<Header>(), 0);
        message
    }

    /// Returns an empty buffer for a message of `bytes`, from the pool if possible.
    fn buffer(&mut self, purpose: Purpose, peer: usize, bytes: usize) -> Box<Operation> {
        let mut message = self.pool.take(bytes).unwrap_or_else(|| {
            let mut message = Operation::new(purpose, peer, bytes);
            if self.properties.registers_local
                && let Err(why) = message.register(&mut *self.transport)
            {
                self.fail(peer, why.message());
            }
            message
        });
        (message.purpose, message.peer) = (purpose, peer);
        message
    }

    /// Queues `record` for the PE that it addresses. Its payload is `words`, followed by a copy of the
    /// `len` bytes at `data`. If it `writes`, it counts as a pending write until it is acknowledged.
    ///
    /// # Safety
    /// `data` is host memory that is valid for `len` bytes, and `len` leaves
    /// [`wire::OVERHEAD`] bytes of a message.
    pub unsafe fn append(
        &mut self,
        record: Record,
        words: &[u64],
        (data, len): (usize, usize),
        writes: bool,
    ) {
        let process = self.job.cluster().process_of(record.address.pe());
        let payload = size_of_val(words) + len;
        let size = size_of::<Record>() + payload.next_multiple_of(8);
        let [short, long] = self.pool.sizes;
        assert!(size_of::<Header>() + size <= long, "a record is longer than a message");
        let last = self.peer(process).outgoing.back();
        let follows_full = last.is_some_and(|it| it.bytes.len() + size > it.bytes.capacity());
        if last.is_none() || follows_full {
            if follows_full {
                self.push();
            }
            self.schedule(process);
            let is_long = size_of::<Header>() + size > short || follows_full && size >= BULK_RECORD;
            let message = self.empty_message(process, is_long);
            let peer = self.peer(process);
            peer.outgoing.push_back(message);
            peer.created = peer.created.wrapping_add(1);
        }
        let (fences, peer, mut record) =
            (self.fences, self.peer(process), record.with_len(payload));
        let is_first_write = writes && !peer.has_pending_writes();
        record.is_fenced = (writes && peer.note_write(&record, size, fences)).into();
        let bytes = &mut peer.outgoing.back_mut().expect("there is one now").bytes;
        let end = bytes.len() + size;
        bytes.extend_from_slice(bytemuck::bytes_of(&record));
        bytes.extend_from_slice(bytemuck::cast_slice(words));
        // SAFETY: `data` is valid for `len` bytes, and `end` is within the buffer's capacity.
        unsafe {
            host_copy(bytes.as_mut_ptr().add(bytes.len()) as usize, data, len);
            bytes.set_len(bytes.len() + len);
        }
        bytes.resize(end, 0);
        if is_first_write && !self.written_to.contains(&process) {
            self.written_to.push(process);
        }
        if 2 * size > long || self.sending.len() > MAX_BATCHES {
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
        let (token, from) = (self.token, self.me as u32);
        loop {
            let Peer { handle, sent, served, acknowledged, writes, .. } = *self.peer(process);
            let has_room = sent.wrapping_sub(acknowledged) < self.window;
            let next = self.peer(process).outgoing.pop_front_if(|_| has_room);
            let is_bare_ack = next.is_none();
            let mut message = match next {
                Some(message) => message,
                None if self.owes_acknowledgement(process) => self.empty_message(process, false),
                None => break,
            };
            let header = Header { token, from, sequence: sent, served, writes };
            message.bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
            let bytes = message.bytes.len();
            if let Some(unsent) = self.send(message, handle) {
                match is_bare_ack {
                    true => self.pool.recycle(unsent),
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
    fn send(&mut self, mut message: Box<Operation>, to: u64) -> Option<Box<Operation>> {
        if message.bytes.len() > self.properties.inject_bytes {
            let buffer = message.buffer(message.bytes.len());
            // SAFETY: `start` keeps the operation, which owns the buffer, until it completes.
            return self.start(message, |via, context| unsafe { via.send(buffer, to, context) });
        }
        match self.transport.inject(&message.bytes, to) {
            Ok(false) => return Some(message),
            Ok(true) => {}
            Err(error) => self.fail(message.peer, error.message()),
        }
        self.pool.recycle(message);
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

    /// Starts an RMA write or read of `local`, and returns its ticket, or `None` if the transport is busy.
    ///
    /// # Safety
    /// Those bytes stay mapped, and registered if they need to be, until the ticket has left
    /// [`tickets`](Self::tickets) or the transport is closed.
    pub unsafe fn start_rma(
        &mut self,
        is_write: bool,
        local: Buffer,
        (pe, address, key): (usize, u64, u64),
    ) -> Option<u64> {
        let Peer { handle, writes, .. } = *self.peer(pe);
        let is_ordered = is_write && self.properties.has_immediate_data;
        let immediate = is_ordered.then(|| wire::immediate(self.me, writes));
        let rma = Rma { is_write, local, peer: handle, address, key, immediate };
        let ticket = self.last_ticket + 1;
        let operation = Operation::new(Purpose::Rma(ticket), pe, 0);
        // SAFETY: `start` keeps the context, and the ticket stays until the operation completes.
        if self.start(operation, |via, context| unsafe { via.rma(rma, context) }).is_some() {
            return None;
        }
        self.last_ticket = ticket;
        self.tickets.insert(ticket, Ticket { pe, at: 0, bytes: 0, is_ordered });
        self.peer(pe).writes = writes.wrapping_add(is_ordered.into());
        self.count(local.bytes);
        self.job.pe_waits(self.me).traffic.count_sent(false);
        Some(ticket)
    }

    fn post_receives(&mut self) {
        while self.receives_to_post > 0 {
            let mut message = self.buffer(Purpose::Receive, self.me, self.message_bytes);
            let buffer = message.buffer(self.message_bytes);
            // SAFETY: `start` keeps the operation, which owns the buffer, until it completes.
            match self.start(message, |via, context| unsafe { via.receive(buffer, context) }) {
                Some(message) => return self.pool.recycle(message),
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
        for &Completion { context, len, immediate } in &completions[..count] {
            if let Some(immediate) = immediate {
                self.on_write(immediate, &mut serve);
                continue;
            }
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
            self.pool.recycle(operation);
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
            |header: &Header| header.token == self.token && (header.from as usize) < self.job.pes();
        let Some(Header { from, sequence, served, writes, .. }) =
            wire::take(&mut body).filter(is_ours)
        else {
            return;
        };
        let (from, peer) = (from as usize, self.peer(from as usize));
        peer.acknowledge(served);
        if !peer.outgoing.is_empty() {
            // The acknowledgement may have made room in the window.
            self.schedule(from);
        }
        if !body.is_empty() && self.peer(from).admit(sequence, writes, body) {
            serve(self, from, body);
            self.serve_early(from, serve);
        }
    }

    /// Notes that a peer's RMA write has arrived, which its messages may be waiting for.
    fn on_write(&mut self, immediate: u32, serve: &mut impl FnMut(&mut Self, usize, &[u8])) {
        let from = wire::writer(immediate);
        if from < self.job.pes() {
            self.peer(from).note_landing(immediate);
            self.serve_early(from, serve);
        }
    }

    fn serve_early(&mut self, from: usize, serve: &mut impl FnMut(&mut Self, usize, &[u8])) {
        while let Some(body) = self.peer(from).take_early() {
            serve(self, from, &body);
        }
    }
}
