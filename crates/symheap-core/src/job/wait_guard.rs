//! Publishes a blocked thread's wait record after 50 ms, for the deadlock detector.

use std::sync::atomic::Ordering::Relaxed;

use symheap_device::abi::Topic;
use symheap_device::{Cmp, Number, for_dtype};

use super::wait_table::WaitInfo;
use super::{Job, Needs, caller};
use crate::Result;
use crate::base::system::{SECOND, now};

/// A wait is published after this long, and is then refreshed at the same interval.
pub(super) const REFRESH: u64 = SECOND / 20;

/// Stands for the address in a wait's text, so that PEs that differ only in that address can be
/// grouped.
pub const ADDRESS: &str = "@";

/// A description of what a thread waits for.
pub struct Wait {
    needs: Needs,
    text: String,
    address: usize,
}

impl Wait {
    pub fn new(needs: Needs, text: impl Into<String>) -> Self {
        Self { needs, text: text.into(), address: 0 }
    }

    /// A wait for a word. `values` are as in a [`KernelWait`](symheap_device::abi::KernelWait).
    pub fn for_word(topic: Topic, values: [u64; 4]) -> Self {
        let text = describe_word(topic, values).unwrap_or_default();
        Self { address: values[0] as usize, ..Self::new(Needs::Anyone, text) }
    }

    /// A wait for the lock at `address`, with `ahead` PEs before this one in its queue.
    pub fn for_lock(address: usize, ahead: u32) -> Self {
        let lock = format!("waits for the lock at {ADDRESS}");
        let text = match ahead {
            ..=1 => format!("{lock}, which is held"),
            _ => format!("{lock}, which is held and has {} more in line before it", ahead - 1),
        };
        Self { address, ..Self::new(Needs::Anyone, text) }
    }
}

/// Describes a wait for a word. The values are as in a
/// [`KernelWait`](symheap_device::abi::KernelWait).
pub fn describe_word(topic: Topic, [_, value, seen, words]: [u64; 4]) -> Option<String> {
    let (cmp, kind) = topic.comparison()?;
    let [value, seen] =
        [value, seen].map(|word| for_dtype!(kind, |T| T::from_word(word).to_string()));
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

/// Keeps one thread's wait record up to date, and withdraws it on drop.
pub struct WaitGuard<'a> {
    job: &'a Job,
    pe: usize,
    since: u64,
    refreshed: u64,
    record: Option<(usize, WaitInfo)>,
}

impl<'a> WaitGuard<'a> {
    pub fn new(job: &'a Job, pe: usize) -> Self {
        let since = now();
        Self { job, pe, since, refreshed: since, record: None }
    }

    /// Call this after each failed poll. `describe` returns an error if the wait can never end.
    pub fn refresh(&mut self, describe: impl FnOnce() -> Result<Wait>) -> Result<()> {
        if now() - self.refreshed < REFRESH {
            return Ok(());
        }
        let (wait_table, Wait { needs, text, address }) = (self.job.wait_table(), describe()?);
        let (pe_waits, old) = (self.job.pe_waits(self.pe), self.record.as_ref());
        let has_site = wait_table.sites_wanted_at.load(Relaxed) > self.since;
        let call = match old {
            Some((_, old)) if old.has_site == has_site => old.call.clone(),
            _ => caller::describe(has_site),
        };
        self.refreshed = now();
        let record = old.map(|(index, old)| (*index, old.holder)).or_else(|| pe_waits.take());
        let Some((index, holder)) = record else { return Ok(()) };
        let new = WaitInfo { holder, since: self.since, needs, call, has_site, text, address };
        if old.is_none_or(|(_, old)| *old != new) {
            pe_waits.write(index, &new);
        }
        pe_waits.count_poll(index);
        self.record = Some((index, new));
        Ok(())
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        if let Some((index, _)) = self.record {
            self.job.pe_waits(self.pe).withdraw(index);
        }
    }
}
