//! The built-in kernel's reductions and scans, made by a whole grid.

use super::{load, store};
use crate::arch::{Bits, Global, Load, Store, Streamed};
use crate::collective::Members;
use crate::element::{Code, DataType, Number};
use crate::{Group, Team, bf16, f16};

const WIDE: usize = size_of::<Bits>();

coded! {
    /// Where the results of a [`Reduce`] go.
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

/// A reduction or scan of a range on all members, in rank order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reduce {
    /// The dtype.
    pub kind: DataType,
    /// The reduce op.
    pub code: Code,
    /// Where the results go.
    pub spread: Spread,
    /// This PE's address of the destination.
    pub dst: usize,
    /// This PE's symmetric address of the source.
    pub src: usize,
    /// The size of the source on each member.
    pub bytes: usize,
}

/// The elements of a unit in their wide type. Only the 16-bit floats need the second half.
type Total = [Bits; 2];

impl Reduce {
    /// # Safety
    /// Every member has the source, and those that get results have the destination. Both are
    /// aligned for the dtype.
    #[inline(always)]
    pub(super) unsafe fn run(self, grid: Group, team: Team) {
        let (members, size) = (Members::of(team, grid.pe.handle), self.kind.size());
        let vectors =
            if (self.dst | self.src).is_multiple_of(WIDE) { self.bytes / WIDE } else { 0 };
        let singles = (self.bytes - vectors * WIDE) >> size.trailing_zeros();
        // SAFETY: the members have both ranges, and there are vectors only if both are aligned to
        // 16 bytes.
        let done =
            if unsafe { self.sum_floats(grid, members, vectors * WIDE) } { vectors } else { 0 };
        grid.share_runs(vectors + singles - done, 1, 1, |i, _| {
            let (offset, width) = match (done + i).checked_sub(vectors) {
                None => (i * WIDE, WIDE),
                Some(single) => (vectors * WIDE + single * size, size),
            };
            // SAFETY: the unit lies within both ranges, and is aligned to its `width`.
            unsafe { self.unit(members, self.dst + offset, self.src + offset, width) }
        });
    }

    /// The fast path for sums of floats, with twice the loads in flight. It does the first `bytes`,
    /// and says whether it applied. The driver would take too long to compile this for every dtype
    /// and op.
    ///
    /// # Safety
    /// The members have both ranges, whose first `bytes` are whole aligned vectors.
    #[inline(always)]
    unsafe fn sum_floats(self, grid: Group, members: Members, bytes: usize) -> bool {
        let Self { kind, code, spread, dst, src, .. } = self;
        let is_float = matches!(kind, DataType::F16 | DataType::Bf16 | DataType::F32);
        if !(is_float && code == Code::Sum && matches!(spread, Spread::All | Spread::Own)) {
            return false;
        }
        let minus_zero: u32 = if kind == DataType::F32 { 0x8000_0000 } else { 0x8000_8000 };
        let step = grid.size * WIDE as u32;
        grid.share_runs(bytes, WIDE as u32, 2, |offset, left| {
            // A second unit past the end is replaced by the first.
            let offsets = [offset, offset + if step < left { step as usize } else { 0 }];
            let (mut totals, mut first) = ([[Bits::of(|_| -0f32); 2]; 2], 0);
            while first < members.count {
                let mut units = [[Bits::of(|_| minus_zero); 2]; 4];
                unroll!(k in [0 1 2 3] {
                    if k == 0 || first + (k as u32) < members.count {
                        let from = members.on(first + k as u32, src);
                        // SAFETY: both offsets are those of aligned vectors in the member's source.
                        units[k] = offsets.map(|at| unsafe { Streamed::load::<Bits>(from + at) });
                    }
                });
                // Passing a constant tests the dtype once, instead of once for each unit.
                match kind {
                    DataType::F16 => self.add(DataType::F16, &mut totals, units),
                    DataType::Bf16 => self.add(DataType::Bf16, &mut totals, units),
                    _ => self.add(DataType::F32, &mut totals, units),
                }
                first += 4;
            }
            let results = [self.narrow(totals[0]), self.narrow(totals[1])];
            self.deliver(members, dst, |to| {
                // SAFETY: both offsets are those of aligned vectors in the destination.
                unroll!(u in [0 1] { unsafe { Global::store::<Bits>(to + offsets[u], results[u]) } });
            });
        });
        true
    }

    #[inline(always)]
    fn add(self, kind: DataType, totals: &mut [Total; 2], units: [[Bits; 2]; 4]) {
        let typed = Self { kind, code: Code::Sum, ..self };
        unroll!(k in [0 1 2 3] {
            unroll!(u in [0 1] { totals[u] = typed.combine(totals[u], typed.widen(units[k][u])) });
        });
    }

    /// Calls `put` with each address that gets the total for this PE's `dst`.
    #[inline(always)]
    fn deliver(self, members: Members, dst: usize, mut put: impl FnMut(usize)) {
        match self.spread {
            Spread::All => (0..members.count).for_each(|member| put(members.on(member, dst))),
            Spread::Own => put(dst),
            Spread::Inclusive | Spread::Exclusive => {}
        }
    }

    /// Reduces one unit of `width` bytes. A single thread handles that offset on all members, so
    /// the source may be the destination.
    ///
    /// # Safety
    /// The members have the unit at `src` and at `dst`, and both addresses are multiples of
    /// `width`.
    #[inline(always)]
    unsafe fn unit(self, members: Members, dst: usize, src: usize, width: usize) {
        let (mut ahead, mut total) = ([Bits::default(); 4], Total::default());
        let (mut member, mut result) = (0, Bits::default());
        // SAFETY: each access is to a member's copy of an aligned unit of `width` bytes.
        unsafe {
            while member < members.count {
                if width < WIDE {
                    ahead[0] = load::<Streamed>(members.on(member, src), width);
                } else if member % 4 == 0 {
                    unroll!(k in [0 1 2 3] {
                        if member + (k as u32) < members.count {
                            ahead[k] = Streamed::load::<Bits>(members.on(member + k as u32, src));
                        }
                    });
                }
                let (values, before) = (self.widen(ahead[0]), result);
                ahead = [ahead[1], ahead[2], ahead[3], ahead[3]];
                total = if member == 0 { values } else { self.combine(total, values) };
                result = self.narrow(total);
                if matches!(self.spread, Spread::Inclusive | Spread::Exclusive) {
                    let prefix = if self.spread == Spread::Inclusive { result } else { before };
                    store::<Global>(members.on(member, dst), width, prefix);
                }
                member += 1;
            }
            self.deliver(members, dst, |to| store::<Global>(to, width, result));
        }
    }

    #[inline(always)]
    fn widen(self, unit: Bits) -> Total {
        match self.kind {
            DataType::F16 => {
                unit.0.map(|word| Bits::of(|i| Bits::from(word).lane::<f16>(i).widen()))
            }
            DataType::Bf16 => {
                unit.0.map(|word| Bits::of(|i| Bits::from(word).lane::<bf16>(i).widen()))
            }
            _ => [unit; 2],
        }
    }

    #[inline(always)]
    fn narrow(self, total: Total) -> Bits {
        let wide = |i: usize| total[i / 4].lane::<f32>(i % 4);
        match self.kind {
            DataType::F16 => Bits::of(|i| f16::narrow(wide(i))),
            DataType::Bf16 => Bits::of(|i| bf16::narrow(wide(i))),
            _ => total[0],
        }
    }

    #[inline(always)]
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
