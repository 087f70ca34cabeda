//! Running a command with all its descendants, and checking how it ended.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::programs::faults::{MARK, now};

/// How long a job may keep running after a fault.
pub const DEADLINE: Duration = Duration::from_secs(5);

/// How a command ended, and all that it printed.
pub struct Outcome {
    /// The exit status in the shell's convention: 128 plus the number of a fatal signal.
    pub status: i32,
    pub output: String,
}

/// A command in a process group of its own.
pub struct Running {
    child: Child,
    log: File,
}

pub trait Finish {
    fn start(&mut self) -> Running;

    /// Runs the command until it and all its descendants have exited.
    fn finish(&mut self) -> Outcome {
        self.start().finish()
    }
}

impl Finish for Command {
    fn start(&mut self) -> Running {
        let log = tempfile::tempfile().expect("a temporary file");
        let to_log = || Stdio::from(log.try_clone().expect("a file can be duplicated"));
        self.stdin(Stdio::null()).stdout(to_log()).stderr(to_log()).process_group(0);
        Running { child: self.spawn().expect("the program starts"), log }
    }
}

/// The process group of a process, or `None` if the process has exited.
pub fn group_if_alive(id: i32) -> Option<i32> {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = stat.rsplit(") ").next()?.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    fields.nth(1)?.parse().ok()
}

impl Running {
    pub fn id(&self) -> i32 {
        self.child.id() as i32
    }

    /// The live processes of the command's group. Zombies do not count.
    pub fn members(&self) -> Vec<i32> {
        let member = |entry: std::fs::DirEntry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            (group_if_alive(id) == Some(self.id())).then_some(id)
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(member).collect()
    }

    /// Signals one of the [`members`](Self::members), and returns whether it was still a member.
    pub fn signal(&self, member: i32, signal: i32) -> bool {
        // SAFETY: neither call accesses memory, and only a member of the command's group is signalled.
        unsafe { libc::getpgid(member) == self.id() && libc::kill(member, signal) == 0 }
    }

    /// The command's output so far.
    pub fn output(&self) -> String {
        let mut bytes = vec![0; self.log.metadata().map_or(0, |log| log.len() as usize)];
        self.log.read_exact_at(&mut bytes, 0).expect("the log can be read");
        String::from_utf8_lossy(&bytes).into()
    }

    pub fn finish(mut self) -> Outcome {
        let seconds = std::env::var("SUITE_SECONDS").ok().and_then(|text| text.parse().ok());
        let (limit, began) = (Duration::from_secs(seconds.unwrap_or(600)), Instant::now());
        // Check the leader first, since constantly scanning `/proc` would take a core from the job.
        while group_if_alive(self.id()).is_some() || !self.members().is_empty() {
            if let Some(late) = began.elapsed().checked_sub(limit) {
                // Send SIGTERM first, so that a launcher can stop its kernels cleanly.
                let (whom, signal) =
                    if late.as_secs() < 5 { (1, libc::SIGTERM) } else { (-1, libc::SIGKILL) };
                // SAFETY: `kill` accesses no memory, and the id is that of our unreaped child and
                // its group.
                unsafe { libc::kill(whom * self.id(), signal) };
                std::thread::sleep(Duration::from_secs(1));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let ended = self.child.wait().expect("the child is ours");
        Outcome {
            status: ended.code().unwrap_or(128 + ended.signal().unwrap_or(0)),
            output: self.output(),
        }
    }
}

impl Outcome {
    /// Checks that the job ended within [`DEADLINE`] of the fault time that it printed.
    #[track_caller]
    pub fn in_time(self) -> Self {
        let marks = self.output.lines().filter_map(|line| line.strip_prefix(MARK)?.parse().ok());
        let fault =
            marks.min().unwrap_or_else(|| panic!("it did not get to its fault:\n{}", self.output));
        let taken = now() - Duration::from_millis(fault);
        assert!(taken < DEADLINE, "the job took {taken:?} to end:\n{}", self.output);
        self
    }

    /// Checks each list of words as [`said`](Self::said) does.
    #[track_caller]
    pub fn said_all(self, lines: &[&[&str]]) -> Self {
        lines.iter().fold(self, |outcome, words| outcome.said(words))
    }

    #[track_caller]
    pub fn ended_with(self, status: i32) -> Self {
        assert!(
            self.status == status,
            "the status is {}, not {status}:\n{}",
            self.status,
            self.output
        );
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.ended_with(0)
    }

    /// Checks that one line has all of `words`.
    #[track_caller]
    pub fn said(self, words: &[&str]) -> Self {
        assert!(
            self.output.lines().any(|line| words.iter().all(|word| line.contains(word))),
            "no line has {words:?}:\n{}",
            self.output
        );
        self
    }

    #[track_caller]
    pub fn said_times(self, times: usize, words: &str) -> Self {
        assert!(
            self.output.matches(words).count() == times,
            "{words:?} is not there {times} times:\n{}",
            self.output
        );
        self
    }
}
