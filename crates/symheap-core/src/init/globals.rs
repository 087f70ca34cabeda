//! Mapping the global variables of a C program's PEs into the host window.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::mm::{self, MapFlags, ProtFlags};
use symheap_device::abi::Call;

use crate::base::Bytes;
use crate::bootstrap::unix::ExportedChunk;
use crate::pe::{Process, bounce};
use crate::team::Exchange;
use crate::{Error, Result, bail, ensure};

/// A memory file that holds a program's global variables.
pub struct Globals<'a> {
    /// The file.
    pub file: BorrowedFd<'a>,
    /// The address at which the program has the file mapped.
    pub start: usize,
    /// Its size, in whole pages.
    pub bytes: usize,
    /// A hash that is equal in programs whose variables have the same layout.
    pub fingerprint: u64,
}

/// Collective. Maps the variables of each local PE into that PE's segment, and returns their size.
/// The size is 0 unless all PEs run the same program.
pub fn share(process: &Process, world: &mut Exchange, globals: Option<&Globals>) -> Result<usize> {
    let (job, me) = (&process.membership.job, world.channel.rank);
    if let Some(&Globals { file, start, bytes, .. }) = globals {
        crate::job::note_variables(start..start + bytes, file);
    }
    let [bytes, fingerprint] = globals.map_or([0; 2], |it| [it.bytes as u64, it.fingerprint]);
    let own = [bytes, fingerprint, 1 << job.segment_shift()];
    let all = world.all_gather(Call::Init, &own)?;
    if let Some(pe) = all.iter().position(|theirs| theirs[2] != own[2]) {
        let [ours, theirs] = [own[2], all[pe][2]].map(|bytes| Bytes(bytes.into()));
        bail!(
            Limit,
            "its heap can have {ours} and that of PE {pe} {theirs}: give all nodes the same `ulimit -v` and `ulimit -f`"
        );
    }
    let Some(&Globals { file, bytes, .. }) =
        globals.filter(|_| all.iter().all(|theirs| *theirs == own))
    else {
        return Ok(0);
    };
    // In a small segment, the bounce buffers may begin below the middle of the rest.
    let segment = 1 << job.segment_shift();
    let above = if job.is_multi_node() { bounce::all_bytes(job) } else { 0 };
    let most = (segment / 2).min(segment - above - job.globals_offset());
    ensure!(bytes <= most, Limit, "global variables can take {}", Bytes(most as u128));
    let mapped = Cell::new(0);
    let map = |pe: usize, file: BorrowedFd| {
        let at = job.segment_in(&process.host_window, pe) + job.globals_offset();
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        mapped.set(mapped.get() + 1);
        // SAFETY: replaces a part of our window that is kept for this, and that nothing uses yet.
        unsafe {
            mm::mmap(at as _, bytes, access, flags, file, 0)
                .map_err(Error::system("map a PE's global variables"))?;
            let _ = mm::madvise(at as _, bytes, mm::Advice::LinuxDontDump);
        }
        process.host_window.open(at..at + bytes)
    };
    map(me, file)?;
    if let Some(link) = &process.membership.link {
        let (here, own) = (job.local_pes(), job.local_rank(me));
        let exported = |step| {
            Ok(ExportedChunk { pe: here[(own + step) % here.len()], offsets: 0..bytes, file })
        };
        let take =
            |exported: ExportedChunk<std::os::fd::OwnedFd>| map(exported.pe, exported.file.as_fd());
        link.exchange((job, me), (1..here.len()).map(exported), take, || {
            mapped.get() == here.len()
        })?;
    }
    Ok(bytes)
}
