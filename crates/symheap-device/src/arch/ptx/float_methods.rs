//! The methods that `std` adds to `f32` and `f64`, added in the same way, so that they need no import.

use crate::math;

macro_rules! methods {
    ($($name:ident($($arg:ident),*) => $function:path,)*) => {$(
        #[doc = concat!("`std`'s `", stringify!($name), "`.")]
        #[rustc_allow_incoherent_impl]
        #[inline(always)]
        pub fn $name(self $(, $arg: Self)*) -> Self {
            $function(self $(, $arg)*)
        }
    )*};
}

macro_rules! floats {
    ($($float:ident)*) => {$(
        const _: () = {
            type Libm = libm::Libm<$float>;

            /// The same multiplications, in the same order, as on the host.
            #[inline(always)]
            fn powi(mut base: $float, exponent: i32) -> $float {
                let (mut product, mut bits) = (1.0, exponent.unsigned_abs());
                while bits != 0 {
                    product *= if bits & 1 == 1 { base } else { 1.0 };
                    (base, bits) = (base * base, bits >> 1);
                }
                if exponent < 0 { 1.0 / product } else { product }
            }

            fn fract(x: $float) -> $float {
                x - x.trunc()
            }

            fn log(x: $float, base: $float) -> $float {
                x.ln() / base.ln()
            }

            fn rem_euclid(x: $float, y: $float) -> $float {
                let rest = Libm::fmod(x, y);
                if rest < 0.0 { rest + y.abs() } else { rest }
            }

            fn div_euclid(x: $float, y: $float) -> $float {
                let whole = (x / y).trunc();
                if Libm::fmod(x, y) < 0.0 { whole - y.signum() } else { whole }
            }

            #[allow(non_local_definitions)]
            impl $float {
                methods! {
                    sqrt() => math::sqrt, mul_add(a, b) => math::fma, floor() => math::floor,
                    ceil() => Libm::ceil, round() => Libm::round, round_ties_even() => Libm::roundeven,
                    trunc() => Libm::trunc, fract() => fract,
                    rem_euclid(y) => rem_euclid, div_euclid(y) => div_euclid,
                    powf(y) => Libm::pow, cbrt() => Libm::cbrt, hypot(y) => Libm::hypot,
                    exp() => Libm::exp, exp2() => Libm::exp2, exp_m1() => Libm::expm1,
                    ln() => Libm::log, ln_1p() => Libm::log1p, log(base) => log,
                    log2() => Libm::log2, log10() => Libm::log10,
                    sin() => Libm::sin, cos() => Libm::cos, tan() => Libm::tan,
                    asin() => Libm::asin, acos() => Libm::acos, atan() => Libm::atan,
                    atan2(x) => Libm::atan2,
                    sinh() => Libm::sinh, cosh() => Libm::cosh, tanh() => Libm::tanh,
                    asinh() => Libm::asinh, acosh() => Libm::acosh, atanh() => Libm::atanh,
                }

                /// `std`'s `powi`.
                #[rustc_allow_incoherent_impl]
                #[inline(always)]
                pub fn powi(self, exponent: i32) -> Self {
                    powi(self, exponent)
                }

                /// `std`'s `sin_cos`.
                #[rustc_allow_incoherent_impl]
                #[inline(always)]
                pub fn sin_cos(self) -> (Self, Self) {
                    Libm::sincos(self)
                }
            }
        };
    )*};
}

floats!(f32 f64);
