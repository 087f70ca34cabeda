//! Reading a sparse memory file without filling it in.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{SeekFrom, seek};

/// The parts of `offsets` of a sparse file that have been touched.
pub(super) fn data_in(
    file: BorrowedFd,
    mut offsets: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = seek(file, SeekFrom::Data(offsets.start as u64)).ok()? as usize;
        if start >= offsets.end {
            return None;
        }
        offsets.start = offsets.end.min(seek(file, SeekFrom::Hole(start as u64)).ok()? as usize);
        Some(start..offsets.start)
    })
}

/// Copies `offsets` of a sparse file to zeroed memory at `to`. Holes stay untouched on both sides,
/// and sanitizers do not see the copy as an access by the program.
///
/// # Safety
/// `to` is valid for `offsets.len()` bytes, and nothing else uses them.
pub unsafe fn copy_data(file: BorrowedFd, offsets: Range<usize>, to: usize) -> std::io::Result<()> {
    for mut part in data_in(file, offsets.clone()) {
        while !part.is_empty() {
            let at = to + (part.start - offsets.start);
            // SAFETY: the part is within the bytes at `to`, which are ours, as this function requires.
            let bytes = unsafe { std::slice::from_raw_parts_mut(at as *mut u8, part.len()) };
            match rustix::io::pread(file, bytes, part.start as u64)? {
                0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
                read => part.start += read,
            }
        }
    }
    Ok(())
}
