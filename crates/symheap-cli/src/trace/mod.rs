//! The files of `symheap run --trace`.

mod timeline;
mod traffic;

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use symheap::internal::{Job, Trace};

/// The timeline's, and the picture's.
pub struct Files([(PathBuf, File); 2]);

impl Files {
    /// Before the job, so that a wrong path costs no run. What they hold stays until there is more.
    pub fn create(timeline: &Path) -> Result<Self> {
        let open = |path: PathBuf| {
            let file = File::options().write(true).create(true).truncate(false).open(&path);
            anyhow::Ok((
                path.clone(),
                file.with_context(|| format!("cannot write {}", path.display()))?,
            ))
        };
        Ok(Self([open(timeline.into())?, open(timeline.with_added_extension("svg"))?]))
    }

    /// The PEs have ended. There is a job for each machine that this one pretends to be.
    pub fn write(self, jobs: &[&Job], command: &[OsString]) -> Result<()> {
        let job_of = |pe| jobs.iter().find(|job| job.is_here(pe)).unwrap_or(&jobs[0]);
        let traces = (0..jobs[0].pes())
            .map(|pe| Trace::read(job_of(pe), pe))
            .collect::<symheap::Result<Vec<_>>>()?;
        let command: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        for ((path, file), write) in self.0.iter().zip([timeline::write, traffic::write]) {
            // Not all that can be written has a length.
            let _ = file.set_len(0);
            let mut out = BufWriter::new(file);
            let written = write(&mut out, &traces, &command.join(" ")).and_then(|()| out.flush());
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        for (pe, trace) in traces.iter().enumerate().filter(|(_, trace)| trace.lost > 0) {
            eprintln!(
                "symheap: warning: PE {pe}: the timeline has no room for its last {} events",
                trace.lost
            );
        }
        Ok(())
    }
}
