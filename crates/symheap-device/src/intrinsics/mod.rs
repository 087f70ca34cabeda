//! The device intrinsics: the calls as functions that `symheap-bindings` turns into inline assembly
//! for CUDA C++ and Python. An intrinsic takes and returns integers, and has no stack and makes no
//! call.
//!
//! Scopes and operators are operands. They are constants where an intrinsic is used, so the
//! assembler keeps only the code that the call needs.
//!
//! The `handle` of every intrinsic is what the intrinsic `handle` returned, and its other arguments
//! meet the requirements of the C call that it implements.

#![allow(clippy::too_many_arguments)]

/// Exports a function as the intrinsic of its name, or for each type as the intrinsic
/// `NAME_VARIANT`.
macro_rules! export {
    (@each [$($variant:literal $ty:ty),*] $function:ident $parameters:tt $result:tt) => {
        $(export!(@one concat!(stringify!($function), "_", $variant), $function::<$ty>, $parameters $result);)*
    };
    (@one $name:expr, $function:expr, ($($parameter:ident: $ty:ty),*) ($($result:ty)?)) => {
        const _: () = {
            /// # Safety
            /// The arguments meet the requirements of the C call.
            #[unsafe(export_name = concat!("symheap_intrinsic_", $name))]
            unsafe extern "C" fn intrinsic($($parameter: $ty),*) $(-> $result)? {
                // SAFETY: the generated headers pass the PE's handle, and the arguments of the C
                // call unchanged.
                unsafe { $function($($parameter),*) }
            }
        };
    };
}

/// Defines functions and exports them: as they are, or for each of a list of types `T`.
macro_rules! intrinsics {
    (for<T: $bound:ident> in $types:tt $($(#[$doc:meta])* fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// The arguments meet the requirements of the C call.
        #[inline(always)]
        unsafe fn $name<T: $bound> $parameters $(-> $result)? $body
        export!(@each $types $name $parameters ($($result)?));
    )*};
    ($($(#[$doc:meta])* fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// The arguments meet the requirements of the C call.
        #[inline(always)]
        unsafe fn $name $parameters $(-> $result)? $body
        export!(@one stringify!($name), $name, $parameters ($($result)?));
    )*};
}

mod collective;
mod one_sided;
mod query;
mod wait;

use core::marker::PhantomData;
use core::mem::offset_of;

use crate::abi::{self, Fault, Handle, PageHeader, PageTeam};
use crate::arch::{self, Bits, Global, Settled};
use crate::fault::require;
use crate::observe::check_allocated;
use crate::{Element, Group, Pe, Scope, Team, View, World};

/// The calling PE.
#[inline(always)]
fn this(handle: Handle) -> Pe {
    Pe { handle, route: World, in_kernel: PhantomData }
}

/// The scope that the generated headers number `code`.
#[inline(always)]
fn scope(code: u32) -> Scope {
    match code {
        0 => Scope::Thread,
        1 => Scope::Warp,
        _ => Scope::Block,
    }
}

#[inline(always)]
fn group(handle: Handle, code: u32) -> Group {
    this(handle).group(scope(code))
}

/// The team whose C handle is `team`. It has no members if this PE is not one, or if it was
/// destroyed.
#[inline(always)]
fn team(handle: Handle, team: i32) -> Team {
    if team == 0 {
        return Team::world(handle);
    }
    // SAFETY: `page_team` maps any handle to an entry of the page, and any bits are a valid entry.
    let entry = unsafe { arch::read::<Settled, PageTeam, Bits>(abi::PAGE + abi::page_team(team)) };
    if entry.handle == team { entry.team } else { Team::INVALID }
}

/// Translates the program's address `at` to the one by which kernels reach it, and says whether it
/// is symmetric.
#[inline(always)]
fn locate(handle: Handle, at: usize) -> (usize, bool) {
    if !handle.is_host(at) {
        return (at, true);
    }
    core::hint::cold_path();
    // SAFETY: each offset is that of a field in the page's header, which is always mapped.
    let field = |offset| unsafe { arch::read::<Global, usize, usize>(abi::PAGE + offset) };
    let offset = at.wrapping_sub(field(offset_of!(PageHeader, variables)));
    if offset < field(offset_of!(PageHeader, variable_bytes)) {
        return (field(offset_of!(PageHeader, alias)) + offset, true);
    }
    (at, handle.is_in_segment(at, field(offset_of!(PageHeader, host_segment))))
}

/// Like [`locate`] for `len` `T`s, which a checked job also checks against the allocation table.
#[inline(always)]
fn locate_all<T>(handle: Handle, at: usize, len: usize) -> (usize, bool) {
    if !handle.is_host(at) & !handle.checks() {
        return (at, true);
    }
    core::hint::cold_path();
    let (own, is_symmetric) = locate(handle, at);
    check_allocated(handle, own, len.saturating_mul(size_of::<T>()));
    (own, is_symmetric)
}

/// A view of elements that peers access, which must be symmetric. If there are none, any address
/// will do.
///
/// # Safety
/// If the elements are symmetric, they are in one buffer.
#[inline(always)]
unsafe fn shared<T: Element>(handle: Handle, at: usize, len: usize) -> View<T> {
    let (own, is_symmetric) = locate_all::<T::Value>(handle, at, len);
    require(is_symmetric || len == 0, Fault::NotSymmetric, at, 0);
    // SAFETY: the elements were just found to be symmetric or none, and so are in one buffer.
    unsafe { View::unchecked(own, len) }
}

/// A view of elements that only this PE accesses. As in NVSHMEM, they may be in any global memory.
///
/// # Safety
/// The `len` elements at `at` are in global memory.
#[inline(always)]
unsafe fn private<T: Element>(handle: Handle, at: usize, len: usize) -> View<T> {
    // SAFETY: the elements are in global memory, which a view's accesses reach.
    unsafe { View::unchecked(locate_all::<T::Value>(handle, at, len).0, len) }
}
