//! The target's side: decoding the records that arrive, and passing requests to a [`Handler`].
//!
//! Whichever thread polls serves host memory at once. Access to GPU memory blocks, so messages that
//! need it go to a staging thread. While that has work, all later messages follow them, to stay in order.
//! It takes all that have arrived as one batch, which the GPU gets with few copies and one wait.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};

use super::net::State;
use super::protocol::Protocol;
use super::two_sided::Inbox;
use super::wire::{self, Action, Opcode, Record, RemoteKey};
use super::{Export, Net, RemoteAddr};
use crate::base::host_copy;
use crate::hang::{Role, spawn};
use crate::{Error, Result, error, lock};

/// The staging thread takes no further message into a batch of this size.
pub const MAX_BATCH: usize = 1 << 20;

/// The number of its buffers that are kept for reuse.
const SPARE_BUFFERS: usize = 8;

/// Executes the requests of other nodes on the memory of this process's PEs.
///
/// # Safety
/// The memory that a [`Response`] names is valid as its variant says.
pub unsafe trait Handler: Send + Sync {
    /// Checks and executes `request`, and calls `respond` once unless it is a put. An error ends the job.
    ///
    /// `cache` starts empty with each message. The handler may keep addresses there that it has
    /// found to be accessible, to skip the look-up for the message's later records.
    fn serve(&self, request: &Request, cache: &mut Range<usize>, respond: Respond) -> Result<()>;

    /// Checks and executes puts, and atomics that have no response. They have at most [`MAX_BATCH`] bytes
    /// and one more message. Between two fences, it may do the puts before earlier atomics.
    fn update(&self, requests: &[Request]) -> Result<()> {
        requests.iter().try_for_each(|request| self.serve(request, &mut (0..0), &mut |_| {}))
    }

    /// Makes the RMA writes that have arrived visible to running kernels.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// Sends the response to a request.
pub type Respond<'a> = &'a mut dyn FnMut(Response);

/// An access to memory that another node asks for.
pub struct Request<'a> {
    /// The first PE of the initiating process.
    pub from: usize,
    pub address: RemoteAddr,
    pub action: Action<'a>,
    /// Whether a fence separates it from the initiator's earlier writes.
    pub is_fenced: bool,
}

impl Request<'_> {
    /// The error for a request that no correct initiator sends.
    pub fn damaged() -> Error {
        error!(System, "a message from another node is damaged")
    }

    /// The error for a request to a PE that has not opened a GPU.
    pub fn no_device_heap(&self) -> Error {
        let (from, pe) = (self.from, self.address.pe());
        error!(Invalid, "PE {from} reaches for the device heap of PE {pe}, which has none")
    }
}

/// The result of a [`Request`].
pub enum Response {
    /// The address and length of a get's data, in host memory that is valid during `respond`.
    Data(usize, usize),
    /// The previous value of an atomic's word.
    Old(u64),
    /// The memory to register for a key request.
    Export(Export),
}

/// What a process needs to serve incoming messages.
#[derive(Default)]
pub(super) struct Target {
    host: Option<Box<dyn Handler>>,
    pub inbox: Inbox,
    /// The staging thread's queue of senders and their records, once that thread has started.
    staging: Option<mpsc::Sender<(usize, Vec<u8>)>>,
    /// The messages that the staging thread has not finished.
    staged: usize,
    /// Buffers of finished ones. A new buffer would take a page fault for each page.
    spare: Vec<Vec<u8>>,
}

impl Target {
    /// Returns the part of a host heap around `own`, an address of this process, that is registered as one.
    pub fn export_around(&self, own: RemoteAddr) -> Option<Export> {
        let mut found = None;
        let mut keep = |response| {
            if let Response::Export(export) = response {
                found = Some(export);
            }
        };
        let request =
            Request { from: own.pe(), address: own, action: Action::Key, is_fenced: false };
        self.host.as_ref()?.serve(&request, &mut (0..0), &mut keep).ok().and(found)
    }
}

impl Protocol {
    /// Queues the response to the request of process `to` that has `ticket`, unless that is 0.
    ///
    /// # Safety
    /// The memory that `response` names is valid as its variant says.
    unsafe fn respond(&mut self, to: usize, ticket: u64, response: Response) {
        let key;
        let data = match response {
            Response::Data(at, bytes) => (at, bytes),
            Response::Old(ref old) => (&raw const *old as usize, size_of::<u64>()),
            Response::Export(export) => {
                // SAFETY: exported memory stays mapped until its region is forgotten.
                key = unsafe { self.regions.export(&mut *self.transport, export) };
                (&raw const key as usize, size_of::<RemoteKey>())
            }
        };
        if ticket != 0 {
            // SAFETY: `data` is a live local or a get's data, whose length `Action::decode` has limited.
            unsafe { self.append(Record::for_pe(Opcode::Response, to), &[ticket], data, false) }
        }
    }

    /// Counts a message from process `from` as served, and responds to the flushes among its records.
    fn finish_message(&mut self, from: usize, body: &[u8]) {
        self.mark_served(from);
        let flushes =
            wire::records(body).filter(|(record, _)| record.opcode() == Some(Opcode::Flush));
        for ticket in flushes.filter_map(|(_, mut payload)| wire::take(&mut payload)) {
            self.append_words(Record::for_pe(Opcode::Response, from), &[ticket], false);
        }
    }

    /// Closes the ticket that a response's `payload` begins with, and delivers the data after it.
    fn accept_response(&mut self, mut payload: &[u8]) -> Option<()> {
        let ticket = self.tickets.remove(&wire::take(&mut payload)?);
        // Once the transport is closed, the ticket's owner may have returned and freed its buffer.
        let Some(ticket) = ticket.filter(|_| !self.transport.is_closed()) else { return Some(()) };
        // SAFETY: a ticket's buffer is valid until the ticket is removed, and has the payload's length.
        let deliver = || unsafe { host_copy(ticket.at, payload.as_ptr() as usize, ticket.bytes) };
        (ticket.bytes == payload.len()).then(deliver)
    }
}

impl Net {
    /// Replaces the handler of the host heaps. No peer may still be using the earlier heaps.
    pub(crate) fn set_host_handler(&self, handler: Box<dyn Handler>) {
        let mut state = self.lock_state();
        state.protocol.regions.forget(RemoteAddr::ALL);
        state.target.host = Some(handler);
    }

    /// Sets the handler of the device heap of PE `pe`. It is called on the staging thread, and may block.
    pub(crate) fn set_device_handler(&self, pe: usize, handler: Weak<dyn Handler>) {
        lock(&self.devices).insert(pe, handler);
    }

    /// Serves the records in `body`, which are from process `from`, or hands them to the staging thread.
    pub(super) fn dispatch(
        self: &Arc<Self>,
        protocol: &mut Protocol,
        target: &mut Target,
        from: usize,
        body: &[u8],
    ) -> Result<()> {
        if protocol.regions.has_gpu_memory {
            // The message may be a signal, or a quiet's flush, that follows an RMA write.
            lock(&self.devices)
                .values()
                .filter_map(Weak::upgrade)
                .try_for_each(|device| device.flush())?;
        }
        if target.staged == 0 && wire::records(body).all(|(record, _)| !record.address.on_device())
        {
            let mut cache = 0..0;
            for record in wire::records(body) {
                self.serve_on_host(protocol, target, from, record, &mut cache)?;
            }
            // This comes last, so that no acknowledgement can leave before the records have taken effect.
            protocol.finish_message(from, body);
            return Ok(());
        }
        if target.staging.is_none() {
            let ((sender, messages), net) = (mpsc::channel::<(_, Vec<_>)>(), Arc::downgrade(self));
            let job = Arc::clone(&self.job);
            let main = move || {
                while let Some(first) = job.receive_promptly(&messages) {
                    let (mut bytes, mut batch) = (first.1.len(), vec![first]);
                    while bytes < MAX_BATCH
                        && let Ok(next) = messages.try_recv()
                    {
                        bytes += next.1.len();
                        batch.push(next);
                    }
                    let Some(net) = net.upgrade() else { return };
                    if let Err(error) = net.serve_staged(batch) {
                        net.job.abort_for(&error.on(net.pes.start));
                    }
                }
            };
            spawn("symheap staging", Role::Helper, main)?;
            target.staging = Some(sender);
        }
        target.staged += 1;
        let mut copy = target.spare.pop().unwrap_or_default();
        body.clone_into(&mut copy);
        let _ = target.staging.as_ref().expect("it has been started").send((from, copy));
        Ok(())
    }

    /// Serves messages, each with its sender, on the staging thread. That holds no lock while it waits
    /// for the GPU.
    fn serve_staged(&self, batch: Vec<(usize, Vec<u8>)>) -> Result<()> {
        let mut updates = BTreeMap::<_, Vec<_>>::new();
        for &(from, ref body) in &batch {
            for (record, payload) in wire::records(body) {
                let (address, is_fenced) = (record.address, record.is_fenced != 0);
                if !address.on_device() {
                    if record.opcode() != Some(Opcode::Flush) {
                        self.update_devices(&mut updates)?;
                    }
                    let State { protocol, target, .. } = &mut *self.lock_state();
                    self.serve_on_host(protocol, target, from, (record, payload), &mut (0..0))?;
                    continue;
                }
                let (ticket, action) =
                    Action::decode(&record, payload).ok_or_else(Request::damaged)?;
                let request = Request { from, address, action, is_fenced };
                if ticket == 0 && action.writes() {
                    updates.entry(address.pe()).or_default().push(request);
                } else {
                    self.update_devices(&mut updates)?;
                    self.serve_on_device(&request, ticket)?;
                }
            }
        }
        self.update_devices(&mut updates)?;
        let mut state = self.lock_state();
        batch.iter().for_each(|(from, body)| state.protocol.finish_message(*from, body));
        state.target.staged -= batch.len();
        state.target.spare.extend(batch.into_iter().map(|(_, body)| body));
        state.target.spare.truncate(SPARE_BUFFERS);
        self.push(state);
        Ok(())
    }

    fn device_handler(&self, request: &Request) -> Result<Arc<dyn Handler>> {
        let handler = lock(&self.devices).get(&request.address.pe()).and_then(Weak::upgrade);
        handler.ok_or_else(|| request.no_device_heap())
    }

    /// Executes the `updates` that have been held back for each PE.
    fn update_devices(&self, updates: &mut BTreeMap<usize, Vec<Request>>) -> Result<()> {
        for requests in std::mem::take(updates).into_values() {
            self.device_handler(&requests[0])?.update(&requests)?;
            let traffic = &self.job.pe_waits(self.pes.start).traffic;
            requests.iter().for_each(|_| traffic.count_served(false));
        }
        Ok(())
    }

    fn serve_on_host(
        &self,
        protocol: &mut Protocol,
        target: &mut Target,
        from: usize,
        (record, mut payload): (Record, &[u8]),
        cache: &mut Range<usize>,
    ) -> Result<()> {
        let (address, traffic) = (record.address, &self.job.pe_waits(self.pes.start).traffic);
        let opcode = record.opcode().filter(|_| self.pes.contains(&address.pe()));
        match opcode.ok_or_else(Request::damaged)? {
            Opcode::Flush => {}
            Opcode::Response => protocol.accept_response(payload).ok_or_else(Request::damaged)?,
            Opcode::Send => {
                let [tag, sender]: [u64; 2] =
                    wire::take(&mut payload).ok_or_else(Request::damaged)?;
                let envelope = (address.pe(), tag, sender as usize);
                target.inbox.deliver(envelope, payload, record.codes[0] != 0);
                traffic.count_served(true);
            }
            _ => {
                let decoded = Action::decode(&record, payload).zip(target.host.as_ref());
                let ((ticket, action), handler) = decoded.ok_or_else(Request::damaged)?;
                // SAFETY: the response is a `Handler`'s, which vouches for its memory.
                let mut respond = |response| unsafe { protocol.respond(from, ticket, response) };
                handler.serve(
                    &Request { from, address, action, is_fenced: true },
                    cache,
                    &mut respond,
                )?;
                if action.writes() {
                    traffic.count_served(false);
                }
            }
        }
        Ok(())
    }

    fn serve_on_device(&self, request: &Request, ticket: u64) -> Result<()> {
        let mut respond = |response| {
            // SAFETY: the response is a `Handler`'s, which vouches for its memory.
            unsafe { self.lock_state().protocol.respond(request.from, ticket, response) }
        };
        self.device_handler(request)?.serve(request, &mut (0..0), &mut respond)?;
        if request.action.writes() {
            self.job.pe_waits(self.pes.start).traffic.count_served(false);
        }
        Ok(())
    }
}
