//! The built-in kernel's atomics and waits, made by one thread.

use core::panic::Location;

use super::load;
use crate::abi::Topic;
use crate::arch::{self, AmoOp, Fence, Generic, Ordered, Relaxed};
use crate::element::DataType;
use crate::poll::{self, WaitSite};
use crate::{Cmp, Pe, bf16, f16, word};

/// An atomic on PE `pe`, ordered after all earlier work.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Amo {
    /// The word's dtype.
    pub kind: DataType,
    /// The operation.
    pub op: AmoOp,
    /// This PE's symmetric address of the word.
    pub at: usize,
    /// The target PE's world number.
    pub pe: usize,
    /// The operand, and the expected value of a compare-and-swap.
    pub operands: [u64; 2],
    /// The address that receives the old value, or 0.
    pub answer: usize,
}

impl Amo {
    /// # Safety
    /// `at` is an aligned symmetric word of the dtype, and `answer` is 0 or a writable 8-byte word.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn run(self, this: Pe) {
        let Self { kind, op, at, pe, operands: [value, expected], answer } = self;
        arch::fence(Fence::Sequential);
        // SAFETY: `at` is an aligned word of the dtype on every PE, and `answer` is written only if
        // it is not 0.
        unsafe {
            let old = this.route_atomic((kind, op), true, at, [value, expected], pe, |at| {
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

/// A wait until each of `len` integers has satisfied a comparison.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Wait {
    /// The words' dtype.
    pub kind: DataType,
    /// The comparison.
    pub cmp: Cmp,
    /// The address of the first word.
    pub at: usize,
    /// The number of words.
    pub len: usize,
    /// The value that each word is compared with.
    pub value: u64,
    /// The address of a value for each word, which replaces `value`, or 0.
    pub values: usize,
    /// The address of an `i32` for each word, or 0. A word is skipped unless its status is zero.
    pub status: usize,
}

impl Wait {
    /// # Safety
    /// `at` has `len` aligned elements, and so do `values` and `status` unless they are 0.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) unsafe fn run(self, pe: Pe) {
        let Self { kind, cmp, at, len, value, values, status } = self;
        let (size, is_signed) =
            (kind.size(), matches!(kind, DataType::I16 | DataType::I32 | DataType::I64));
        // Maps each word to an unsigned 64-bit number with the same order.
        let key = |word: u64| word << (64 - 8 * size) ^ u64::from(is_signed) << 63;
        for i in 0..len {
            // SAFETY: `i` is below `len`, and each array that is read has `len` aligned elements.
            unsafe {
                if status == 0 || arch::read::<Generic, i32, i32>(status + 4 * i) == 0 {
                    let own = (values != 0).then(|| load::<Generic>(values + i * size, size).0[0]);
                    let (at, value) = (at + i * size, own.unwrap_or(value));
                    let seen = || load::<Ordered>(at, size).0[0];
                    poll::watch_words(
                        pe.handle,
                        WaitSite { topic: Topic::word(cmp, kind), at, site: Location::caller() },
                        || cmp.holds(key(seen()), key(value)).then_some(()),
                        #[inline(always)]
                        |values| values.set_all([at as u64, value, seen(), 1]),
                    );
                }
            }
        }
    }
}
