//! Teams that their members create alone: from a list of PEs, or from a unique id and ranks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use symheap_device::abi::{AmoOp, Call};

use crate::base::members::Members;
use crate::base::mix;
use crate::job::{Needs, Wait};
use crate::ops::{CopyPath, Word};
use crate::pe::Pe;
use crate::team::TeamState;
use crate::team::channel::Owner;
use crate::{Result, bail, ensure, error};

/// The bits that tell the key of a new team's channel from the tags of teams and the keys of active sets.
const NEW_TEAM: u64 = 1 << 18 | 15;
/// The top 16 bits of a team's unique id. Below them are the PE that made it, and a serial number.
const ID_MARK: u64 = 0x7465;

fn hash(pes: &[usize]) -> u64 {
    pes.iter().fold(0, |hash, &pe| mix([hash, pe as u64 + 1]).rotate_left(32))
}

impl Pe {
    /// Collective over `pes` alone. Creates the team in which they have this order.
    pub fn create_team(&self, pes: &[usize]) -> Result<Arc<TeamState>> {
        if let Some(&pe) = pes.iter().find(|&&pe| pe >= self.job.pes()) {
            bail!(
                Invalid,
                "PE {} is out of range for a job of {} PEs",
                pe as isize,
                self.job.pes()
            );
        }
        ensure!(pes.contains(&self.me), Invalid, "it is not among the team's PEs {pes:?}");
        let members = Members::from_iter(pes.iter().copied());
        ensure!(members.set().count() == pes.len(), Invalid, "the team's PEs {pes:?} repeat a PE");
        let sorted = Members::from_iter(members.set().iter());
        let key = hash(sorted.pes()) | NEW_TEAM;
        let channel = &self.set_channel(Owner::NewTeam(key), &sorted)?.1;
        let orders = self.gather_requests(channel, [hash(pes) as isize])?;
        if let Some(other) = orders.iter().position(|order| *order != orders[0]) {
            let [first, other] = [0, other].map(|rank| sorted.pes()[rank]);
            bail!(Invalid, "PE {first} and PE {other} list the team's PEs in different orders");
        }
        Ok(self.split(channel, false, members)?.expect("this PE is a member"))
    }

    /// Makes a unique id, with which any PEs can [create a team](Self::create_team_by_id).
    pub fn new_team_id(&self) -> Result<u64> {
        self.open_directory(self.me)?;
        Ok(ID_MARK << 48 | (self.me as u64) << 32 | u64::from(self.teams.ids.fetch_add(1, Relaxed)))
    }

    fn open_directory(&self, pe: usize) -> Result<()> {
        if self.job.is_remote(pe) {
            return Ok(());
        }
        let segment = self.on(pe, self.own_segment());
        let directory = self.job.directory();
        self.process.host_window.open(segment + directory.start..segment + directory.end)
    }

    /// Collective over the `size` PEs that pass this `id`, each with another `rank`.
    ///
    /// The members find each other in the directory of the PE that made the id, which need not be one of
    /// them. Each writes the id's serial number, the size and its PE number to the word of its rank.
    pub fn create_team_by_id(&self, id: u64, size: usize, rank: usize) -> Result<Arc<TeamState>> {
        let (home, serial, pes) = ((id >> 32) as u16 as usize, id as u32, self.job.pes());
        ensure!(id >> 48 == ID_MARK && home < pes, Invalid, "{id:#x} is not a team's unique id");
        let (size_given, rank_given) = (size as isize, rank as isize);
        ensure!(
            rank < size && size <= pes,
            Invalid,
            "a job of {pes} PEs has no team of {size_given} with a rank {rank_given}"
        );
        self.open_directory(home)?;
        let table = serial as usize % (self.job.directory().len() / 8 / pes);
        let first = self.own_segment() + self.job.directory().start + 8 * pes * table;
        let own = u64::from(serial) << 32 | (size as u64) << 16 | self.me as u64;
        let fail = |why: String| self.job.abort_for(&error!(Invalid, "{why}").on(self.me));
        // SAFETY: the word is aligned, and in the directory, which its owner has opened too.
        let swap = |expected: u64, value: u64| unsafe {
            self.amo(
                AmoOp::CompareSwap,
                true,
                Word { at: first + 8 * rank, pe: home },
                [value, expected],
            )
        };
        // A word that another team is using is free again once that team exists.
        let enter = || match swap(0, own)? {
            0 => Ok(Some(())),
            taken if taken >> 32 == own >> 32 => {
                Err(fail(format!("it and PE {} both have rank {rank} in a new team", taken as u16)))
            }
            _ => Ok(None),
        };
        let describe = || Ok(Wait::new(Needs::Anyone, "waits for the other members of a new team"));
        self.job.wait(self.me, enter, describe)?;
        let mut words = vec![0u64; size];
        let complete = || {
            let (to, from) = (words.as_mut_ptr() as usize, self.on(home, first));
            let path = CopyPath::between(self, [to, from], false)?;
            // SAFETY: both sides have `size` words, and the copy is waited for.
            unsafe { path.copy(to, from, 8 * size) }.and(path.finish())?;
            let entered = words.iter().filter(|&&word| word != 0 && word >> 32 == own >> 32);
            if let Some(&other) = entered.clone().find(|&&word| word >> 16 != own >> 16) {
                let (pe, theirs) = (other as u16, (other >> 16) as u16);
                return Err(fail(format!(
                    "its new team has {size} PEs, and that of PE {pe} has {theirs}"
                )));
            }
            let members = Vec::from_iter(entered.map(|&word| usize::from(word as u16)));
            Ok((members.len() == size).then_some(members))
        };
        let members = self.job.wait(self.me, complete, describe)?;
        let team = self.create_team(&members);
        swap(own, 0)?;
        // The id may be used again once all have cleared their words.
        team.and_then(|team| team.channel.enter().barrier(Call::Split).map(|()| Arc::clone(&team)))
    }
}
