//! Reductions and scans by a whole grid.

use super::{load, store};
use crate::arch::{Bits, Global, Load, Streamed};
use crate::collective::Members;
use crate::element::{Code, Kind, Number};
use crate::{Group, Team, bf16, f16};

const WIDE: usize = size_of::<Bits>();

coded! {
    /// Where the results of a [`Fold`] go.
    Spread {
        /// The total, to every member.
        All,
        /// The total, to this PE.
        Own,
        /// To each member, the total up to and with its own value.
        Inclusive,
        /// To each member, the total before its own value.
        Exclusive,
    }
}

/// Combines `bytes` at `src` of all members, in their order.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Fold {
    pub kind: Kind,
    pub code: Code,
    pub spread: Spread,
    pub dst: usize,
    pub src: usize,
    pub bytes: usize,
}

/// The elements of a unit in their wide type. Only the 16-bit floats need the second half.
type Total = [Bits; 2];

impl Fold {
    /// # Safety
    /// As for [`Task::run`](super::Task::run).
    #[inline(always)]
    pub(super) unsafe fn run(self, grid: Group, team: Team) {
        let (members, size) = (Members::of(team, grid.pe.handle), self.kind.size());
        let vectors = if (self.dst | self.src).is_multiple_of(WIDE) { self.bytes / WIDE } else { 0 };
        let singles = (self.bytes - vectors * WIDE) >> size.trailing_zeros();
        grid.share_runs(vectors + singles, 1, 1, |i, _| {
            let (offset, width) = match i.checked_sub(vectors) {
                None => (i * WIDE, WIDE),
                Some(single) => (vectors * WIDE + single * size, size),
            };
            // SAFETY: the caller's contract.
            unsafe { self.unit(members, self.dst + offset, self.src + offset, width) }
        });
    }

    /// One thread has an offset on all members, so the source may be the destination.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and both addresses are multiples of `width`.
    #[inline(always)]
    unsafe fn unit(self, members: Members, dst: usize, src: usize, width: usize) {
        let (mut ahead, mut total) = ([Bits::default(); 4], Total::default());
        let (mut member, mut result) = (0, Bits::default());
        // SAFETY: the caller's contract.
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
            match self.spread {
                Spread::All => (0..members.count)
                    .for_each(|member| store::<Global>(members.on(member, dst), width, result)),
                Spread::Own => store::<Global>(dst, width, result),
                _ => {}
            }
        }
    }

    #[inline(always)]
    fn widen(self, unit: Bits) -> Total {
        match self.kind {
            Kind::F16 => unit.0.map(|word| Bits::of(|i| Bits::from(word).lane::<f16>(i).widen())),
            Kind::Bf16 => unit.0.map(|word| Bits::of(|i| Bits::from(word).lane::<bf16>(i).widen())),
            _ => [unit; 2],
        }
    }

    #[inline(always)]
    fn narrow(self, total: Total) -> Bits {
        let wide = |i: usize| total[i / 4].lane::<f32>(i % 4);
        match self.kind {
            Kind::F16 => Bits::of(|i| f16::narrow(wide(i))),
            Kind::Bf16 => Bits::of(|i| bf16::narrow(wide(i))),
            _ => total[0],
        }
    }

    #[inline(always)]
    fn combine(self, a: Total, b: Total) -> Total {
        use {Code::*, Kind::*};
        macro_rules! lanes {
            ($T:ty, $half:literal, $($code:ident)|*) => {
                match self.code {
                    $($code => Bits::of(|i| <$T>::combine($code, a[$half].lane(i), b[$half].lane(i))),)*
                    _ => a[$half],
                }
            };
        }
        // Signs matter to comparisons only, and widths not at all to the bitwise operators.
        let low = match (self.kind, self.code) {
            (F16 | Bf16 | F32, _) => {
                return [lanes!(f32, 0, Sum | Prod | Min | Max), lanes!(f32, 1, Sum | Prod | Min | Max)];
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
