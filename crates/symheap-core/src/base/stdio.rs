//! The process's standard input, output and error, which belong to the program.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// Fills those of descriptors 0 to 2 that are closed, until the result is dropped. Otherwise the next
/// file that we or a dependency open would get the program's `printf`.
///
/// Reading or writing a placeholder fails with `EBADF` and `exec` closes it, so it still acts as closed.
pub fn fill_closed_stdio() -> Vec<OwnedFd> {
    let open = || rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    std::iter::from_fn(open).take_while(|file| file.as_raw_fd() <= libc::STDERR_FILENO).collect()
}

/// Fills closed standard descriptors permanently, since libfabric and the CUDA driver open files at
/// any time.
pub fn reserve_stdio() {
    fill_closed_stdio().into_iter().for_each(std::mem::forget);
}

/// Writes all of `bytes`, and waits for room even if another process has made `file` non-blocking.
pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&file, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}

/// Prints a message to standard error in one write. It takes no lock, neither Rust's `stderr` lock
/// nor a logger's, because a hung thread may hold it.
pub fn say(message: &str) {
    let _ = write_all(io::stderr(), format!("symheap: {message}\n").as_bytes());
}
