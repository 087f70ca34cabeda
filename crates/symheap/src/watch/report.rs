//! The words for what the PEs are doing.

use std::fmt;

use symheap_device::abi::Topic;
use symheap_device::{Cmp, Number, for_kind};

use super::{SECOND, notes, now};
use crate::job::{Job, State};
use crate::members::PeSet;
use crate::teams;

/// Stands in a text for its address, which differs between PEs that are otherwise alike.
pub const ADDRESS: &str = "@";

/// One wait, of a thread or of a kernel.
pub struct Activity {
    /// The program's call, with its site if that is known. It may be empty.
    pub(super) call: String,
    pub(super) text: String,
    pub(super) address: usize,
    /// In nanoseconds.
    pub(super) waited: u64,
}

impl Activity {
    /// How long it has lasted.
    pub fn seconds(&self) -> f64 {
        self.waited as f64 / SECOND as f64
    }

    /// With `owner` behind its address.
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

/// The waits of `pe` that are not short: its threads', and then its kernels'.
pub fn activities(job: &Job, pe: usize) -> Vec<Activity> {
    let threads = job.board().desks[pe].cards().into_iter().map(|card| Activity {
        call: card.call,
        text: card.text,
        address: card.address,
        waited: now().saturating_sub(card.since),
    });
    let mut threads: Vec<_> = threads.collect();
    threads.sort_by(|a, b| {
        (a.call.is_empty(), &a.call, &a.text).cmp(&(b.call.is_empty(), &b.call, &b.text))
    });
    threads.into_iter().chain(notes::activities(job, pe)).collect()
}

/// `headline`, and under it a line for each wait of each group of like PEs.
pub fn report(job: &Job, headline: &str) -> String {
    job.board().ask_for_sites(job.pes());
    let mut groups = Vec::<(Vec<usize>, State, Vec<Activity>)>::new();
    for pe in 0..job.pes() {
        let (state, waits) = (job.state(pe), activities(job, pe));
        let key = |wait: &Activity| (wait.call.clone(), wait.text.clone());
        let is_like = |group: &&mut (_, State, Vec<Activity>)| {
            group.1 == state && group.2.iter().map(key).eq(waits.iter().map(key))
        };
        match groups.iter_mut().find(is_like) {
            Some((pes, ..)) => pes.push(pe),
            None => groups.push((vec![pe], state, waits)),
        }
    }
    let mut report = headline.to_owned();
    for (pes, state, waits) in groups {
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

/// A wait for a word, from the values of a note.
pub fn word(topic: Topic, [_, value, seen, words]: [u64; 4]) -> Option<String> {
    let (cmp, kind) = topic.comparison()?;
    let [value, seen] =
        [value, seen].map(|word| for_kind!(kind, |T| T::from_word(word).to_string()));
    let sign = match cmp {
        Cmp::Eq => "==",
        Cmp::Ne => "!=",
        Cmp::Gt => ">",
        Cmp::Le => "<=",
        Cmp::Lt => "<",
        Cmp::Ge => ">=",
    };
    let one = format!("the word at {ADDRESS} is {sign} {value}, and sees {seen}");
    Some(match words {
        ..=1 => format!("waits until {one}"),
        _ => format!("waits for any of {words} words: the first until {one}"),
    })
}

/// Such as `PE 0, PE 2 and PE 4 to PE 63`.
pub fn name_pes(pes: &PeSet) -> String {
    const MOST: usize = 12;
    let pes: Vec<_> = pes.iter().collect();
    let mut parts = Vec::new();
    for run in pes.chunk_by(|a, b| a + 1 == *b) {
        match run {
            [first, _, _, _, .., last] => {
                parts.push((format!("PE {first} to PE {last}"), run.len()))
            }
            run => parts.extend(run.iter().map(|pe| (format!("PE {pe}"), 1))),
        }
    }
    if parts.len() > MOST + 1 {
        let more: usize = parts.drain(MOST..).map(|(_, count)| count).sum();
        parts.push((format!("{more} more"), more));
    }
    let names: Vec<_> = parts.into_iter().map(|(name, _)| name).collect();
    match &names[..] {
        [] => "no PE".into(),
        [one] => one.clone(),
        [most @ .., last] => format!("{} and {last}", most.join(", ")),
    }
}

/// The team numbered `index`.
pub fn name_team(index: usize, members: &PeSet) -> String {
    match teams::predefined_at(index) {
        Some(crate::Predefined::World) => "the world".into(),
        Some(which) => format!("the team {which:?} ({})", name_pes(members)),
        None => format!("team {index} ({})", name_pes(members)),
    }
}

/// Where to look for a PE whose process has this id.
pub fn whereabouts(process: u32) -> String {
    format!("(process {process} on host {})", rustix::system::uname().nodename().to_string_lossy())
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
