//! Letters between the PEs that speak for their machines in a collective.

use std::collections::{HashMap, VecDeque};

use super::Net;
use super::wire::{CHUNK, Op, Record, RemoteAddr};
use crate::job::Wait;
use crate::{Result, lock};

/// The PE that a letter is for, its channel, and the PE that it is from.
type Address = (usize, u64, usize);

/// Letters in the order in which they came, each with whether more of it is to come.
#[derive(Default)]
pub struct Mail(HashMap<Address, VecDeque<(Vec<u8>, bool)>>);

impl Mail {
    pub fn deliver(&mut self, address: Address, part: &[u8], goes_on: bool) {
        let letters = self.0.entry(address).or_default();
        match letters.back_mut() {
            Some((letter, open @ true)) => {
                letter.extend_from_slice(part);
                *open = goes_on;
            }
            _ => letters.push_back((part.into(), goes_on)),
        }
    }

    fn take(&mut self, address: Address) -> Option<Vec<u8>> {
        let letters = self.0.get_mut(&address)?;
        let (letter, _) = letters.pop_front_if(|(_, goes_on)| !*goes_on)?;
        if letters.is_empty() {
            self.0.remove(&address);
        }
        Some(letter)
    }
}

impl Net {
    /// Sends `letter` to one PE, and returns the next on that channel from another.
    pub fn swap(
        &self,
        (me, channel): (usize, u64),
        [to, from]: [usize; 2],
        letter: &[u8],
        describe: impl FnMut() -> Result<Wait>,
    ) -> Result<Vec<u8>> {
        let mut state = lock(&self.state);
        let parts = letter.len().div_ceil(CHUNK).max(1);
        for (index, part) in letter.chunks(CHUNK).chain([letter]).take(parts).enumerate() {
            let mut record = Record::new(Op::Mail, RemoteAddr::new(to, false, 0));
            record.codes[0] = (index + 1 < parts).into();
            self.job.pe_waits(self.pes.start).traffic.count_sent(true);
            // SAFETY: a chunk of the letter.
            unsafe {
                state.port.append(
                    record,
                    &[channel, me as u64],
                    (part.as_ptr() as usize, part.len()),
                    false,
                )
            };
        }
        self.push(state);
        self.job.wait(me, || Ok(lock(&self.state).station.mail.take((me, channel, from))), describe)
    }
}
