//! Collectives on data, from the host or in a stream's order.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use num_complex::Complex;
use symheap_core::base::ReduceOp;
use symheap_core::ops::{Alltoallv, Collective, Counts, Operands, Pattern, Via};
use symheap_core::pe::Pe;
use symheap_core::team::TeamState;
use symheap_device::abi::{Call, Code};
use symheap_device::{BitOp, Integer, Number, Op, Operator, bf16, f16};

use super::buffer::Operand;
use crate::sealed::Sealed;
use crate::{Buffer, Error, ErrorKind, Result, Space, Stream};

/// Reductions of complex numbers. They are not available on streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ComplexOp {
    /// Adds the members' values.
    Sum,
    /// Multiplies the members' values.
    Prod,
}

/// The mean of the members' floats: their sum, divided by their number and then rounded once. The
/// sum of 16-bit floats is an `f32`. Scans do not take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Average;

/// A reduction operator for `T`: an [`Op`], a [`BitOp`] for integers, [`Average`] for floats, or a
/// [`ComplexOp`].
pub trait Reduction<T>: Sealed {
    #[doc(hidden)]
    fn reduce_op(self) -> ReduceOp;
}

impl Sealed for Op {}
impl<T: Number> Reduction<T> for Op {
    #[inline]
    fn reduce_op(self) -> ReduceOp {
        ReduceOp::new(T::DTYPE, Operator::<T>::code(self))
    }
}

impl Sealed for BitOp {}
impl<T: Integer> Reduction<T> for BitOp {
    #[inline]
    fn reduce_op(self) -> ReduceOp {
        ReduceOp::new(T::DTYPE, Operator::<T>::code(self))
    }
}

macro_rules! averages {
    ($($float:ty)*) => {$(
        impl Reduction<$float> for Average {
            #[inline]
            fn reduce_op(self) -> ReduceOp {
                ReduceOp::average(<$float>::DTYPE)
            }
        }
    )*};
}

impl Sealed for Average {}
averages!(f16 bf16 f32 f64);

impl Sealed for ComplexOp {}
impl Reduction<Complex<f32>> for ComplexOp {
    fn reduce_op(self) -> ReduceOp {
        ReduceOp::complex(false, self.code())
    }
}

impl Reduction<Complex<f64>> for ComplexOp {
    fn reduce_op(self) -> ReduceOp {
        ReduceOp::complex(true, self.code())
    }
}

impl ComplexOp {
    fn code(self) -> Code {
        if self == Self::Sum { Code::Sum } else { Code::Prod }
    }
}

/// The collectives of a team. Called on a [`Team`](crate::Team), they block until they are done.
/// Called on the result of [`Team::on`](crate::Team::on), they are queued on a stream.
///
/// All members make the same calls in the same order. On the host they pass the same symmetric
/// buffers, in either space. On a stream each may pass any [`Buffer`] of the right length. A
/// member's buffers are accessed only while it is in the call, so no barrier is needed around one.
/// Host collectives do not wait for kernels, and can overlap a kernel's collective on the same
/// team.
///
/// Reductions combine values in rank order, so every member gets the same bits in every run.
#[derive(Clone)]
pub struct Collectives<'s> {
    pub(crate) state: Arc<TeamState>,
    pub(crate) pe: Arc<Pe>,
    pub(super) stream: Option<&'s Stream>,
}

impl fmt::Debug for Collectives<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pes = self.state.members().pes();
        f.debug_struct("Collectives").field("pes", &pes).field("stream", &self.stream).finish()
    }
}

impl Collectives<'_> {
    fn via(&self, call: Call) -> Result<Via<'_>> {
        let Some(stream) = self.stream else { return Ok(Via::Host(&self.state.channel)) };
        if !Arc::ptr_eq(&stream.pe, &self.pe) {
            let error = Error::new(ErrorKind::Invalid, "the stream belongs to another context");
            return Err(self.pe.refuse_on_stream(&self.state, None, call, error));
        }
        Ok(Via::Stream(&self.state, stream.queue()))
    }

    /// Waits for the other members: `shmem_team_sync`.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.pe.call("sync", || self.pe.barrier(self.via(Call::Barrier)?, false))
    }

    /// Completes this PE's transfers, and then does a [`sync`](Self::sync): `shmem_barrier`.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.pe.call("barrier", || self.pe.barrier(self.via(Call::Barrier)?, true))
    }

    /// Runs a collective of `count` elements, if the views have the lengths that it needs.
    #[track_caller]
    fn run<T: Pod, D: Space, S: Space>(
        &self,
        pattern: Pattern,
        dst: Operand<'_, T, D>,
        src: Operand<'_, T, S>,
        count: usize,
    ) -> Result<()> {
        let mut call = Collective::new(pattern, [dst.at, src.at], count, size_of::<T>());
        let lens = Some([dst.len, src.len]);
        let operands = Operands { dst: &dst, src: &src, lens, errors_are_fatal: false };
        // SAFETY: buffers are aligned. A symmetric one is not reused before the streams' work has
        // finished, and the owner of foreign memory keeps it allocated until then.
        self.pe.call(call.call().name(), || unsafe {
            self.pe.checked_collective(self.via(call.call())?, &mut call, operands)
        })
    }

    /// Copies `src` of member `root` to `dst` of all members: `shmem_broadcast`. `src` and `dst`
    /// may be the same buffer.
    #[track_caller]
    pub fn broadcast<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        root: usize,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::Broadcast { root, to_root: true }, dst.operand(), src, src.len)
    }

    /// All-gather. Concatenates the members' `src` in `dst`, which has exactly that length:
    /// `shmem_fcollect`. `src` may be the first part of `dst`, or this member's own part.
    #[track_caller]
    pub fn fcollect<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::Fcollect, dst.operand(), src, src.len)
    }

    /// Concatenates the members' `src` at the start of `dst`: `shmem_collect`. The sources may
    /// differ in length. On the host they start at the same symmetric address.
    #[track_caller]
    pub fn collect<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
    ) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        let pattern = Pattern::Collect { room: dst.len * size_of::<T>() };
        self.run(pattern, dst, src, src.len)
    }

    /// Copies part `j` of member `i`'s `src` to part `i` of member `j`'s `dst`: `shmem_alltoall`.
    #[track_caller]
    pub fn alltoall<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
    ) -> Result<()> {
        let src = src.operand();
        let count = src.len / self.state.members().size();
        self.run(Pattern::Alltoall, dst.operand(), src, count)
    }

    /// A strided [`alltoall`](Self::alltoall) with `count` elements in each part:
    /// `shmem_alltoalls`.
    #[track_caller]
    pub fn alltoalls<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
    ) -> Result<()> {
        let pattern = Pattern::Alltoalls([dst_stride, src_stride]);
        self.run(pattern, dst.operand(), src.operand(), count)
    }

    /// An all-to-all of unequal parts. Sends the next `send_counts[j]` elements of `src` to each
    /// member `j` in turn, and packs what arrives at the start of `dst` in rank order.
    ///
    /// `recv_counts[i]` must be what member `i` sends. The counts are read during the call, so a
    /// CUDA graph keeps them.
    #[track_caller]
    pub fn alltoallv<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        recv_counts: &[usize],
        src: impl Buffer<'a, T, S>,
        send_counts: &[usize],
    ) -> Result<()> {
        let (dst, src) = (dst.operand(), src.operand());
        let counts = Counts::Host { send: send_counts, recv: recv_counts };
        self.pe.call("alltoallv", || self.run_uneven(&dst, &src, counts, [&src; 2]))
    }

    /// Like [`alltoallv`](Self::alltoallv), with a count for each member in each of two buffers.
    ///
    /// It reads `send_counts` when the stream reaches the call, so a kernel can compute them, and it
    /// *writes* the counts that arrive to `recv_counts`. If those exceed `dst` or `src` on a stream,
    /// the job fails.
    #[track_caller]
    pub fn alltoallv_device<'a, T: Pod, D: Space, S: Space, C: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        recv_counts: impl Buffer<'a, u64, C>,
        src: impl Buffer<'a, T, S>,
        send_counts: impl Buffer<'a, u64, C>,
    ) -> Result<()> {
        let (send, recv) = (send_counts.operand(), recv_counts.operand());
        let (call, members) = (Call::Alltoallv, self.state.members().size());
        self.pe.call("alltoallv", || {
            if let Some(given) = [send.len, recv.len].into_iter().find(|&len| len != members) {
                let why = format!("there are {given} counts for a team of {members} PEs");
                return Err(self.pe.refuse(
                    self.via(call)?,
                    call,
                    Error::new(ErrorKind::Invalid, why),
                ));
            }
            let counts = Counts::Device { send: send.at, recv: recv.at };
            self.run_uneven(&dst.operand(), &src.operand(), counts, [&send, &recv])
        })
    }

    /// `lists` are the send and the receive counts, if those are on the device and have been checked
    /// for length.
    fn run_uneven<T, D: Space, S: Space, L, C: Space>(
        &self,
        dst: &Operand<T, D>,
        src: &Operand<T, S>,
        counts: Counts,
        lists: [&Operand<L, C>; 2],
    ) -> Result<()> {
        let (size, is_symmetric) = (size_of::<T>(), [false; 2]);
        let mut call = Alltoallv {
            dst: dst.at,
            room: dst.len,
            src: src.at,
            len: src.len,
            size,
            is_symmetric,
            counts,
        };
        let operands = Operands { dst, src, lens: None, errors_are_fatal: false };
        // SAFETY: buffers are aligned. A symmetric one is not reused before the streams' work has
        // finished, and the owner of foreign memory keeps it allocated until then.
        unsafe { self.pe.checked_alltoallv(self.via(Call::Alltoallv)?, &mut call, operands, lists) }
    }

    /// Concatenates the members' `src` in `dst` of member `root`. The others' `dst` is ignored, and
    /// may be empty. The root's `src` may be its own part of `dst`.
    #[track_caller]
    pub fn gather<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        root: usize,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::Gather { root }, dst.operand(), src, src.len)
    }

    /// Copies part `i` of `src` of member `root` to `dst` of member `i`. The others' `src` is
    /// ignored, and may be empty. The root's `dst` may be its own part of `src`.
    #[track_caller]
    pub fn scatter<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        root: usize,
    ) -> Result<()> {
        let dst = dst.operand();
        self.run(Pattern::Scatter { root }, dst, src.operand(), dst.len)
    }

    /// Combines the members' `src` into `dst` of member `root`: `MPI_Reduce`. The others' `dst` is
    /// ignored, and may be empty. `src` and `dst` may be the same buffer.
    #[track_caller]
    pub fn reduce_to<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::ReduceTo { op: op.reduce_op(), root }, dst.operand(), src, src.len)
    }

    /// All-reduce. Combines the members' `src` into every member's `dst`: `shmem_sum_reduce` and
    /// the other operators. `src` and `dst` may be the same buffer. They may hold
    /// [`Atomic`](crate::Atomic) words, whose updates must be complete.
    #[track_caller]
    pub fn reduce<'a, T: symheap_device::Element, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        op: impl Reduction<T::Value>,
    ) -> Result<()> {
        let src = src.operand().values();
        self.run(Pattern::Reduce(op.reduce_op()), dst.operand().values(), src, src.len)
    }

    /// Combines part `i` of the members' `src` into `dst` of member `i`. `dst` may be the first
    /// part of `src`, or this member's own part.
    #[track_caller]
    pub fn reducescatter<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let dst = dst.operand();
        self.run(Pattern::ReduceScatter(op.reduce_op()), dst, src.operand(), dst.len)
    }

    /// Inclusive scan. Combines `src` of this member and of all lower ranks into `dst`:
    /// `shmem_sum_inscan`.
    #[track_caller]
    pub fn inscan<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::Inscan(op.reduce_op()), dst.operand(), src, src.len)
    }

    /// Exclusive scan. Combines `src` of all lower ranks into `dst`: `shmem_sum_exscan`. The first
    /// member gets zeros.
    #[track_caller]
    pub fn exscan<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Buffer<'a, T, D>,
        src: impl Buffer<'a, T, S>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let src = src.operand();
        self.run(Pattern::Exscan(op.reduce_op()), dst.operand(), src, src.len)
    }
}
