//! A stream's collective or message between nodes, whose data passes through pinned memory.

use core::mem::offset_of;

use super::Rows;
use crate::abi::{Progress, RequestHeader};
use crate::arch::{self, Relaxed};
use crate::{Group, Param, Pe, Scope, proxy, thread};

/// A collective request, with the copies that one block makes before, during and after it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SlotCall {
    /// The request's header. It blocks.
    pub header: RequestHeader,
    /// Its words.
    pub words: [usize; 7],
    /// The destination, the source and the size of the copy before the request, and of the one after it.
    pub copies: [[usize; 3]; 2],
    /// The address of the [`Rows`] that the proxy [asks the block to copy](Progress::NeedsCopy), or 0
    /// if it will not ask.
    pub asked: usize,
    /// The address of a [count](super::Work::Count) to add to at the end, or 0.
    pub count: usize,
}

// SAFETY: it is `repr(C)`, and made of integers.
unsafe impl Param for SlotCall {}

impl SlotCall {
    /// Runs the calling thread's share of the call, in a grid of one block.
    ///
    /// # Safety
    /// The copies are within global memory, and the words are valid for the request.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn run(self, pe: Pe) {
        arch::await_earlier_grids();
        let (rank, size) = (thread::grid_rank() as u32, thread::grid_size() as u32);
        let (block, handle, header) =
            (Group { pe, scope: Scope::Grid, rank, size }, pe.handle, self.header);
        let [before, after] = self.copies.map(
            #[inline(always)]
            |[dst, src, bytes]| Rows::contiguous(dst, src, bytes),
        );
        let (mut rows, mut progress) = (before, Progress::Free as u32);
        // SAFETY: the call's copies and its request are valid, as this function requires. The proxy
        // asks only for copies between the request's buffers and the team's pinned memory.
        unsafe {
            loop {
                rows.copy(block);
                thread::sync_block();
                // This keeps the loop from being unrolled, which would repeat the copy's code.
                progress = arch::opaque(progress);
                if progress == Progress::Done as u32 {
                    break;
                }
                if block.rank == 0 {
                    match progress == Progress::Free as u32 {
                        true => proxy::post_for_team(handle, header, self.words),
                        false => proxy::set_progress(handle, header, Progress::Posted),
                    }
                    proxy::await_progress(handle, header, |now| now >= Progress::Done as u32);
                }
                thread::sync_block();
                // The proxy now waits for this block, so all threads read the same value.
                progress = match self.asked {
                    0 => Progress::Done as u32,
                    _ => proxy::progress(handle, header),
                };
                rows = if progress == Progress::Done as u32 { after } else { self.asked() };
            }
            if block.rank == 0 && self.count != 0 {
                arch::own::add_release(self.count, 1);
            }
        }
    }

    /// # Safety
    /// The proxy has asked for a copy.
    #[inline(always)]
    unsafe fn asked(self) -> Rows {
        // SAFETY: the proxy has written aligned `Rows` there, whose fields are words.
        let word = |offset| unsafe { arch::read::<Relaxed, usize, usize>(self.asked + offset) };
        Rows {
            dst: word(offset_of!(Rows, dst)),
            dst_step: word(offset_of!(Rows, dst_step)) as isize,
            src: word(offset_of!(Rows, src)),
            src_step: word(offset_of!(Rows, src_step)) as isize,
            bytes: word(offset_of!(Rows, bytes)),
            count: word(offset_of!(Rows, count)),
        }
    }
}
