//! Puts and gets: the fast paths for host memory, and otherwise the core's `Pe::rma`.

use std::ffi::c_int;

use symheap_abi::Ctx;
use symheap_core::base::host_copy;
use symheap_core::ops::Direction::{Get, Put};
use symheap_core::ops::{Completion, Direction, Strides, Transfer, Word};
use symheap_core::{Result, bail};
use symheap_device::Signal;
use symheap_device::abi::{AmoOp, Rows, perform};

use crate::site::Site;
use crate::state::direct::{self, element};
use crate::state::runtime::Runtime;

impl Runtime {
    /// Describes a transfer with the context's PE `pe`.
    #[inline(always)]
    pub fn transfer(
        &self,
        ctx: Ctx,
        direction: Direction,
        rows: Rows,
        pe: c_int,
    ) -> Result<Transfer> {
        Ok(Transfer::new(direction, rows, self.world_number(ctx, pe)?))
    }

    /// Resolves a signal: the operation `op` with `value`, on the word at `at`.
    #[inline(always)]
    pub fn signal(
        &self,
        ctx: Ctx,
        at: usize,
        value: u64,
        op: c_int,
        pe: c_int,
    ) -> Result<(Word, Signal)> {
        let word = self.word(ctx, at, size_of::<u64>(), pe)?;
        let Some(signal) = Signal::from_code(op, value) else {
            bail!(Invalid, "{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD");
        };
        Ok((word, signal))
    }
}

pub fn direction(is_put: bool) -> Direction {
    if is_put { Put } else { Get }
}

/// The slow path of every put and get. `on_host` is set if the local side is known to be host
/// memory.
///
/// # Safety
/// The local side of `rows` is valid until the transfer is complete.
#[inline(never)]
unsafe fn transfer(
    site: &Site,
    ctx: Ctx,
    direction: Direction,
    rows: Rows,
    pe: c_int,
    on_host: bool,
) {
    site.run(|runtime| {
        let local_on_gpu = on_host.then_some(false);
        let transfer = Transfer { local_on_gpu, ..runtime.transfer(ctx, direction, rows, pe)? };
        let completion = if site.blocks { Completion::Blocking } else { Completion::NonBlocking };
        // SAFETY: the local side is valid until the transfer is complete, as this function
        // requires.
        unsafe { runtime.pe.rma(runtime, transfer, completion) }
    })
}

/// Returns the peer's address if the transfer is a plain `memcpy`. With no GPU open, the local side
/// must be host memory.
#[inline(always)]
fn plain(ctx: Ctx, at: usize, local: usize, bytes: usize, pe: c_int) -> Option<usize> {
    let there = direct::range(ctx, at, bytes, pe).filter(|_| local != 0)?;
    Runtime::get()?.pe.gpu_if_open().is_none().then_some(there)
}

/// The slow path of [`symheap_put`] and [`symheap_get`]. It has the same parameters, so they reach
/// it by a tail call and need no stack frame.
///
/// # Safety
/// The local side is valid for the elements that the call names, until the transfer is complete.
#[cold]
#[inline(never)]
unsafe extern "C" fn indirect<const IS_PUT: bool>(
    site: &Site,
    ctx: Ctx,
    dst: usize,
    src: usize,
    count: usize,
    pe: c_int,
) {
    let rows = Rows::contiguous(dst, src, site.bytes(count));
    // SAFETY: the local side is valid until the transfer is complete, as this function requires.
    unsafe { transfer(site, ctx, direction(IS_PUT), rows, pe, false) }
}

macro_rules! contiguous {
    ($($name:ident $is_put:literal,)*) => {$(
        /// # Safety
        /// The local side is valid for the elements that the call names, until it is complete.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(site: &Site, ctx: Ctx, dst: usize, src: usize, count: usize, pe: c_int) {
            let (bytes, (symmetric, local)) = (site.bytes(count), if $is_put { (dst, src) } else { (src, dst) });
            // SAFETY: `plain` returns only a peer's mapped memory, and the local side is valid, as
            // this function requires.
            unsafe {
                match plain(ctx, symmetric, local, bytes, pe) {
                    Some(there) if $is_put => host_copy(there, src, bytes),
                    Some(there) => host_copy(dst, there, bytes),
                    None => indirect::<$is_put>(site, ctx, dst, src, count, pe),
                }
            }
        }
    )*};
}

contiguous! {
    symheap_put true,
    symheap_get false,
}

macro_rules! elements {
    ($($p:ident $g:ident $ty:ty,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $p(site: &Site, ctx: Ctx, dst: usize, value: $ty, pe: c_int) {
            #[inline(never)]
            extern "C" fn slow(site: &Site, ctx: Ctx, dst: usize, value: $ty, pe: c_int) {
                // SAFETY: the local side is `value`, and the sites of these calls block.
                unsafe { transfer(site, ctx, Put, Rows::contiguous(dst, &raw const value as usize, size_of::<$ty>()), pe, true) }
            }
            match element(ctx, dst, size_of::<$ty>(), pe) {
                // SAFETY: `element` returns only aligned addresses in a peer's mapped memory.
                Some(at) => _ = unsafe { perform::<$ty>(AmoOp::Set, false, at, value.into(), 0) },
                None => slow(site, ctx, dst, value, pe),
            }
        }

        #[unsafe(no_mangle)]
        extern "C" fn $g(site: &Site, ctx: Ctx, src: usize, pe: c_int) -> $ty {
            #[inline(never)]
            extern "C" fn slow(site: &Site, ctx: Ctx, src: usize, pe: c_int) -> $ty {
                let mut value = 0;
                // SAFETY: the local side is `value`, and the sites of these calls block.
                unsafe { transfer(site, ctx, Get, Rows::contiguous(&raw mut value as usize, src, size_of::<$ty>()), pe, true) };
                value
            }
            match element(ctx, src, size_of::<$ty>(), pe) {
                // SAFETY: `element` returns only aligned addresses in a peer's mapped memory.
                Some(at) => unsafe { perform::<$ty>(AmoOp::Fetch, true, at, 0, 0) as $ty },
                None => slow(site, ctx, src, pe),
            }
        }
    )*};
}

elements! {
    symheap_p1 symheap_g1 u8,
    symheap_p2 symheap_g2 u16,
    symheap_p4 symheap_g4 u32,
    symheap_p8 symheap_g8 u64,
}

/// Stores the low bytes of `value`, as many as the site's type has.
pub extern "C" fn symheap_p(site: &Site, ctx: Ctx, dst: usize, value: u64, pe: c_int) {
    match site.size {
        1 => symheap_p1(site, ctx, dst, value as u8, pe),
        2 => symheap_p2(site, ctx, dst, value as u16, pe),
        4 => symheap_p4(site, ctx, dst, value as u32, pe),
        _ => symheap_p8(site, ctx, dst, value, pe),
    }
}

pub extern "C" fn symheap_g(site: &Site, ctx: Ctx, src: usize, pe: c_int) -> u64 {
    match site.size {
        1 => symheap_g1(site, ctx, src, pe).into(),
        2 => symheap_g2(site, ctx, src, pe).into(),
        4 => symheap_g4(site, ctx, src, pe).into(),
        _ => symheap_g8(site, ctx, src, pe),
    }
}

/// # Safety
/// The local side is valid for the elements that the call names, until the transfer is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_strided(
    site: &Site,
    ctx: Ctx,
    is_put: bool,
    dst: usize,
    src: usize,
    dst_stride: isize,
    src_stride: isize,
    block: usize,
    count: usize,
    pe: c_int,
) {
    let strides = Strides { strides: [dst_stride, src_stride], block, count };
    match strides.rows([dst, src], site.size as usize) {
        // SAFETY: the local side is valid until the transfer is complete, as this function
        // requires.
        Ok(rows) => unsafe { transfer(site, ctx, direction(is_put), rows, pe, false) },
        Err(error) => site.fail(error),
    }
}

/// # Safety
/// The local side is valid for the elements that the call names, until the transfer is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_put_signal(
    site: &Site,
    ctx: Ctx,
    dst: usize,
    src: usize,
    count: usize,
    word: usize,
    value: u64,
    op: c_int,
    pe: c_int,
) {
    site.run(|runtime| {
        let signal = Some(runtime.signal(ctx, word, value, op, pe)?);
        let rows = Rows::contiguous(dst, src, site.bytes(count));
        let transfer = Transfer { signal, ..runtime.transfer(ctx, Put, rows, pe)? };
        // SAFETY: the local side is valid until the transfer is complete, as this function
        // requires.
        unsafe { runtime.pe.rma(runtime, transfer, Completion::Blocking) }
    })
}
