//! Exchanges within a warp. Every thread of the warp makes the same call.
//!
//! The last warp of a block may be short. Reading from a lane that it lacks gives the caller's
//! own value.

use bytemuck::Pod;

use crate::element::Code;
use crate::{Number, Operator, arch, thread};

/// Threads in a full warp.
pub const SIZE: usize = arch::WARP as usize;

/// This thread's number in its warp.
#[inline(always)]
pub fn lane() -> usize {
    thread::rank() % SIZE
}

/// This warp's number in its block.
#[inline(always)]
pub fn rank() -> usize {
    thread::rank() / SIZE
}

/// Threads in this warp.
#[inline(always)]
pub fn size() -> usize {
    ((thread::block_size() - rank() * SIZE) as u32).min(arch::WARP) as usize
}

/// Waits for the warp's other threads, and sees what they wrote.
#[inline(always)]
pub fn sync() {
    arch::sync_warp();
}

/// The `value` of lane `from`.
#[inline(always)]
pub fn shuffle<T: Pod>(mut value: T, from: usize) -> T {
    let from = if from < size() { from } else { lane() };
    for piece in bytemuck::bytes_of_mut(&mut value).chunks_mut(4) {
        let mut word = [0; 4];
        word[..piece.len()].copy_from_slice(piece);
        let got = arch::shuffle(u32::from_ne_bytes(word), from as u32).to_ne_bytes();
        piece.copy_from_slice(&got[..piece.len()]);
    }
    value
}

/// The `value` of lane `lane() ^ mask`.
#[inline(always)]
pub fn shuffle_xor<T: Pod>(value: T, mask: usize) -> T {
    shuffle(value, lane() ^ mask)
}

/// The `value` of lane `lane() - by`.
#[inline(always)]
pub fn shuffle_up<T: Pod>(value: T, by: usize) -> T {
    shuffle(value, lane().checked_sub(by).unwrap_or(SIZE))
}

/// The `value` of lane `lane() + by`.
#[inline(always)]
pub fn shuffle_down<T: Pod>(value: T, by: usize) -> T {
    shuffle(value, lane().saturating_add(by))
}

/// A bit for each lane whose `vote` is true. It is 64 bits wide so as to suit any GPU's warps.
#[inline(always)]
pub fn ballot(vote: bool) -> u64 {
    arch::ballot(vote).into()
}

/// Combines the lanes' values, and gives every lane the same result. The order is fixed, and `f16` and
/// `bf16` are accumulated in `f32`.
#[inline(always)]
pub fn reduce<T: Number>(value: T, op: impl Operator<T>) -> T {
    T::narrow(reduce_wide::<T>(value.widen(), op.code()))
}

#[inline(always)]
pub(crate) fn reduce_wide<T: Number>(mut value: T::Wide, op: Code) -> T::Wide {
    for by in [16, 8, 4, 2, 1] {
        let other = shuffle_down(value, by);
        if lane() + by < size() {
            value = T::combine(op, value, other);
        }
    }
    shuffle(value, 0)
}
