//! Combining arrays on the CPU.

mod register;
mod vector;

use std::mem::MaybeUninit;

use symheap_device::abi::{Code, DataType, Spread};
use symheap_device::{Number, bf16, for_dtype};

use super::{host_copy, host_zero};
use vector::{Complexes, Numbers, convert, convert_f16};

/// Writes `a[i]` combined with `b[i]` to `out[i]` for each `i` below `len`. `out` is apart from both.
/// A race with a peer tears at worst.
pub type Combine = unsafe extern "C" fn(out: usize, a: usize, b: usize, len: usize);

/// Converts `len` elements.
type Convert = unsafe fn(out: usize, from: usize, len: usize);

/// A type of element with an operator.
#[derive(Clone, Copy)]
pub struct ReduceOp {
    /// Of an element.
    pub(crate) size: usize,
    /// The same on all PEs.
    pub(crate) number: u32,
    /// If kernels have it too.
    pub(crate) native: Option<(DataType, Code)>,
    combine: Combine,
    /// To and from `f32`, for the types that accumulate in it.
    convert: Option<[Convert; 2]>,
}

/// Names for the types that are not a [`DataType`], numbered after those.
const OTHERS: [&str; 3] = ["complex f32", "complex f64", "long double"];
const KINDS: u32 = DataType::F64 as u32 + 1;

impl ReduceOp {
    /// `code` is not a bitwise one if the kind is a float.
    #[inline]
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
            native: Some((kind, code)),
            combine: for_dtype!(kind, |T| combine::<<T as Number>::Wide>(code)),
            convert: match kind {
                DataType::F16 => Some([convert_f16::<true>, convert_f16::<false>]),
                DataType::Bf16 => Some([convert::<bf16, true>, convert::<bf16, false>]),
                _ => None,
            },
        }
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

    /// For C's `long double`, which Rust lacks.
    pub fn long_double(code: Code, combine: Combine) -> Self {
        Self::other(2, 16, code, combine)
    }

    fn other(index: u32, size: usize, code: Code, combine: Combine) -> Self {
        Self {
            size,
            number: (KINDS + index) << 8 | code as u32,
            native: None,
            combine,
            convert: None,
        }
    }

    /// The one for its running totals.
    pub(crate) fn wide(&self) -> Self {
        self.native
            .filter(|_| self.convert.is_some())
            .map_or(*self, |(_, code)| Self::new(DataType::F32, code))
    }

    /// Converts `len` elements to those of [`wide`](Self::wide), or `back`.
    ///
    /// # Safety
    /// Both are that many, aligned and apart.
    pub(crate) unsafe fn convert(&self, back: bool, out: usize, from: usize, len: usize) {
        // SAFETY: the caller's contract.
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
        format!("{code} of {kind}").to_lowercase()
    }

    /// Combines `bytes` at `source(k)` for each `k` below `members`, in that order. The results go
    /// to `dest(k)` as `spread` says, with `own` for this PE's `k`.
    ///
    /// # Safety
    /// The ranges are mapped and aligned. A destination is a source or apart from them all.
    #[inline]
    pub(crate) unsafe fn fold(
        &self,
        ranks: (usize, usize),
        spread: Spread,
        bytes: usize,
        source: impl Fn(usize) -> usize,
        dest: impl Fn(usize) -> usize,
    ) {
        // SAFETY: the caller's contract. With a source's and a destination's, pieces of this size
        // stay in the first cache.
        unsafe { self.fold_by::<8192>(ranks, spread, bytes, source, dest) }
    }

    /// The same, with accumulators of `PIECE` bytes on the stack.
    ///
    /// # Safety
    /// As for [`fold`](Self::fold). A piece is a multiple of 64 bytes.
    #[inline]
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
        // SAFETY: the caller's contract, and a piece fits a buffer. Each member's source is read
        // before its destination is written.
        (0..bytes).step_by(step).for_each(|offset| unsafe {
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
            match spread {
                Spread::All => (0..members).for_each(|k| store(k, total)),
                Spread::Own => store(own, total),
                _ => {}
            }
        });
    }
}
