//! A channel's step for members that are on several nodes.
//!
//! The members of each node first take a step in shared memory. The node leaders then all-gather
//! their members' messages with Bruck's algorithm, and each passes the result to its node. Messages
//! are run-length encoded, so those of a barrier stay short however many members there are.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use symheap_device::abi::Call;

use super::bruck::{self, Round};
use super::channel::{ARGUMENTS, BARE, CALL_SHIFT, Channel, Mailbox, Message, WORDS};
use crate::transport::Net;
use crate::{Result, lock};

/// One member's part in the exchange between nodes. Nodes are numbered in the order of their first
/// members, and a node's first member is its leader.
pub struct InterNodeExchange {
    /// The channel of the members on this node.
    pub local: Channel,
    net: Arc<Net>,
    /// The PE that leads each node.
    leaders: Vec<usize>,
    /// All ranks, grouped by node.
    ranks: Vec<usize>,
    /// Where each node's group begins in `ranks`, followed by the length of `ranks`.
    starts: Vec<usize>,
    is_regular: bool,
    /// The number of this member's node.
    pub node: usize,
    /// The mailbox in which this member posts its messages for the whole team.
    pub(super) own: Box<Mailbox>,
    /// The other members' messages of the latest step, one for each run of equal messages.
    copies: Mutex<Vec<Mailbox>>,
}

/// Returns the number of words in a message that has this header.
fn words_used(header: u64) -> usize {
    let len = (header % BARE) as usize;
    (if header & BARE != 0 { len } else { ARGUMENTS + len.div_ceil(8) }).min(WORDS)
}

/// A run-length encoded list of messages. Each run is one word, with the run's length above the low
/// half of the message's header, followed by the message's words.
#[derive(Default)]
struct Runs {
    words: Vec<u64>,
    /// The index at which the last run begins.
    last: usize,
}

impl Runs {
    /// Appends `count` copies of a message.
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

    /// Yields the length, the header and the message of each run in `words`.
    fn decode(mut words: &[u64]) -> impl Iterator<Item = (usize, u32, &[u64])> {
        std::iter::from_fn(move || {
            let head = *words.split_off_first()?;
            Some(((head >> 32) as usize, head as u32, words.split_off(..words_used(head))?))
        })
    }

    /// Appends the first `count` messages that `words` encodes.
    fn extend(&mut self, words: &[u64], mut count: usize) {
        for (len, header, message) in Self::decode(words) {
            if count > 0 {
                self.push(len.min(count), header, message);
            }
            count -= len.min(count);
        }
    }
}

impl InterNodeExchange {
    /// `local` is the channel of those members of the team that are on this node.
    pub(super) fn new(local: Channel, net: Arc<Net>) -> Self {
        let (job, mut numbers) = (&local.job, HashMap::new());
        let mut groups = Vec::<Vec<usize>>::new();
        for (rank, &pe) in local.whole.pes().iter().enumerate() {
            let number = *numbers.entry(job.node_of(pe)).or_insert(groups.len());
            groups.resize(groups.len().max(number + 1), Vec::new());
            groups[number].push(rank);
        }
        let ends = groups.iter().scan(0, |end, ranks| {
            *end += ranks.len();
            Some(*end)
        });
        Self {
            net,
            leaders: groups.iter().map(|ranks| local.whole.pes()[ranks[0]]).collect(),
            starts: [0].into_iter().chain(ends).collect(),
            is_regular: groups.iter().all(|ranks| ranks.len() == groups[0].len())
                && groups.iter().flatten().is_sorted(),
            ranks: groups.concat(),
            node: numbers[&job.node_of(local.members.pes()[0])],
            own: Box::new(Mailbox::unused()),
            copies: Mutex::default(),
            local,
        }
    }

    /// The number of nodes that have members.
    #[inline]
    pub fn nodes(&self) -> usize {
        self.leaders.len()
    }

    pub fn is_leader(&self) -> bool {
        self.local.rank == 0
    }

    /// The PE that leads `node`.
    pub fn leader(&self, node: usize) -> usize {
        self.leaders[node]
    }

    /// The number of the node that has member `rank`.
    pub fn node_of(&self, rank: usize) -> usize {
        let place = self.ranks.iter().position(|&it| it == rank).expect("it is a member");
        self.starts.partition_point(|&start| start <= place) - 1
    }

    /// Whether all nodes have as many members, with consecutive ranks.
    pub fn is_regular(&self) -> bool {
        self.is_regular
    }

    /// All ranks in the order in which an all-gather leaves them: this node's, the next node's, and so on.
    pub fn rotated_ranks(&self) -> impl Iterator<Item = usize> {
        let (before, from_here) = self.ranks.split_at(self.starts[self.node]);
        from_here.iter().chain(before).copied()
    }

    /// The number of members on the first `count` nodes of that order.
    pub fn members_on(&self, count: usize) -> usize {
        let (end, all) = (self.node + count, self.nodes());
        self.starts[end.min(all)] - self.starts[self.node] + self.starts[end.saturating_sub(all)]
    }

    /// For a leader: sends `message` to the leader of node `round.to`, and returns the message of the
    /// leader of node `round.from`.
    pub fn send_receive(&self, call: Call, round: &Round, message: &[u8]) -> Result<Vec<u8>> {
        self.send(self.local.tag(), self.leaders[round.to], message);
        self.receive(call, self.local.tag(), self.leaders[round.from])
    }

    /// Sends `message` with this `tag` to PE `to`.
    pub fn send(&self, tag: u64, to: usize, message: &[u8]) {
        self.net.send_tagged((self.local.members.pes()[self.local.rank], tag), to, message);
    }

    /// Waits in `call` for the next message with this `tag` from PE `from`.
    pub fn receive(&self, call: Call, tag: u64, from: usize) -> Result<Vec<u8>> {
        let me = self.local.members.pes()[self.local.rank];
        let describe =
            || Ok(self.local.wait_for(call, [from].into_iter().collect(), " on another node"));
        self.local.job.wait(me, || Ok(self.net.take_tagged((me, tag), from)), describe)
    }

    /// Makes all members' messages of `step` appear in the team's `channel`, where ours is posted.
    /// `alike` says whether all members must have the same arguments.
    #[inline(never)]
    pub(super) fn exchange(&self, channel: &Channel, step: u32, alike: bool) -> Result<()> {
        let read = |message_of: &Message| {
            let header = message_of.header.load(Relaxed);
            let words =
                message_of.words[..words_used(header)].iter().map(|word| word.load(Relaxed));
            (header as u32, words.collect::<Vec<_>>())
        };
        // Repeat our message in a step of this node.
        let (own, mut local) = (channel.message_of(channel.rank, step), self.local.enter());
        let (call, (header, words)) = (own.signature().call, read(own));
        let compared = if header as u64 & BARE != 0 { words.len() } else { ARGUMENTS };
        let outbox = &self.local.message_of(self.local.rank, local.step.wrapping_add(1)).words;
        outbox.iter().zip(&words).for_each(|(to, &word)| to.store(word, Relaxed));
        let flags = u64::from(header) % (1 << CALL_SHIFT);
        local.post_and_await(call, flags, &words[..compared], alike)?;

        // The leader gathers all nodes' messages, and passes them to the other members here.
        let mut runs = Runs::default();
        if self.is_leader() {
            for rank in 0..self.local.members.size() {
                let (header, words) = read(self.local.message_of(rank, *local.step));
                runs.push(1, header, &words);
            }
            for round in bruck::all_gather(self.node, self.nodes()) {
                let mut sent = Runs::default();
                sent.extend(&runs.words, self.members_on(round.send.end));
                let received =
                    self.send_receive(call, &round, bytemuck::cast_slice(&sent.words))?;
                runs.extend(&bytemuck::pod_collect_to_vec(&received), usize::MAX);
            }
        }
        let words = match self.local.members.size() {
            1 => runs.words,
            _ => local.all_gather(call, &runs.words)?.swap_remove(0),
        };

        // Point the other members' mailboxes at local copies of their messages.
        let (mut copies, count) = (lock(&self.copies), Runs::decode(&words).count());
        copies.resize_with(count, Mailbox::unused);
        copies.shrink_to(count.max(64));
        let mut ranks = self.rotated_ranks();
        for ((len, header, words), copy) in Runs::decode(&words).zip(&*copies) {
            let message_of = &copy.messages[step as usize % 2];
            message_of.header.store(u64::from(step) << 32 | u64::from(header), Relaxed);
            message_of.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
            for rank in ranks.by_ref().take(len).filter(|&rank| rank != channel.rank) {
                channel.mailboxes[rank].store(&raw const *copy as usize, Relaxed);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_neighbours_share_a_run_and_a_prefix_can_end_inside_one() {
        let header = (BARE | 1) as u32;
        let mut runs = Runs::default();
        [7, 7, 7, 8, 7, 7].into_iter().for_each(|word| runs.push(1, header, &[word]));
        let lengths = |runs: &Runs| -> Vec<_> {
            Runs::decode(&runs.words).map(|(len, _, message)| (len, message[0])).collect()
        };
        assert_eq!(lengths(&runs), [(3, 7), (1, 8), (2, 7)]);

        let mut joined = Runs::default();
        joined.extend(&runs.words, 5);
        joined.extend(&runs.words, 2);
        assert_eq!(lengths(&joined), [(3, 7), (1, 8), (3, 7)]);
    }
}
