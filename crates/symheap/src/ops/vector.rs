//! Loops over arrays, with the vector instructions that the processor turns out to have.

use std::marker::PhantomData;
use std::sync::LazyLock;

use num_complex::Complex;
use symheap_device::abi::Code;
use symheap_device::{Number, f16};

pub trait Operation {
    type Element: Copy;
    fn apply(a: Self::Element, b: Self::Element) -> Self::Element;
}

pub struct Numbers<T, const CODE: u32>(PhantomData<T>);

/// `T` is its own wide type.
impl<T: Number, const CODE: u32> Operation for Numbers<T, CODE> {
    type Element = T;

    #[inline(always)]
    fn apply(a: T, b: T) -> T {
        let code = Code::from_code(CODE).expect("the number of a code");
        T::narrow(T::combine(code, a.widen(), b.widen()))
    }
}

pub struct Complexes<T, const SUM: bool>(PhantomData<T>);

impl<T: Copy, const SUM: bool> Operation for Complexes<T, SUM>
where
    Complex<T>: std::ops::Add<Output = Complex<T>> + std::ops::Mul<Output = Complex<T>>,
{
    type Element = Complex<T>;

    #[inline(always)]
    fn apply(a: Complex<T>, b: Complex<T>) -> Complex<T> {
        if SUM { a + b } else { a * b }
    }
}

/// Calls `body`, which must be inlined, with each index below `len`.
#[inline(always)]
fn each(len: usize, body: impl Fn(usize)) {
    struct Loop<F>(usize, F);
    impl<F: Fn(usize)> pulp::WithSimd for Loop<F> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) {
            for i in 0..self.0 {
                self.1(i);
            }
        }
    }
    static BEST: LazyLock<pulp::Arch> = LazyLock::new(pulp::Arch::new);
    if len == 1 { body(0) } else { BEST.dispatch(Loop(len, body)) }
}

/// A [`Combine`](super::Combine).
pub unsafe extern "C" fn combine<O: Operation>(out: usize, a: usize, b: usize, len: usize) {
    let [out, a, b] = [out, a, b].map(|at| at as *mut O::Element);
    // SAFETY: each array has `len` elements.
    each(
        len,
        #[inline(always)]
        move |i| unsafe {
            out.add(i)
                .write_unaligned(O::apply(a.add(i).read_unaligned(), b.add(i).read_unaligned()));
        },
    );
}

/// Converts `len` elements from `T` to its wide type if `WIDEN`, and otherwise back.
///
/// # Safety
/// Both arrays have that many.
pub unsafe fn convert<T: Number, const WIDEN: bool>(out: usize, from: usize, len: usize) {
    let (narrow, wide) = if WIDEN { (from, out) } else { (out, from) };
    let (narrow, wide) = (narrow as *mut T, wide as *mut T::Wide);
    // SAFETY: the caller's contract.
    each(
        len,
        #[inline(always)]
        move |i| unsafe {
            if WIDEN {
                wide.add(i).write_unaligned(narrow.add(i).read_unaligned().widen());
            } else {
                narrow.add(i).write_unaligned(T::narrow(wide.add(i).read_unaligned()));
            }
        },
    );
}

/// [`convert`] for `f16`, which compilers do not vectorise.
///
/// # Safety
/// As for that.
pub unsafe fn convert_f16<const WIDEN: bool>(out: usize, from: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "f16c,avx")]
    unsafe fn by_eights<const WIDEN: bool>(out: usize, from: usize, len: usize) {
        use std::arch::x86_64::*;
        for i in (0..len).step_by(8) {
            // SAFETY: the caller's contract.
            unsafe {
                if WIDEN {
                    _mm256_storeu_ps(
                        (out + 4 * i) as _,
                        _mm256_cvtph_ps(_mm_loadu_si128((from + 2 * i) as _)),
                    );
                } else {
                    let values = _mm256_loadu_ps((from + 4 * i) as _);
                    _mm_storeu_si128(
                        (out + 2 * i) as _,
                        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values),
                    );
                }
            }
        }
    }
    let [out_size, from_size] = if WIDEN { [4, 2] } else { [2, 4] };
    // SAFETY: the caller's contract, and the processor has the instructions.
    unsafe {
        let done = cfg_select! {
            target_arch = "x86_64" => {{
                let has = is_x86_feature_detected!("f16c") && is_x86_feature_detected!("avx");
                has.then(|| by_eights::<WIDEN>(out, from, len / 8 * 8)).map_or(0, |()| len / 8 * 8)
            }}
            _ => { 0 }
        };
        convert::<f16, WIDEN>(out + done * out_size, from + done * from_size, len - done);
    }
}
