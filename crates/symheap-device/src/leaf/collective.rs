//! Collectives. `len` counts what a member gives to, or gets from, one other.

use bytemuck::Pod;

use super::{group, private, shared, team};
use crate::abi::{Code, Handle};
use crate::sealed::Sealed;
use crate::{Number, Operator, Team, View, bf16, f16};

/// An operator that the table of calls has matched with its type.
#[derive(Clone, Copy)]
struct Checked(u32);

impl Sealed for Checked {}
impl<T: Number> Operator<T> for Checked {
    #[inline(always)]
    fn code(self) -> Code {
        // SAFETY: the table passes the number of a code.
        unsafe { Code::from_code(self.0).unwrap_unchecked() }
    }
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

    /// # Safety
    /// As for [`shared`] or [`private`].
    #[inline(always)]
    unsafe fn locate<T: Pod>(self, handle: Handle, len: usize) -> View<T> {
        // SAFETY: the caller's contract.
        unsafe {
            if self.is_shared {
                shared(handle, self.at, len)
            } else {
                private(handle, self.at, len)
            }
        }
    }
}

/// A call's team, destination and source, in whose parts there are `len` elements. All that is
/// unusual about them is behind one branch.
///
/// # Safety
/// The contract of the C call.
#[inline(always)]
unsafe fn operands<T: Pod>(
    handle: Handle,
    which: i32,
    [dst, src]: [Side; 2],
    len: usize,
) -> (Team, View<T>, View<T>) {
    let len = |side: Side, team: Team| if side.has_parts { team.n_pes() * len } else { len };
    // SAFETY: the caller's contract.
    unsafe {
        if handle.is_usual() & !handle.is_host(dst.at) & !handle.is_host(src.at) {
            let team = team(handle.as_usual(), which);
            let view = |side: Side| View::unchecked(side.at, len(side, team));
            return (team, view(dst), view(src));
        }
        core::hint::cold_path();
        let team = team(handle, which);
        (team, dst.locate(handle, len(dst, team)), src.locate(handle, len(src, team)))
    }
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
        let (team, dst, src) = unsafe { operands::<T>(handle, which, sides, len) };
        group(handle, scope).broadcast(team, dst, src, root as usize);
    }

    fn fcollect(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::shared(dst).in_parts(), Side::private(src)];
        // SAFETY: the contract of the C call.
        let (team, dst, src) = unsafe { operands::<T>(handle, which, sides, len) };
        group(handle, scope).fcollect(team, dst, src);
    }

    fn alltoall(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::shared(dst).in_parts(), Side::private(src).in_parts()];
        // SAFETY: the contract of the C call.
        let (team, dst, src) = unsafe { operands::<T>(handle, which, sides, len) };
        group(handle, scope).alltoall_parts(team, dst, src, len);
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
        let (team, dst, src) = unsafe { operands::<T>(handle, which, sides, len) };
        group(handle, scope).reduce(team, dst, src, Checked(op));
    }

    fn reducescatter(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let sides = [Side::private(dst), Side::shared(src).in_parts()];
        // SAFETY: the contract of the C call.
        let (team, dst, src) = unsafe { operands::<T>(handle, which, sides, len) };
        group(handle, scope).reducescatter(team, dst, src, Checked(op));
    }
}
