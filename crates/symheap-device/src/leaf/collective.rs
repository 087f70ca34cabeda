//! Collectives. `len` counts what a member gives to, or gets from, one other.

use bytemuck::Pod;

use super::{group, private, shared, team, this};
use crate::abi::{Code, Handle};
use crate::collective::movement::{Alltoall, Broadcast, Fcollect};
use crate::collective::pattern::{Operands, Pattern};
use crate::collective::reduce::Reduce;
use crate::{Group, Number, Team, View, bf16, f16};

/// # Safety
/// `op` is the number of a code that the table of calls has matched with its type.
#[inline(always)]
unsafe fn fold<const SCATTERED: bool>(op: u32) -> Reduce<SCATTERED> {
    // SAFETY: the caller's contract.
    Reduce(unsafe { Code::from_code(op).unwrap_unchecked() })
}

/// A buffer of a collective.
#[derive(Clone, Copy)]
struct Side {
    at: usize,
    /// Whether peers reach it.
    is_shared: bool,
    /// Whether it has a part for each member.
    has_parts: bool,
}

impl Side {
    #[inline(always)]
    fn shared(at: usize) -> Self {
        Self { at, is_shared: true, has_parts: false }
    }

    #[inline(always)]
    fn private(at: usize) -> Self {
        Self { is_shared: false, ..Self::shared(at) }
    }

    #[inline(always)]
    fn in_parts(self) -> Self {
        Self { has_parts: true, ..self }
    }

    /// Its address for kernels.
    ///
    /// # Safety
    /// As for [`shared`] or [`private`].
    #[inline(always)]
    unsafe fn locate<T: Pod>(self, handle: Handle, len: usize) -> usize {
        // SAFETY: the caller's contract.
        unsafe {
            if self.is_shared {
                shared::<T>(handle, self.at, len).at
            } else {
                private::<T>(handle, self.at, len).at
            }
        }
    }
}

/// Makes a call on the team of C's handle `which`. There are `len` elements in a part.
///
/// # Safety
/// The contract of the C call.
#[inline(always)]
unsafe fn collective<T: Pod>(
    group: Group,
    pattern: impl Pattern<T>,
    which: i32,
    [dst, src]: [Side; 2],
    len: usize,
) {
    let handle = group.pe.handle;
    let len = |side: Side, team: Team| if side.has_parts { team.n_pes() * len } else { len };
    // SAFETY: the caller's contract.
    let call = |team, to, from| unsafe {
        let (dst, src) =
            (View::unchecked(to, len(dst, team)), View::unchecked(from, len(src, team)));
        Operands { team, dst, src }
    };
    // All that is unusual about the operands is behind one branch.
    let (team, to, from) = if handle.is_usual() & !handle.is_host(dst.at) & !handle.is_host(src.at)
    {
        let usual = Group { pe: this(handle.as_usual()), ..group };
        let team = team(usual.pe.handle, which);
        if usual.quickly::<false, _, _>(pattern, call(team, dst.at, src.at)) {
            return;
        }
        (team, dst.at, src.at)
    } else {
        core::hint::cold_path();
        let team = team(handle, which);
        // SAFETY: the caller's contract.
        unsafe {
            (team, dst.locate::<T>(handle, len(dst, team)), src.locate::<T>(handle, len(src, team)))
        }
    };
    group.fully(pattern, call(team, to, from));
}

leaves! {
    fn sync(handle: Handle, scope: u32, which: i32) {
        group(handle, scope).sync(team(handle, which));
    }

    fn barrier(handle: Handle, scope: u32, which: i32) {
        group(handle, scope).barrier(team(handle, which));
    }
}

leaves! {
    for<T: Pod> in [1 u8, 2 u16, 4 u32, 8 u64]

    fn broadcast(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize, root: i32) {
        let sides = [Side::private(dst), Side::shared(src)];
        // SAFETY: the contract of the C call.
        unsafe { collective::<T>(group(handle, scope), Broadcast(root as usize), which, sides, len) }
    }

    fn fcollect(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::shared(dst).in_parts(), Side::private(src)];
        // SAFETY: the contract of the C call.
        unsafe { collective::<T>(group(handle, scope), Fcollect, which, sides, len) }
    }

    fn alltoall(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::shared(dst).in_parts(), Side::private(src).in_parts()];
        // SAFETY: the contract of the C call.
        unsafe { collective::<T>(group(handle, scope), Alltoall(len), which, sides, len) }
    }

    fn alltoallv(handle: Handle, scope: u32, which: i32, dst: usize, dst_len: usize, dst_offsets: usize, src: usize, src_len: usize, src_offsets: usize) {
        let team = team(handle, which);
        let offsets = team.n_pes() + 1;
        // SAFETY: the contract of the C call.
        unsafe {
            let (dst, dst_offsets) = (private::<T>(handle, dst, dst_len), private(handle, dst_offsets, offsets));
            let (src, src_offsets) = (shared(handle, src, src_len), shared(handle, src_offsets, offsets));
            group(handle, scope).alltoallv(team, dst, dst_offsets, src, src_offsets);
        }
    }
}

leaves! {
    for<T: Number> in [
        "u8" u8, "i8" i8, "u16" u16, "i16" i16, "u32" u32, "i32" i32, "u64" u64, "i64" i64,
        "f16" f16, "bf16" bf16, "f32" f32, "f64" f64
    ]

    fn reduce(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::shared(dst), Side::shared(src)];
        // SAFETY: the contract of the C call.
        unsafe { collective::<T>(group(handle, scope), fold::<false>(op), which, sides, len) }
    }

    fn reducescatter(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::private(dst), Side::shared(src).in_parts()];
        // SAFETY: the contract of the C call.
        unsafe { collective::<T>(group(handle, scope), fold::<true>(op), which, sides, len) }
    }
}
