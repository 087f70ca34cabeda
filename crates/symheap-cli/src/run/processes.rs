//! The node's processes, and the orphans that the PEs or an MPS daemon leave behind.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitOptions};
use symheap_core::base::system::{Stat, stat};

/// Lists the ids of all processes.
pub fn all() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn is_stopped(process: u32) -> bool {
    matches!(stat(process, Stat::State), Some('T' | 't'))
}

fn children() -> Vec<u32> {
    // Not all kernels keep this list. Orphans become children of the main thread.
    let own = std::process::id();
    match fs::read_to_string(format!("/proc/self/task/{own}/children")) {
        Ok(list) => list.split_whitespace().filter_map(|id| id.parse().ok()).collect(),
        Err(_) => all().filter(|&process| stat(process, Stat::Parent) == Some(own)).collect(),
    }
}

/// Our descendants that have lost their parents, and so become our children.
pub struct Orphans {
    /// The children that we had before [`adopt`](Self::adopt), which are left alone.
    others: Vec<u32>,
    reaped: Instant,
}

impl Orphans {
    /// Makes this process the subreaper of its descendants.
    pub fn adopt() -> Self {
        let _ = process::set_child_subreaper(Some(process::getpid()));
        Self { others: children(), reaped: Instant::now() }
    }

    fn all(&self, pes: &[u32]) -> Vec<Pid> {
        let is_orphan = |child: &u32| !self.others.contains(child) && !pes.contains(child);
        children().into_iter().filter(is_orphan).filter_map(|id| Pid::from_raw(id as i32)).collect()
    }

    /// Reaps the orphans that have ended, at most once in two seconds.
    pub fn reap(&mut self, pes: impl Iterator<Item = u32>) {
        if self.reaped.elapsed() > Duration::from_secs(2) {
            self.reaped = Instant::now();
            for orphan in self.all(&pes.collect::<Vec<_>>()) {
                let _ = process::waitpid(Some(orphan), WaitOptions::NOHANG);
            }
        }
    }

    /// Lists the orphans. Call it only after the PEs have been waited for.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.all(&[]).into_iter().map(|orphan| orphan.as_raw_nonzero().get() as u32)
    }

    /// Whether every orphan has exited, and only waits to be reaped.
    pub fn have_ended(&self) -> bool {
        self.ids().all(|orphan| stat(orphan, Stat::State) == Some('Z'))
    }

    /// Kills the orphans, and then their children, which become ours in turn.
    pub fn kill(&self) {
        let kill = |&orphan: &Pid| process::kill_process(orphan, Signal::KILL).is_ok();
        while let killed = self.all(&[]).into_iter().filter(kill).collect::<Vec<_>>()
            && !killed.is_empty()
        {
            killed
                .into_iter()
                .for_each(|orphan| _ = process::waitpid(Some(orphan), WaitOptions::empty()));
        }
    }
}
