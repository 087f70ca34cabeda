//! Making the global variables of a C program's PEs symmetric.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use symheap_device::abi::Call;

use crate::base::Bytes;
use crate::bootstrap::unix::ExportedChunk;
use crate::pe::{GlobalsMap, Process, bounce};
use crate::team::Exchange;
use crate::{Result, ensure};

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

impl Globals<'_> {
    /// Tells the job about the variables of PE `me`. Call it before that PE's first step.
    pub(super) fn offer(&self, process: &Process, me: usize) {
        crate::job::note_variables(self.start..self.start + self.bytes, self.file);
        process.membership.job.offer_globals(me, self.file);
    }
}

/// Collective. Makes the variables symmetric if all PEs run the same program.
pub fn share(
    process: &Process,
    world: &mut Exchange,
    globals: Option<&Globals>,
) -> Result<GlobalsMap> {
    let (job, me) = (&process.membership.job, world.channel.rank);
    let (here, rank) = (job.local_pes(), job.local_rank(me));
    let peer = |step| here[(rank + step) % here.len()];
    // Containers, and processes that may not be traced, cannot open each other's files later.
    let is_lazy =
        globals.is_some() && job.has_many_local_pes() && job.open_globals(peer(1)).is_ok();
    let [bytes, fingerprint] = globals.map_or([0; 2], |it| [it.bytes as u64, it.fingerprint]);
    let all = world.all_gather(Call::Init, &[bytes, fingerprint, is_lazy.into()])?;
    let is_symmetric = all.iter().all(|theirs| theirs[..2] == [bytes, fingerprint]);
    let start = globals.map_or(0, |globals| globals.start);
    let Some(&Globals { file, bytes, .. }) = globals.filter(|_| is_symmetric) else {
        return Ok(GlobalsMap::new(&process.host_window, me, start, 0));
    };
    // In a small segment, the bounce buffers may begin below the middle of the rest.
    let most = (1usize << (job.segment_shift() - 1)).min(bounce::start(job) - job.globals_offset());
    ensure!(bytes <= most, Limit, "global variables can take {}", Bytes(most as u128));
    let map = GlobalsMap::new(&process.host_window, me, start, bytes);
    map.add(me, file)?;
    if let Some(link) = &process.membership.link
        && here.iter().any(|&pe| all[pe][2] == 0)
    {
        let exported = |step| Ok(ExportedChunk { pe: peer(step), offsets: 0..bytes, file });
        let take = |theirs: ExportedChunk<OwnedFd>| map.add(theirs.pe, theirs.file.as_fd());
        link.exchange((job, me), (1..here.len()).map(exported), take, || map.is_complete())?;
    }
    Ok(map)
}
