//! Output files, such as traces and plots, which never overwrite a file of the user's own.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// A kind of file that the command writes.
pub struct Format {
    /// The option that names the file.
    pub option: &'static str,
    /// Text near the start of every such file, by which an earlier result is recognised.
    pub signature: &'static str,
}

/// A file that is opened before the job starts, so that a wrong path does not waste a run.
pub struct OutputFile {
    path: PathBuf,
    format: Format,
    file: File,
    /// Whether we created the file, and have not filled it yet.
    is_placeholder: bool,
}

impl OutputFile {
    /// Opens or creates the file. Its contents stay until [`fill`](Self::fill) replaces them.
    pub fn open(path: PathBuf, format: Format) -> Result<Self> {
        let is_placeholder = fs::symlink_metadata(&path).is_err();
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let output = Self { path, format, file, is_placeholder };
        output.check_replaceable().map(|()| output)
    }

    /// Fails unless the file is empty or an earlier result. If the user forgets the file name, the option
    /// takes the next word, which is the user's program.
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
        // Truncating fails on pipes and devices, which can still be written.
        let _ = self.file.set_len(0);
        let mut out = BufWriter::new(&self.file);
        let written = write(&mut out).and_then(|()| out.flush());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_placeholder && fs::metadata(&self.path).is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
