//! Waits and tests.

use std::ffi::c_int;

use crate::context::DEFAULT;
use crate::runtime::{Runtime, misaligned};
use crate::site::{Site, comparison};
use symheap_core::Result;
use symheap_device::abi::DataType;
use symheap_device::{Condition, Number};

/// Evaluates `$body` with `$T` as the integer of `$kind`, among those named.
macro_rules! for_integer {
    ($kind:expr, [$($name:ident $ty:ty),*], |$T:ident| $body:expr) => {
        match $kind {
            $(DataType::$name => { type $T = $ty; $body })*
            kind => unreachable!("the table has no such wait on {kind:?}"),
        }
    };
}

impl Runtime {
    /// This PE's `count` words at `at`.
    #[inline(always)]
    pub fn own_words(&self, site: &Site, at: usize, count: usize) -> Result<usize> {
        if at & (site.size as usize - 1) != 0 {
            return Err(misaligned(at, site.size as usize));
        }
        Ok(self.remote(DEFAULT, at, site.bytes(count), self.pe.me as c_int)?.at)
    }
}

/// Returns what a wait saw, or whether a test holds.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_watch(site: &Site, at: usize, cmp: c_int, value: u64) -> u64 {
    site.run(|runtime| {
        let (at, cmp) = (runtime.own_words(site, at, 1)?, comparison(cmp)?);
        let seen = for_integer!(site.kind(), [I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64], |T| {
            // SAFETY: an aligned word of this PE.
            unsafe { runtime.pe.watch_one(at, cmp, T::from_word(value), site.blocks) }?.map(T::to_word)
        });
        Ok(if site.blocks { seen.unwrap_or(0) } else { seen.is_some().into() })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_signal_fetch(site: &Site, at: usize) -> u64 {
    // SAFETY: an aligned word of this PE.
    site.run(|runtime| unsafe { runtime.pe.signal_fetch(runtime.own_words(site, at, 1)?) })
}

/// [`Site::op`] of the calls on several words.
const ALL: u32 = 0;
const ANY: u32 = 1;

/// `values` points at one value for each word if `is_vector`, and otherwise at one for all. Only
/// the `_some` calls have `found`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_watch_many(
    site: &Site,
    at: usize,
    count: usize,
    found: *mut usize,
    status: usize,
    cmp: c_int,
    values: usize,
    is_vector: bool,
) -> usize {
    site.run(|runtime @ Runtime { pe, .. }| {
        let at = if count == 0 { 0 } else { runtime.own_words(site, at, count)? };
        let (cmp, status) = (comparison(cmp)?, (status != 0).then_some(status));
        // SAFETY: aligned words of this PE, and the program's arrays, which have an element for each.
        for_integer!(site.kind(), [I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64], |T| unsafe {
            let value = if is_vector { 0 } else { *(values as *const T) };
            let condition = Condition::from_raw_parts((at, count), cmp, value, is_vector.then_some(values), status);
            match site.op {
                ALL => pe.watch_all(condition, site.blocks).map(usize::from),
                ANY => Ok(pe.watch_any(condition, site.blocks)?.unwrap_or(usize::MAX)),
                _ => pe.watch_some(condition, found, site.blocks),
            }
        })
    })
}
