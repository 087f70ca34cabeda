//! Collectives on data, from the host or in a stream's order.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use num_complex::Complex;
use symheap_device::abi::{Call, Code};
use symheap_device::{BitOp, Integer, Number, Op, Operator};

use crate::sealed::Sealed;
use crate::{Error, ErrorKind, Result, Space, Stream, View};
use symheap_core::base::ReduceOp;
use symheap_core::ensure;
use symheap_core::ops::{Collective, Pattern, Via};
use symheap_core::pe::Pe;
use symheap_core::team::TeamState;

/// Reductions of complex numbers. Streams do not have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ComplexOp {
    /// Adds the members' values.
    Sum,
    /// Multiplies them.
    Prod,
}

/// An operator that applies to `T`: an [`Op`], for integers a [`BitOp`], or a [`ComplexOp`].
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

/// The collectives of a team: a [`Team`](crate::Team)'s own, which return when they are done, or
/// those of [`Team::on`](crate::Team::on), which a stream makes.
///
/// All members make the same calls in the same order, with the same buffers, in either space. A
/// member's buffers are used only while it is in the call, so no barrier is needed around one. The
/// host's do not wait for kernels, and can run beside a kernel's collective of the same team.
///
/// Reductions combine in the members' order, so all get the same bits, run after run.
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

    /// Makes a call of `count` elements, if the views have its extents.
    #[track_caller]
    fn run<T: Pod, D: Space, S: Space>(
        &self,
        name: &'static str,
        pattern: Pattern,
        dst: View<'_, T, D>,
        src: View<'_, T, S>,
        count: usize,
    ) -> Result<()> {
        let (pe, members, size) = (&*self.pe, self.state.members(), size_of::<T>());
        let call = Collective {
            pattern,
            dst: dst.as_ptr() as usize,
            src: src.as_ptr() as usize,
            count,
            size,
            is_constant: false,
        };
        let check = || {
            dst.is_on_all(pe, members).and(src.is_on_all(pe, members))?;
            let is_strided = matches!(pattern, Pattern::Alltoalls(_));
            for (len, bytes) in [dst.len(), src.len()].into_iter().zip(call.extents(members.size()))
            {
                let fits = len * size == bytes || is_strided && len * size > bytes;
                ensure!(
                    fits,
                    Invalid,
                    "a view has {len} elements where the call needs {}",
                    bytes / size
                );
            }
            if matches!(pattern, Pattern::Collect { .. }) {
                let apart =
                    call.dst + dst.len() * size <= call.src || call.src + count * size <= call.dst;
                ensure!(apart || count == 0, Invalid, "source and destination overlap");
            }
            Ok(())
        };
        pe.call(name, || {
            let via = self.via(call.call())?;
            check().map_err(|error| pe.refuse(via, call.call(), error))?;
            // SAFETY: all members have both views, and buffers outlast the streams' work.
            unsafe { pe.collective(via, &call) }
        })
    }

    /// Copies `src` of member `root` to `dst` of all members: `shmem_broadcast`. They may be one buffer.
    #[track_caller]
    pub fn broadcast<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        root: usize,
    ) -> Result<()> {
        let src = src.into();
        self.run(
            "broadcast",
            Pattern::Broadcast { root, to_root: true },
            dst.into(),
            src,
            src.len(),
        )
    }

    /// Lines up the members' `src` in `dst`, which is that long: `shmem_fcollect`. `src` may be
    /// the first part of `dst`, or this member's.
    #[track_caller]
    pub fn fcollect<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
    ) -> Result<()> {
        let src = src.into();
        self.run("fcollect", Pattern::Fcollect, dst.into(), src, src.len())
    }

    /// Lines up the members' `src`, which start alike and may differ in length, at the start of
    /// `dst`: `shmem_collect`.
    #[track_caller]
    pub fn collect<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
    ) -> Result<()> {
        let (dst, src) = (dst.into(), src.into());
        self.run(
            "collect",
            Pattern::Collect { room: dst.len() * size_of::<T>() },
            dst,
            src,
            src.len(),
        )
    }

    /// Copies part `j` of member `i`'s `src` to part `i` of member `j`'s `dst`: `shmem_alltoall`.
    #[track_caller]
    pub fn alltoall<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
    ) -> Result<()> {
        let src = src.into();
        self.run(
            "alltoall",
            Pattern::Alltoall,
            dst.into(),
            src,
            src.len() / self.state.members().size(),
        )
    }

    /// An [`alltoall`](Self::alltoall) with parts of `count` elements that lie a stride apart:
    /// `shmem_alltoalls`.
    #[track_caller]
    pub fn alltoalls<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        dst_stride: usize,
        src_stride: usize,
        count: usize,
    ) -> Result<()> {
        self.run(
            "alltoalls",
            Pattern::Alltoalls([dst_stride, src_stride]),
            dst.into(),
            src.into(),
            count,
        )
    }

    /// Combines the members' `src` into `dst` of all: `shmem_sum_reduce` and its kin. They may be
    /// one buffer.
    #[track_caller]
    pub fn reduce<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let src = src.into();
        self.run("reduce", Pattern::Reduce(op.reduce_op()), dst.into(), src, src.len())
    }

    /// Combines part `i` of the members' `src` into `dst` of member `i`. `dst` may be the first
    /// part of `src`, or this member's.
    #[track_caller]
    pub fn reducescatter<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let dst = dst.into();
        self.run(
            "reducescatter",
            Pattern::ReduceScatter(op.reduce_op()),
            dst,
            src.into(),
            dst.len(),
        )
    }

    /// Combines `src` of this member and of those before it into `dst`: `shmem_sum_inscan`.
    #[track_caller]
    pub fn inscan<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let src = src.into();
        self.run("inscan", Pattern::Inscan(op.reduce_op()), dst.into(), src, src.len())
    }

    /// Combines `src` of the members before this one into `dst`: `shmem_sum_exscan`. The first
    /// member gets zeros.
    #[track_caller]
    pub fn exscan<'a, T: Pod, D: Space, S: Space>(
        &self,
        dst: impl Into<View<'a, T, D>>,
        src: impl Into<View<'a, T, S>>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let src = src.into();
        self.run("exscan", Pattern::Exscan(op.reduce_op()), dst.into(), src, src.len())
    }
}
