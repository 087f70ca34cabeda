//! Element types and reduction operators.

use core::marker::PhantomData;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::arch;
use crate::sealed::Sealed;

/// Marks words for atomics, signals and waits, so that atomic and plain access never mix.
pub struct Atomic<T>(PhantomData<T>);

/// What a symmetric buffer can hold: any plain data, or [`Atomic`] words.
///
/// # Safety
/// This crate implements it for every type that qualifies. Derive `Element`, or implement
/// [`Pod`], to make a struct an element.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not plain data, so a buffer cannot hold it",
    note = "a struct needs `#[derive(Clone, Copy, symheap::device::Element)]` and `#[repr(C)]`",
    note = "store a `bool` or an enum as an integer, and a tuple as a struct or an array"
)]
pub unsafe trait Element: 'static {
    /// What each element stores.
    type Value: Pod;
}

// SAFETY: an element of plain data is that data.
#[diagnostic::do_not_recommend]
unsafe impl<T: Pod> Element for T {
    type Value = T;
}

// SAFETY: an atomic word is stored as its value.
unsafe impl<T: AtomicNumber> Element for Atomic<T> {
    type Value = T;
}

/// The size of a field of a struct that derives `Element`, which must be plain data.
pub const fn size_of_field<T: Element<Value = T>>() -> usize {
    size_of::<T>()
}

coded! {
    /// The dtype of a [`Number`], for code that handles types as values.
    DataType {
        /// `u8`.
        U8 = "u8",
        /// `i8`.
        I8 = "i8",
        /// `u16`.
        U16 = "u16",
        /// `i16`.
        I16 = "i16",
        /// `u32`.
        U32 = "u32",
        /// `i32`.
        I32 = "i32",
        /// `u64` and `usize`.
        U64 = "u64",
        /// `i64` and `isize`.
        I64 = "i64",
        /// IEEE half precision.
        F16 = "f16",
        /// bfloat16.
        Bf16 = "bf16",
        /// `f32`.
        F32 = "f32",
        /// `f64`.
        F64 = "f64",
    }
}

/// Evaluates `$body` with `$T` as the type of `$dtype`.
#[doc(hidden)]
#[macro_export]
macro_rules! for_dtype {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::for_dtype!($dtype, $T, $body, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32,
            U64 u64, I64 i64, F16 $crate::f16, Bf16 $crate::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $ty:ty),*) => {
        match $dtype {
            $($crate::abi::DataType::$name => { type $T = $ty; $body })*
        }
    };
}

impl DataType {
    /// The size of an element in bytes.
    #[inline(always)]
    pub const fn size(self) -> usize {
        // Each dtype has one hex digit, from the right. A table would cost a load on a GPU.
        0x8422_8844_2211 >> (4 * self as u32) & 0xf
    }
}

/// The types that reductions take: 8- to 64-bit integers, `f16`, `bf16`, `f32` and `f64`.
#[diagnostic::on_unimplemented(
    message = "this operation needs an integer or a float, and `{Self}` is neither",
    note = "to reduce structs or arrays, `cast` the buffer to the type of their fields"
)]
pub trait Number: Pod + Sealed {
    /// The type that a reduction accumulates in: `f32` for `f16` and `bf16`, else `Self`.
    type Wide: Number;
    #[doc(hidden)]
    const DTYPE: DataType;

    /// Converts exactly, in hardware on a GPU.
    fn widen(self) -> Self::Wide;
    /// Rounds to the nearest value, in hardware on a GPU.
    fn narrow(wide: Self::Wide) -> Self;

    /// The value's bits, in the low bytes of a word.
    #[doc(hidden)]
    fn to_word(self) -> u64;
    /// The value whose bits are the low bytes of `word`.
    #[doc(hidden)]
    fn from_word(word: u64) -> Self;
    /// The identity element of `op`.
    #[doc(hidden)]
    fn identity(op: Code) -> Self::Wide;
    /// Applies `op`.
    #[doc(hidden)]
    fn combine(op: Code, a: Self::Wide, b: Self::Wide) -> Self::Wide;
}

/// The integer [`Number`]s.
#[diagnostic::on_unimplemented(
    message = "this operation needs an integer, and `{Self}` is not one",
    note = "floats are reduced with an `Op`, and not with a `BitOp`"
)]
pub trait Integer: Number + Ord {}
/// The types that can be [`Atomic`]: 32- and 64-bit integers, and all floats.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be atomic",
    note = "use a 32- or 64-bit integer, or a float"
)]
pub trait AtomicNumber: Number {}
/// The types that have every atomic operation, and that can be waited on.
#[diagnostic::on_unimplemented(
    message = "this operation needs a 32- or 64-bit integer, and `{Self}` is not one",
    note = "floats have atomic fetch, set, swap, add and fetch_add"
)]
pub trait AtomicInteger: AtomicNumber + Integer {}

/// Reductions of any [`Number`]. Integers wrap. `Min` and `Max` ignore a NaN unless all values are
/// NaN, and order -0.0 below 0.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
}

/// Reductions of [`Integer`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BitOp {
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

coded! {
    /// Any reduce op, once it has been checked against its element type.
    Code {
        /// [`Op::Sum`].
        Sum = "sum",
        /// [`Op::Prod`].
        Prod = "prod",
        /// [`Op::Min`].
        Min = "min",
        /// [`Op::Max`].
        Max = "max",
        /// [`BitOp::And`].
        And = "and",
        /// [`BitOp::Or`].
        Or = "or",
        /// [`BitOp::Xor`].
        Xor = "xor",
    }
}

/// An operator that applies to `T`: an [`Op`], or for integers a [`BitOp`].
pub trait Operator<T>: Copy + Sealed {
    #[doc(hidden)]
    fn code(self) -> Code;
}

impl Sealed for Op {}
impl<T: Number> Operator<T> for Op {
    #[inline(always)]
    fn code(self) -> Code {
        match self {
            Op::Sum => Code::Sum,
            Op::Prod => Code::Prod,
            Op::Min => Code::Min,
            Op::Max => Code::Max,
        }
    }
}

impl Sealed for BitOp {}
impl<T: Integer> Operator<T> for BitOp {
    #[inline(always)]
    fn code(self) -> Code {
        match self {
            BitOp::And => Code::And,
            BitOp::Or => Code::Or,
            BitOp::Xor => Code::Xor,
        }
    }
}

macro_rules! number {
    ($ty:ty, $dtype:ident, $bits:ty, $wide:ty, $widen:expr, $narrow:expr, $($rest:tt)*) => {
        const _: () = assert!(DataType::$dtype.size() == size_of::<$ty>());
        impl Sealed for $ty {}
        impl Number for $ty {
            type Wide = $wide;
            const DTYPE: DataType = DataType::$dtype;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                bytemuck::must_cast::<Self, $bits>(self).into()
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                bytemuck::must_cast(word as $bits)
            }

            $($rest)*
        }
    };
}

macro_rules! integers {
    ($($ty:ty, $dtype:ident, $bits:ty;)*) => {$(
        impl Integer for $ty {}
        number! {
            $ty, $dtype, $bits, $ty, core::convert::identity, core::convert::identity,

            #[inline(always)]
            fn identity(op: Code) -> $ty {
                match op {
                    Code::Sum | Code::Or | Code::Xor => 0,
                    Code::Prod => 1,
                    Code::Min => <$ty>::MAX,
                    Code::Max => <$ty>::MIN,
                    Code::And => !0,
                }
            }

            #[inline(always)]
            fn combine(op: Code, a: $ty, b: $ty) -> $ty {
                match op {
                    Code::Sum => a.wrapping_add(b),
                    Code::Prod => a.wrapping_mul(b),
                    Code::Min => a.min(b),
                    Code::Max => a.max(b),
                    Code::And => a & b,
                    Code::Or => a | b,
                    Code::Xor => a ^ b,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($ty:ty, $dtype:ident, $bits:ty, $wide:ty, $widen:expr, $narrow:expr, $min:path, $max:path;)*) => {$(
        impl AtomicNumber for $ty {}
        number! {
            $ty, $dtype, $bits, $wide, $widen, $narrow,

            #[inline(always)]
            fn identity(op: Code) -> $wide {
                match op {
                    Code::Sum => -0.0,
                    Code::Prod => 1.0,
                    _ => <$wide>::NAN,
                }
            }

            #[inline(always)]
            fn combine(op: Code, a: $wide, b: $wide) -> $wide {
                match op {
                    Code::Sum => a + b,
                    Code::Prod => a * b,
                    Code::Min => $min(a, b),
                    // `Operator` does not allow the bitwise ops on floats, so this is `Max`.
                    _ => $max(a, b),
                }
            }
        }
    )*};
}

integers! {
    u8, U8, u8;
    i8, I8, u8;
    u16, U16, u16;
    i16, I16, u16;
    u32, U32, u32;
    i32, I32, u32;
    u64, U64, u64;
    i64, I64, u64;
    usize, U64, u64;
    isize, I64, u64;
}

floats! {
    f16, F16, u16, f32, arch::from_f16, arch::to_f16, arch::min_f32, arch::max_f32;
    bf16, Bf16, u16, f32, from_bf16, arch::to_bf16, arch::min_f32, arch::max_f32;
    f32, F32, u32, f32, core::convert::identity, core::convert::identity, arch::min_f32, arch::max_f32;
    f64, F64, u64, f64, core::convert::identity, core::convert::identity, arch::min_f64, arch::max_f64;
}

#[inline(always)]
fn from_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

macro_rules! atomic_integers {
    ($($ty:ty),*) => {$(
        impl AtomicNumber for $ty {}
        impl AtomicInteger for $ty {}
    )*};
}

atomic_integers!(u32, i32, u64, i64, usize, isize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_holds_the_bits_without_sign_extension() {
        assert_eq!(
            [(-1i8).to_word(), (-2i32).to_word(), 1f32.to_word()],
            [0xff, 0xffff_fffe, 0x3f80_0000]
        );
        assert_eq!(i16::from_word(0x1234_fffe), -2);
    }

    #[test]
    fn halves_widen_exactly_and_round_to_even() {
        assert_eq!([f16::MAX.widen(), bf16::from_bits(0xc0a0).widen()], [65504.0, -5.0]);
        assert_eq!([2049.0, 2051.0].map(|x| f16::narrow(x).widen()), [2048.0, 2052.0]);
        assert_eq!([257.0, 259.0].map(|x| bf16::narrow(x).widen()), [256.0, 260.0]);
    }

    #[test]
    fn an_identity_changes_no_value() {
        for op in (0..).map_while(Code::from_code) {
            assert!([i8::MIN, -1, 0, i8::MAX].iter().all(|&x| i8::combine(
                op,
                i8::identity(op),
                x
            ) == x));
        }
        for op in [Code::Sum, Code::Prod, Code::Min, Code::Max] {
            for x in [-0.0, 0.0, f64::INFINITY, -1.5] {
                assert_eq!(f64::combine(op, f64::identity(op), x).to_bits(), x.to_bits(), "{op:?}");
            }
        }
    }

    #[test]
    fn min_and_max_ignore_nan_and_order_the_zeros() {
        assert_eq!([Code::Min, Code::Max].map(|op| f32::combine(op, 2.0, f32::NAN)), [2.0; 2]);
        assert!(f32::combine(Code::Min, 0.0, -0.0).is_sign_negative());
        assert!(f32::combine(Code::Max, -0.0, 0.0).is_sign_positive());
    }

    #[test]
    fn a_dtype_has_the_name_and_size_of_its_type() {
        for dtype in (0..).map_while(DataType::from_code) {
            let (name, size) = for_dtype!(dtype, |T| (core::any::type_name::<T>(), size_of::<T>()));
            assert_eq!((name.rsplit("::").next(), size), (Some(dtype.name()), dtype.size()));
        }
    }
}
