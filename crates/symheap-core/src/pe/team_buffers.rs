//! The pinned host memory through which the stream collectives of a multi-node team pass.
//!
//! A team's number gives its place in the host segment, so that all members know each other's.

use std::collections::hash_map::Entry;

use symheap_device::abi::MAX_TEAMS;

use super::{DeviceState, Pe};
use crate::hang::{Role, spawn};
use crate::{Result, lock};

/// A team's buffers: two pairs of an input and an output slot, and scratch that only hosts use.
#[derive(Clone, Copy)]
pub struct TeamBuffers(usize);

impl TeamBuffers {
    /// The size of a slot.
    pub const SLOT: usize = 2 << 20;
    /// The scratch has room for a slot whose parts are rounded up.
    const BYTES: usize = 8 * Self::SLOT;
    /// The size of the buffers of all teams, which end a segment.
    pub const ALL_BYTES: usize = MAX_TEAMS * Self::BYTES;

    /// The input and the output slot of `pair`, which is 0 or 1.
    pub fn slots(self, pair: usize) -> [usize; 2] {
        [0, 1].map(|k| self.0 + (2 * pair + k) * Self::SLOT)
    }

    /// Where the proxy describes a copy that it asks of a kernel. Such a call has no use for the output
    /// slot, except that misaligned data may run a little into it.
    pub fn asked_copy(self) -> usize {
        self.slots(0)[1] + 128
    }

    /// The scratch of the team that has this `slot`.
    pub fn scratch_beside(slot: usize) -> usize {
        slot / Self::BYTES * Self::BYTES + 4 * Self::SLOT
    }
}

impl Pe {
    /// Maps the buffers that `member`, a PE of this node, has for the team whose first slot is `slot`
    /// here. Returns the address of that slot of the member.
    pub(crate) fn team_buffers_of(&self, member: usize, slot: usize) -> Result<usize> {
        let at = self.on(member, slot);
        let end = TeamBuffers::scratch_beside(at) + TeamBuffers::SLOT + (64 << 10);
        self.process.host_window.open(at..end).map(|()| at)
    }

    /// The buffers of the team with this number.
    pub(crate) fn team_buffers(&self, index: usize) -> TeamBuffers {
        let end = self.own_segment() + (1 << self.job.segment_shift());
        TeamBuffers(end - TeamBuffers::ALL_BYTES + index * TeamBuffers::BYTES)
    }

    /// Maps and pins those buffers, unless that is done. They stay so.
    pub(crate) fn pin_team_buffers(&self, gpu: &DeviceState, index: usize) -> Result<()> {
        let TeamBuffers(at) = self.team_buffers(index);
        if let Entry::Vacant(entry) = lock(&gpu.team_buffers).entry(index) {
            let (scratch, backend) = (TeamBuffers::scratch_beside(at), gpu.backend.clone());
            self.team_buffers_of(self.me, at)?;
            // On the program's thread, pinning would invalidate a graph that is being captured.
            let pinning = spawn("symheap pinning", Role::Helper, move || backend.pin(at..scratch))?;
            entry.insert(pinning.join().expect("the driver's calls do not panic")?);
        }
        Ok(())
    }
}
