//! Puts and gets.

use std::ffi::c_int;

use crate::context::Ctx;
use crate::direct::element;
use crate::runtime::Runtime;
use crate::site::{Site, signal};
use crate::{direct, globals, invalid};
use symheap_core::Result;
use symheap_core::base::host_copy;
use symheap_core::job::trace::Flow;
use symheap_core::ops::CopyPath;
use symheap_device::abi::{AmoOp, Rows, perform};

/// Which side of a transfer is the symmetric one.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Put,
    Get,
}

impl Runtime {
    /// Puts the peer's address on the symmetric side of `rows`, and says whether that is on a GPU of
    /// this machine.
    pub fn resolve(&self, ctx: Ctx, way: Way, rows: &mut Rows, pe: c_int) -> Result<bool> {
        let Rows { bytes, count, .. } = *rows;
        let (flow, (local, local_step), at, step) = match way {
            Way::Put => (Flow::Sent, (rows.src, rows.src_step), &mut rows.dst, rows.dst_step),
            Way::Get => (Flow::Fetched, (rows.dst, rows.dst_step), &mut rows.src, rows.src_step),
        };
        if bytes == 0 || count == 0 {
            return self.world_number(ctx, pe).map(|_| false);
        }
        if local == 0 {
            return Err(invalid("the local address is NULL"));
        }
        let extent = |at: usize, step: isize| {
            let gaps = (count - 1).saturating_mul(step.unsigned_abs());
            (if step < 0 { at.wrapping_sub(gaps) } else { at }, gaps.saturating_add(bytes))
        };
        let ((lowest, span), near) = (extent(*at, step), extent(local, local_step));
        self.check_local(near.0, near.1)?;
        if way == Way::Get
            && self.find(lowest, span).is_none()
            && globals::is_constant(lowest, span)
            && !self.pe.globals.is_empty()
        {
            return self.world_number(ctx, pe).map(|_| false);
        }
        // NVSHMEM lets a PE reach any of its own GPU memory.
        if self.find(lowest, 0).is_none()
            && self.world_number(ctx, pe)? == self.pe.me
            && self.pe.allocation_table.is_none()
            && self.pe.is_on_gpu(lowest)
        {
            return Ok(true);
        }
        let word = self.remote(ctx, lowest, span, pe)?;
        self.pe.count(flow, word.pe, bytes.saturating_mul(count));
        *at = self.pe.on(word.pe, word.at) + (*at - lowest);
        Ok(self.pe.is_device(word.at) && !self.pe.job.is_remote(word.pe))
    }

    /// Starts a transfer, and returns its lane. `on_host` says that the local side surely is.
    pub unsafe fn start(
        &self,
        ctx: Ctx,
        way: Way,
        mut rows: Rows,
        pe: c_int,
        on_host: bool,
    ) -> Result<CopyPath<'_>> {
        let local = if way == Way::Put { rows.src } else { rows.dst };
        let on_gpu = self.resolve(ctx, way, &mut rows, pe)? || !on_host && self.pe.is_on_gpu(local);
        let path = CopyPath::between(&self.pe, [rows.dst, rows.src], on_gpu)?;
        // SAFETY: one side is symmetric, and the program vouches for the other.
        unsafe { path.copy_rows(rows) }.map(|()| path)
    }
}

#[inline(never)]
unsafe fn transfer(site: &Site, ctx: Ctx, way: Way, rows: Rows, pe: c_int, on_host: bool) {
    site.run(|runtime| {
        // SAFETY: the program's buffers.
        let path = unsafe { runtime.start(ctx, way, rows, pe, on_host) }?;
        if !site.blocks {
            path.finish_later();
            return Ok(());
        }
        // What a failed job's GPU left is not a result.
        path.finish().and_then(|()| {
            if matches!(path, CopyPath::Cpu) { Ok(()) } else { runtime.pe.job.check() }
        })
    })
}

/// The peer's address, if the transfer is a plain copy: with no GPU, the local side is host memory.
#[inline(always)]
fn plain(ctx: Ctx, at: usize, local: usize, bytes: usize, pe: c_int) -> Option<usize> {
    let there = direct::range(ctx, at, bytes, pe).filter(|_| local != 0)?;
    Runtime::get()?.pe.gpu_if_open().is_none().then_some(there)
}

/// The rest of [`symheap_put`] and [`symheap_get`]. It has their parameters, so they need no stack.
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
    let way = if IS_PUT { Way::Put } else { Way::Get };
    // SAFETY: the program's buffers.
    unsafe { transfer(site, ctx, way, Rows::contiguous(dst, src, site.bytes(count)), pe, false) }
}

macro_rules! contiguous {
    ($($name:ident $is_put:literal,)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(site: &Site, ctx: Ctx, dst: usize, src: usize, count: usize, pe: c_int) {
            let (bytes, (far, local)) = (site.bytes(count), if $is_put { (dst, src) } else { (src, dst) });
            // SAFETY: the program's buffers.
            unsafe {
                match plain(ctx, far, local, bytes, pe) {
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
                // SAFETY: the local side is our own variable.
                unsafe { transfer(site, ctx, Way::Put, Rows::contiguous(dst, &raw const value as usize, size_of::<$ty>()), pe, true) }
            }
            match element(ctx, dst, size_of::<$ty>(), pe) {
                // SAFETY: an aligned word of a peer.
                Some(at) => _ = unsafe { perform::<$ty>(AmoOp::Set, false, at, value.into(), 0) },
                None => slow(site, ctx, dst, value, pe),
            }
        }

        #[unsafe(no_mangle)]
        extern "C" fn $g(site: &Site, ctx: Ctx, src: usize, pe: c_int) -> $ty {
            #[inline(never)]
            extern "C" fn slow(site: &Site, ctx: Ctx, src: usize, pe: c_int) -> $ty {
                let mut value = 0;
                // SAFETY: the local side is our own variable.
                unsafe { transfer(site, ctx, Way::Get, Rows::contiguous(&raw mut value as usize, src, size_of::<$ty>()), pe, true) };
                value
            }
            match element(ctx, src, size_of::<$ty>(), pe) {
                // SAFETY: an aligned word of a peer.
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

/// `count` blocks of `block` elements, whose starts lie a stride of elements apart.
pub fn strided(
    site: &Site,
    [dst, src]: [usize; 2],
    strides: [isize; 2],
    block: usize,
    count: usize,
) -> Rows {
    let [dst_step, src_step] = strides.map(|stride| stride.saturating_mul(site.size as isize));
    if count > 1 && strides[0].unsigned_abs() < block {
        site.fail(invalid(format!(
            "a destination stride of {} is less than a block of {block}",
            strides[0]
        )));
    }
    Rows { dst, dst_step, src, src_step, bytes: site.bytes(block), count }
}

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
    let rows = strided(site, [dst, src], [dst_stride, src_stride], block, count);
    // SAFETY: the program's buffers.
    unsafe { transfer(site, ctx, if is_put { Way::Put } else { Way::Get }, rows, pe, false) }
}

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
        let (word, signal) = (runtime.word(ctx, word, size_of::<u64>(), pe)?, signal(op, value)?);
        // SAFETY: the program's buffers, and a symmetric word.
        unsafe {
            let path = runtime.start(
                ctx,
                Way::Put,
                Rows::contiguous(dst, src, site.bytes(count)),
                pe,
                false,
            )?;
            runtime.pe.signal(&path, word, signal)
        }
    })
}
