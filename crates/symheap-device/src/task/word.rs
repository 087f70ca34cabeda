//! Atomics and waits, by one thread.

use core::panic::Location;

use super::load;
use crate::abi::Topic;
use crate::arch::{self, AmoOp, Fence, Generic, Ordered, Relaxed};
use crate::element::DataType;
use crate::poll::{self, Subject};
use crate::{Cmp, Pe, bf16, f16, word};

/// An atomic on PE `pe`, after all that came before it.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Amo {
    pub kind: DataType,
    pub op: AmoOp,
    pub at: usize,
    pub pe: usize,
    pub operands: [u64; 2],
    /// Where the old value goes, unless it is 0.
    pub answer: usize,
}

impl Amo {
    /// # Safety
    /// As for [`Task::run`](super::Task::run).
    #[inline(always)]
    pub(super) unsafe fn run(self, this: Pe) {
        let Self { kind, op, at, pe, operands: [value, expected], answer } = self;
        arch::fence(Fence::Sequential);
        // SAFETY: the caller's contract.
        unsafe {
            let old = this.route_update(kind, op, at, [value, expected], pe, |at| {
                macro_rules! perform {
                    ($($kind:ident $ty:ty,)*) => {
                        match kind {
                            $(DataType::$kind => word::perform::<$ty>(op, true, at, value, expected),)*
                            _ => word::perform::<u64>(op, true, at, value, expected),
                        }
                    };
                }
                perform!(U32 u32, I32 i32, I64 i64, F16 f16, Bf16 bf16, F32 f32, F64 f64,)
            });
            if answer != 0 {
                arch::write::<Relaxed, u64, u64>(answer, old);
            }
        }
    }
}

/// A wait until each of `len` integers has compared so with its value.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Wait {
    pub kind: DataType,
    pub cmp: Cmp,
    pub at: usize,
    pub len: usize,
    pub value: u64,
    /// The address of a value for each word, which replaces `value`, or 0.
    pub values: usize,
    /// The address of an `i32` for each word, which leaves it out unless it is zero, or 0.
    pub status: usize,
}

impl Wait {
    /// # Safety
    /// As for [`Task::run`](super::Task::run).
    #[inline(always)]
    pub(super) unsafe fn run(self, pe: Pe) {
        let Self { kind, cmp, at, len, value, values, status } = self;
        let (size, is_signed) =
            (kind.size(), matches!(kind, DataType::I16 | DataType::I32 | DataType::I64));
        // Unsigned numbers in the same order.
        let key = |word: u64| word << (64 - 8 * size) ^ u64::from(is_signed) << 63;
        for i in 0..len {
            // SAFETY: the caller's contract.
            unsafe {
                if status == 0 || arch::read::<Generic, i32, i32>(status + 4 * i) == 0 {
                    let own = (values != 0).then(|| load::<Generic>(values + i * size, size).0[0]);
                    let (at, value) = (at + i * size, own.unwrap_or(value));
                    let seen = || load::<Ordered>(at, size).0[0];
                    poll::watch(
                        pe.handle,
                        Subject { topic: Topic::word(cmp, kind), at, site: Location::caller() },
                        || cmp.holds(key(seen()), key(value)).then_some(()),
                        #[inline(always)]
                        |values| values.set_all([at as u64, value, seen(), 1]),
                    );
                }
            }
        }
    }
}
