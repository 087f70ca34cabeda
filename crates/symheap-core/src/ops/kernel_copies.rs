//! Copies that the proxy has a stream's waiting kernel make.
//!
//! The proxy cannot leave them to the driver. That holds back all new work while the program loads a
//! kernel or copies to pageable memory, and those calls wait for the stream that waits for the proxy.

use symheap_device::abi::{Progress, RequestHeader, Rows};

use super::CopyPath;
use crate::Result;
use crate::job::{Needs, Wait};
use crate::pe::{Pe, TeamBuffers};

/// The copies of one [`SlotCall`](symheap_device::abi::SlotCall).
#[derive(Clone, Copy)]
pub struct KernelCopies<'a> {
    pub pe: &'a Pe,
    /// The header of the request that the kernel waits for.
    pub header: RequestHeader,
    pub buffers: TeamBuffers,
}

impl KernelCopies<'_> {
    /// Copies from the call's buffers `to_host` memory of any kind, or back. The data passes through the
    /// team's input slot, and the copy is complete on return.
    ///
    /// # Safety
    /// The kernel waits for the request, and reaches its side of the rows. The other side is mapped.
    pub(super) unsafe fn copy(&self, rows: Rows, to_host: bool) -> Result<()> {
        for piece in pieces(rows.merged(), TeamBuffers::SLOT) {
            // The kernel uses wide accesses only if both sides have the same alignment.
            let slot = self.buffers.slots(0)[0] + if to_host { piece.src } else { piece.dst } % 16;
            let step = piece.bytes as isize;
            let fill = Rows { dst: slot, dst_step: step, ..piece }.merged();
            let empty = Rows { src: slot, src_step: step, ..piece }.merged();
            // SAFETY: a piece ends before the asked copy's place, and no other call uses the slots now.
            unsafe {
                match to_host {
                    true => self.ask(fill).and_then(|()| CopyPath::Cpu.copy_rows(empty))?,
                    false => CopyPath::Cpu.copy_rows(fill).and_then(|()| self.ask(empty))?,
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The kernel waits for the request, and reaches both sides of the rows.
    unsafe fn ask(&self, rows: Rows) -> Result<()> {
        let Self { pe, header, buffers } = *self;
        // SAFETY: the place is aligned and mapped, and the kernel reads it only once it is asked to.
        unsafe { (buffers.asked_copy() as *mut Rows).write(rows) };
        pe.set_progress(header, Progress::NeedsCopy);
        let is_done = || Ok((!pe.has_progress(header, Progress::NeedsCopy)).then_some(()));
        pe.job.wait(pe.me, is_done, || Ok(Wait::new(Needs::Outside, "waits for a copy on its GPU")))
    }
}

/// Cuts `rows` into pieces of at most `most` bytes: groups of short rows, or parts of a long one.
fn pieces(rows: Rows, most: usize) -> impl Iterator<Item = Rows> {
    (0..rows.bytes).step_by(most).flat_map(move |column| {
        let bytes = most.min(rows.bytes - column);
        (0..rows.count).step_by(most / bytes).map(move |first| {
            let ((dst, src), count) = (rows.row(first), (most / bytes).min(rows.count - first));
            Rows { dst: dst + column, src: src + column, bytes, count, ..rows }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fit_and_cover_each_byte_once() {
        let bytes_of = |rows: Rows| {
            rows.each().flat_map(move |(dst, src)| (0..rows.bytes).map(move |i| (dst + i, src + i)))
        };
        for (bytes, count) in [(0, 1), (3, 0), (3, 7), (8, 2), (19, 3)] {
            let rows = Rows { dst: 1000, dst_step: 20, src: 500, src_step: -30, bytes, count };
            assert!(pieces(rows, 8).all(|piece| (1..=8).contains(&(piece.bytes * piece.count))));
            let mut copied = Vec::from_iter(pieces(rows, 8).flat_map(bytes_of));
            copied.sort_unstable();
            assert_eq!(copied, Vec::from_iter(bytes_of(rows)));
        }
    }
}
