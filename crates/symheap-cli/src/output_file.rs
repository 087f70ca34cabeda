//! A file for the result of a job.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// A kind of file that the command writes.
pub struct Format {
    /// The option that names the file.
    pub option: &'static str,
    /// Text near the start of every such file, which tells an earlier result from a user's own file.
    pub signature: &'static str,
}

/// It is checked before the job, so that a wrong path costs no run.
pub struct Destination {
    path: PathBuf,
    format: Format,
    file: File,
    /// Whether we created the file, and have not filled it yet.
    is_placeholder: bool,
}

impl Destination {
    /// What the file holds stays until there is more.
    pub fn open(path: PathBuf, format: Format) -> Result<Self> {
        let is_placeholder = fs::symlink_metadata(&path).is_err();
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let destination = Self { path, format, file, is_placeholder };
        destination.check_replaceable().map(|()| destination)
    }

    /// With its name forgotten, an option takes the next word, which is the user's program.
    fn check_replaceable(&self) -> Result<()> {
        let Format { option, signature } = self.format;
        let (path, mut start) = (self.path.display(), Vec::new());
        if self.file.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            File::open(&self.path)
                .and_then(|file| file.take(1024).read_to_end(&mut start))
                .with_context(|| format!("cannot read {path}"))?;
            ensure!(
                String::from_utf8_lossy(&start).contains(signature),
                "{option} will not replace {path}, which it did not write: give it the name of a new file"
            );
        }
        Ok(())
    }

    pub fn fill(mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.is_placeholder = false;
        // The job may have written a file of the same name.
        self.check_replaceable()?;
        // Not all that can be written has a length.
        let _ = self.file.set_len(0);
        let mut out = BufWriter::new(&self.file);
        let written = write(&mut out).and_then(|()| out.flush());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if self.is_placeholder && fs::metadata(&self.path).is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
