//! The host's side of the collectives that kernels and streams make across machines.

use symheap_device::abi::{Call, Code, DataType, ProxyOp, RequestHeader, Rows, Work};

use super::round::Round;
use super::{Collective, Pattern};
use crate::base::{ReduceOp, Signature, mix};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::Channel;
use crate::{Result, bail, ensure};

impl Collective {
    /// The words of an [`ProxyOp::Collective`] for it.
    pub(super) fn words(&self) -> [usize; 6] {
        let (root, [a, b]) = match self.pattern {
            Pattern::Broadcast { root, .. } => (root, [0; 2]),
            Pattern::Collect { room } => (0, [room, 0]),
            Pattern::Alltoalls(strides) => (0, strides),
            _ => (0, [0; 2]),
        };
        let element = self.reduce_op().map_or(self.size, |reduce_op| reduce_op.number as usize);
        [self.dst, self.src, self.count * self.size, root << 32 | element, a, b]
    }

    fn from_words(call: Call, [dst, src, bytes, detail, a, b, _]: [usize; 7]) -> Option<Self> {
        let element = detail as u32;
        let reduce_op = || {
            Some(ReduceOp::new(
                DataType::from_code(element >> 8)?,
                Code::from_code(element & 0xff)?,
            ))
        };
        let pattern = match call {
            Call::Broadcast => Pattern::Broadcast { root: detail >> 32, to_root: true },
            Call::Collect => Pattern::Collect { room: a },
            Call::Fcollect => Pattern::Fcollect,
            Call::Alltoall => Pattern::Alltoall,
            Call::Alltoalls => Pattern::Alltoalls([a, b]),
            Call::Reduce => Pattern::Reduce(reduce_op()?),
            Call::ReduceScatter => Pattern::ReduceScatter(reduce_op()?),
            Call::Inscan => Pattern::Inscan(reduce_op()?),
            Call::Exscan => Pattern::Exscan(reduce_op()?),
            _ => return None,
        };
        let mut call = Self { pattern, dst, src, count: 0, size: 0, is_constant: false };
        call.size = call.reduce_op().map_or(element.max(1) as usize, |reduce_op| reduce_op.size);
        Some(Self { count: bytes / call.size, ..call })
    }
}

/// A stream's work for a collective of the team's `state`.
pub(super) fn proxy_op(call: Call, state: usize, [a, b, c, d, e, f]: [usize; 6]) -> Work {
    let state = symheap_device::abi::team_state(state) as u32;
    Work::ProxyRequest(
        RequestHeader::new(ProxyOp::Collective, [call as u32, 0], state),
        [a, b, c, d, e, f, 0],
    )
}

/// Makes the collective that a kernel has asked for.
///
/// # Safety
/// The words are those of its request, which it waits for.
pub unsafe fn for_kernel(pe: &Pe, channel: &Channel, call: Call, words: [usize; 7]) -> Result<()> {
    let mut exchange = channel.enter();
    if matches!(call, Call::Sync | Call::Barrier | Call::Refused) {
        return exchange.barrier(call);
    }
    let (path, [dst, src, bytes, ..]) = (CopyPath::new(pe, true)?, words);
    let round =
        |exchange, signature| Round { pe, channel, path, exchange, signature, is_constant: false };
    // SAFETY: the caller's contract.
    unsafe {
        match Collective::from_words(call, words) {
            Some(call) => {
                let is_shared = call.count > 0
                    && matches!(call.pattern, Pattern::Alltoall | Pattern::Alltoalls(_));
                round(exchange, call.signature(if is_shared { mix([pe.place_of(dst)]) } else { 0 }))
                    .run_across(&call)
            }
            None if call == Call::Alltoallv => {
                let (size, places) =
                    ((words[3] as u32).max(1), mix([src, words[6]].map(|at| pe.place_of(at))));
                let arguments = [bytes as u64 / u64::from(size), size.into(), places];
                round(exchange, Signature { call, arguments }).alltoallv(words)
            }
            None => bail!(System, "a kernel's request is damaged"),
        }
    }
}

impl Round<'_> {
    /// # Safety
    /// As for [`for_kernel`].
    unsafe fn alltoallv(
        &mut self,
        [dst, src, bytes, size, room, dst_offsets, src_offsets]: [usize; 7],
    ) -> Result<()> {
        const WORD: usize = size_of::<usize>();
        let (members, rank, size) = (self.channel.members.size(), self.channel.rank, size.max(1));
        let (mut bounds, mut offsets) = (vec![[0usize; 2]; members], vec![0]);
        self.meet(0)?;
        // SAFETY: the caller's contract. Each part is checked, and each copy is waited for.
        unsafe {
            let get = |to, member, at, bytes| {
                self.copy_with(Rows::contiguous(to, self.on(member, at), bytes))
            };
            let first = bounds.as_mut_ptr() as usize;
            let got = (0..members).try_for_each(|k| {
                get(first + 2 * WORD * k, k, src_offsets + rank * WORD, 2 * WORD)
            });
            self.pe.complete().and(got)?;
            for (member, &[start, end]) in bounds.iter().enumerate() {
                let (filled, len) = (offsets[member], bytes / size);
                ensure!(
                    start <= end && end <= len,
                    Invalid,
                    "the offsets of PE {member} of the team fall, or pass the source's length of {len}"
                );
                offsets.push(filled + (end - start));
                ensure!(
                    offsets[member + 1] <= room / size,
                    Invalid,
                    "a range reaches {}, past its limit of {}",
                    offsets[member + 1],
                    room / size
                );
                if end > start {
                    get(dst + filled * size, member, src + start * size, (end - start) * size)?;
                }
            }
            self.path
                .copy(dst_offsets, offsets.as_ptr() as usize, WORD * offsets.len())
                .and(self.path.finish())?;
        }
        self.pe.complete().and_then(|()| self.meet(0))
    }
}
