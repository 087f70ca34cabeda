//! Channels for OpenSHMEM's deprecated active sets, which are used without being created.
//!
//! Each pair of a set and a `pSync` array gets a mailbox in a hash table in each member's segment,
//! where the other members look it up. The array itself is never accessed, so reusing it early is
//! harmless.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use symheap_device::abi::MAX_WORLD;

use crate::base::members::Members;
use crate::base::mix;
use crate::hang::name_pes;
use crate::heap::GRANULE;
use crate::job::segment::ACTIVE_SETS;
use crate::job::{Needs, State, Wait};
use crate::pe::Pe;
use crate::team::Channel;
use crate::team::channel::{Mailbox, Owner};
use crate::{Result, bail, ensure, lock};

impl Pe {
    /// Returns the channel of the `size` PEs that begin at `start` and are `1 << log_stride` apart.
    /// `array` is this PE's address of the `pSync` array. The first use of a set waits for its
    /// members.
    #[inline]
    pub fn active_set(
        &self,
        [start, log_stride, size]: [i32; 3],
        array: usize,
    ) -> Result<&Channel> {
        // With one member any stride will do.
        let log_stride = if size == 1 { log_stride.min(0) } else { log_stride };
        const MOST: i32 = MAX_WORLD as i32;
        let fits = (0..MOST).contains(&start)
            && (0..14).contains(&log_stride)
            && (1..=MOST).contains(&size);
        let set = (size as u64) << 18 | (start as u64) << 4 | log_stride as u64;
        // Arrays that are a multiple of 16 GiB apart get the same key. No key equals a team's
        // number.
        let key = ((array.wrapping_sub(self.own_segment()) as u64) / 8) << 33 | set;
        let recent = &self.teams.recent_sets[hash(key) % self.teams.recent_sets.len()];
        // SAFETY: a cached pointer is null or points into `active_sets`, from which nothing is
        // removed.
        let cached = || unsafe { recent.load(Ordering::Acquire).as_ref() };
        if let Some((_, channel)) = cached().filter(|(known, _)| fits && *known == key) {
            return Ok(channel);
        }
        let stride = if fits { 1 << log_stride } else { 0 };
        let members = self.teams.world.members().strided(start as isize, stride, size as isize);
        let Some(members) = members.ok().filter(|_| fits) else {
            bail!(
                Invalid,
                "start {start}, log stride {log_stride} and size {size} are not an active set of a job of {} PEs",
                self.job.pes()
            );
        };
        let pes = members.pes();
        ensure!(pes.contains(&self.me), Invalid, "it is not in the active set {pes:?}");
        let entry = self.set_channel(Owner::ActiveSet(key), &members)?;
        recent.store(std::ptr::from_ref(entry).cast_mut(), Ordering::Release);
        Ok(&entry.1)
    }

    /// Returns the key and the channel of `owner`, which is no team. Its first use waits for the `members`.
    pub(super) fn set_channel(&self, owner: Owner, members: &Members) -> Result<&(u64, Channel)> {
        let known = lock(&self.teams.active_sets).get(&owner.tag()).cloned();
        let entry = known.map_or_else(|| self.open_set(owner, members), Ok)?;
        // SAFETY: the entry is in `active_sets`, from which nothing is removed.
        Ok(unsafe { &*Arc::as_ptr(&entry) })
    }

    #[cold]
    fn open_set(&self, owner: Owner, members: &Members) -> Result<Arc<(u64, Channel)>> {
        let (key, home, name) = (owner.tag(), hash(owner.tag()), || owner.name(members.set()));
        // Linear probing: finds the first mailbox from `home` on that is unused or has the key.
        let probe = |pe| -> Result<&Mailbox> {
            let table = self.teams.numbers.address(pe, ACTIVE_SETS) as *const Mailbox;
            for index in home.. {
                let at = table.wrapping_add(index % self.job.max_active_sets());
                // Mapping whole granules keeps the number of the process's mappings low.
                let end = (at.wrapping_add(1) as usize).next_multiple_of(GRANULE);
                self.process.host_window.open(at as usize / GRANULE * GRANULE..end)?;
                // SAFETY: this PE keeps the window alive, the index is inside the table, and `open`
                // has mapped it.
                let mailbox = unsafe { &*at };
                if [0, key].contains(&mailbox.label.load(Ordering::Acquire)) {
                    return Ok(mailbox);
                }
            }
            unreachable!("the table is never full")
        };
        {
            let sets = lock(&self.teams.active_sets);
            let most = self.job.max_active_sets() / 8 * 7;
            ensure!(
                sets.len() < most,
                Limit,
                "a PE can use {most} pairs of an active set and a pSync array"
            );
            probe(self.me)?.label.store(key, Ordering::Release);
        }
        let find = |pe: usize| {
            let ready = || {
                let (left, mailbox) = (self.job.state(pe) != State::Joined, probe(pe)?);
                match mailbox.label.load(Ordering::Acquire) == key {
                    false if left => Err(self.job.abort(self.job.left_early(pe, self.me, &name()))),
                    found => Ok(found.then_some(std::ptr::from_ref(mailbox) as usize)),
                }
            };
            let describe = || {
                let is_missing = |&pe: &usize| {
                    !self.job.is_remote(pe)
                        && probe(pe)
                            .is_ok_and(|mailbox| mailbox.label.load(Ordering::Acquire) != key)
                };
                let missing = members.set().iter().filter(is_missing).collect();
                let array =
                    if matches!(owner, Owner::ActiveSet(_)) { " with this pSync" } else { "" };
                let text =
                    format!("the first call on {}{array} waits for {}", name(), name_pes(&missing));
                Ok(Wait::new(Needs::All(missing), text))
            };
            self.job.wait(self.me, ready, describe)
        };
        let net = self.net.as_ref();
        // SAFETY: the channel is used through this PE only, which keeps the window.
        let channel =
            unsafe { Channel::new(&self.job, net, members.clone(), self.me, owner, find) }?;
        Ok(Arc::clone(lock(&self.teams.active_sets).entry(key).or_insert(Arc::new((key, channel)))))
    }
}

#[inline]
fn hash(key: u64) -> usize {
    (mix([key]) >> 40) as usize
}
