//! The initiator's side of puts, gets and atomics on other nodes.
//!
//! A small transfer, an atomic and a signal each travel as a record, which the target process serves
//! in the order in which the initiator made them, or on a GPU [in batches](super::Handler::update). A large transfer uses RMA, and starts only when the
//! records before it have been served. In all these calls, `me` is the calling PE.

use symheap_device::abi::{AmoOp, DataType};

use super::interface::{Access, Buffer, Region};
use super::net::State;
use super::protocol::Protocol;
use super::wire::{MAX_DATA, Opcode, Record, RemoteKey};
use super::{Net, RemoteAddr};
use crate::Result;
use crate::job::{Needs, Wait};

/// Transfers of at least this many bytes use RMA.
pub(super) const RMA_THRESHOLD: usize = 16 << 10;
/// The most bytes that a process has queued for all its peers together, as puts or as responses.
const MAX_QUEUED: usize = 16 << 20;
/// The most requests that a process has outstanding.
const MAX_TICKETS: usize = 1024;

/// The ticket after which a call's local buffer is free again, or 0 if it is free already.
pub type Pending = u64;

/// The local side of a transfer.
#[derive(Clone, Copy)]
pub struct Local {
    pub at: usize,
    pub bytes: usize,
    /// The ordinal of the GPU that it is on, if any.
    pub gpu: Option<usize>,
    /// How peers would name it, if it is in one of the caller's heaps.
    pub in_heap: Option<RemoteAddr>,
}

impl Local {
    /// Host memory that is in no heap.
    pub fn plain(at: usize, bytes: usize) -> Self {
        Self { at, bytes, gpu: None, in_heap: None }
    }
}

impl State {
    /// Returns a registered buffer for up to `len` bytes from byte `done` of `local`, and the region if
    /// that is the buffer's own. A heap stays registered, since registering takes longer than most
    /// transfers do.
    ///
    /// # Safety
    /// `local` stays mapped until the region is dropped.
    unsafe fn buffer(
        &mut self,
        is_put: bool,
        Local { at, gpu, in_heap, .. }: Local,
        [done, len]: [usize; 2],
    ) -> Option<(Buffer, Option<Region>)> {
        let at = at + done;
        if gpu.is_none() && !self.protocol.properties.registers_local {
            return Some((Buffer::new(at, len, None), None));
        }
        if let Some(export) = in_heap.and_then(|own| self.target.export_around(own.plus(done))) {
            let len = len.min(export.at + export.bytes - at);
            // SAFETY: a handler's export stays mapped until its region is forgotten.
            return Some((
                Buffer::new(at, len, Some(unsafe { self.protocol.export(export) }?)),
                None,
            ));
        }
        let access = if is_put { Access::WriteSource } else { Access::ReadDestination };
        // SAFETY: the bytes outlive the region, as this function requires.
        let region = gpu
            .is_none()
            .then(|| unsafe { self.protocol.try_register(at..at + len, None, access) })??;
        Some((Buffer::new(at, len, Some(&region)), Some(region)))
    }
}

impl Net {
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

    /// Orders our earlier operations on each peer before our later ones. The next record to each peer
    /// tells it so, and this waits only for operations that have a ticket.
    pub(crate) fn fence(&self, me: usize) -> Result<()> {
        let mut state = self.lock_state();
        state.protocol.fences += 1;
        let pending = state.protocol.tickets.keys().next_back().copied();
        drop(state);
        self.await_tickets(me, pending.unwrap_or(0))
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
        local @ Local { bytes, gpu, .. }: Local,
    ) -> Result<(usize, Pending)> {
        let (pe, mut done, mut pending) = (remote.pe(), 0, 0);
        let involves_gpu = gpu.is_some() || remote.on_device();
        if bytes < RMA_THRESHOLD || involves_gpu && !self.reaches_gpus {
            return Ok((0, 0));
        }
        let mut state = self.lock_state();
        let flush = state.protocol.peer(pe).has_pending_writes().then(|| state.protocol.flush(pe));
        drop(state);
        flush.map_or(Ok(()), |flush| self.complete(me, flush))?;
        while done < bytes {
            let (next, left) = (remote.plus(done), bytes - done);
            let key = self.remote_key(me, next)?;
            let Some((address, room)) = key.rma_address(next) else { break };
            let len = left.min(room).min(self.max_bytes);
            // SAFETY: the local range outlives the returned ticket, and the region is dropped with that.
            let found = unsafe { self.lock_state().buffer(is_put, local, [done, len]) };
            let Some((buffer, mut region)) = found else { break };
            let started = self.wait(me, |protocol| {
                protocol.unflushed.extend((is_put && remote.on_device()).then_some(pe));
                Ok(match protocol.tickets.len() {
                    MAX_TICKETS.. => None,
                    // SAFETY: the piece is registered and part of the local range, which outlives the ticket.
                    _ => unsafe {
                        protocol.start_rma(is_put, (buffer, &mut region), (pe, address, key.key))
                    },
                })
            });
            // After an error the region is still ours, and only one thread may use the transport.
            if let Some(region) = region {
                let _state = self.lock_state();
                drop(region);
            }
            pending = started?;
            done += buffer.bytes;
        }
        Ok((done, pending))
    }

    /// Returns the key of the region around `remote`. If no cached key covers that address, it is
    /// requested, since the heap may have grown.
    fn remote_key(&self, me: usize, remote: RemoteAddr) -> Result<RemoteKey> {
        let (mut key, mut state, pe) = (RemoteKey::default(), self.lock_state(), remote.pe());
        let is_final = |key: &&RemoteKey| key.bytes == 0 || key.rma_address(remote).is_some();
        let known = state.protocol.peer(pe).keys.get(&remote.region());
        if let Some(&cached) = known.and_then(|keys| keys.iter().rfind(is_final)) {
            return Ok(cached);
        }
        let ticket = state.protocol.ticket(pe, &raw mut key as usize, size_of::<RemoteKey>());
        state.protocol.append_words(Record::new(Opcode::Key, remote), &[ticket], false);
        drop(state);
        self.complete(me, ticket)?;
        self.lock_state().protocol.peer(pe).keys.entry(remote.region()).or_default().push(key);
        Ok(key)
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
                self.throttle(protocol, remote.pe())
            } else {
                pending = protocol.ticket(remote.pe(), at, len);
                let record = Record::new(Opcode::Get, next);
                protocol.append_words(record, &[pending, len as u64], false);
                (protocol.tickets.len() >= (self.quota() / len).min(MAX_TICKETS)).then_some(pending)
            };
            drop(state);
            wait_for.map_or(Ok(()), |ticket| self.complete(me, ticket))?;
        }
        Ok(pending)
    }

    /// Returns one peer's part of [`MAX_QUEUED`].
    fn quota(&self) -> usize {
        (MAX_QUEUED / self.job.pes()).clamp(2 * MAX_DATA, 4 << 20)
    }

    /// If our unserved writes to `pe` exceed the quota, returns a flush that the caller must wait for.
    fn throttle(&self, protocol: &mut Protocol, pe: usize) -> Option<Pending> {
        (protocol.peer(pe).unacknowledged_bytes > self.quota()).then(|| protocol.flush(pe))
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
        let flush = writes.then(|| self.throttle(protocol, pe)).flatten();
        drop(state);
        flush.map_or(Ok(()), |flush| self.complete(me, flush)).map(|()| ticket)
    }
}
