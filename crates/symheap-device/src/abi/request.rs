//! Proxy requests, through which a kernel has its host do an atomic that the GPU cannot, or a call
//! on memory that the GPU does not map.
//!
//! They form a ring at the start of the PE's host segment. A thread draws a ticket from a counter on
//! the GPU, and the proxy takes the requests in the order of their tickets.

use super::MAX_TEAMS;

/// The requests in the ring.
pub const REQUESTS: usize = 512;
/// The bytes of a transfer that fit in the request itself.
pub const REQUEST_DATA: usize = 448;
/// A remote address is this PE's symmetric address, with one more than the remote PE's number from
/// this bit up.
pub const REMOTE_PE_SHIFT: u32 = 48;

/// The collective requests that one team state can have outstanding.
pub const TEAM_REQUESTS: usize = 4;
/// In the host segment: a [`Progress`] byte for each of those. A collective can take any time, so it
/// does not keep its place in the ring.
pub const TEAM_PROGRESS: usize = REQUESTS * size_of::<Request>();
/// In the host segment: a 32-bit word that a kernel sets once it has applied the
/// [pending additions](super::ADDITIONS).
pub const ADDITIONS_DONE: usize = TEAM_PROGRESS + 2 * MAX_TEAMS * TEAM_REQUESTS;
/// The size of all these parts of the host segment.
pub const PROXY_BYTES: usize = ADDITIONS_DONE + 128;

coded! {
    /// The operation of a proxy request.
    ProxyOp {
        /// Orders the earlier requests to each PE before the later ones.
        Fence,
        /// Completes the earlier requests.
        Quiet,
        /// An atomic. The codes are its `DataType` and `AmoOp`. The words are the target address,
        /// the operand (which the old value replaces) and the expected value.
        Amo,
        /// A put. The words are the remote address, the local address, the bytes in a row, the
        /// number of rows after the first, and the remote and the local stride.
        Put,
        /// A get, with the same words as a put.
        Get,
        /// A put of one row, and then a signal. The first code is the signal's `AmoOp`. The last
        /// two words are its address, which is 0 if there is none, and its operand.
        PutSignal,
        /// A collective. The codes are its `Call` and the index of its [`Progress`]. The words are
        /// the destination, the source, the bytes that a member sends to one other, the element size
        /// (or `256 * DataType + Code`) with the root in the high half, and three more. On a stream
        /// those are two strides or the destination's capacity. In an `alltoallv` they are the
        /// destination's bytes and the two lists of offsets.
        Collective,
        /// A quiet with the codes of a collective, for the barrier of a team within this node.
        TeamQuiet,
        /// A piece of a printed [`Line`](super::Line), in the request's data. The words are a number
        /// that identifies the line, the piece's bytes, and whether it is the last.
        Print,
    }
}

coded! {
    /// What the thread that makes a request waits for.
    Awaits {
        /// Nothing. A later quiet completes the request.
        Nothing,
        /// The end of the proxy's use of the local buffer.
        Source,
        /// Completion at the target.
        Target,
    }
}

coded! {
    /// How far a request has come. The ring adds it to the request's [lap](Request::lap).
    Progress {
        /// It has not been posted. For a collective: no host thread has taken it yet.
        Free,
        /// The proxy has it.
        Posted,
        /// It is complete, and its thread has yet to see that.
        Done,
        /// The proxy waits for the block of a [`SlotCall`](super::SlotCall) to make a copy.
        NeedsCopy,
    }
}

/// A [`ProxyOp`], an [`Awaits`], an 8-bit code and a 16-bit code.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RequestHeader(pub u32);

impl RequestHeader {
    /// Packs the word.
    #[inline(always)]
    pub fn new(op: ProxyOp, awaits: Awaits, [a, b]: [u32; 2]) -> Self {
        Self(op as u32 | (awaits as u32) << 4 | a << 8 | b << 16)
    }

    /// The header of a collective `call` of the team whose state is at the offset `state`. It is the
    /// team's request `number`.
    #[inline(always)]
    pub fn of_team(op: ProxyOp, awaits: Awaits, call: u32, [state, number]: [u32; 2]) -> Self {
        let index = super::state_at(state as usize).unwrap_or(0) as u32;
        Self::new(op, awaits, [call, index * TEAM_REQUESTS as u32 + number])
    }

    /// The operation, or `None` if the word is damaged.
    #[inline(always)]
    pub fn proxy_op(self) -> Option<ProxyOp> {
        ProxyOp::from_code(self.0 & 0xf)
    }

    /// What the requester waits for.
    #[inline(always)]
    pub fn awaits(self) -> Awaits {
        Awaits::from_code(self.0 >> 4 & 0xf).unwrap_or(Awaits::Target)
    }

    /// Whether it waits at all.
    #[inline(always)]
    pub fn blocks(self) -> bool {
        self.0 & 0xf0 != 0
    }

    /// The two codes.
    #[inline(always)]
    pub fn codes(self) -> [u32; 2] {
        [self.0 >> 8 & 0xff, self.0 >> 16]
    }

    /// For a collective, the index of the team's state.
    pub fn state(self) -> usize {
        self.codes()[1] as usize / TEAM_REQUESTS
    }

    /// For a collective, the offset of its [`Progress`] in the host segment.
    #[inline(always)]
    pub fn progress(self) -> usize {
        TEAM_PROGRESS + self.codes()[1] as usize
    }
}

/// A proxy request, in host memory.
#[repr(C, align(64))]
pub struct Request {
    /// What is requested.
    pub header: RequestHeader,
    /// The sum of a [lap](Self::lap) and a [`Progress`]. It is written last, with release ordering.
    pub turn: u32,
    /// The operands. The host clears the last four, so a kernel need not write zeros.
    pub words: [u64; 7],
    /// The data of a small transfer.
    pub data: [u8; REQUEST_DATA],
}

impl Request {
    /// The first ticket of the pass through the ring that `ticket` is in. Tickets wrap around.
    #[inline(always)]
    pub fn lap(ticket: u32) -> u32 {
        ticket & !(REQUESTS as u32 - 1)
    }

    /// The offset in the host segment of the request for `ticket`.
    #[inline(always)]
    pub fn offset(ticket: u32) -> usize {
        (ticket % REQUESTS as u32 * size_of::<Self>() as u32) as usize
    }
}

/// The first ticket is just short of wrapping around, so that most runs exercise the wrap.
pub const FIRST_TICKET: u32 = (REQUESTS as u32).wrapping_neg();

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_unpacks_to_what_it_was_made_from() {
        let last = 2 * MAX_TEAMS - 1;
        let team = [crate::abi::team_state(last) as u32, TEAM_REQUESTS as u32 - 1];
        let header = RequestHeader::of_team(ProxyOp::TeamQuiet, Awaits::Source, 255, team);
        assert_eq!(
            (header.proxy_op(), header.awaits()),
            (Some(ProxyOp::TeamQuiet), Awaits::Source)
        );
        assert_eq!((header.codes()[0], header.state()), (255, last));
        assert_eq!(header.progress() + 1, ADDITIONS_DONE);
    }
}
