//! Collectives. `len` counts what a member gives to, or gets from, one other.

use bytemuck::Pod;

use super::{group, private, shared, team};
use crate::abi::{Code, Handle};
use crate::sealed::Sealed;
use crate::{Number, Operator, bf16, f16};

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
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (private::<T>(handle, dst, len), shared(handle, src, len)) };
        group(handle, scope).broadcast(team(handle, which), dst, src, root as usize);
    }

    fn fcollect(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let team = team(handle, which);
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (shared::<T>(handle, dst, team.n_pes() * len), private(handle, src, len)) };
        group(handle, scope).fcollect(team, dst, src);
    }

    fn alltoall(handle: Handle, scope: u32, which: i32, dst: usize, src: usize, len: usize) {
        let team = team(handle, which);
        let all = team.n_pes() * len;
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (shared::<T>(handle, dst, all), private(handle, src, all)) };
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
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (shared::<T>(handle, dst, len), shared(handle, src, len)) };
        group(handle, scope).reduce(team(handle, which), dst, src, Checked(op));
    }

    fn reducescatter(handle: Handle, scope: u32, op: u32, which: i32, dst: usize, src: usize, len: usize) {
        let team = team(handle, which);
        // SAFETY: the contract of the C call.
        let (dst, src) = unsafe { (private::<T>(handle, dst, len), shared(handle, src, team.n_pes() * len)) };
        group(handle, scope).reducescatter(team, dst, src, Checked(op));
    }
}
