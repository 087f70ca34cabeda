//! A step of members that are on several machines.
//!
//! Each machine's members meet in its memory. The first of them, its speaker, then trades with the
//! other speakers in rounds that double what each knows, and tells its members the outcome. Like
//! messages of neighbours travel once, so a barrier's are short however many members there are.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use symheap_device::abi::Call;

use super::Channel;
use super::channel::{ARGUMENTS, BARE, CALL_SHIFT, Letter, Mailbox, Owner, WORDS};
use crate::transport::Net;
use crate::{Result, ensure, lock};

/// The members in the order of their machines. A member's number in that order is its position.
pub struct InterNodeExchange {
    /// Those of this machine.
    pub near: Channel,
    net: Arc<Net>,
    /// Of each machine.
    speakers: Vec<usize>,
    /// Of each machine's members, and then the end of them all.
    starts: Vec<usize>,
    /// By position.
    pub ranks: Vec<usize>,
    /// This one's number.
    pub machine: usize,
    own: Box<Mailbox>,
    /// Each run of like messages of the latest step.
    copies: Mutex<Vec<Mailbox>>,
}

impl Letter {
    /// The words that a message with this header uses.
    fn extent(header: u64) -> usize {
        let len = (header % BARE) as usize;
        (if header & BARE != 0 { len } else { ARGUMENTS + len.div_ceil(8) }).min(WORDS)
    }
}

/// Messages by position. A run is a word with its length above the header's low half, and then the
/// message's words.
#[derive(Default)]
struct Runs {
    words: Vec<u64>,
    /// Where the last begins.
    last: usize,
}

impl Runs {
    fn push(&mut self, count: usize, header: u32, message: &[u64]) {
        match &mut self.words[self.last..] {
            [head, known @ ..] if *head as u32 == header && known == message => {
                *head += (count as u64) << 32
            }
            _ => {
                self.last = self.words.len();
                self.words.push((count as u64) << 32 | u64::from(header));
                self.words.extend(message);
            }
        }
    }

    fn each(mut words: &[u64]) -> impl Iterator<Item = (usize, u32, &[u64])> {
        std::iter::from_fn(move || {
            let head = *words.split_off_first()?;
            Some(((head >> 32) as usize, head as u32, words.split_off(..Letter::extent(head))?))
        })
    }

    /// Adds the first `count` messages of `words`.
    fn extend(&mut self, words: &[u64], mut count: usize) {
        for (len, header, message) in Self::each(words) {
            if count > 0 {
                self.push(len.min(count), header, message);
            }
            count -= len.min(count);
        }
    }
}

impl InterNodeExchange {
    pub(super) fn new(near: Channel) -> Self {
        let (job, mut numbers) = (&near.job, HashMap::new());
        let mut machines = Vec::<Vec<usize>>::new();
        for (rank, &pe) in near.whole.pes().iter().enumerate() {
            let number = *numbers.entry(job.node_of(pe)).or_insert(machines.len());
            machines.resize(machines.len().max(number + 1), Vec::new());
            machines[number].push(rank);
        }
        let ends = machines.iter().scan(0, |end, ranks| {
            *end += ranks.len();
            Some(*end)
        });
        Self {
            net: job.net().expect("the job is on several machines"),
            speakers: machines.iter().map(|ranks| near.whole.pes()[ranks[0]]).collect(),
            starts: [0].into_iter().chain(ends).collect(),
            ranks: machines.concat(),
            machine: numbers[&job.node_of(near.members.pes()[0])],
            own: Box::new(Mailbox::unused()),
            copies: Mutex::default(),
            near,
        }
    }

    pub(super) fn own_mailbox(&self) -> usize {
        &raw const *self.own as usize
    }

    pub fn machines(&self) -> usize {
        self.speakers.len()
    }

    pub fn is_leader(&self) -> bool {
        self.near.rank == 0
    }

    /// The members of the `count` machines from this one on, going round.
    fn members_of(&self, count: usize) -> usize {
        let (end, all) = (self.machine + count, self.machines());
        self.starts[end.min(all)] - self.starts[self.machine] + self.starts[end.saturating_sub(all)]
    }

    /// The position of this machine's speaker.
    pub fn start(&self) -> usize {
        self.starts[self.machine]
    }

    /// The rounds in which each speaker comes to know all. In each it knows a `distance` of machines
    /// from its own on, and tells the first `count` of those to the speaker that far before it.
    pub fn rounds(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<> {
        let all = self.machines();
        (0..all.next_power_of_two().ilog2())
            .map(move |round| (1 << round, (all - (1 << round)).min(1 << round)))
    }

    /// Gives `letter` to the speaker that is `distance` machines on, and takes one from as far back.
    pub fn swap(&self, call: Call, distance: isize, letter: &[u8]) -> Result<Vec<u8>> {
        let speaker = |distance: isize| {
            self.speakers
                [(self.machine as isize + distance).rem_euclid(self.machines() as isize) as usize]
        };
        let (to, from) = (speaker(distance), speaker(-distance));
        let key = match self.near.owner {
            Owner::Team(state) => state as u64,
            Owner::ActiveSet(key) => key,
        };
        let describe =
            || Ok(self.near.wait_for(call, [from].into_iter().collect(), " on another machine"));
        self.net.swap((speaker(0), key), [to, from], letter, describe)
    }

    /// For a speaker that has its own members' parts in `known`: adds all the others', going round.
    /// `bytes` is the size of the parts of so many members from its own on.
    pub fn gather(
        &self,
        call: Call,
        known: &mut Vec<u8>,
        bytes: impl Fn(usize) -> usize,
    ) -> Result<()> {
        for (distance, count) in self.rounds() {
            known.extend(self.swap(
                call,
                -(distance as isize),
                &known[..bytes(self.members_of(count))],
            )?);
        }
        ensure!(
            known.len() == bytes(self.ranks.len()),
            System,
            "the machines disagree on a collective's size"
        );
        Ok(())
    }

    /// Has all members' messages of `step` appear in `channel`, where ours is.
    #[inline(never)]
    pub(super) fn circulate(&self, channel: &Channel, step: u32, alike: bool) -> Result<()> {
        let read = |letter: &Letter| {
            let header = letter.header.load(Relaxed);
            let words =
                letter.words[..Letter::extent(header)].iter().map(|word| word.load(Relaxed));
            (header as u32, words.collect::<Vec<_>>())
        };
        let (own, mut near) = (channel.letter(channel.rank, step), self.near.enter());
        let (call, (header, words)) = (own.signature().call, read(own));
        let compared = if header as u64 & BARE != 0 { words.len() } else { ARGUMENTS };
        let outbox = &self.near.letter(self.near.rank, near.step.wrapping_add(1)).words;
        outbox.iter().zip(&words).for_each(|(to, &word)| to.store(word, Relaxed));
        near.post_and_await(
            call,
            u64::from(header) % (1 << CALL_SHIFT),
            &words[..compared],
            alike,
        )?;

        let mut runs = Runs::default();
        if self.is_leader() {
            for (header, words) in
                (0..self.near.members.size()).map(|rank| read(self.near.letter(rank, *near.step)))
            {
                runs.push(1, header, &words);
            }
            for (distance, count) in self.rounds() {
                let mut told = Runs::default();
                told.extend(&runs.words, self.members_of(count));
                let heard =
                    self.swap(call, -(distance as isize), bytemuck::cast_slice(&told.words))?;
                runs.extend(&bytemuck::pod_collect_to_vec(&heard), usize::MAX);
            }
        }
        let words = if self.near.members.size() == 1 {
            runs.words
        } else {
            near.all_gather(call, &runs.words)?.swap_remove(0)
        };

        let (mut copies, count) = (lock(&self.copies), Runs::each(&words).count());
        copies.resize_with(count, Mailbox::unused);
        copies.shrink_to(count.max(64));
        let mut ranks = self.ranks.iter().cycle().skip(self.start());
        for ((len, header, words), copy) in Runs::each(&words).zip(&*copies) {
            let letter = &copy.letters[step as usize % 2];
            letter.header.store(u64::from(step) << 32 | u64::from(header), Relaxed);
            letter.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
            for &rank in ranks.by_ref().take(len).filter(|&&rank| rank != channel.rank) {
                channel.mailboxes[rank].store(&raw const *copy as usize, Relaxed);
            }
        }
        Ok(())
    }
}
