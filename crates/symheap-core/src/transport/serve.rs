//! Doing what the other processes ask. An atomic is done by its word's owner, with the instructions
//! that its own atomics use, so a word has one atomicity domain.
//!
//! Whichever thread polls serves host memory. GPU memory takes waiting, so it has a thread of its own.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak, mpsc};

use symheap_device::abi::{AmoOp, DataType, perform};
use symheap_device::for_dtype;

use super::ofi::Access;
use super::port::Port;
use super::wire::{CHUNK, Op, Record, RemoteAddr, RemoteKey};
use super::{Net, REGION, State, Station, wire};
use crate::base::host_copy;
use crate::hang::{Role, spawn};
use crate::job::segment;
use crate::ops::{CopyPath, Word};
use crate::pe::Pe;
use crate::{Error, ErrorKind, Result, bail, ensure, lock};

/// The first PE of the sender, and its records.
pub type Deferred = (usize, Vec<u8>);

fn damaged() -> Error {
    Error::new(ErrorKind::System, "a message from another machine is damaged")
}

/// What a record asks of a PE's memory.
enum Task<'a> {
    Put(&'a [u8]),
    Get { ticket: u64, bytes: usize },
    AmoOp { ticket: u64, kind: DataType, op: AmoOp, operands: [u64; 2] },
    Key { ticket: u64 },
}

impl<'a> Task<'a> {
    fn parse(record: &Record, mut payload: &'a [u8]) -> Option<Self> {
        let mut word = || wire::take::<u64>(&mut payload);
        Some(match record.op()? {
            Op::Get => Self::Get {
                ticket: word()?,
                bytes: word().filter(|&bytes| bytes <= CHUNK as u64)? as usize,
            },
            Op::Amo => Self::AmoOp {
                ticket: word()?,
                kind: DataType::from_code(record.codes[0].into())?,
                op: AmoOp::from_code(record.codes[1].into())?,
                operands: [word()?, word()?],
            },
            Op::Key => Self::Key { ticket: word()? },
            _ => Self::Put(payload),
        })
    }

    /// The bytes that it reaches, and what their offset is a multiple of.
    fn extent(&self) -> [usize; 2] {
        match *self {
            Self::Put(data) => [data.len(), 1],
            Self::Get { bytes, .. } => [bytes, 1],
            Self::AmoOp { kind, .. } => [kind.size(); 2],
            Self::Key { .. } => [1, 1],
        }
    }

    fn writes(&self) -> bool {
        matches!(self, Self::Put(_))
            || matches!(self, Self::AmoOp { op, .. } if *op != AmoOp::Fetch)
    }
}

impl Port {
    /// # Safety
    /// As for [`append`](Self::append).
    unsafe fn answer(&mut self, to: usize, ticket: u64, data: (usize, usize)) {
        if ticket != 0 {
            // SAFETY: the caller's contract.
            unsafe {
                self.append(
                    Record::new(Op::Answer, RemoteAddr::new(to, false, 0)),
                    &[ticket],
                    data,
                    false,
                )
            }
        }
    }

    fn answer_with<T: bytemuck::Pod>(&mut self, to: usize, ticket: u64, value: T) {
        // SAFETY: a small value of ours.
        unsafe { self.answer(to, ticket, (&raw const value as usize, size_of::<T>())) }
    }

    /// Lets peers reach the `bytes` at `at`, which is `place`. If that fails they use messages.
    ///
    /// # Safety
    /// They stay mapped until the regions are forgotten.
    unsafe fn grant(
        &mut self,
        place: RemoteAddr,
        at: usize,
        bytes: usize,
        gpu: Option<usize>,
    ) -> RemoteKey {
        let is_it = |(start, len, _): &&(RemoteAddr, usize, _)| (*start, *len) == (place, bytes);
        if !self.regions.iter().any(|region| is_it(&region)) {
            // SAFETY: the caller's contract.
            let region = unsafe { self.endpoint.register(at..at + bytes, gpu, Access::Peers) };
            self.regions.extend(region.map(|region| (place, bytes, region)));
        }
        let found = self.regions.iter().find(is_it);
        found.map_or_else(RemoteKey::default, |(_, _, region)| RemoteKey {
            key: region.key,
            base: region.base,
            start: place.offset(),
            bytes,
        })
    }
}

impl Net {
    /// Serves a message, or leaves it to the thread for GPU memory. Those behind it must then follow it.
    pub(super) fn serve(
        self: &Arc<Self>,
        port: &mut Port,
        station: &mut Station,
        from: usize,
        body: &[u8],
    ) -> Result<()> {
        station.open = 0..0;
        if station.deferred == 0 && wire::records(body).all(|(record, _)| !record.place.on_device())
        {
            // It is all done before anything can be sent that says so.
            for (record, payload) in wire::records(body) {
                self.serve_on_host(port, station, from, &record, payload)?;
            }
            self.confirm(port, from, body);
            return Ok(());
        }
        if station.for_gpus.is_none() {
            let ((sender, messages), net) = (mpsc::channel::<Deferred>(), Arc::downgrade(self));
            let main = move || {
                for ((from, body), net) in
                    messages.iter().map_while(|message| Some((message, net.upgrade()?)))
                {
                    if let Err(error) = net.serve_deferred(from, &body) {
                        net.job.abort_for(&error.on(net.pes.start));
                    }
                }
            };
            spawn("symheap staging", Role::Helper, main)?;
            station.for_gpus = Some(sender);
        }
        station.deferred += 1;
        station.for_gpus.iter().for_each(|sender| _ = sender.send((from, body.into())));
        Ok(())
    }

    /// Notes that a message has been served, and answers its flushes.
    fn confirm(&self, port: &mut Port, from: usize, body: &[u8]) {
        port.note_served(from);
        for (_, mut payload) in
            wire::records(body).filter(|(record, _)| record.op() == Some(Op::Flush))
        {
            port.answer_with(from, wire::take(&mut payload).unwrap_or(0), ());
        }
    }

    fn serve_deferred(&self, from: usize, body: &[u8]) -> Result<()> {
        for (record, payload) in wire::records(body) {
            if record.place.on_device() {
                self.serve_on_gpu(from, &record, payload)?;
            } else {
                let State { port, station } = &mut *lock(&self.state);
                station.open = 0..0;
                self.serve_on_host(port, station, from, &record, payload)?;
            }
        }
        let State { port, station } = &mut *lock(&self.state);
        self.confirm(port, from, body);
        station.deferred -= 1;
        if !port.push() {
            self.ring();
        }
        Ok(())
    }

    fn serve_on_host(
        &self,
        port: &mut Port,
        station: &mut Station,
        from: usize,
        record: &Record,
        mut payload: &[u8],
    ) -> Result<()> {
        let (place, traffic) = (record.place, &self.job.pe_waits(self.pes.start).traffic);
        match record.op().filter(|_| self.pes.contains(&place.pe())).ok_or_else(damaged)? {
            Op::Flush => return Ok(()),
            Op::Answer => {
                let number = wire::take(&mut payload).ok_or_else(damaged)?;
                // Once the endpoint is shut, whoever had the ticket may have gone.
                if let Some(ticket) =
                    port.tickets.remove(&number).filter(|_| !port.endpoint.is_shut())
                {
                    ensure!(ticket.bytes == payload.len(), System, "{}", damaged());
                    // SAFETY: a ticket's memory stays until it has gone.
                    unsafe { host_copy(ticket.at, payload.as_ptr() as usize, ticket.bytes) };
                }
                return Ok(());
            }
            Op::Mail => {
                let [channel, sender]: [u64; 2] = wire::take(&mut payload).ok_or_else(damaged)?;
                station.mail.deliver(
                    (place.pe(), channel, sender as usize),
                    payload,
                    record.codes[0] != 0,
                );
                traffic.count_served(true);
                return Ok(());
            }
            _ => {}
        }
        let task = Task::parse(record, payload).ok_or_else(damaged)?;
        let (offset, shift, [bytes, align]) =
            (place.offset(), self.job.segment_shift(), task.extent());
        let is_within =
            offset >= segment::GLOBALS && offset + bytes <= 1 << shift && offset % align == 0;
        let window = station.window.as_ref().filter(|_| is_within).ok_or_else(damaged)?;
        let at = self.job.segment_in(window, place.pe()) + offset;
        if !station.open.contains(&at) || station.open.end < at + bytes {
            station.open = window.open_around(at).unwrap_or_default();
        }
        ensure!(
            at + bytes <= station.open.end,
            Invalid,
            "PE {from} reaches for {bytes} bytes at {at:#x} of PE {}, which are in no block of its host heap",
            place.pe()
        );
        // Whoever sees what this record does sees what those before it did.
        fence(Ordering::Release);
        // SAFETY: the range is in a heap of the window, which we keep until the regions are forgotten.
        unsafe {
            match task {
                Task::Put(data) => host_copy(at, data.as_ptr() as usize, bytes),
                Task::Get { ticket, .. } => port.answer(from, ticket, (at, bytes)),
                Task::AmoOp { ticket, kind, op, operands: [value, expected] } => {
                    let old = for_dtype!(kind, |T| perform::<T>(op, true, at, value, expected));
                    port.answer_with(from, ticket, old);
                }
                Task::Key { ticket } => {
                    let region = at - offset % REGION;
                    let [start, end] =
                        [station.open.start.max(region), station.open.end.min(region + REGION)];
                    let grant =
                        port.grant(place.region().plus(start - region), start, end - start, None);
                    port.answer_with(from, ticket, grant);
                }
            }
        }
        if task.writes() {
            traffic.count_served(false);
        }
        Ok(())
    }

    fn serve_on_gpu(&self, from: usize, record: &Record, payload: &[u8]) -> Result<()> {
        let (place, task) = (record.place, Task::parse(record, payload).ok_or_else(damaged)?);
        let owner = lock(&self.state).station.owners.get(&place.pe()).and_then(Weak::upgrade);
        let Some((pe, gpu)) = owner.as_deref().and_then(|pe: &Pe| Some((pe, pe.gpu_if_open()?)))
        else {
            bail!(
                Invalid,
                "PE {from} reaches for the device heap of PE {}, which has none",
                place.pe()
            );
        };
        let (at, [bytes, align]) = (gpu.heap.segment + place.offset(), task.extent());
        let is_allocated =
            gpu.heap.block_at(at).is_some_and(|block| at + bytes <= block.addresses.end);
        ensure!(
            (is_allocated || matches!(task, Task::Key { .. })) && at % align == 0,
            Invalid,
            "PE {from} reaches for {bytes} bytes at {at:#x} of PE {}, which are in no block of its device heap",
            pe.me
        );
        let (path, stage) = (CopyPath::new(pe, true)?, pe.take_bounce_buffer()?);
        // SAFETY: the range is in a block, a stage holds a record's data, and the copies are waited for.
        unsafe {
            match task {
                Task::Put(data) => {
                    host_copy(stage.at, data.as_ptr() as usize, bytes);
                    path.copy(at, stage.at, bytes).and(path.finish())?;
                }
                Task::Get { ticket, .. } => {
                    path.copy(stage.at, at, bytes).and(path.finish())?;
                    lock(&self.state).port.answer(from, ticket, (stage.at, bytes));
                }
                // The library's kernel has no atomics on these, and a copy is one store.
                Task::AmoOp {
                    ticket,
                    kind: DataType::U8 | DataType::U16,
                    operands: [value, _],
                    ..
                } => {
                    path.copy(at, &raw const value as usize, bytes).and(path.finish())?;
                    lock(&self.state).port.answer_with(from, ticket, 0u64);
                }
                Task::AmoOp { ticket, kind, op, operands } => {
                    let old = pe.atomic_on_gpu(kind, op, Word { at, pe: pe.me }, operands)?;
                    lock(&self.state).port.answer_with(from, ticket, old);
                }
                Task::Key { ticket } => {
                    let region = place.region().offset();
                    let backed = gpu.heap.backed_around(place.offset(), region..region + REGION);
                    let port = &mut lock(&self.state).port;
                    let device = gpu.backend.info().ordinal.filter(|_| port.endpoint.reaches_gpus);
                    let grant =
                        backed.zip(device).map_or_else(RemoteKey::default, |(backed, device)| {
                            let start = place.region().plus(backed.start - region);
                            port.grant(
                                start,
                                gpu.heap.segment + backed.start,
                                backed.len(),
                                Some(device),
                            )
                        });
                    port.answer_with(from, ticket, grant);
                }
            }
        }
        if task.writes() {
            self.job.pe_waits(self.pes.start).traffic.count_served(false);
        }
        Ok(())
    }
}
