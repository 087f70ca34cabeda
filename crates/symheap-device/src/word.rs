//! Atomic operations on one word, for kernels and hosts alike.
//!
//! Over PCIe a GPU's atomics on host memory are not atomic against a CPU's, or another GPU's. So
//! the side that owns a space performs its atomics, and a kernel asks its host.

use core::mem::offset_of;

use crate::abi::{self, Handle};
use crate::arch::{self, Bits, Load, Ordered, Relaxed, Store, Update, own};
use crate::element::{Code, Kind, Number};
use crate::{poll, thread};

/// Does `op` with `value`, and returns what the word held if `fetch`. Only a compare-and-swap
/// uses `expected`.
///
/// # Safety
/// `at` is an aligned `T` in a heap, which no reference points at.
#[inline(always)]
pub unsafe fn perform<T: Number>(
    op: Update,
    fetch: bool,
    at: usize,
    value: u64,
    expected: u64,
) -> u64 {
    // SAFETY: the caller's contract.
    unsafe {
        let code = match op {
            Update::Fetch => return Ordered::load::<T>(at).0[0],
            Update::Set => {
                Relaxed::store::<T>(at, value.into());
                return 0;
            }
            Update::CompareSwap => return arch::compare_swap::<T>(at, expected, value),
            Update::Swap => None,
            Update::Add => Some(Code::Sum),
            Update::And => Some(Code::And),
            Update::Or => Some(Code::Or),
            Update::Xor => Some(Code::Xor),
            Update::Min => Some(Code::Min),
            Update::Max => Some(Code::Max),
        };
        if let Some(old) = arch::update(T::KIND, op, fetch, at, value) {
            return old;
        }
        let wide = |word| T::from_word(word).widen();
        let mut old = Ordered::load::<T>(at).0[0];
        loop {
            let new = code.map_or(value, |code| {
                T::narrow(T::combine(code, wide(old), wide(value))).to_word()
            });
            // A change of nothing, such as adding zero, takes effect at the load.
            let seen = if new == old { old } else { arch::compare_swap::<T>(at, old, new) };
            if seen == old {
                return old;
            }
            old = seen;
        }
    }
}

/// An atomic that a kernel has its host perform. It lies in host memory.
#[repr(C, align(64))]
pub struct Request {
    /// 1 + 256 * [`Kind`] + [`Update`], which the kernel writes last. The host clears it.
    asked: u64,
    at: u64,
    /// The operand, and then the answer.
    value: u64,
    expected: u64,
}

impl Request {
    /// Performs the request at `request`, and says whether there was one.
    ///
    /// # Safety
    /// It is one of a PE's requests, and only the calling thread serves those.
    #[cfg(not(target_arch = "nvptx64"))]
    pub unsafe fn serve(request: usize) -> bool {
        // SAFETY: the caller's contract, and that of `ask_host` for the word.
        unsafe {
            let field = |offset| Ordered::load::<u64>(request + offset).0[0];
            let Some(code) = (field(offset_of!(Self, asked)) as u32).checked_sub(1) else {
                return false;
            };
            let (kind, op) = Kind::from_code(code >> 8)
                .zip(Update::from_code(code & 0xff))
                .expect("a kernel wrote the request");
            let [at, value, expected] =
                [offset_of!(Self, at), offset_of!(Self, value), offset_of!(Self, expected)]
                    .map(field);
            let old = crate::for_kind!(kind, |T| perform::<T>(op, true, at as _, value, expected));
            Relaxed::store::<u64>(request + offset_of!(Self, value), old.into());
            Ordered::store::<u64>(request + offset_of!(Self, asked), Bits::default());
        }
        true
    }
}

/// Has this PE's host [`perform`] an operation, after all that the caller did.
///
/// # Safety
/// `at` is an aligned word of that kind in the host window.
#[inline(always)]
pub unsafe fn ask_host(
    handle: Handle,
    kind: Kind,
    op: Update,
    at: usize,
    value: u64,
    expected: u64,
) -> u64 {
    core::hint::cold_path();
    let index = (thread::rank() as u32 + thread::block_rank() as u32 * 37) as usize % abi::REQUESTS;
    let lock = handle.control() + abi::REQUEST_LOCKS + 4 * index;
    // SAFETY: the control block has the locks and the requests' address, and the lock is ours.
    unsafe {
        poll::spin(handle, || own::lock(lock).then_some(()));
        let request = handle.pointer(abi::REQUESTS_ADDRESS) + index * size_of::<Request>();
        let (asked, answer) = (offset_of!(Request, asked), offset_of!(Request, value));
        Relaxed::store::<u64>(request + offset_of!(Request, at), (at as u64).into());
        Relaxed::store::<Bits>(request + answer, Bits([value, expected]));
        Ordered::store::<u64>(request + asked, (1 + 256 * kind as u64 + op as u64).into());
        poll::spin(handle, || {
            // To the emulator this is work, not a wait that may be stuck.
            arch::pause(false);
            (Ordered::load::<u64>(request + asked).0[0] == 0).then_some(())
        });
        let old = Relaxed::load::<u64>(request + answer).0[0];
        Ordered::store::<u32>(lock, Bits::default());
        old
    }
}
