//! The initiator's side of puts, gets and atomics on other nodes.
//!
//! A small transfer, an atomic and a signal each travel as a record, which the target process serves
//! in the order in which the initiator made them, or on a GPU [in batches](super::Handler::update). A
//! large transfer uses RMA. That waits for earlier records only if a fence lies between, or if they may
//! write the same bytes. In all these calls, `me` is the calling PE.

use bytemuck::Zeroable;
use symheap_device::abi::{AmoOp, DataType};

use super::interface::Buffer;
use super::net::State;
use super::protocol::Protocol;
use super::wire::{Opcode, Record, RemoteKey};
use super::{Net, RemoteAddr};
use crate::Result;
use crate::job::{Needs, Wait};

/// Transfers of at least this many bytes use RMA.
const RMA_THRESHOLD: usize = 16 << 10;
/// The most requests that a process has outstanding.
const MAX_TICKETS: usize = 1024;

/// The ticket after which a call's local buffer is free again, or 0 if it is free already.
pub type Pending = u64;

/// The local side of a transfer.
#[derive(Clone, Copy)]
pub struct Local {
    pub at: usize,
    pub bytes: usize,
    /// How peers would name it, if it is in one of the caller's segments. GPU memory must be.
    pub in_heap: Option<RemoteAddr>,
}

impl State {
    /// Returns a buffer for RMA on up to `len` bytes from byte `done` of `local`, or `None` if those would
    /// have to be registered and are not.
    fn buffer(&mut self, local: Local, [done, len]: [usize; 2]) -> Option<Buffer> {
        let (at, own) = (local.at + done, local.in_heap.map(|own| own.plus(done)));
        let Protocol { regions, transport, properties, .. } = &mut self.protocol;
        if !own.is_some_and(RemoteAddr::on_device) && !properties.registers_local {
            return Some(Buffer::new(at, len, None));
        }
        let own = own?;
        if !own.on_device() && regions.own(own).is_none() {
            // SAFETY: a handler's export stays mapped until its region is forgotten.
            unsafe { regions.export(&mut **transport, self.target.export_around(own)?) };
        }
        let (region, room) = regions.own(own)?;
        Some(Buffer::new(at, len.min(room), Some(region?)))
    }
}

impl Net {
    /// Whether a transfer of this size from or to a GPU's heap goes by RMA.
    pub(crate) fn uses_gpudirect(&self, bytes: usize) -> bool {
        self.reaches_gpus && bytes >= RMA_THRESHOLD
    }

    /// Whether a transfer of this size with `remote` goes by RMA only if its local side is in a segment.
    pub(crate) fn needs_registration(&self, remote: RemoteAddr, bytes: usize) -> bool {
        self.registers_local && bytes >= RMA_THRESHOLD && (self.reaches_gpus || !remote.on_device())
    }

    /// Makes progress until `ready` returns a value. An error ends the job and cancels all operations,
    /// since the caller may be about to free their memory.
    fn wait<T>(
        &self,
        me: usize,
        mut ready: impl FnMut(&mut Protocol) -> Result<Option<T>>,
    ) -> Result<T> {
        let describe = || {
            let pe = self.lock_state().protocol.tickets.values().next().map(|ticket| ticket.pe);
            let whom = pe.map(|pe| format!(" to reach PE {pe}")).unwrap_or_default();
            Ok(Wait::new(Needs::Outside, format!("waits for the network{whom}")))
        };
        self.job.wait(me, || ready(&mut self.lock_state().protocol), describe).map_err(|error| {
            self.lock_state().protocol.transport.close();
            self.job.abort_for(&error.on(me))
        })
    }

    /// Sends the queued records, and waits for all tickets up to `pending`.
    pub(crate) fn complete(&self, me: usize, pending: Pending) -> Result<()> {
        self.push(self.lock_state());
        self.await_tickets(me, pending)
    }

    /// Waits for all tickets up to `pending`. If there is none, queued records stay queued.
    pub(crate) fn await_tickets(&self, me: usize, pending: Pending) -> Result<()> {
        if pending == 0 {
            return Ok(());
        }
        self.wait(me, |protocol| {
            Ok(protocol.tickets.keys().next().is_none_or(|&first| first > pending).then_some(()))
        })
    }

    /// Waits until a record would be served after the RMA writes up to `pending`.
    pub(crate) fn order_after(&self, me: usize, pending: Pending) -> Result<()> {
        if self.orders_writes { Ok(()) } else { self.await_tickets(me, pending) }
    }

    /// Orders our earlier operations on each peer before our later ones. The next record to each peer
    /// tells it so, and this waits only for operations that such a record could overtake.
    pub(crate) fn fence(&self, me: usize) -> Result<()> {
        let mut state = self.lock_state();
        let Protocol { fences, fenced_ticket, tickets, .. } = &mut state.protocol;
        (*fences, *fenced_ticket) = (*fences + 1, tickets.keys().next_back().copied().unwrap_or(0));
        let pending = tickets.iter().rfind(|(_, ticket)| !ticket.is_ordered).map_or(0, |it| *it.0);
        drop(state);
        self.await_tickets(me, pending)
    }

    /// Completes all operations of this process at their targets.
    pub(crate) fn quiet(&self, me: usize) -> Result<()> {
        let mut state = self.lock_state();
        state.protocol.flush_all();
        let (pending, unflushed) =
            (state.protocol.tickets.keys().next_back().copied(), state.protocol.unflushed.clone());
        self.push(state);
        self.await_tickets(me, pending.unwrap_or(0))?;
        if unflushed.is_empty() {
            return Ok(());
        }
        // A GPU's kernels may not see an RMA write until its host has served a later message.
        let mut state = self.lock_state();
        if state.protocol.tickets.is_empty() {
            state.protocol.unflushed.retain(|pe| !unflushed.contains(pe));
        }
        let last = unflushed.into_iter().map(|pe| state.protocol.flush(pe)).max();
        drop(state);
        self.complete(me, last.unwrap_or(0))
    }

    /// Starts a put or a get by RMA, if it is large enough and both sides can register their memory.
    /// Returns how many leading bytes it has started on. The caller transfers the rest.
    ///
    /// # Safety
    /// `local` is valid until the returned ticket is [complete](Self::complete).
    pub(crate) unsafe fn transfer_directly(
        &self,
        me: usize,
        is_put: bool,
        remote: RemoteAddr,
        local @ Local { bytes, in_heap, .. }: Local,
    ) -> Result<(usize, Pending)> {
        let (pe, mut done, mut pending) = (remote.pe(), 0, 0);
        let involves_gpu = in_heap.is_some_and(RemoteAddr::on_device) || remote.on_device();
        if bytes < RMA_THRESHOLD || involves_gpu && !self.reaches_gpus {
            return Ok((0, 0));
        }
        let mut state = self.lock_state();
        let Protocol { fences, fenced_ticket, .. } = state.protocol;
        let must_flush = state.protocol.peer(pe).must_precede(remote.0..remote.0 + bytes, fences);
        let flush = must_flush.then(|| state.protocol.flush(pe));
        drop(state);
        flush.map_or_else(|| self.await_tickets(me, fenced_ticket), |it| self.complete(me, it))?;
        while done < bytes {
            let (next, left) = (remote.plus(done), bytes - done);
            let Some(key) = self.remote_key(me, next)? else { break };
            let Some((address, room)) = key.rma_address(next) else { break };
            let len = left.min(room).min(self.max_bytes);
            let Some(buffer) = self.lock_state().buffer(local, [done, len]) else { break };
            pending = self.wait(me, |protocol| {
                protocol.unflushed.extend((is_put && remote.on_device()).then_some(pe));
                Ok(match protocol.tickets.len() {
                    MAX_TICKETS.. => None,
                    // SAFETY: the piece is registered and part of the local range, which outlives the ticket.
                    _ => unsafe { protocol.start_rma(is_put, buffer, (pe, address, key.key)) },
                })
            })?;
            done += buffer.bytes;
        }
        Ok((done, pending))
    }

    /// Returns the key of the region around `remote`. That of a host heap is requested when it is first
    /// needed, and those of a device heap have come with its allocations.
    fn remote_key(&self, me: usize, remote: RemoteAddr) -> Result<Option<RemoteKey>> {
        let (mut key, mut state, pe) = (RemoteKey::zeroed(), self.lock_state(), remote.pe());
        let known = state.protocol.regions.key(remote);
        if known.is_some() || remote.on_device() {
            return Ok(known);
        }
        let ticket = state.protocol.ticket(pe, &raw mut key as usize, size_of::<RemoteKey>());
        state.protocol.append_words(Record::new(Opcode::Key, remote), &[ticket], false);
        drop(state);
        self.complete(me, ticket)?;
        self.lock_state().protocol.regions.learn(key);
        Ok(Some(key))
    }

    /// Starts a put or a get whose local side is host memory. It may stay queued until the next wait.
    ///
    /// # Safety
    /// `local` is valid until the returned ticket is [complete](Self::complete).
    pub(crate) unsafe fn transfer(
        &self,
        me: usize,
        is_put: bool,
        remote: RemoteAddr,
        local @ Local { bytes, .. }: Local,
    ) -> Result<Pending> {
        // SAFETY: `local` outlives the ticket that this returns, which is no earlier than the RMA's.
        let (direct, mut pending) = unsafe { self.transfer_directly(me, is_put, remote, local) }?;
        for done in (direct..bytes).step_by(self.max_data) {
            let (next, at, len) =
                (remote.plus(done), local.at + done, self.max_data.min(bytes - done));
            let mut state = self.lock_state();
            let protocol = &mut state.protocol;
            let wait_for = if is_put {
                self.job.pe_waits(self.pes.start).traffic.count_sent(false);
                // SAFETY: the piece is part of the local range, and at most `max_data` long.
                unsafe { protocol.append(Record::new(Opcode::Put, next), &[], (at, len), true) };
                protocol.throttle(remote.pe())
            } else {
                pending = protocol.ticket(remote.pe(), at, len);
                let record = Record::new(Opcode::Get, next);
                protocol.append_words(record, &[pending, len as u64], false);
                (protocol.tickets.len() >= (protocol.quota / len).min(MAX_TICKETS))
                    .then_some(pending)
            };
            drop(state);
            wait_for.map_or(Ok(()), |ticket| self.complete(me, ticket))?;
        }
        Ok(pending)
    }

    /// Queues an atomic operation. The word's previous value goes to `old`, unless that is null.
    ///
    /// # Safety
    /// `old` is null, or valid for writes until the returned ticket is [complete](Self::complete).
    pub(crate) unsafe fn update(
        &self,
        me: usize,
        (kind, op): (DataType, AmoOp),
        remote: RemoteAddr,
        [value, expected]: [u64; 2],
        old: *mut u64,
    ) -> Result<Pending> {
        let (mut record, mut state) = (Record::new(Opcode::Amo, remote), self.lock_state());
        let (protocol, pe, writes) = (&mut state.protocol, remote.pe(), op != AmoOp::Fetch);
        let ticket =
            if old.is_null() { 0 } else { protocol.ticket(pe, old as usize, size_of::<u64>()) };
        record.codes = [kind as u8, op as u8];
        if writes {
            self.job.pe_waits(self.pes.start).traffic.count_sent(false);
        }
        protocol.append_words(record, &[ticket, value, expected], writes);
        let flush = writes.then(|| protocol.throttle(pe)).flatten();
        drop(state);
        flush.map_or(Ok(()), |flush| self.complete(me, flush)).map(|()| ticket)
    }
}
