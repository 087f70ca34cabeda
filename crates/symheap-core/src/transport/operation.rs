//! Operations of the transport, and the pool of their message buffers.

use super::Transport;
use super::interface::{Access, Buffer, Region, Scratch};
use crate::Result;

/// The size of a short message. Providers send this much eagerly, and longer messages by RDMA.
const SHORT: usize = 16 << 10;
/// The bytes of short and of long buffers that are kept for reuse.
const KEPT: [usize; 2] = [1 << 20, 9 << 20];

/// A transport operation with its message buffer. Its address is the operation's context.
#[repr(C)]
pub struct Operation {
    scratch: Scratch,
    /// Its position among the operations in flight.
    pub index: usize,
    pub purpose: Purpose,
    /// A PE of the other process, for error messages.
    pub peer: usize,
    region: Option<Region>,
    /// It never outgrows its first capacity, so it never moves.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Receive,
    Send,
    /// An RMA operation, with its ticket.
    Rma(u64),
}

impl Operation {
    /// An operation with room for a message of `bytes`, which is not registered.
    pub fn new(purpose: Purpose, peer: usize, bytes: usize) -> Box<Self> {
        let bytes = Vec::with_capacity(bytes);
        Box::new(Self { scratch: [0; _], index: 0, purpose, peer, region: None, bytes })
    }

    /// The first `bytes` of its buffer.
    pub fn buffer(&mut self, bytes: usize) -> Buffer {
        Buffer::new(self.bytes.as_mut_ptr() as usize, bytes, self.region.as_ref())
    }

    /// Registers its buffer.
    pub fn register(&mut self, transport: &mut dyn Transport) -> Result<()> {
        let Buffer { at, bytes, .. } = self.buffer(self.bytes.capacity());
        // SAFETY: an `Operation` drops its region before its bytes, which never move.
        self.region = Some(unsafe { transport.register(at..at + bytes, None, Access::Messages) }?);
        Ok(())
    }
}

/// Unused buffers for short and for long messages.
pub struct Pool {
    /// The two sizes.
    pub sizes: [usize; 2],
    #[allow(clippy::vec_box)]
    free: [Vec<Box<Operation>>; 2],
}

impl Pool {
    pub fn new(longest: usize) -> Self {
        Self { sizes: [SHORT.min(longest), longest], free: Default::default() }
    }

    /// Takes a buffer that has one of the [`sizes`](Self::sizes), if there is one.
    pub fn take(&mut self, bytes: usize) -> Option<Box<Operation>> {
        self.free[usize::from(bytes > SHORT)].pop()
    }

    pub fn recycle(&mut self, mut message: Box<Operation>) {
        let (bytes, class) =
            (message.bytes.capacity(), usize::from(message.bytes.capacity() > SHORT));
        if self.free[class].len() * bytes < KEPT[class] {
            message.bytes.clear();
            self.free[class].push(message);
        }
    }
}
