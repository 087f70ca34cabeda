//! Tagged send and receive, which collectives and matched messages use.

use std::collections::{HashMap, VecDeque};

use super::Net;
use super::wire::{Opcode, Record};

/// What a receive matches on: the receiving PE, the tag and the sending PE.
type Envelope = (usize, u64, usize);

/// Messages that no receive has taken yet, in the order of arrival. Each has a flag that says
/// whether more of its fragments are to come.
#[derive(Default)]
pub struct Inbox(HashMap<Envelope, VecDeque<(Vec<u8>, bool)>>);

impl Inbox {
    pub fn deliver(&mut self, envelope: Envelope, fragment: &[u8], has_more: bool) {
        let messages = self.0.entry(envelope).or_default();
        match messages.back_mut() {
            Some((message, is_partial @ true)) => {
                message.extend_from_slice(fragment);
                *is_partial = has_more;
            }
            _ => messages.push_back((fragment.into(), has_more)),
        }
    }

    fn take(&mut self, envelope: Envelope) -> Option<Vec<u8>> {
        let messages = self.0.get_mut(&envelope)?;
        let (message, _) = messages.pop_front_if(|(_, is_partial)| !*is_partial)?;
        if messages.is_empty() {
            self.0.remove(&envelope);
        }
        Some(message)
    }
}

impl Net {
    /// Sends a copy of `message` from PE `me` to PE `to`, which may be any PE of the job.
    pub(crate) fn send_tagged(&self, own: (usize, u64), to: usize, message: &[u8]) {
        self.queue_tagged(own, to, message);
        self.push(self.lock_state());
    }

    /// The same, but the message may stay queued until the next one is sent.
    pub(crate) fn queue_tagged(&self, (me, tag): (usize, u64), to: usize, message: &[u8]) {
        let mut state = self.lock_state();
        if self.pes.contains(&to) {
            return state.target.inbox.deliver((to, tag, me), message, false);
        }
        // An empty message still takes one fragment.
        let count = message.len().div_ceil(self.max_data).max(1);
        for (index, fragment) in
            message.chunks(self.max_data).chain([message]).take(count).enumerate()
        {
            let mut record = Record::for_pe(Opcode::Send, to);
            record.codes[0] = (index + 1 < count).into();
            self.job.pe_waits(self.pes.start).traffic.count_sent(true);
            let data = (fragment.as_ptr() as usize, fragment.len());
            // SAFETY: `data` is a slice of at most `max_data` bytes.
            unsafe { state.protocol.append(record, &[tag, me as u64], data, false) };
        }
    }

    /// Takes the next message with `tag` from PE `from` to PE `me`, if it has arrived.
    pub(crate) fn take_tagged(&self, (me, tag): (usize, u64), from: usize) -> Option<Vec<u8>> {
        self.lock_state().target.inbox.take((me, tag, from))
    }
}
