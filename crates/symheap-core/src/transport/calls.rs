//! One-sided calls on other machines.
//!
//! A small transfer, an atomic and a signal are records, which one process serves in the order in
//! which another made them. A large transfer is RMA, which waits until the records before it are served.

use symheap_device::abi::{AmoOp, DataType};

use super::port::Port;
use super::wire::{CHUNK, Op, Record, RemoteAddr, RemoteKey};
use super::{Net, REGION};
use crate::job::{Needs, Wait};
use crate::{Result, lock};

/// From here on a transfer is worth RMA.
const LARGE: usize = 16 << 10;
/// The most bytes that a process queues for all its peers, of its own puts and of their gets' answers.
const QUEUED: usize = 16 << 20;
/// The most answers that a process waits for.
const TICKETS: usize = 1024;

/// What the calls return: the ticket after which their local side is done with, or 0.
pub type Pending = u64;

impl Port {
    /// Has `pe` answer once it has served all that it has been sent.
    fn flush(&mut self, pe: usize) -> Pending {
        let ticket = self.ticket(pe, 0, 0);
        self.append_words(Record::new(Op::Flush, RemoteAddr::new(pe, false, 0)), &[ticket], false);
        ticket
    }
}

/// The contract of the transfers: the local side is `bytes` that stay until what they return is
/// [complete](Self::complete). `me` is the calling PE.
#[allow(clippy::missing_safety_doc)]
impl Net {
    /// Polls the port. A failure ends the job and all operations, whose memory may be about to go.
    fn until<T>(
        &self,
        me: usize,
        mut ready: impl FnMut(&mut Port) -> Result<Option<T>>,
    ) -> Result<T> {
        let describe = || {
            let pe = lock(&self.state).port.tickets.values().next().map(|ticket| ticket.pe);
            let whom = pe.map(|pe| format!(" to reach PE {pe}")).unwrap_or_default();
            Ok(Wait::new(Needs::Outside, format!("waits for the network{whom}")))
        };
        self.job.wait(me, || ready(&mut lock(&self.state).port), describe).map_err(|error| {
            lock(&self.state).port.endpoint.shut();
            self.job.abort_for(&error.on(me))
        })
    }

    /// Sends what is queued, and waits for all tickets up to `pending`.
    pub fn complete(&self, me: usize, pending: Pending) -> Result<()> {
        self.push(lock(&self.state));
        self.await_tickets(me, pending)
    }

    pub fn await_tickets(&self, me: usize, pending: Pending) -> Result<()> {
        if pending == 0 {
            return Ok(());
        }
        let is_over = |port: &Port| port.tickets.keys().next().is_none_or(|&first| first > pending);
        self.until(me, |port| Ok(is_over(port).then_some(())))
    }

    /// Has each process serve our earlier operations before our later ones. Records are anyway.
    pub fn fence(&self, me: usize) -> Result<()> {
        let pending = lock(&self.state).port.tickets.keys().next_back().copied();
        self.await_tickets(me, pending.unwrap_or(0))
    }

    /// Completes all operations of this process.
    pub fn quiet(&self, me: usize) -> Result<()> {
        let mut state = lock(&self.state);
        let port = &mut state.port;
        let mut behind = std::mem::take(&mut port.behind);
        behind.retain(|&pe| port.peer(pe).is_behind().then(|| port.flush(pe)).is_some());
        port.behind = behind;
        let pending = port.tickets.keys().next_back().copied();
        self.push(state);
        self.await_tickets(me, pending.unwrap_or(0))
    }

    /// Puts or gets by RMA, if it is worth that and the peer allows it. The local side is on the CUDA
    /// device `gpu` if there is one. Returns the bytes that it has started on, which are the first.
    pub unsafe fn transfer_directly(
        &self,
        me: usize,
        is_put: bool,
        place: RemoteAddr,
        (local, bytes, gpu): (usize, usize, Option<usize>),
    ) -> Result<(usize, Pending)> {
        let (pe, mut done, mut pending) = (place.pe(), 0, 0);
        if bytes < LARGE || (gpu.is_some() || place.on_device()) && !self.reaches_gpus {
            return Ok((0, 0));
        }
        let mut state = lock(&self.state);
        let flush = state.port.peer(pe).is_behind().then(|| state.port.flush(pe));
        drop(state);
        flush.map_or(Ok(()), |flush| self.complete(me, flush))?;
        while done < bytes {
            let (there, left) = (place.plus(done), bytes - done);
            let len = left.min(REGION - there.offset() % REGION).min(self.max_bytes);
            let grant = self.grant(me, there, len)?;
            let Some(address) = grant.address_of(there, len) else { break };
            pending = self.until(me, |port| {
                let remote = (pe, address, grant.key);
                // SAFETY: the caller's contract.
                let started = port.tickets.len() < TICKETS
                    && unsafe { port.transfer(is_put, (local + done, len, gpu), remote) }?;
                Ok(started.then_some(port.last_ticket))
            })?;
            done += len;
        }
        Ok((done, pending))
    }

    /// That of the region around `place`, which is asked for again if it lacks the `bytes` there: the
    /// heap may have grown.
    fn grant(&self, me: usize, place: RemoteAddr, bytes: usize) -> Result<RemoteKey> {
        let (mut grant, mut state) = (RemoteKey::default(), lock(&self.state));
        let known = state.port.peer(place.pe()).grants.get(&place.region());
        let is_final =
            |known: &&RemoteKey| known.bytes == 0 || known.address_of(place, bytes).is_some();
        if let Some(&known) = known.filter(is_final) {
            return Ok(known);
        }
        let ticket = state.port.ticket(place.pe(), &raw mut grant as usize, size_of::<RemoteKey>());
        state.port.append_words(Record::new(Op::Key, place), &[ticket], false);
        drop(state);
        self.complete(me, ticket)?;
        lock(&self.state).port.peer(place.pe()).grants.insert(place.region(), grant);
        Ok(grant)
    }

    /// Puts or gets, with host memory on the local side. It may be queued until the next wait.
    pub unsafe fn transfer(
        &self,
        me: usize,
        is_put: bool,
        place: RemoteAddr,
        local: usize,
        bytes: usize,
    ) -> Result<Pending> {
        // SAFETY: the caller's contract.
        let (direct, mut pending) =
            unsafe { self.transfer_directly(me, is_put, place, (local, bytes, None)) }?;
        for done in (direct..bytes).step_by(CHUNK) {
            let (there, data) = (place.plus(done), (local + done, CHUNK.min(bytes - done)));
            let mut state = lock(&self.state);
            let port = &mut state.port;
            let full = if is_put {
                self.job.pe_waits(self.pes.start).traffic.count_sent(false);
                // SAFETY: the caller's contract.
                unsafe { port.append(Record::new(Op::Put, there), &[], data, true) };
                self.overflow(port, place.pe())
            } else {
                pending = port.ticket(place.pe(), data.0, data.1);
                port.append_words(Record::new(Op::Get, there), &[pending, data.1 as u64], false);
                (port.tickets.len() >= (self.share() / data.1).min(TICKETS)).then_some(pending)
            };
            drop(state);
            full.map_or(Ok(()), |full| self.complete(me, full))?;
        }
        Ok(pending)
    }

    /// One peer's part of [`QUEUED`].
    fn share(&self) -> usize {
        (QUEUED / self.job.pes()).clamp(2 * CHUNK, 4 << 20)
    }

    /// What to wait for, if `pe` has too much to serve.
    fn overflow(&self, port: &mut Port, pe: usize) -> Option<Pending> {
        (port.peer(pe).unconfirmed > self.share()).then(|| port.flush(pe))
    }

    /// Queues an atomic. The old value goes to `old`, unless that is null.
    ///
    /// # Safety
    /// It stays until what this returns is complete.
    pub unsafe fn update(
        &self,
        me: usize,
        (kind, op): (DataType, AmoOp),
        place: RemoteAddr,
        [value, expected]: [u64; 2],
        old: *mut u64,
    ) -> Result<Pending> {
        let (mut record, mut state) = (Record::new(Op::Amo, place), lock(&self.state));
        let (port, writes) = (&mut state.port, op != AmoOp::Fetch);
        let ticket =
            if old.is_null() { 0 } else { port.ticket(place.pe(), old as usize, size_of::<u64>()) };
        record.codes = [kind as u8, op as u8];
        if writes {
            self.job.pe_waits(self.pes.start).traffic.count_sent(false);
        }
        port.append_words(record, &[ticket, value, expected], writes);
        let full = writes.then(|| self.overflow(port, place.pe())).flatten();
        drop(state);
        full.map_or(Ok(()), |full| self.complete(me, full)).map(|()| ticket)
    }
}
