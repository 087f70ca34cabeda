//! The intrinsics of the collectives. `len` is the elements that a member sends to, or receives
//! from, one other.

use bytemuck::Pod;

use super::{group, private, shared, team, this};
use crate::abi::{Code, Handle};
use crate::collective::{Alltoall, Broadcast, Collective, Fcollect, Operands, Reduce};
use crate::{Group, Number, Team, View, bf16, f16};

/// # Safety
/// `op` is the code of a reduce op.
#[inline(always)]
unsafe fn reduce_op<const SCATTERED: bool>(op: u32) -> Reduce<SCATTERED> {
    // SAFETY: `op` is a valid code, so `from_code` returns `Some`.
    Reduce(unsafe { Code::from_code(op).unwrap_unchecked() })
}

/// A buffer of a collective.
#[derive(Clone, Copy)]
struct Buffer {
    at: usize,
    /// Whether peers access it, so that it must be symmetric.
    is_symmetric: bool,
    /// Whether it has a part for each member.
    has_parts: bool,
}

impl Buffer {
    #[inline(always)]
    fn shared(at: usize) -> Self {
        Self { at, is_symmetric: true, has_parts: false }
    }

    #[inline(always)]
    fn private(at: usize) -> Self {
        Self { is_symmetric: false, ..Self::shared(at) }
    }

    #[inline(always)]
    fn in_parts(self) -> Self {
        Self { has_parts: true, ..self }
    }

    /// The address by which kernels reach it.
    ///
    /// # Safety
    /// It has `len` elements in global memory, which are in one buffer if they are symmetric.
    #[inline(always)]
    unsafe fn locate<T: Pod>(self, handle: Handle, len: usize) -> usize {
        // SAFETY: the elements are in global memory, and in one buffer if they are symmetric.
        unsafe {
            if self.is_symmetric {
                shared::<T>(handle, self.at, len).at
            } else {
                private::<T>(handle, self.at, len).at
            }
        }
    }
}

/// Runs a collective on the team whose C handle is `which`. A part has `len` elements.
///
/// # Safety
/// `dst` and `src` are in global memory, and have one part, or one for each member if they say so.
#[inline(always)]
unsafe fn run<T: Pod>(
    group: Group,
    collective: impl Collective<T>,
    which: i32,
    [dst, src]: [Buffer; 2],
    len: usize,
) {
    let handle = group.pe.handle;
    let len = |buffer: Buffer, team: Team| if buffer.has_parts { team.n_pes() * len } else { len };
    // SAFETY: the lengths are those that the C call requires of the two buffers.
    let call = |team, to, from| unsafe {
        let (dst, src) =
            (View::unchecked(to, len(dst, team)), View::unchecked(from, len(src, team)));
        Operands { team, dst, src }
    };
    // One branch covers everything that can be unusual about the operands.
    let (team, to, from) = if handle.is_fast_path()
        & !handle.is_host(dst.at)
        & !handle.is_host(src.at)
    {
        let fast = Group { pe: this(handle.as_fast_path()), ..group };
        let team = team(fast.pe.handle, which);
        if fast.select_and_run::<false, _, _>(collective, call(team, dst.at, src.at)) {
            return;
        }
        (team, dst.at, src.at)
    } else {
        core::hint::cold_path();
        let team = team(handle, which);
        // SAFETY: both buffers are in global memory, with the lengths that the C call requires.
        unsafe {
            (team, dst.locate::<T>(handle, len(dst, team)), src.locate::<T>(handle, len(src, team)))
        }
    };
    group.run_general(collective, call(team, to, from));
}

intrinsics! {
    fn sync(handle: Handle, scope: u32, which: i32) {
        group(handle, scope).sync(team(handle, which));
    }

    fn barrier(handle: Handle, scope: u32, which: i32) {
        group(handle, scope).barrier(team(handle, which));
    }
}

intrinsics! {
    for<T: Pod> in [1 u8, 2 u16, 4 u32, 8 u64]

    fn broadcast(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize, root: i32) {
        let buffers = [Buffer::private(dst), Buffer::shared(src)];
        // SAFETY: the C call requires `len` elements of global memory at `dst` and at `src`.
        unsafe { run::<T>(group(handle, scope), Broadcast(root as usize), which, buffers, len) }
    }

    fn fcollect(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let buffers = [Buffer::shared(dst).in_parts(), Buffer::private(src)];
        // SAFETY: the C call requires `len` elements at `src`, and `len` for each member at `dst`.
        unsafe { run::<T>(group(handle, scope), Fcollect, which, buffers, len) }
    }

    fn alltoall(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let buffers = [Buffer::shared(dst).in_parts(), Buffer::private(src).in_parts()];
        // SAFETY: the C call requires `len` elements for each member at `dst` and at `src`.
        unsafe { run::<T>(group(handle, scope), Alltoall(len), which, buffers, len) }
    }

    fn alltoallv(handle: Handle, scope: u32, which: i32, dst: usize, dst_len: usize, dst_offsets: usize, src: usize, src_len: usize, src_offsets: usize) {
        let team = team(handle, which);
        let offsets = team.n_pes() + 1;
        // SAFETY: the C call requires buffers of these lengths, and one more offset than members in
        // each list.
        unsafe {
            let (dst, dst_offsets) = (private::<T>(handle, dst, dst_len), private(handle, dst_offsets, offsets));
            let (src, src_offsets) = (shared(handle, src, src_len), shared(handle, src_offsets, offsets));
            group(handle, scope).alltoallv(team, dst, dst_offsets, src, src_offsets);
        }
    }
}

intrinsics! {
    for<T: Number> in [
        "u8" u8, "i8" i8, "u16" u16, "i16" i16, "u32" u32, "i32" i32, "u64" u64, "i64" i64,
        "f16" f16, "bf16" bf16, "f32" f32, "f64" f64
    ]

    fn reduce(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let buffers = [Buffer::shared(dst), Buffer::shared(src)];
        // SAFETY: the C call requires `len` elements in both buffers, and the header passes a valid
        // op.
        unsafe { run::<T>(group(handle, scope), reduce_op::<false>(op), which, buffers, len) }
    }

    fn reducescatter(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let buffers = [Buffer::private(dst), Buffer::shared(src).in_parts()];
        // SAFETY: the C call requires `len` elements at `dst` and `len` for each member at `src`,
        // and the header passes a valid op.
        unsafe { run::<T>(group(handle, scope), reduce_op::<true>(op), which, buffers, len) }
    }
}
