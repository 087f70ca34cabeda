//! The calls as leaf functions, which `symheap-bindings` turns into inline assembly for other
//! languages. A leaf takes and returns integers, and has no stack and no call.
//!
//! Scopes and operators are operands. They are constants where a leaf is used, so that the
//! assembler keeps only what that call needs.
//!
//! The contract of them all is that of the C call. The handle is what the leaf `handle` gave.

#![allow(clippy::too_many_arguments)]

/// Exports a function as the leaf of its name, or for each type as the leaf `NAME_VARIANT`.
macro_rules! export {
    (@each [$($variant:literal $ty:ty),*] $function:ident $parameters:tt $result:tt) => {
        $(export!(@one concat!(stringify!($function), "_", $variant), $function::<$ty>, $parameters $result);)*
    };
    (@one $name:expr, $function:expr, ($($parameter:ident: $ty:ty),*) ($($result:ty)?)) => {
        const _: () = {
            #[unsafe(export_name = concat!("symheap_leaf_", $name))]
            unsafe extern "C" fn leaf($($parameter: $ty),*) $(-> $result)? {
                // SAFETY: the contract of the C call.
                unsafe { $function($($parameter),*) }
            }
        };
    };
}

/// Defines functions and exports them: as they are, or for each of a list of types `T`.
macro_rules! leaves {
    (for<T: $bound:ident> in $types:tt $($(#[$doc:meta])* fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        unsafe fn $name<T: $bound> $parameters $(-> $result)? $body
        export!(@each $types $name $parameters ($($result)?));
    )*};
    ($($(#[$doc:meta])* fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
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
use crate::observe::audit;
use crate::{Element, Group, Pe, Scope, Team, View, World};

#[inline(always)]
fn this(handle: Handle) -> Pe {
    Pe { handle, route: World, in_kernel: PhantomData }
}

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

/// The team of C's handle. It has no members if this PE is not one, or if it was destroyed.
#[inline(always)]
fn team(handle: Handle, team: i32) -> Team {
    if team == 0 {
        return Team::world(handle);
    }
    // SAFETY: the page has an entry for any handle, and any bits are one.
    let entry = unsafe { arch::read::<Settled, PageTeam, Bits>(abi::PAGE + abi::page_team(team)) };
    if entry.handle == team { entry.team } else { Team::INVALID }
}

/// The address by which kernels reach the program's `at`, and whether that is symmetric.
#[inline(always)]
fn locate(handle: Handle, at: usize) -> (usize, bool) {
    if !handle.is_host(at) {
        return (at, true);
    }
    core::hint::cold_path();
    // SAFETY: a field of the page.
    let field = |offset| unsafe { arch::read::<Global, usize, usize>(abi::PAGE + offset) };
    let offset = at.wrapping_sub(field(offset_of!(PageHeader, variables)));
    if offset < field(offset_of!(PageHeader, variable_bytes)) {
        return (field(offset_of!(PageHeader, alias)) + offset, true);
    }
    (at, handle.is_in_segment(at, field(offset_of!(PageHeader, host_segment))))
}

/// The same for `len` `T`s, which a checked job holds against their block.
#[inline(always)]
fn locate_all<T>(handle: Handle, at: usize, len: usize) -> (usize, bool) {
    if !handle.is_host(at) & !handle.checks() {
        return (at, true);
    }
    core::hint::cold_path();
    let (own, is_symmetric) = locate(handle, at);
    audit(handle, own, len.saturating_mul(size_of::<T>()));
    (own, is_symmetric)
}

/// Elements that peers reach. With none, programs pass any address.
///
/// # Safety
/// If they are symmetric, they are in one buffer.
#[inline(always)]
unsafe fn shared<T: Element>(handle: Handle, at: usize, len: usize) -> View<T> {
    let (own, is_symmetric) = locate_all::<T::Value>(handle, at, len);
    require(is_symmetric || len == 0, Fault::NotSymmetric, at, 0);
    // SAFETY: the caller's contract.
    unsafe { View::unchecked(own, len) }
}

/// Elements that only this PE reaches. NVSHMEM lets them be in any global memory, and so do we.
///
/// # Safety
/// They are in global memory.
#[inline(always)]
unsafe fn private<T: Element>(handle: Handle, at: usize, len: usize) -> View<T> {
    // SAFETY: the caller's contract.
    unsafe { View::unchecked(locate_all::<T::Value>(handle, at, len).0, len) }
}
