//! The arithmetic of the built-in kernels' reductions and scans.
//!
//! The driver compiles those kernels when a job starts, so dtypes and ops are run-time values. Only
//! sums of floats have code of their own.

use crate::arch::{self, Bits};
use crate::element::{Code, DataType, Number};

/// The units that a thread loads before it reduces them.
pub const BATCH: usize = 8;

coded! {
    /// Where the results of a reduction or a scan go.
    Spread {
        /// The total, to every member.
        All,
        /// The total, to this PE.
        Own,
        /// To each member, the total up to and including its own value.
        Inclusive,
        /// To each member, the total before its own value.
        Exclusive,
    }
}

/// How the members' values are reduced, in rank order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reduction {
    /// Eight bytes of the op's identity element, and of that in its wide type.
    identity: [u64; 2],
    kind: DataType,
    code: Code,
    /// Only the scans differ from [`Spread::All`] here, since the host lists who gets a total.
    pub spread: Spread,
    /// What a total is divided by: 1, or the number of members in an average.
    divisor: f32,
    /// The inverse of that if it is exact and the op is a sum of floats, and otherwise 0.
    scale: f32,
}

/// Two `f32`s that change no sum.
const MINUS_ZEROS: u64 = 0x8000_0000_8000_0000;

/// The elements of a unit in their wide type. Only the 16-bit floats need the second half.
pub type Total = [Bits; 2];

impl Reduction {
    /// Passes on the bytes of a single member.
    pub const NONE: Self = Self {
        identity: [0; 2],
        kind: DataType::U64,
        code: Code::Or,
        spread: Spread::All,
        divisor: 1.0,
        scale: 0.0,
    };

    /// A reduction whose totals are divided by `divisor`, which is 1 unless the dtype is a float.
    #[cfg(not(target_arch = "nvptx64"))]
    pub fn new(kind: DataType, code: Code, spread: Spread, divisor: usize) -> Self {
        let identity = crate::for_dtype!(kind, |T| {
            [Bits::of(|_| T::narrow(T::identity(code))).0[0], Bits::of(|_| T::identity(code)).0[0]]
        });
        let is_float_sum = matches!(kind, DataType::F16 | DataType::Bf16 | DataType::F32)
            && code == Code::Sum
            && matches!(spread, Spread::All | Spread::Own);
        let scale =
            if is_float_sum && divisor.is_power_of_two() { 1.0 / divisor as f32 } else { 0.0 };
        Self { identity, kind, code, spread, divisor: divisor as f32, scale }
    }

    /// Whether each member gets a prefix of its own.
    #[inline(always)]
    pub fn is_scan(self) -> bool {
        matches!(self.spread, Spread::Inclusive | Spread::Exclusive)
    }

    /// A unit that changes no total.
    #[inline(always)]
    pub(super) fn neutral(self) -> Bits {
        Bits([self.identity[0]; 2])
    }

    /// The total of no units.
    #[inline(always)]
    pub(super) fn start(self) -> Total {
        [Bits([self.identity[1]; 2]); 2]
    }

    /// Adds `units` to `total`, and replaces the last by the result so far. If they are `in_pairs`,
    /// each pair has a result of its own. In a scan, every unit is replaced by its inclusive prefix.
    #[inline(always)]
    pub(super) fn fold(self, units: &mut [Bits; BATCH], total: &mut Total, in_pairs: bool) {
        if self.is_float_sum() {
            self.for_each_float(
                #[inline(always)]
                |op| op.sum(units, total, in_pairs),
            )
        } else {
            self.fold_any(units, total, in_pairs)
        }
    }

    /// Whether it is a sum of floats, or an average of them whose divisor has an exact inverse.
    #[inline(always)]
    pub(super) fn is_float_sum(self) -> bool {
        self.scale != 0.0
    }

    /// Calls `f` with a [sum of floats](Self::is_float_sum) whose dtype is a constant, so that `f` is
    /// compiled for each. A test of the dtype while the units are in registers would spill them.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn for_each_float(self, mut f: impl FnMut(Self)) {
        let of = |kind, identity| Self {
            kind,
            code: Code::Sum,
            identity: [identity, MINUS_ZEROS],
            ..self
        };
        match self.kind {
            DataType::F16 => f(of(DataType::F16, 0x8000_8000_8000_8000)),
            DataType::Bf16 => f(of(DataType::Bf16, 0x8000_8000_8000_8000)),
            _ => f(of(DataType::F32, MINUS_ZEROS)),
        }
    }

    /// [`fold`](Self::fold) for a sum of floats.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn sum(self, units: &mut [Bits; BATCH], total: &mut Total, in_pairs: bool) {
        let result = |total: Total| {
            self.narrow(total.map(|half| Bits::of(|i| half.lane::<f32>(i) * self.scale)))
        };
        if in_pairs {
            unroll!(k in [1 3 5 7] {
                units[k] = result(self.combine(self.widen(units[k - 1]), self.widen(units[k])));
            });
            return;
        }
        unroll!(k in [0 1 2 3 4 5 6 7] { *total = self.combine(*total, self.widen(units[k])) });
        units[BATCH - 1] = result(*total);
    }

    /// The loop has one copy of the code for all ops. It rotates the units, which keeps them in
    /// registers.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn fold_any(self, units: &mut [Bits; BATCH], total: &mut Total, in_pairs: bool) {
        let mut k = 0;
        while k < BATCH as u32 {
            let ([mut first, b, c, d, e, f, g, h], op) = (*units, self.pinned());
            let values = op.widen(first);
            *total = if in_pairs && k % 2 == 0 { values } else { op.combine(*total, values) };
            k = arch::opaque(k + 1);
            if k == BATCH as u32 || in_pairs && k % 2 == 0 || op.is_scan() {
                first = op.narrow(op.divide(*total));
            }
            *units = [b, c, d, e, f, g, h, first];
        }
    }

    /// Adds the elements of `word` to `total`.
    #[inline(always)]
    pub(super) fn add_word(self, total: &mut Total, word: u64) {
        if self.is_float_sum() {
            self.for_each_float(
                #[inline(always)]
                |op| *total = op.combine(*total, op.widen(word.into())),
            )
        } else {
            *total = self.pinned().combine(*total, self.pinned().widen(word.into()))
        }
    }

    /// The result of a `total` of words.
    #[inline(always)]
    pub(super) fn word_of(self, total: Total) -> u64 {
        self.narrow(self.divide(total)).0[0]
    }

    /// The same reduction, whose cases are not worked out ahead of a loop. That would take a register
    /// for each.
    #[inline(always)]
    fn pinned(self) -> Self {
        let kind = DataType::from_code(arch::opaque(self.kind as u32)).unwrap_or(self.kind);
        Self {
            kind,
            code: Code::from_code(arch::opaque(self.code as u32)).unwrap_or(self.code),
            ..self
        }
    }

    #[inline(always)]
    fn divide(self, total: Total) -> Total {
        match self.kind {
            _ if self.divisor == 1.0 => total,
            DataType::F64 => {
                [Bits::of(|i| total[0].lane::<f64>(i) / f64::from(self.divisor)), total[1]]
            }
            _ => total.map(|half| Bits::of(|i| half.lane::<f32>(i) / self.divisor)),
        }
    }

    #[inline(always)]
    fn widen(self, unit: Bits) -> Total {
        let half = |values: [f32; 4]| Bits::of(|i| values[i]);
        match self.kind {
            DataType::F16 => unit.0.map(|word| half(arch::from_four_f16(word))),
            DataType::Bf16 => unit.0.map(|word| half(arch::from_four_bf16(word))),
            _ => [unit; 2],
        }
    }

    #[inline(always)]
    fn narrow(self, total: Total) -> Bits {
        let pair = |i: usize| [0, 1].map(|k| total[i / 2].lane::<f32>(i % 2 * 2 + k));
        match self.kind {
            DataType::F16 => Bits::of(|i| arch::to_f16_pair(pair(i))),
            DataType::Bf16 => Bits::of(|i| arch::to_bf16_pair(pair(i))),
            _ => total[0],
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn combine(self, a: Total, b: Total) -> Total {
        use {Code::*, DataType::*};
        macro_rules! lanes {
            ($T:ty, $half:literal, $($code:ident)|*) => {
                match self.code {
                    $($code => Bits::of(|i| <$T>::combine($code, a[$half].lane(i), b[$half].lane(i))),)*
                    _ => a[$half],
                }
            };
        }
        // Only comparisons depend on the sign, and the bitwise ops do not depend on the width.
        let low = match (self.kind, self.code) {
            (F16 | Bf16 | F32, _) => {
                return [
                    lanes!(f32, 0, Sum | Prod | Min | Max),
                    lanes!(f32, 1, Sum | Prod | Min | Max),
                ];
            }
            (F64, _) => lanes!(f64, 0, Sum | Prod | Min | Max),
            (_, And | Or | Xor) => lanes!(u64, 0, And | Or | Xor),
            (I8, Min | Max) => lanes!(i8, 0, Min | Max),
            (I16, Min | Max) => lanes!(i16, 0, Min | Max),
            (I32, Min | Max) => lanes!(i32, 0, Min | Max),
            (I64, Min | Max) => lanes!(i64, 0, Min | Max),
            (U8 | I8, _) => lanes!(u8, 0, Sum | Prod | Min | Max),
            (U16 | I16, _) => lanes!(u16, 0, Sum | Prod | Min | Max),
            (U32 | I32, _) => lanes!(u32, 0, Sum | Prod | Min | Max),
            (U64 | I64, _) => lanes!(u64, 0, Sum | Prod | Min | Max),
        };
        [low, a[1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bf16;

    fn folded(reduction: Reduction, in_pairs: bool) -> [f32; BATCH] {
        let mut units = core::array::from_fn(|k| Bits::of(|_| bf16::narrow(k as f32 + 1.0)));
        reduction.fold(&mut units, &mut reduction.start(), in_pairs);
        units.map(|unit| unit.lane::<bf16>(5).widen())
    }

    #[test]
    fn a_batch_and_each_pair_end_with_their_result() {
        let of = |code, divisor| Reduction::new(DataType::Bf16, code, Spread::All, divisor);
        let ends = |results: [f32; BATCH]| [results[3], results[7]];
        assert_eq!(ends(folded(of(Code::Sum, 1), true)), [7.0, 15.0]);
        assert_eq!(ends(folded(of(Code::Sum, 2), true)), [3.5, 7.5]);
        assert_eq!(ends(folded(of(Code::Min, 1), true)), [3.0, 7.0]);
        assert_eq!([1, 3].map(|divisor| folded(of(Code::Sum, divisor), false)[7]), [36.0, 12.0]);
    }

    #[test]
    fn a_scan_gives_every_prefix() {
        let scan = Reduction::new(DataType::Bf16, Code::Sum, Spread::Inclusive, 1);
        assert_eq!(folded(scan, false), [1.0, 3.0, 6.0, 10.0, 15.0, 21.0, 28.0, 36.0]);
    }
}
