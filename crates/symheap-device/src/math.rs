//! Float functions that are generic over `f32` and `f64`. Methods such as `x.exp()` work too, but
//! on the emulator they are the host's, whose last bits may differ.
//!
//! The functions at the top level give the same bits on a GPU and on the emulator. Those in
//! [`fast`] are single instructions on a GPU, and are less exact.

use crate::arch;
use crate::element::Number;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($arg:ident),+) => $single:path, $double:path;)*) => {
        /// `f32` or `f64`.
        pub trait Real: Number {
            $(#[doc(hidden)] fn $name($($arg: Self),+) -> Self;)*
        }

        impl Real for f32 {
            $(#[inline(always)] fn $name($($arg: Self),+) -> Self { $single($($arg),+) })*
        }

        impl Real for f64 {
            $(#[inline(always)] fn $name($($arg: Self),+) -> Self { $double($($arg),+) })*
        }

        $(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<T: Real>($($arg: T),+) -> T {
                T::$name($($arg),+)
            }
        )*
    };
}

functions! {
    /// The square root.
    sqrt(x) => arch::sqrt_f32, arch::sqrt_f64;
    /// `a * b + c`, rounded once. The compiler never fuses the two by itself.
    fma(a, b, c) => arch::fma_f32, arch::fma_f64;
    /// The greatest integer that is not above `x`.
    floor(x) => arch::floor_f32, arch::floor_f64;
    /// The least integer that is not below `x`.
    ceil(x) => libm::ceilf, libm::ceil;
    /// The nearest integer, halves going away from zero.
    round(x) => libm::roundf, libm::round;
    /// `e` to the power `x`.
    exp(x) => libm::expf, libm::exp;
    /// 2 to the power `x`.
    exp2(x) => libm::exp2f, libm::exp2;
    /// The natural logarithm.
    ln(x) => libm::logf, libm::log;
    /// The logarithm to base 2.
    log2(x) => libm::log2f, libm::log2;
    /// `x` to the power `y`.
    pow(x, y) => libm::powf, libm::pow;
    /// The sine.
    sin(x) => libm::sinf, libm::sin;
    /// The cosine.
    cos(x) => libm::cosf, libm::cos;
    /// The tangent.
    tan(x) => libm::tanf, libm::tan;
    /// The angle of the point (`x`, `y`).
    atan2(y, x) => libm::atan2f, libm::atan2;
    /// The hyperbolic tangent.
    tanh(x) => libm::tanhf, libm::tanh;
    /// The error function.
    erf(x) => libm::erff, libm::erf;
}

/// The GPU's approximations, with the errors that the PTX manual gives for `.approx`.
pub mod fast {
    macro_rules! approximate {
        ($($(#[$doc:meta])* $name:ident => $instruction:ident;)*) => {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name(x: f32) -> f32 {
                crate::arch::$instruction(x)
            }
        )*};
    }

    approximate! {
        /// 2 to the power `x`.
        exp2 => fast_exp2;
        /// The logarithm to base 2.
        log2 => fast_log2;
        /// One over the square root.
        rsqrt => fast_rsqrt;
        /// The sine.
        sin => fast_sin;
        /// The cosine.
        cos => fast_cos;
        /// The hyperbolic tangent.
        tanh => fast_tanh;
    }

    /// `e` to the power `x`.
    #[inline(always)]
    pub fn exp(x: f32) -> f32 {
        exp2(x * core::f32::consts::LOG2_E)
    }
}
