//! The host's one collective: every member of a team sends a few words to every member.
//!
//! As in kernels, nobody gets more than a step ahead, so two sets of inboxes are enough. A
//! message names its call, which finds PEs that make different calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use symheap_device::abi::{MAX_PES, MAX_TEAMS};

use crate::job::{Failure, Job, State};
use crate::team::Members;
use crate::{Error, ErrorKind, Result};

/// The inboxes of all teams. They begin each slot of the host window.
pub const CONTROL_BYTES: usize = MAX_TEAMS * 2 * MAX_PES * size_of::<Inbox>();

const WORDS: usize = 7;

/// One cache line.
#[repr(C, align(64))]
struct Inbox {
    /// The step, the call and the length of the whole message.
    header: AtomicU64,
    words: [AtomicU64; WORDS],
}

macro_rules! calls {
    ($($call:ident $name:literal,)*) => {
        /// The collective calls of the host.
        #[derive(Clone, Copy)]
        pub enum Call { $($call,)* }

        const NAMES: &[&str] = &[$($name),*];
    };
}

calls! {
    Init "init",
    Finalize "finalize",
    Barrier "barrier",
    AllocDevice "alloc on the device",
    AllocHost "alloc on the host",
    Trim "trim",
    Split "split",
    Load "load",
    Launch "launch_collective",
}

/// One member's end of a team's exchanges.
pub struct Exchange {
    job: Arc<Job>,
    /// The host window.
    window: usize,
    members: Members,
    rank: usize,
    index: usize,
    step: u32,
}

impl Exchange {
    /// Takes over inboxes number `index`. Unless they are unused, [`clear`](Self::clear) comes next.
    ///
    /// # Safety
    /// `window` is the job's host window, and is mapped whenever this is used.
    pub unsafe fn new(
        job: Arc<Job>,
        window: usize,
        members: Members,
        rank: usize,
        index: usize,
    ) -> Self {
        Self { job, window, members, rank, index, step: 0 }
    }

    /// Forgets an earlier team's messages. All members must have, before any of them sends.
    pub fn clear(&self) {
        for (step, from) in
            (0..2).flat_map(|step| (0..self.members.size).map(move |from| (step, from)))
        {
            self.inbox(self.rank, from, step).header.store(0, Ordering::Relaxed);
        }
    }

    fn inbox(&self, to: usize, from: usize, step: u32) -> &Inbox {
        let slot = self.window + (self.members.pe(to) << self.job.slot_shift());
        let number = (self.index * 2 + step as usize % 2) * self.job.pes() + from;
        // SAFETY: the contract of `new`; the inbox lies within the slot's first `CONTROL_BYTES`.
        unsafe { &*(slot as *const Inbox).add(number) }
    }

    /// Every member's `message`, in rank order. Their lengths may differ.
    pub fn all_gather(&mut self, call: Call, message: &[u64]) -> Result<Vec<Vec<u64>>> {
        let mut messages = vec![Vec::new(); self.members.size];
        let mut pieces = message.chunks(WORDS);
        loop {
            self.job.check()?;
            self.step = self.step.wrapping_add(1);
            let header = u64::from(self.step) << 32 | (call as u64) << 28 | message.len() as u64;
            let piece = pieces.next().unwrap_or_default();
            for to in 0..self.members.size {
                let inbox = self.inbox(to, self.rank, self.step);
                inbox
                    .words
                    .iter()
                    .zip(piece)
                    .for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
                inbox.header.store(header, Ordering::Release);
            }
            let mut complete = true;
            for (from, received) in messages.iter_mut().enumerate() {
                let len = self.await_header(call, from)?;
                let words =
                    self.inbox(self.rank, from, self.step).words.iter().take(len - received.len());
                received.extend(words.map(|word| word.load(Ordering::Relaxed)));
                complete &= received.len() == len;
            }
            if complete {
                return Ok(messages);
            }
        }
    }

    /// The length of the message that member `from` is sending.
    fn await_header(&self, call: Call, from: usize) -> Result<usize> {
        let (me, peer, ours) =
            (self.members.pe(self.rank), self.members.pe(from), NAMES[call as usize]);
        let header = self.job.wait(|| {
            // Read first: a PE that has left may have sent its message just before.
            let left = self.job.state(peer) == State::Left;
            let header = self.inbox(self.rank, from, self.step).header.load(Ordering::Acquire);
            match (header >> 32) as u32 == self.step {
                false if left => Err(self.job.abort(Failure::new(
                    peer,
                    format!("left the job while PE {me} waits for it in {ours}"),
                ))),
                arrived => Ok(arrived.then_some(header as u32)),
            }
        })?;
        let theirs = NAMES[header as usize >> 28];
        if theirs != ours {
            return Err(self.job.abort(Failure::new(
                me,
                format!("called {ours} where PE {peer} called {theirs}"),
            )));
        }
        Ok(header as usize & ((1 << 28) - 1))
    }

    /// Waits for the other members.
    pub fn barrier(&mut self, call: Call) -> Result<()> {
        self.all_gather(call, &[]).map(drop)
    }

    /// Returns `result` if it is good on every member, and otherwise the first one's error on all.
    pub fn agree<T>(&mut self, call: Call, result: Result<T>) -> Result<T> {
        let encode = |error: &Error| {
            [error.kind() as u64]
                .into_iter()
                .chain(error.message().chars().map(u64::from))
                .collect()
        };
        let message: Vec<_> = result.as_ref().err().map(encode).unwrap_or_default();
        for (rank, message) in self.all_gather(call, &message)?.iter().enumerate() {
            if let [kind, text @ ..] = &message[..] {
                let text: String = text.iter().filter_map(|&c| char::from_u32(c as u32)).collect();
                return Err(
                    Error::new(ErrorKind::ALL[*kind as usize], text).on(self.members.pe(rank))
                );
            }
        }
        result
    }
}
