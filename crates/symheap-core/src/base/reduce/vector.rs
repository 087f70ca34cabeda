//! Loops over arrays, with the widest vector instructions that the processor has at run time.
//!
//! A peer may be writing the arrays, so they are accessed only through [`Register`]s.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use num_complex::Complex;
use symheap_device::abi::Code;
use symheap_device::{Number, f16};

use super::register::{Register, Vector};

pub trait Operation {
    type Element: Copy;
    fn apply(a: Self::Element, b: Self::Element) -> Self::Element;
}

pub struct Numbers<T, const CODE: u32>(PhantomData<T>);

/// `T` must be its own accumulator type, so not a 16-bit float.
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

/// An element-wise map: element `i` of `out` is computed from element `i` of each of `inputs`.
///
/// The arrays are *valid* for input type `A` and output type `B` if all have `len` mapped elements,
/// `out` overlaps no input, and any bits are an `A`. The sizes of `A` and `B` are powers of two up
/// to 16, and differ by a factor of 2 at most.
#[derive(Clone, Copy)]
struct Arrays<const N: usize> {
    out: usize,
    inputs: [usize; N],
    len: usize,
}

impl<const N: usize> Arrays<N> {
    /// Computes each element with `body`, which must be inlined.
    ///
    /// # Safety
    /// The arrays are valid.
    #[inline(always)]
    unsafe fn map<A: Copy, B: Copy>(self, body: impl Fn([A; N]) -> B) {
        let size = size_of::<A>().min(size_of::<B>());
        // SAFETY: the arrays are valid, as this function requires, and each arm picks a register
        // that they fill.
        unsafe {
            match size {
                _ if self.len * size >= size_of::<Vector>() => self.by_vectors(body),
                16 => {}
                1 => self.by::<u8, false, _, _>(body),
                2 => self.by::<u16, false, _, _>(body),
                4 => self.by::<u32, false, _, _>(body),
                _ => self.by::<u64, false, _, _>(body),
            }
        }
    }

    /// Picks the widest vector. It is not inlined, so that a single element needs no stack frame.
    ///
    /// # Safety
    /// The arrays are valid, and fill a [`Vector`].
    #[inline(never)]
    unsafe fn by_vectors<A: Copy, B: Copy>(self, body: impl Fn([A; N]) -> B) {
        // SAFETY: the arrays are valid, and each arm has checked that they fill its register and
        // that the processor has it.
        unsafe {
            match self.len * size_of::<A>().min(size_of::<B>()) {
                #[cfg(target_arch = "x86_64")]
                64.. if is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq") =>
                {
                    self.by_avx512(body)
                }
                #[cfg(target_arch = "x86_64")]
                32.. if is_x86_feature_detected!("avx2") => self.by_avx2(body),
                _ => self.by::<Vector, true, _, _>(body),
            }
        }
    }

    /// # Safety
    /// The arrays are valid and fill 32 bytes, and the processor has AVX2.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn by_avx2<A: Copy, B: Copy>(self, body: impl Fn([A; N]) -> B) {
        // SAFETY: the arrays are valid and fill 32 bytes, and the processor has AVX2, as this
        // function requires.
        unsafe { self.by::<std::arch::x86_64::__m256i, true, _, _>(body) }
    }

    /// # Safety
    /// The arrays are valid and fill 64 bytes, and the processor has AVX-512.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn by_avx512<A: Copy, B: Copy>(self, body: impl Fn([A; N]) -> B) {
        // SAFETY: the arrays are valid and fill 64 bytes, and the processor has AVX-512, as this
        // function requires.
        unsafe { self.by::<std::arch::x86_64::__m512i, true, _, _>(body) }
    }

    /// Maps one register of the smaller type at a time. The last step ends at the last element, and
    /// so may repeat some. The compiler unrolls no loop that has assembly, so this does it by hand
    /// if `UNROLLS`.
    ///
    /// # Safety
    /// The arrays are valid and fill an `R`, which the processor has.
    #[inline(always)]
    unsafe fn by<R: Register, const UNROLLS: bool, A: Copy, B: Copy>(
        self,
        body: impl Fn([A; N]) -> B,
    ) {
        let lanes = (size_of::<R>() / size_of::<A>().min(size_of::<B>())).max(1);
        let mut first = 0;
        // SAFETY: each step ends at or before the last element.
        unsafe {
            while UNROLLS && first + 4 * lanes <= self.len {
                self.step::<R, _, _>(first, 0, lanes, &body);
                self.step::<R, _, _>(first, 1, lanes, &body);
                self.step::<R, _, _>(first, 2, lanes, &body);
                self.step::<R, _, _>(first, 3, lanes, &body);
                first += 4 * lanes;
            }
            while first < self.len {
                self.step::<R, _, _>(first.min(self.len - lanes), 0, lanes, &body);
                first += lanes;
            }
        }
    }

    /// Maps the `k`th run of `lanes` elements after element `first`. A run fills one or two
    /// registers.
    ///
    /// # Safety
    /// The arrays are valid and contain that run, and the processor has `R`.
    #[inline(always)]
    unsafe fn step<R: Register, A: Copy, B: Copy>(
        self,
        first: usize,
        k: usize,
        lanes: usize,
        body: &impl Fn([A; N]) -> B,
    ) {
        let (mut inputs, mut out) =
            ([[MaybeUninit::<R>::uninit(); 2]; N], [MaybeUninit::<R>::uninit(); 2]);
        let registers = |size: usize| lanes * size / size_of::<R>();
        let (loads, stores) = (registers(size_of::<A>()), registers(size_of::<B>()));
        // SAFETY: the lanes are in the arrays, and each register is filled before it is read.
        unsafe {
            for (input, at) in inputs.iter_mut().zip(self.inputs) {
                for (i, register) in input[..loads].iter_mut().enumerate() {
                    register.write(R::load_nth(at + first * size_of::<A>(), k * loads + i));
                }
            }
            for lane in 0..lanes {
                let operands = std::array::from_fn(|n| {
                    inputs[n].as_ptr().cast::<A>().add(lane).read_unaligned()
                });
                out.as_mut_ptr().cast::<B>().add(lane).write_unaligned(body(operands));
            }
            for (i, register) in out[..stores].iter().enumerate() {
                register.assume_init().store_nth(self.out + first * size_of::<B>(), k * stores + i);
            }
        }
    }
}

/// The [`Combine`](super::Combine) function for the operation `O`.
///
/// # Safety
/// All three arrays have `len` mapped elements, and `out` overlaps neither input.
pub unsafe extern "C" fn combine<O: Operation>(out: usize, a: usize, b: usize, len: usize) {
    // SAFETY: each array has `len` elements, which are numbers, and `out` is apart from the others.
    unsafe {
        Arrays { out, inputs: [a, b], len }.map(
            #[inline(always)]
            |[a, b]| O::apply(a, b),
        )
    }
}

/// Converts `len` elements from `T` to its wide type if `WIDEN`, and otherwise back.
///
/// # Safety
/// Both arrays have that many, and are apart.
pub unsafe fn convert<T: Number, const WIDEN: bool>(out: usize, from: usize, len: usize) {
    let arrays = Arrays { out, inputs: [from], len };
    // SAFETY: the arrays are as this function requires, and their elements are numbers.
    unsafe {
        if WIDEN {
            arrays.map(|[value]: [T; 1]| value.widen())
        } else {
            arrays.map(|[value]| T::narrow(value))
        }
    }
}

/// Like [`convert`] for `f16`, which compilers do not vectorise.
///
/// # Safety
/// Both arrays have `len` elements, and do not overlap.
pub unsafe fn convert_f16<const WIDEN: bool>(out: usize, from: usize, len: usize) {
    /// # Safety
    /// As for [`convert_f16`]. `len` is a multiple of 16, and the processor has F16C and AVX.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "f16c,avx")]
    unsafe fn by_sixteens<const WIDEN: bool>(out: usize, from: usize, len: usize) {
        use std::arch::x86_64::*;
        for i in (0..len).step_by(16) {
            // SAFETY: these 16 elements are in both arrays, and the processor has the registers.
            unsafe {
                if WIDEN {
                    let values = __m256i::load::<0>(from + 2 * i);
                    let halves =
                        [_mm256_castsi256_si128(values), _mm256_extractf128_si256::<1>(values)];
                    for (n, half) in halves.into_iter().enumerate() {
                        _mm256_castps_si256(_mm256_cvtph_ps(half)).store_nth(out + 4 * i, n);
                    }
                } else {
                    let half = |n| {
                        let values = _mm256_castsi256_ps(__m256i::load_nth(from + 4 * i, n));
                        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)
                    };
                    _mm256_set_m128i(half(1), half(0)).store::<0>(out + 2 * i);
                }
            }
        }
    }
    let [out_size, from_size] = if WIDEN { [4, 2] } else { [2, 4] };
    // SAFETY: both arrays have `len` elements, as this function requires. `by_sixteens` runs only
    // if the processor has F16C and AVX.
    unsafe {
        let done = cfg_select! {
            target_arch = "x86_64" => {{
                let has = is_x86_feature_detected!("f16c") && is_x86_feature_detected!("avx");
                has.then(|| by_sixteens::<WIDEN>(out, from, len / 16 * 16)).map_or(0, |()| len / 16 * 16)
            }}
            _ => { 0 }
        };
        convert::<f16, WIDEN>(out + done * out_size, from + done * from_size, len - done);
    }
}
