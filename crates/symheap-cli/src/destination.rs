//! A file for the result of a job.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

/// It is opened before the job, so that a wrong path costs no run.
pub struct Destination {
    path: PathBuf,
    file: File,
}

impl Destination {
    /// What the file holds stays until there is more.
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        Ok(Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path })
    }

    pub fn fill(self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        // Not all that can be written has a length.
        let _ = self.file.set_len(0);
        let mut out = BufWriter::new(self.file);
        let written = write(&mut out).and_then(|()| out.flush());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
