//! Ordered streams of records to the other processes, over an endpoint that orders nothing.
//!
//! The provider holds each message that has no receive yet, in a buffer of many KiB however short the
//! message is. So a stream has a window of unserved messages, beyond which records wait here in batches.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::ofi::{Access, Completion, Endpoint, Local, Region, Remote, Scratch};
use super::wire;
use super::wire::{Header, MESSAGE, Record, RemoteAddr, RemoteKey};
use crate::base::host_copy;
use crate::job::Job;
use crate::{Error, Result};

/// Messages that can arrive between two polls before the provider has to hold them.
const RECEIVES: usize = 16;
/// A batch of small records leaves when it has this much.
const BATCH: usize = 8 << 10;
/// All batches leave when there are this many.
const BATCHES: usize = 32;

/// The windows of all streams to one process have this many messages between them.
const UNSERVED: usize = 512;

/// An operation's context, and the message that it may have.
#[repr(C)]
struct Operation {
    scratch: Scratch,
    /// Among those under way.
    index: usize,
    purpose: Purpose,
    /// The first PE of the other process.
    peer: usize,
    region: Option<Region>,
    /// It never grows.
    bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Purpose {
    Receive,
    Send,
    Transfer(u64),
}

/// Another process.
#[derive(Default)]
pub struct Peer {
    address: u64,
    /// Messages to it, of which the last may still be growing.
    outgoing: VecDeque<Box<Operation>>,
    /// Counts the messages that have been begun for it, and those of them that have been sent.
    begun: u32,
    sent: u32,
    /// `begun` after the latest record that changes its memory, and how many it has served.
    written: u32,
    confirmed: u32,
    /// Bytes that it may not have served yet.
    pub unconfirmed: usize,
    /// Counts its messages that have come in order, and those of them that have been served.
    received: u32,
    served: u32,
    /// `served` as of the latest message to it.
    acknowledged: u32,
    /// Whether it is among the [`Port::sending`].
    is_listed: bool,
    early: HashMap<u32, Vec<u8>>,
    /// Its regions, by their start.
    pub grants: HashMap<RemoteAddr, RemoteKey>,
}

impl Peer {
    /// Whether it may have yet to serve a record that changes its memory.
    pub fn is_behind(&self) -> bool {
        self.written.wrapping_sub(self.confirmed) as i32 > 0
    }
}

/// Where an answer goes.
pub struct Ticket {
    pub pe: usize,
    pub at: usize,
    pub bytes: usize,
}

pub struct Port {
    job: Arc<Job>,
    token: u64,
    /// The first PE of this process.
    first: usize,
    /// The most messages that a peer may have yet to serve. It is the same in all processes.
    window: u32,
    /// By their first PE.
    peers: Vec<Option<Box<Peer>>>,
    /// Those with messages to send, and those that may be [behind](Peer::is_behind).
    sending: Vec<usize>,
    pub behind: Vec<usize>,
    pub tickets: BTreeMap<u64, Ticket>,
    pub last_ticket: u64,
    /// The first failure, and when it came.
    pub trouble: Option<(Instant, Error)>,
    under_way: Vec<Option<Box<Operation>>>,
    vacant: Vec<usize>,
    #[allow(clippy::vec_box)]
    spare: Vec<Box<Operation>>,
    /// Receives that have to be posted.
    owed: usize,
    /// Ours that peers were granted, by their start.
    pub regions: Vec<(RemoteAddr, usize, Region)>,
    pub endpoint: Endpoint,
}

impl Drop for Port {
    fn drop(&mut self) {
        // Before the memory that its operations use.
        self.endpoint.shut();
    }
}

impl Port {
    pub fn new(job: Arc<Job>, endpoint: Endpoint, first: usize) -> Self {
        let mut port = Self {
            token: job.cluster().token(),
            window: (UNSERVED / job.pes()).clamp(2, 64) as u32,
            peers: (0..job.pes()).map(|_| None).collect(),
            job,
            first,
            sending: Vec::new(),
            behind: Vec::new(),
            tickets: BTreeMap::new(),
            last_ticket: 0,
            trouble: None,
            under_way: Vec::new(),
            vacant: Vec::new(),
            spare: Vec::new(),
            owed: RECEIVES,
            regions: Vec::new(),
            endpoint,
        };
        port.post_receives();
        port
    }

    /// Notes that PE `pe` is out of reach. Its machine may be about to say why.
    fn fail(&mut self, pe: usize, cause: &str) {
        let error = || Error::system(&format!("reach PE {pe} over the network"))(cause);
        self.trouble.get_or_insert_with(|| (Instant::now(), error()));
    }

    /// The process that has PE `pe`.
    pub fn peer(&mut self, pe: usize) -> &mut Peer {
        let first = self.job.cluster().process_of(pe);
        if self.peers[first].is_none() {
            let inserted = self.endpoint.insert(&self.job.cluster().nic_address(first).name);
            let address =
                inserted.map_err(|error| self.fail(pe, error.message())).unwrap_or(u64::MAX);
            self.peers[first] = Some(Box::new(Peer { address, ..Peer::default() }));
        }
        self.peers[first].as_mut().expect("it has just been made")
    }

    pub fn forget_regions(&mut self) {
        self.regions.clear();
        self.peers.iter_mut().flatten().for_each(|peer| peer.grants.clear());
    }

    /// Forgets the regions that start at `places` of PE `pe`, which may be ours.
    pub fn forget_regions_in(&mut self, pe: usize, places: std::ops::Range<usize>) {
        self.regions.retain(|(start, ..)| !places.contains(&start.region().0));
        if let Some(peer) = &mut self.peers[self.job.cluster().process_of(pe)] {
            peer.grants.retain(|start, _| !places.contains(&start.0));
        }
    }

    pub fn ticket(&mut self, pe: usize, at: usize, bytes: usize) -> u64 {
        self.last_ticket += 1;
        self.tickets.insert(self.last_ticket, Ticket { pe, at, bytes });
        self.last_ticket
    }

    /// One to send, with room for its header and no record yet.
    fn empty_message(&mut self, peer: usize) -> Box<Operation> {
        let mut message = self.message(Purpose::Send, peer);
        message.bytes.resize(size_of::<Header>(), 0);
        message
    }

    /// One with no bytes.
    fn message(&mut self, purpose: Purpose, peer: usize) -> Box<Operation> {
        let mut message = self.spare.pop().unwrap_or_else(|| {
            let mut bytes = Vec::<u8>::with_capacity(MESSAGE);
            let (at, needs_region) =
                (bytes.as_mut_ptr() as usize, self.endpoint.needs_region(false));
            // SAFETY: the region is dropped before the bytes, which never move.
            let register =
                || unsafe { self.endpoint.register(at..at + MESSAGE, None, Access::Messages) };
            let region = needs_region.then(register).transpose();
            let region = region.map_err(|error| self.fail(peer, error.message())).unwrap_or(None);
            Box::new(Operation { scratch: [0; _], index: 0, purpose, peer, region, bytes })
        });
        (message.purpose, message.peer) = (purpose, peer);
        message.bytes.clear();
        message
    }

    fn recycle(&mut self, message: Box<Operation>) {
        if self.spare.len() < 2 * BATCHES {
            self.spare.push(message);
        }
    }

    /// Queues a record for the PE of its place, with a payload of `words` and then `len` bytes at
    /// `data`. If it `writes`, the peer is [behind](Peer::is_behind) until it has served it.
    ///
    /// # Safety
    /// The data is host memory, of up to [`wire::CHUNK`] bytes.
    pub unsafe fn append(
        &mut self,
        record: Record,
        words: &[u64],
        (data, len): (usize, usize),
        writes: bool,
    ) {
        let first = self.job.cluster().process_of(record.place.pe());
        let payload = size_of_val(words) + len;
        let size = size_of::<Record>() + payload.next_multiple_of(8);
        let peer = self.peer(first);
        if peer.outgoing.back().is_none_or(|message| message.bytes.len() + size > MESSAGE) {
            self.list(first);
            let message = self.empty_message(first);
            let peer = self.peer(first);
            peer.outgoing.push_back(message);
            peer.begun = peer.begun.wrapping_add(1);
        }
        let peer = self.peer(first);
        let bytes = &mut peer.outgoing.back_mut().expect("there is one now").bytes;
        let end = bytes.len() + size;
        bytes.extend_from_slice(bytemuck::bytes_of(&record.with_len(payload)));
        bytes.extend_from_slice(bytemuck::cast_slice(words));
        // SAFETY: the caller's contract, and the message has room.
        unsafe {
            host_copy(bytes.as_mut_ptr().add(bytes.len()) as usize, data, len);
            bytes.set_len(bytes.len() + len);
        }
        bytes.resize(end, 0);
        if writes {
            let was_behind = peer.is_behind();
            peer.unconfirmed = if was_behind { peer.unconfirmed + size } else { size };
            peer.written = peer.begun;
            if !was_behind && !self.behind.contains(&first) {
                self.behind.push(first);
            }
        }
        if end >= BATCH && end - size < BATCH || size >= BATCH || self.sending.len() > BATCHES {
            self.push();
        }
    }

    /// The same for a record of words alone.
    pub fn append_words(&mut self, record: Record, words: &[u64], writes: bool) {
        // SAFETY: there is no data.
        unsafe { self.append(record, words, (words.as_ptr() as usize, 0), writes) }
    }

    /// Has the next [`push`](Self::push) look at the process with this first PE.
    fn list(&mut self, first: usize) {
        if !std::mem::replace(&mut self.peer(first).is_listed, true) {
            self.sending.push(first);
        }
    }

    /// Counts a message from that process as served.
    pub fn note_served(&mut self, first: usize) {
        let peer = self.peer(first);
        peer.served = peer.served.wrapping_add(1);
        if self.owes_acknowledgement(first) {
            self.list(first);
        }
    }

    /// Whether it is time to reopen its window, with a bare header if there is nothing else to send.
    fn owes_acknowledgement(&mut self, first: usize) -> bool {
        let Peer { served, acknowledged, .. } = *self.peer(first);
        served.wrapping_sub(acknowledged) >= self.window.div_ceil(2).max(2)
    }

    /// Sends what is queued and fits the windows, and says whether the provider took all of that.
    pub fn push(&mut self) -> bool {
        let mut sending = std::mem::take(&mut self.sending);
        sending.retain(|&first| !self.push_to(first));
        self.sending = sending;
        self.sending.is_empty()
    }

    fn push_to(&mut self, first: usize) -> bool {
        let (token, from) = (self.token, self.first as u64);
        loop {
            let Peer { address, sent, served, confirmed, .. } = *self.peer(first);
            let has_room = sent.wrapping_sub(confirmed) < self.window;
            let next = self.peer(first).outgoing.pop_front_if(|_| has_room);
            let is_bare = next.is_none();
            let mut message = match next {
                Some(message) => message,
                None if self.owes_acknowledgement(first) => self.empty_message(first),
                None => break,
            };
            let header = Header { token, from, number: sent, served };
            message.bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
            let local =
                Local::new(message.bytes.as_ptr() as usize, message.bytes.len(), &message.region);
            let refused = if message.bytes.len() <= self.endpoint.inject_bytes {
                match self.endpoint.inject(&message.bytes, address) {
                    Ok(false) => Some(message),
                    injected => {
                        injected.err().iter().for_each(|error| self.fail(first, error.message()));
                        self.recycle(message);
                        None
                    }
                }
            } else {
                // SAFETY: the operation keeps its message.
                self.start(message, |endpoint, context| unsafe {
                    endpoint.send(local, address, context)
                })
            };
            let peer = self.peer(first);
            if let Some(message) = refused {
                if is_bare {
                    self.recycle(message)
                } else {
                    peer.outgoing.push_front(message)
                }
                return false;
            }
            (peer.sent, peer.acknowledged) = (sent.wrapping_add((!is_bare).into()), served);
        }
        self.peer(first).is_listed = false;
        true
    }

    /// Has `start` start the operation, and gives that back if it has to wait.
    fn start(
        &mut self,
        mut operation: Box<Operation>,
        start: impl FnOnce(&mut Endpoint, usize) -> Result<bool>,
    ) -> Option<Box<Operation>> {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.under_way.push(None);
            self.under_way.len() - 1
        });
        let peer = operation.peer;
        operation.index = index;
        let context = &raw mut **self.under_way[index].insert(operation) as usize;
        match start(&mut self.endpoint, context) {
            Ok(true) => None,
            Ok(false) => Some(self.finish(context)),
            Err(error) => {
                self.fail(peer, error.message());
                None
            }
        }
    }

    /// Takes back the operation that has this context.
    fn finish(&mut self, context: usize) -> Box<Operation> {
        // SAFETY: it is under way, and the provider is done with it.
        let index = unsafe { (*(context as *const Operation)).index };
        self.vacant.push(index);
        self.under_way[index].take().expect("it is under way")
    }

    /// Starts a write or a read of `bytes` at `at`, which are on the CUDA device `gpu` if there is one.
    /// Says whether it has, as the latest ticket.
    ///
    /// # Safety
    /// They stay mapped until that ticket has gone, or the endpoint is shut.
    pub unsafe fn transfer(
        &mut self,
        is_write: bool,
        (at, bytes, gpu): (usize, usize, Option<usize>),
        (pe, address, key): (usize, u64, u64),
    ) -> Result<bool> {
        let access = if is_write { Access::Source } else { Access::Sink };
        let region = match self.endpoint.needs_region(gpu.is_some()) {
            // SAFETY: the caller's contract.
            true => Some(unsafe { self.endpoint.register(at..at + bytes, gpu, access) }?),
            false => None,
        };
        let (local, remote) =
            (Local::new(at, bytes, &region), Remote { peer: self.peer(pe).address, address, key });
        let (purpose, scratch) = (Purpose::Transfer(self.ticket(pe, 0, 0)), [0; _]);
        let operation =
            Box::new(Operation { scratch, index: 0, purpose, peer: pe, region, bytes: Vec::new() });
        // SAFETY: the caller's contract.
        let refused = self.start(operation, |endpoint, context| unsafe {
            endpoint.transfer(is_write, local, remote, context)
        });
        match refused {
            Some(_) => _ = self.tickets.remove(&self.last_ticket),
            None => self.job.pe_waits(self.first).traffic.count_sent(false),
        }
        Ok(refused.is_none())
    }

    fn post_receives(&mut self) {
        while self.owed > 0 {
            let mut message = self.message(Purpose::Receive, self.first);
            let local = Local::new(message.bytes.as_mut_ptr() as usize, MESSAGE, &message.region);
            match self
                // SAFETY: the operation keeps its message.
                .start(message, |endpoint, context| unsafe { endpoint.receive(local, context) })
            {
                Some(message) => return self.recycle(message),
                None => self.owed -= 1,
            }
        }
    }

    /// Makes progress, and gives `serve` the first PE of the sender and the records of each message
    /// that is next in order. Says whether anything has completed.
    pub fn poll(&mut self, mut serve: impl FnMut(&mut Self, usize, &[u8])) -> bool {
        self.post_receives();
        let mut completions = [Completion::default(); 8];
        let count = match self.endpoint.poll(&mut completions) {
            Ok(count) => count,
            Err((context, why)) => {
                let failed = (context != 0).then(|| self.finish(context));
                match failed.map(|operation| (operation.purpose, operation.peer)) {
                    // Its sender finds out too, unless that was a stranger.
                    Some((Purpose::Receive, _)) => self.owed += 1,
                    Some((_, peer)) => self.fail(peer, &why),
                    None => {
                        let error = Error::system("use the network")(why);
                        self.trouble.get_or_insert((Instant::now(), error));
                    }
                }
                0
            }
        };
        for &Completion { context, len, .. } in &completions[..count] {
            let mut operation = self.finish(context);
            match operation.purpose {
                Purpose::Transfer(ticket) => {
                    self.tickets.remove(&ticket);
                    self.job.pe_waits(self.first).traffic.count_served(false);
                    continue;
                }
                Purpose::Receive => {
                    self.owed += 1;
                    // SAFETY: the provider has written that much.
                    unsafe { operation.bytes.set_len(len.min(MESSAGE)) };
                    self.take_in(&operation.bytes, &mut serve);
                }
                Purpose::Send => {}
            }
            self.recycle(operation);
        }
        count > 0
    }

    fn take_in(&mut self, mut body: &[u8], serve: &mut impl FnMut(&mut Self, usize, &[u8])) {
        let is_ours =
            |header: &Header| header.token == self.token && header.from < self.job.pes() as u64;
        let Some(Header { from, number, served, .. }) = wire::take(&mut body).filter(is_ours)
        else {
            return;
        };
        let (from, peer) = (from as usize, self.peer(from as usize));
        if served.wrapping_sub(peer.confirmed) as i32 > 0 {
            peer.confirmed = served;
        }
        if !peer.is_behind() {
            // So that it never looks ahead after the count wraps.
            peer.written = peer.confirmed;
        }
        if !peer.outgoing.is_empty() {
            // They may have been waiting for room in the window.
            self.list(from);
        }
        if body.is_empty() {
            return;
        }
        let peer = self.peer(from);
        if number != peer.received {
            peer.early.insert(number, body.into());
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
