//! Element-wise reduction of arrays on the CPU.

mod register;
mod vector;

use std::mem::MaybeUninit;
use std::ops::Div;

use symheap_device::abi::{Code, DataType, Spread};
use symheap_device::{Number, bf16, for_dtype};

use super::{host_copy, host_zero};
use vector::{Complexes, Numbers, convert, convert_f16};

/// Writes `a[i]` combined with `b[i]` to `out[i]` for each `i` below `len`. `out` overlaps neither
/// input. A race with a peer can tear a value, but does nothing worse.
pub type Combine = unsafe extern "C" fn(out: usize, a: usize, b: usize, len: usize);

/// Converts `len` elements.
type Convert = unsafe fn(out: usize, from: usize, len: usize);

/// A reduction operator for one element type.
#[derive(Clone, Copy)]
pub struct ReduceOp {
    /// The size of an element.
    pub(crate) size: usize,
    /// Identifies the type and the operator. It is the same on all PEs.
    pub(crate) number: u32,
    combine: Combine,
    /// Conversions to and from `f32`, for the types that accumulate in it.
    convert: Option<&'static [Convert; 2]>,
}

/// Names for the types that are not a [`DataType`], numbered after those.
const OTHERS: [&str; 3] = ["complex f32", "complex f64", "long double"];
const KINDS: u32 = DataType::F64 as u32 + 1;
/// The bit that tells an average's number from a sum's.
const AVERAGE: u32 = 0x80;

impl ReduceOp {
    /// The operator `code` for elements of type `kind`. A bitwise operator needs an integer type.
    #[inline(always)]
    pub fn new(kind: DataType, code: Code) -> Self {
        fn combine<T: Number>(code: Code) -> Combine {
            macro_rules! by_code {
                ($($code:ident)*) => {
                    match code { $(Code::$code => vector::combine::<Numbers<T, { Code::$code as u32 }>>,)* }
                };
            }
            by_code!(Sum Prod Min Max And Or Xor)
        }
        Self {
            size: for_dtype!(kind, |T| size_of::<T>()),
            number: (kind as u32) << 8 | code as u32,
            combine: for_dtype!(kind, |T| combine::<<T as Number>::Wide>(code)),
            convert: match kind {
                DataType::F16 => Some(&[convert_f16::<true>, convert_f16::<false>]),
                DataType::Bf16 => Some(&[convert::<bf16, true>, convert::<bf16, false>]),
                _ => None,
            },
        }
    }

    /// The sum divided by the number of members. A collective refuses it unless `kind` is a float.
    #[inline]
    pub fn average(kind: DataType) -> Self {
        let sum = Self::new(kind, Code::Sum);
        Self { number: sum.number | AVERAGE, ..sum }
    }

    /// The operator `code` for bools, which are bytes that hold 0 or 1.
    #[inline]
    pub fn logical(code: Code) -> Self {
        let code = match code {
            Code::Sum | Code::Max | Code::Or => Code::Max,
            Code::Prod | Code::Min | Code::And => Code::Min,
            Code::Xor => Code::Xor,
        };
        Self::new(DataType::U8, code)
    }

    /// The operator that has this `number`, if kernels implement it.
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        let kind = DataType::from_code(number >> 8)?;
        Some(match number & AVERAGE {
            0 => Self::new(kind, Code::from_code(number & 0xff)?),
            _ => Self::average(kind),
        })
    }

    /// The type and the operator, if kernels implement them too.
    #[inline]
    pub(crate) fn native(&self) -> Option<(DataType, Code)> {
        DataType::from_code(self.number >> 8).zip(Code::from_code(self.number % AVERAGE))
    }

    /// Whether the sum is divided by the team's size before it is rounded to the element's type.
    #[inline]
    pub(crate) fn averages(&self) -> bool {
        self.number & AVERAGE != 0
    }

    /// Whether the elements are real floating-point numbers of a type that kernels have.
    #[inline]
    pub(crate) fn is_of_floats(&self) -> bool {
        use DataType::{Bf16, F16, F32, F64};
        matches!(self.native(), Some((F16 | Bf16 | F32 | F64, _)))
    }

    /// The sum or the product of complex numbers, of `f64`s if `double`.
    pub fn complex(double: bool, code: Code) -> Self {
        let combine = match (double, code == Code::Sum) {
            (false, true) => vector::combine::<Complexes<f32, true>>,
            (false, false) => vector::combine::<Complexes<f32, false>>,
            (true, true) => vector::combine::<Complexes<f64, true>>,
            (true, false) => vector::combine::<Complexes<f64, false>>,
        };
        Self::other(double.into(), 8 << usize::from(double), code, combine)
    }

    /// An operator for C's `long double`. Rust lacks that type, so C supplies `combine`.
    pub fn long_double(code: Code, combine: Combine) -> Self {
        Self::other(2, 16, code, combine)
    }

    fn other(index: u32, size: usize, code: Code, combine: Combine) -> Self {
        Self { size, number: (KINDS + index) << 8 | code as u32, combine, convert: None }
    }

    /// The operator that combines partial results, in the type in which those accumulate. For an
    /// average it is the sum.
    pub(crate) fn wide(&self) -> Self {
        self.native().map_or(*self, |(kind, code)| {
            Self::new(if self.convert.is_some() { DataType::F32 } else { kind }, code)
        })
    }

    /// For an average, divides the `len` [wide](Self::wide) sums at `at` by the number of `members`.
    ///
    /// # Safety
    /// `at` is an aligned and writable array of `len` wide elements.
    #[inline]
    pub(crate) unsafe fn finish(&self, at: usize, len: usize, members: usize) {
        #[inline(never)]
        unsafe fn divide<T: Copy + Div<Output = T>>(sums: *mut T, len: usize, by: impl Fn() -> T) {
            // SAFETY: the array has `len` elements of this type, as `finish` requires.
            (0..len).for_each(|i| unsafe { sums.add(i).write(sums.add(i).read() / by()) });
        }
        // SAFETY: the array is valid, as this function requires. Floats of 8 bytes accumulate in
        // `f64`, and the others in `f32`.
        unsafe {
            match self.size {
                _ if !self.averages() || members == 1 => {}
                8 => divide(at as *mut f64, len, move || members as f64),
                _ => divide(at as *mut f32, len, move || members as f32),
            }
        }
    }

    /// Converts `len` elements to the type of [`wide`](Self::wide), or `back` from it.
    ///
    /// # Safety
    /// `out` and `from` are aligned arrays of `len` elements that do not overlap.
    pub(crate) unsafe fn convert(&self, back: bool, out: usize, from: usize, len: usize) {
        // SAFETY: both arrays have `len` elements and do not overlap, as this function requires.
        unsafe {
            match self.convert {
                Some(ways) => ways[usize::from(back)](out, from, len),
                None => host_copy(out, from, len * self.size),
            }
        }
    }

    pub(crate) fn describe(number: u32) -> String {
        let other =
            || OTHERS.get((number >> 8).wrapping_sub(KINDS) as usize).unwrap_or(&"?").to_string();
        let kind = DataType::from_code(number >> 8).map_or_else(other, |kind| kind.name().into());
        let code = Code::from_code(number & 0xff).map_or("?", Code::name);
        let code = if number & AVERAGE == 0 { code } else { "average" };
        format!("{code} of {kind}").to_lowercase()
    }

    /// Reduces the `bytes` at `source(k)` for each rank `k`, in rank order. `ranks` is the number
    /// of members and this PE's rank. The results go to `dest(k)` as `spread` says.
    ///
    /// # Safety
    /// The ranges are mapped and aligned. Each destination either is a source or overlaps none.
    #[inline]
    pub(crate) unsafe fn fold(
        &self,
        ranks: (usize, usize),
        spread: Spread,
        bytes: usize,
        source: impl Fn(usize) -> usize,
        dest: impl Fn(usize) -> usize,
    ) {
        // SAFETY: the ranges are valid, as this function requires, and the piece size is a multiple
        // of 64. Pieces of this size stay in the L1 cache beside a source's and a destination's.
        unsafe { self.fold_by::<8192>(ranks, spread, bytes, source, dest) }
    }

    /// Like [`fold`](Self::fold), with accumulators of `PIECE` bytes on the stack.
    ///
    /// # Safety
    /// As for [`fold`](Self::fold), and `PIECE` is a multiple of 64.
    #[inline(always)]
    pub(crate) unsafe fn fold_by<const PIECE: usize>(
        &self,
        (members, own): (usize, usize),
        spread: Spread,
        bytes: usize,
        source: impl Fn(usize) -> usize,
        dest: impl Fn(usize) -> usize,
    ) {
        #[repr(align(64))]
        struct Buffer<const N: usize>(#[allow(dead_code)] MaybeUninit<[u8; N]>);
        let mut buffers = [const { Buffer::<PIECE>(MaybeUninit::uninit()) }; 3];
        let [even, odd, widened] =
            buffers.each_mut().map(|buffer| std::ptr::from_mut(buffer) as usize);
        let step = if self.convert.is_some() { PIECE / 2 } else { PIECE };
        for offset in (0..bytes).step_by(step) {
            // SAFETY: the ranges are mapped and aligned, as this function requires, and a piece fits a
            // buffer. Each member's source is read before its destination is written.
            unsafe {
                let piece = step.min(bytes - offset);
                let len = piece >> self.size.trailing_zeros();
                let store = |k: usize, total: usize| match self.convert {
                    Some([_, narrow]) => narrow(dest(k) + offset, total, len),
                    None if dest(k) + offset == total => {}
                    None => host_copy(dest(k) + offset, total, piece),
                };
                let is_scan = matches!(spread, Spread::Inclusive | Spread::Exclusive);
                let mut total = 0;
                for k in 0..members {
                    let (before, mut value) = (total, source(k) + offset);
                    let is_last = k + 1 == members
                        && !is_scan
                        && self.convert.is_none()
                        && ![before, value].contains(&(dest(own) + offset));
                    total = if is_last { dest(own) + offset } else { [even, odd][k % 2] };
                    if let Some([widen, _]) = self.convert {
                        let to = if k == 0 { total } else { widened };
                        widen(to, value, len);
                        value = to;
                    }
                    match k {
                        0 if is_scan && value != total => host_copy(total, value, piece),
                        0 => total = value,
                        _ => (self.combine)(total, before, value, len),
                    }
                    match spread {
                        Spread::Inclusive => store(k, total),
                        Spread::Exclusive if k == 0 => host_zero(dest(0) + offset, piece),
                        Spread::Exclusive => store(k, before),
                        _ => {}
                    }
                }
                // With several members, the total is in a buffer or a destination, and not in a source.
                self.finish(total, len, members);
                match spread {
                    Spread::All => (0..members).for_each(|k| store(k, total)),
                    Spread::Own => store(own, total),
                    _ => {}
                }
            }
        }
    }
}
