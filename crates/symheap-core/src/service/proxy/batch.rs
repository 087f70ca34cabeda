//! The one-sided requests of one pass of the proxy.
//!
//! Their data in GPU memory passes through one bounce buffer, with one wait for the GPU in each
//! direction. They share messages, and one quiet completes all that wait for their target.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use symheap_device::abi::{AmoOp, Awaits, Call, DataType, ProxyOp, REMOTE_PE_SHIFT, Rows, perform};
use symheap_device::for_dtype;

use crate::Result;
use crate::job::trace::Flow;
use crate::ops::{CopyPath, Word, damaged};
use crate::pe::{Pe, Posted, bounce};
use crate::service::runs::Runs;
use crate::transport::{Net, Pending, RemoteAddr};

/// The longest transfer that shares the batch's bounce buffer. A longer one is a pipeline of its own.
const MAX_BOUNCED: usize = bounce::BYTES / 4;
/// A batch ends once it has this much data to bounce.
const ENOUGH: usize = bounce::BYTES / 2;

#[derive(Clone, Copy)]
struct Transfer {
    is_put: bool,
    rows: Rows,
    /// Whether the local side is in GPU memory.
    on_gpu: bool,
    /// Whether it passes through the batch's bounce buffer.
    is_bounced: bool,
}

#[derive(Clone, Copy)]
struct Atomic {
    kind: (DataType, AmoOp),
    /// A local address or a [`RemoteAddr`].
    at: usize,
    operands: [u64; 2],
}

pub struct Batch<'a> {
    pe: &'a Pe,
    /// Each request, with what it does, in this order.
    requests: Vec<(Posted<'a>, Option<Transfer>, Option<Atomic>)>,
}

impl<'a> Batch<'a> {
    /// Decodes as many of `posted` as make one batch.
    pub fn take(pe: &'a Pe, posted: impl Iterator<Item = Posted<'a>>) -> Result<Self> {
        let (mut batch, mut bounced) = (Self { pe, requests: Vec::new() }, 0);
        for request in posted {
            let (transfer, atomic) = batch.decode(&request).ok_or_else(damaged)?;
            batch.requests.push((request, transfer, atomic));
            bounced += transfer.filter(|it| it.is_bounced).map_or(0, |it| it.rows.bytes);
            if bounced >= ENOUGH {
                break;
            }
        }
        Ok(batch)
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = &Posted<'a>> {
        self.requests.iter().map(|(request, ..)| request)
    }

    pub fn has_transfers(&self) -> bool {
        self.requests.iter().any(|(_, transfer, _)| transfer.is_some())
    }

    fn decode(&self, request: &Posted) -> Option<(Option<Transfer>, Option<Atomic>)> {
        let ([a, b], [target, second, third, fourth, fifth, sixth, _]) =
            (request.header.codes(), request.words);
        let atomic = |kind, op, at, operands: [usize; 2]| {
            let (kind, operands) = ((kind, AmoOp::from_code(op)?), operands.map(|it| it as u64));
            Some(Atomic { kind, at: self.resolve(at), operands })
        };
        Some(match request.header.proxy_op()? {
            ProxyOp::Amo => {
                (None, Some(atomic(DataType::from_code(a)?, b, target, [second, third])?))
            }
            op @ (ProxyOp::Put | ProxyOp::Get) => {
                let shape = [third, fourth + 1, fifth, sixth];
                (Some(self.transfer(op == ProxyOp::Put, [target, second], shape)?), None)
            }
            ProxyOp::PutSignal => {
                let signal = atomic(DataType::U64, a, fourth, [fifth; 2])?;
                let put = self.transfer(true, [target, second], [third, 1, 0, 0])?;
                (Some(put), Some(signal).filter(|_| fourth != 0))
            }
            _ => (None, None),
        })
    }

    fn transfer(
        &self,
        is_put: bool,
        [target, local]: [usize; 2],
        [bytes, count, remote_step, local_step]: [usize; 4],
    ) -> Option<Transfer> {
        let (pe, remote) = (self.pe, RemoteAddr::of(self.resolve(target))?);
        // A stream's transfer names a remote address directly, and the host has counted it already.
        if let Some(tracer) = pe.tracer.as_ref().filter(|_| remote.0 != target) {
            let flow = if is_put { Flow::Sent } else { Flow::Fetched };
            tracer.count_aside(flow, remote.pe(), bytes as u64);
        }
        let sides = [(remote.0, remote_step as isize), (local, local_step as isize)];
        let [(dst, dst_step), (src, src_step)] = if is_put { sides } else { [sides[1], sides[0]] };
        let on_gpu = pe.is_on_gpu(local);
        let is_in_heap =
            || pe.gpu_if_open().is_some_and(|gpu| gpu.heap.addresses().contains(&local));
        let is_bounced = on_gpu
            && count == 1
            && bytes <= MAX_BOUNCED
            && pe
                .over_network(remote.0)
                .is_some_and(|(net, _)| !(net.uses_gpudirect(bytes) && is_in_heap()));
        let rows = Rows { dst, dst_step, src, src_step, bytes, count };
        Some(Transfer { is_put, rows, on_gpu, is_bounced })
    }

    /// Translates the `target` of a request to a local address or a [`RemoteAddr`].
    fn resolve(&self, target: usize) -> usize {
        match (target >> REMOTE_PE_SHIFT)
            .checked_sub(1)
            .filter(|_| RemoteAddr::of(target).is_none())
        {
            Some(pe) => self.pe.on(pe, target % (1 << REMOTE_PE_SHIFT)),
            None => target,
        }
    }

    /// The local sides of the puts or of the gets that are bounced.
    fn bounced(&self, is_put: bool) -> Vec<(usize, usize)> {
        let transfers = self.requests.iter().filter_map(|(_, transfer, _)| *transfer);
        let local = |Transfer { rows, .. }| (if is_put { rows.src } else { rows.dst }, rows.bytes);
        transfers.filter(|it| it.is_bounced && it.is_put == is_put).map(local).collect()
    }

    /// Runs the requests, until their local sides are complete and they have what they wait for.
    ///
    /// # Safety
    /// The requests' addresses are valid for their operations until this returns.
    pub unsafe fn run(&self) -> Result<()> {
        let pe = self.pe;
        let (sources, destinations) = (self.bounced(true), self.bounced(false));
        let bounces = !sources.is_empty() || !destinations.is_empty();
        let buffer = bounces.then(|| pe.take_bounce_buffer()).transpose()?;
        let (gpu, start) = (CopyPath::new(pe, bounces)?, buffer.as_ref().map_or(0, |it| it.at));
        let sources = Runs::new(pe, &sources, start);
        let destinations = Runs::new(pe, &destinations, sources.end);
        let mut places = [&destinations, &sources].map(|runs| runs.places.iter());
        let mut sender = Sender::new(pe);
        // SAFETY: all addresses are valid, as this function requires. The bounce buffer has room for
        // a batch, and outlives the copies and the transfers, which are waited for.
        unsafe {
            if !sources.places.is_empty() {
                sources
                    .each()
                    .try_for_each(|(at, place, bytes)| gpu.copy(place, at, bytes))
                    .and(gpu.finish())?;
            }
            for (request, transfer, atomic) in &self.requests {
                if let Some(Transfer { is_put, mut rows, on_gpu, is_bounced }) = *transfer {
                    if is_bounced {
                        let place = places[usize::from(is_put)].next().expect("it has a place");
                        *(if is_put { &mut rows.src } else { &mut rows.dst }) = *place;
                    }
                    sender.transfer(is_put, rows, on_gpu && !is_bounced)?;
                }
                sender.complete(request, *atomic)?;
            }
            sender.finish()?;
            if !destinations.places.is_empty() {
                destinations
                    .each()
                    .try_for_each(|(at, place, bytes)| gpu.copy(at, place, bytes))
                    .and(gpu.finish())?;
            }
        }
        Ok(())
    }
}

/// Starts the operations of a batch, in their order.
struct Sender<'a> {
    pe: &'a Pe,
    net: Option<&'a Net>,
    /// The ticket after which all local buffers are free.
    pending: Pending,
    /// That of the latest RMA write that an atomic could overtake.
    writing: Pending,
    /// The atomics that follow such writes. Holding them back makes all share one wait.
    held: Vec<Atomic>,
    needs_quiet: bool,
}

impl<'a> Sender<'a> {
    fn new(pe: &'a Pe) -> Self {
        Self {
            pe,
            net: pe.net.as_deref(),
            pending: 0,
            writing: 0,
            held: Vec::new(),
            needs_quiet: false,
        }
    }

    /// # Safety
    /// The local side stays mapped until [`finish`](Self::finish) returns.
    unsafe fn transfer(&mut self, is_put: bool, rows: Rows, on_gpu: bool) -> Result<()> {
        let path = CopyPath::between(self.pe, [rows.dst, rows.src], on_gpu)?;
        // SAFETY: the local side outlives the ticket that `finish` waits for.
        unsafe { path.copy_rows(rows) }?;
        self.pending = self.pending.max(path.pending());
        if is_put && self.net.is_some_and(|net| !net.orders_writes) {
            self.writing = self.writing.max(path.pending());
        }
        Ok(())
    }

    /// Does what `request` asks for besides a transfer.
    ///
    /// # Safety
    /// Its `atomic` is on an aligned word of a heap, and it stays posted until `finish` returns.
    unsafe fn complete(&mut self, request: &Posted, atomic: Option<Atomic>) -> Result<()> {
        let (header, me) = (request.header, self.pe.me);
        self.needs_quiet |= match header.proxy_op() {
            Some(ProxyOp::Collective) => header.codes()[0] == Call::Barrier as u32,
            // Their responses complete them.
            Some(ProxyOp::Get | ProxyOp::Amo) => false,
            _ => header.awaits() == Awaits::Target,
        };
        let answers = header.proxy_op() == Some(ProxyOp::Amo) && header.blocks();
        // SAFETY: the word is aligned symmetric memory, and the request keeps room for the result.
        unsafe {
            match atomic {
                Some(atomic) if self.writing != 0 && !answers => self.held.push(atomic),
                Some(atomic) => {
                    self.send_held()?;
                    let answer =
                        if answers { request.answer().as_ptr() } else { std::ptr::null_mut() };
                    self.update(atomic, answer)?;
                }
                None if header.proxy_op() == Some(ProxyOp::Fence) => {
                    self.send_held()?;
                    self.net.map_or(Ok(()), |net| net.fence(me))?;
                }
                None => {}
            }
        }
        Ok(())
    }

    fn send_held(&mut self) -> Result<()> {
        if let Some(net) = self.net {
            net.await_tickets(self.pe.me, std::mem::take(&mut self.writing))?;
        }
        // SAFETY: `complete` holds only atomics on aligned words of a heap.
        let send = |this: &mut Self, atomic| unsafe { this.update(atomic, std::ptr::null_mut()) };
        std::mem::take(&mut self.held).into_iter().try_for_each(|atomic| send(self, atomic))
    }

    /// Starts an atomic, whose old value goes to `answer` unless that is null.
    ///
    /// # Safety
    /// The word is aligned and in a heap. `answer` stays valid until `finish` returns.
    unsafe fn update(&mut self, atomic: Atomic, answer: *mut u64) -> Result<()> {
        let (pe, Atomic { kind: (kind, op), at, operands }) = (self.pe, atomic);
        // SAFETY: the word and `answer` are valid, as this function requires.
        unsafe {
            if let Some((net, target)) = pe.over_network(at) {
                let ticket = net.update(pe.me, (kind, op), target, operands, answer)?;
                self.pending = self.pending.max(ticket);
                return Ok(());
            }
            let old = match self.device_word(at)? {
                Some(word) => pe.atomic_on_gpu(kind, op, word, operands)?,
                None => for_dtype!(kind, |T| perform::<T>(op, true, at, operands[0], operands[1])),
            };
            if !answer.is_null() {
                AtomicU64::from_ptr(answer).store(old, Relaxed);
            }
        }
        Ok(())
    }

    /// The word that the address `at` on this node names, if that is in the device space.
    fn device_word(&self, at: usize) -> Result<Option<Word>> {
        let (job, own) = (&self.pe.job, self.pe.gpu()?.heap.segment);
        if let Some(remote) = RemoteAddr::of(at) {
            return Ok(Some(Word { at: own + remote.offset(), pe: remote.pe() }));
        }
        let (shift, rank) = (job.segment_shift(), job.local_rank(self.pe.me));
        let in_window = at.wrapping_sub(own - (rank << shift));
        let word = |&pe| Word { at: own + in_window % (1 << shift), pe };
        Ok(job.local_pes().get(in_window >> shift).map(word))
    }

    fn finish(mut self) -> Result<()> {
        self.send_held()?;
        match self.net {
            Some(net) if self.needs_quiet => net.quiet(self.pe.me),
            Some(net) => net.complete(self.pe.me, self.pending),
            None => Ok(()),
        }
    }
}
