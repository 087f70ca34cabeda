//! A range of address space that is unmapped on drop.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::base::Bytes;
use crate::{Error, Result, ensure, error};

pub(super) fn file_bytes(file: BorrowedFd<'_>) -> usize {
    rustix::fs::fstat(file).map_or(0, |stat| stat.st_size as usize)
}

pub struct Mapping {
    start: usize,
    bytes: usize,
}

impl Mapping {
    /// Zeroed private memory that costs nothing until it is touched.
    pub fn private(bytes: usize) -> Result<Self> {
        Self::reserve(bytes, 1, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Address space that cannot be accessed.
    pub(super) fn inaccessible(bytes: usize, align: usize) -> Result<Self> {
        Self::reserve(bytes, align, ProtFlags::empty())
    }

    /// Maps `bytes` of `file` from `offset`, at an address that is a multiple of `align`.
    pub fn shared(file: BorrowedFd<'_>, offset: usize, bytes: usize, align: usize) -> Result<Self> {
        Self::of_file(file, offset, bytes, align, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Like [`shared`](Self::shared), with the protection `access`.
    pub(super) fn of_file(
        file: BorrowedFd<'_>,
        offset: usize,
        bytes: usize,
        align: usize,
        access: ProtFlags,
    ) -> Result<Self> {
        // An access past the file's end would raise `SIGBUS`.
        let needed = Bytes((offset + bytes) as u128);
        ensure!(
            offset + bytes <= file_bytes(file),
            Limit,
            "this needs a sparse file of {needed}, which `ulimit -f` does not allow"
        );
        let mapping = Self::inaccessible(bytes, align)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: replaces part of a reservation that nothing uses yet.
        unsafe {
            mm::mmap(mapping.start as _, bytes, access, flags, file, offset as u64)
                .map_err(Error::system("map the job's memory"))?;
            // A core dump would fill in the whole sparse file.
            let _ = mm::madvise(mapping.start as _, bytes, Advice::LinuxDontDump);
        }
        Ok(mapping)
    }

    fn reserve(bytes: usize, align: usize, access: ProtFlags) -> Result<Self> {
        let (len, flags) = (bytes + align - 1, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let at = unsafe { mm::mmap_anonymous(null_mut(), len, access, flags) }.map_err(|cause| {
            let bytes = Bytes(bytes as u128);
            error!(System, "cannot reserve {bytes} of address space (see `ulimit -v`): {cause}")
        })? as usize;
        let start = at.next_multiple_of(align);
        let end = (start + bytes).next_multiple_of(rustix::param::page_size());
        // The padding would count against `ulimit -v`.
        for padding in [at..start, end..at + len].into_iter().filter(|padding| !padding.is_empty())
        {
            // SAFETY: these pages of the new mapping are outside the part that is used.
            let _ = unsafe { mm::munmap(padding.start as _, padding.len()) };
        }
        Ok(Self { start, bytes })
    }

    #[inline]
    pub fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // The C library's function is the one that registration caches hook.
        // SAFETY: whoever holds an address in the mapping keeps the mapping alive.
        unsafe { libc::munmap(self.start as _, self.bytes) };
    }
}
