//! A PE's staging buffers, which all of its teams share.
//!
//! A block takes one for the length of a call. It never waits for one, since the holder may be
//! waiting for a peer. If a member finds none, all use their channel's much smaller scratch.
//!
//! A free buffer's lock word names the channel that held it last. The calls on one channel are
//! ordered anyway, so a block needs a fence only if the buffer comes from another.

use super::channel::{Channel, lane};
use crate::abi::{self, Handle};
use crate::arch::{self, Fence, own};

/// Stands for no buffer.
pub const NONE: u32 = 0xff;
const _: () = assert!(abi::STAGING_BUFFERS <= NONE as usize);
/// The lock word of a buffer that is in use.
const TAKEN: u32 = 1;

/// In one warp, tries to take buffer `number` of `count`. Returns what [`take`] needs, so that nothing
/// waits for the answer until then.
#[inline(always)]
pub fn try_take(channel: &Channel, number: u32, count: u32) -> u32 {
    match (lane(), number < count) {
        // SAFETY: the control block has a lock word for each buffer.
        (0, true) => unsafe { own::swap(lock_of(channel, number), TAKEN) },
        (0, false) => TAKEN,
        _ => 0,
    }
}

/// In one warp, takes a buffer for a block of `blocks`, given the result of its try for the buffer of
/// its own number. Returns the buffer or [`NONE`], and whether the warp has acquired another channel's
/// accesses to it, which it must release to the peers.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn take(channel: &Channel, first_try: u32, blocks: u32, count: u32) -> (u32, bool) {
    let (mut number, mut found) = (channel.index, first_try);
    while found == TAKEN && number < count {
        core::hint::cold_path();
        number += blocks;
        found = try_take(channel, number, count);
    }
    let (number, found) = (arch::shuffle(number, 0), arch::shuffle(found, 0));
    let acquires = found != TAKEN && found != name(channel);
    if acquires {
        arch::fence(Fence::Acquire);
        arch::sync_warp();
    }
    (if found == TAKEN { NONE } else { number }, acquires)
}

/// In one warp, gives a buffer back. An atomic passes on what earlier holders have released, so a
/// block releases only if the buffer `was_used`.
#[inline(always)]
pub fn give_back(channel: &Channel, number: u32, was_used: bool) {
    if number != NONE && lane() == 0 {
        let lock = lock_of(channel, number);
        // SAFETY: the control block has a lock word for each buffer.
        unsafe {
            if was_used {
                own::add_release(lock, name(channel) - TAKEN);
            } else {
                own::add(lock, name(channel) - TAKEN);
            }
        }
    }
}

#[inline(always)]
fn name(channel: &Channel) -> u32 {
    channel.private() as u32
}

/// This PE's address of buffer `number`.
#[inline(always)]
pub fn address(handle: Handle, number: u32) -> usize {
    handle.control() | (abi::STAGING as u32 + number * abi::STAGING_BYTES as u32) as usize
}

#[inline(always)]
fn lock_of(channel: &Channel, number: u32) -> usize {
    channel.at_home(abi::STAGING_LOCKS as u32 + 32 * number)
}
