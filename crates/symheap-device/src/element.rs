//! Element types and reduction operators: the one table of both.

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
/// Implemented here for all that qualifies. Make a type an element by implementing [`Pod`].
pub unsafe trait Element: 'static {
    /// What each element stores.
    type Value: Pod;
}

// SAFETY: an element of plain data is that data.
unsafe impl<T: Pod> Element for T {
    type Value = T;
}

// SAFETY: an atomic word is stored as its value.
unsafe impl<T: AtomicNumber> Element for Atomic<T> {
    type Value = T;
}

coded! {
    /// A number type, for code that must tell them apart.
    DataType { U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64, }
}

/// Evaluates `$body` with `$T` as the type of `$kind`.
#[doc(hidden)]
#[macro_export]
macro_rules! for_dtype {
    ($kind:expr, |$T:ident| $body:expr) => {
        $crate::for_dtype!($kind, $T, $body, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32,
            U64 u64, I64 i64, F16 $crate::f16, Bf16 $crate::bf16, F32 f32, F64 f64)
    };
    ($kind:expr, $T:ident, $body:expr, $($name:ident $ty:ty),*) => {
        match $kind {
            $($crate::abi::DataType::$name => { type $T = $ty; $body })*
        }
    };
}

impl DataType {
    /// In bytes.
    #[inline(always)]
    pub const fn size(self) -> usize {
        // A digit for each, from the right: a table would be a load on a GPU.
        0x8422_8844_2211 >> (4 * self as u32) & 0xf
    }
}

/// The types that reductions take: 8- to 64-bit integers, `f16`, `bf16`, `f32` and `f64`.
pub trait Number: Pod + Sealed {
    /// The type that a reduction accumulates in: `f32` for `f16` and `bf16`, else `Self`.
    type Wide: Number;
    #[doc(hidden)]
    const DTYPE: DataType;

    /// Converts exactly, in hardware on a GPU.
    fn widen(self) -> Self::Wide;
    /// Rounds to the nearest value, in hardware on a GPU.
    fn narrow(wide: Self::Wide) -> Self;

    #[doc(hidden)]
    fn to_word(self) -> u64;
    #[doc(hidden)]
    fn from_word(word: u64) -> Self;
    /// The value that `op` leaves any other unchanged by.
    #[doc(hidden)]
    fn identity(op: Code) -> Self::Wide;
    #[doc(hidden)]
    fn combine(op: Code, a: Self::Wide, b: Self::Wide) -> Self::Wide;
}

/// The integer [`Number`]s.
pub trait Integer: Number + Ord {}
/// The types that can be [`Atomic`]: 32- and 64-bit integers, and all floats.
pub trait AtomicNumber: Number {}
/// The types that have every atomic operation, and that can be waited on.
#[diagnostic::on_unimplemented(
    message = "this operation needs a 32- or 64-bit integer, and `{Self}` is not one",
    note = "floats have atomic fetch, set, swap, add and fetch_add"
)]
pub trait AtomicInteger: AtomicNumber + Integer {}

/// Reductions of any [`Number`]. Integers wrap. `Min` and `Max` pass over a NaN unless all
/// values are NaN, and put -0.0 below 0.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Op {
    Sum,
    Prod,
    Min,
    Max,
}

/// Reductions of [`Integer`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum BitOp {
    And,
    Or,
    Xor,
}

coded! {
    /// Any operator, once its element type has been checked.
    Code { Sum, Prod, Min, Max, And, Or, Xor, }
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
    ($ty:ty, $kind:ident, $bits:ty, $wide:ty, $widen:expr, $narrow:expr, $($rest:tt)*) => {
        const _: () = assert!(DataType::$kind.size() == size_of::<$ty>());
        impl Sealed for $ty {}
        impl Number for $ty {
            type Wide = $wide;
            const DTYPE: DataType = DataType::$kind;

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
    ($($ty:ty, $kind:ident, $bits:ty;)*) => {$(
        impl Integer for $ty {}
        number! {
            $ty, $kind, $bits, $ty, core::convert::identity, core::convert::identity,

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
    ($($ty:ty, $kind:ident, $bits:ty, $wide:ty, $widen:expr, $narrow:expr, $min:path, $max:path;)*) => {$(
        impl AtomicNumber for $ty {}
        number! {
            $ty, $kind, $bits, $wide, $widen, $narrow,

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
                    // `Operator` keeps the bitwise codes from floats.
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
