//! Formatting reports of what the PEs are waiting for.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::kernel_waits;
use crate::base::members::PeSet;
use crate::base::predefined::{Predefined, predefined_at};
use crate::base::system::{SECOND, now};
use crate::job::{ADDRESS, Failure, Job};

/// One wait, of a thread or of a kernel.
#[derive(Serialize, Deserialize)]
pub struct Activity {
    /// The program's call, with its site if that is known. It may be empty.
    pub(super) call: String,
    pub(super) text: String,
    pub(super) address: usize,
    /// How long it has lasted, in nanoseconds.
    pub(super) waited: u64,
}

impl Activity {
    /// How long it has lasted.
    pub fn seconds(&self) -> f64 {
        self.waited as f64 / SECOND as f64
    }

    /// Its text, with `owner` appended to the address.
    fn words(&self, owner: &str) -> String {
        let text = self.text.replace(ADDRESS, &format!("{:#x}{owner}", self.address));
        if self.call.is_empty() { text } else { format!("{}: {text}", self.call) }
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words(""))
    }
}

/// The long waits of `pe`: first its threads', then its kernels'.
pub fn activities(job: &Job, pe: usize) -> Vec<Activity> {
    let threads = job.pe_waits(pe).records().into_iter().map(|record| Activity {
        call: record.call,
        text: record.text,
        address: record.address,
        waited: now().saturating_sub(record.since),
    });
    let mut threads: Vec<_> = threads.collect();
    threads.sort_by(|a, b| {
        (a.call.is_empty(), &a.call, &a.text).cmp(&(b.call.is_empty(), &b.call, &b.text))
    });
    threads.into_iter().chain(kernel_waits::activities(job, pe)).collect()
}

/// PEs that are waiting for the same things.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pes: Vec<usize>,
    /// The text to show if they have no wait.
    state: String,
    waits: Vec<Activity>,
}

impl Group {
    pub fn of(pes: &PeSet, state: String) -> Self {
        Self { pes: pes.iter().collect(), state, waits: Vec::new() }
    }
}

fn merge(each: impl Iterator<Item = Group>) -> Vec<Group> {
    let (mut groups, mut known) = (Vec::<Group>::new(), HashMap::new());
    for group in each {
        let waits: Vec<_> =
            group.waits.iter().map(|wait| (wait.call.clone(), wait.text.clone())).collect();
        let index = *known.entry((group.state.clone(), waits)).or_insert(groups.len());
        match groups.get_mut(index) {
            Some(like) => like.pes.extend(group.pes),
            None => groups.push(group),
        }
    }
    groups
}

/// The groups of this node's PEs.
pub fn groups(job: &Job) -> Vec<Group> {
    job.wait_table().ask_for_sites(job.local_pes().len());
    merge(job.local_pes().iter().map(|&pe| Group {
        pes: vec![pe],
        state: job.state(pe).to_string(),
        waits: activities(job, pe),
    }))
}

/// Returns `headline`, followed by a line for each wait of each group.
pub fn render(headline: &str, groups: impl IntoIterator<Item = Group>) -> String {
    let mut report = headline.to_owned();
    for Group { pes, state, waits } in merge(groups.into_iter()) {
        let who = name_pes(&pes.iter().copied().collect());
        if waits.is_empty() {
            report += &format!("\n  {who}: {state}");
        }
        let owner = if pes.len() > 1 { format!(" (on PE {})", pes[0]) } else { String::new() };
        for wait in waits {
            report += &format!("\n  {who}: {} [{:.1} s]", wait.words(&owner), wait.seconds());
        }
    }
    report
}

/// For how many seconds the longest wait of a stream-ordered call of `pe` has lasted.
pub fn longest_stream_wait(job: &Job, pe: usize) -> f64 {
    let waits = kernel_waits::activities(job, pe).filter(|wait| wait.call.ends_with("a stream"));
    waits.map(|wait| wait.seconds()).fold(0.0, f64::max)
}

/// Ends the job with a report of this node's waits, because a front end's time limit on `pe` has passed.
pub fn time_out(job: &Job, pe: usize, headline: &str) {
    job.abort(Failure::new(pe, render(headline, groups(job))));
}

/// Lists PEs in a message, such as `PE 0, PE 2 and PE 4 to PE 63`.
pub fn name_pes(pes: &PeSet) -> String {
    name_all("PE", pes.iter())
}

/// Lists increasing numbers of any `noun` in a message, such as `CPU 0 and CPU 2 to CPU 7`.
pub fn name_all(noun: &str, numbers: impl Iterator<Item = usize>) -> String {
    const MOST: usize = 12;
    let pes: Vec<_> = numbers.collect();
    let mut parts = Vec::new();
    for run in pes.chunk_by(|a, b| a + 1 == *b) {
        match run {
            [first, _, _, _, .., last] => {
                parts.push((format!("{noun} {first} to {noun} {last}"), run.len()))
            }
            run => parts.extend(run.iter().map(|pe| (format!("{noun} {pe}"), 1))),
        }
    }
    if parts.len() > MOST + 1 {
        let more: usize = parts.drain(MOST..).map(|(_, count)| count).sum();
        parts.push((format!("{more} more"), more));
    }
    let names: Vec<_> = parts.into_iter().map(|(name, _)| name).collect();
    match &names[..] {
        [] => format!("no {noun}"),
        [one] => one.clone(),
        [most @ .., last] => format!("{} and {last}", most.join(", ")),
    }
}

/// Names the team numbered `index` in a message.
pub fn name_team(index: usize, members: &PeSet) -> String {
    match predefined_at(index) {
        Some(Predefined::World) => "the world".into(),
        Some(which) => format!("the team {which:?} ({})", name_pes(members)),
        None => format!("team {index} ({})", name_pes(members)),
    }
}

#[cfg(test)]
mod tests {
    use super::name_pes;

    #[test]
    fn names_of_pes() {
        let name = |pes: &mut dyn Iterator<Item = usize>| name_pes(&pes.collect());
        assert_eq!(name(&mut (3..4)), "PE 3");
        assert_eq!(name(&mut (0..4)), "PE 0, PE 1, PE 2 and PE 3");
        assert_eq!(name(&mut (0..64).filter(|&pe| pe != 1)), "PE 0 and PE 2 to PE 63");
        assert!(name(&mut (0..256).step_by(2)).ends_with("PE 20, PE 22 and 116 more"));
    }
}
