//! The arithmetic of reductions. Values are combined in rank order, so every PE gets the same bits
//! in every run.

use core::marker::PhantomData;

use super::members::each;
use crate::Number;
use crate::abi::Code;
use crate::arch::{Bits, unit};

/// The running totals of the `T`s in one `U`, kept in the wide type.
pub struct Accumulator<T: Number, U> {
    op: Code,
    lanes: [T::Wide; size_of::<Bits>()],
    unit: PhantomData<U>,
}

impl<T: Number, U> Accumulator<T, U> {
    const LANES: usize = unit::<U>() / size_of::<T>();

    #[inline(always)]
    pub fn new(op: Code) -> Self {
        Self { op, lanes: [T::identity(op); _], unit: PhantomData }
    }

    /// Combines the first `count` of `units` into the totals.
    #[inline(always)]
    pub fn add<const N: usize>(&mut self, units: [Bits; N], count: u32) {
        // If the operator is not a constant, this tests it once instead of once for each lane.
        macro_rules! by_operator {
            ($($op:ident)*) => {
                match self.op {
                    $(Code::$op => each(count, #[inline(always)] |k| self.combine(Code::$op, units[k % N])),)*
                }
            };
        }
        by_operator!(Sum Prod Min Max And Or Xor);
    }

    #[inline(always)]
    fn combine(&mut self, op: Code, unit: Bits) {
        for lane in 0..Self::LANES {
            self.lanes[lane] = T::combine(op, self.lanes[lane], unit.lane::<T>(lane).widen());
        }
    }

    #[inline(always)]
    pub fn result(&self) -> Bits {
        Bits::of_first(Self::LANES, |lane| T::narrow(self.lanes[lane]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::f16;

    #[test]
    fn only_the_first_units_are_combined() {
        let mut totals = Accumulator::<i16, Bits>::new(Code::Min);
        totals.add([0, 1, 2].map(|k| Bits::of(|lane| lane as i16 - k)), 2);
        assert!((0..8).all(|lane| totals.result().lane::<i16>(lane) == lane as i16 - 1));
    }

    #[test]
    fn halves_are_rounded_once_at_the_end() {
        let mut totals = Accumulator::<f16, u64>::new(Code::Sum);
        totals.add([2048.0, 1.0, 1.0].map(|x| Bits::of(|_| f16::from_f32(x))), 3);
        assert_eq!(totals.result().lane::<f16>(3).to_f32(), 2050.0);
    }
}
