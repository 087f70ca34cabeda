//! Forwarding the PEs' output line by line, so that their lines do not mix.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};
use symheap_core::base::stdio::write_all;
use symheap_core::say;

/// A longer line is forwarded in pieces.
const LONGEST_LINE: usize = 16 << 20;
/// After this much silence, unfinished lines such as prompts are forwarded to a terminal.
const PROMPT_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// How long we wait, after the PEs have ended, for processes such as filters that keep their output open.
const LINGER: Duration = Duration::from_secs(5);

/// One PE's standard output or error.
struct Source {
    file: File,
    pe: usize,
    is_error: bool,
    unsent: Vec<u8>,
    /// What precedes each line.
    tag: Option<String>,
    /// The file that also gets the output.
    copy: Option<File>,
}

#[derive(clap::Args)]
#[group(id = "output")]
pub struct Options {
    /// Begin each line of output with its PE, as in `[1,3]<stdout>:`
    #[arg(long)]
    tag_output: bool,
    /// Also append each PE's output to DIR/1/rank.PE/stdout and stderr
    #[arg(long, value_name = "DIR")]
    output_filename: Option<PathBuf>,
}

impl Options {
    pub fn prepare(&self) -> Result<()> {
        self.output_filename.iter().try_for_each(|folder| {
            fs::create_dir_all(folder.join("1"))
                .with_context(|| format!("cannot create {}", folder.display()))
        })
    }
}

/// The PEs' outputs, before forwarding starts.
pub struct Outputs<'a>(Vec<Source>, &'a Options);

impl<'a> Outputs<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self(Vec::new(), options)
    }

    /// Returns the descriptor that PE `pe` is to write to. It is a terminal if ours is, so that C's
    /// standard output stays line-buffered.
    pub fn open(&mut self, pe: usize, is_error: bool) -> io::Result<OwnedFd> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let ours = if is_error { stderr.as_fd() } else { stdout.as_fd() };
        let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
        let (reader, writer): (OwnedFd, _) = terminal_like(ours).or_else(|_| pipe())?;
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        // The tag and the files' names are Open MPI's, whose first job has the number 1.
        let name = if is_error { "stderr" } else { "stdout" };
        let tag = self.1.tag_output.then(|| format!("[1,{pe}]<{name}>:"));
        let copy = self.1.output_filename.as_ref().map(|folder| {
            let folder = folder.join(format!("1/rank.{pe}"));
            fs::create_dir_all(&folder)?;
            File::options().create(true).append(true).open(folder.join(name))
        });
        let (file, copy) = (reader.into(), copy.transpose()?);
        self.0.push(Source { file, pe, is_error, unsent: Vec::new(), tag, copy });
        Ok(writer)
    }

    /// Starts the thread that forwards them.
    pub fn forward(self) -> io::Result<Relay> {
        let (stopped, stop) = io::pipe()?;
        let (running, ended) = mpsc::channel();
        let sources = self.0;
        let main = move || {
            let _running = running;
            relay(sources, stopped.as_fd())
        };
        Ok(Relay { stop, ended, thread: thread::Builder::new().spawn(main)? })
    }
}

/// Opens a pseudo-terminal of the same size as `ours`, and returns its reading and its writing end.
/// It fails if `ours` is no terminal.
fn terminal_like(ours: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    let size = termios::tcgetwinsize(ours)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer = pty::ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = termios::tcgetattr(&writer)?;
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&writer, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&writer, size)?;
    Ok((reader, writer))
}

/// The thread that forwards output.
pub struct Relay {
    stop: io::PipeWriter,
    /// Disconnects when the thread ends.
    ended: mpsc::Receiver<()>,
    thread: JoinHandle<(Vec<Source>, Option<Error>)>,
}

impl Relay {
    /// Waits up to `limit` for all outputs to be closed and forwarded.
    pub fn wait(&self, limit: Duration) {
        let _ = self.ended.recv_timeout(limit);
    }

    /// Forwards what is left. It fails if output was lost, unless our reader chose to stop reading.
    pub fn finish(self) -> Result<()> {
        self.wait(LINGER);
        drop(self.stop);
        let (open, error) =
            self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(name) = open.first().map(Source::name) {
            say(&format!("a process still has {name} open, and what it writes will follow"));
        }
        let handed = open
            .iter()
            .try_for_each(|source| source.hand_over().map_err(|cause| source.write_error(cause)));
        error.map_or(handed, Err)
    }
}

/// Forwards lines until all sources have ended or `stopped` is closed. Returns the sources that are still
/// open, and the first error that lost output.
fn relay(mut sources: Vec<Source>, stopped: BorrowedFd) -> (Vec<Source>, Option<Error>) {
    let mut error = None;
    let terminals = [io::stdout().is_terminal(), io::stderr().is_terminal()];
    // For each of our outputs, the PE whose line is unfinished there.
    let mut open_line = [None; 2];
    while !sources.is_empty() {
        let files = sources.iter().map(|source| source.file.as_fd()).chain([stopped]);
        let mut polled: Vec<_> =
            files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let is_prompt =
            |source: &Source| terminals[usize::from(source.is_error)] && !source.unsent.is_empty();
        let is_silent =
            poll(&mut polled, sources.iter().any(is_prompt).then_some(&PROMPT_DELAY)) == Ok(0);
        let mut ready: Vec<_> = polled.iter().map(|polled| !polled.revents().is_empty()).collect();
        let is_over = ready.pop() == Some(true);
        let mut ready = ready.into_iter();
        sources.retain_mut(|source| {
            let is_ready = ready.next() == Some(true) || is_over;
            // The bytes left from earlier reads have no line end, so they need not be searched.
            let old = source.unsent.len();
            let is_at_end = is_ready && source.read(is_over);
            let has_ended = is_at_end || is_over;
            let on_terminal = terminals[usize::from(source.is_error)];
            let is_end = |&byte: &u8| byte == b'\n' || on_terminal && byte == b'\r';
            let len = match source.unsent.len() {
                all if has_ended || all > LONGEST_LINE || is_silent && on_terminal => all,
                _ => source.unsent[old..].iter().rposition(is_end).map_or(0, |last| old + last + 1),
            };
            match source.send(len, &mut open_line[usize::from(source.is_error)]) {
                Ok(()) => !is_at_end,
                // Dropping the source closes it, so the PE's next write fails as a direct one would have.
                Err(cause) => {
                    if cause.kind() != io::ErrorKind::BrokenPipe {
                        error.get_or_insert(source.write_error(cause));
                    }
                    false
                }
            }
        });
        if is_over {
            break;
        }
    }
    (sources, error)
}

impl Source {
    fn name(&self) -> String {
        format!("the standard {} of PE {}", if self.is_error { "error" } else { "output" }, self.pe)
    }

    fn write_error(&self, cause: io::Error) -> Error {
        Error::new(cause).context(format!("cannot write {}", self.name()))
    }

    fn sink(&self) -> BorrowedFd<'static> {
        if self.is_error { rustix::stdio::stderr() } else { rustix::stdio::stdout() }
    }

    /// Leaves the rest to a `cat` that outlives us. The writer may be a daemon, for which we must not
    /// wait, or a slow filter, whose lines must not be lost.
    fn hand_over(&self) -> io::Result<()> {
        rustix::fs::fcntl_setfl(&self.file, OFlags::empty())?;
        let mut cat = Command::new("cat");
        cat.stdin(self.file.try_clone()?).stdout(self.sink().try_clone_to_owned()?);
        cat.stderr(Stdio::null()).spawn().map(drop)
    }

    /// Reads some of the available bytes, or with `all` as many as a pipe can hold. Returns whether the
    /// source has ended.
    fn read(&mut self, all: bool) -> bool {
        let limit = if all { 1 << 20 } else { 64 << 10 };
        match (&self.file).take(limit).read_to_end(&mut self.unsent) {
            Ok(len) => len < limit as usize,
            // A pseudo-terminal reports its end as an error.
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        }
    }

    /// Writes the first `len` unsent bytes. If another PE's line is unfinished, it ends that line first.
    fn send(&mut self, len: usize, open_line: &mut Option<usize>) -> io::Result<()> {
        let Some(&last) = self.unsent[..len].last() else { return Ok(()) };
        let sink = self.sink();
        if open_line.is_some_and(|pe| pe != self.pe) {
            write_all(sink, b"\n")?;
        }
        let goes_on =
            std::mem::replace(open_line, (last != b'\n').then_some(self.pe)) == Some(self.pe);
        let text = self.unsent.drain(..len);
        self.copy.iter().try_for_each(|file| write_all(file.as_fd(), text.as_slice()))?;
        let Some(tag) = &self.tag else { return write_all(sink, text.as_slice()) };
        let lines = text.as_slice().split_inclusive(|&byte| byte == b'\n');
        let tagged =
            Vec::from_iter(lines.flat_map(|line| [tag.as_bytes(), line]).skip(goes_on.into()));
        write_all(sink, &tagged.concat())
    }
}
