//! What the protocol needs from a network library.

use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};

use crate::Result;
use crate::job::NAME_BYTES;

/// One reliable, connectionless endpoint with its completion queue. It need not order messages,
/// RMA operations or completions. One thread uses it at a time.
///
/// The methods that start an operation return `Ok(false)` when the endpoint is out of resources
/// (`FI_EAGAIN`). Nothing has started then, and the caller tries again after a [`poll`](Self::poll).
pub trait Transport: Send {
    /// Returns the endpoint's limits and abilities, which never change.
    fn properties(&self) -> &Properties;

    /// Returns the name that peers pass to [`resolve`](Self::resolve), padded with zeros.
    fn name(&self) -> Result<[u8; NAME_BYTES]>;

    /// Returns the handle by which operations address the endpoint called `name`.
    fn resolve(&mut self, name: &[u8; NAME_BYTES]) -> Result<u64>;

    /// Registers `memory`, which is host memory unless it is on a `gpu`.
    ///
    /// # Safety
    /// The memory stays mapped until the region is dropped, which happens before `self` is dropped.
    unsafe fn register(
        &mut self,
        memory: Range<usize>,
        gpu: Option<GpuMemory>,
        access: Access,
    ) -> Result<Region>;

    /// Posts `buffer` for one message from any peer.
    ///
    /// # Safety
    /// `context` is the address of a [`Scratch`]. It and the buffer stay valid, and are not touched,
    /// until the operation completes or the endpoint is closed.
    unsafe fn receive(&mut self, buffer: Buffer, context: usize) -> Result<bool>;

    /// Starts sending `buffer` to `peer`.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    unsafe fn send(&mut self, buffer: Buffer, peer: u64, context: usize) -> Result<bool>;

    /// Sends a copy of up to [`Properties::inject_bytes`] bytes. There is no completion.
    fn inject(&mut self, bytes: &[u8], peer: u64) -> Result<bool>;

    /// Starts an RMA read or write. A write completes only when its data is in the peer's memory.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    unsafe fn rma(&mut self, rma: Rma, context: usize) -> Result<bool>;

    /// Makes progress, fills the front of `completions`, and returns their number.
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failed>;

    /// Returns a descriptor that becomes readable when there is more to do, and that stays open
    /// until `self` is dropped. Returns `None` if the caller must keep polling instead.
    fn wait_fd(&mut self) -> Option<RawFd>;

    /// Cancels all operations, without completions. No operation can start afterwards.
    fn close(&mut self);

    /// Whether [`close`](Self::close) has been called.
    fn is_closed(&self) -> bool;
}

/// The limits and abilities of a [`Transport`].
#[derive(Clone, Default)]
pub struct Properties {
    /// The implementation, such as `tcp;ofi_rxm`. All processes of a job must have the same one.
    pub provider: String,
    /// The NIC or network interface.
    pub nic: String,
    /// The longest message that [`Transport::inject`] takes.
    pub inject_bytes: usize,
    /// The longest message.
    pub message_bytes: usize,
    /// The longest RMA operation.
    pub max_bytes: usize,
    /// Whether local host buffers must be registered. GPU buffers always must.
    pub registers_local: bool,
    /// Whether RMA can access GPU memory (GPUDirect RDMA).
    pub reaches_gpus: bool,
    /// Whether an RMA write can carry [immediate data](Rma::immediate).
    pub has_immediate_data: bool,
}

/// Space that belongs to the transport while an operation is in flight (`fi_context2`).
pub type Scratch = [usize; 8];

/// What a [`Region`] is registered for.
pub enum Access {
    /// Sends and receives.
    Messages,
    /// Both sides of RMA reads and writes.
    Heap,
}

/// Where memory that is to be registered is.
#[derive(Clone, Copy)]
pub struct GpuMemory<'a> {
    pub ordinal: usize,
    /// A dma-buf of exactly that memory, with which a NIC needs no kernel module of the GPU's vendor.
    pub dma_buf: Option<BorrowedFd<'a>>,
}

/// Registered memory.
pub struct Region {
    /// Dropping this ends the registration.
    pub _registration: Box<dyn Send>,
    /// Identifies the region in local operations.
    pub descriptor: usize,
    /// Identifies the region in the operations of peers.
    pub key: u64,
    /// The address by which peers name the region's first byte.
    pub base: u64,
}

/// The local side of an operation.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub at: usize,
    pub bytes: usize,
    /// The [descriptor](Region::descriptor) of its region, or 0 if it is not registered.
    pub descriptor: usize,
}

impl Buffer {
    pub fn new(at: usize, bytes: usize, region: Option<&Region>) -> Self {
        Self { at, bytes, descriptor: region.map_or(0, |region| region.descriptor) }
    }
}

/// A read or a write of a peer's [`Region`].
#[derive(Clone, Copy)]
pub struct Rma {
    pub is_write: bool,
    pub local: Buffer,
    pub peer: u64,
    pub address: u64,
    pub key: u64,
    /// For a write: the peer gets a [`Completion`] with this value once the data is in its memory.
    pub immediate: Option<u32>,
}

/// An operation that has succeeded.
#[derive(Clone, Copy, Default)]
pub struct Completion {
    pub context: usize,
    /// The length of the message, if the operation was a receive.
    pub len: usize,
    /// Set if it is a peer's RMA write, which has no context.
    pub immediate: Option<u32>,
}

/// An operation that has failed.
pub struct Failed {
    /// This is 0 if the error belongs to no operation.
    pub context: usize,
    pub cause: String,
}
