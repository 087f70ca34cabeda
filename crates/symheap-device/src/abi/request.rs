//! What a kernel asks its host to do: an atomic on host memory, or a call that leaves the machine.

#![allow(missing_docs)]

/// Requests that a PE's kernels can have under way at once.
pub const REQUESTS: usize = 256;
/// Bytes of a transfer that a request itself can hold.
pub const REQUEST_DATA: usize = 448;
/// A place on another machine is this PE's symmetric address, with one more than the PE's number
/// from this bit up.
pub const REMOTE_PE_SHIFT: u32 = 48;

coded! {
    /// What a request is for. Each variant lists its two codes, and then its words.
    ProxyOp {
        /// The host has done it.
        Done,
        /// A thread of the host is in the collective.
        Taken,
        /// `DataType`, `AmoOp`; the place, the operand and then the old value, the expected value
        Amo,
        /// the place, the local address, the bytes of a row, the rows after the first, and the steps
        /// between them there and here
        Put,
        /// likewise
        Get,
        /// `Call`; the destination, the source, the bytes that a member gives to one other, the
        /// element's size or `256 * DataType + Code` with the root in the high half, and three more.
        /// Those are a stream's two strides or its room; or the destination's bytes and the two
        /// lists of an `alltoallv`.
        Collective,
    }
}

/// An [`ProxyOp`] with its codes, and for a collective the offset of the team's state.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RequestHeader(pub u64);

impl RequestHeader {
    #[inline(always)]
    pub fn new(proxy_op: ProxyOp, [a, b]: [u32; 2], state: u32) -> Self {
        Self(u64::from(proxy_op as u32 | a << 8 | b << 16) | u64::from(state) << 32)
    }

    pub fn proxy_op(self) -> Option<ProxyOp> {
        ProxyOp::from_code(self.0 as u8 as u32)
    }

    pub fn codes(self) -> [u32; 2] {
        [8, 16].map(|bit| self.0 as u32 >> bit & 0xff)
    }

    /// The number of the team's state.
    pub fn state(self) -> Option<usize> {
        super::state_at((self.0 >> 32) as usize)
    }
}

/// It lies in host memory.
#[repr(C, align(64))]
pub struct Request {
    /// The kernel writes it last.
    pub header: RequestHeader,
    /// The host clears the last four, so a kernel need not write zeros.
    pub words: [u64; 7],
    pub data: [u8; REQUEST_DATA],
}
