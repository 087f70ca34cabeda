//! CPU copies of memory that another PE may be using. A race can tear a value, but does nothing
//! worse.
//!
//! Rust makes a race on plain accesses undefined. So each access here is atomic or is assembly: our
//! own, or the C library's behind a pointer that the compiler cannot see through.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

/// From this size on, a copy picks its loop by the processor.
const LONG: usize = 8 << 10;

/// Copies `bytes`. An aligned word is stored once: `memmove` would store it twice, which could undo
/// what a waiting peer did next.
///
/// # Safety
/// Both ranges are mapped, and no reference that is in use points at `dst`.
#[inline(always)]
pub unsafe fn host_copy(dst: usize, src: usize, bytes: usize) {
    macro_rules! word {
        ($atomic:ident) => {{
            let value = $atomic::from_ptr(src as _).load(Ordering::Acquire);
            $atomic::from_ptr(dst as _).store(value, Ordering::Relaxed)
        }};
    }
    let aligned = (dst | src) & bytes.wrapping_sub(1) == 0;
    // SAFETY: both ranges are mapped and `dst` is free of references, as this function requires.
    // The atomics are aligned.
    unsafe {
        match bytes {
            8 if aligned => word!(AtomicU64),
            4 if aligned => word!(AtomicU32),
            2 if aligned => word!(AtomicU16),
            1 => word!(AtomicU8),
            LONG.. => long_copy(dst, src, bytes),
            _ => memmove(dst, src, bytes),
        }
    }
}

/// # Safety
/// As for [`host_copy`].
#[inline(always)]
unsafe fn memmove(dst: usize, src: usize, bytes: usize) {
    // The compiler cannot see which function this is, so it assumes nothing.
    static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memmove;
    // SAFETY: both ranges are mapped and `dst` is free of references, as this function requires.
    unsafe { (&raw const COPY).read_volatile()(dst as _, src as _, bytes) };
}

/// # Safety
/// As for [`host_copy`], and `bytes` is at least [`LONG`].
#[inline(never)]
unsafe fn long_copy(dst: usize, src: usize, bytes: usize) {
    // SAFETY: the ranges are valid, as this function requires. `avx2::copy` runs only if they are
    // apart and `SHORTEST` has found AVX2.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if dst.abs_diff(src) >= bytes && bytes >= *avx2::SHORTEST {
            return avx2::copy(dst, src, bytes);
        }
        memmove(dst, src, bytes)
    }
}

/// A faster long copy for x86-64. glibc sends copies through the cache that are far larger than a
/// core's share of it. On AMD processors it also copies backwards between equally aligned buffers,
/// which symmetric ones are.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::asm;
    use std::sync::LazyLock;

    /// The size from which [`copy`] beats glibc's on this processor.
    pub static SHORTEST: LazyLock<usize> =
        LazyLock::new(|| match &std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() {
            _ if !is_x86_feature_detected!("avx2") => usize::MAX,
            b"Auth" => super::LONG,
            _ => BYPASS_CACHE,
        });

    /// Half of the last-level cache of one AMD core complex. Larger copies use non-temporal stores.
    const BYPASS_CACHE: usize = 16 << 20;

    /// # Safety
    /// As for [`host_copy`](super::host_copy). The ranges do not overlap and have at least
    /// [`LONG`](super::LONG) bytes, and the processor has AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(dst: usize, src: usize, bytes: usize) {
        let head = dst.wrapping_neg() % 64;
        // Two streams keep more cache lines in flight than one, especially if they are half a page
        // out of step.
        let half = match (bytes - head) / 128 * 64 {
            half @ 0x8000.. => (half - 2048) / 4096 * 4096 + 2048,
            half => half,
        };
        let body = 2 * half;
        macro_rules! lines {
            ($store:literal, $last:literal) => {
                asm!(
                    "2:",
                    "vmovdqu {a}, [{src} + {i}]",
                    "vmovdqu {b}, [{src} + {i} + 32]",
                    "vmovdqu {c}, [{far_src} + {i}]",
                    "vmovdqu {d}, [{far_src} + {i} + 32]",
                    concat!($store, " [{dst} + {i}], {a}"),
                    concat!($store, " [{dst} + {i} + 32], {b}"),
                    concat!($store, " [{far_dst} + {i}], {c}"),
                    concat!($store, " [{far_dst} + {i} + 32], {d}"),
                    "add {i}, 64",
                    "jnz 2b",
                    $last,
                    src = in(reg) src + head + half, dst = in(reg) dst + head + half,
                    far_src = in(reg) src + head + body, far_dst = in(reg) dst + head + body,
                    i = inout(reg) half.wrapping_neg() => _,
                    a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,
                    options(nostack),
                )
            };
        }
        // SAFETY: both ranges are valid and apart, as this function requires. The loop covers whole
        // pairs of cache lines within them, aligned in `dst`.
        unsafe {
            if bytes < BYPASS_CACHE {
                lines!("vmovdqa", "")
            } else {
                // Non-temporal stores are not ordered with earlier or later stores, so fence on
                // both sides.
                std::arch::x86_64::_mm_sfence();
                lines!("vmovntdq", "sfence")
            }
            std::arch::x86_64::_mm256_zeroupper();
            for (offset, edge) in [(0, head), (head + body, bytes - head - body)] {
                super::memmove(dst + offset, src + offset, edge);
            }
        }
    }
}

/// Copies `bytes` at `src` to each of `dsts`, in pieces that stay in the L1 cache after the first
/// read.
///
/// # Safety
/// As for [`host_copy`], and no two of the ranges overlap.
pub unsafe fn copy_to_each(dsts: impl Iterator<Item = usize> + Clone, src: usize, bytes: usize) {
    for offset in (0..bytes).step_by(LONG) {
        // SAFETY: the piece is within both ranges, which are mapped and free of references, as this
        // function requires.
        dsts.clone().for_each(|dst| unsafe {
            host_copy(dst + offset, src + offset, LONG.min(bytes - offset))
        });
    }
}

/// Zeroes `bytes` at `dst`.
///
/// # Safety
/// The range is mapped, and no reference that is in use points at it.
pub unsafe fn host_zero(dst: usize, bytes: usize) {
    static FILL: unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void = libc::memset;
    // SAFETY: the range is mapped and free of references, as this function requires.
    unsafe { (&raw const FILL).read_volatile()(dst as _, 0, bytes) };
}
