//! A [`Transport`] in memory. A message stays in transit until the test delivers it, and an RMA
//! operation takes effect at once. A write's immediate data stays in transit too.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::base::host_copy;
use crate::job::NAME_BYTES;
use crate::transport::Transport;
use crate::transport::interface::{
    Access, Buffer, Completion, Failed, GpuMemory, Properties, Region, Rma,
};
use crate::{Error, Result, lock};

/// The network between the endpoints, which are numbered by their process's first PE.
#[derive(Clone, Default)]
pub struct Fabric(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    /// Messages that have been sent and not delivered, each with its destination.
    pub in_transit: Vec<(usize, Vec<u8>)>,
    /// Makes sends and RMA operations say that they have not started.
    pub is_busy: bool,
    /// Makes sends fail.
    pub is_broken: bool,
    /// The longest message of endpoints that are made from now on, if there is a limit.
    pub message_bytes: Option<usize>,
    /// Whether endpoints that are made from now on have immediate data, and what of that is in transit.
    pub has_immediate_data: bool,
    pub immediates: Vec<(usize, u32)>,
    /// Makes registrations for peers fail.
    pub refuses_exports: bool,
    pub rma_operations: usize,
    /// Live registrations, by key.
    pub regions: HashMap<u64, Range<usize>>,
    /// Counts the registrations.
    pub last_key: u64,
    queues: HashMap<usize, Queues>,
}

#[derive(Default)]
struct Queues {
    receives: VecDeque<(Buffer, usize)>,
    arrived: VecDeque<Vec<u8>>,
    completions: VecDeque<Completion>,
}

impl State {
    /// Lets `message` arrive at endpoint `to`.
    pub fn deliver(&mut self, to: usize, message: Vec<u8>) {
        self.queues.entry(to).or_default().arrived.push_back(message);
    }

    /// Lets all messages in transit arrive in the reverse order, and returns their number.
    pub fn deliver_reversed(&mut self) -> usize {
        let messages = std::mem::take(&mut self.in_transit);
        messages.into_iter().rev().map(|(to, message)| self.deliver(to, message)).count()
    }

    /// Lets the latest immediate data arrive, and returns whether there was any.
    pub fn deliver_immediate(&mut self) -> bool {
        let Some((to, data)) = self.immediates.pop() else { return false };
        let completion = Completion { immediate: Some(data), ..Completion::default() };
        self.queues.entry(to).or_default().completions.push_back(completion);
        true
    }

    /// Panics unless the region of `key` has the `bytes` at `at`.
    fn check_registered(&self, key: u64, at: usize, bytes: usize) {
        assert!(self.regions[&key].start <= at && at + bytes <= self.regions[&key].end);
    }

    fn send(&mut self, to: u64, message: &[u8]) -> Result<bool> {
        if self.is_broken {
            return Err(Error::system("send")("the cable is cut"));
        }
        if !self.is_busy {
            self.in_transit.push((to as usize, message.into()));
        }
        Ok(!self.is_busy)
    }

    fn complete(&mut self, endpoint: usize, context: usize) {
        self.queues
            .entry(endpoint)
            .or_default()
            .completions
            .push_back(Completion { context, ..Completion::default() });
    }
}

impl Fabric {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Like verbs, the endpoint needs local buffers registered, and chooses its own keys.
    pub fn endpoint(&self, me: usize) -> Box<dyn Transport> {
        let has_immediate_data = self.state().has_immediate_data;
        let properties = Properties {
            has_immediate_data,
            inject_bytes: 64,
            message_bytes: self.state().message_bytes.unwrap_or(usize::MAX),
            max_bytes: 1 << 20,
            registers_local: true,
            ..Properties::default()
        };
        Box::new(Endpoint { fabric: self.clone(), me, properties, is_closed: false })
    }
}

struct Endpoint {
    fabric: Fabric,
    me: usize,
    properties: Properties,
    is_closed: bool,
}

struct Registration(Fabric, u64);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.state().regions.remove(&self.1);
    }
}

impl Transport for Endpoint {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn name(&self) -> Result<[u8; NAME_BYTES]> {
        Ok([self.me as u8; _])
    }

    fn resolve(&mut self, name: &[u8; NAME_BYTES]) -> Result<u64> {
        Ok(name[0].into())
    }

    unsafe fn register(
        &mut self,
        memory: Range<usize>,
        _: Option<GpuMemory>,
        access: Access,
    ) -> Result<Region> {
        let mut state = self.fabric.state();
        if state.refuses_exports && matches!(access, Access::Heap) {
            return Err(Error::system("register memory")("the limit is reached"));
        }
        state.last_key += 1;
        let key = state.last_key;
        state.regions.insert(key, memory);
        let registration = Box::new(Registration(self.fabric.clone(), key));
        Ok(Region { _registration: registration, descriptor: key as usize, key, base: 0 })
    }

    unsafe fn receive(&mut self, buffer: Buffer, context: usize) -> Result<bool> {
        let mut state = self.fabric.state();
        state.check_registered(buffer.descriptor as u64, buffer.at, buffer.bytes);
        state.queues.entry(self.me).or_default().receives.push_back((buffer, context));
        Ok(true)
    }

    unsafe fn send(&mut self, buffer: Buffer, peer: u64, context: usize) -> Result<bool> {
        let mut state = self.fabric.state();
        state.check_registered(buffer.descriptor as u64, buffer.at, buffer.bytes);
        assert!(buffer.bytes <= self.properties.message_bytes);
        // SAFETY: the buffer is valid until the send completes, as the trait requires.
        let message = unsafe { std::slice::from_raw_parts(buffer.at as *const u8, buffer.bytes) };
        let has_started = state.send(peer, message)?;
        if has_started {
            state.complete(self.me, context);
        }
        Ok(has_started)
    }

    fn inject(&mut self, bytes: &[u8], peer: u64) -> Result<bool> {
        assert!(bytes.len() <= self.properties.inject_bytes);
        self.fabric.state().send(peer, bytes)
    }

    unsafe fn rma(&mut self, rma: Rma, context: usize) -> Result<bool> {
        let (mut state, Buffer { at, bytes, descriptor }) = (self.fabric.state(), rma.local);
        if state.is_busy {
            return Ok(false);
        }
        assert!(bytes <= self.properties.max_bytes);
        let remote = state.regions[&rma.key].start + rma.address as usize;
        state.check_registered(descriptor as u64, at, bytes);
        state.check_registered(rma.key, remote, bytes);
        let (dst, src) = if rma.is_write { (remote, at) } else { (at, remote) };
        // SAFETY: both ranges are registered, and so mapped.
        unsafe { host_copy(dst, src, bytes) };
        state.rma_operations += 1;
        state.immediates.extend(rma.immediate.map(|data| (rma.peer as usize, data)));
        state.complete(self.me, context);
        Ok(true)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failed> {
        if self.is_closed {
            return Ok(0);
        }
        let mut state = self.fabric.state();
        let queues = state.queues.entry(self.me).or_default();
        let matched = queues.receives.len().min(queues.arrived.len());
        for ((buffer, context), message) in
            queues.receives.drain(..matched).zip(queues.arrived.drain(..matched))
        {
            assert!(message.len() <= buffer.bytes);
            // SAFETY: a posted buffer is valid until its receive completes, and has room for the message.
            unsafe { host_copy(buffer.at, message.as_ptr() as usize, message.len()) };
            queues.completions.push_back(Completion {
                context,
                len: message.len(),
                immediate: None,
            });
        }
        let count = completions.len().min(queues.completions.len());
        completions
            .iter_mut()
            .zip(queues.completions.drain(..count))
            .for_each(|(to, done)| *to = done);
        Ok(count)
    }

    fn wait_fd(&mut self) -> Option<RawFd> {
        None
    }

    fn close(&mut self) {
        self.is_closed = true;
    }

    fn is_closed(&self) -> bool {
        self.is_closed
    }
}
