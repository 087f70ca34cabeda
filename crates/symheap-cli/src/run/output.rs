//! Passing on the PEs' output, so that their lines do not mix.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 16 << 20;
/// After so much silence, a terminal gets unfinished lines too, such as prompts.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// One PE's standard output or error.
struct Source {
    file: File,
    pe: usize,
    is_error: bool,
    unsent: Vec<u8>,
}

/// The PEs' outputs, before they are passed on.
#[derive(Default)]
pub struct Outputs(Vec<Source>);

impl Outputs {
    /// What `pe` is to write to. It is a terminal if ours is, so that C prints line by line.
    pub fn open(&mut self, pe: usize, is_error: bool) -> io::Result<OwnedFd> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let ours = if is_error { stderr.as_fd() } else { stdout.as_fd() };
        let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
        let (reader, writer): (OwnedFd, _) = terminal_like(ours).or_else(|_| pipe())?;
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        self.0.push(Source { file: reader.into(), pe, is_error, unsent: Vec::new() });
        Ok(writer)
    }

    pub fn pass_on(self) -> io::Result<Relay> {
        let (stopped, stop) = io::pipe()?;
        Ok(Relay { stop, thread: thread::spawn(move || relay(self.0, stopped.as_fd())) })
    }
}

fn terminal_like(ours: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    let (size, flags) = (
        termios::tcgetwinsize(ours)?,
        OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
    );
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer = pty::ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = termios::tcgetattr(&writer)?;
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&writer, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&writer, size)?;
    Ok((reader, writer))
}

/// The thread that passes output on.
pub struct Relay {
    stop: io::PipeWriter,
    thread: JoinHandle<()>,
}

impl Relay {
    /// Passes on what is left, without waiting for children that the PEs have left behind.
    pub fn finish(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

fn relay(mut sources: Vec<Source>, stopped: BorrowedFd) {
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
            poll(&mut polled, sources.iter().any(is_prompt).then_some(&PATIENCE)) == Ok(0);
        let mut ready: Vec<_> = polled.iter().map(|polled| !polled.revents().is_empty()).collect();
        let is_over = ready.pop() == Some(true);
        let mut ready = ready.into_iter();
        sources.retain_mut(|source| {
            let is_ready = ready.next() == Some(true) || is_over;
            // No line ends in what is left from before.
            let old = source.unsent.len();
            let is_at_end = is_ready && source.read(is_over);
            let has_ended = is_at_end || is_over;
            let on_terminal = terminals[usize::from(source.is_error)];
            let is_end = |&byte: &u8| byte == b'\n' || on_terminal && byte == b'\r';
            let len = match source.unsent.len() {
                all if has_ended || all > LONGEST_LINE || is_silent && on_terminal => all,
                _ => source.unsent[old..].iter().rposition(is_end).map_or(0, |last| old + last + 1),
            };
            // If our reader has gone, closing tells the PE.
            source.send(len, &mut open_line[usize::from(source.is_error)]).is_ok() && !has_ended
        });
    }
}

impl Source {
    /// Reads some of what is there, or `all` that a pipe can hold, and says whether that is the end.
    fn read(&mut self, all: bool) -> bool {
        let limit = if all { 1 << 20 } else { 64 << 10 };
        match (&self.file).take(limit).read_to_end(&mut self.unsent) {
            Ok(len) => len < limit as usize,
            // A terminal's end is an error.
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        }
    }

    fn send(&mut self, len: usize, open_line: &mut Option<usize>) -> io::Result<()> {
        let Some(&last) = self.unsent[..len].last() else { return Ok(()) };
        let mut sink: Box<dyn Write> =
            if self.is_error { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
        if open_line.is_some_and(|pe| pe != self.pe) {
            sink.write_all(b"\n")?;
        }
        *open_line = (last != b'\n').then_some(self.pe);
        sink.write_all(self.unsent.drain(..len).as_slice())?;
        sink.flush()
    }
}
