//! Having the host do what a kernel cannot. Each request is complete when its call returns.
//!
//! Over PCIe a GPU's atomics on host memory are not atomic against a CPU's, or another GPU's, so the
//! side that owns a space performs them. And only the host reaches another machine.

use core::mem::offset_of;

use crate::abi::{
    self, AmoOp, Awaited, DataType, Handle, ProxyOp, REQUEST_DATA, Request, RequestHeader,
};
use crate::arch::{self, Bits, Load, Ordered, Relaxed, Store, own, unit};
use crate::{Group, Route, Source, poll, thread};

/// How a request names this PE's symmetric address `at` on PE `pe` of another machine. A place on
/// this machine is its address.
#[inline(always)]
pub fn place(at: usize, pe: usize) -> usize {
    at | (pe + 1) << abi::REMOTE_PE_SHIFT
}

/// A request that the calling thread has to itself.
#[derive(Clone, Copy)]
struct Claim {
    handle: Handle,
    index: u32,
    at: usize,
}

impl Claim {
    #[inline(always)]
    fn take(handle: Handle) -> Self {
        core::hint::cold_path();
        // Nothing here is worth a register on the usual path.
        let handle = Handle(arch::moved(handle.0 as usize, 0) as u64);
        let mut index = arch::here(thread::rank() as u32) + thread::block_rank() as u32 * 37;
        // The holder of one may be in a collective that waits for this thread, so it tries them all.
        poll::spin(handle, Awaited::Proxy, || {
            index = (index + 1) % abi::REQUESTS as u32;
            // SAFETY: the control block has a lock for each request.
            unsafe { own::lock(Self::lock(handle, index)) }.then_some(())
        });
        let at = handle.pointer(abi::REQUESTS_ADDRESS) + index as usize * size_of::<Request>();
        Self { handle, index, at }
    }

    #[inline(always)]
    fn lock(handle: Handle, index: u32) -> usize {
        handle.control() | (abi::REQUEST_LOCKS as u32 + 4 * index) as usize
    }

    #[inline(always)]
    fn word(self, i: usize) -> usize {
        self.at + offset_of!(Request, words) + 8 * i
    }

    #[inline(always)]
    fn data(self) -> usize {
        self.at + offset_of!(Request, data)
    }

    /// Makes the request, after all that the caller did, and waits for it.
    ///
    /// # Safety
    /// The host may do what it says.
    #[inline(always)]
    unsafe fn ask<const N: usize>(self, header: RequestHeader, words: [usize; N]) {
        // SAFETY: the request is ours, and has that many words.
        unsafe {
            unroll!(i in [0 1 2 3 4 5 6] {
                if let Some(&word) = words.get(i) {
                    Relaxed::store::<u64>(self.word(i), (word as u64).into());
                }
            });
            Ordered::store::<u64>(self.at, header.0.into());
            poll::spin(self.handle, Awaited::Proxy, || {
                let state = Ordered::load::<u64>(self.at).0[0] as u8;
                if state != ProxyOp::Taken as u8 {
                    // To the emulator this is work, not a wait that may be stuck.
                    arch::pause(false);
                }
                (state == ProxyOp::Done as u8).then_some(())
            });
        }
    }

    #[inline(always)]
    fn release(self) {
        // SAFETY: the lock is ours.
        unsafe { Ordered::store::<u32>(Self::lock(self.handle, self.index), Bits::default()) }
    }
}

/// Has the host do an errand, and returns its second word.
///
/// # Safety
/// What the words name stays mapped, and is fit for the errand.
#[inline(always)]
pub unsafe fn ask<const N: usize>(handle: Handle, header: RequestHeader, words: [usize; N]) -> u64 {
    let claim = Claim::take(handle);
    // SAFETY: the caller's contract, and the request is ours.
    let answer = unsafe {
        claim.ask(header, words);
        Relaxed::load::<u64>(claim.word(1)).0[0]
    };
    claim.release();
    answer
}

/// Has the host do an atomic, and returns the old value.
///
/// # Safety
/// The [`place`] is an aligned word of that kind.
#[inline(always)]
pub unsafe fn update(
    handle: Handle,
    kind: DataType,
    op: AmoOp,
    place: usize,
    operands: [u64; 2],
) -> u64 {
    let header = RequestHeader::new(ProxyOp::Amo, [kind as u32, op as u32], 0);
    // SAFETY: the caller's contract.
    unsafe { ask(handle, header, [place, operands[0] as usize, operands[1] as usize]) }
}

#[inline(always)]
fn way(is_put: bool) -> RequestHeader {
    RequestHeader::new(if is_put { ProxyOp::Put } else { ProxyOp::Get }, [0; 2], 0)
}

/// # Safety
/// The [`place`] is a `T`, which has no padding.
#[inline(always)]
pub unsafe fn write<T>(handle: Handle, place: usize, value: T) {
    // SAFETY: the caller's contract, and the request is ours.
    unsafe {
        if size_of::<T>() > REQUEST_DATA {
            let local = (&raw const value as usize, false);
            return pieces::<T, arch::Generic>(handle, [0, 1], true, place, local, size_of::<T>());
        }
        let claim = Claim::take(handle);
        arch::write::<Relaxed, T, T>(claim.data(), value);
        claim.ask(way(true), [place, claim.data(), size_of::<T>()]);
        claim.release();
    }
}

/// # Safety
/// The [`place`] is a `T`, and any bits are one.
#[inline(always)]
pub unsafe fn read<T>(handle: Handle, place: usize) -> T {
    // SAFETY: the caller's contract, and the request is ours.
    unsafe {
        if size_of::<T>() > REQUEST_DATA {
            let mut value = core::mem::MaybeUninit::<T>::uninit();
            let local = (value.as_mut_ptr() as usize, false);
            pieces::<T, arch::Generic>(handle, [0, 1], false, place, local, size_of::<T>());
            return value.assume_init();
        }
        let claim = Claim::take(handle);
        claim.ask(way(false), [place, claim.data(), size_of::<T>()]);
        let value = arch::read::<Relaxed, T, T>(claim.data());
        claim.release();
        value
    }
}

/// The share of a transfer that falls to thread `rank` of `size`. If the host reaches the local
/// side that is all of it for the first, and otherwise the pieces travel in the requests.
///
/// # Safety
/// Both sides are `bytes` of `T`s.
#[inline(always)]
unsafe fn pieces<T, A: Load + Store>(
    handle: Handle,
    [rank, size]: [usize; 2],
    is_put: bool,
    place: usize,
    (local, host_reaches): (usize, bool),
    bytes: usize,
) {
    let skip = rank * REQUEST_DATA;
    if skip >= bytes || host_reaches && rank > 0 {
        return;
    }
    // Few values last from one piece to the next, or this would set the kernel's count of registers.
    let (claim, mut place, mut local) = (Claim::take(handle), place + skip, local + skip);
    let (mut left, step) = (bytes - skip, size * REQUEST_DATA);
    // SAFETY: the caller's contract, and a piece fits the request.
    unsafe {
        loop {
            let carried = if host_reaches { 0 } else { left.min(REQUEST_DATA) as u32 };
            if is_put {
                carry::<T, A, Relaxed>(claim.data(), local, carried);
            }
            let near = if host_reaches { [local, left] } else { [claim.data(), carried as usize] };
            claim.ask(way(is_put), [place, near[0], near[1]]);
            if !is_put {
                carry::<T, Relaxed, A>(local, claim.data(), carried);
            }
            if host_reaches || left <= step {
                return claim.release();
            }
            (place, local, left) = (place + step, local + step, left - step);
        }
    }
}

/// # Safety
/// Both sides are `bytes` of `T`s.
#[inline(always)]
unsafe fn carry<T, L: Load, S: Store>(dst: usize, src: usize, bytes: u32) {
    let mut done = 0;
    while done < bytes {
        // SAFETY: the caller's contract.
        unsafe { S::store::<T>(dst + done as usize, L::load::<T>(src + done as usize)) };
        done += unit::<T>() as u32;
    }
}

impl<R: Route> Group<R> {
    /// A put or a get of `len` elements at a [`place`] on another machine.
    ///
    /// # Safety
    /// Both sides have that many.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn transfer_remote<T, S: Source<T>>(
        self,
        is_put: bool,
        place: usize,
        local: usize,
        len: usize,
    ) {
        let (handle, bytes) = (self.pe.handle, len * size_of::<T>());
        // A request's own bytes save the host a copy from the GPU.
        let host_reaches = !S::PRIVATE && bytes > REQUEST_DATA && arch::host_reaches(handle, local);
        let threads = [arch::here(self.rank) as usize, self.size()];
        self.join();
        // SAFETY: the caller's contract.
        unsafe {
            pieces::<T, S::Access>(handle, threads, is_put, place, (local, host_reaches), bytes)
        };
        self.join();
    }
}
