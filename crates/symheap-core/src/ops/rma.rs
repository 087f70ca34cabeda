//! Remote memory access: the one put and get under Rust, C and Python.

use symheap_device::Signal;
use symheap_device::abi::{Amo, Awaits, ProxyOp, RequestHeader, Rows, Work};

use super::{CopyPath, Resolver, Word, remote};
use crate::job::trace::Flow;
use crate::pe::Pe;
use crate::transport::RemoteAddr;
use crate::{Result, ensure};

/// From this size, the driver copies between GPU buffers as fast as a kernel does, and its copy
/// engines take no multiprocessor.
const COPY_ENGINE_BYTES: usize = 4 << 20;
/// Up to this size, one block copies and signals in less time than two launches take.
const ONE_BLOCK_BYTES: usize = 64 << 10;

/// Which side of a transfer is symmetric.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// The destination is symmetric, and the source is local.
    Put,
    /// The source is symmetric, and the destination is local.
    Get,
}

/// A put or a get, as the program has asked for it.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// Whether it is a put or a get.
    pub direction: Direction,
    /// The bytes to copy. Both addresses are the calling PE's.
    pub rows: Rows,
    /// The other PE's number in the world team.
    pub peer: usize,
    /// Whether the local side is in GPU memory. If it is `None`, the address is looked up.
    pub local_on_gpu: Option<bool>,
    /// A signal to update on the peer once the data has arrived.
    pub signal: Option<(Word, Signal)>,
}

/// When a transfer is complete.
#[derive(Clone, Copy)]
pub enum Completion<'a> {
    /// The local side may be reused when the call returns.
    Blocking,
    /// The next quiet completes it. A transfer with a signal blocks all the same.
    NonBlocking,
    /// It is queued on this copy path, which is a stream, and is complete before the stream goes
    /// on.
    OnStream(&'a CopyPath<'a>),
    /// The same, but one to another node is completed by a later quiet or barrier.
    StartedOnStream(&'a CopyPath<'a>),
}

/// The shape of a strided transfer: `count` blocks of `block` elements each.
#[derive(Clone, Copy)]
pub struct Strides {
    /// The distances, in elements, between the starts of blocks in the destination and the source.
    pub strides: [isize; 2],
    /// The number of elements in a block.
    pub block: usize,
    /// The number of blocks.
    pub count: usize,
}

impl Strides {
    /// Returns the rows to copy for elements of `size` bytes. The destination's must not overlap.
    pub fn rows(self, [dst, src]: [usize; 2], size: usize) -> Result<Rows> {
        let Self { strides, block, count } = self;
        if count > 1 {
            check_stride(strides[0].unsigned_abs(), block)?;
        }
        let [dst_step, src_step] = strides.map(|stride| stride.saturating_mul(size as isize));
        Ok(Rows { dst, dst_step, src, src_step, bytes: block.saturating_mul(size), count })
    }

    /// Checks that the blocks go forwards through a destination and a source of `lens` elements.
    pub fn check_bounds(self, lens: [usize; 2]) -> Result<()> {
        let Self { strides, block, count } = self;
        for (stride, len) in strides.map(|stride| stride as usize).into_iter().zip(lens) {
            check_stride(stride, block.max(1))?;
            let span = |gaps: usize| gaps.saturating_mul(stride).saturating_add(block);
            let end = count.checked_sub(1).map_or(0, span);
            ensure!(
                end <= len,
                Invalid,
                "a strided transfer reaches {end}, past its limit of {len}"
            );
        }
        Ok(())
    }
}

fn check_stride(stride: usize, block: usize) -> Result<()> {
    ensure!(stride >= block, Invalid, "a stride of {stride} is less than a block of {block}");
    Ok(())
}

impl Transfer {
    /// Describes a transfer with no signal, whose local side may be any memory.
    #[inline]
    pub fn new(direction: Direction, rows: Rows, peer: usize) -> Self {
        Self { direction, rows, peer, local_on_gpu: None, signal: None }
    }

    /// Returns the address of the local side.
    #[inline]
    pub fn local(&self) -> usize {
        if self.direction == Direction::Put { self.rows.src } else { self.rows.dst }
    }
}

impl Pe {
    /// Checks a put or a get, and runs it on the CPU, the GPU or the network.
    ///
    /// It is always inlined, so that a typed put to host memory compiles to its checks and a copy.
    ///
    /// # Safety
    /// The local side is valid for its rows, and for a get no reference that is in use points at
    /// it. Both sides and the signal's word stay allocated until the transfer is complete.
    #[inline(always)]
    pub unsafe fn rma(
        &self,
        memory: &impl Resolver,
        transfer: Transfer,
        completion: Completion,
    ) -> Result<()> {
        let (mut rows, peer_on_gpu) = self.route(memory, &transfer)?;
        if let Completion::OnStream(path) | Completion::StartedOnStream(path) = completion {
            let (local, by_kernel) = memory.for_stream(&transfer);
            *(if transfer.direction == Direction::Put { &mut rows.src } else { &mut rows.dst }) =
                local;
            let is_large = rows.bytes >= COPY_ENGINE_BYTES;
            let by_kernel = by_kernel && !(is_large && peer_on_gpu && self.is_on_gpu(local));
            let blocks = matches!(completion, Completion::OnStream(_));
            // SAFETY: `route` has checked the symmetric side. The local side is valid, and both
            // sides and the word stay allocated, as this function requires.
            return unsafe {
                self.rma_on_stream(path, rows.merged(), [by_kernel, blocks], transfer.signal)
            };
        }
        let on_gpu = peer_on_gpu
            || transfer.local_on_gpu.unwrap_or_else(|| self.is_on_gpu(transfer.local()));
        let path = CopyPath::between(self, [rows.dst, rows.src], on_gpu)?;
        // SAFETY: `route` has checked the symmetric side, and the local side is valid, as this
        // function requires. The CPU's path is chosen only if both are in host memory.
        let started = unsafe {
            match rows.count {
                1 => path.copy(rows.dst, rows.src, rows.bytes),
                _ => path.copy_rows(rows),
            }
        };
        match (transfer.signal, completion) {
            (Some((word, signal)), _) => {
                // SAFETY: a `Word` has been resolved on its PE, and the caller keeps it allocated.
                started.and_then(|()| unsafe { self.signal(&path, word, signal) })
            }
            (None, Completion::NonBlocking) => started.map(|()| path.finish_later()),
            _ if matches!(path, CopyPath::Cpu) => started,
            // Even a copy that failed half-way is waited for. In a failed job the data may be
            // wrong.
            _ => path.finish().and(started).and_then(|()| self.job.check()),
        }
    }

    /// Queues the copy of `rows` and then the `signal`. The driver makes the copy, unless it is
    /// `by_kernel` or has a remote side, which a kernel passes to the proxy. Unless it `blocks`, the
    /// stream does not wait for another node.
    ///
    /// # Safety
    /// Both sides and the signal's word stay mapped until the stream has passed the transfer.
    unsafe fn rma_on_stream(
        &self,
        path: &CopyPath,
        rows: Rows,
        [by_kernel, blocks]: [bool; 2],
        signal: Option<(Word, Signal)>,
    ) -> Result<()> {
        let (gpu, queue) = path.queue().expect("the copy path is a stream");
        let is_remote = RemoteAddr::of(rows.dst | rows.src).is_some();
        let fits_a_block =
            by_kernel && !is_remote && rows.count == 1 && rows.bytes <= ONE_BLOCK_BYTES;
        let leaves_node = self.over_network(rows.dst).or(self.over_network(rows.src)).is_some();
        let awaits = if blocks { Awaits::Target } else { Awaits::Nothing };
        // SAFETY: both sides and the word stay mapped, as this function requires.
        unsafe {
            match signal {
                None if leaves_node => return gpu.run(queue, remote::copy(rows, awaits)),
                Some((word, signal)) if leaves_node && rows.count == 1 => {
                    let Amo { op, operands, .. } = self.signal_amo(word, signal);
                    let (at, value) = (self.on(word.pe, word.at), operands[0] as usize);
                    let header = RequestHeader::new(ProxyOp::PutSignal, awaits, [op as u32, 0]);
                    let words = [rows.dst, rows.src, rows.bytes, at, value, 0, 0];
                    return gpu.run(queue, Work::ProxyRequest(header, words));
                }
                Some((word, signal)) if fits_a_block => {
                    return gpu
                        .run(queue, Work::CopyAndSignal(rows, self.signal_amo(word, signal)));
                }
                _ if by_kernel || is_remote => path.copy_rows(rows),
                _ => queue.copy_merged(rows),
            }?;
            signal.map_or(Ok(()), |(word, signal)| self.signal(path, word, signal))
        }
    }

    /// Checks both sides of a transfer. Returns its rows with the peer's address on the symmetric
    /// side, and whether that is in the memory of a GPU of this node.
    #[inline(always)]
    fn route(&self, memory: &impl Resolver, transfer: &Transfer) -> Result<(Rows, bool)> {
        let Transfer { direction, mut rows, peer, .. } = *transfer;
        let Rows { bytes, count, .. } = rows;
        let (flow, (local, local_step), (at, step)) = match direction {
            Direction::Put => (Flow::Sent, (rows.src, rows.src_step), (rows.dst, rows.dst_step)),
            Direction::Get => (Flow::Fetched, (rows.dst, rows.dst_step), (rows.src, rows.src_step)),
        };
        if bytes == 0 || count == 0 {
            return memory.resolve(self, at, 0, &[peer]).map(|_| (rows, false));
        }
        ensure!(local != 0, Invalid, "the local address is NULL");
        // A side's lowest address and its length. A negative step goes down from the first row.
        let extent = |at: usize, step: isize| {
            let gaps = (count - 1).saturating_mul(step.unsigned_abs());
            (if step < 0 { at.wrapping_sub(gaps) } else { at }, gaps.saturating_add(bytes))
        };
        let ((lowest, span), (local, local_span)) = (extent(at, step), extent(local, local_step));
        memory.check_local(local, local_span)?;
        if direction == Direction::Get && memory.is_constant(lowest, span) {
            return Ok((rows, false));
        }
        if peer == self.me && memory.is_private_gpu_memory(lowest) {
            return Ok((rows, true));
        }
        let own = memory.resolve(self, lowest, span, &[peer])?;
        self.count(flow, peer, bytes.saturating_mul(count));
        *(if direction == Direction::Put { &mut rows.dst } else { &mut rows.src }) =
            self.on(peer, own) + (at - lowest);
        Ok((rows, memory.is_device(self, own) && !self.job.is_remote(peer)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strides(strides: [isize; 2], block: usize, count: usize) -> Strides {
        Strides { strides, block, count }
    }

    #[test]
    fn strides_count_elements_and_may_be_negative() {
        let rows = strides([-3, 0], 2, 5).rows([800, 1600], 8).unwrap();
        assert_eq!((rows.dst_step, rows.src_step, rows.bytes, rows.count), (-24, 0, 16, 5));
    }

    #[test]
    fn destination_blocks_must_not_overlap() {
        assert!(strides([1, 2], 2, 2).rows([8, 80], 1).is_err());
        assert!(strides([1, 2], 2, 1).rows([8, 80], 1).is_ok());
    }

    #[test]
    fn bounds_hold_up_to_the_last_element() {
        assert!(strides([4, 2], 2, 3).check_bounds([10, 6]).is_ok());
        for lens in [[9, 6], [10, 5]] {
            assert!(strides([4, 2], 2, 3).check_bounds(lens).is_err());
        }
        for refused in [strides([1, 0], 1, 2), strides([-1, 1], 1, 2)] {
            assert!(refused.check_bounds([100; 2]).is_err());
        }
    }
}
