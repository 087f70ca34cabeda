//! Opening the memory file that holds another PE's global variables, with no help from that PE.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Mode, OFlags, Stat};

use super::Job;

/// Where a PE has its file open, and which file that is.
#[repr(C)]
pub(super) struct GlobalsFile {
    descriptor: AtomicU64,
    identity: [AtomicU64; 2],
}

fn identity(stat: Stat) -> [u64; 2] {
    [stat.st_dev, stat.st_ino]
}

impl Job {
    /// Offers `file` as that of `pe`, which is in this process. Peers may open it after the next step.
    pub(crate) fn offer_globals(&self, pe: usize, file: BorrowedFd) {
        let record = &self.record(pe).globals;
        record.descriptor.store(file.as_raw_fd() as u64, Relaxed);
        let words = record.identity.iter().zip(fs::fstat(file).map_or([0; 2], identity));
        words.for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Opens the file that `pe` has offered. That fails if `/proc` hides its process from this one.
    pub(crate) fn open_globals(&self, pe: usize) -> io::Result<OwnedFd> {
        let GlobalsFile { descriptor, identity: known } = &self.record(pe).globals;
        let (process, descriptor) =
            (self.pe_waits(pe).process.load(Relaxed), descriptor.load(Relaxed));
        let check = |stat| match identity(stat) == known.each_ref().map(|word| word.load(Relaxed)) {
            true => Ok(()),
            false => Err(io::Error::other("the PE has closed their file")),
        };
        let open = |path: PathBuf| {
            // In another PID namespace the path could name any file, and opening some has effects.
            check(fs::stat(&path)?)?;
            let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
            check(fs::fstat(&file)?).map(|()| file)
        };
        // The main thread lists no files once it has called `pthread_exit`, so try each thread.
        let mut opened = Err(io::ErrorKind::NotFound.into());
        for thread in std::fs::read_dir(format!("/proc/{process}/task"))?.flatten() {
            opened = opened.or_else(|_| open(thread.path().join(format!("fd/{descriptor}"))));
        }
        opened
    }
}
