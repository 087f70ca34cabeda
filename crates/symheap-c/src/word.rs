//! Atomics, signals and locks. Values travel as their bits.

use std::ffi::c_int;

use crate::context::{Ctx, DEFAULT};
use crate::direct::element;
use crate::runtime::Runtime;
use crate::site::{Site, signal};
use symheap_core::Result;
use symheap_core::ops::{CopyPath, Word};
use symheap_device::abi::{AmoOp, perform};
use symheap_device::{Number, for_dtype};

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
        for_dtype!(site.kind(), |T| {
            // SAFETY: an aligned symmetric word.
            unsafe {
                runtime.pe.update(
                    site.update(),
                    site.blocks,
                    word,
                    [value, expected].map(T::from_word),
                )
            }
            .map(T::to_word)
        })
    })
}

macro_rules! unsigned {
    ($($name:ident $ty:ty,)*) => {$(
        /// The same for an operation that only the size matters to.
        #[unsafe(no_mangle)]
        extern "C" fn $name(site: &Site, ctx: Ctx, at: usize, value: u64, expected: u64, pe: c_int) -> u64 {
            match element(ctx, at, size_of::<$ty>(), pe) {
                // SAFETY: an aligned word of a peer.
                Some(at) if site.op == AmoOp::Add as u32 => unsafe { perform::<$ty>(AmoOp::Add, true, at, value, 0) },
                // SAFETY: likewise.
                Some(at) => unsafe { perform::<$ty>(site.update(), true, at, value, expected) },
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
        let word = runtime.word(ctx, at, size_of::<u64>(), pe)?;
        // SAFETY: an aligned symmetric word.
        unsafe { runtime.pe.signal(&CopyPath::Cpu, word, signal(op, value)?) }
    })
}

/// Gives the program the `value` that an `_nbi` atomic fetched, in any memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_deliver(site: &Site, to: usize, value: usize) {
    site.run(|runtime| {
        let path = CopyPath::new(&runtime.pe, runtime.pe.is_on_gpu(to))?;
        // SAFETY: both are elements of the program.
        unsafe { path.copy(to, value, site.size as usize) }.and_then(|()| path.finish())
    })
}

impl Runtime {
    /// A lock is kept by the first PE that has it.
    fn lock(&self, at: usize) -> Result<Word> {
        let keeper = self.block_at(at).map_or(0, |block| block.members.first());
        self.word(DEFAULT, at, size_of::<u64>(), keeper as c_int)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_set_lock(site: &Site, at: usize) {
    // SAFETY: an aligned symmetric word.
    site.run(|runtime| unsafe { runtime.pe.set_lock(runtime.lock(at)?) })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_test_lock(site: &Site, at: usize) -> c_int {
    // SAFETY: an aligned symmetric word.
    (!site.run(|runtime| unsafe { runtime.pe.try_lock(runtime.lock(at)?) })).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_clear_lock(site: &Site, at: usize) {
    // SAFETY: an aligned symmetric word.
    site.run(|runtime| unsafe { runtime.pe.clear_lock(runtime.lock(at)?) })
}
