//! Atomics, signals and locks. Values are passed as their bits in a `u64`.

use std::ffi::c_int;

use symheap_abi::{CTX_DEFAULT, Ctx};
use symheap_core::Result;
use symheap_core::ops::{CopyPath, Word};
use symheap_device::abi::{AmoOp, perform};
use symheap_device::{Number, for_dtype};

use crate::site::Site;
use crate::state::direct::element;
use crate::state::runtime::Runtime;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn symheap_atomic(
    site: &Site,
    ctx: Ctx,
    at: usize,
    value: u64,
    expected: u64,
    pe: c_int,
) -> u64 {
    site.run(|runtime| {
        let word = runtime.word(ctx, at, site.size as usize, pe)?;
        for_dtype!(site.dtype(), |T| {
            let operands = [value, expected].map(T::from_word);
            // SAFETY: the word has been resolved, so it is aligned and mapped on its PE.
            unsafe { runtime.pe.amo(site.amo_op(), site.blocks, word, operands) }.map(T::to_word)
        })
    })
}

macro_rules! unsigned {
    ($($name:ident $ty:ty,)*) => {$(
        /// The fast path of [`symheap_atomic`], for operations that depend only on the word's size.
        #[unsafe(no_mangle)]
        extern "C" fn $name(site: &Site, ctx: Ctx, at: usize, value: u64, expected: u64, pe: c_int) -> u64 {
            match element(ctx, at, size_of::<$ty>(), pe) {
                // SAFETY: `element` returns only aligned addresses in a peer's mapped memory.
                Some(at) if site.op == AmoOp::Add as u32 => unsafe { perform::<$ty>(AmoOp::Add, true, at, value, 0) },
                // SAFETY: `element` returns only aligned addresses in a peer's mapped memory.
                Some(at) => unsafe { perform::<$ty>(site.amo_op(), true, at, value, expected) },
                None => symheap_atomic(site, ctx, at, value, expected, pe),
            }
        }
    )*};
}

unsigned! {
    symheap_atomic4 u32,
    symheap_atomic8 u64,
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_signal(
    site: &Site,
    ctx: Ctx,
    at: usize,
    value: u64,
    op: c_int,
    pe: c_int,
) {
    site.run(|runtime| {
        let (word, signal) = runtime.signal(ctx, at, value, op, pe)?;
        // SAFETY: the word has been resolved, so it is aligned and mapped on its PE.
        unsafe { runtime.pe.signal(&CopyPath::Cpu, word, signal) }
    })
}

/// Copies the result of an `_nbi` atomic from `value` to `to`, which may be in GPU memory.
///
/// # Safety
/// Both addresses are valid for one element of the site's type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_deliver(site: &Site, to: usize, value: usize) {
    site.run(|runtime| {
        let path = CopyPath::new(&runtime.pe, runtime.pe.is_on_gpu(to))?;
        // SAFETY: both are valid for one element, as this function requires, and the copy is waited
        // for.
        unsafe { path.copy(to, value, site.size as usize) }.and_then(|()| path.finish())
    })
}

impl Runtime {
    /// Resolves a lock. Its word is on the lowest PE that has it.
    fn lock_word(&self, at: usize) -> Result<Word> {
        let home = self.block_at(at).map_or(0, |block| block.members.first());
        self.word(CTX_DEFAULT, at, size_of::<u64>(), home as c_int)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_set_lock(site: &Site, at: usize) {
    // SAFETY: the word has been resolved, so it is aligned and mapped on its PE.
    site.run(|runtime| unsafe { runtime.pe.set_lock(runtime.lock_word(at)?) })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_test_lock(site: &Site, at: usize) -> c_int {
    // SAFETY: the word has been resolved, so it is aligned and mapped on its PE.
    (!site.run(|runtime| unsafe { runtime.pe.try_lock(runtime.lock_word(at)?) })).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_clear_lock(site: &Site, at: usize) {
    // SAFETY: the word has been resolved, so it is aligned and mapped on its PE.
    site.run(|runtime| unsafe { runtime.pe.clear_lock(runtime.lock_word(at)?) })
}
